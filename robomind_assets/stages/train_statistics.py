"""Statistics of the state and the action over the frames that default training sees."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from robomind_assets.lake.frames import Frames, Group
from robomind_assets.layout import Array
from robomind_assets.records import ReleasedEpisode, StatisticsRow
from robomind_assets.stages.run import Run
from robomind_assets.stages.selection import select
from robomind_assets.summaries import Counts, Summary, refine

Mergeable = TypeVar("Mergeable", Summary, Counts)


@dataclass(frozen=True)
class Measured:
    rows: list[StatisticsRow]
    episodes: int
    recomputed: bool


def refresh_train_statistics(run: Run) -> Measured:
    selection = select(run)
    version, stored = selection.statistics_version, run.db.rows(StatisticsRow)
    if stored and stored[0].version == version:
        return Measured(stored, len(selection.train), False)
    rows = compute(run, Frames.open(run.db).groups(selection.train), version)
    return Measured(rows, len(selection.train), run.db.replace(StatisticsRow, rows))


def compute(run: Run, groups: Sequence[Group[ReleasedEpisode]], version: str) -> list[StatisticsRow]:
    summaries = _merge(groups, run.map_groups("Measuring", _summarise, groups, light=True))
    wanted = {key: summary.wanted_buckets() for key, summary in summaries.items()}
    refined = _merge(groups, run.map_groups("Finding quantiles", partial(_refine, wanted), groups, light=True))
    return [
        StatisticsRow(
            feature=key,
            version=version,
            count=summary.count,
            **{name: getattr(summary, name).tolist() for name in ("min", "max", "mean", "std")},
            **{name: values.tolist() for name, values in summary.quantiles(refined[key]).items()},
        )
        for key, summary in summaries.items()
    ]


def _kept_frames(group: Group[ReleasedEpisode]) -> Iterator[tuple[str, Array]]:
    episodes = [(group.canonical(each), slice(each.start_frame, each.stop_frame)) for each in group.episodes]
    for key in episodes[0][0]:
        yield key, np.concatenate([features[key][kept] for features, kept in episodes])


def _summarise(group: Group[ReleasedEpisode]) -> dict[str, Summary]:
    return {key: Summary.of(values) for key, values in _kept_frames(group)}


def _refine(buckets: dict[str, Array], group: Group[ReleasedEpisode]) -> dict[str, Counts]:
    return {key: refine(values, buckets[key]) for key, values in _kept_frames(group)}


def _merge(
    groups: Sequence[Group[ReleasedEpisode]], results: Iterable[tuple[Group[ReleasedEpisode], dict[str, Mergeable]]]
) -> dict[str, Mergeable]:
    """Sum in the groups' order, however they finish, so that every engine rounds alike."""
    total: dict[str, Mergeable] = {}
    early: dict[int, dict[str, Mergeable]] = {}
    due = [group.first_row_id for group in reversed(groups)]
    for group, result in results:
        early[group.first_row_id] = result
        while due and due[-1] in early:
            for key, part in early.pop(due.pop()).items():
                total[key] = total[key] + part if key in total else part
    return total
