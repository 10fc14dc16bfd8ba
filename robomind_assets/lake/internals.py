"""Every use of pypaimon below its documented surface, so that an upgrade has one file to check."""

import logging
import uuid
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from pypaimon.common.json_util import JSON
from pypaimon.deletionvectors.bitmap_deletion_vector import BitmapDeletionVector
from pypaimon.deletionvectors.deletion_vector import DeletionVector
from pypaimon.manifest.index_manifest_file import IndexManifestFile
from pypaimon.manifest.manifest_file_manager import ManifestFileManager
from pypaimon.manifest.manifest_list_manager import ManifestListManager
from pypaimon.read.reader.format_blob_reader import FormatBlobReader
from pypaimon.read.split import DataSplit
from pypaimon.snapshot.snapshot import Snapshot as PaimonSnapshot
from pypaimon.table.row.blob import BlobData, BlobDescriptor
from pypaimon.table.row.generic_row import GenericRow
from pypaimon.table.source.deletion_file import DeletionFile
from pypaimon.utils.data_evolution_utils import retrieve_anchor_file
from pypaimon.utils.file_store_path_factory import canonical_data_file_path
from pypaimon.utils.range import Range
from pypaimon.write.commit_message import CommitMessage as Message
from pypaimon.write.row_id_file_index import RowIdFileIndex
from pypaimon.write.table_delete import TableDeleteByRowId
from pypaimon.write.writer.blob_writer import BlobWriter

from robomind_assets.layout import Array
from robomind_assets.media.payloads import Bytes

# pypaimon ships no type information.
Table: TypeAlias = Any
Snapshot: TypeAlias = Any
DataFile: TypeAlias = Any
CommitMessage: TypeAlias = Any

# pypaimon logs a traceback for a failed commit and then raises it too. With no handler, users would get both.
logging.getLogger("pypaimon").addHandler(logging.NullHandler())

MOST_MANIFESTS = 16
BLOB_HEADER, BLOB_TRAILER = 4, 12
DESCRIPTOR_HEADER, DESCRIPTOR_TRAILER = 13, 16


class _Payload(BlobData):  # type: ignore[misc]
    """Bytes that are written as they are: never copied first, and never taken for a descriptor."""

    def __init__(self, data: Bytes) -> None:
        self._data = data


class BlobFile:
    """One BLOB column's file. pypaimon's row path costs more per picture than writing the picture does."""

    def __init__(self, table: Table, column: str) -> None:
        self._column = column
        self._writer = BlobWriter(table, (), 0, 0, column, table.options)
        self._writer.open_current_writer()
        self._format = self._writer.current_writer.writer

    def add(self, data: Bytes | None) -> None:
        if data is None:
            self._format.lengths.append(self._format.NULL_LENGTH)
        else:
            self._format.add_blob(self._column, _Payload(data))

    def finish(self) -> DataFile:
        self._writer.current_writer.row_count = len(self._format.lengths)
        self._writer.sequence_generator.current += len(self._format.lengths)
        (file,) = self._writer.prepare_commit()
        return file

    def abort(self) -> None:
        self._writer.abort()


def blob_spans(table: Table, file: DataFile) -> Array:
    """The offset and length of each payload in a blob file, from its footer. A null has a length of -1."""
    reader = FormatBlobReader(
        table.file_io, file.file_path, file.write_cols, table.fields, None, True, file_size=file.file_size
    )
    reader.close()
    offsets, lengths = np.array(reader.blob_offsets, np.int64), np.array(reader.blob_lengths, np.int64)
    return np.stack([offsets + BLOB_HEADER, np.where(lengths < 0, -1, lengths - BLOB_HEADER - BLOB_TRAILER)], axis=1)


def descriptors(uri: str, spans: Array) -> pa.Array:
    """Serialised `BlobDescriptor`s for (offset, length) rows of one file; null where the length is negative."""
    prefix = np.frombuffer(BlobDescriptor(uri, 0, 0).serialize()[:-DESCRIPTOR_TRAILER], np.uint8)
    tails = np.ascontiguousarray(spans[:, :2], "<i8").view(np.uint8)
    rows = np.concatenate([np.broadcast_to(prefix, (len(spans), len(prefix))), tails], axis=1)
    return pa.array(rows.view(f"V{rows.shape[1]}").ravel().tolist(), pa.large_binary(), mask=spans[:, 1] < 0)


def parse_descriptors(column: pa.ChunkedArray) -> tuple[str, Array]:
    """The inverse of `descriptors`."""
    present = column.drop_null().to_pylist()
    spans = np.full((len(column), 2), -1, np.int64)
    tails = b"".join(each[-DESCRIPTOR_TRAILER:] for each in present)
    spans[column.is_valid().to_numpy()] = np.frombuffer(tails, "<i8").reshape(-1, 2)
    return (BlobDescriptor.deserialize(present[0]).uri if present else ""), spans


def is_blob(file: DataFile) -> bool:
    return bool(file.is_blob_file(file.file_name))


def split_of(files: Sequence[DataFile]) -> DataSplit:
    """A split of one file group with no deletion vector, so that positions in it are row ids less the first."""
    return DataSplit(files=list(files), partition=GenericRow([], []), bucket=0, raw_convertible=len(files) == 1)


def read_columns(table: Table, files: Sequence[DataFile], names: list[str]) -> pa.Table:
    """Columns of one file group, in any file format."""
    wanted = {"frame_index", *names}  # pypaimon needs the data file that vector files follow.
    read = table.new_read_builder().with_projection([name for name in table.field_names if name in wanted])
    return read.new_read().to_arrow([split_of([file for file in files if wanted & set(file.write_cols)])])


def row_id_updater(table: Table, snapshot_id: int, first_row_id: int, row_count: int, files: list[DataFile]) -> Any:
    """pypaimon's updater for one file group. Left to itself it would plan the whole table again for each."""
    rows = Range(first_row_id, first_row_id + row_count - 1)
    index = RowIdFileIndex(snapshot_id, [first_row_id], {first_row_id: (split_of(files), files)}, [rows])
    return table.new_batch_write_builder().new_update().new_update_by_row_id(index)


def parse_snapshot(text: str) -> Snapshot:
    """The content of a snapshot file or of a tag."""
    return JSON.from_json(text, PaimonSnapshot)


def snapshot_of(table: Table) -> Snapshot | None:
    """The snapshot that a handle reads: that of its tag, or else the latest."""
    tag = table.options.scan_tag_name()
    return table.tag_manager().get_or_throw(tag) if tag else table.snapshot_manager().get_latest_snapshot()


def live_files(table: Table, snapshot: Snapshot | None, row_ids: Sequence[int] | None = None) -> list[DataFile]:
    """A snapshot's data files, or those that hold any of these sorted rows. Planning a scan would read them all."""

    def wanted(first: int | None, last: int | None) -> bool:
        if row_ids is None or first is None or last is None:
            return True
        return bisect_left(row_ids, first) < bisect_right(row_ids, last)

    def is_wanted(entry: dict[str, Any]) -> bool:
        first = entry["_FILE"]["_FIRST_ROW_ID"]
        return wanted(first, (first or 0) + entry["_FILE"]["_ROW_COUNT"] - 1)

    names = [each for each in ManifestListManager(table).read_all(snapshot) if wanted(each.min_row_id, each.max_row_id)]
    files = [
        each.file for each in ManifestFileManager(table).read_entries_parallel(names, early_record_filter=is_wanted)
    ]
    folder = canonical_data_file_path(table, (), 0, "")
    for file in files:
        file.file_path = folder + file.file_name
    return files


def deleted_rows(table: Table, snapshot: Snapshot) -> dict[str, Any]:
    """A bitmap of deleted positions for each group that has any, by the name of the group's first file."""
    vectors = {}
    for index in _indexes(table, snapshot):
        path = f"{table.table_path}/index/{index.index_file.file_name}"
        for name, at in (index.index_file.dv_ranges or {}).items():
            vectors[name] = DeletionVector.read(table.file_io, DeletionFile(path, at.offset, at.length, at.cardinality))
    return vectors


def deletion(table: Table, snapshot: Snapshot, ranges: Sequence[range]) -> CommitMessage:
    """Delete ranges of row ids, each within one group. A group left with no row leaves the table, files and all.

    pypaimon would keep such a group for ever: its files could never be removed, and readers would fail on a lost one.
    """
    groups = defaultdict(list)
    for file in live_files(table, snapshot, sorted(rows.start for rows in ranges)):
        groups[file.first_row_id].append(file)
    starts, vectors = sorted(groups), deleted_rows(table, snapshot)
    message = Message(
        (), 0, [], snapshot.id, index_deletes=[replace(each, kind=1) for each in _indexes(table, snapshot)]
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
            TableDeleteByRowId(table)._write_deletion_vector_index(GenericRow([], []), 0, vectors)
        )
    return message


def _indexes(table: Table, snapshot: Snapshot) -> list[Any]:
    if not snapshot.index_manifest:
        return []
    # pypaimon takes a missing index manifest for an empty one, which would bring deleted rows back.
    if not table.file_io.exists(path := f"{table.table_path}/manifest/{snapshot.index_manifest}"):
        raise FileNotFoundError(path)
    return list(IndexManifestFile(table).read(snapshot.index_manifest))


class Manifests:
    """What the snapshots of one table need. Snapshots taken in order, either way, read each manifest once."""

    def __init__(self, table: Table) -> None:
        self._table, self._lists, self._files = table, ManifestListManager(table), ManifestFileManager(table)
        self._changes = lru_cache(16 * MOST_MANIFESTS)(self._read_changes)

    def needed(self, snapshot: Snapshot, data_files: set[str]) -> set[str]:
        """The names of a snapshot's manifests and indexes, and those of these data files that it holds."""
        names = [each.file_name for each in (*self._lists.read_all(snapshot), *self._lists.read_changelog(snapshot))]
        files: set[str] = set()
        for added, deleted in map(self._changes, names if data_files else ()):
            files -= deleted & data_files
            files |= added & data_files
        files.update(names, (each.index_file.file_name for each in _indexes(self._table, snapshot)))
        own = snapshot.base_manifest_list, snapshot.delta_manifest_list, snapshot.changelog_manifest_list
        files.update(filter(None, (*own, snapshot.index_manifest)))
        return files

    def _read_changes(self, manifest: str) -> tuple[set[str], set[str]]:
        by_kind: tuple[set[str], set[str]] = set(), set()

        def note(entry: dict[str, Any]) -> None:
            by_kind[entry["_KIND"]].update((entry["_FILE"]["_FILE_NAME"], *entry["_FILE"]["_EXTRA_FILES"]))

        # A filter that passes nothing sees the bare records, and spares building an object for each.
        self._files.read(manifest, early_record_filter=note)
        return by_kind


class _MergingManifests(ManifestListManager):  # type: ignore[misc]
    def read_all(self, snapshot: Snapshot) -> list[Any]:
        manifests = super().read_all(snapshot)
        if len(manifests) < MOST_MANIFESTS:
            return list(manifests)
        # A manifest that outweighs all later ones stays, so an entry is rewritten a logarithmic number of times.
        kept, sizes = 0, [each.num_added_files for each in manifests]
        if not any(each.num_deleted_files for each in manifests):
            while kept < MOST_MANIFESTS // 2 and sizes[kept] > sum(sizes[kept + 1 :]):
                kept += 1
        files = ManifestFileManager(self.table)
        live = files.read_entries_parallel(manifests[kept:], drop_stats=False)
        merged = files.rolling_write(live, self.table.options.manifest_target_size(), f"manifest-{uuid.uuid4()}")
        return [*manifests[:kept], *merged]


def merge_manifests_on(commit: Any) -> None:
    """Make a commit merge its base manifests, as Java's does. Otherwise planning slows with every commit ever made."""
    commit.file_store_commit.manifest_list_manager = _MergingManifests(commit.table)
    _check_blob_ranges_by_lookup(commit.file_store_commit.conflict_detection)


def _check_blob_ranges_by_lookup(detection: Any) -> None:
    """pypaimon searches all groups for each blob file's, which takes minutes a commit at 10,000 groups."""
    search = detection._check_dedicated_file_row_id_range_conflicts

    def check(data: list[Any], blobs: list[Any]) -> Any:
        groups = {(each.file.first_row_id, each.file.row_count) for each in data}
        return search(data, [each for each in blobs if (each.file.first_row_id, each.file.row_count) not in groups])

    detection._check_dedicated_file_row_id_range_conflicts = check
