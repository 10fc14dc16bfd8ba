"""The pictures that a loader has fetched or decoded ahead of their samples, within a limit of bytes."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from robomind_assets.media.video import Decoders

# Python's and FFmpeg's own records of a picture, which count where pictures are tiny.
RECORD_BYTES = 2000

_in_use: ContextVar[PicturePool | None] = ContextVar("picture_pool", default=None)


@dataclass(slots=True)
class _Entry:
    reads_left: int = 1
    value: Any = None
    size: int = 0


class PicturePool:
    """Keeps a picture until its last expected read. Past the limit the oldest go first, to be decoded again if wanted.

    While a pool is in use, every `ClipReader` of this thread goes through it, so a mixture's datasets share one limit.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes, self.held_bytes = limit_bytes, 0
        # FFmpeg keeps the memory of a decoder's frames for that decoder, so the fewer there are the better.
        self.decoders = Decoders(per_camera=False)
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return PicturePool, (self.limit_bytes,)

    @staticmethod
    def current() -> PicturePool | None:
        return _in_use.get()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)

    def expect(self, key: Hashable) -> bool:
        """Count one more read of a picture. True if it is new here, and so needs a `put`."""
        if entry := self._entries.get(key):
            entry.reads_left += 1
            return False
        self._entries[key] = _Entry()
        return True

    def put(self, key: Hashable, value: object, size: int) -> None:
        """Does nothing unless the picture is still expected."""
        if entry := self._entries.get(key):
            self.held_bytes += size + RECORD_BYTES - entry.size
            entry.value, entry.size = value, size + RECORD_BYTES
        while self.held_bytes > self.limit_bytes:
            self.held_bytes -= self._entries.popitem(last=False)[1].size

    def get(self, key: Hashable) -> Any:
        entry = self._entries.get(key)
        return entry and entry.value

    def count_read(self, key: Hashable) -> None:
        if entry := self._entries.get(key):
            entry.reads_left -= 1
            if not entry.reads_left:
                self.held_bytes -= self._entries.pop(key).size

    def clear(self) -> None:
        self._entries.clear()
        self.held_bytes = 0
