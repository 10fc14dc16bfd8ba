"""Local files: reading parts of many, and getting them onto the disk."""

import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from robomind_assets.model.errors import RobomindError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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


@contextmanager
def naming_full(folder: str, remedy: str) -> Iterator[None]:
    """For writes outside the warehouse, which would otherwise be blamed for having no room."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise RobomindError(f"{folder} is full ({os.strerror(error.errno or 0)}). {remedy}") from None


def naming_temporary_folder() -> AbstractContextManager[None]:
    return naming_full(f"The temporary folder {tempfile.gettempdir()}", "Set TMPDIR to a folder on a larger disk.")


@contextmanager
def written_whole(
    target: Path, publish: Callable[[Path, Path], object] = Path.replace, locked: bool = True
) -> Iterator[Path]:
    """A hidden path to write a file or a folder at. `publish` then gives it the target's name, unless that fails.

    What a killed writer left there is cleared. Writers that hold no lock each get a path of their own instead.
    """
    temporary = target.with_name(f".{target.name}.robomind-partial" if locked else f".{target.name}.{uuid.uuid4()}.tmp")
    _remove(temporary)
    try:
        yield temporary
        publish(temporary, target)
    finally:
        _remove(temporary)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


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
