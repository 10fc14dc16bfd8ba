"""Faults of an object store. They are retried, and what then remains is never taken for a fault of the data."""

import random
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.fs as pafs

from robomind_assets.model.errors import RobomindError

R = TypeVar("R")

ATTEMPTS = 6
FIRST_PAUSE_SECONDS = 0.1
CREDENTIALS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and what they are allowed to do."
# Arrow reports every answer as an OSError with text. Only these say something of the object: it is absent or too short.
OF_THE_OBJECT = re.compile(r"RESOURCE_NOT_FOUND|NO_SUCH_KEY|InvalidRange|HTTP status 416")
OF_THE_CREDENTIALS = re.compile(r"ACCESS_DENIED|ACCESS_KEY|SIGNATURE|EXPIRED|Token|HTTP status 40[013]")
# All that Arrow says of an error whose message is longer than the range that was asked for. It does not retry it.
UNREAD_ERROR = "Failed to flush response stream"


class Outage(RobomindError):
    """The object store did not do what was asked. Nothing follows about the files in it."""


class AccessDenied(Outage):
    """The credentials are valid, and do not cover this path."""


def pause(attempt: int) -> None:
    time.sleep(random.uniform(1, 2) * FIRST_PAUSE_SECONDS * 2**attempt)


def retried(request: Callable[[], R]) -> R:
    """The request's result, or an `Outage`. Arrow has already retried every fault but an `UNREAD_ERROR`."""
    attempt = 0
    while True:
        try:
            return request()
        except OSError as error:
            if (outage := _as_outage(error)) is None:
                raise
            attempt += 1
            if attempt >= ATTEMPTS or UNREAD_ERROR not in str(error):
                raise outage from error
            pause(attempt)


def raise_if_outage(error: BaseException) -> None:
    """For handlers that blame a file: it must be neither rejected nor marked as damaged if S3 is the cause."""
    cause: BaseException | None = error
    while cause is not None:
        if outage := cause if isinstance(cause, Outage) else _as_outage(cause):
            raise outage from None
        cause = cause.__cause__


def _as_outage(error: BaseException) -> Outage | None:
    answer = re.search(r"AWS Error .*", str(error))
    if answer is None or OF_THE_OBJECT.search(answer[0]):
        return None
    cause = answer[0].rstrip(". ")
    if UNREAD_ERROR in cause:
        return Outage(
            "S3 keeps refusing a read. The data is not at fault: requests may be throttled, or the credentials may "
            f"have expired. Try again. {CREDENTIALS}"
        )
    if OF_THE_CREDENTIALS.search(cause):
        kind = AccessDenied if "ACCESS_DENIED" in cause else Outage
        return kind(f"S3 refused a request ({cause}). The credentials may have expired. {CREDENTIALS}")
    return Outage(f"S3 stopped answering ({cause}). The data is not at fault: try again. Committed steps are kept.")


class RetryingHandler(pafs.FileSystemHandler):  # type: ignore[misc]
    """Arrow's S3 file system with every call `retried`, for our own reads and for pypaimon's."""

    def __init__(self, inner: pafs.FileSystem) -> None:
        self._inner = inner

    def get_type_name(self) -> str:
        return "s3"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[pafs.FileInfo]:
        return [retried(lambda: self._inner.get_file_info(path)) for path in paths]  # noqa: B023 (called at once)

    def get_file_info_selector(self, selector: pafs.FileSelector) -> Any:
        return retried(lambda: self._inner.get_file_info(selector))

    def open_input_file(self, path: str) -> pa.NativeFile:
        return pa.PythonFile(_RetryingFile(retried(lambda: self._inner.open_input_file(path))), "r")

    open_input_stream = open_input_file

    def open_output_stream(self, path: str, metadata: Any) -> pa.NativeFile:
        return retried(lambda: self._inner.open_output_stream(path, compression=None))

    def delete_file(self, path: str) -> None:
        retried(lambda: self._inner.delete_file(path))

    def create_dir(self, path: str, recursive: bool) -> None:
        """S3 needs no folders, and Arrow would ask about the bucket, which credentials for a prefix may not."""

    def _unused(self, *arguments: Any) -> None:
        raise NotImplementedError("Objects are only ever written whole, read and deleted.")

    delete_dir = delete_dir_contents = delete_root_dir_contents = move = copy_file = open_append_stream = _unused


class _RetryingFile:
    def __init__(self, file: pa.NativeFile) -> None:
        self._file, self._position = file, 0

    @property
    def closed(self) -> bool:
        return bool(self._file.closed)

    def close(self) -> None:
        self._file.close()

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size())[whence]
        return self._position

    def read(self, length: int = -1) -> bytes:
        left = max(self._file.size() - self._position, 0)
        length = left if length < 0 else min(length, left)
        data: bytes = retried(lambda: self._file.read_at(length, self._position)) if length else b""
        self._position += len(data)
        return data
