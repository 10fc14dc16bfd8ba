"""Sources at the URIs that fsspec knows, such as `hf://`, `gs://` and `oss://`. They are only ever read."""

import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs
from cachetools import TTLCache

from robomind_assets.imports import require
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import digest
from robomind_assets.storage import outages
from robomind_assets.storage.ranges import RangeFile

# What the packages call the thing that changes with a file's content. The Hub gives no time.
VERSION_KEYS = ("blob_id", "xet_hash", "generation", "etag", "ETag", "mtime", "LastModified", "modify", "created")
# These list a tree in few requests. Elsewhere `find` walks it, and passes over the folders that it fails to list.
LIST_WHOLE_TREES = ("hf", "gs", "gcs")
PACKAGES = {"smbclient": "smbprotocol"}
CONCURRENT_LISTINGS, LISTING_SECONDS = 16, 60


def store(uri: str, options: Mapping[str, Any] | None) -> Store:
    return _store("/".join(uri.split("/")[:3]), tuple(sorted((options or {}).items())), os.getpid())


@cache
def _store(host: str, options: tuple[tuple[str, Any], ...], process: int) -> Store:
    """Connections do not survive a fork."""
    return Store(host.partition("://")[0], dict(options))


class Store(pafs.FileSystemHandler):  # type: ignore[misc]
    """One host or bucket, as Arrow sees a file system. Its paths are whole URIs."""

    def __init__(self, protocol: str, options: Mapping[str, Any]) -> None:
        _require_package(protocol)
        self._protocol, self._options = protocol, options
        self._idle: list[Any] = []
        self._listed: TTLCache[str, pafs.FileInfo] = TTLCache(2**31, LISTING_SECONDS)
        self._lock = threading.Lock()

    def read_range(self, uri: str, length: int, offset: int) -> bytes:
        def read(fs: Any, path: str) -> bytes:
            with fs.open(path, "rb", cache_type="none") as file:
                file.seek(offset)
                return bytes(file.read(length))

        def checked(fs: Any, path: str) -> bytes:
            # ossfs gives one byte more than is asked for.
            with suppress(FileNotFoundError):
                if length <= len(data := read(fs, path)) <= length + 1:
                    return data[:length]
            # The file ends there, the package remembers an earlier one, or the answer was cut.
            fs.invalidate_cache(path)
            expected = min(length, max(fs.size(path) - offset, 0))
            if not expected <= len(data := read(fs, path)) <= expected + 1:
                raise ConnectionError(f"{len(data):,} bytes came in place of {expected:,}")
            return data[:expected]

        return self._request(uri, checked)

    def listed_info(self, uri: str) -> pafs.FileInfo:
        """As a listing has just given it, which spares a request for each file."""
        with self._lock:
            listed = self._listed.get(uri)
        return listed or self._info(uri)

    def get_file_info(self, paths: list[str]) -> list[pafs.FileInfo]:
        return list(map(self._info, paths))

    def get_file_info_selector(self, selector: pafs.FileSelector) -> list[pafs.FileInfo]:
        if not selector.recursive or self._protocol in LIST_WHOLE_TREES:
            found = self._list(selector.base_dir, selector.recursive)
        else:
            found = list(self._walk(selector.base_dir))
        with self._lock:
            self._listed.update((file.path, file) for file in found if file.is_file and file.mtime_ns)
        return found

    def open_input_file(self, path: str) -> pa.NativeFile:
        if (size := self._info(path).size) is None:
            raise FileNotFoundError(f"{path} is no file, or its server does not give its size")
        return pa.PythonFile(RangeFile(size, partial(self.read_range, path)), "r")

    open_input_stream = open_input_file

    def get_type_name(self) -> str:
        return self._protocol

    def normalize_path(self, path: str) -> str:
        return path

    def _refuse_writing(self, *arguments: Any) -> None:
        raise RobomindError(f"{self._protocol}:// is only read from. Give a path or s3://bucket/prefix to write to.")

    open_output_stream = open_append_stream = create_dir = move = copy_file = _refuse_writing
    delete_file = delete_dir = delete_dir_contents = delete_root_dir_contents = _refuse_writing

    def _info(self, uri: str) -> pafs.FileInfo:
        def fresh(fs: Any, path: str) -> pafs.FileInfo:
            fs.invalidate_cache(path)
            return _file_info(uri, fs.info(path))

        with self._lock:
            self._listed.pop(uri, None)
        with suppress(FileNotFoundError):
            return self._request(uri, fresh)
        return pafs.FileInfo(uri, pafs.FileType.NotFound)

    def _list(self, uri: str, recursive: bool = False) -> list[pafs.FileInfo]:
        def fresh(fs: Any, path: str) -> list[pafs.FileInfo]:
            fs.invalidate_cache(path)
            entries = fs.find(path, detail=True).values() if recursive else fs.ls(path, detail=True)
            # Packages spell a folder's own name in their own ways, so only its depth is relied on.
            depth = len(path.strip("/").split("/"))
            below = (("/".join(entry["name"].strip("/").split("/")[depth:]), entry) for entry in entries)
            return [_file_info(f"{uri}/{name}", entry) for name, entry in below if name]

        # Above a repository of the Hub there is nothing to list.
        if self._protocol != "hf" or uri.count("/") >= 4:
            with suppress(FileNotFoundError):
                return self._request(uri, fresh)
        return []

    def _walk(self, uri: str) -> Iterator[pafs.FileInfo]:
        folders = [uri]
        with ThreadPoolExecutor(CONCURRENT_LISTINGS) as requests:
            while folders:
                level = [entry for entries in requests.map(self._list, folders) for entry in entries]
                folders = [entry.path for entry in level if entry.type == pafs.FileType.Directory]
                yield from level

    def _request[R](self, uri: str, request: Callable[[Any, str], R]) -> R:
        """Its result, `FileNotFoundError` or an `Outage`. A connection serves one thread at a time, until it fails."""
        attempt = 0
        while True:
            fs = None
            try:
                fs = self._connection(uri)
                return request(fs, fs._strip_protocol(uri))
            except FileNotFoundError, RobomindError:
                raise
            except Exception as error:  # Each package raises errors of its own.
                fs, attempt = None, attempt + 1
                outage = self._outage(uri, error)
            finally:
                if fs is not None:
                    self._idle.append(fs)
            if isinstance(outage, outages.Refused) or attempt == outages.ATTEMPTS:
                raise outage
            outages.pause(attempt)

    def _connection(self, uri: str) -> Any:
        import fsspec

        with suppress(IndexError):
            return self._idle.pop()
        try:
            return fsspec.url_to_fs(uri, skip_instance_cache=True, **self._options)[0]
        except (TypeError, ValueError) as error:
            raise RobomindError(
                f"{uri} cannot be opened ({self._cause(error)}). Check the URI and `storage_options`."
            ) from None

    def _outage(self, uri: str, error: Exception) -> outages.Outage:
        statuses = {getattr(getattr(error, "response", None), "status_code", None)}
        statuses |= {str(getattr(error, name, None)) for name in ("status", "code")}
        if isinstance(error, PermissionError) or statuses & {401, 403, "401", "403"}:
            remedy = (
                "Set HF_TOKEN or run `hf auth login`, and accept the repository's terms if it is gated."
                if self._protocol == "hf"
                else "Give the credentials as its fsspec package expects them, or in `storage_options`."
            )
            return outages.AccessDenied(f"{uri} was refused ({self._cause(error)}). {remedy}")
        return outages.Outage(
            f"{uri} cannot be reached ({self._cause(error)}). The data is not at fault: try again. "
            "Committed steps are kept."
        )

    def _cause(self, error: Exception) -> str:
        """Without what may be a secret: the options' values, and the signature in a URL's query."""
        text = re.sub(r"\?[^\s'\"]+", "", str(error))
        for value in self._options.values():
            text = text.replace(value, "***") if isinstance(value, str) and value else text
        return f"{type(error).__name__}: {' '.join(text.split())[:300]}".rstrip(":. ")


def _file_info(uri: str, entry: Mapping[str, Any]) -> pafs.FileInfo:
    """A digest of the file's version stands for its time, which is only ever compared."""
    if entry["type"] == "directory":
        return pafs.FileInfo(uri, pafs.FileType.Directory)
    version = next((entry[key] for key in VERSION_KEYS if entry.get(key)), None)
    mtime_ns = int(digest(str(version))[:15], 16) if version else None
    return pafs.FileInfo(uri, pafs.FileType.File, size=entry.get("size"), mtime_ns=mtime_ns)


def _require_package(protocol: str) -> None:
    import fsspec

    if protocol == "hf":
        require("huggingface_hub", "hub")
    try:
        fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise RobomindError(
            f"No installed package reads {protocol}:// URIs. Check the spelling, or install its fsspec package."
        ) from None
    except ImportError as error:
        module = (getattr(error.__cause__, "name", None) or protocol).partition(".")[0]
        package = PACKAGES.get(module, module.replace("_", "-"))
        raise RobomindError(
            f"{protocol}:// needs {package}, which is not installed. Run: uv pip install {package}"
        ) from None
