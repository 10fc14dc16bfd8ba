"""One writer per dataset. Two pypaimon commits to one table can both succeed and lose a snapshot."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from robomind_assets import storage
from robomind_assets.model.errors import RobomindError
from robomind_assets.storage.lease import Lease

NAME = ".lock"


class _DiskLock:
    def __init__(self, folder: str, name: str) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(Path(folder, name))

    def acquire(self, wait_seconds: float) -> bool:
        try:
            self._lock.acquire(timeout=wait_seconds)
        except Timeout:
            return False
        return True

    def release(self) -> None:
        self._lock.release()


@contextmanager
def writer_lock(folder: str, wait_seconds: float, notify: Callable[[str], None]) -> Iterator[None]:
    """Hold the lock of a dataset's folder. When the holder dies, the system frees it or, on S3, its lease runs out."""
    lock = Lease(folder, NAME) if storage.is_remote(folder) else _DiskLock(folder, NAME)
    if not lock.acquire(0):
        limit = "" if math.isinf(wait_seconds) else f" up to {wait_seconds:g} s"
        notify(f"Another run is writing {folder}. Waiting{limit} for it.")
        if not lock.acquire(wait_seconds):
            raise RobomindError(
                f"Another run is still writing {folder}. Try again when it ends, or raise `wait_seconds`."
            )
    try:
        yield
    finally:
        lock.release()
