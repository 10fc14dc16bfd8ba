"""Publishing a release: its own tables, one tag across all tables, the record, and last the tag on the record."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from robomind_assets import storage
from robomind_assets.lake import frames, paths
from robomind_assets.lake.database import Database
from robomind_assets.lake.history import History
from robomind_assets.lake.paimon import Snapshot
from robomind_assets.lake.schemas import defaults_of
from robomind_assets.lake.write import ledger
from robomind_assets.model.layout import digest
from robomind_assets.model.records import (
    CameraSize,
    EpisodeRow,
    LedgerRow,
    QualityRow,
    RawFile,
    Record,
    RejectedEpisode,
    ReleasedEpisode,
    ReleaseRow,
    SettingsRow,
    StatisticsRow,
    TableSnapshot,
)

TAGGED = (SettingsRow, RawFile, EpisodeRow, QualityRow, StatisticsRow, ReleasedEpisode, RejectedEpisode)
# `robomind verify` empties one of these if it is damaged, and the next build then makes it and the release anew.
REMADE = (StatisticsRow, ReleasedEpisode, RejectedEpisode)


def publish(
    db: Database,
    episodes: Sequence[ReleasedEpisode],
    rejected: Sequence[RejectedEpisode],
    cameras: list[CameraSize],
    statistics_version: str,
    rules: str,
) -> tuple[ReleaseRow, bool]:
    """The release that holds exactly this, and whether it is a new one."""
    releases = read_releases(db)
    stored = ledger.read(db)
    renditions = [stored[episode.episode_key].rendition_versions for episode in episodes]
    content = digest(
        [*_stated(ReleasedEpisode, episodes), *_stated(RejectedEpisode, rejected)],
        renditions,
        cameras,
        statistics_version,
        rules,
    )
    if releases and not releases[-1].dropped and _has_its_tags(db, releases[-1]):
        unfinished = releases[-1].name not in paths.release_names(db.warehouse, db.dataset)
        if unfinished:
            _tag(db, ReleaseRow.table, releases[-1].name)
        if releases[-1].digest == content and not _remade_since(db, releases[-1]):
            return releases[-1], unfinished

    db.replace(ReleasedEpisode, episodes)
    db.replace(RejectedEpisode, rejected)
    name = next_name(releases)
    snapshots = {table: db.snapshot(table) for table in (frames.TABLE, *(record.table for record in TAGGED))}
    snapshots[LedgerRow.table] = ledger.snapshot_in_force(db)
    tagged = {table: snapshot for table, snapshot in snapshots.items() if snapshot is not None}
    storage.overlapped(lambda table: _tag(db, table, name, tagged[table]), tagged, db.folder)
    release = ReleaseRow(
        name=name,
        created_at=datetime.now(UTC).isoformat(timespec="seconds"),
        digest=content,
        episode_count=len(episodes),
        frame_count=sum(episode.frame_count for episode in episodes),
        rejected_count=len(rejected),
        cameras=cameras,
        statistics_version=statistics_version,
        rules=rules,
        snapshots=[TableSnapshot(table=table, snapshot_id=snapshot.id) for table, snapshot in tagged.items()],
    )
    write_record(db, [*releases, release], name)
    return release, True


def read_releases(db: Database) -> list[ReleaseRow]:
    """With those marked as dropped whose removal has begun, and is not on record yet."""
    dropping = History(db, ReleaseRow.table).being_dropped()
    return [replace(row, dropped=True) if row.name in dropping else row for row in db.rows(ReleaseRow)]


def next_name(releases: Sequence[ReleaseRow]) -> str:
    """Dropped releases keep their rows, so no name is given twice."""
    return f"v{len(releases) + 1}"


def write_record(db: Database, releases: Sequence[ReleaseRow], name: str) -> None:
    """Make a release visible. Its tag gets a snapshot of its own, since readers key their caches by it."""
    db.replace(ReleaseRow, releases, {"robomind.release": name})
    _tag(db, ReleaseRow.table, name)


def _stated(record: type[Record], rows: Sequence[Record]) -> list[dict[str, Any]]:
    """Without the fields that are at their default, so that a new field alone makes no new release."""
    defaults = defaults_of(record)
    return [{name: value for name, value in vars(row).items() if (name, value) not in defaults.items()} for row in rows]


def _has_its_tags(db: Database, release: ReleaseRow) -> bool:
    tables = [History(db, snapshot["table"]) for snapshot in release.snapshots]
    return all(storage.overlapped(lambda table: table.tag(release.name), tables, db.folder))


def _remade_since(db: Database, release: ReleaseRow) -> bool:
    then = {snapshot["table"]: snapshot["snapshot_id"] for snapshot in release.snapshots}
    return any((now := db.snapshot(kind.table)) and now.id != then.get(kind.table) for kind in REMADE)


def _tag(db: Database, name: str, tag: str, snapshot: Snapshot | None = None) -> None:
    """A tag that is there already was left by a build that died before its record, so no reader has seen it."""
    table = db.existing_table(name)
    if snapshot := snapshot or table.snapshot():
        table.set_tag(tag, snapshot)
