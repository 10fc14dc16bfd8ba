"""Windows of frames from one release, as a map-style torch dataset."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Literal

import numpy as np
import torch

from robomind_assets.dataset import filters
from robomind_assets.dataset.anchors import Anchors, Tail
from robomind_assets.dataset.columns import in_split
from robomind_assets.dataset.options import flag, one_of
from robomind_assets.dataset.reader import ReleaseReader
from robomind_assets.dataset.release_store import ReleaseStore
from robomind_assets.model.errors import RobomindError, unknown
from robomind_assets.model.layout import Array
from robomind_assets.settings import as_size
from robomind_assets.training.assembler import Assembler
from robomind_assets.training.loader import Samples

log = logging.getLogger("robomind_assets")

Transform = Callable[[Any], Any]
MAX_OFFSETS = 100_000


@dataclass(frozen=True)
class Report:
    """Episode keys, by the column that they lack and by the camera whose pictures are resized to match the rest."""

    left_out: dict[str, list[str]]
    resized: dict[str, list[str]]


class Windows(Samples):
    """Samples in episode order, then frame order. docs/training.md describes each option."""

    def __init__(
        self,
        data: ReleaseReader,
        split: str | None = "train",
        *,
        offsets: Mapping[str, Iterable[int]] | None = None,
        stride: int = 1,
        tail: Tail = "drop",
        columns: Sequence[str] | None = None,
        cameras: Sequence[str] | None = None,
        depth: bool = False,
        where: filters.Where | None = None,
        include_failed: bool = False,
        include_excluded: bool = False,
        image_size: tuple[int, int] | None = None,
        image_dtype: Literal["uint8", "float32"] | torch.dtype = "uint8",
        encoded: bool = False,
        missing: Literal["error", "mask"] = "error",
        normalize: bool = False,
        transforms: Transform | Mapping[str, Transform] | None = None,
        adapter: Transform | None = None,
    ) -> None:
        dtype = one_of("image_dtype", str(image_dtype).removeprefix("torch."), ("uint8", "float32"))
        mask_missing = one_of("missing", missing, ("error", "mask")) == "mask"
        encoded, normalize = flag("encoded", encoded), flag("normalize", normalize)
        failed, excluded = flag("include_failed", include_failed), flag("include_excluded", include_excluded)
        self._store = ReleaseStore(data.source, data.storage_options, as_size(image_size), encoded, mask_missing)
        if not isinstance(offsets, Mapping | None):
            raise RobomindError('Give the offsets by column, as in offsets={"action": range(32)}.')
        offered = self._store.columns
        chosen = offered.choose(columns, cameras, depth)
        # A column that has offsets is wanted, whether or not it was listed. A pattern only reaches those that were.
        chosen += [key for key in offsets or {} if key in offered.names and key not in chosen]
        spans = {key: _offsets(key, values) for key, values in self._by_column(offsets or {}, chosen).items()}
        if callable(transforms):
            transforms = {
                key: transforms for key in chosen if key in offered.cameras and offered.cameras[key].kind == "colour"
            }
        self._transforms, self._adapter = self._by_column(transforms or {}, chosen), adapter
        self.normalizer = data.normalizer() if normalize else None
        self._assembler = Assembler(self._store, chosen, spans, dtype == "float32", self.normalizer)
        self._stride, self._tail, self._as_stored = stride, tail, image_size is None
        # A bit per episode: all that the pickle needs, however large the release.
        self._wanted = np.packbits(_wanted(data, split, where, failed, excluded))
        if not self._supplied().any():
            raise RobomindError(f"No episode has all of {', '.join(self.report.left_out)}. Ask for fewer columns.")
        self._length = len(self._anchors)
        self._store.prepare(chosen)
        for key, episodes in self.report.left_out.items():
            log.warning(
                "%d episodes of %s lack %s and are left out; see windows.report.", len(episodes), data.name, key
            )
        for key, episodes in self.report.resized.items():
            log.warning(
                "%d episodes of %s have %s resized to %s; see windows.report.",
                len(episodes),
                data.name,
                key,
                self._store.size(key),
            )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_anchors"}

    def __repr__(self) -> str:
        release = self._store.release
        return f"<{len(self):,} windows of {release.dataset} {release.name}: {', '.join(self._assembler.columns)}>"

    def __len__(self) -> int:
        return self._length

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        samples = self._assembler.samples(self._anchors.locate(indices))
        for sample in samples:
            sample |= {key: transform(sample[key]) for key, transform in self._transforms.items()}
        return samples if self._adapter is None else list(map(self._adapter, samples))

    def batch(self, indices: Sequence[int], lend: bool = False) -> Any:
        if self._transforms or self._adapter:
            return super().batch(indices)
        return self._assembler.batch(self._anchors.locate(indices), lend)

    def expect(self, indices: Sequence[int]) -> None:
        if self._store.is_remote:
            rows, _ = self._assembler.rows(self._anchors.locate(indices))
            self._store.expect(rows)

    @property
    def features(self) -> dict[str, object]:
        """What must be equal for samples to share a batch, by column."""
        offered, assembler = self._store.columns, self._assembler

        def feature(key: str) -> object:
            if key in offered.cameras:
                return {"size": self._store.size(key), "float": assembler.float_pictures}
            if key in offered.signals:
                return {"dtype": offered.signals[key].dtype, "shape": offered.signals[key].shape}
            return (
                {"components": offered.canonical[key], "normalized": bool(self.normalizer)}
                if key in offered.canonical
                else {}
            )

        offsets = {f"offsets of {key}": values.tolist() for key, values in assembler.offsets.items()}
        return {key: feature(key) for key in assembler.columns} | offsets

    @property
    def report(self) -> Report:
        offered, keys = self._store.columns, self._store.release.episodes["episode_key"]

        def listed(masks: Mapping[str, Array]) -> dict[str, list[str]]:
            return {key: keys.filter(mask).to_pylist() for key, mask in masks.items() if mask.any()}

        columns, supplied = self._assembler.columns, self._supplied()
        pictures = [key for key in columns if key in offered.cameras and self._as_stored]
        return Report(
            left_out=listed({key: self._wanted_mask() & ~offered.supplied(key) for key in columns}),
            resized=listed({key: supplied & offered.of_other_size(key) for key in pictures}),
        )

    def _by_column(self, by_pattern: Mapping[str, Any], chosen: list[str]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for pattern, value in by_pattern.items():
            keys = [key for key in self._store.columns.expand(pattern) if key in chosen]
            if not keys:
                raise unknown("chosen column", pattern, chosen)
            found |= dict.fromkeys(keys, list(value) if isinstance(value, Iterator) else value)
        return found

    def _wanted_mask(self) -> Array:
        return np.unpackbits(self._wanted, count=len(self._store.release.episodes)).astype(bool)

    def _supplied(self) -> Array:
        return np.logical_and.reduce([self._wanted_mask(), *map(self._store.columns.supplied, self._assembler.columns)])  # type: ignore[no-any-return]

    @cached_property
    def _anchors(self) -> Anchors:
        segments = self._store.segments
        chosen = self._supplied()[segments.positions]
        offsets = np.concatenate([[0], *self._assembler.offsets.values()])
        reach = int(offsets.min()), int(offsets.max())
        return Anchors.over(segments.starts[chosen], segments.stops[chosen], reach, self._stride, self._tail)


def _wanted(data: ReleaseReader, split: str | None, where: filters.Where | None, failed: bool, excluded: bool) -> Array:
    episodes = data.episodes()
    conditions = {
        f"in split {split!r}": in_split(data.source, split),
        "successful (see include_failed)": failed or episodes["success"].to_numpy(),
        "not excluded (see include_excluded)": excluded or episodes["excluded"].is_null().to_numpy(),
        f"a match for where={where!r}": where is None or filters.matching(episodes, where),
    }
    mask = np.ones(len(episodes), bool)
    for condition, met in conditions.items():
        mask &= met
        if not mask.any():
            filters.refuse_unknown_values(episodes, where)
            raise RobomindError(f"{data.name} {data.release} has no episode left: none of the chosen is {condition}.")
    return mask


def _offsets(key: str, values: Any) -> Array:
    offsets = np.array(list(islice(values, MAX_OFFSETS + 1)) if isinstance(values, Iterable) else [])
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or len(offsets) > MAX_OFFSETS:
        raise RobomindError(
            f"The offsets of {key} must be 1 to {MAX_OFFSETS:,} whole numbers of frames, such as range(32)."
        )
    return offsets.astype(np.int64)
