"""Clients for S3, from the standard AWS settings. Arrow moves the data; boto3 makes the conditional writes."""

import os
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.fs as pafs

from robomind_assets.imports import require
from robomind_assets.model.errors import RobomindError
from robomind_assets.storage import outages
from robomind_assets.storage.outages import CREDENTIALS, Outage, retried
from robomind_assets.storage.ranges import RangeFile

CONNECTIONS = 64
CONNECT_SECONDS, SILENCE_SECONDS = 5, 30
# What boto3 gives when no endpoint is set. PrivateLink and FIPS endpoints are Amazon's too, and must be kept.
DEFAULT_ENDPOINT = re.compile(r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com")

_clients: dict[Hashable, Any] = {}
_locks: dict[int, threading.RLock] = {}


class Stored(NamedTuple):
    """A small object. Its age is by the server's clock alone."""

    body: bytes
    etag: str
    age_seconds: float


def filesystem(uri: str, options: Mapping[str, Any]) -> pafs.FileSystem:
    """The `client`, with its faults retried and then raised as outages."""
    return pafs.PyFileSystem(_RetryingHandler(client(uri, options)))


class _RetryingHandler(pafs.FileSystemHandler):  # type: ignore[misc]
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
        file = retried(lambda: self._inner.open_input_file(path))
        return pa.PythonFile(RangeFile(file.size(), lambda *span: retried(lambda: file.read_at(*span))), "r")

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


def client(uri: str, options: Mapping[str, Any]) -> pafs.FileSystem:
    """Arrow's client for a URI's bucket. The first call makes sure that the bucket can be reached and listed."""
    key = _split(uri)["Bucket"], *sorted(options.items())
    arguments = _once(("checked", *key), lambda: _checked(uri, options))
    # Connections do not survive a fork.
    return _once(("arrow", os.getpid(), *key), lambda: _arrow(arguments, 2 * outages.ATTEMPTS - 2, SILENCE_SECONDS))


def get(uri: str) -> Stored | None:
    from email.utils import parsedate_to_datetime

    with _explained(uri), suppress(_boto3().exceptions.NoSuchKey):
        found = _boto3().get_object(**_split(uri))
        now = parsedate_to_datetime(found["ResponseMetadata"]["HTTPHeaders"]["date"])
        return Stored(found["Body"].read(), found["ETag"], (now - found["LastModified"]).total_seconds())
    return None


def put_if(uri: str, body: bytes, etag: str | None) -> str | None:
    """Write an object if it still has this ETag or, given none, is absent. Returns its new ETag, or else None."""
    condition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
    with _explained(uri):
        for attempt in range(1, outages.ATTEMPTS + 1):
            try:
                return str(_boto3().put_object(**_split(uri), Body=body, **condition)["ETag"])
            except _boto3().exceptions.ClientError as error:
                if _status(error) in (404, 412):
                    break
                # 409 says only that another request was under way, and not that the condition failed.
                if _status(error) != 409 or attempt == outages.ATTEMPTS:
                    raise
                outages.pause(attempt)
    # A write whose answer was lost is sent again, and then fails against itself.
    found = get(uri)
    return found.etag if found and found.body == body else None


def _status(error: Any) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])


def _split(uri: str) -> dict[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _once(key: tuple[Hashable, ...], make: Callable[[], Any]) -> Any:
    """What `make` returns, kept for as long as the AWS variables stay the same."""
    key = *key, *((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    with _locks.setdefault(os.getpid(), threading.RLock()):
        if key not in _clients:
            _clients[key] = make()
        return _clients[key]


def _boto3(signed: bool = True) -> Any:
    def make() -> Any:
        session = require("boto3", "s3").Session(region_name=os.environ.get("AWS_REGION"))
        config = require("botocore.config", "s3").Config(
            connect_timeout=CONNECT_SECONDS,
            read_timeout=SILENCE_SECONDS,
            retries={"mode": "standard", "total_max_attempts": outages.ATTEMPTS},
            request_checksum_calculation="when_required",  # Many S3-compatible servers refuse the newer checksums.
            signature_version=None if signed else require("botocore", "s3").UNSIGNED,
        )
        return session.client("s3", config=config)

    return _once(("boto3", os.getpid(), signed), make)


def _arrow(arguments: Mapping[str, Any], retries: int, silence_seconds: float) -> pafs.FileSystem:
    # Arrow opens as many connections as it has I/O threads.
    pa.set_io_thread_count(max(pa.io_thread_count(), CONNECTIONS))
    # The standard strategy has a quota of retries, and gives up in a long run with many faults. This one has none.
    strategy = pafs.AwsDefaultS3RetryStrategy(retries)
    patience = {"connect_timeout": CONNECT_SECONDS, "request_timeout": silence_seconds}
    in_one_request = {"allow_delayed_open": True}  # For a small file, in place of the three of an upload in parts.
    try:
        return pafs.S3FileSystem(**patience | in_one_request | dict(arguments), retry_strategy=strategy)
    except TypeError, ValueError:
        raise RobomindError(
            f"storage_options must be arguments of pyarrow.fs.S3FileSystem. Check these: {', '.join(arguments)}."
        ) from None


def _checked(uri: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Arrow's arguments, once they have worked. It finds credentials itself, but not a profile's endpoint."""
    bucket = _split(uri)["Bucket"]
    with _explained(uri):
        standard = _boto3(signed=False).meta
    arguments = {"endpoint_override": standard.endpoint_url, "region": standard.region_name} | dict(options)
    endpoint = str(arguments["endpoint_override"])
    host = re.sub(r"^.*@|^\w+://", "", endpoint).partition("/")[0]
    try:
        if DEFAULT_ENDPOINT.fullmatch(endpoint) and "endpoint_override" not in options:
            # Each bucket answers in its own region only.
            arguments = {"region": options.get("region") or pafs.resolve_s3_region(bucket)} | dict(options)
        impatient = _arrow(arguments, 0, CONNECT_SECONDS)
        # Unlike a request for one object, a listing is refused with a reason.
        _probe(impatient, f"{uri.removeprefix('s3://')}/.none")
    except (OSError, pa.ArrowInvalid) as error:
        cause = str(error).rpartition(" operation: ")[2].rstrip(". ")
        if "NETWORK_CONNECTION" in str(error):
            problem = f"{host} does not answer ({cause}). Check AWS_ENDPOINT_URL and the network."
        elif not outages.OF_THE_CREDENTIALS.search(str(error)):
            problem = f"{host} fails the request ({cause}). Try again later."
        else:
            problem = f"{host} refuses the request ({cause}). {CREDENTIALS}"
        raise Outage(f"s3://{bucket} cannot be reached: {problem}") from None
    with suppress(OSError):  # Credentials that are limited to a prefix may not ask about the bucket.
        if impatient.get_file_info(bucket).type == pafs.FileType.NotFound:
            raise RobomindError(f"The bucket s3://{bucket} does not exist at {host}. Check its name, or create it.")
    return arguments


def _probe(impatient: pafs.FileSystem, folder: str) -> None:
    """Retried here, and briefly, so that a wrong endpoint is soon reported."""
    for attempt in range(outages.ATTEMPTS):
        try:
            impatient.get_file_info(pafs.FileSelector(folder, allow_not_found=True))
            return
        except OSError as error:
            if attempt + 1 == outages.ATTEMPTS or outages.OF_THE_CREDENTIALS.search(str(error)):
                raise
            outages.pause(attempt - 2)


@contextmanager
def _explained(uri: str) -> Iterator[None]:
    errors = require("botocore.exceptions", "s3")
    try:
        yield
    except errors.ClientError as error:
        remedy = CREDENTIALS if _status(error) in (400, 401, 403) else "The data is not at fault: try again."
        raise Outage(f"{uri} was refused ({error.response['Error'].get('Code')}). {remedy}") from None
    except (errors.BotoCoreError, ValueError) as error:
        cause = re.sub(r"://\S*@", "://", str(error)).rstrip(".")
        raise Outage(f"{uri} cannot be reached: {cause}. Check the AWS settings and the network.") from None
