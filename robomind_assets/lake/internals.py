"""Every use of pypaimon below its documented surface, so that an upgrade has one file to check."""

import uuid
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from pypaimon.manifest.manifest_file_manager import ManifestFileManager
from pypaimon.manifest.manifest_list_manager import ManifestListManager
from pypaimon.read.reader.format_blob_reader import FormatBlobReader
from pypaimon.read.split import DataSplit
from pypaimon.table.row.blob import BlobData, BlobDescriptor
from pypaimon.table.row.generic_row import GenericRow
from pypaimon.utils.range import Range
from pypaimon.write.row_id_file_index import RowIdFileIndex
from pypaimon.write.writer.blob_writer import BlobWriter

from robomind_assets.layout import Array
from robomind_assets.media.payloads import Bytes

# pypaimon ships no type information.
Table: TypeAlias = Any
Snapshot: TypeAlias = Any
DataFile: TypeAlias = Any
CommitMessage: TypeAlias = Any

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


def row_id_updater(table: Table, snapshot_id: int, first_row_id: int, row_count: int, files: list[DataFile]) -> Any:
    """pypaimon's updater for one file group. Left to itself it would plan the whole table again for each."""
    rows = Range(first_row_id, first_row_id + row_count - 1)
    index = RowIdFileIndex(snapshot_id, [first_row_id], {first_row_id: (split_of(files), files)}, [rows])
    return table.new_batch_write_builder().new_update().new_update_by_row_id(index)


class _MergingManifests(ManifestListManager):  # type: ignore[misc]
    def read_all(self, snapshot: Snapshot) -> list[Any]:
        manifests = super().read_all(snapshot)
        if len(manifests) < MOST_MANIFESTS:
            return list(manifests)
        files = ManifestFileManager(self.table)
        live = files.read_entries_parallel(manifests, drop_stats=False)
        return list(files.rolling_write(live, self.table.options.manifest_target_size(), f"manifest-{uuid.uuid4()}"))


def merge_manifests_on(commit: Any) -> None:
    """Make a commit merge its base manifests, as Java's does. Otherwise planning slows with every commit ever made."""
    commit.file_store_commit.manifest_list_manager = _MergingManifests(commit.table)
