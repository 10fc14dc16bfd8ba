"""MCAP files."""

import io
import struct
from typing import IO

import lz4.frame
import zstandard

from robomind_assets.formats.ros.containers import (
    IN_FILE,
    EndsEarly,
    MessageReader,
    Sink,
    SinkFor,
    Topic,
    cut_short,
    refuse_oversize,
)
from robomind_assets.media.payloads import checksum
from robomind_assets.model.errors import BadEpisode

MAGIC = b"\x89MCAP0\r\n"
FOOTER, SCHEMA, CHANNEL, MESSAGE, CHUNK, DATA_END = 0x02, 0x03, 0x04, 0x05, 0x06, 0x0F
RECORD = struct.Struct("<BQ")
# The channel and the time of receipt; the size unpacked, the CRC and the length of the compression's name.
MESSAGE_START, CHUNK_START = struct.Struct("<H4xQ8x"), struct.Struct("<16xQII")


class McapFile:
    """Nothing in a file tells a copy that was cut from a killed recorder's. `was_closed` is known from elsewhere."""

    def __init__(self, file: IO[bytes], size: int, was_closed: bool) -> None:
        self._file, self._size, self._was_closed = file, size, was_closed
        self._schemas: dict[bytes, tuple[str, str]] = {}
        self._sinks: dict[int, Sink] = {}
        self._messages = MessageReader(file, lambda: self._unpack() or b"")

    def scan(self, sink_for: SinkFor) -> None:
        self._file.seek(self._size - len(MAGIC))
        is_whole = self._size > len(MAGIC) and self._file.read() == MAGIC
        if self._was_closed and not is_whole:
            raise cut_short()
        self._file.seek(len(MAGIC))
        try:
            self._walk(self._file, self._size, IN_FILE, sink_for)
        except EndsEarly:
            if is_whole:
                raise cut_short() from None

    def message(self, chunk: int, offset: int, length: int) -> bytes:
        return self._messages.read(chunk, offset, length)

    def _walk(self, stream: IO[bytes], end: int, chunk: int, sink_for: SinkFor) -> None:
        position = stream.tell()
        while position < end:
            kind, length = RECORD.unpack(_exactly(stream, RECORD.size))
            start = position + RECORD.size
            if kind in (DATA_END, FOOTER):
                return
            if kind == CHUNK and chunk == IN_FILE:
                if (data := self._unpack()) is None:
                    position = stream.tell()  # Its records follow as they are.
                    continue
                self._walk(io.BytesIO(data), len(data), start, sink_for)
            if not kind or start + length > end:
                raise EndsEarly
            if kind == MESSAGE:
                channel, received = MESSAGE_START.unpack(stream.read(MESSAGE_START.size))
                sink, size = self._sinks[channel], max(0, length - MESSAGE_START.size)
                refuse_oversize(size)
                sink.add(received, stream.read(min(size, sink.wanted_bytes)), chunk, start + MESSAGE_START.size, size)
            elif kind == SCHEMA:
                schema, name, _ = stream.read(2), _text(stream), _text(stream)
                self._schemas[schema] = (name, _text(stream))
            elif kind == CHANNEL:
                channel, schema = int.from_bytes(stream.read(2), "little"), stream.read(2)
                name, definition = self._schemas.get(schema, ("", ""))
                name = name.replace("/", "/msg/") if name.count("/") == 1 else name
                self._sinks[channel] = sink_for(Topic(_text(stream), name, _text(stream), definition))
            position = stream.seek(start + length)

    def _unpack(self) -> bytes | None:
        """The chunk that the file is at. None if it is not compressed, and the file is then at its first record."""
        size, crc, name_length = CHUNK_START.unpack(_exactly(self._file, CHUNK_START.size))
        compression = _exactly(self._file, name_length)
        length = int.from_bytes(_exactly(self._file, 8), "little")
        if not compression:
            return None
        refuse_oversize(size)
        packed = _exactly(self._file, length)
        if compression == b"zstd":
            data = zstandard.ZstdDecompressor().stream_reader(packed).read(size)
        elif compression == b"lz4":
            data = lz4.frame.LZ4FrameDecompressor().decompress(packed, size)
        else:
            raise BadEpisode(f"The file has the unknown compression {compression[:20]!r}. Run `mcap compress` on it.")
        if len(data) != size or (crc and crc != checksum(data)):
            raise ValueError("a chunk fails its checksum")
        return bytes(data)


def _exactly(stream: IO[bytes], length: int) -> bytes:
    refuse_oversize(length)
    if len(data := stream.read(length)) < length:
        raise EndsEarly
    return data


def _text(stream: IO[bytes]) -> str:
    return _exactly(stream, int.from_bytes(_exactly(stream, 4), "little")).decode(errors="replace")
