"""Finding and removing the files that neither a tag nor a current table needs. The caller holds the writer's lock.

Nothing is deleted until every table has been read, and a file goes only after everything that names it has gone. So a
collection can be killed at any point, and the next one ends it.
"""

import re
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from pyarrow.fs import FileSelector

from robomind_assets import storage
from robomind_assets.lake import paimon, paths
from robomind_assets.lake.database import Database
from robomind_assets.lake.history import History, our_tables
from robomind_assets.lake.paimon import Snapshot
from robomind_assets.lake.write import ledger, pins, publishing
from robomind_assets.model.errors import RobomindError, unknown
from robomind_assets.model.records import LedgerRow, ReleaseRow
from robomind_assets.storage import disk
from robomind_assets.storage.outages import raise_if_outage

UUID = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# By path within a table. A file with any other name was put there by someone else.
KINDS = {
    "tags": re.compile(r"tag/tag-v\d+"),
    "snapshots": re.compile(r"snapshot/snapshot-\d+"),
    "data": re.compile(rf"(bucket-0/data|index/index)-{UUID}-\d+(\.blob|\.video|(\.vector)?\.(parquet|vortex))?"),
    "manifests": re.compile(rf"manifest/(manifest|manifest-list|index-manifest)-{UUID}(-\d+)?"),
    "temporary": re.compile(rf"(snapshot|schema|tag)/\.[^/]+\.{UUID}\.tmp"),
}
BUCKET = "bucket-0/"
REQUESTS = 16


class OrphanFile(NamedTuple):
    kind: str
    path: str
    size_bytes: int


@dataclass(frozen=True)
class Collected:
    """What a collection removed from one dataset, or would remove."""

    dataset: str
    dry_run: bool
    dropped: list[str]
    files: int
    freed_bytes: int
    freed_bytes_by_kind: dict[str, int]
    kept_bytes: int


def collect(db: Database, drop: Collection[str] = (), dry_run: bool = False) -> Collected:
    try:
        releases = publishing.read_releases(db)
        ledger.snapshot_in_force(db)
    except ValueError as error:
        raise RobomindError(
            f"Nothing was removed, since {db.folder} does not read back: {error}. "
            "Without --dry-run, torn files are repaired first. If that fails too, run `robomind verify`."
        ) from error
    for name in drop:
        if name not in {release.name for release in releases}:
            raise unknown("release", name, paths.release_names(db.warehouse, db.dataset))
        if holders := pins.holders(db, name):
            raise RobomindError(
                f"Nothing was removed, since {db.dataset} {name} is pinned by {', '.join(map(repr, holders))}. First "
                f"run {' and '.join(f'`{pins.freeing_command(db.dataset, name, holder)}`' for holder in holders)}."
            )
    releases = [replace(release, dropped=True) if release.name in drop else release for release in releases]
    unfinished = {publishing.next_name(releases)}.difference(paths.release_names(db.warehouse, db.dataset))
    unwanted = unfinished | {release.name for release in releases if release.dropped}
    # Readers find a release by its tag on `releases`, so that one goes first.
    tables = sorted(our_tables(db), key=lambda table: table.table != ReleaseRow.table)
    surveys = {table.table: _survey(db, table, unwanted) for table in tables}
    orphans = [orphan for found, _ in surveys.values() for orphan in found]
    if not dry_run:
        record = History(db, ReleaseRow.table)
        for name in drop:
            storage.write_bytes(record.drop_marker(name), b"")
        _remove(tables, orphans)
        # What is written comes last, since a full disk has room for it only now.
        if dropping := record.being_dropped():
            db.replace(ReleaseRow, releases)
            for name in dropping:
                record.delete(record.drop_marker(name))
            superseded, _ = surveys[record.table] = _survey(db, record, unwanted)
            _remove(tables, superseded)
            orphans += superseded
        for history in tables:
            if (earliest := min(history.numbers("snapshot"), default=1)) > 1:
                history.set_hint("EARLIEST", earliest)
    return Collected(
        dataset=db.dataset,
        dry_run=dry_run,
        dropped=[release.name for release in releases if release.name in drop],
        files=len(orphans),
        freed_bytes=sum(orphan.size_bytes for orphan in orphans),
        freed_bytes_by_kind={
            kind: sum(orphan.size_bytes for orphan in orphans if orphan.kind == kind) for kind in KINDS
        },
        kept_bytes=sum(kept for _, kept in surveys.values()),
    )


def _survey(db: Database, history: History, unwanted: set[str]) -> tuple[list[OrphanFile], int]:
    """A table's orphans, oldest snapshots first, and the size of the rest."""
    filesystem, root = storage.filesystem(history.folder)
    listed = filesystem.get_file_info(FileSelector(root, recursive=True, allow_not_found=True))
    sizes = {file.path[len(root) + 1 :]: file.size for file in listed if file.is_file}
    # Branches and streaming readers, made with another Paimon engine, hold on to files in ways of their own.
    if any(path.startswith(("branch/", "consumer/")) for path in sizes):
        return [], sum(sizes.values())
    data_files = {path.removeprefix(BUCKET) for path in sizes if path.startswith(BUCKET)}
    needed = _needed(db, history, unwanted, data_files)
    orphans = [
        OrphanFile(kind, f"{history.folder}/{path}", sizes[path])
        for path in sorted(sizes, key=lambda relative: (len(relative), relative))
        if path.rpartition("/")[2] not in needed
        for kind, pattern in KINDS.items()
        if pattern.fullmatch(path)
    ]
    return orphans, sum(sizes.values()) - sum(orphan.size_bytes for orphan in orphans)


def _needed(db: Database, history: History, unwanted: set[str], data_files: set[str]) -> set[str]:
    """Newest first: it holds most of the data files, and older snapshots are searched only for the rest."""
    numbers = history.numbers("snapshot")
    # The ledger in force is found by walking back from the newest, so those in between stay too.
    in_force = ledger.snapshot_in_force(db) if history.table == LedgerRow.table else None
    numbers = [number for number in numbers if number >= (in_force.id if in_force else numbers[-1])]
    found = {f"snapshot-{number}": history.snapshot(number) for number in numbers}
    found |= {f"tag-{name}": history.tag(name) for name in history.tag_names() if name not in unwanted}
    roots = {name: snapshot for name, snapshot in found.items() if snapshot}
    for name in found.keys() - roots:
        raise _unreadable(history, name, "it is torn")
    if not roots:
        return set()
    needed, manifests = set(roots), paimon.Manifests(db.existing_table(history.table), row_ids=())
    distinct: dict[str, tuple[str, Snapshot]] = {root.delta_manifest_list: (name, root) for name, root in roots.items()}
    for name, snapshot in sorted(distinct.values(), key=lambda named: -named[1].id):
        try:
            files = manifests.needed(snapshot, data_files)
        except Exception as error:  # A damaged manifest fails in any way that its decoder can.
            raise_if_outage(error)
            raise _unreadable(history, name, error) from error
        needed |= files
        data_files -= files
    return needed


def _unreadable(history: History, name: str, cause: object) -> RobomindError:
    return RobomindError(
        f"Nothing was removed, since there is no telling which files {name} of {history.folder} needs: {cause}. "
        "Run `robomind verify`, then restore the damaged release from a backup or drop it with --drop-release."
    )


def _remove(tables: list[History], orphans: list[OrphanFile]) -> None:
    def delete(files: Iterable[OrphanFile]) -> None:
        for file in files:
            tables[0].delete(file.path)

    names = [orphan for kind in ("tags", "snapshots") for orphan in orphans if orphan.kind == kind]
    delete(names)
    for folder in {name.path.rpartition("/")[0] for name in names if not storage.is_remote(name.path)}:
        disk.sync(Path(folder))
    rest = [orphan for orphan in orphans if orphan.kind not in ("tags", "snapshots")]
    with ThreadPoolExecutor(REQUESTS) as threads:
        list(threads.map(delete, (rest[start::REQUESTS] for start in range(REQUESTS))))
