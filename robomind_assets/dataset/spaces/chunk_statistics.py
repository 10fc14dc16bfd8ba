"""Statistics of chunks of values, per step and pooled, in one pass and bounded memory.

The count, extremes, mean and deviation are exact. So are the quantiles, up to `KEPT_VALUES` values. Beyond that each
block is sorted and thinned evenly, which moves a quantile's rank by about 0.01%.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from robomind_assets.dataset.statistics import QUANTILES
from robomind_assets.model.layout import Array

KEPT_VALUES = 2**24
GOLDEN_RATIO = (5**0.5 - 1) / 2


def measure_chunks(blocks: Iterable[Iterator[Array]], chunks: int, steps: int, width: int) -> dict[str, Any]:
    """Each block yields a (chunks, width) array for every step, which is overwritten. Fortran order is fastest.

    The result has the statistics under "pooled", as lists of `width`, and under "per_step", of `steps` such lists.
    """
    thinning = -(-chunks * steps * width // KEPT_VALUES)
    kept, filled, seen = np.empty((width, steps, -(-chunks // thinning) + 1), np.float32), 0, 0
    sums, squares, origin = np.zeros((3, width, steps))
    low, high = np.full((width, steps), np.inf), np.full((width, steps), -np.inf)
    for number, block in enumerate(blocks):
        for step, values in enumerate(block):
            rows = np.ascontiguousarray(values.T)
            rows.sort()
            size = rows.shape[1]
            if not number:
                origin[:, step] = rows[:, size // 2]  # Sums of squares about it do not cancel.
            centred = rows - origin[:, step, None]
            sums[:, step] += centred.sum(axis=1)
            squares[:, step] += np.einsum("ij,ij->i", centred, centred)
            low[:, step], high[:, step] = np.minimum(low[:, step], rows[:, 0]), np.maximum(high[:, step], rows[:, -1])
            share = -(-(seen + size) // thinning) - filled
            # The phase differs from block to block, so that rounding favours neither end.
            ranks = (np.arange(share) + (0.5 + number * GOLDEN_RATIO) % 1) * (size / max(share, 1))
            kept[:, step, filled : filled + share] = rows[:, ranks.astype(np.int64)]
        seen, filled = seen + size, filled + share
    mean = origin + sums / seen
    variance = np.maximum(squares / seen - np.square(sums / seen), 0)
    levels = list(QUANTILES.values())
    by_step = np.stack([np.quantile(own[:, :filled].astype(np.float64), levels, axis=1) for own in kept], axis=-1)
    overall = np.stack([np.quantile(own[:, :filled].astype(np.float64), levels) for own in kept], axis=-1)
    per_step = {"min": low.T, "max": high.T, "mean": mean.T, "std": np.sqrt(variance).T}
    pooled = {"min": low.min(axis=1), "max": high.max(axis=1), "mean": mean.mean(axis=1)}
    pooled["std"] = np.sqrt(variance.mean(axis=1) + mean.var(axis=1))

    def listed(count: int, moments: dict[str, Array], quantiles: Array) -> dict[str, Any]:
        named = moments | dict(zip(QUANTILES, quantiles, strict=True))
        return {"count": count} | {name: values.tolist() for name, values in named.items()}

    return {"pooled": listed(seen * steps, pooled, overall), "per_step": listed(seen, per_step, by_step)}
