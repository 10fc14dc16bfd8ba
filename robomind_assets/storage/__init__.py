"""Files by location, where a location is an absolute local path or an object-store URI such as `s3://bucket/key`."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs

from robomind_assets.errors import RobomindError
from robomind_assets.storage import s3

Options = Mapping[str, Any] | None

OPEN_OBJECTS = 2**17


def is_remote(location: str) -> bool:
    return "://" in location


def absolute(location: str | os.PathLike[str]) -> str:
    """The one spelling of a location. Symbolic links stay, since datasets are named after the folders users see."""
    text = os.fspath(location).removeprefix("file://")
    if not is_remote(text):
        return os.path.normpath(Path(text).expanduser().absolute())
    # Locations are printed and stored, so one that may hold a secret is not even quoted.
    if re.search(r"^\w+://[^/]*:|^s3://[^/]*@|[?#]", text):
        raise RobomindError(
            "A URI may not hold credentials, a port, ? or #. Write it as s3://bucket/prefix, and set "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (or AWS_PROFILE) and AWS_ENDPOINT_URL instead."
        )
    if not re.match(r"(s3|hf)://[^/]", text):
        raise RobomindError(
            f"This {text.partition('://')[0]}:// URI cannot be used. Give a path or s3://bucket/prefix."
        )
    return text.rstrip("/")


def filesystem(location: str, options: Options = None) -> tuple[pafs.FileSystem, str]:
    """The file system that holds a location, and the path within it. `options` go to `pyarrow.fs.S3FileSystem`."""
    if not is_remote(location):
        return pafs.LocalFileSystem(), location
    if not location.startswith("s3://"):
        raise RobomindError(f"{location} cannot be used here. Give a path or s3://bucket/prefix.")
    return s3.filesystem(location, options or {}), location.removeprefix("s3://")


def open_file(location: str, options: Options = None) -> pa.NativeFile:
    """A file for random access; `read_at` is safe from several threads."""
    fs, path = filesystem(location, options)
    return fs.open_input_file(path)


def read_bytes(location: str, options: Options = None) -> bytes:
    with open_file(location, options) as file:
        return bytes(file.read())


def read_range(location: str, offset: int, length: int, options: Options = None) -> bytes:
    """Part of an object. Opening one costs a request but holds no connection, so very many are kept open."""
    key = location, os.getpid(), *sorted((options or {}).items())
    try:
        data: bytes = _opened(key).read_at(length, offset)
        if len(data) == length:
            return data
    except (OSError, pa.ArrowInvalid):
        pass
    # It may have been replaced since it was opened.
    _opened.cache_clear()
    return bytes(_opened(key).read_at(length, offset))


@lru_cache(maxsize=OPEN_OBJECTS)
def _opened(key: tuple[Any, ...]) -> pa.NativeFile:
    location, _, *options = key
    return open_file(location, dict(options))


def write_bytes(location: str, data: bytes) -> None:
    fs, path = filesystem(location)
    with fs.open_output_stream(path, compression=None) as file:
        file.write(data)


def info(location: str, options: Options = None) -> pafs.FileInfo:
    fs, path = filesystem(location, options)
    return fs.get_file_info(path)


def infos(locations: Sequence[str], options: Options = None) -> list[pafs.FileInfo]:
    """`info` for many files. An object store is asked for several at once."""
    if not any(map(is_remote, locations)):
        return list(pafs.LocalFileSystem().get_file_info(list(locations)))
    with ThreadPoolExecutor(32) as requests:
        return list(requests.map(lambda location: info(location, options), locations))


def exists(location: str, options: Options = None) -> bool:
    return bool(info(location, options).type != pafs.FileType.NotFound)


def children(folder: str, options: Options = None) -> list[str]:
    """The names in a folder, sorted; none if it does not exist."""
    fs, path = filesystem(folder, options)
    return sorted(entry.base_name for entry in fs.get_file_info(pafs.FileSelector(path, allow_not_found=True)))


def refuse_outage(error: Exception) -> None:
    """A file that S3 did not answer for is not to blame: it must be neither rejected nor marked as damaged."""
    if cause := re.search(r"AWS Error NETWORK_CONNECTION[^.)]*", str(error)):
        raise RobomindError(f"S3 stopped answering ({cause[0]}). Try again; committed steps are kept.") from error


def fingerprint(file: pafs.FileInfo) -> str:
    """What changes when a file does, without reading it."""
    return f"{file.size}:{file.mtime_ns}"


def list_files(root: str, options: Options = None) -> Iterator[str]:
    """Every file under `root`, through symbolic links, without hidden files, archive litter and warehouses."""
    if is_remote(root):
        fs, path = filesystem(root, options)
        for entry in fs.get_file_info(pafs.FileSelector(path, recursive=True, allow_not_found=True)):
            relative = entry.path[len(path) :]
            if entry.is_file and not any(map(_is_litter, relative.split("/"))):
                yield root + relative
        return
    visited = set()
    for folder, folders, files in os.walk(root, onerror=_raise_unless_gone, followlinks=True):
        status = os.stat(folder)  # noqa: PTH116 (pathlib doubles the time of a large walk)
        if (status.st_dev, status.st_ino) in visited:
            folders.clear()
            continue
        visited.add((status.st_dev, status.st_ino))
        folders[:] = sorted(name for name in folders if not _is_litter(name))
        yield from (f"{folder}/{name}" for name in files if not _is_litter(name))


def _is_litter(name: str) -> bool:
    return (
        name.startswith(".") or name.endswith(".db") or name in ("__MACOSX", "lost+found", "@eaDir", "lerobot_export")
    )


def _raise_unless_gone(error: OSError) -> None:
    # Skipping a folder that cannot be listed would publish a release without its episodes, and say nothing.
    if not isinstance(error, FileNotFoundError):
        raise error
