"""Runs: the samples whose video pictures are decoded together, and the memory that it takes to keep those."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from robomind_assets.dataset.release_store import ReleaseStore
from robomind_assets.media.pool import RECORD_BYTES
from robomind_assets.model.layout import Array

# The most samples in a run. The first of these that lets the pool mix well enough is taken.
LENGTH_LIMITS = (16, 8, 4, 2, 1)
# Shorter groups of pictures are joined, which saves requests to an object store.
USUAL_FRAMES = 8
SAMPLES_AT_ONCE = 2**20
MEASURED_RUNS = 64


@dataclass(frozen=True, eq=False)
class Runs:
    """Run i is the samples `bounds[i]` to `bounds[i + 1]`, or those places of `indices` where that is given.

    If each run's samples are spread over n samples of an epoch, the pool holds about n times `bytes_per_sample`.
    """

    bounds: Array
    bytes_per_sample: float = 0
    indices: Array | None = None

    @classmethod
    def of_single_samples(cls, count: int) -> Runs:
        return cls(np.arange(count + 1))

    @cached_property
    def longest(self) -> int:
        return int(np.diff(self.bounds).max())

    @cached_property
    def _places(self) -> Array | None:
        return None if self.indices is None else np.argsort(self.indices)

    def samples_at(self, places: Array) -> Array:
        return places if self.indices is None else np.asarray(self.indices[places])

    def from_each_on(self, samples: Sequence[int]) -> list[int]:
        """These samples, and all that follow them in their runs."""
        places = np.asarray(samples) if self._places is None else self._places[samples]
        stops = self.bounds[self.bounds.searchsorted(places, "right")]
        return list(dict.fromkeys(self.samples_at(ranges(places, stops)).tolist()))

    def among(self, kept: Array) -> Runs:
        """For only these samples, which are in rising order and are numbered anew."""
        samples = self.samples_at(np.arange(self.bounds[-1]))
        is_kept = np.isin(samples, kept)
        bounds = np.unique(np.append(0, np.cumsum(is_kept))[self.bounds])
        return Runs(
            bounds, self.bytes_per_sample, None if self.indices is None else kept.searchsorted(samples[is_kept])
        )

    def repeated_to(self, count: int) -> Runs:
        """For `count` samples, of which sample i is our `i * len // count`. Each repeat is in a run of its own."""
        own = int(self.bounds[-1])
        if count == own:
            return self
        originals = np.arange(count) * own // count
        repeats = np.arange(count) - originals.searchsorted(originals)
        numbers = repeats * len(self.bounds) + self.bounds.searchsorted(originals, "right")
        indices = np.argsort(numbers, kind="stable")
        starts = np.flatnonzero(np.diff(numbers[indices], prepend=-1))
        return Runs(np.append(starts, count), self.bytes_per_sample, indices)

    @classmethod
    def joined(cls, parts: Sequence[Runs]) -> Runs:
        counts = [int(part.bounds[-1]) for part in parts]
        placed = list(zip(parts, np.cumsum([0, *counts]), strict=False))
        bounds = np.concatenate([[0], *(part.bounds[1:] + start for part, start in placed)])
        indices = None
        if any(part.indices is not None for part in parts):
            indices = np.concatenate([part.samples_at(np.arange(part.bounds[-1])) + start for part, start in placed])
        return cls(bounds, float(np.average([part.bytes_per_sample for part in parts], weights=counts)), indices)


def ranges(starts: Array, stops: Array) -> Array:
    """Every number from each start up to its stop, end to end."""
    lengths = stops - starts
    return np.asarray(np.repeat(stops - np.cumsum(lengths), lengths) + np.arange(lengths.sum()))


def find_runs(store: ReleaseStore, count: int, rows_of: Callable[[Array], Mapping[str, Array]]) -> Iterator[Runs]:
    """For each of `LENGTH_LIMITS`. `rows_of` gives the release's rows that some samples read, by camera.

    A run starts where the earliest picture of a sample passes a keyframe. A sample without video is a run alone.
    """
    cameras = {key: store.reads_video(key) for key in rows_of(np.zeros(1, np.int64))}
    if not any(is_video.any() for is_video in cameras.values()):
        yield from [Runs.of_single_samples(count)] * len(LENGTH_LIMITS)
        return
    lead = max(cameras, key=lambda key: int(cameras[key].sum()))
    bounds = np.append(_run_starts(store, count, lead, lambda samples: rows_of(samples)[lead]), count)
    for limit in LENGTH_LIMITS:
        bounds = _split(bounds, limit)
        yield Runs(bounds, _bytes_per_sample(store, bounds, rows_of))


def _run_starts(store: ReleaseStore, count: int, key: str, rows_of: Callable[[Array], Array]) -> Array:
    is_video, starts, previous = store.reads_video(key), [], -1
    for first in range(0, count, SAMPLES_AT_ONCE):
        samples = np.arange(first, min(first + SAMPLES_AT_ONCE, count))
        rows = rows_of(samples).reshape(len(samples), -1).min(axis=1)
        positions = store.release.starts.searchsorted(rows, "right") - 1
        cuts, in_video = [np.zeros(1, np.int64)], is_video[positions]
        videos = positions[in_video]
        for position in np.unique(videos).tolist():
            clip = store.release.clip(position, key)
            keyframes = clip.track.keyframe_rows(len(clip))
            cuts.append(store.release.starts[position] + keyframes[np.diff(keyframes // USUAL_FRAMES, prepend=-1) > 0])
        cut_rows = np.concatenate(cuts)
        last_cuts = cut_rows[cut_rows.searchsorted(rows, "right") - 1]
        groups = np.where(in_video, last_cuts, -1)
        starts.append(samples[(np.diff(groups, prepend=previous) != 0) | (groups < 0)])
        previous = groups[-1]
    return np.concatenate(starts)


def _split(bounds: Array, limit: int) -> Array:
    """Longer runs are cut into equal parts."""
    lengths = np.diff(bounds)
    parts = -(-lengths // limit)
    part = ranges(np.zeros_like(parts), parts)
    starts = np.repeat(bounds[:-1], parts) + part * np.repeat(lengths, parts) // np.repeat(parts, parts)
    return np.append(starts, bounds[-1])


def _bytes_per_sample(store: ReleaseStore, bounds: Array, rows_of: Callable[[Array], Mapping[str, Array]]) -> float:
    """Measured on some runs. A picture is kept from the first sample of its run to the last one that reads it."""
    chosen = np.random.default_rng(0).integers(len(bounds) - 1, size=MEASURED_RUNS)
    total = 0.0
    for start, stop in zip(bounds[chosen].tolist(), bounds[chosen + 1].tolist(), strict=True):
        for key, rows in rows_of(np.arange(start, stop)).items():
            last_reader = {row: step for step, own in enumerate(rows.reshape(stop - start, -1).tolist()) for row in own}
            if steps := sum(last_reader.values()):
                total += (store.pooled_bytes(key, rows.item(0)) + RECORD_BYTES) * steps / (stop - start)
    return total / int(np.sum(bounds[chosen + 1] - bounds[chosen]))
