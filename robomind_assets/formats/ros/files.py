"""Opening a bag file by what it holds, whatever it is called."""

import shutil
import sqlite3
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from robomind_assets import storage
from robomind_assets.formats.arrays.errors import COPY_AGAIN
from robomind_assets.formats.ros import db3, mcap, ros1
from robomind_assets.formats.ros.containers import Container
from robomind_assets.model.errors import BadEpisode
from robomind_assets.storage import disk, transfers

ZSTANDARD = b"\x28\xb5\x2f\xfd"
LOG = "-wal"


def open_container(stack: ExitStack, location: str, options: storage.Options, was_closed: bool) -> Container:
    """Remote files are fetched first. So is SQLite with a log, which it cannot read without writing beside it."""
    path, has_log = Path(location), location.endswith(".db3") and bool(storage.info(location + LOG, options).size)
    if has_log or storage.is_remote(location):
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "bag")
        for suffix in ("", LOG) if has_log else ("",):
            _copy(location + suffix, options, Path(f"{path}{suffix}"))
    file, size = stack.enter_context(path.open("rb")), path.stat().st_size
    start = file.read(64)
    if start.startswith(ros1.MAGIC):
        return ros1.Ros1Bag(file, size)
    if start.startswith(mcap.MAGIC):
        return mcap.McapFile(file, size, was_closed)
    if start.startswith(db3.MAGIC):
        database = sqlite3.connect(path.as_uri() + ("" if has_log else "?immutable=1"), uri=True)
        return db3.Db3File(stack.enter_context(closing(database)), was_closed)
    name = location.rpartition("/")[2]
    if start.startswith(ZSTANDARD):
        raise BadEpisode(f"{name} is compressed as a whole. Unpack it with `zstd -d --rm`.")
    if start.startswith(b"version https://git-lfs"):
        raise BadEpisode(f"{name} is a Git LFS pointer, not a bag. Run `git lfs pull`.")
    raise BadEpisode(f"{name} is {'not a ROS bag or an MCAP file' if start else 'empty'}. {COPY_AGAIN}")


def _copy(location: str, options: storage.Options, target: Path) -> None:
    with disk.naming_temporary_folder():
        if not storage.is_remote(location):
            shutil.copyfile(location, target)
            return
        with storage.open_file(location, options) as file, target.open("wb") as copy:
            transfers.download(location, options, file.size(), copy.fileno())
