"""Reading releases back from their tables, to find what is damaged. Nothing here writes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from robomind_assets import storage
from robomind_assets.errors import RobomindError
from robomind_assets.lake import integrity, internals
from robomind_assets.lake.database import Database
from robomind_assets.lake.frames import TABLE as FRAMES
from robomind_assets.lake.frames import Frames, Group
from robomind_assets.lake.history import History
from robomind_assets.layout import digest
from robomind_assets.records import LedgerRow, RawFile, RejectedEpisode, ReleasedEpisode, ReleaseRow, StatisticsRow
from robomind_assets.stages import train_statistics
from robomind_assets.stages.engines import WorkerDied
from robomind_assets.stages.run import Run

BAD_TAG = "is missing, torn, or not of the recorded snapshot."
MEASURES = ("count", "min", "max", "mean", "std", "q01", "q10", "q50", "q90", "q99")


@dataclass(frozen=True)
class Problem:
    """A fault of one episode, or else of one table, with the releases that have it."""

    cause: str
    releases: list[str]
    episode_key: str | None = None
    table: str | None = None


@dataclass
class _Copy:
    """An episode in one set of files. Releases that have it so share one check."""

    episode: ReleasedEpisode
    releases: list[str] = field(default_factory=list)
    fault: str | None = None


class Audit:
    def __init__(self, run: Run) -> None:
        self.run, self.db = run, run.db
        self.pictures = self.picture_bytes = 0
        # By the names of their files: a group's files differ between releases as columns are derived again.
        self._groups: dict[frozenset[str], tuple[Group[Any], dict[tuple[object, ...], _Copy]]] = {}
        self._table_faults: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._known: dict[str, str | None] = {}

    def check_tables(self, name: str) -> None:
        with self._blaming(ReleaseRow.table, name):
            self._check_tag(ReleaseRow.table, name, None)
            (release,) = (each for each in self._rows(ReleaseRow, name) if each.name == name)
            whole = 0
            for each in release.snapshots:
                with self._blaming(each["table"], name):
                    self._check_tag(each["table"], name, each["snapshot_id"])
                    whole += 1
            if whole == len(release.snapshots):
                with self._blaming(FRAMES, name):
                    self._check_content(release)

    @contextmanager
    def _blaming(self, table: str, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Damaged metadata fails in any way that its decoder can.
            storage.refuse_outage(error)
            ours = isinstance(error, RobomindError)
            cause = str(error) if ours else f"It does not read back ({type(error).__name__}: {error})."
            self._table_faults[table, cause].append(name)

    def _check_tag(self, table: str, name: str, snapshot_id: int | None) -> None:
        history = History(self.db, table)
        tag = history.tag(name)
        if tag is None or snapshot_id not in (None, tag.id):
            raise RobomindError(f"{history.path('tag', name)} {BAD_TAG}")
        for file in internals.live_files(self.db.table(table), tag) if table != FRAMES else ():
            if file.file_path not in self._known:
                self._known[file.file_path] = integrity.file_fault(file)
            if fault := self._known[file.file_path]:
                raise RobomindError(fault)

    def _rows(self, record: Any, name: str) -> list[Any]:
        return [record(**row) for row in self.db.tagged(record, name).to_pylist()]

    def _check_content(self, release: ReleaseRow) -> None:
        name, frames = release.name, Frames.open(self.db, release.name)
        episodes = self._rows(ReleasedEpisode, name)
        groups = frames.groups(episodes)
        for group in groups:
            _, copies = self._groups.setdefault(_files(group), (group, {}))
            for each in group.episodes:
                identity = each.first_row_id, each.streams, each.linked_path, *each.renditions
                copies.setdefault(identity, _Copy(each)).releases.append(name)
        stored = sum(each.frame_count for each in self._rows(LedgerRow, name) if each.stored)
        counts = (
            (ReleasedEpisode.table, "episodes", len(episodes), release.episode_count),
            (ReleasedEpisode.table, "frames", sum(each.frame_count for each in episodes), release.frame_count),
            (RejectedEpisode.table, "episodes", len(self.db.tagged(RejectedEpisode, name)), release.rejected_count),
            (FRAMES, "rows", integrity.live_row_count(frames, History(self.db, FRAMES).tag(name)), stored),
        )
        for table, noun, found, recorded in counts:
            if found != recorded:
                self._table_faults[table, f"It holds {found:,} {noun}, and {recorded:,} are on record."].append(name)
        with self._blaming(StatisticsRow.table, name):
            if fault := self._statistics_fault(release, groups):
                raise RobomindError(fault)

    def _statistics_fault(self, release: ReleaseRow, groups: list[Group[ReleasedEpisode]]) -> str | None:
        trained = ([each for each in group.episodes if each.default and each.split == "train"] for group in groups)
        groups = [
            Group(g.frames, g.snapshot_id, g.files, kept) for g, kept in zip(groups, trained, strict=True) if kept
        ]
        stored = self._rows(StatisticsRow, release.name)
        covered = [(each.first_row_id, each.start_frame, each.stop_frame) for g in groups for each in g.episodes]
        key = digest(stored, covered, [sorted(_files(group)) for group in groups])
        if key not in self._known:
            measured = train_statistics.compute(self.run, groups, release.statistics_version)
            same = len(stored) == len(measured) and all(map(_agree, _by_feature(stored), _by_feature(measured)))
            self._known[key] = None if same else "The statistics are not those of the frames."
        return self._known[key]

    def check_episodes(self) -> None:
        """One task for each range of rows, with every set of files that it has had, so that they share their reads."""
        by_start: dict[int, list[Group[ReleasedEpisode]]] = defaultdict(list)
        for group, copies in self._groups.values():
            episodes = [each.episode for each in copies.values()]
            by_start[group.first_row_id].append(Group(group.frames, group.snapshot_id, group.files, episodes))
        sources = {raw.episode_key: raw.path for raw in current_rows(self.db, RawFile)}
        tasks = [
            (groups, {each.episode_key: sources.get(each.episode_key, "") for g in groups for each in g.episodes})
            for groups in by_start.values()
        ]
        inspect = partial(_inspect, self.run.dataset.storage_options)
        with self.run.progress.task("Checking episodes", sum(len(keys) for _, keys in tasks)) as advance:
            for (groups, keys), result in self.run.engine.map(inspect, tasks):
                checked = [each for group in groups for each in self._groups[_files(group)][1].values()]
                if isinstance(result, WorkerDied):
                    result = ["Reading its files crashed a worker, twice."] * len(checked), 0, 0
                for copy, fault in zip(checked, result[0], strict=True):
                    copy.fault = fault
                self.pictures, self.picture_bytes = self.pictures + result[1], self.picture_bytes + result[2]
                advance(len(keys))

    def copies(self) -> list[_Copy]:
        return [copy for _, copies in self._groups.values() for copy in copies.values()]

    def problems(self, names: Sequence[str]) -> list[Problem]:
        found: dict[tuple[str, str | None, str | None], set[str]] = defaultdict(set)
        for copy in self.copies():
            if copy.fault:
                found[copy.fault, copy.episode.episode_key, None].update(copy.releases)
        # Statistics cannot be held against frames that are themselves damaged.
        excused = set().union(*found.values())
        for (table, cause), releases in self._table_faults.items():
            found[cause, None, table] |= set(releases) - (excused if table == StatisticsRow.table else set())
        listed = (Problem(key[0], [name for name in names if name in held], *key[1:]) for key, held in found.items())
        return [each for each in listed if each.releases]


def _inspect(
    options: storage.Options, task: tuple[list[Group[ReleasedEpisode]], dict[str, str]]
) -> tuple[list[str | None], int, int]:
    groups, sources = task
    inspector = integrity.Inspector(options, sources)
    faults = [inspector.fault(group, episode) for group in groups for episode in group.episodes]
    return faults, inspector.pictures, inspector.picture_bytes


def _files(group: Group[Any]) -> frozenset[str]:
    return frozenset(file.file_name for file in group.files)


def _by_feature(rows: list[StatisticsRow]) -> list[StatisticsRow]:
    return sorted(rows, key=lambda row: row.feature)


def _agree(stored: StatisticsRow, measured: StatisticsRow) -> bool:
    """Up to rounding: stored statistics outlive a repair, which regroups the frames and so reorders the sums."""
    pairs = [(getattr(stored, name), getattr(measured, name)) for name in MEASURES]
    tolerance = 1e-9 * np.abs([*measured.min, *measured.max]).max()
    return (stored.feature, stored.version) == (measured.feature, measured.version) and all(
        np.shape(a) == np.shape(b) and np.allclose(a, b, 0, tolerance if np.ndim(a) else 0) for a, b in pairs
    )


def current_rows(db: Database, record: Any) -> list[Any]:
    """Releases are checked from their tags, whatever state the current tables are in."""
    try:
        return db.rows(record)
    except RobomindError:
        raise
    except Exception:
        return []
