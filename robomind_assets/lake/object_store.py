"""pypaimon's file system for a warehouse on S3: our client, and commits that only the lease's holder can make."""

from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs
from pypaimon.common.options import Options
from pypaimon.filesystem.pyarrow_file_io import PyArrowFileIO

from robomind_assets import s3, storage
from robomind_assets.lake import lease

# Without it, each catalog that pypaimon makes for itself starts a client of its own, and looks for EC2's metadata.
LAZY_CLIENT = {"resolving-file-io.enabled": "true"}
# Under the lock, a commit that meets another has lost its lease, and must not be laid over it.
NO_RETRIES = {"commit.max-retries": "0"}


class S3FileIO(PyArrowFileIO):  # type: ignore[misc]
    """It holds no client and no credentials, and so pickles to the name of its dataset's folder."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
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

    def new_output_stream(self, path: str) -> pa.NativeFile:
        return self.filesystem.open_output_stream(self.to_filesystem_path(path), compression=None)

    def write_parquet(self, path: str, data: pa.Table, *arguments: Any, **options: Any) -> None:
        super().write_parquet(path, data, *arguments, write_page_checksum=True, **options)

    def try_to_write_atomic(self, path: str, content: str) -> bool:
        """pypaimon's own looks and then moves, which lets two writers both succeed."""
        lease.confirm(self._folder)
        return s3.put_if(f"s3://{self.to_filesystem_path(path)}", content.encode(), None) is not None

    def overwrite_file_utf8(self, path: str, content: str) -> None:
        lease.confirm(self._folder)
        super().overwrite_file_utf8(path, content)

    def delete(self, path: str, recursive: bool = False) -> bool:
        lease.confirm(self._folder)
        return bool(super().delete(path, recursive))

    def delete_quietly(self, path: str) -> None:
        """For a writer's own staged files, which it may remove with or without the lease."""
        with suppress(OSError):
            self.filesystem.delete_file(self.to_filesystem_path(path))
