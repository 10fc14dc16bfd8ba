"""What every stage is handed: one dataset, with its settings and an engine."""

import re
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol

from robomind_assets.execution import engines, stored_settings
from robomind_assets.execution.engines import Engine
from robomind_assets.execution.engines.local import LocalEngine
from robomind_assets.execution.progress import Progress
from robomind_assets.lake import paths
from robomind_assets.lake.database import Database
from robomind_assets.lake.write import ledger, recovery
from robomind_assets.model.compaction import Compaction, CompactSettings
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import Layout
from robomind_assets.model.records import EpisodeRow, LedgerRow
from robomind_assets.settings import DATASET_NAME, DatasetSettings, Settings
from robomind_assets.storage.outages import raise_if_outage


class Rows(Protocol):
    """A file group, or several that are worked on together."""

    @property
    def episodes(self) -> Sized: ...
    @property
    def row_count(self) -> int: ...
    def forget(self) -> None: ...


# Below so many rows and groups, starting workers takes longer than light work on them does.
LIGHT_ROWS, LIGHT_GROUPS = 300_000, 256
LIGHT_BATCH = 32


@dataclass(frozen=True)
class StoredEpisode:
    """An accepted episode whose frames are committed."""

    row: EpisodeRow
    ledger: LedgerRow

    @property
    def episode_key(self) -> str:
        return self.row.episode_key

    @property
    def layout(self) -> str:
        """Of what is stored. The row's is that of the source, which differs once the episode is compact."""
        plan = Compaction.parse(self.ledger.compaction)
        return plan.stored_layout(self.row.streams).text if plan else self.row.layout

    @property
    def streams(self) -> Layout:
        return Layout.parse(self.layout)

    @property
    def first_row_id(self) -> int:
        return self.ledger.first_row_id

    @property
    def frame_count(self) -> int:
        return self.ledger.frame_count


@dataclass(frozen=True)
class BuildContext:
    """Only a run that is `locked` may write. Stages that read a release need no lock, and so hold up no build."""

    settings: Settings
    db: Database
    engine: Engine
    progress: Progress
    locked: bool = False

    @cached_property
    def in_force(self) -> stored_settings.SettingsInForce:
        return stored_settings.resolve(self.settings, self.db)

    @property
    def dataset_settings(self) -> DatasetSettings:
        return self.in_force.dataset

    @property
    def asked_to_copy(self) -> bool:
        """Whether episodes that are linked must be copied too, and not only new ones."""
        return (self.dataset_settings.link if self.settings.link is None else self.settings.link) is False

    @property
    def compact_asked(self) -> bool | None:
        """None if the mode is only that of last time."""
        return stored_settings.compact_asked(self.settings, self.dataset_settings)

    @property
    def compact_settings(self) -> CompactSettings | None:
        """None unless the mode is compact."""
        return self.dataset_settings.compact_settings if self.in_force.row.compact else None

    def wants_recoded(self, episode: StoredEpisode) -> bool:
        """Whether a compact episode should be stored again from its source: under other settings, or exact."""
        if (plan := Compaction.parse(episode.ledger.compaction)) is None:
            return False
        if wanted := self.compact_settings:
            return not plan.is_as_wanted(wanted, episode.row.streams)
        return (self.dataset_settings.compact if self.settings.compact is None else self.settings.compact) is False

    @contextmanager
    def writing(self) -> Iterator[BuildContext]:
        """This run, with the dataset's lock held and its tables put right."""
        if self.locked:
            yield self
            return
        with recovery.writing(self.db, self.settings.wait_seconds, self.progress.note):
            self.db.prefetch_snapshots()
            yield replace(self, locked=True)

    def committer(self) -> ledger.Committer:
        return ledger.Committer(self.db, self.settings.commit_seconds)

    def stored_episodes(self) -> list[StoredEpisode]:
        """The accepted episodes whose frames are those of their present source, in index order."""
        entries = ledger.read(self.db)
        pairs = ((row, entries.get(row.episode_key)) for row in self.db.rows(EpisodeRow) if row.accepted)
        whole = ((row, entry) for row, entry in pairs if entry and entry.stored and not entry.damaged)
        return [StoredEpisode(row, entry) for row, entry in whole if is_current(entry, row)]

    def map_groups[G: Rows, R](
        self, label: str, function: Callable[[G], R], groups: Iterable[G], light: bool = False, gpu: bool = False
    ) -> Iterator[tuple[G, R]]:
        """Run a function over file groups, with progress. `light` work reads no picture, and stays here if small."""
        groups = list(groups)
        if not groups:
            return
        # Sending a task costs more than light work on one group does.
        batches = engines.in_batches(groups, LIGHT_BATCH if light else 1, 4 * self.engine.workers)
        work = partial(_each, function)
        cold = isinstance(self.engine, LocalEngine) and not self.engine.is_warm
        if light and cold and len(groups) < LIGHT_GROUPS and sum(group.row_count for group in groups) < LIGHT_ROWS:
            outcomes: Iterator[tuple[list[G], list[R]]] = ((batch, work(batch)) for batch in batches)
        else:
            outcomes = engines.results(self.engine, work, batches, gpu)
        with self.progress.task(label, sum(len(group.episodes) for group in groups)) as advance:
            for batch, results in outcomes:
                advance(sum(len(group.episodes) for group in batch))
                yield from zip(batch, results, strict=True)


def _each[G: Rows, R](function: Callable[[G], R], groups: list[G]) -> list[R]:
    results = []
    for group in groups:
        results.append(function(group))
        group.forget()
    return results


def behind(asset: str) -> RobomindError:
    return RobomindError(f"`{asset}` is behind what it is made from. Materialize it first, or run `robomind build`.")


def is_current(entry: LedgerRow, row: EpisodeRow) -> bool:
    same_source = (entry.fingerprint, entry.storage_version) == (row.fingerprint, row.streams.storage_version)
    return same_source and (not entry.stored or entry.frame_count == row.frame_count)


@contextmanager
def open_build(
    settings: Settings, dataset: str, progress: Progress | None = None, lock: bool = True
) -> Iterator[BuildContext]:
    """Open a dataset, by default for writing. File-system errors inside become one message."""
    if not re.fullmatch(DATASET_NAME, dataset):
        raise RobomindError(f"{dataset!r} cannot name a dataset. Use letters, digits, _ and -.")
    progress = progress or Progress()
    with warehouse_errors(settings.warehouse):
        paths.refuse_dataset_folder(settings.warehouse)
        db = Database(settings.warehouse, dataset)
        build = BuildContext(settings, db, _engine(settings, db, progress), progress)
        with build.writing() if lock else nullcontext(build) as opened, closing(build.engine):
            yield opened


@contextmanager
def warehouse_errors(warehouse: str) -> Iterator[None]:
    """pypaimon wraps the system's errors in its own; users need the one at the bottom."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if (cause := engines.root_cause(error)) is None:
            raise
        if isinstance(cause, RobomindError):
            raise cause from None
        raise_if_outage(cause)
        raise RobomindError(
            f"The warehouse {warehouse} cannot be written: {cause}. Check its free space and permissions, then build "
            "again. Published releases and committed steps are kept."
        ) from error


def _engine(settings: Settings, db: Database, progress: Progress) -> Engine:
    if settings.engine == "ray":
        from robomind_assets.execution.engines.ray import RayEngine

        return RayEngine(settings, db, progress.note)
    return LocalEngine(settings.workers)
