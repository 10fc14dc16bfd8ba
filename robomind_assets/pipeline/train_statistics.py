"""Statistics of the state, the action and derived columns, over the frames that default training sees."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from robomind_assets.dataset.segments import Segments
from robomind_assets.dataset.statistics import Counts, Ranks, Summary, refine
from robomind_assets.execution.context import BuildContext
from robomind_assets.lake.frames import Frames, Group
from robomind_assets.lake.read import index, reuse
from robomind_assets.model.layout import Array, Signal, digest
from robomind_assets.model.records import ReleasedEpisode, StatisticsRow
from robomind_assets.pipeline.curation.selection import select

# The version of some statistics, and the groups that they cover beyond those of the steps before.
type Step = tuple[str, Sequence[Group[ReleasedEpisode]]]
# Groups are measured together by ranges of so many row ids. One episode is too little work for NumPy.
BLOCK_ROWS = 2**14


@dataclass(frozen=True)
class Measured:
    rows: list[StatisticsRow]
    episodes: int
    recomputed: bool


@dataclass(frozen=True)
class _Block:
    """Neighbouring groups. With a `cache_key`, their values are kept in the cache for the next pass and build."""

    groups: list[Group[ReleasedEpisode]]
    cache_key: str | None

    @property
    def episodes(self) -> list[reuse.Located]:
        return [reuse.Located(group, episode) for group in self.groups for episode in group.episodes]

    @property
    def row_count(self) -> int:
        return sum(group.row_count for group in self.groups)

    def forget(self) -> None:
        for group in self.groups:
            group.forget()

    def read(self, column: index.Column, episodes: Sequence[reuse.Located]) -> list[Array]:
        if self.cache_key is None:
            return [column.read(*located) for located in episodes]
        return reuse.arrays(column, episodes, self.cache_key, str(self.groups[0].first_row_id // BLOCK_ROWS))


def refresh_train_statistics(build: BuildContext) -> Measured:
    selection = select(build)
    version, stored = selection.statistics_version, build.db.rows(StatisticsRow)
    if stored and stored[0].version == version:
        return Measured(stored, len(selection.train), False)
    (rows,) = compute(build, [(version, Frames.open(build.db).groups(selection.train))], use_cache=True)
    return Measured(rows, len(selection.train), build.db.replace(StatisticsRow, rows))


def compute(build: BuildContext, steps: Sequence[Step], use_cache: bool = False) -> list[list[StatisticsRow]]:
    """The statistics after each step, in two passes over them all."""
    cache_key = digest("statistics", build.db.folder) if use_cache else None
    blocks = [[_Block(list(alike), cache_key) for _, alike in groupby(groups, _block_of)] for _, groups in steps]
    first = [
        {key: (_moments(summary), summary.ranks()) for key, summary in summaries.items()}
        for summaries in _running_totals(build, "Measuring", _summarise, blocks)
    ]
    wanted = {key: np.unique([each[key][1].buckets for each in first if key in each]) for key in first[-1]}
    second = _running_totals(build, "Finding quantiles", partial(_refine, wanted), blocks)
    return [
        [_row(key, version, *each, refined[key]) for key, each in features.items()]
        for (version, _), features, refined in zip(steps, first, second, strict=True)
    ]


def _moments(summary: Summary) -> dict[str, Any]:
    return {"count": summary.count} | {name: getattr(summary, name).tolist() for name in ("min", "max", "mean", "std")}


def _row(feature: str, version: str, moments: dict[str, Any], ranks: Ranks, refined: Counts) -> StatisticsRow:
    quantiles = {name: values.tolist() for name, values in ranks.quantiles(refined).items()}
    return StatisticsRow(feature=feature, version=version, **moments, **quantiles)


def _block_of(group: Group[ReleasedEpisode]) -> tuple[object, ...]:
    return group.first_row_id // BLOCK_ROWS, *group.episodes[0].streams.recipe.features


def _kept_frames(block: _Block) -> Iterator[tuple[str, Array]]:
    located = block.episodes
    segments = Segments.of([episode for _, episode in located])
    features, rows = located[0].episode.streams.recipe.features, segments.rows()
    stored = {key: np.concatenate(block.read(index.Canonical(key, len(features[key])), located)) for key in features}
    for key in stored:
        yield key, segments.canonical(key, rows, stored.__getitem__)
    holders: dict[Signal, list[reuse.Located]] = defaultdict(list)
    for at in located:
        for signal in at.episode.streams.measured_signals:
            holders[signal].append(at)
    derived = defaultdict(list)
    for signal, own in holders.items():
        column = index.SourceSignal(signal.but(per_episode=False))
        for (_, episode), values in zip(own, block.read(column, own), strict=True):
            derived[signal.name].append(values.reshape(len(values), -1)[episode.start_frame : episode.stop_frame])
    yield from ((key, np.concatenate(parts)) for key, parts in derived.items())


def _summarise(block: _Block) -> dict[str, Summary]:
    return {key: Summary.of(values) for key, values in _kept_frames(block)}


def _refine(buckets: dict[str, Array], block: _Block) -> dict[str, Counts]:
    return {key: refine(values, buckets[key]) for key, values in _kept_frames(block)}


def _running_totals[Mergeable: (Summary, Counts)](
    build: BuildContext, label: str, function: Callable[[_Block], dict[str, Mergeable]], steps: Sequence[list[_Block]]
) -> Iterator[dict[str, Mergeable]]:
    """Sums in the blocks' order, however they finish, so that every engine rounds alike."""
    results = build.map_groups(label, function, (block for blocks in steps for block in blocks), light=True)
    total: dict[str, Mergeable] = {}
    early: dict[int, dict[str, Mergeable]] = {}
    for blocks in steps:
        for due in blocks:
            while id(due) not in early:
                block, result = next(results)
                early[id(block)] = result
            parts = early.pop(id(due))
            total = total | {key: total[key] + part if key in total else part for key, part in parts.items()}
        yield total
    next(results, None)  # Its progress bar ends with it.
