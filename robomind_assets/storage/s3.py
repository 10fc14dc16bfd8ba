"""Clients for S3, from the standard AWS settings. Arrow moves the data; boto3 makes the conditional writes."""

import os
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.fs as pafs

from robomind_assets.errors import RobomindError
from robomind_assets.imports import require

CONNECTIONS = 64
CONNECT_SECONDS, SILENCE_SECONDS, ATTEMPTS = 5, 30, 6
CREDENTIALS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and what they are allowed to do."

_clients: dict[Hashable, Any] = {}
_locks: dict[int, threading.RLock] = {}


class Stored(NamedTuple):
    """A small object. Its age is by the server's clock alone."""

    body: bytes
    etag: str
    age_seconds: float


def filesystem(uri: str, options: Mapping[str, Any]) -> pafs.FileSystem:
    """The client for a URI's bucket. The first call makes sure that the bucket can be reached and listed."""
    key = _split(uri)["Bucket"], *sorted(options.items())
    arguments = _once(("checked", *key), lambda: _checked(uri, options))
    # Connections do not survive a fork.
    return _once(("arrow", os.getpid(), *key), lambda: _arrow(arguments, ATTEMPTS, SILENCE_SECONDS))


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
        try:
            return str(_boto3().put_object(**_split(uri), Body=body, **condition)["ETag"])
        except _boto3().exceptions.ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] not in (404, 409, 412):
                raise
    # A write whose answer was lost is sent again, and then fails against itself.
    found = get(uri)
    return found.etag if found and found.body == body else None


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
            retries={"mode": "standard", "total_max_attempts": ATTEMPTS},
            request_checksum_calculation="when_required",  # Many S3-compatible servers refuse the newer checksums.
            signature_version=None if signed else require("botocore", "s3").UNSIGNED,
        )
        return session.client("s3", config=config)

    return _once(("boto3", os.getpid(), signed), make)


def _arrow(arguments: Mapping[str, Any], attempts: int, silence_seconds: float) -> pafs.FileSystem:
    # Arrow opens as many connections as it has I/O threads.
    pa.set_io_thread_count(max(pa.io_thread_count(), CONNECTIONS))
    patience = {"connect_timeout": CONNECT_SECONDS, "request_timeout": silence_seconds}
    try:
        return pafs.S3FileSystem(**patience | dict(arguments), retry_strategy=pafs.AwsStandardS3RetryStrategy(attempts))
    except (TypeError, ValueError):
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
        if urlsplit(endpoint).netloc.endswith(".amazonaws.com") and "endpoint_override" not in options:
            # Each bucket answers in its own region only.
            arguments = {"region": options.get("region") or pafs.resolve_s3_region(bucket)} | dict(options)
        impatient = _arrow(arguments, 1, CONNECT_SECONDS)
        # Unlike a request for one object, a listing is refused with a reason.
        impatient.get_file_info(pafs.FileSelector(f"{uri.removeprefix('s3://')}/.none", allow_not_found=True))
    except (OSError, pa.ArrowInvalid) as error:
        cause = str(error).rpartition(" operation: ")[2].rstrip(". ")
        if "NETWORK_CONNECTION" in str(error):
            problem = f"{host} does not answer ({cause}). Check AWS_ENDPOINT_URL and the network."
        else:
            problem = f"{host} refuses the request ({cause}). {CREDENTIALS}"
        raise RobomindError(f"s3://{bucket} cannot be reached: {problem}") from None
    with suppress(OSError):  # Credentials that are limited to a prefix may not ask about the bucket.
        if impatient.get_file_info(bucket).type == pafs.FileType.NotFound:
            raise RobomindError(f"The bucket s3://{bucket} does not exist at {host}. Check its name, or create it.")
    return arguments


@contextmanager
def _explained(uri: str) -> Iterator[None]:
    errors = require("botocore.exceptions", "s3")
    try:
        yield
    except errors.ClientError as error:
        raise RobomindError(f"{uri} was refused ({error.response['Error'].get('Code')}). {CREDENTIALS}") from None
    except (errors.BotoCoreError, ValueError) as error:
        cause = re.sub(r"://\S*@", "://", str(error)).rstrip(".")
        raise RobomindError(f"{uri} cannot be reached: {cause}. Check the AWS settings and the network.") from None
