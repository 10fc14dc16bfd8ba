"""Committing to `frames`, together with the ledger that says what it holds.

Paimon has no commit across tables. So the ledger is written first, and each frames commit carries a token that the
ledger's snapshot carries too. The ledger in force is the newest one whose token the frames table has; one written by
a run that died before its frames commit is passed over.
"""

import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Self

from robomind_assets.lake import frames, paimon
from robomind_assets.lake.database import Database
from robomind_assets.lake.paimon import CommitMessage, Snapshot, Table
from robomind_assets.lake.write import updates
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.records import LedgerRow

TOKEN = "robomind.frames-commit"
NO_FRAMES = "none"


def token_of(snapshot: Snapshot | None) -> str | None:
    return NO_FRAMES if snapshot is None else (snapshot.properties or {}).get(TOKEN)


def snapshot_in_force(db: Database) -> Snapshot | None:
    token, table = token_of(db.snapshot(frames.TABLE)), db.table(LedgerRow.table)
    snapshot = db.snapshot(LedgerRow.table)
    while table is not None and snapshot is not None and token_of(snapshot) != token:
        snapshot = table.snapshot(snapshot.id - 1)
    if snapshot is None and token != NO_FRAMES:
        raise RobomindError(
            f"{db.folder}/{frames.TABLE} was last written by another program. Its releases still open. "
            "Roll the table back to the latest release's tag, or build into a new warehouse."
        )
    return snapshot


def read(db: Database) -> dict[str, LedgerRow]:
    snapshot = snapshot_in_force(db)
    return {row.episode_key: row for row in db.rows(LedgerRow, snapshot)} if snapshot else {}


class Steps:
    """When long work commits: every so many seconds or, with 0, after each task."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._due = seconds, time.monotonic() + seconds

    def commit_if_due(self, commit: Callable[[], object]) -> None:
        if (started := time.monotonic()) >= self._due:
            commit()
            # A commit costs more as the table grows; steps lengthen so that it stays a tenth of the work.
            now = time.monotonic()
            self._due = now + (self._seconds and max(self._seconds, 10 * (now - started)))


class Committer:
    """Gathers staged work and commits it in steps, so that a run that dies loses one step at most.

    Frames whose ledger row is replaced or removed are deleted in the same commit. Leaving the context commits the
    last step or, on an error, removes its files.
    """

    def __init__(self, db: Database, step_seconds: float) -> None:
        self._db, self._steps = db, Steps(step_seconds)
        self._committed = read(db)
        self.rows = dict(self._committed)
        self._appends: list[tuple[CommitMessage, Sequence[LedgerRow]]] = []
        self._messages: list[CommitMessage] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        try:
            if kind is None:
                self.commit()
        finally:
            if staged := [*self._messages, *(message for message, _ in self._appends)]:
                self._db.existing_table(frames.TABLE).discard(staged)

    def append(self, message: CommitMessage, episodes: Sequence[LedgerRow]) -> None:
        """A staged group, with its episodes in the order of their rows."""
        self._appends.append((message, episodes))

    def record(self, rows: Iterable[LedgerRow], messages: Iterable[CommitMessage] = ()) -> None:
        """New ledger rows, with the staged updates that make them true."""
        self.rows |= {row.episode_key: row for row in rows}
        self._messages += messages

    def remove(self, episode_key: str) -> None:
        del self.rows[episode_key]

    def commit_if_due(self) -> None:
        self._steps.commit_if_due(self.commit)

    def commit(self) -> None:
        updates.refuse_overlap(self._messages)
        table = self._db.existing_table(frames.TABLE)
        latest = table.snapshot()
        next_row_id = (latest.next_row_id or 0) if latest else 0
        for _, episodes in self._appends:
            for row in episodes:
                self.rows[row.episode_key] = replace(row, first_row_id=next_row_id)
                next_row_id += row.frame_count
        messages = [*(message for message, _ in self._appends), *self._messages, *self._deletions(table, latest)]
        if not messages and self.rows == self._committed:
            return
        token = {TOKEN: uuid.uuid4().hex if messages else str(token_of(latest))}
        self._db.replace(LedgerRow, sorted(self.rows.values(), key=lambda row: row.episode_key), token)
        self._appends, self._messages = [], []
        if messages and table.commit(messages, token).next_row_id != next_row_id:
            raise RuntimeError("pypaimon assigned other row ids than the ledger records")
        self._committed = dict(self.rows)

    def _deletions(self, table: Table, latest: Snapshot | None) -> list[CommitMessage]:
        kept = {row.first_row_id for row in self.rows.values() if row.stored}
        gone = [row for row in self._committed.values() if row.stored and row.first_row_id not in kept]
        ranges = [range(row.first_row_id, row.first_row_id + row.frame_count) for row in gone]
        return [paimon.deletion(table, latest, ranges)] if ranges and latest else []
