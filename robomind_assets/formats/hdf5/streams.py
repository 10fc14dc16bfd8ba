"""The datasets under one HDF5 group, sorted into signals and pictures, for formats that yield a `Recording`."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import h5py
import numpy as np

from robomind_assets.formats.base import MAX_FRAMES, MAX_SIGNAL_BYTES
from robomind_assets.formats.hdf5 import clock, robots, written
from robomind_assets.formats.hdf5.file import File
from robomind_assets.formats.hdf5.starter import holds_pictures
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Array
from robomind_assets.model.recording import Recording, Samples
from robomind_assets.settings import DatasetSettings


@dataclass(frozen=True)
class _Flipped:
    """Pixels whose last row comes first."""

    dataset: h5py.Dataset

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.dataset.shape)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Array:
        channels_first = len(self.shape) == 4 and self.shape[1] in (1, 3, 4) and self.shape[3] not in (1, 3, 4)
        return np.flip(np.asarray(self.dataset[index]), int(isinstance(index, slice)) + channels_first)


def datasets_under(file: File, root: str, needed: Iterable[str], settings: DatasetSettings) -> dict[str, h5py.Dataset]:
    """A link that leads nowhere may have been a camera, so it is an error at or above a `needed` pattern."""
    tree, patterns = file.tree(root), [pattern.strip("/") for pattern in needed]
    for path, error in tree.broken.items():
        is_needed = robots.matches(path, patterns) or any(pattern.startswith(f"{path}/") for pattern in patterns)
        if is_needed and not robots.matches(path, settings.ignore):
            raise error
    return {path: dataset for path, dataset in tree.datasets.items() if dataset.shape}


def recording(
    file: File,
    datasets: Mapping[str, h5py.Dataset],
    settings: DatasetSettings,
    length: int | None,
    camera_name: Callable[[str], str],
    upside_down: bool,
) -> Recording:
    """The streams are the datasets that have `clocks` or, if none are set, those of this `length`."""
    kept = {
        path: dataset
        for path, dataset in datasets.items()
        if dataset.size and not robots.matches(path, settings.ignore)
    }
    for path, dataset in kept.items():
        if len(dataset) > 100 * MAX_FRAMES:
            raise BadEpisode(f"{path} claims to have {len(dataset):,} samples. Split the recording, or remove it.")
        written.require_readable(path, dataset, file.remote)
        if not (stored := written.stored_rows(dataset)).all():
            raise written.never_written(path, stored)
    clocks: dict[str, str] = {}
    streams = kept.keys() - {path.strip("/") for path in settings.clocks.values()}
    for pattern, clock_path in settings.clocks.items():
        clocks = {path: clock_path for path in streams if fnmatchcase(path, pattern.strip("/"))} | clocks
    pictured = [path for path, dataset in kept.items() if holds_pictures(path, dataset)]
    leaves = Counter(map(camera_name, pictured))
    names = {path: camera_name(path) if leaves[camera_name(path)] == 1 else path for path in pictured}
    depth = [path for path in pictured if "depth" in path.lower() or robots.matches(path, settings.depth)]
    numbers = {path: dataset for path, dataset in kept.items() if path not in names}
    is_stream = {
        path: path in clocks if settings.clocks else len(dataset) == length for path, dataset in numbers.items()
    }
    flipped = [path for path in pictured if (upside_down if settings.upside_down is None else settings.upside_down)]
    if encoded := [path for path in flipped if kept[path].ndim < 3]:
        raise BadEpisode(
            f"{encoded[0]} is upside down, and only raw pixels can be turned. "
            "Set `upside_down = false` in robomind.toml to keep the pictures as they are."
        )
    pictures: dict[str, Samples] = {path: _Flipped(kept[path]) if path in flipped else kept[path] for path in pictured}
    times = {path: _seconds(path.strip("/"), datasets) for path in set(clocks.values())}
    return Recording(
        signals={path: dataset for path, dataset in numbers.items() if is_stream[path]},
        arrays={path: dataset for path, dataset in numbers.items() if not is_stream[path]},
        cameras={names[path]: pictures[path] for path in pictured if path not in depth},
        depth={names[path]: pictures[path] for path in depth},
        sources={names[path]: f"{path} (flipped)" if path in flipped else path for path in pictured},
        times={names.get(path, path): times[found] for path, found in clocks.items()},
        skipped=datasets.keys() - kept.keys(),
    )


def _seconds(path: str, datasets: Mapping[str, h5py.Dataset]) -> Array:
    dataset = datasets.get(path)
    if dataset is None or dataset.dtype.kind not in "iuf" or not 0 < dataset.nbytes <= MAX_SIGNAL_BYTES:
        raise BadEpisode(
            f"{path}, which `clocks` names, is missing or holds no times.{robots.suggestion(path, datasets)} "
            "Correct robomind.toml."
        )
    ticks: Array = dataset[()].ravel()
    unit = clock.seconds_per_tick(ticks)
    # A float64 cannot hold a date in nanoseconds.
    return ticks.astype(np.int64) * round(unit * 1e9) if ticks.dtype.kind in "iu" else ticks.astype(np.float64) * unit
