"""`shuffle="runs"`: an order in which few runs are open at a time, and the pool that keeps their pictures meanwhile."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from robomind_assets.dataset.runs import Runs, ranges
from robomind_assets.dataset.spaces.chunk_statistics import GOLDEN_RATIO
from robomind_assets.media.pool import PicturePool
from robomind_assets.model.layout import Array

POOL_MEGABYTES = 500
# The rest of the pool is for what is read ahead, and for the swings about the mean.
PLANNED_SHARE = 0.85
FEWEST_OPEN_RUNS, MOST_OPEN_RUNS = 32, 2048
# A worker takes several times as long over these samples as an object store takes to answer.
SAMPLES_AHEAD = 96


@dataclass(frozen=True, eq=False)
class Mixing:
    """Runs start one after another in a random order, and each has its samples, in order, over the next `span`."""

    runs: Runs
    span: int

    @classmethod
    def within(cls, pool_bytes: int, batch_size: int, choices: Iterable[Runs]) -> Mixing | None:
        """With the longest runs of which the pool keeps enough open to give each sample of a batch its own.

        None if those are single samples, whose best order is uniform.
        """
        for runs in choices:
            if runs.longest == 1:
                break
            span = int(PLANNED_SHARE * pool_bytes / max(runs.bytes_per_sample, 1))
            if span / runs.longest >= max(batch_size, FEWEST_OPEN_RUNS):
                return cls(runs, min(span, max(2 * batch_size, MOST_OPEN_RUNS) * runs.longest))
        return None

    def batches(self, random: np.random.Generator, share: Array, batch_size: int, pools: int) -> Array:
        """Some samples of an epoch, in batches that go to the `pools` in turn. Few runs are in more than one pool.

        `share` numbers them as they lie when the shuffled runs are put end to end.
        """
        shuffled = random.permutation(len(self.runs.bounds) - 1)
        starts, lengths = self.runs.bounds[shuffled], np.diff(self.runs.bounds)[shuffled]
        ends = np.cumsum(lengths)
        pool_of_place = np.arange(len(share)) // batch_size % pools
        ordered = np.empty(len(share), np.int64)
        for pool, own in enumerate(np.split(share, np.cumsum(np.bincount(pool_of_place))[:-1])):
            run = ends.searchsorted(own, "right")
            step = own - (ends - lengths)[run]
            # Evenly spread phases keep the pool level, and short runs as likely as long ones at any time.
            times = np.arange(len(own)) - step + (step + run * GOLDEN_RATIO % 1) * self.span / lengths[run]
            batch_starts = np.arange(pool * batch_size, len(share), pools * batch_size)
            places = ranges(batch_starts, np.minimum(batch_starts + batch_size, len(share)))
            ordered[places] = (starts[run] + step)[np.argsort(times, kind="stable")]
        return self.runs.samples_at(ordered)


class OpenRuns:
    """One worker's pool. A run's samples come in order, so any sample tells which are yet to come.

    That takes nothing but the indices, which is all that Accelerate passes on, and holds after resuming too.
    """

    def __init__(self, runs: Runs, pool_bytes: int) -> None:
        self._runs, self.pool = runs, PicturePool(pool_bytes)
        self._expected: set[int] = set()

    @contextmanager
    def reading(
        self, indices: Sequence[int], following: Iterable[Sequence[int]], expect: Callable[[Sequence[int]], None]
    ) -> Iterator[None]:
        """Read the batch of `indices` within this. `following` are this worker's next batches, where they are known."""
        with self.pool.in_use():
            for batch in (indices, *following):
                if new := [index for index in batch if index not in self._expected]:
                    coming = [index for index in self._runs.from_each_on(new) if index not in self._expected]
                    self._expected.update(coming)
                    expect(coming)
            self._expected.difference_update(indices)
            yield

    def close(self) -> None:
        self.pool.clear()
        self._expected.clear()
