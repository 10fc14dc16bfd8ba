"""Files derived from a release and kept on the reader's machine. Any of them can be deleted at any time."""

import os
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from itertools import chain
from pathlib import Path

import platformdirs
from filelock import FileLock

from robomind_assets.model.errors import RobomindError
from robomind_assets.storage import disk

UNUSED_SECONDS = 7 * 24 * 3600


def root() -> Path:
    return Path(os.environ.get("ROBOMIND_CACHE") or platformdirs.user_cache_dir("robomind"))


def naming_full() -> AbstractContextManager[None]:
    return disk.naming_full(f"The cache {root()}", "Delete it, or set ROBOMIND_CACHE to a folder on a larger disk.")


def folder(*parts: str) -> Path:
    path = root().joinpath(*parts)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RobomindError(f"The cache cannot be written: {error}. Set ROBOMIND_CACHE to a folder.") from error
    return path


def file(release_key: str, name: str, write: Callable[[Path], object]) -> Path:
    return files(release_key, {name: [name]}, lambda missing: write(*missing[name]))[name][0]


def files[K](
    release_key: str, names: Mapping[K, Sequence[str]], write: Callable[[Mapping[K, list[Path]]], object]
) -> dict[K, list[Path]]:
    """Sets of a release's cached files. `write` is given those that lack a file. Of several processes, one writes."""
    home = root() / "releases" / release_key
    paths = {key: [home / name for name in own] for key, own in names.items()}
    if missing := _missing(paths):
        with naming_full(), ExitStack() as locks:
            # In one order, or two readers that want overlapping sets could wait for each other.
            for name in sorted(files[0].name for files in missing.values()):
                locks.enter_context(FileLock(folder("releases", release_key) / f"{name}.lock"))
            if missing := _missing(missing):
                _write_whole(missing, write)
                _drop_unused()
    with suppress(OSError):
        os.utime(home)
    return paths


def newest(name: str, count: int) -> list[Path]:
    """The files of this name in the releases that were last used."""
    used = {}
    for release in (root() / "releases").iterdir():
        with suppress(OSError):
            if (release / name).exists():
                used[release / name] = release.stat().st_mtime_ns
    return sorted(used, key=used.__getitem__, reverse=True)[:count]


def _missing[K](paths: Mapping[K, list[Path]]) -> dict[K, list[Path]]:
    return {key: files for key, files in paths.items() if not all(map(Path.exists, files))}


def _write_whole[K](paths: Mapping[K, list[Path]], write: Callable[[Mapping[K, list[Path]]], object]) -> None:
    with ExitStack() as stack:
        partial = {
            key: [stack.enter_context(disk.written_whole(path)) for path in files] for key, files in paths.items()
        }
        write(partial)
        for path in chain.from_iterable(partial.values()):
            disk.sync(path)


def _drop_unused() -> None:
    for release in (root() / "releases").iterdir():
        with suppress(OSError):
            if release.stat().st_mtime < time.time() - UNUSED_SECONDS:
                shutil.rmtree(release)
