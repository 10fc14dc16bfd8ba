"""Deleting rows by their ids."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from pypaimon.deletionvectors.bitmap_deletion_vector import BitmapDeletionVector
from pypaimon.deletionvectors.deletion_vector import DeletionVector
from pypaimon.table.row.generic_row import GenericRow
from pypaimon.table.source.deletion_file import DeletionFile
from pypaimon.utils.data_evolution_utils import retrieve_anchor_file
from pypaimon.write.commit_message import CommitMessage as Message
from pypaimon.write.table_delete import TableDeleteByRowId

from robomind_assets.lake.paimon.manifests import indexes, live_files
from robomind_assets.lake.paimon.table import Table
from robomind_assets.lake.paimon.types import CommitMessage, Snapshot


def deleted_row_count(table: Table, snapshot: Snapshot) -> int:
    return sum(vector.get_cardinality() for vector in _deleted_rows(table, snapshot).values())


def _deleted_rows(table: Table, snapshot: Snapshot) -> dict[str, Any]:
    """A bitmap of deleted positions for each group that has any, by the name of the group's first file."""
    vectors = {}
    for index in indexes(table, snapshot):
        path = f"{table.path}/index/{index.index_file.file_name}"
        for name, at in (index.index_file.dv_ranges or {}).items():
            vectors[name] = DeletionVector.read(
                table.handle.file_io, DeletionFile(path, at.offset, at.length, at.cardinality)
            )
    return vectors


def deletion(table: Table, snapshot: Snapshot, ranges: Sequence[range]) -> CommitMessage:
    """Delete ranges of row ids, each within one group. A group left with no row leaves the table, files and all.

    pypaimon would keep such a group for ever: its files could never be removed, and readers would fail on a lost one.
    """
    groups = defaultdict(list)
    for file in live_files(table, snapshot, sorted(rows.start for rows in ranges)):
        groups[file.first_row_id].append(file)
    starts, vectors = sorted(groups), _deleted_rows(table, snapshot)
    message = Message(
        (), 0, [], snapshot.id, index_deletes=[replace(index, kind=1) for index in indexes(table, snapshot)]
    )
    for rows in ranges:
        start = starts[bisect_right(starts, rows.start) - 1]
        anchor = retrieve_anchor_file(groups[start])
        vector = vectors.setdefault(anchor.file_name, BitmapDeletionVector())
        for row_id in rows:
            vector.delete(row_id - start)
        if vector.get_cardinality() == anchor.row_count:
            del vectors[anchor.file_name]
            message.deleted_files += groups[start]
    if vectors:
        message.index_adds.append(
            TableDeleteByRowId(table.handle)._write_deletion_vector_index(GenericRow([], []), 0, vectors)
        )
    return cast(CommitMessage, message)
