"""A dataset whose items are those of `LeRobotDataset`, put together by the assembler that `windows()` uses."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np

from robomind_assets.dataset.anchors import Anchors, in_range
from robomind_assets.dataset.lerobot.meta import Feature, Meta, is_depth, is_picture
from robomind_assets.dataset.lerobot.statistics import train_statistics
from robomind_assets.dataset.lerobot.view import View
from robomind_assets.dataset.options import flag
from robomind_assets.dataset.reader import ReleaseReader
from robomind_assets.dataset.runs import Runs, find_runs
from robomind_assets.dataset.store import Allocate, FrameStore, Pixels, Read
from robomind_assets.model.errors import RobomindError, unknown
from robomind_assets.model.layout import Array
from robomind_assets.training.assembler import Assembler
from robomind_assets.training.lerobot.custom import Reader, ReaderStore
from robomind_assets.training.loader import Samples

MILLIMETRES = {"mm": 1, "m": 1000}
TENSOR_TYPES = {"f": np.float32, "i": np.int64, "u": np.int64}


class LeRobotFrames(Samples):
    """One item per frame of a release, or of a custom reader with its `meta`. Options are `LeRobotDataset`'s."""

    def __init__(
        self,
        source: ReleaseReader | View | Reader,
        meta: Meta | str | os.PathLike[str] | None = None,
        *,
        episodes: Iterable[int] | None = None,
        delta_timestamps: Mapping[str, Iterable[float]] | None = None,
        image_transforms: Callable[[Any], Any] | None = None,
        tolerance_s: float = 1e-4,
        return_uint8: bool = False,
        depth_output_unit: Literal["mm", "m"] = "mm",
    ) -> None:
        if depth_output_unit not in MILLIMETRES:
            raise unknown("depth_output_unit", depth_output_unit, MILLIMETRES)
        if isinstance(source, ReleaseReader | View) != (meta is None):
            raise RobomindError("A custom reader needs `meta`, and a release brings its own.")
        self._store, self._depth_unit = _open(source, meta, tolerance_s), depth_output_unit
        described = self._store.meta
        self.fps, self.features, self.image_transforms = described.fps, described.features, image_transforms
        self.fps_assumed = isinstance(self._store, View) and self._store.fps_assumed
        self.episodes = None if episodes is None else _episodes(episodes, described.total_episodes)
        chosen = np.arange(described.total_episodes) if self.episodes is None else np.array(self.episodes)
        self._anchors = Anchors.over(described.starts[chosen], described.starts[chosen + 1], (0, 0), 1, "pad")
        offsets = {
            key: _offsets(described, key, seconds, tolerance_s) for key, seconds in (delta_timestamps or {}).items()
        }
        typed = _AsLeRobot(self._store, self.features, flag("return_uint8", return_uint8), depth_output_unit)
        self._assembler = Assembler(typed, [*self.features, "task"], offsets)
        self._colour = [key for key in described.camera_keys if not is_depth(self.features[key])]

    @cached_property
    def meta(self) -> Meta:
        store = self._store
        meta = replace(store.meta, stats=train_statistics(store)) if isinstance(store, View) else store.meta
        stats = dict(meta.stats)
        for key in (key for key in stats if is_depth(self.features.get(key, {}))):
            scale = MILLIMETRES[self.features[key]["info"].get("depth_unit", "mm")] / MILLIMETRES[self._depth_unit]
            stats[key] = {
                name: statistic if name == "count" else statistic * scale for name, statistic in stats[key].items()
            }
        return replace(meta, stats=stats)

    @property
    def release_episode_indices(self) -> list[int]:
        """By an item's `episode_index`, which counts from 0 as in LeRobot: that episode's in `data.episodes()`."""
        if not isinstance(self._store, View):
            raise RobomindError("These items come from a custom reader, and not from a release.")
        return list(map(int, self._store.release_episode_indices))

    @property
    def num_frames(self) -> int:
        return len(self)

    @property
    def num_episodes(self) -> int:
        return len(self._anchors.starts)

    @property
    def absolute_to_relative_idx(self) -> Mapping[int, int] | None:
        return None if self.episodes is None else _Positions(self._anchors)

    def __len__(self) -> int:
        return len(self._anchors)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        items = self._assembler.samples(self._anchors.locate(indices)) if len(indices) else []
        if transform := self.image_transforms:
            for item in items:
                item |= {key: transform(item[key]) for key in self._colour}
        return items

    def batch(self, indices: Sequence[int], lend: bool = False) -> Any:
        if self.image_transforms:
            return super().batch(indices)
        return self._assembler.batch(self._anchors.locate(indices), lend)

    def expect(self, indices: Sequence[int]) -> None:
        if isinstance(view := self._store, View) and view.store.reads_ahead:
            view.store.expect(self._picture_rows(view, indices))

    def runs(self) -> Iterator[Runs]:
        if not isinstance(view := self._store, View):
            raise RobomindError('shuffle="runs" needs a release: a custom reader decodes its own pictures.')
        return find_runs(view.store, len(self), partial(self._picture_rows, view))

    def _picture_rows(self, view: View, indices: object) -> dict[str, Array]:
        rows = self._assembler.rows(self._anchors.locate(indices))[0]
        return {view.columns[key]: view.release_rows(rows[key]) for key in view.meta.camera_keys}


@dataclass(frozen=True)
class _AsLeRobot:
    """A store's values in the types and shapes that LeRobot gives them."""

    store: FrameStore
    features: Mapping[str, Feature]
    return_uint8: bool
    depth_unit: str

    @cached_property
    def _pictures(self) -> dict[str, Feature]:
        return {key: feature for key, feature in self.features.items() if is_picture(feature)}

    @cached_property
    def _depths(self) -> set[str]:
        return {key for key, feature in self._pictures.items() if is_depth(feature)}

    def read(self, rows: Mapping[str, Array], allocate: Allocate) -> Read:
        # LeRobot's `return_uint8` applies to colour video only.
        pictures, depths = self._pictures, self._depths
        floats = [
            key for key, own in pictures.items() if not self.return_uint8 or own["dtype"] == "image" or key in depths
        ]
        read: dict[str, Any] = self.store.read(rows, np.empty if floats else allocate)
        for key, values in read.items():
            if key not in pictures:
                read[key] = values.astype(TENSOR_TYPES.get(values.dtype.kind, values.dtype), copy=False)
                continue
            pixels = values.values
            if pictures[key]["dtype"] == "video" and rows[key].shape[1:] == (1,):
                pixels = pixels[:, 0]  # As LeRobot does with a video window of one frame.
            if key in floats:
                divisor = MILLIMETRES[self.depth_unit] if key in depths else 255
                pixels = np.divide(pixels, np.float32(divisor), out=allocate(pixels.shape, np.float32))
            read[key] = Pixels(pixels)
        return read


@dataclass(frozen=True, eq=False)
class _Positions(Mapping[int, int]):
    """From a frame's `index` to its position among the chosen episodes, with nothing kept per frame."""

    anchors: Anchors

    def __getitem__(self, index: int) -> int:
        run = np.searchsorted(self.anchors.starts, index, side="right") - 1
        if run < 0 or index >= self.anchors.stops[run]:
            raise KeyError(index)
        return int(self.anchors.ends[run] + index - self.anchors.starts[run])

    def __iter__(self) -> Iterator[int]:
        return (index for run in map(range, self.anchors.starts, self.anchors.stops, strict=True) for index in run)

    def __len__(self) -> int:
        return len(self.anchors)


def _open(source: Any, meta: Any, tolerance_s: float) -> View | ReaderStore:
    if meta is not None:
        return ReaderStore(source, meta if isinstance(meta, Meta) else Meta.load(meta), tolerance_s)
    view = source if isinstance(source, View) else View(source.source, source.storage_options)
    view.prepare()
    return view


def _episodes(episodes: Iterable[int], total: int) -> list[int]:
    chosen = sorted(set(episodes))
    if not chosen or chosen[0] < 0 or chosen[-1] >= total:
        raise RobomindError(f"`episodes` must list numbers from 0 to {total - 1}, and at least one.")
    return in_range(chosen, total).tolist()  # type: ignore[no-any-return]


def _offsets(meta: Meta, key: str, seconds: Iterable[float], tolerance_s: float) -> Array:
    if key not in meta.features:
        raise unknown("feature in delta_timestamps", key, meta.features)
    frames = np.fromiter(seconds, np.float64) * meta.fps
    if not (
        len(frames) and np.isfinite(frames).all() and np.abs(frames - frames.round()).max() <= tolerance_s * meta.fps
    ):
        raise RobomindError(f"The delta_timestamps of {key} must be multiples of 1/{meta.fps} s, and at least one.")
    return np.asarray(frames.round(), np.int64)
