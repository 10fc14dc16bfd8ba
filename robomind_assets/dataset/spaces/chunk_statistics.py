"""Statistics of chunks of values, per step and pooled, in one pass and bounded memory.

The count, extremes, mean and deviation are exact. So are the quantiles, up to `KEPT_VALUES` values. Beyond that each
block is thinned evenly, in time and then in sorted order, which moves a quantile's rank by a few hundredths of 1%.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from robomind_assets.dataset.statistics import QUANTILES
from robomind_assets.model.layout import Array

KEPT_VALUES = 2**24
# Sorting is the slow part, and neighbouring frames say nearly the same.
SORTED_PER_KEPT = 6
GOLDEN_RATIO = (5**0.5 - 1) / 2


def measure_chunks(blocks: Iterable[Iterator[Array]], chunks: int, steps: int, width: int) -> dict[str, Any]:
    """Each block yields a (chunks, width) array for every step. Fortran order is fastest.

    The result has the statistics under "pooled", as lists of `width`, and under "per_step", of `steps` such lists.
    """
    thinning = -(-chunks * steps * width // KEPT_VALUES)
    stride = max(1, thinning // SORTED_PER_KEPT)
    kept, filled, seen = np.empty((width, steps, -(-chunks // thinning) + 1), np.float32), 0, 0
    sums, squares, origin = np.zeros((3, width, steps))
    low, high = np.full((width, steps), np.inf), np.full((width, steps), -np.inf)
    for number, block in enumerate(blocks):
        for step, values in enumerate(block):
            rows = np.ascontiguousarray(values.T)
            size = rows.shape[1]
            if not number:
                origin[:, step] = rows.mean(axis=1)  # Sums of squares about it do not cancel.
            centred = rows - origin[:, step, None]
            sums[:, step] += centred.sum(axis=1)
            squares[:, step] += np.einsum("ij,ij->i", centred, centred)
            least, greatest = low[:, step], high[:, step]
            np.minimum(least, rows.min(axis=1), out=least)
            np.maximum(greatest, rows.max(axis=1), out=greatest)
            share = -(-(seen + size) // thinning) - filled
            # The phase differs from block to block, so that rounding favours neither end.
            ordered = np.sort(rows[:, (number + step) % min(stride, size) :: stride])
            ranks = (np.arange(share) + (0.5 + number * GOLDEN_RATIO) % 1) * (ordered.shape[1] / max(share, 1))
            kept[:, step, filled : filled + share] = ordered[:, ranks.astype(np.int64)]
        seen, filled = seen + size, filled + share
    mean = origin + sums / seen
    variance = np.maximum(squares / seen - np.square(sums / seen), 0)
    by_step = np.stack([_quantiles(own[:, :filled]) for own in kept], axis=-1)
    overall = np.stack([_quantiles(own[:, :filled].ravel()) for own in kept], axis=-1)
    per_step = {"min": low.T, "max": high.T, "mean": mean.T, "std": np.sqrt(variance).T}
    pooled = {"min": low.min(axis=1), "max": high.max(axis=1), "mean": mean.mean(axis=1)}
    pooled["std"] = np.sqrt(variance.mean(axis=1) + mean.var(axis=1))

    def listed(count: int, moments: dict[str, Array], quantiles: Array) -> dict[str, Any]:
        named = moments | dict(zip(QUANTILES, quantiles, strict=True))
        return {"count": count} | {name: values.tolist() for name, values in named.items()}

    return {"pooled": listed(seen * steps, pooled, overall), "per_step": listed(seen, per_step, by_step)}


def _quantiles(values: Array) -> Array:
    """What `np.quantile` gives over the last axis. One sort is several times faster than its partitions."""
    ordered = np.sort(values).T
    positions = np.array(list(QUANTILES.values())) * (len(ordered) - 1)
    below, above = (ordered[side(positions).astype(np.int64)].astype(np.float64) for side in (np.floor, np.ceil))
    return np.asarray(below + ((above - below).T * (positions % 1)).T)
