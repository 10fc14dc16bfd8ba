"""Source files in an object store, opened for readers that make many small reads."""

import io
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
from cachetools import LRUCache

from robomind_assets import storage
from robomind_assets.storage import disk

BLOCK_BYTES, CACHED_BLOCKS = 2**17, 256
PART_BYTES, CONCURRENT_PARTS = 2**23, 8

_stand_ins: dict[str, IO[bytes]] = {}


@contextmanager
def standing_in(location: str, file: IO[bytes]) -> Iterator[None]:
    """Have `open_source` give this file, for a member of an archive that is at no path."""
    _stand_ins[location] = file
    try:
        yield
    finally:
        del _stand_ins[location]


def is_on_disk(location: str) -> bool:
    """Whether a library can open it by its path."""
    return not (storage.is_remote(location) or location in _stand_ins)


@contextmanager
def open_source(location: str, options: storage.Options, whole: bool) -> Iterator[pa.NativeFile]:
    """A file for random access. An object that will be read `whole` is fetched first, any other block by block."""
    if location in _stand_ins:
        with open(os.dup(_stand_ins[location].fileno()), "rb", buffering=0) as copy:  # noqa: PTH123 (a descriptor)
            yield pa.PythonFile(copy, "r")
        return
    with storage.open_file(location, options) as file:
        if not storage.is_remote(location):
            yield file
        elif whole:
            with tempfile.TemporaryFile() as copy:
                _download(location, options, file.size(), copy.fileno())
                yield pa.PythonFile(copy, "r")
        else:
            yield pa.PythonFile(_Blocks(file), "r")


def _download(location: str, options: storage.Options, size: int, descriptor: int) -> None:
    def fetch(start: int) -> None:
        part = memoryview(storage.read_range(location, start, min(PART_BYTES, size - start), options))
        with disk.naming_temporary_folder():
            while part:
                written = os.pwrite(descriptor, part, start)
                part, start = part[written:], start + written

    with ThreadPoolExecutor(CONCURRENT_PARTS) as requests:
        list(requests.map(fetch, range(0, size, PART_BYTES)))


class _Blocks(io.RawIOBase):
    """Keeps the blocks that were read. `io.BufferedReader` would forget its buffer at every seek."""

    def __init__(self, file: pa.NativeFile) -> None:
        self._file, self._position = file, 0
        self._blocks: LRUCache[int, bytes] = LRUCache(CACHED_BLOCKS)

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size())[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._file.size())
        if stop <= start:
            return 0
        if stop - start > BLOCK_BYTES:
            data = self._file.read_at(stop - start, start)
        else:
            blocks = b"".join(map(self._block, range(start // BLOCK_BYTES, (stop - 1) // BLOCK_BYTES + 1)))
            data = blocks[start % BLOCK_BYTES :][: stop - start]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _block(self, number: int) -> bytes:
        if number not in self._blocks:
            self._blocks[number] = self._file.read_at(BLOCK_BYTES, number * BLOCK_BYTES)
        return self._blocks[number]
