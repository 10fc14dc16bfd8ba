"""Exact statistics of float32 columns in two passes, with memory that does not grow with the rows.

Each float32 maps to a 32-bit integer of the same order. The first pass counts the integers' upper halves, which tells
the bucket that each quantile lies in. The second counts the lower halves within those buckets, which gives its value.
Parts of the data are summarised apart, in any process, and merged.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from robomind_assets.model.layout import Array

QUANTILES = {"q01": 0.01, "q10": 0.10, "q50": 0.50, "q90": 0.90, "q99": 0.99}
HALF = 16
LOWER = (1 << HALF) - 1
SIGN = np.uint32(1 << 31)


class Tally(NamedTuple):
    """How often each key occurs, in the keys' order. A key is a component's number followed by the bits of a value."""

    keys: Array
    counts: Array


@dataclass(frozen=True)
class Counts:
    """A sum of tallies. Only those of like size are merged, or adding many small ones would take quadratic time."""

    parts: tuple[Tally, ...]

    @classmethod
    def of(cls, keys: Array) -> Counts:
        distinct, counts = np.unique(keys, return_counts=True)
        return cls((Tally(distinct.astype(np.int64), counts),))

    def __add__(self, other: Counts) -> Counts:
        parts = [*self.parts, other.whole()]
        while len(parts) > 1 and 2 * len(parts[-1].keys) >= len(parts[-2].keys):
            parts[-2:] = [_merged(parts[-2:])]
        return Counts(tuple(parts))

    def whole(self) -> Tally:
        return _merged(self.parts) if len(self.parts) > 1 else self.parts[0]


@dataclass(frozen=True)
class Ranks:
    """The bucket of the values on either side of each quantile of each component, and their rank within it."""

    buckets: Array
    within: Array
    fractions: Array

    @property
    def wanted_buckets(self) -> Array:
        return np.asarray(np.unique(self.buckets))

    def quantiles(self, refined: Counts) -> dict[str, Array]:
        """What `np.quantile` gives, from the sum of `refine` over the same rows, for these buckets at least."""
        keys, counts = refined.whole()
        ends = np.cumsum(counts)
        before = (ends - counts)[np.searchsorted(keys, self.buckets << HALF)]
        below, above = _values(keys[np.searchsorted(ends, before + self.within, side="right")])
        return dict(zip(QUANTILES, below + (above - below) * self.fractions[:, None], strict=True))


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
    def of(cls, values: Array) -> Summary:
        components = np.ascontiguousarray(values.T)  # NumPy is several times faster along rows.
        exact = components.astype(np.float64)
        mean, low, high = exact.mean(axis=1), exact.min(axis=1), exact.max(axis=1)
        exact -= mean[:, None]
        squares = np.square(exact, out=exact).sum(axis=1)
        return cls(len(values), mean, squares, low, high, Counts.of(_buckets(_ordered(components))))

    def __add__(self, other: Summary) -> Summary:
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

    def ranks(self) -> Ranks:
        positions = np.array([quantile * (self.count - 1) for quantile in QUANTILES.values()])
        sides = np.stack([np.floor(positions), np.ceil(positions)]).astype(np.int64)
        ranks = sides[..., None] + np.arange(len(self.mean)) * self.count
        keys, counts = self.buckets.whole()
        ends = np.cumsum(counts)
        found = np.searchsorted(ends, ranks, side="right")
        return Ranks(keys[found], ranks - (ends - counts)[found], positions % 1)


def refine(values: Array, buckets: Array) -> Counts:
    """The second pass over some rows."""
    ordered = _ordered(values.T)
    own = _buckets(ordered)
    # One table serves all components: a bucket that only another one wants is weeded out from the few that pass.
    wanted = np.zeros(1 << HALF, bool)
    wanted[buckets & LOWER] = True
    near = np.flatnonzero(wanted.take(ordered >> HALF))
    near = near[np.isin(own.take(near), buckets)]
    return Counts.of(own.take(near).astype(np.int64) << HALF | ordered.take(near) & LOWER)


def _merged(tallies: Sequence[Tally]) -> Tally:
    keys, counts = map(np.concatenate, zip(*tallies, strict=True))
    order = np.argsort(keys, kind="stable")  # Merges sorted runs in linear time.
    keys, counts = keys[order], counts[order]
    firsts = np.flatnonzero(np.diff(keys, prepend=-1))
    return Tally(keys[firsts], np.add.reduceat(counts, firsts) if len(keys) else counts)


def _ordered(components: Array) -> Array:
    """Unsigned integers in the order of the values: a negative one has all its bits flipped, any other its sign."""
    bits = np.ascontiguousarray(components, np.float32).view(np.int32)
    return np.asarray(bits.view(np.uint32) ^ ((bits >> 31).view(np.uint32) | SIGN))


def _buckets(ordered: Array) -> Array:
    """In the smallest type that holds them, since they are sorted."""
    numbers = np.arange(len(ordered), dtype=np.uint32 if len(ordered) <= 1 << HALF else np.int64)
    return np.asarray(ordered >> HALF | numbers[:, None] << HALF)


def _values(keys: Array) -> Array:
    ordered = keys.astype(np.uint32)
    return np.where(ordered & SIGN, ordered ^ SIGN, ~ordered).view(np.float32).astype(np.float64)
