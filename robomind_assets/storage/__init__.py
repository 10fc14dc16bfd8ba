"""Files by location, where a location is an absolute local path or an object-store URI such as `s3://bucket/key`."""

import os
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs

from robomind_assets.model.errors import RobomindError
from robomind_assets.storage import s3
from robomind_assets.storage.outages import retried

Options = Mapping[str, Any] | None

OPEN_OBJECTS = 2**17
_opened_files: dict[tuple[Any, ...], pa.NativeFile] = {}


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
    """A file for random access. For several reads of an object at once, use `read_range`."""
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
    # The request failed, or the object has been replaced since it was opened.
    _opened_files.pop(key, None)
    return bytes(retried(lambda: _opened(key).read_at(length, offset)))


def _opened(key: tuple[Any, ...]) -> pa.NativeFile:
    if (file := _opened_files.get(key)) is None:
        location, _, *options = key
        if len(_opened_files) >= OPEN_OBJECTS:
            _opened_files.clear()
        file = _opened_files[key] = s3.client(location, dict(options)).open_input_file(location.removeprefix("s3://"))
    return file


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
    with ThreadPoolExecutor(32) as requests:
        return list(requests.map(lambda location: info(location, options), locations))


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
                entries = sorted((each for each in listing if not is_ignored(each.name)), key=lambda each: each.name)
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
