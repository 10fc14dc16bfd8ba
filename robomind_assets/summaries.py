"""Exact statistics of float32 columns in two passes, with memory that does not grow with the rows.

Each float32 maps to a 32-bit integer of the same order. The first pass counts the integers' upper halves, which tells
the bucket that each quantile lies in. The second counts the lower halves within those buckets, which gives its value.
Parts of the data are summarised apart, in any process, and merged.
"""

from dataclasses import dataclass

import numpy as np

from robomind_assets.layout import Array

QUANTILES = {"q01": 0.01, "q10": 0.10, "q50": 0.50, "q90": 0.90, "q99": 0.99}
HALF = 16
SIGN = np.uint32(1 << 31)


@dataclass(frozen=True)
class Counts:
    """How often each key occurs. A key is a component's number followed by the bits of a value."""

    keys: Array
    counts: Array

    @classmethod
    def of(cls, keys: Array) -> "Counts":
        return cls(*np.unique(keys, return_counts=True))

    def __add__(self, other: "Counts") -> "Counts":
        keys = np.concatenate([self.keys, other.keys])
        order = np.argsort(keys, kind="stable")  # Merges two sorted runs in linear time.
        keys, counts = keys[order], np.concatenate([self.counts, other.counts])[order]
        firsts = np.flatnonzero(np.diff(keys, prepend=-1))
        return Counts(keys[firsts], np.add.reduceat(counts, firsts) if len(keys) else counts)


@dataclass(frozen=True)
class Summary:
    """The first pass over some rows."""

    count: int
    mean: Array
    squares: Array
    min: Array
    max: Array
    buckets: Counts

    @classmethod
    def of(cls, values: Array) -> "Summary":
        exact = values.astype(np.float64)
        mean = exact.mean(axis=0)
        squares = np.square(exact - mean).sum(axis=0)
        return cls(len(values), mean, squares, exact.min(axis=0), exact.max(axis=0), Counts.of(_keys(values) >> HALF))

    def __add__(self, other: "Summary") -> "Summary":
        count, shift = self.count + other.count, other.mean - self.mean
        return Summary(
            count,
            self.mean + shift * (other.count / count),
            self.squares + other.squares + np.square(shift) * (self.count * other.count / count),
            np.minimum(self.min, other.min),
            np.maximum(self.max, other.max),
            self.buckets + other.buckets,
        )

    @property
    def std(self) -> Array:
        return np.asarray((self.squares / self.count) ** 0.5)

    def wanted_buckets(self) -> Array:
        return np.asarray(np.unique(self._locate()[0]))

    def quantiles(self, refined: Counts) -> dict[str, Array]:
        """What `np.quantile` gives, from the sum of `refine` over the same rows."""
        buckets, ranks = self._locate()
        ends = np.cumsum(refined.counts)
        before = (ends - refined.counts)[np.searchsorted(refined.keys, buckets << HALF)]
        below, above = _values(refined.keys[np.searchsorted(ends, before + ranks, side="right")])
        return dict(zip(QUANTILES, below + (above - below) * (self._positions() % 1)[:, None], strict=True))

    def _positions(self) -> Array:
        return np.array([quantile * (self.count - 1) for quantile in QUANTILES.values()])

    def _locate(self) -> tuple[Array, Array]:
        """The bucket of the values on either side of each quantile of each component, and their rank within it."""
        sides = np.stack([np.floor(self._positions()), np.ceil(self._positions())]).astype(np.int64)
        ranks = sides[..., None] + np.arange(len(self.mean)) * self.count
        ends = np.cumsum(self.buckets.counts)
        found = np.searchsorted(ends, ranks, side="right")
        return self.buckets.keys[found], ranks - (ends - self.buckets.counts)[found]


def refine(values: Array, buckets: Array) -> Counts:
    """The second pass over some rows."""
    keys = _keys(values)
    return Counts.of(keys[np.isin(keys >> HALF, buckets)])


def _keys(values: Array) -> Array:
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    ordered = np.where(bits & SIGN, ~bits, bits | SIGN)
    return np.asarray(ordered + (np.arange(values.shape[1], dtype=np.int64) << 2 * HALF))


def _values(keys: Array) -> Array:
    ordered = keys.astype(np.uint32)
    return np.where(ordered & SIGN, ordered ^ SIGN, ~ordered).view(np.float32).astype(np.float64)
