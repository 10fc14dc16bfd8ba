"""Files by location, where a location is an absolute local path or an object-store URI such as `s3://bucket/key`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs

Options = Mapping[str, Any] | None


def is_remote(location: str) -> bool:
    return "://" in location


def absolute(location: str | os.PathLike[str]) -> str:
    """The one spelling of a location. Symbolic links stay, since datasets are named after the folders users see."""
    text = os.fspath(location).removeprefix("file://")
    return text.rstrip("/") if is_remote(text) else os.path.normpath(Path(text).expanduser().absolute())


def filesystem(location: str, options: Options = None) -> tuple[pafs.FileSystem, str]:
    """The file system that holds a location, and the path within it. `options` go to `pyarrow.fs.S3FileSystem`."""
    if not is_remote(location):
        return pafs.LocalFileSystem(), location
    scheme, _, path = location.partition("://")
    aws = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
    return _object_store(scheme, path.partition("/")[0], tuple(sorted((options or {}).items())), aws, os.getpid()), path


@lru_cache(maxsize=16)
def _object_store(
    scheme: str, bucket: str, options: tuple[tuple[str, Any], ...], aws: tuple[tuple[str, str], ...], pid: int
) -> pafs.FileSystem:
    """One client per process and settings: connections do not survive a fork."""
    if scheme != "s3":
        return pafs.FileSystem.from_uri(f"{scheme}://{bucket}")[0]
    environment = dict(aws)
    standard = {
        "endpoint_override": environment.get("AWS_ENDPOINT_URL_S3") or environment.get("AWS_ENDPOINT_URL"),
        "region": environment.get("AWS_REGION") or environment.get("AWS_DEFAULT_REGION"),
    }
    return pafs.S3FileSystem(**standard | dict(options))


def open_file(location: str, options: Options = None) -> pa.NativeFile:
    """A file for random access; `read_at` is safe from several threads."""
    fs, path = filesystem(location, options)
    return fs.open_input_file(path)


def read_bytes(location: str, options: Options = None) -> bytes:
    with open_file(location, options) as file:
        return bytes(file.read())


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
    return name.startswith(".") or name.endswith(".db") or name in ("__MACOSX", "lost+found", "@eaDir")


def _raise_unless_gone(error: OSError) -> None:
    # Skipping a folder that cannot be listed would publish a release without its episodes, and say nothing.
    if not isinstance(error, FileNotFoundError):
        raise error
