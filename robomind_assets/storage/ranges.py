"""Files made from a function that reads a range of bytes."""

import io
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from robomind_assets.storage import outages

# From a length and an offset to those bytes.
type ReadAt = Callable[[int, int], bytes]

SMALLEST_REQUEST, LARGEST_REQUEST, CONCURRENT_REQUESTS = 2**17, 2**24, 4
# A gzip stream can only be read from its start, so giving up in the middle of one may cost hours.
PATIENCE_SECONDS = 600


class RangeFile(io.RawIOBase):
    """`read_at` is asked only for bytes that the file has."""

    def __init__(self, size: int, read_at: ReadAt) -> None:
        self._size, self._read_at, self._position = size, read_at, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("before the start of the file")
        self._position = position
        return position

    def read(self, length: int = -1, /) -> bytes:
        left = self._size - self._position
        length = left if length < 0 else min(length, left)
        data = self._read_at(length, self._position) if length > 0 else b""
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class ReadAhead:
    """Reads a remote file in order, with the next requests already under way, and waits out a lost connection.

    The requests grow with the run of bytes read, so a look at the start or a seek fetches little that is not used.
    """

    def __init__(self, size: int, read_at: ReadAt) -> None:
        self._size, self._read_at = size, read_at
        self._threads = ThreadPoolExecutor(CONCURRENT_REQUESTS)
        self._requests: deque[Future[bytes]] = deque()
        self._block, self._block_start = b"", 0
        self._run_start = self._requested_to = 0

    def read_at(self, length: int, offset: int) -> bytes:
        if not self._block_start <= offset <= self._requested_to:
            self._restart(offset)
            self._run_start = offset
        pieces, stop = [], offset + length
        while offset < stop:
            while offset >= self._block_start + len(self._block):
                self._next_block()
            pieces.append(self._block[offset - self._block_start : stop - self._block_start])
            offset += len(pieces[-1])
        return b"".join(pieces)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _restart(self, offset: int) -> None:
        while self._requests:
            self._requests.pop().cancel()
        self._block, self._block_start, self._requested_to = b"", offset, offset

    def _next_block(self) -> None:
        start = self._block_start + len(self._block)
        deadline = time.monotonic() + (PATIENCE_SECONDS if start else 0)
        while True:
            self._request(start - self._run_start)
            try:
                self._block, self._block_start = self._requests.popleft().result(), start
                return
            except outages.Outage as outage:
                self._restart(start)
                if isinstance(outage, outages.Refused) or time.monotonic() >= deadline:
                    raise
            outages.pause(outages.ATTEMPTS)

    def _request(self, run: int) -> None:
        size = min(max(run // CONCURRENT_REQUESTS, SMALLEST_REQUEST), LARGEST_REQUEST)
        while len(self._requests) < (CONCURRENT_REQUESTS if run else 1) and self._requested_to < self._size:
            length = min(size, self._size - self._requested_to)
            self._requests.append(self._threads.submit(self._read_at, length, self._requested_to))
            self._requested_to += length
