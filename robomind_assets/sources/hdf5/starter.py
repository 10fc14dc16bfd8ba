"""The tree of an HDF5 file in no known layout, and a first guess at the settings that would read it."""

import json
import re
from collections import Counter

import h5py

from robomind_assets import storage
from robomind_assets.sources.hdf5.file import open_file, reading

STATE_WORDS, ACTION_WORDS = "state|qpos|joint|proprio|pos", "action|command|cmd|target|ctrl"
SMALLEST_PADDED_PICTURE = 256


def tree_and_settings(path: str, dataset: str, folder: str | None, options: storage.Options) -> tuple[list[str], str]:
    """A dataset that is found without settings needs no `folder`."""
    with open_file(path, options) as file, reading():
        datasets = file.datasets()
        tree = [f"{name}  {each.shape}  {_type_name(each)}" for name, each in datasets.items()]
        lengths = Counter(len(each) for each in datasets.values() if each.ndim).most_common(1)
        streams = {name: each for name, each in datasets.items() if each.ndim and len(each) == lengths[0][0]}
        pictures = [name for name, each in streams.items() if _holds_pictures(each)]
        signals = [name for name, each in streams.items() if name not in pictures and each.dtype.kind == "f"]
    depth = [name for name in pictures if "depth" in name.lower()]
    action = _named_like(ACTION_WORDS, signals)
    others = [name for name in signals if name not in action]
    keys = {
        "path": (folder, "every .hdf5 and .h5 file under it is one episode"),
        "state": (_named_like(STATE_WORDS, others) or others[:1], "a guess: signals to join, in order"),
        "action": (action or "next_state", 'a guess: signals to join, or "next_state"'),
        "cameras": ([name for name in pictures if name not in depth], "colour"),
        "depth": (depth, "16-bit millimetres"),
        "fps": (30, "no file says; set the real rate"),
        "colour_order": ("standard", '"rgb" if JPEGs look swapped, "bgr" if raw pixels do'),
    }
    lines = (
        f"{key} = {json.dumps(value, ensure_ascii=False)}  # {note}"
        for key, (value, note) in keys.items()
        if value is not None
    )
    return tree, "\n".join([f"[datasets.{json.dumps(dataset, ensure_ascii=False)}]", *lines])


def _type_name(dataset: h5py.Dataset) -> str:
    element = h5py.check_vlen_dtype(dataset.dtype)
    return str(dataset.dtype) if element is None else f"variable-length {getattr(element, '__name__', element)}"


def _holds_pictures(dataset: h5py.Dataset) -> bool:
    if dataset.ndim == 1:
        return bool(
            h5py.check_vlen_dtype(dataset.dtype) == "uint8" or dataset.dtype.itemsize >= SMALLEST_PADDED_PICTURE
        )
    return bool(dataset.dtype.kind == "u" and (dataset.ndim > 2 or dataset.shape[1] >= SMALLEST_PADDED_PICTURE))


def _named_like(words: str, names: list[str]) -> list[str]:
    return [name for name in names if re.search(words, name, re.IGNORECASE)]
