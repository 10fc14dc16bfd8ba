"""Local files: reading parts of many, and getting them onto the disk."""

import os
from collections.abc import Callable
from pathlib import Path


class OpenFile:
    """Opens in half the time of one of Arrow's files, and closes when its last reference goes."""

    _descriptor: int | None = None

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)

    def read_at(self, length: int, offset: int) -> bytes:
        assert self._descriptor is not None
        return os.pread(self._descriptor, length, offset)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # At exit, `os` may go before this does.
        if self._descriptor is not None:
            close(self._descriptor)


def start_writeback(path: str) -> None:
    """Have the kernel write a finished file now, without waiting, so that the commit's fsync finds little to do."""
    if hasattr(os, "posix_fadvise"):
        with Path(path).open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return  # A staged file that was discarded.
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
