"""Statistics in LeRobot's form: the release's own for state and action, and measured here for the other features."""

from collections.abc import Iterator
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from robomind_assets.dataset.lerobot.meta import CONTROL_FEATURES, Statistics, is_depth, is_picture
from robomind_assets.dataset.lerobot.view import View
from robomind_assets.dataset.spaces.describe import space_by_position
from robomind_assets.dataset.spaces.reader import SpaceReader
from robomind_assets.dataset.statistics import QUANTILES, Summary, refine
from robomind_assets.model.layout import ACTION, Array

NAMES = ("min", "max", "mean", "std", *QUANTILES)
SAMPLED_PICTURES = 128
SAMPLED_SIDE = 128
ROWS_AT_ONCE = 2**16


def train_statistics(view: View) -> Statistics:
    """Over the view's train episodes, whichever split the view shows. Empty if the release has none."""
    train = view.of_split("train")
    if not train.has_episodes:
        return {}
    published = {row.feature: row for row in view.release.statistics if train.has_published_statistics}
    stats = measure(train, range(train.meta.total_frames), SAMPLED_PICTURES, skip=(*published, *CONTROL_FEATURES))
    for key, row in published.items():
        shape = view.meta.features[key]["shape"]
        stats[key] = {name: np.reshape(getattr(row, name), shape) for name in NAMES} | {"count": np.array([row.count])}
    return stats


def action_statistics(
    view: View, is_relative: Array, offsets: Array, pad: bool = False, per_step: bool = False
) -> dict[str, Any]:
    """Of the train split's chunks, for a trainer that subtracts the state by position where `is_relative`."""
    train = view.of_split("train")
    episodes = np.isin(np.arange(len(view.release.episodes)), train.positions)
    reader = SpaceReader(train.timeline, space_by_position(train.timeline, is_relative))
    return reader.statistics(ACTION, offsets, pad, per_step, episodes)


def measure(view: View, indices: range, pictures: int, skip: tuple[str, ...] = ()) -> Statistics:
    """Numbers are measured in every frame, and pictures in so many, evenly spaced."""
    sampled = np.unique(np.linspace(indices[0], indices[-1], pictures).round().astype(np.int64))
    return {
        key: _of_pictures(view, key, sampled) if is_picture(feature) else _of_numbers(view, key, indices)
        for key, feature in view.meta.features.items()
        if key not in skip and feature["dtype"] != "string"
    }


def _of_numbers(view: View, key: str, indices: range) -> dict[str, Array]:
    def parts() -> Iterator[Array]:
        for start in indices[::ROWS_AT_ONCE]:
            rows = np.arange(start, min(start + ROWS_AT_ONCE, indices.stop))
            yield view.values(key, rows).reshape(len(rows), -1)

    # A source's other signals may hold NaN or infinity, and then so do their statistics.
    with np.errstate(invalid="ignore", over="ignore"):
        summary = reduce(add, map(Summary.of, parts()))
        ranks = summary.ranks()
        quantiles = ranks.quantiles(reduce(add, (refine(part, ranks.wanted_buckets) for part in parts())))
    stats = {name: getattr(summary, name) for name in ("min", "max", "mean", "std")} | quantiles
    shape = view.meta.features[key]["shape"]
    return {name: values.reshape(shape) for name, values in stats.items()} | {"count": np.array([len(indices)])}


def _of_pictures(view: View, key: str, indices: Array) -> dict[str, Array]:
    """By channel, as (channels, 1, 1), with colour from 0 to 1."""
    feature = view.meta.features[key]
    step = -(-max(feature["shape"]) // SAMPLED_SIDE)
    sampled = np.concatenate([view.values(key, index[None])[:, ::step, ::step].copy() for index in indices])
    channels = np.ascontiguousarray(sampled.reshape(-1, sampled.shape[-1]).T)
    moments = [getattr(channels, name)(axis=1) for name in ("min", "max", "mean", "std")]
    stats = np.array([*moments, *np.quantile(channels, list(QUANTILES.values()), axis=1)], np.float64)
    stats /= 1 if is_depth(feature) else 255
    return dict(zip(NAMES, stats[..., None, None], strict=True)) | {"count": np.array([len(indices)])}
