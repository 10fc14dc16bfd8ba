"""Putting tables right before anything is written to them.

Our own commits are atomic and synced, so a killed run leaves nothing to repair. Torn files come from disks that
ignore fsync and from copies that were cut short. Every step here can itself be interrupted and taken again.

The newest file of each kind is checked, and if it is torn:

- A snapshot that a release tags is restored from the tag.
- After any other snapshot, the table goes back one commit, or to the last release after a `gc`, and the build does that
  work again. `frames` and `frame_ledger` go back together.
- A tag is restored from its snapshot, those of older releases by `gc`. If that is gone, the next build publishes anew.
- A LATEST hint, a small table's schema, or a schema that no commit uses is written again.
- A schema of `frames` that is in use, or both the snapshot and the tag of a release's ledger, must come from a backup.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from robomind_assets import storage
from robomind_assets.lake import frames
from robomind_assets.lake.database import Database
from robomind_assets.lake.history import History, our_tables
from robomind_assets.lake.paimon import Snapshot
from robomind_assets.lake.write import ledger, publishing
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.records import EpisodeRow, LedgerRow, ReleaseRow
from robomind_assets.storage.lock import writer_lock

Notify = Callable[[str], None]


@contextmanager
def writing(db: Database, wait_seconds: float, notify: Notify) -> Iterator[None]:
    """Hold the writer's lock, with the tables put right."""
    with writer_lock(db.folder, wait_seconds, notify):
        repair(db, notify)
        yield


def repair(db: Database, notify: Notify, every_release: bool = False) -> None:
    """Restore what can be restored, and roll back what cannot. When all is well, this reads a few small files."""

    def keeps_last_commit(history: History) -> bool:
        _repair_schema(db, history, notify)
        return _repair_snapshots(history, notify)

    tables = {table.table: table for table in our_tables(db)}
    kept = storage.overlapped(keeps_last_commit, tables.values(), db.folder)
    rolled_back = {name for name, is_kept in zip(tables, kept, strict=True) if not is_kept}
    if frames.TABLE in tables:
        _match_frames_to_ledger(db, notify)
        if EpisodeRow.table in rolled_back:
            _forget_frames_without_index(db)
    if ReleaseRow.table in tables:
        releases = [release for release in publishing.read_releases(db) if not release.dropped]
        for release in releases if every_release else releases[-1:]:
            _repair_tags(db, release, notify)


def _repair_schema(db: Database, history: History, notify: Notify) -> None:
    newest = max(history.numbers("schema"), default=None)
    if newest is not None and history.schema_options(newest) is not None:
        return
    path, record = history.path("schema", newest or 0), history.record
    snapshots = _whole_snapshots(history)
    if not record and any(written.schema_id >= (newest or 0) for written, _ in snapshots.values()):
        raise RobomindError(f"{path} is damaged. Restore it from a backup, or build into a new warehouse.")
    if newest is not None:
        notify(f"{path} was torn, and is written again.")
        history.delete(path)
    if record and snapshots:
        db.record_table(record)


def _repair_snapshots(history: History, notify: Notify) -> bool:
    """Make the newest snapshot a whole one, and say whether it is the one that was committed last."""
    numbers, hint = history.numbers("snapshot"), history.hint("LATEST")
    newest = max(numbers, default=0)
    if (hint or 0) <= newest and (history.snapshot(newest) if numbers else not history.tag_names()):
        if numbers:
            with suppress(OSError):  # Only a hint, and gc must get past a full disk.
                history.set_hint("LATEST", newest)
        return True
    whole = _whole_snapshots(history)
    best, newest = max(whole, default=0), newest if numbers and not history.snapshot(newest) else hint or 0
    newest = max(best, newest)
    outcome = "is restored from its tag" if best == newest else "is left out. Its step will be taken again"
    notify(f"{history.path('snapshot', newest)} was torn or missing, and {outcome}.")
    _reset(history, best, whole)
    return best == newest


def _whole_snapshots(history: History) -> dict[int, tuple[Snapshot, str]]:
    """Every state that the table can return to, with the file that holds it."""
    found = [(history.tag(name), history.path("tag", name)) for name in history.tag_names()]
    found += [(history.snapshot(number), history.path("snapshot", number)) for number in history.numbers("snapshot")]
    return {snapshot.id: (snapshot, path) for snapshot, path in found if snapshot}


def _reset(history: History, number: int, whole: dict[int, tuple[Snapshot, str]]) -> None:
    """Make this snapshot the newest. 0 empties the table."""
    if number and history.snapshot(number) is None:
        history.copy(whole[number][1], history.path("snapshot", number))
    for name in history.tag_names():
        if (tag := history.tag(name)) and tag.id > number:
            history.delete(history.path("tag", name))
    for later in reversed(history.numbers("snapshot")):
        if later > number:
            history.delete(history.path("snapshot", later))
    for hint, value in (("EARLIEST", min(history.numbers("snapshot"), default=0)), ("LATEST", number)):
        if value:
            history.set_hint(hint, value)
        else:
            history.delete(f"{history.folder}/snapshot/{hint}")


def _match_frames_to_ledger(db: Database, notify: Notify) -> None:
    """Frames that no ledger describes cannot be used: return both tables to the last commit that they share."""
    if ledger.token_of(db.snapshot(frames.TABLE)) is None:
        return  # Another program's commit is not ours to undo.
    with suppress(RobomindError):
        ledger.snapshot_in_force(db)
        return
    stored, described = History(db, frames.TABLE), History(db, LedgerRow.table)
    commits, ledgers = _whole_snapshots(stored), _whole_snapshots(described)
    by_token = {ledger.token_of(ledgers[number][0]): number for number in sorted(ledgers)}
    number = max((number for number, (each, _) in commits.items() if ledger.token_of(each) in by_token), default=0)
    kept = by_token[ledger.token_of(commits[number][0])] if number else 0
    unfinished = publishing.next_name(db.rows(ReleaseRow))
    for history, last in ((stored, number), (described, kept)):
        for name in history.tag_names():
            if name != unfinished and (tag := history.tag(name)) and tag.id > last:
                raise RobomindError(
                    f"{described.folder} has lost the snapshot that describes {name}. The releases still open. "
                    "Restore the folder from a backup, or build into a new warehouse."
                )
    notify(f"The last commit to {stored.folder} has lost its ledger, and is undone. Its step will be taken again.")
    # The ledger first: until the frames follow, they still lack one, and this is tried again.
    _reset(described, kept, ledgers)
    _reset(stored, number, commits)


def _forget_frames_without_index(db: Database) -> None:
    """Their rows hold an episode_index that may now be given to another episode."""
    indexed = {row.episode_key for row in db.rows(EpisodeRow) if row.episode_index is not None}
    if lost := ledger.read(db).keys() - indexed:
        with ledger.Committer(db, 0) as committer:
            for key in lost:
                committer.remove(key)


def _repair_tags(db: Database, release: ReleaseRow, notify: Notify) -> None:
    def restore(snapshot: Mapping[str, Any]) -> None:
        history, number = History(db, snapshot["table"]), snapshot["snapshot_id"]
        if history.tag(release.name) is None and (whole := _whole_snapshots(history).get(number)):
            notify(f"{history.path('tag', release.name)} was torn or missing, and is restored from its snapshot.")
            history.copy(whole[1], history.path("tag", release.name))

    storage.overlapped(restore, release.snapshots, db.folder)
    history = History(db, ReleaseRow.table)
    if history.tag(release.name):
        return
    # The newest release may lack this tag because it is unfinished, and then it is for the next build to publish.
    if release.name in history.tag_names() or release != db.rows(ReleaseRow)[-1]:
        notify(f"{history.path('tag', release.name)} was torn or missing, and is written again.")
        publishing.write_record(db, publishing.read_releases(db), release.name)
