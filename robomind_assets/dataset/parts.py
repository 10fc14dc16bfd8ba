"""Choosing part of a release: the episodes that meet a condition, or a sample of them."""

import numpy as np
import pyarrow as pa

from robomind_assets.dataset import filters
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import Array, digest


def choose_part(episodes: pa.Table, where: filters.Where | None, fraction: float | None) -> Array:
    """Whether each episode is in the part. Excluded episodes are in none.

    A sample takes its share of each split, and at least one episode. It depends on the keys alone, and a smaller
    fraction's is within a larger one's.
    """
    if fraction is not None and not 0 < fraction <= 1:
        raise RobomindError(f"The fraction is {fraction}. Give a number above 0 and up to 1, such as 0.1 for a tenth.")
    chosen = episodes["excluded"].is_null().to_numpy() & (where is None or filters.matching(episodes, where))
    if not chosen.any():
        filters.refuse_unknown_values(episodes, where)
        raise RobomindError(f"No episode is left: none that is not excluded matches {where!r}. Widen the condition.")
    if fraction is None:
        return np.asarray(chosen)
    ranks = np.array([digest("sample", key) for key in episodes["episode_key"].to_pylist()])
    splits, default = episodes["split"].to_numpy(), episodes["default"].to_numpy()
    sample = np.zeros(len(episodes), bool)
    for split, trained_on in set(zip(splits[chosen], default[chosen], strict=True)):
        peers = np.flatnonzero(chosen & (splits == split) & (default == trained_on))
        count = max(int(trained_on), round(fraction * len(peers)))
        sample[peers[np.argsort(ranks[peers])[:count]]] = True
    if not sample.any():
        raise RobomindError(f"{fraction:g} of {chosen.sum():,} episodes is none. Give a larger fraction.")
    return sample
