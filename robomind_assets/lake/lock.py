"""One writer per dataset. Two pypaimon commits to one table can both succeed and lose a snapshot."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from robomind_assets.errors import RobomindError


@contextmanager
def writer_lock(folder: str, wait_seconds: float, notify: Callable[[str], None]) -> Iterator[None]:
    """Hold the lock of a dataset's folder. The system frees it when the holder dies."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    lock = FileLock(Path(folder, ".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        notify(f"Another run is writing {folder}. Waiting up to {wait_seconds:g} s for it.")
        try:
            lock.acquire(timeout=wait_seconds)
        except Timeout:
            raise RobomindError(
                f"Another run is still writing {folder}. Try again when it ends, or raise `wait_seconds`."
            ) from None
    try:
        yield
    finally:
        lock.release()
