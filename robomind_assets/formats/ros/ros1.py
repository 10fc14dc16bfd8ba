"""ROS 1 bags, version 2.0."""

import bz2
import io
import os
import struct
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import IO, Any

import lz4.frame

from robomind_assets.formats.ros.containers import (
    IN_FILE,
    MAX_RECORD_BYTES,
    EndsEarly,
    MessageReader,
    Sink,
    SinkFor,
    Topic,
    cut_short,
    refuse_oversize,
)
from robomind_assets.model.errors import BadEpisode

MAGIC = b"#ROSBAG V2.0\n"
MESSAGE, CHUNK, CONNECTION = b"\x02", b"\x05", b"\x07"
LENGTH, TIME = struct.Struct("<I"), struct.Struct("<II")
LONGEST_HEADER = 2**16
# Nearly every record is a message whose header has just these three fields, in an order that its writer chose.
MESSAGE_FIELD, CONNECTION_FIELD, TIME_FIELD = b"\x04\0\0\0op=\x02", b"\x09\0\0\0conn=", b"\x0d\0\0\0time="
MESSAGE_HEADER_SIZE, MESSAGE_HEAD_BYTES = LENGTH.pack(38), 46
WINDOW_BYTES = 2**12


class Ros1Bag:
    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size = file, size
        self._sinks: dict[bytes, Sink] = {}
        self._messages = MessageReader(file, lambda: self._unpack(*_record(file)))
        self._chunk_ends: list[int] = []

    def scan(self, sink_for: SinkFor) -> None:
        self._file.seek(len(MAGIC))
        index, chunk_count = -1, 0
        try:
            header, length = _record(self._file)
            if header.get(b"encryptor"):
                raise BadEpisode("The bag is encrypted. Run `rosbag decrypt` on it.")
            chunk_count = int.from_bytes(header[b"chunk_count"], "little")
            # The recorder fills in the place of the index when it closes the file.
            if (index := int.from_bytes(header[b"index_pos"], "little")) > self._size:
                raise EndsEarly
            self._file.seek(length, io.SEEK_CUR)
            self._walk(self._file, index or self._size, IN_FILE, sink_for)
        except EndsEarly:
            # ROS may leave a few bytes that are no record between the last chunk and the index.
            if index and not (len(self._chunk_ends) == chunk_count > 0 and self._file.tell() > self._chunk_ends[-1]):
                raise cut_short() from None

    def message(self, chunk: int, offset: int, length: int) -> bytes:
        return self._messages.read(chunk, offset, length)

    def _walk(self, stream: IO[bytes], end: int, chunk: int, sink_for: SinkFor) -> None:
        position = stream.tell()
        while position < end:
            head = stream.read(MESSAGE_HEAD_BYTES)
            if head.startswith(MESSAGE_HEADER_SIZE) and MESSAGE_FIELD in head and len(head) == MESSAGE_HEAD_BYTES:
                position = stream.seek(self._pass_on_run(stream, head, position, end, chunk))
                continue
            stream.seek(position)
            header, length = _record(stream)
            start, kind = stream.tell(), header.get(b"op")
            if kind == CHUNK and chunk == IN_FILE:
                self._chunk_ends.append(start + length)
                if header[b"compression"] == b"none":
                    position = start  # Its records follow. In the last chunk of a killed recorder, its length is 0.
                    continue
                data = self._unpack(header, length)
                self._walk(io.BytesIO(data), len(data), position, sink_for)
                length = length or end - start
            if start + length > end:
                raise EndsEarly
            if kind == MESSAGE:
                refuse_oversize(length)
                sink, (seconds, nanoseconds) = self._sinks[header[b"conn"]], TIME.unpack(header[b"time"])
                data = stream.read(min(length, sink.wanted_bytes))
                sink.add(seconds * 10**9 + nanoseconds, data, chunk, start, length)
            elif kind == CONNECTION:
                refuse_oversize(length)
                fields = _fields(stream.read(length))
                package, _, name = fields[b"type"].decode().partition("/")
                definition = fields[b"message_definition"].decode(errors="replace")
                topic = Topic(header[b"topic"].decode(), f"{package}/msg/{name}", "ros1", definition)
                self._sinks[header[b"conn"]] = sink_for(topic)
            position = stream.seek(start + length)

    def _pass_on_run(self, stream: IO[bytes], head: bytes, position: int, end: int, chunk: int) -> int:
        """The messages from here on whose headers are laid out as this one is. Returns where the next record starts."""
        unpack, labels, in_order = _header_layout(head)
        read_at = partial(os.pread, stream.fileno()) if chunk == IN_FILE else partial(_read_at, stream)
        sinks, window, window_start = self._sinks, head, position
        while position < end:
            at = position - window_start
            if at + MESSAGE_HEAD_BYTES > len(window):
                window, window_start, at = read_at(WINDOW_BYTES, position), position, 0
                if len(window) < MESSAGE_HEAD_BYTES:
                    break
            first, second, third, connection, seconds, nanoseconds, length = in_order(unpack(window, at))
            if (first, second, third) != labels:
                break
            start, at = position + MESSAGE_HEAD_BYTES, at + MESSAGE_HEAD_BYTES
            if (position := start + length) > end:
                stream.seek(start)  # `scan` asks how far the walk came.
                raise EndsEarly
            sink = sinks[connection]
            wanted = length if length < sink.wanted_bytes else sink.wanted_bytes
            if length > WINDOW_BYTES:
                refuse_oversize(length)
            data = window[at : at + wanted] if at + wanted <= len(window) else read_at(wanted, start)
            sink.add(seconds * 10**9 + nanoseconds, data, chunk, start, length)
        return position

    def _unpack(self, header: dict[bytes, bytes], length: int) -> bytes:
        """Of a chunk that was not finished, as much as can be."""
        refuse_oversize(length)
        packed, compression = self._file.read(length or MAX_RECORD_BYTES), header[b"compression"]
        if compression == b"bz2":
            return bz2.BZ2Decompressor().decompress(packed, MAX_RECORD_BYTES)
        if compression == b"lz4":
            size = int.from_bytes(header[b"size"], "little") or MAX_RECORD_BYTES
            refuse_oversize(size)
            return bytes(lz4.frame.LZ4FrameDecompressor().decompress(packed, size))
        raise BadEpisode(f"The bag has the unknown compression {compression!r}. Run `rosbag decompress` on it.")


def _header_layout(head: bytes) -> tuple[Callable[[bytes, int], Any], tuple[bytes, ...], Callable[[Any], Any]]:
    """How to unpack headers like this one, their three runs of fixed bytes, and what puts those before the values."""
    connection, time = (head.index(label) + len(label) for label in (CONNECTION_FIELD, TIME_FIELD))
    if connection < time:
        layout, order = f"<{connection}s4s{time - connection - 4}sII{34 - time}sI", (0, 2, 5, 1, 3, 4, 6)
    else:
        layout, order = f"<{time}sII{connection - time - 8}s4s{38 - connection}sI", (0, 3, 5, 4, 1, 2, 6)
    unpack, in_order = struct.Struct(layout).unpack_from, itemgetter(*order)
    return unpack, in_order(unpack(head))[:3], in_order


def _read_at(stream: IO[bytes], length: int, offset: int) -> bytes:
    stream.seek(offset)
    return stream.read(length)


def _record(stream: IO[bytes]) -> tuple[dict[bytes, bytes], int]:
    """The header, and the length of the data that the stream is then at."""
    size = int.from_bytes(stream.read(4), "little")
    if not 0 < size <= LONGEST_HEADER or len(data := stream.read(size + 4)) < size + 4:
        raise EndsEarly
    return _fields(data[:size]), LENGTH.unpack_from(data, size)[0]


def _fields(data: bytes) -> dict[bytes, bytes]:
    fields, position = {}, 0
    while position + 4 < len(data):
        start = position + 4
        position = start + LENGTH.unpack_from(data, position)[0]
        name, _, fields[name] = data[start:position].partition(b"=")
    return fields
