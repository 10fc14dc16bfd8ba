"""Files derived from a release and kept on the reader's machine. Any of them can be deleted at any time."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs
from filelock import FileLock

from robomind_assets.errors import RobomindError

UNUSED_SECONDS = 7 * 24 * 3600


def root() -> Path:
    return Path(os.environ.get("ROBOMIND_CACHE") or platformdirs.user_cache_dir("robomind"))


def folder(*parts: str) -> Path:
    path = root().joinpath(*parts)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RobomindError(f"The cache cannot be written: {error}. Set ROBOMIND_CACHE to a folder.") from error
    return path


def file(release_key: str, name: str, write: Callable[[Path], object]) -> Path:
    """A release's cached file, written first if it is not there. Of several processes that ask, one writes."""
    path = root() / "releases" / release_key / name
    if not path.exists():
        with FileLock(folder("releases", release_key) / f"{name}.lock"):
            if not path.exists():
                _write_whole(path, write)
                _drop_unused()
    with suppress(OSError):
        os.utime(path.parent)
    return path


def _write_whole(path: Path, write: Callable[[Path], object]) -> None:
    temporary = path.with_name(f"{path.name}.partial")
    try:
        write(temporary)
        with temporary.open("rb") as written:
            os.fsync(written.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _drop_unused() -> None:
    for release in (root() / "releases").iterdir():
        with suppress(OSError):
            if release.stat().st_mtime < time.time() - UNUSED_SECONDS:
                shutil.rmtree(release)
