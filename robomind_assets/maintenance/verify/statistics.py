"""Holding each release's statistics against its frames. Releases that only add episodes share their passes."""

import itertools
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from robomind_assets.dataset.segments import Segments
from robomind_assets.dataset.statistics import QUANTILES
from robomind_assets.execution.context import BuildContext
from robomind_assets.lake.frames import Group
from robomind_assets.model.layout import Layout
from robomind_assets.model.records import ReleasedEpisode, ReleaseRow, StatisticsRow
from robomind_assets.pipeline import train_statistics
from robomind_assets.pipeline.curation.statistics_version import HELD
from robomind_assets.storage.outages import raise_if_outage

MEASURES = ("count", "min", "max", "mean", "std", *QUANTILES)
# The second pass keeps the values near every quantile of every release that shares it.
MOST_SHARING = 32


class _Step(NamedTuple):
    release: ReleaseRow
    stored: list[StatisticsRow]
    added: list[Group[ReleasedEpisode]]


class StatisticsChecker:
    """Give it releases oldest first. Each chain holds releases that train on all that the one before does."""

    def __init__(self, build: BuildContext) -> None:
        self._build = build
        self._chains: list[list[_Step]] = []
        self._last: set[object] = set()

    def add(self, release: ReleaseRow, stored: list[StatisticsRow], groups: Sequence[Group[ReleasedEpisode]]) -> None:
        trained = dict(_trained(groups, release.statistics_version.endswith(HELD)))
        if not self._chains or len(self._chains[-1]) == MOST_SHARING or not self._last <= trained.keys():
            self._chains.append([])
            self._last = set()
        self._chains[-1].append(_Step(release, stored, [trained[key] for key in trained if key not in self._last]))
        self._last = set(trained)

    def faults(self) -> Iterator[tuple[str, Exception | str]]:
        """Each release whose statistics are wrong or cannot be measured, with the cause."""
        for chain in self._chains:
            yield from self._faults(chain)

    def _faults(self, chain: list[_Step]) -> list[tuple[str, Exception | str]]:
        unreadable: list[tuple[str, Exception | str]] = []
        while chain:
            try:
                steps = [(step.release.statistics_version, step.added) for step in chain]
                measured = zip(chain, train_statistics.compute(self._build, steps), strict=True)
                wrong = [step.release.name for step, rows in measured if not _agree(step.stored, rows)]
                return [*((name, "The statistics are not those of the frames.") for name in wrong), *unreadable]
            except Exception as error:
                raise_if_outage(error)
                # The releases before the one that added the damaged frames can still be checked.
                unreadable.insert(0, (chain[-1].release.name, error))
                chain = chain[:-1]
        return unreadable


def _trained(groups: Sequence[Group[ReleasedEpisode]], held: bool) -> Iterator[tuple[object, Group[ReleasedEpisode]]]:
    """The groups with only their train episodes, each under a key that changes when its measured values would."""
    kept = [[episode for episode in group.episodes if episode.default and episode.split == "train"] for group in groups]
    if not held:
        kept = [list(map(_with_actions_as_stored, own)) for own in kept]
    held_rows = Segments.of(list(itertools.chain.from_iterable(kept))).held.tolist()
    stop = 0
    for group, own in zip(groups, kept, strict=True):
        start, stop = stop, stop + sum(episode.frame_count for episode in own)
        rows = ((row.first_row_id, row.start_frame, row.stop_frame, row.streams.derived_signals) for row in own)
        own_held = (row - start for row in held_rows[bisect_left(held_rows, start) : bisect_left(held_rows, stop)])
        if own:
            yield (group.file_names, *rows, *own_held), replace(group, episodes=own)


def _with_actions_as_stored(episode: ReleasedEpisode) -> ReleasedEpisode:
    """The episode as it is measured when no action is held."""
    return (
        replace(episode, layout=_without_next_state(episode.layout)) if episode.streams.recipe.next_state else episode
    )


@lru_cache(maxsize=1024)
def _without_next_state(text: str) -> str:
    layout = Layout.parse(text)
    return layout.but(recipe=layout.recipe.but(next_state=False)).text


def _agree(stored: list[StatisticsRow], measured: list[StatisticsRow]) -> bool:
    sides = (sorted(rows, key=lambda row: row.feature) for rows in (stored, measured))
    return len(stored) == len(measured) and all(map(_rows_agree, *sides, strict=True))


def _rows_agree(stored: StatisticsRow, measured: StatisticsRow) -> bool:
    """Up to rounding: stored statistics outlive a repair, which regroups the frames and so reorders the sums."""
    pairs = [(getattr(stored, name), getattr(measured, name)) for name in MEASURES]
    tolerance = 1e-9 * np.abs([*measured.min, *measured.max]).max()
    return (stored.feature, stored.version) == (measured.feature, measured.version) and all(
        np.shape(a) == np.shape(b) and np.allclose(a, b, 0, tolerance if np.ndim(a) else 0) for a, b in pairs
    )
