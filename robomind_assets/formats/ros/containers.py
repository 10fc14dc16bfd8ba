"""What the three kinds of bag file have in common.

They are walked record by record, not through their indexes: a killed recorder leaves none, and one for an hour of
messages takes more memory than the rest of a build.
"""

import os
from collections.abc import Callable
from typing import IO, NamedTuple, Protocol

from robomind_assets.formats.arrays.errors import COPY_AGAIN
from robomind_assets.model.errors import BadEpisode

MAX_RECORD_BYTES = 2**28
# The `chunk` of a message that lies uncompressed in its file.
IN_FILE = -1


class Topic(NamedTuple):
    """`encoding` is that of its messages, such as "ros1" or "cdr". Older ROS 2 bags have no `definition`."""

    name: str
    type: str
    encoding: str
    definition: str = ""


class Sink(Protocol):
    """Takes one topic's messages, of which it needs only the first `wanted_bytes`."""

    wanted_bytes: int

    def add(self, received: int, data: bytes, chunk: int, offset: int, length: int) -> None: ...


type SinkFor = Callable[[Topic], Sink]


class Container(Protocol):
    def scan(self, sink_for: SinkFor) -> None:
        """Pass on every message, in the order of the file."""

    def message(self, chunk: int, offset: int, length: int) -> bytes:
        """A whole message, by what `scan` said of its place."""


class MessageReader:
    """Finds messages again after a scan. `unpack` reads the chunk at the file's position; the last one is kept."""

    def __init__(self, file: IO[bytes], unpack: Callable[[], bytes]) -> None:
        self._file, self._unpack, self._unpacked = file, unpack, (IN_FILE, b"")

    def read(self, chunk: int, offset: int, length: int) -> bytes:
        if chunk == IN_FILE:
            return os.pread(self._file.fileno(), length, offset)
        if self._unpacked[0] != chunk:
            self._file.seek(chunk)
            self._unpacked = (chunk, self._unpack())
        return self._unpacked[1][offset : offset + length]


class EndsEarly(Exception):
    """The records stop in the middle of one, or turn into zeros."""


def cut_short() -> BadEpisode:
    return BadEpisode(f"The file is cut short or damaged, though its recorder had closed it. {COPY_AGAIN}")


def refuse_oversize(length: int) -> None:
    if length > MAX_RECORD_BYTES:
        raise BadEpisode(f"A record of the file claims {length:,} bytes, past the limit of 256 MiB. {COPY_AGAIN}")
