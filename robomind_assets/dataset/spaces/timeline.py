"""A release's segments as steps at one rate. Signals are interpolated, and all else is that of the nearest frame."""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from robomind_assets.dataset.columns import with_assumed_rate
from robomind_assets.dataset.release_store import ReleaseStore
from robomind_assets.dataset.segments import Segments
from robomind_assets.dataset.spaces.components import components_of
from robomind_assets.dataset.store import Allocate, Destinations, Read
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import ACTION, STATE, Array

# Positions are rounded to this many decimals, so that a step that falls on a frame is exactly that frame.
DECIMALS = 6
# Rates that differ by less than this share count as one.
RATE_TOLERANCE = 0.01


class Timeline:
    """A `FrameStore` whose rows are steps. Without `fps`, or if every episode has that rate, they are the frames.

    An episode whose rate is within `tolerance` of `fps`, as a share of it, is taken as it is.
    """

    def __init__(self, store: ReleaseStore, fps: float | None = None, tolerance: float = 0) -> None:
        self.store, self.fps, self._tolerance = store, fps, tolerance
        self.components = cache(partial(components_of, store))

    def __reduce__(self) -> tuple[Any, ...]:
        return Timeline, (self.store, self.fps, self._tolerance)

    @cached_property
    def frames_per_step(self) -> Array:
        """By episode."""
        rates = self.store.release.episodes["fps"].to_numpy()
        ratios = rates / (self.fps or rates)
        return np.asarray(np.where(np.abs(ratios - 1) <= self._tolerance, 1, ratios))

    @cached_property
    def resamples(self) -> bool:
        return bool((self.frames_per_step != 1).any())

    @cached_property
    def segments(self) -> Segments:
        """In steps. Each begins on its segment's first frame, and ends on or before its last."""
        frames = self.store.segments
        if not self.resamples:
            return frames
        spans = (frames.stops - frames.starts - 1) / self.frames_per_step[frames.positions]
        lengths = spans.round(DECIMALS).astype(np.int64) + 1
        stops = np.cumsum(lengths)
        return Segments(frames.positions, stops - lengths, stops, np.zeros(0, np.int64))

    def refuse_assumed_rate(self, episodes: Array, purpose: str) -> None:
        release = self.store.release
        if (assumed := with_assumed_rate(release) & episodes).any():
            rate = release.episodes["fps"][int(assumed.argmax())].as_py()
            raise RobomindError(f"{release.dataset} cannot be {purpose}. {assumed_rate_note(release.dataset, rate)}")

    def read(self, rows: Mapping[str, Array], allocate: Allocate, into: Destinations | None = None) -> Read:
        if not self.resamples:
            return self.store.read(rows, allocate, into)
        numbers = {key: self.values(key, steps) for key, steps in rows.items() if self._is_signal(key)}
        others = {key: self.nearest(steps) for key, steps in rows.items() if key not in numbers}
        return {**self.store.read(others, allocate, into), **numbers}

    def expect(self, rows: Mapping[str, Array]) -> None:
        self.store.expect({key: self.nearest(steps) for key, steps in rows.items()})

    def values(self, key: str, steps: Array) -> Array:
        """The state, the action, the time or a source signal. Whole numbers, truth values and text are held."""
        if not self.resamples:
            return self.store.values(key, steps)
        if key == ACTION and self.store.columns.usual_layout.recipe.next_state:
            return self.values(STATE, self.following(steps))
        if not self._is_signal(key):
            return self.store.values(key, self.nearest(steps))
        exact = self._exact(steps)
        before, fraction = self.store.values(key, exact.astype(np.int64)), (exact % 1)[..., None]
        if before.dtype.kind != "f" or not steps.size:
            return before
        after = self.store.values(key, np.ceil(exact).astype(np.int64))
        if key == "timestamp":
            return np.asarray(before + fraction[..., 0] * (after - before), before.dtype)
        flat = (*steps.shape, -1)
        with np.errstate(invalid="ignore"):
            return (
                self.components(key).between(before.reshape(flat), after.reshape(flat), fraction).reshape(before.shape)
            )

    def nearest(self, steps: Array) -> Array:
        """The release's row for each step."""
        return np.asarray(self._exact(steps) + 0.5, np.int64) if self.resamples else steps

    def following(self, steps: Array) -> Array:
        """The next step, or the same one at the end of a segment."""
        last = self.segments.stops[self._segment_of(steps)] - 1
        return np.asarray(np.minimum(steps + 1, last))

    def _segment_of(self, steps: Array) -> Array:
        return np.asarray(self.segments.starts.searchsorted(steps, "right") - 1)

    def _exact(self, steps: Array) -> Array:
        """The release's rows, with fractions."""
        number, frames = self._segment_of(steps), self.store.segments
        within = (steps - self.segments.starts[number]) * self.frames_per_step[frames.positions[number]]
        rows, last = frames.starts[number] + within.round(DECIMALS), frames.stops[number] - 1
        return np.asarray(np.minimum(rows, last))

    def _is_signal(self, key: str) -> bool:
        signal = self.store.columns.signals.get(key)
        return key == "timestamp" or key in self.store.columns.canonical or bool(signal and not signal.per_episode)


def refuse_unlike_rates(rates_by_dataset: Sequence[tuple[str, Sequence[float]]], remedy: str) -> None:
    rates = sorted((rate, dataset) for dataset, own in rates_by_dataset for rate in own)
    (slowest, slow), (fastest, fast) = rates[0], rates[-1]
    if fastest > slowest * (1 + RATE_TOLERANCE):
        raise RobomindError(f"{slow} has samples at {slowest:g} Hz, and {fast} at {fastest:g} Hz. {remedy}")


def assumed_rate_note(dataset: str, fps: float) -> str:
    return (
        f"The rate of {dataset}, {fps:g} Hz, is assumed: its files do not state one. "
        f"To state it, set `fps` under [datasets.{dataset}] in robomind.toml and build again."
    )
