"""Blob files and descriptors, a column at a time."""

import uuid
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pypaimon.common.blob_index_cache import BlobIndexCache
from pypaimon.common.memory_size import MemorySize
from pypaimon.read.reader.format_blob_reader import FormatBlobReader
from pypaimon.table.row.blob import BlobData, BlobDescriptor, BlobDescriptorSerde
from pypaimon.write.writer.blob_file_writer import BlobFileWriter
from pypaimon.write.writer.blob_writer import BlobWriter

from robomind_assets.lake.paimon.table import Table
from robomind_assets.lake.paimon.types import DataFile
from robomind_assets.media.payloads import Bytes
from robomind_assets.model.layout import Array

BLOB_HEADER, BLOB_TRAILER = 4, 12
DESCRIPTOR_TRAILER = 16
# pypaimon would keep 64 MB of footers for the life of the process, and would not notice that one was damaged since.
NO_CACHE = BlobIndexCache(MemorySize.of_bytes(0))


class _Payload(BlobData):  # type: ignore[misc]
    """Bytes that are written as they are: never copied first, and never taken for a descriptor."""

    def __init__(self, data: Bytes) -> None:
        self._data = data


class WrittenBlob(NamedTuple):
    """A finished blob file. It holds no column's name, so it can be written before its column exists."""

    name: str
    size: int
    rows: int

    def path(self, table: Table) -> str:
        return _blob_path(table, self.name)

    def as_column(self, table: Table, column: str) -> DataFile:
        writer = BlobWriter(table.handle, (), 0, 0, column, table.handle.options)
        writer.sequence_generator.current += self.rows
        writer._add_file_metadata(self.name, self.path(table), self.rows, self.size)
        file: DataFile = writer.committed_files[0]
        return file


class BlobFile:
    """One BLOB column's file. pypaimon's row path costs more per picture than writing the picture does."""

    def __init__(self, table: Table) -> None:
        self._name = f"data-{uuid.uuid4()}-0.blob"
        buffer_size = table.handle.options.blob_copy_buffer_size()
        self._writer = BlobFileWriter(table.handle.file_io, _blob_path(table, self._name), copy_buffer_size=buffer_size)
        self._format = self._writer.writer

    def add(self, data: Bytes | None) -> None:
        if data is None:
            self._format.lengths.append(self._format.NULL_LENGTH)
        else:
            self._format.add_blob("", _Payload(data))

    def finish(self) -> WrittenBlob:
        return WrittenBlob(self._name, self._writer.close(), len(self._format.lengths))

    def abort(self) -> None:
        self._writer.abort()


def _blob_path(table: Table, name: str) -> str:
    return f"{table.path}/bucket-0/{name}"


def blob_spans(table: Table, file: DataFile) -> Array:
    """The offset and length of each payload in a blob file, from its footer. A null has a length of -1."""
    reader = FormatBlobReader(
        table.handle.file_io,
        file.file_path,
        file.write_cols,
        table.handle.fields,
        None,
        True,
        file_size=file.file_size,
        index_cache=NO_CACHE,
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
    tails = b"".join(descriptor[-DESCRIPTOR_TRAILER:] for descriptor in present)
    spans[column.is_valid().to_numpy()] = np.frombuffer(tails, "<i8").reshape(-1, 2)
    return (BlobDescriptor.deserialize(present[0]).uri if present else ""), spans


def is_blob(file: DataFile) -> bool:
    return file.file_name.endswith(".blob")


class BlobLocation(NamedTuple):
    """Some bytes of a file: a picture, or an MP4 of which `frame` is wanted. A negative length reaches the end."""

    uri: str
    offset: int
    length: int
    frame: int | None


def parse_location(data: bytes) -> BlobLocation | None:
    """None if the bytes are no descriptor."""
    found = BlobDescriptorSerde.parse_if_serialized(data)
    return found and BlobLocation(found.uri, found.offset, found.length, getattr(found, "frame_index", None))
