"""Commits that survive a power cut. pypaimon never calls fsync, so this subclass of its local file system does."""

import errno
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from pypaimon.filesystem.local_file_io import LocalFileIO

from robomind_assets.lake.paimon.parquet import PARQUET_OPTIONS
from robomind_assets.model.errors import RobomindError
from robomind_assets.storage.disk import sync, written_whole

# Several pictures to a write, which takes a third less of the kernel's time than one to each.
WRITE_BUFFER = 2**19


class DurableFileIO(LocalFileIO):  # type: ignore[misc]
    """Snapshots, schemas and tags appear whole, and only after everything that they name is on disk."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._unsynced: list[str] = []

    def new_output_stream(self, path: str) -> BinaryIO:
        self._unsynced.append(path)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        return Path(path).open("wb", WRITE_BUFFER)

    def write_parquet(self, path: str, data: Any, *arguments: Any, **options: Any) -> None:
        super().write_parquet(path, data, *arguments, **options | PARQUET_OPTIONS)

    def sync_before_next_snapshot(self, paths: Iterable[str]) -> None:
        self._unsynced.extend(paths)

    def try_to_write_atomic(self, path: str, content: str) -> bool:
        with suppress(FileExistsError):
            if not Path(path).exists():
                self._write(path, content, _publish_unless_taken)
                return True
        if "/snapshot/snapshot-" in path:
            raise RobomindError(f"Another writer has committed {path}, so this run did not. Build again.")
        return False

    def overwrite_file_utf8(self, path: str, content: str) -> None:
        self._write(path, content, Path.replace)

    def _write(self, path: str, content: str, publish: Callable[[Path, Path], object]) -> None:
        target = Path(path)
        with written_whole(target, publish, locked=False) as temporary:
            with self.new_output_stream(str(temporary)) as stream:
                stream.write(content.encode())
            files, self._unsynced = set(map(Path, self._unsynced)), []
            # New folders too: bucket or manifest, table, database and warehouse.
            folders = {folder for file in files for folder in file.parents[:4] if os.access(folder, os.R_OK)}
            with ThreadPoolExecutor(16) as threads:
                list(threads.map(sync, [*files, *folders]))
        sync(target.parent)


def _publish_unless_taken(temporary: Path, target: Path) -> None:
    """Some NFS and Lustre mounts lock on one node only. A hard link still lets just one of two writers succeed."""
    try:
        target.hardlink_to(temporary)
    except FileExistsError:
        if not target.samefile(temporary):  # NFS sends a request again if its answer was lost.
            raise
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        # exFAT has no hard links, and is mounted by one machine, where the lock holds.
        if target.exists():
            raise FileExistsError(target) from None
        temporary.replace(target)
