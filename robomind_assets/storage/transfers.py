"""Source files in an object store, opened for readers that make many small reads."""

import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import IO

import pyarrow as pa

from robomind_assets import storage
from robomind_assets.storage import disk
from robomind_assets.storage.ranges import RangeFile, ReadAt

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
        descriptor = _stand_ins[location].fileno()
        yield pa.PythonFile(RangeFile(os.fstat(descriptor).st_size, partial(os.pread, descriptor)), "r")
        return
    with storage.open_file(location, options) as file:
        if not storage.is_remote(location):
            yield file
        elif whole:
            with tempfile.TemporaryFile() as copy:
                download(location, options, file.size(), copy.fileno())
                yield pa.PythonFile(copy, "r")
        else:
            yield pa.PythonFile(RangeFile(file.size(), _in_blocks(file)), "r")


def download(location: str, options: storage.Options, size: int, descriptor: int) -> None:
    """Fetch a remote file into a temporary one, several parts at a time."""

    def fetch(start: int) -> None:
        part = memoryview(storage.read_range(location, start, min(PART_BYTES, size - start), options))
        with disk.naming_temporary_folder():
            while part:
                written = os.pwrite(descriptor, part, start)
                part, start = part[written:], start + written

    with ThreadPoolExecutor(CONCURRENT_PARTS) as requests:
        list(requests.map(fetch, range(0, size, PART_BYTES)))


def _in_blocks(file: pa.NativeFile) -> ReadAt:
    """Keeps the blocks that were read. `io.BufferedReader` would forget its buffer at every seek."""
    block_at = lru_cache(CACHED_BLOCKS)(partial(file.read_at, BLOCK_BYTES))

    def read_at(length: int, offset: int) -> bytes:
        if length > BLOCK_BYTES:
            return bytes(file.read_at(length, offset))
        within = offset % BLOCK_BYTES
        return b"".join(map(block_at, range(offset - within, offset + length, BLOCK_BYTES)))[within : within + length]

    return read_at
