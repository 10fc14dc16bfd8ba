"""Recording runs in Dagster's own SQLite files, without the cost of its storage classes.

Those check their migrations whenever they open, and make a new SQLAlchemy engine for each statement, which then
compiles it again. Together that takes a second of every build.
"""

import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import dagster as dg
import sqlalchemy
from dagster._core.instance import InstanceType
from dagster._core.launcher.sync_in_memory_run_launcher import SyncInMemoryRunLauncher
from dagster._core.run_coordinator import DefaultRunCoordinator
from dagster._core.storage.event_log import ConsolidatedSqliteEventLogStorage
from dagster._core.storage.noop_compute_log_manager import NoOpComputeLogManager
from dagster._core.storage.root import LocalArtifactStorage
from dagster._core.storage.runs import SqliteRunStorage
from filelock import FileLock

from robomind_assets.lake.read import cache

# It keeps the compiled statements, which are the same for every file. Its one connection tells it the SQLite version.
_ENGINE = sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.NullPool)
_ENGINE.connect().close()


class _Connections:
    def __init__(self, file: Path) -> None:
        self._pool = sqlalchemy.QueuePool(partial(_connect, file))  # type: ignore[arg-type]
        self._tables: set[str] = set()

    @contextmanager
    def transaction(self) -> Iterator[sqlalchemy.Connection]:
        with sqlalchemy.Connection(_ENGINE, self._pool.connect()) as connection, connection.begin():
            yield connection

    def has_table(self, name: str) -> bool:
        if not self._tables:
            with self.transaction() as connection:
                self._tables = set(sqlalchemy.inspect(connection).get_table_names())
        return name in self._tables

    def close(self) -> None:
        self._pool.dispose()


def _connect(file: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(file, timeout=60, check_same_thread=False)
    # A sync at every event would queue behind the frames being written, and this history is only a cache.
    connection.execute("PRAGMA synchronous = OFF")
    return connection


class _Events(ConsolidatedSqliteEventLogStorage):
    def __init__(self, folder: Path, connections: _Connections) -> None:
        self._connect, self.has_table = connections.transaction, connections.has_table  # type: ignore[method-assign, assignment]
        super().__init__(str(folder))
        self._fetched: dict[str, dg.EventRecordsResult] = {}

    def store_event(self, event: dg.EventLogEntry) -> None:
        if event.dagster_event_type == dg.DagsterEventType.ASSET_MATERIALIZATION:
            self._fetched.clear()
        # A quarter of all events. They serve only to run part of a run again, which the UI cannot do for these runs.
        if event.dagster_event_type != dg.DagsterEventType.STEP_OUTPUT:
            super().store_event(event)

    def fetch_materializations(self, *arguments: Any, **options: Any) -> dg.EventRecordsResult:
        """Every check asks twice for its asset's latest materialization, with all its metadata."""
        if (question := repr((arguments, options))) not in self._fetched:
            self._fetched[question] = super().fetch_materializations(*arguments, **options)
        return self._fetched[question]


class _Runs(SqliteRunStorage):
    def __init__(self, folder: Path, connections: _Connections) -> None:
        self.connect = connections.transaction  # type: ignore[method-assign]
        super().__init__(f"sqlite:///{folder}/runs.db")


@contextmanager
def recorder(folder: Path) -> Iterator[dg.DagsterInstance]:
    """An instance that launches and schedules nothing, on a folder that `create` has made."""
    with closing(_Connections(folder / "runs.db")) as runs, closing(_Connections(folder / "event_log.db")) as events:
        yield dg.DagsterInstance(
            InstanceType.EPHEMERAL,
            LocalArtifactStorage(str(folder.parent)),
            _Runs(folder, runs),
            _Events(folder, events),
            compute_log_manager=NoOpComputeLogManager(),
            run_coordinator=DefaultRunCoordinator(),
            run_launcher=SyncInMemoryRunLauncher(),
            settings={"telemetry": {"enabled": False}},
        )


def create(folder: Path) -> None:
    """An empty history, unless there is one. Dagster makes the first, and the others are copies of it."""
    if folder.exists():
        return
    empty = cache.folder("dagster") / f"empty-{dg.__version__}"
    with cache.naming_full(), FileLock(empty.with_name("setup.lock")):
        if not empty.exists():
            with _whole(empty) as temporary:
                SqliteRunStorage.from_local(str(temporary))
                ConsolidatedSqliteEventLogStorage(str(temporary))
        if not folder.exists():
            with _whole(folder) as temporary:
                shutil.copytree(empty, temporary)


@contextmanager
def _whole(folder: Path) -> Iterator[Path]:
    """A killed process must not leave half a history."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        yield Path(scratch, "history")
        Path(scratch, "history").rename(folder)


@sqlalchemy.event.listens_for(sqlalchemy.Engine, "do_connect")
def _connect_without_fsync(
    dialect: sqlalchemy.Dialect, record: object, arguments: list[str], options: object
) -> object:
    """For the connections that Dagster itself makes to a history in the cache."""
    in_cache = dialect.name == "sqlite" and Path(arguments[0]).is_relative_to(cache.root())
    return _connect(Path(arguments[0])) if in_cache else None
