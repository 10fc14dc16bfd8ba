"""Reading releases back from their tables, to find what is damaged. Nothing here writes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from robomind_assets import storage
from robomind_assets.execution.context import BuildContext
from robomind_assets.execution.engines import WorkerDied
from robomind_assets.lake.database import Database
from robomind_assets.lake.frames import TABLE as FRAMES
from robomind_assets.lake.frames import Frames, Group
from robomind_assets.lake.history import History
from robomind_assets.lake.paimon import DamagedTable, Snapshot
from robomind_assets.lake.schemas import records_in
from robomind_assets.maintenance.verify import files as stored_files
from robomind_assets.maintenance.verify.statistics import StatisticsChecker
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.records import (
    LedgerRow,
    RawFile,
    Record,
    RejectedEpisode,
    ReleasedEpisode,
    ReleaseRow,
    StatisticsRow,
)
from robomind_assets.storage.outages import raise_if_outage

BAD_TAG = "is missing, torn, or not of the recorded snapshot."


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


class ReleaseChecker:
    def __init__(self, build: BuildContext) -> None:
        self.build, self.db = build, build.db
        self.pictures = self.picture_bytes = 0
        self._groups: dict[frozenset[str], tuple[Group[Any], dict[tuple[object, ...], _Copy]]] = {}
        self._table_faults: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._known: dict[str, str | None] = {}
        self._statistics = StatisticsChecker(build)

    def check_tables(self, name: str) -> None:
        with self._blaming(ReleaseRow.table, name):
            records = self.db.read(ReleaseRow, self._whole_tag(ReleaseRow.table, name, None))
            (release,) = records_in(records.filter(pc.equal(records["name"], name)), ReleaseRow)
            tags = {}
            for snapshot in release.snapshots:
                with self._blaming(snapshot["table"], name):
                    tags[snapshot["table"]] = self._whole_tag(snapshot["table"], name, snapshot["snapshot_id"])
            if len(tags) == len(release.snapshots):
                with self._blaming(FRAMES, name):
                    self._check_content(release, tags)

    @contextmanager
    def _blaming(self, table: str, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Damaged metadata fails in any way that its decoder can.
            raise_if_outage(error)
            self._table_faults[table, _in_words(error)].append(name)

    def _whole_tag(self, table: str, name: str, snapshot_id: int | None) -> Snapshot:
        history = History(self.db, table)
        tag = history.tag(name)
        if tag is None or snapshot_id not in (None, tag.id):
            raise RobomindError(f"{history.path('tag', name)} {BAD_TAG}")
        for file in self.db.live_files(table, tag) if table != FRAMES else ():
            if file.file_path not in self._known:
                self._known[file.file_path] = stored_files.file_fault(file)
            if fault := self._known[file.file_path]:
                raise RobomindError(fault)
        return tag

    def _check_content(self, release: ReleaseRow, tags: Mapping[str, Snapshot]) -> None:
        def read(record: type[Record]) -> pa.Table:
            return self.db.read(record, tags[record.table])

        name, frames = release.name, Frames.open(self.db, release.name)
        episodes, ledger = records_in(read(ReleasedEpisode), ReleasedEpisode), read(LedgerRow)
        files = self.db.live_files(FRAMES, tags[FRAMES])
        groups = frames.groups(episodes, files)
        for group in groups:
            _, copies = self._groups.setdefault(group.file_names, (group, {}))
            for episode in group.episodes:
                identity = episode.first_row_id, episode.layout, episode.linked_path, *episode.renditions
                copies.setdefault(identity, _Copy(episode)).releases.append(name)
        stored = int(ledger["frame_count"].filter(ledger["rejection"].is_null()).to_numpy().sum())
        counts = (
            (ReleasedEpisode.table, "episodes", len(episodes), release.episode_count),
            (ReleasedEpisode.table, "frames", sum(episode.frame_count for episode in episodes), release.frame_count),
            (RejectedEpisode.table, "episodes", len(read(RejectedEpisode)), release.rejected_count),
            (FRAMES, "rows", stored_files.live_row_count(frames, tags[FRAMES], files), stored),
        )
        for table, noun, found, recorded in counts:
            if found != recorded:
                self._table_faults[table, f"It holds {found:,} {noun}, and {recorded:,} are on record."].append(name)
        with self._blaming(StatisticsRow.table, name):
            self._statistics.add(release, records_in(read(StatisticsRow), StatisticsRow), groups)

    def check_statistics(self) -> None:
        for name, cause in self._statistics.faults():
            self._table_faults[StatisticsRow.table, _in_words(cause)].append(name)

    def check_episodes(self) -> None:
        """One task for each range of rows, with every set of files that it has had, so that they share their reads."""
        by_start: dict[int, list[Group[ReleasedEpisode]]] = defaultdict(list)
        for group, copies in self._groups.values():
            episodes = [copy.episode for copy in copies.values()]
            by_start[group.first_row_id].append(Group(group.frames, group.snapshot_id, group.files, episodes))
        sources = {raw.episode_key: raw.path for raw in current_rows(self.db, RawFile)}
        tasks = [
            (
                groups,
                {episode.episode_key: sources.get(episode.episode_key, "") for g in groups for episode in g.episodes},
            )
            for groups in by_start.values()
        ]
        inspect = partial(_inspect, self.build.settings.dataset(self.db.dataset).storage_options)
        with self.build.progress.task("Checking episodes", sum(len(keys) for _, keys in tasks)) as advance:
            for (groups, keys), result in self.build.engine.map(inspect, tasks):
                checked = [copy for group in groups for copy in self._groups[group.file_names][1].values()]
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
        return [copy for copy in listed if copy.releases]


def _inspect(
    options: storage.Options, task: tuple[list[Group[ReleasedEpisode]], dict[str, str]]
) -> tuple[list[str | None], int, int]:
    groups, sources = task
    checker = stored_files.EpisodeChecker(options, sources)
    faults = [checker.fault(group, episode) for group in groups for episode in group.episodes]
    return faults, checker.pictures, checker.picture_bytes


def _in_words(cause: Exception | str) -> str:
    ours = isinstance(cause, RobomindError | str)
    return str(cause) if ours else f"It does not read back ({type(cause).__name__}: {cause})."


def current_rows[R: Record](db: Database, record: type[R]) -> list[R]:
    """Releases are checked from their tags, whatever state the current tables are in."""
    try:
        return db.rows(record)
    except DamagedTable:
        return []
    except RobomindError:
        raise
    except Exception:
        return []
