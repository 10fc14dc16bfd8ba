"""Windows of frames from one release, as a map-style torch dataset."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Literal

import numpy as np
import torch

from robomind_assets.dataset import filters
from robomind_assets.dataset.anchors import Anchors, Located, Tail
from robomind_assets.dataset.columns import Columns, in_split
from robomind_assets.dataset.normalizer import Normalizer
from robomind_assets.dataset.options import flag, normalization, one_of, positive_number, whole_number
from robomind_assets.dataset.reader import ReleaseReader
from robomind_assets.dataset.release_store import ReleaseStore
from robomind_assets.dataset.runs import Runs, find_runs
from robomind_assets.dataset.spaces.action_space import ActionSpace
from robomind_assets.dataset.spaces.describe import SpaceOptions, describe_space
from robomind_assets.dataset.spaces.reader import SpaceReader, Statistics
from robomind_assets.dataset.spaces.rotations import Rotation
from robomind_assets.dataset.spaces.timeline import RATE_TOLERANCE, Timeline
from robomind_assets.model.errors import RobomindError, unknown
from robomind_assets.model.layout import ACTION, STATE, Array, Fit
from robomind_assets.settings import as_size
from robomind_assets.training.assembler import Assembler
from robomind_assets.training.loader import Samples

log = logging.getLogger("robomind_assets")

Transform = Callable[[Any], Any]
MAX_OFFSETS = 100_000


@dataclass(frozen=True)
class Report:
    """Episode keys, by the column that they lack and by the camera whose pictures are resized to match the rest.

    Those without a sound pose are left out under "a sound pose".
    """

    left_out: dict[str, list[str]]
    resized: dict[str, list[str]]


class Windows(Samples):
    """Samples in episode order, then frame order. `Dataset.windows` describes each option."""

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
        fit: Fit | None = None,
        image_dtype: Literal["uint8", "float32"] | torch.dtype = "uint8",
        encoded: bool = False,
        missing: Literal["error", "mask"] = "error",
        fps: float | None = None,
        space: Literal["joints", "pose"] = "joints",
        rotation: Rotation = "6d",
        actions: Literal["absolute", "relative", "delta"] = "absolute",
        grippers: Literal["recorded", "unit"] = "recorded",
        normalize: bool | Literal["mean", "quantile"] = False,
        normalize_per_step: bool = False,
        instruction_seed: int | None = None,
        transforms: Transform | Mapping[str, Transform] | None = None,
        adapter: Transform | None = None,
    ) -> None:
        dtype = one_of("image_dtype", str(image_dtype).removeprefix("torch."), ("uint8", "float32"))
        mask_missing = one_of("missing", missing, ("error", "mask")) == "mask"
        encoded, per_step = flag("encoded", encoded), flag("normalize_per_step", normalize_per_step)
        self._method, options = normalization(normalize), SpaceOptions(space, actions, rotation, grippers)
        if per_step and not self._method:
            raise RobomindError('normalize_per_step needs normalize=True or normalize="quantile".')
        failed, excluded = flag("include_failed", include_failed), flag("include_excluded", include_excluded)
        wanted = _wanted(data, split, where, failed, excluded)
        # Over both splits, so that they agree.
        sizes = {} if where is None else Columns(data.source).usual_sizes(_wanted(data, None, where, failed, excluded))
        seed = None if instruction_seed is None else whole_number("instruction_seed", instruction_seed, 0)
        self._store = ReleaseStore(
            data.source, data.storage_options, as_size(image_size), encoded, mask_missing, fit, sizes, seed
        )
        self.timeline = Timeline(self._store, None if fps is None else positive_number("fps", fps))
        if fps is not None:
            self.timeline.refuse_assumed_rate(wanted, f"resampled to {fps:g} Hz")
        if not isinstance(offsets, Mapping | None):
            raise RobomindError('Give the offsets by column, as in offsets={"action": range(32)}.')
        offered = self._store.columns
        chosen = offered.choose(columns, cameras, depth)
        # A column that has offsets is wanted, whether or not it was listed. A pattern only reaches those that were.
        chosen += [key for key in offsets or {} if key in offered.names and key not in chosen]
        spans = {key: _offsets(key, values) for key, values in self._by_column(offsets or {}, chosen).items()}
        _require_functions(transforms, adapter)
        if callable(transforms):
            transforms = {
                key: transforms for key in chosen if key in offered.cameras and offered.cameras[key].kind == "colour"
            }
        self.transforms, self.adapter = self._by_column(transforms or {}, chosen), adapter
        self._stride, self._tail, self._as_stored = stride, tail, image_size is None
        self._options, self._per_step = options, per_step
        self._reader = SpaceReader(self.timeline, describe_space(self.timeline, options))
        self.assembler = Assembler(self.timeline, chosen, spans, dtype == "float32")
        # A bit per episode: all that the pickle needs, however large the release.
        self._wanted = np.packbits(wanted)
        self._reader.require_poses(wanted)
        if not self._supplied().any():
            raise RobomindError(f"No episode has all of {', '.join(self.report.left_out)}. Ask for fewer columns.")
        self._length = len(self._anchors)
        self._store.prepare(chosen)
        if self._method:
            statistics = self.statistics() | ({ACTION: self.statistics(True)[ACTION]} if per_step else {})
            self._reader = self._reader.normalized(self._method, statistics)
        if self._method or options != SpaceOptions():
            self.assembler = replace(self.assembler, space=self._reader)
        # One read builds whatever else of the cache the space and the rate need.
        numeric = [key for key in chosen if key not in offered.cameras]
        own_spans = {key: span for key, span in spans.items() if key in numeric}
        replace(self.assembler, columns=numeric, offsets=own_spans).read(self.locate([0]), np.empty)
        if spans and np.ptp(rates := self.rates) > RATE_TOLERANCE * rates[0]:
            log.warning("%s has episodes of %g to %g Hz. Pass fps= to give them one rate.", data.name, *rates[[0, -1]])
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
        return f"<{len(self):,} windows of {release.dataset} {release.name}: {', '.join(self.assembler.columns)}>"

    def __len__(self) -> int:
        return self._length

    def locate(self, indices: object) -> Located:
        return self._anchors.locate(indices)

    @property
    def action_space(self) -> ActionSpace:
        """All that deployment needs, as plain data. Its `save` writes a JSON file."""
        return self._reader.space

    @property
    def normalizer(self) -> Normalizer | None:
        return self.action_space.normalizer

    def statistics(self, per_step: bool = False) -> dict[str, Statistics]:
        """Of the state and the action in this space and at this rate, before normalising, from the train split.

        Each has the count, min, max, mean, std, q01, q10, q50, q90 and q99 of its components, pooled over the offsets.
        With `per_step`, those of a column with offsets have a row for each. `split` and `where` do not change them.
        """
        offsets, pad = self.assembler.offsets, self._tail == "pad"
        return {key: self._reader.statistics(key, offsets.get(key), pad, per_step) for key in self.action_space.names}

    def restore(self, action: Any, state: Any = None) -> Array:
        """A model's output as the robot's own commands. `state` is the sample's, and absolute actions need none."""
        return self.action_space.restore(action, self.anchor_state(state))

    def anchor_state(self, state: Any) -> Any:
        """Of a sample's states, the one at offset 0."""
        offsets = self.assembler.offsets.get(STATE)
        if state is None or offsets is None or self.action_space.actions == "absolute":
            return state
        if 0 not in offsets:
            raise RobomindError(f"These actions start from the anchor's state. Add 0 to the offsets of {STATE}.")
        return state[..., offsets.tolist().index(0), :]

    @property
    def rates(self) -> Array:
        """The distinct rates of the samples, in rising order."""
        recorded = self._store.release.episodes["fps"].to_numpy()[self._supplied()]
        return np.unique(self.timeline.fps or recorded)

    def refuse_assumed_rate(self, purpose: str) -> None:
        self.timeline.refuse_assumed_rate(self._supplied(), purpose)

    @property
    def episode_bounds(self) -> Array:
        """The index of the first sample of each unbroken run of frames, and then the number of samples."""
        return np.unique(self._anchors.ends)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        samples = self.assembler.samples(self.locate(indices))
        for sample in samples:
            sample |= {key: transform(sample[key]) for key, transform in self.transforms.items()}
        return samples if self.adapter is None else list(map(self.adapter, samples))

    def batch(self, indices: Sequence[int], lend: bool = False) -> Any:
        if self.transforms or self.adapter:
            return super().batch(indices)
        return self.assembler.batch(self.locate(indices), lend)

    def expect(self, indices: Sequence[int]) -> None:
        if self._store.reads_ahead:
            self.timeline.expect(self.assembler.rows(self.locate(indices))[0])

    def runs(self, columns: Sequence[str] | None = None) -> Iterator[Runs]:
        """A mixture may read only some of the `columns`."""
        cameras = [key for key in columns or self.assembler.columns if key in self._store.columns.cameras]
        spans = {key: span for key, span in self.assembler.offsets.items() if key in cameras}
        assembler = replace(self.assembler, columns=cameras, offsets=spans)

        def rows_of(indices: Array) -> dict[str, Array]:
            return {key: self.timeline.nearest(steps) for key, steps in assembler.rows(self.locate(indices))[0].items()}

        return find_runs(self._store, len(self), rows_of)

    @property
    def features(self) -> dict[str, object]:
        """What must be equal for samples to share a batch, by column."""
        offered, assembler = self._store.columns, self.assembler

        def feature(key: str) -> object:
            if key in offered.cameras:
                return {"size": self._store.size(key), "float": assembler.float_pictures}
            if key in offered.signals:
                return {"dtype": offered.signals[key].dtype, "shape": offered.signals[key].shape}
            return {"components": tuple(self.action_space.names[key])} if key in offered.canonical else {}

        offsets = {f"offsets of {key}": values.tolist() for key, values in assembler.offsets.items()}
        return (
            {key: feature(key) for key in assembler.columns}
            | offsets
            | asdict(self._options)
            | {"missing": self._store.mask_missing, "normalize": self._method, "normalize_per_step": self._per_step}
        )

    @property
    def report(self) -> Report:
        offered, keys = self._store.columns, self._store.release.episodes["episode_key"]

        def listed(masks: Mapping[str, Array]) -> dict[str, list[str]]:
            return {key: keys.filter(mask).to_pylist() for key, mask in masks.items() if mask.any()}

        columns, supplied = self.assembler.columns, self._supplied()
        pictures = [key for key in columns if key in offered.cameras and self._as_stored]
        return Report(
            left_out=listed({need: self._wanted_mask() & ~met for need, met in self._needs().items()}),
            resized=listed({key: supplied & offered.of_other_size(key, self._store.size(key)) for key in pictures}),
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

    def _needs(self) -> dict[str, Array]:
        """Which episodes have each thing that a sample needs."""
        columns = {key: self._store.columns.supplied(key) for key in self.assembler.columns}
        return columns | {"a sound pose": self._reader.supplied()}

    def _supplied(self) -> Array:
        return np.asarray(np.logical_and.reduce([self._wanted_mask(), *self._needs().values()]))

    @cached_property
    def _anchors(self) -> Anchors:
        segments = self.timeline.segments
        chosen = self._supplied()[segments.positions]
        offsets = np.concatenate([[0], *self.assembler.offsets.values()])
        reach = int(offsets.min()), int(offsets.max())
        return Anchors.over(segments.starts[chosen], segments.stops[chosen], reach, self._stride, self._tail)


def _require_functions(transforms: object, adapter: object) -> None:
    """Otherwise the mistake would show only at the first sample, in a worker."""
    given = transforms.values() if isinstance(transforms, Mapping) else [transforms]
    if not (transforms is None or all(map(callable, given))):
        raise RobomindError("transforms takes one function, or functions by column. Join several, as with `Compose`.")
    if not (adapter is None or callable(adapter)):
        raise RobomindError(f"adapter is {adapter!r}. It must be a function of one sample.")


def _wanted(data: ReleaseReader, split: str | None, where: filters.Where | None, failed: bool, excluded: bool) -> Array:
    episodes = data.episodes()
    try:
        matching = where is None or filters.matching(episodes, where)
    except RobomindError as error:  # A mixture gives one filter to all its datasets, whose columns may differ.
        raise RobomindError(f"{data.name} {data.release}: {error}") from None
    conditions = {
        f"in split {split!r}": in_split(data.source, split),
        "successful (see include_failed)": failed or episodes["success"].to_numpy(),
        "not excluded (see include_excluded)": excluded or episodes["excluded"].is_null().to_numpy(),
        f"a match for where={where!r}": matching,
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
