"""pypaimon's file system for a warehouse on S3: our client, and commits that only the lease's holder can make."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, Literal

import pyarrow as pa
import pyarrow.fs as pafs
from pypaimon.common.options import Options
from pypaimon.filesystem.pyarrow_file_io import PyArrowFileIO

from robomind_assets import storage
from robomind_assets.lake.paimon.parquet import PARQUET_OPTIONS
from robomind_assets.model.errors import RobomindError
from robomind_assets.storage import lease, s3
from robomind_assets.storage.outages import Outage

# Without it, each catalog that pypaimon makes for itself starts a client of its own, and looks for EC2's metadata.
LAZY_CLIENT = {"resolving-file-io.enabled": "true"}
METADATA = re.compile(r"\.db/\w+/(schema|snapshot)(/[^/]*)?$")
MANIFEST = re.compile(r"\.db/\w+/manifest/[^/]+$")
KEPT_MANIFESTS = 128

type Question = Literal["exists", "listing", "text"]


class S3FileIO(PyArrowFileIO):  # type: ignore[misc]
    """It holds no client and no credentials, and so pickles to the name of its dataset's folder."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        # A manifest never changes, and each commit reads those of the commits before it several times.
        self._manifest = lru_cache(KEPT_MANIFESTS)(storage.read_bytes)
        super().__init__(folder, Options({}))

    def __reduce__(self) -> tuple[Any, ...]:
        return S3FileIO, (self._folder,)

    def _initialize_s3_fs(self) -> None:
        return None

    @property
    def filesystem(self) -> pafs.FileSystem:
        return storage.filesystem(self._folder)[0]

    @filesystem.setter
    def filesystem(self, _: None) -> None:
        pass

    def to_filesystem_path(self, path: str) -> str:
        return str(path).removeprefix("s3://")

    def new_input_stream(self, path: str) -> pa.NativeFile:
        if MANIFEST.search(path):
            return pa.BufferReader(self._manifest(self._uri(path)))
        return super().new_input_stream(path)

    def new_output_stream(self, path: str) -> pa.NativeFile:
        return self.filesystem.open_output_stream(self.to_filesystem_path(path), compression=None)

    def mkdirs(self, path: str) -> bool:
        return True

    def write_parquet(self, path: str, data: pa.Table, *arguments: Any, **options: Any) -> None:
        super().write_parquet(path, data, *arguments, **options | PARQUET_OPTIONS)

    def exists(self, path: str) -> bool:
        return bool(self._recalled("exists", super().exists, path))

    def list_status(self, path: str) -> list[pafs.FileInfo]:
        return list(self._recalled("listing", super().list_status, path))

    def read_file_utf8(self, path: str) -> str:
        return str(self._recalled("text", super().read_file_utf8, path))

    def try_to_write_atomic(self, path: str, content: str) -> bool:
        """pypaimon's own looks and then moves, which lets two writers both succeed."""
        if not self.exists(path):
            with self._changing(path):
                written = s3.put_if(self._uri(path), content.encode(), None) is not None
            if written:
                self._note_written(path, content)
                return True
        if "/snapshot/snapshot-" in path:
            raise RobomindError(f"Another writer has committed {path}, so this run did not. Build again.")
        return False

    def write_file(self, path: str, content: str, overwrite: bool = False) -> None:
        with self._changing(path, unconfirmed_seconds=1):
            super().write_file(path, content, overwrite)
        self._note_written(path, content)

    def overwrite_file_utf8(self, path: str, content: str) -> None:
        with self._changing(path):
            super().overwrite_file_utf8(path, content)

    def delete(self, path: str, recursive: bool = False) -> bool:
        with self._changing(path, unconfirmed_seconds=1):
            try:
                storage.delete(self._uri(path))
            except FileNotFoundError:
                return False
            return True

    def delete_quietly(self, path: str) -> None:
        """For a writer's own staged files, which it may remove with or without the lease."""
        with suppress(OSError, Outage):
            storage.delete(self._uri(path))

    def _uri(self, path: str) -> str:
        return f"s3://{self.to_filesystem_path(path)}"

    def _recalled(self, question: Question, read: Callable[[str], Any], path: str) -> Any:
        """pypaimon asks for a table's schema and latest snapshot hundreds of times in a run, at ten requests each."""
        known = self._known(path)
        if question not in known:
            known[question] = read(path)
        return known[question]

    def _known(self, path: str) -> dict[Question, Any]:
        """The answers about a path. They are kept only while the lease keeps other writers out."""
        held = lease.held(self._folder)
        return held.known.setdefault(self._uri(path), {}) if held and METADATA.search(path) else {}

    def _note_written(self, path: str, content: str) -> None:
        self._known(path).update({"exists": True, "text": content})
        self._known(path.rpartition("/")[0])["exists"] = True

    @contextmanager
    def _changing(self, path: str, unconfirmed_seconds: float = 0) -> Iterator[None]:
        lease.confirm(self._folder, unconfirmed_seconds)
        try:
            yield
        finally:
            self._known(path).clear()
            self._known(path.rpartition("/")[0]).clear()
