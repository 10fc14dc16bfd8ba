"""Statistics of the state, the action and derived columns, over the frames that default training sees."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from robomind_assets.dataset.segments import Segments
from robomind_assets.dataset.statistics import Counts, Ranks, Summary, refine
from robomind_assets.execution.context import BuildContext
from robomind_assets.lake.frames import Frames, Group
from robomind_assets.model.layout import Array
from robomind_assets.model.records import ReleasedEpisode, StatisticsRow
from robomind_assets.pipeline.curation.selection import select

Mergeable = TypeVar("Mergeable", Summary, Counts)
# The version of some statistics, and the groups that they cover beyond those of the steps before.
Step: TypeAlias = tuple[str, Sequence[Group[ReleasedEpisode]]]


@dataclass(frozen=True)
class Measured:
    rows: list[StatisticsRow]
    episodes: int
    recomputed: bool


def refresh_train_statistics(build: BuildContext) -> Measured:
    selection = select(build)
    version, stored = selection.statistics_version, build.db.rows(StatisticsRow)
    if stored and stored[0].version == version:
        return Measured(stored, len(selection.train), False)
    (rows,) = compute(build, [(version, Frames.open(build.db).groups(selection.train))])
    return Measured(rows, len(selection.train), build.db.replace(StatisticsRow, rows))


def compute(build: BuildContext, steps: Sequence[Step]) -> list[list[StatisticsRow]]:
    """The statistics after each step, in two passes over them all."""
    first = [
        {key: (_moments(summary), summary.ranks()) for key, summary in summaries.items()}
        for summaries in _running_totals(build, "Measuring", _summarise, steps)
    ]
    wanted = {key: np.unique([each[key][1].buckets for each in first if key in each]) for key in first[-1]}
    second = _running_totals(build, "Finding quantiles", partial(_refine, wanted), steps)
    return [
        [_row(key, version, *each, refined[key]) for key, each in features.items()]
        for (version, _), features, refined in zip(steps, first, second, strict=True)
    ]


def _moments(summary: Summary) -> dict[str, Any]:
    return {"count": summary.count} | {name: getattr(summary, name).tolist() for name in ("min", "max", "mean", "std")}


def _row(feature: str, version: str, moments: dict[str, Any], ranks: Ranks, refined: Counts) -> StatisticsRow:
    quantiles = {name: values.tolist() for name, values in ranks.quantiles(refined).items()}
    return StatisticsRow(feature=feature, version=version, **moments, **quantiles)


def _kept_frames(group: Group[ReleasedEpisode]) -> Iterator[tuple[str, Array]]:
    episodes, segments = list(map(group.canonical, group.episodes)), Segments.of(group.episodes)
    stored, rows = {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}, segments.rows()
    for key in stored:
        yield key, segments.canonical(key, rows, stored.__getitem__)
    derived = defaultdict(list)
    for episode in group.episodes:
        for key, values in group.signals(episode, episode.streams.measured_signals).items():
            derived[key].append(values.reshape(len(values), -1)[episode.start_frame : episode.stop_frame])
    yield from ((key, np.concatenate(parts)) for key, parts in derived.items())


def _summarise(group: Group[ReleasedEpisode]) -> dict[str, Summary]:
    return {key: Summary.of(values) for key, values in _kept_frames(group)}


def _refine(buckets: dict[str, Array], group: Group[ReleasedEpisode]) -> dict[str, Counts]:
    return {key: refine(values, buckets[key]) for key, values in _kept_frames(group)}


def _running_totals(
    build: BuildContext,
    label: str,
    function: Callable[[Group[ReleasedEpisode]], dict[str, Mergeable]],
    steps: Sequence[Step],
) -> Iterator[dict[str, Mergeable]]:
    """Sums in the groups' order, however they finish, so that every engine rounds alike."""
    results = build.map_groups(label, function, (group for _, groups in steps for group in groups), light=True)
    total: dict[str, Mergeable] = {}
    early: dict[int, dict[str, Mergeable]] = {}
    for _, groups in steps:
        for due in groups:
            while due.first_row_id not in early:
                group, result = next(results)
                early[group.first_row_id] = result
            parts = early.pop(due.first_row_id)
            total = total | {key: total[key] + part if key in total else part for key, part in parts.items()}
        yield total
    next(results, None)  # Its progress bar ends with it.
