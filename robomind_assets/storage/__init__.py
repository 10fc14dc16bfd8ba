"""Files by location, where a location is an absolute local path or a URI such as `s3://bucket/key`.

Disks and S3 are read and written. Any other URI is read through fsspec, and can only be a source.
"""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs

from robomind_assets.model.errors import RobomindError
from robomind_assets.storage import s3, stores
from robomind_assets.storage.outages import retried

Options = Mapping[str, Any] | None

OPEN_OBJECTS = 2**17
CONCURRENT_REQUESTS = 32
HOST = re.compile(r"(?P<protocol>[a-z][\w+-]*)://(?P<host>[^/]*)")
# Azure writes container@account.
WITH_AT_SIGN = ("abfs", "abfss", "az")


def is_remote(location: str) -> bool:
    return "://" in location


def is_s3(location: str) -> bool:
    return location.startswith("s3://")


def absolute(location: str | os.PathLike[str], source: bool = False) -> str:
    """The one spelling of a location. Symbolic links stay, since datasets are named after the folders users see."""
    text = os.fspath(location).removeprefix("file://")
    if source and "**" in text:
        raise RobomindError("A pattern cannot hold **. Write one * for each level of folders.")
    if not is_remote(text):
        return os.path.normpath(Path(text).expanduser().absolute())
    # Locations are printed and stored, so one that may hold a secret is not even quoted.
    if not (uri := HOST.match(text)) or "::" in text:
        raise RobomindError("This URI cannot be used. Write it as protocol://host/path, and do not chain URIs with ::.")
    if is_s3(text) and re.search(r"^s3://[^/]*[:@]|[?#]", text):
        raise RobomindError(
            "A URI may not hold credentials, a port, ? or #. Write it as s3://bucket/prefix, and set "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (or AWS_PROFILE) and AWS_ENDPOINT_URL instead."
        )
    has_user = "@" in uri["host"] and uri["protocol"] not in WITH_AT_SIGN
    if has_user or re.search(r":(?!\d+$)", uri["host"]) or re.search(r"[?#]", text):
        raise RobomindError(
            "A URI may not hold credentials, ? or #. Give them in the environment or in `storage_options` instead."
        )
    if not (source or is_s3(text)) or not re.match(r"s3://[^/*]+(/|$)|(?!s3:)[^:]+://[^/*]*(/[^/]|/?$)", text):
        raise RobomindError(f"This {uri['protocol']}:// URI cannot be used here. Give a path or s3://bucket/prefix.")
    # The Hub's file system would take OWNER/NAME for a model.
    return re.sub(r"^hf://(?!(?:datasets|buckets)/)(?=[^/@]+/[^/@]+/)", "hf://datasets/", text.rstrip("/"))


def filesystem(location: str, options: Options = None) -> tuple[pafs.FileSystem, str]:
    """The file system that holds a location, and the path within it.

    `options` go to `pyarrow.fs.S3FileSystem`, or to the fsspec package of another URI.
    """
    if not is_remote(location):
        return pafs.LocalFileSystem(), location
    if is_s3(location):
        return s3.filesystem(location, options or {}), location.removeprefix("s3://")
    return pafs.PyFileSystem(stores.store(location, options)), location


def open_file(location: str, options: Options = None) -> pa.NativeFile:
    """A file for random access. For several reads of an object at once, use `read_range`."""
    fs, path = filesystem(location, options)
    return fs.open_input_file(path)


def read_bytes(location: str, options: Options = None) -> bytes:
    with open_file(location, options) as file:
        return bytes(file.read())


def read_range(location: str, offset: int, length: int, options: Options = None) -> bytes:
    """Part of a remote file, or less if it ends sooner. Threads may call this at once."""
    if not is_s3(location):
        return stores.store(location, options).read_range(location, length, offset)
    return _object(location, tuple(sorted((options or {}).items())), os.getpid()).read_at(length, offset)


class _Object:
    def __init__(self, location: str, options: Mapping[str, Any]) -> None:
        self._location, self._options = location, options
        self._file: pa.NativeFile | None = None

    def read_at(self, length: int, offset: int) -> bytes:
        with suppress(OSError, pa.ArrowInvalid):
            if self._file is not None and len(data := self._file.read_at(length, offset)) == length:
                return bytes(data)
        # It is not open yet, the request failed, or the object has been replaced since it was opened.
        return bytes(retried(lambda: self._open().read_at(length, offset)))

    def _open(self) -> pa.NativeFile:
        self._file = s3.client(self._location, self._options).open_input_file(self._location.removeprefix("s3://"))
        return self._file


@lru_cache(OPEN_OBJECTS)
def _object(location: str, options: tuple[tuple[str, Any], ...], process: int) -> _Object:
    """Opening one costs a request but holds no connection, so very many are kept open."""
    return _Object(location, dict(options))


def write_bytes(location: str, data: bytes) -> None:
    fs, path = filesystem(location)
    with fs.open_output_stream(path, compression=None) as file:
        file.write(data)


def delete(location: str) -> None:
    fs, path = filesystem(location)
    fs.delete_file(path)


def info(location: str, options: Options = None) -> pafs.FileInfo:
    fs, path = filesystem(location, options)
    return fs.get_file_info(path)


def infos(locations: Sequence[str], options: Options = None) -> list[pafs.FileInfo]:
    """`info` for many files. An object store is asked for several at once."""
    if not any(map(is_remote, locations)):
        return list(pafs.LocalFileSystem().get_file_info(list(locations)))

    def one(location: str) -> pafs.FileInfo:
        if is_remote(location) and not is_s3(location):
            return stores.store(location, options).listed_info(location)
        return info(location, options)

    return overlapped(one, locations, next(filter(is_remote, locations)))


def overlapped[T, R](function: Callable[[T], R], items: Iterable[T], location: str) -> list[R]:
    """The result for each item. If they are about a remote location, the calls wait side by side."""
    if not is_remote(location):
        return list(map(function, items))
    with ThreadPoolExecutor(CONCURRENT_REQUESTS) as threads:
        return list(threads.map(function, items))


def exists(location: str, options: Options = None) -> bool:
    return bool(info(location, options).type != pafs.FileType.NotFound)


def children(folder: str, options: Options = None) -> list[str]:
    """The names in a folder, sorted; none if it does not exist."""
    fs, path = filesystem(folder, options)
    return sorted(entry.base_name for entry in fs.get_file_info(pafs.FileSelector(path, allow_not_found=True)))


def fingerprint(file: pafs.FileInfo) -> str:
    """What changes when a file does, without reading it."""
    return f"{file.size}:{file.mtime_ns}"


def list_files(root: str, options: Options = None) -> Iterator[str]:
    """Every file under `root`, through symbolic links, without hidden files, archivers' own folders and warehouses."""
    if is_remote(root):
        fs, path = filesystem(root, options)
        for entry in fs.get_file_info(pafs.FileSelector(path, recursive=True, allow_not_found=True)):
            relative = entry.path[len(path) :]
            if entry.is_file and not any(map(is_ignored, relative.split("/"))):
                yield root + relative
        return
    # Linked folders come last, so that a folder with two names is listed once, under its own.
    visited, folders, links = set(), [root], deque[str]()
    while folders or links:
        folder = folders.pop() if folders else links.popleft()
        try:
            status = os.stat(folder)  # noqa: PTH116 (pathlib doubles the time of a large walk)
            if (status.st_dev, status.st_ino) in visited:
                continue
            visited.add((status.st_dev, status.st_ino))
            with os.scandir(folder) as listing:
                entries = sorted((entry for entry in listing if not is_ignored(entry.name)), key=attrgetter("name"))
        except FileNotFoundError:
            continue  # Any other error is raised: skipping a folder would publish a release without its episodes.
        for entry in entries:
            if not entry.is_dir():
                yield entry.path
            else:
                (links if entry.is_symlink() else folders).append(entry.path)


def is_ignored(name: str) -> bool:
    return (
        name.startswith(".") or name.endswith(".db") or name in ("__MACOSX", "lost+found", "@eaDir", "lerobot_export")
    )
