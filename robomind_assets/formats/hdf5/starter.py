"""The tree of an HDF5 file in no known layout, and a first guess at the settings that would read it."""

import json
import re
from collections import Counter

import h5py
import numpy as np

from robomind_assets import storage
from robomind_assets.formats.base import Survey
from robomind_assets.formats.hdf5.file import File, open_file, reading
from robomind_assets.settings import heading

STATE_WORDS, ACTION_WORDS = "state|qpos|joint|proprio|pos", "action|command|cmd|target|ctrl"
CLOCK_WORDS = "time|stamp|clock"
DEMO_GROUP = re.compile(r"([^/]+/)?(demo|episode|ep|traj|trajectory|rollout)_?\d+/", re.IGNORECASE)
SMALLEST_PADDED_PICTURE = 256
ROWS_COMPARED = 100


def survey(path: str, dataset: str, folder: str | None, options: storage.Options) -> Survey:
    """A dataset that is found without settings needs no `folder`."""
    with open_file(path, options) as file, reading():
        found = file.tree()
        datasets = found.datasets
        tree = [f"{name}  {dataset.shape}  {_type_name(dataset)}" for name, dataset in datasets.items()]
        tree += map(str, found.broken.values())
        demos = list(dict.fromkeys(match[0] for name in datasets if (match := DEMO_GROUP.match(name))))
        if demos and demos[0].startswith("data/demo_"):
            return Survey(
                [line for line in tree if line.startswith(demos[0])],
                obstacle=f'{path} holds groups data/demo_<N>. Set `format = "demos"` under {heading(dataset)} in '
                "robomind.toml, with a `path` if other files lie beside it.",
            )
        if len(demos) > 1:
            return Survey(
                [line for line in tree if line.startswith(demos[0])],
                obstacle=f"{path} holds {len(demos)} episodes ({demos[0]}, {demos[1]}, ...), and only groups called "
                "data/demo_<N> are built in. Read these with a format of your own: see docs/extending.md.",
            )
        filled = {name: dataset for name, dataset in datasets.items() if dataset.ndim and dataset.size}
        lengths = Counter(map(len, filled.values())).most_common(1)
        streams = {name: dataset for name, dataset in filled.items() if len(dataset) == lengths[0][0]}
        pictures = [name for name, dataset in streams.items() if holds_pictures(name, dataset)]
        clocks = [name for name in _named_like(CLOCK_WORDS, list(streams)) if _is_clock(file.dataset(name))]
        signals = [
            name for name, dataset in streams.items() if name not in pictures + clocks and dataset.dtype.kind == "f"
        ]
        action = _named_like(ACTION_WORDS, signals)
        others = [name for name in signals if name not in action]
        state = _without_parts(file, _named_like(STATE_WORDS, others) or others[:1])
        action = _without_parts(file, action)
    depth = [name for name in pictures if "depth" in name.lower()]
    keys = {
        "path": (folder, "every .hdf5 and .h5 file under it is one episode"),
        "state": (state, "a guess: signals to join, in order"),
        "action": (action or "next_state", 'a guess: signals to join, or "next_state"'),
        "cameras": ([name for name in pictures if name not in depth], "colour"),
        "depth": (depth, "in millimetres or metres"),
        "timestamps": (next(iter(clocks), None), "a guess: the time of each frame, which gives the rate"),
        "colour_order": ("standard", '"rgb" if JPEGs look swapped, "bgr" if raw pixels do'),
    }
    lines = [
        f"{key} = {json.dumps(value, ensure_ascii=False)}  # {note}"
        for key, (value, note) in keys.items()
        if value is not None
    ]
    if not clocks:
        lines.append("# fps = 30  # set the real rate; until then 30 is assumed")
    return Survey(tree, "\n".join([f"[datasets.{json.dumps(dataset, ensure_ascii=False)}]", *lines]))


def _is_clock(dataset: h5py.Dataset) -> bool:
    if dataset.dtype.kind not in "iuf" or dataset.size != len(dataset):
        return False
    ticks = dataset[()].ravel().astype(np.float64)
    # A clock rises, and a counter of frames rises by exactly one.
    return bool(ticks[-1] > ticks[0] and (np.diff(ticks) >= 0).mean() > 0.9 and (np.diff(ticks) != 1).any())


def _without_parts(file: File, names: list[str]) -> list[str]:
    """Only the widest signal, if it is the others joined, as RoboTwin's `joint_action/vector` is."""
    columns = {}
    for name in names:
        rows = file.dataset(name)[:ROWS_COMPARED]
        columns[name] = [column.tobytes() for column in rows.reshape(len(rows), -1).astype(np.float32).T]
    for whole in names:
        if sorted(columns[whole]) == sorted(column for name in names if name != whole for column in columns[name]):
            return [whole]
    return names


def _type_name(dataset: h5py.Dataset) -> str:
    element = h5py.check_vlen_dtype(dataset.dtype)
    return str(dataset.dtype) if element is None else f"variable-length {getattr(element, '__name__', element)}"


def holds_pictures(name: str, dataset: h5py.Dataset) -> bool:
    if dataset.ndim > 2 and "depth" in name.lower():
        return True
    if dataset.ndim == 1:
        return bool(
            h5py.check_vlen_dtype(dataset.dtype) == "uint8" or dataset.dtype.itemsize >= SMALLEST_PADDED_PICTURE
        )
    return bool(dataset.dtype.kind == "u" and (dataset.ndim > 2 or dataset.shape[1] >= SMALLEST_PADDED_PICTURE))


def _named_like(words: str, names: list[str]) -> list[str]:
    return [name for name in names if re.search(words, name, re.IGNORECASE)]
