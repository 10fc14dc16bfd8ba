"""Getting local files onto the disk."""

import os
from pathlib import Path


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
