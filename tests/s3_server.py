"""A real S3-compatible server, SeaweedFS, on this machine. Use it with `from tests.s3_server import s3`."""

import atexit
import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import pytest

ACCESS_KEY, SECRET_KEY = f"key{secrets.token_hex(8)}", f"secret{secrets.token_hex(16)}"
PORTS = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
START_SECONDS = 120


def free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Server:
    def __init__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="s3-"))
        keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        ports = dict(zip(PORTS, free_ports(len(PORTS)), strict=True))
        self.port = ports["-s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        options = ports | {
            "-dir": self._folder,
            "-ip": "127.0.0.1",
            "-ip.bind": "127.0.0.1",
            "-master.telemetry": "false",
            "-master.raftHashicorp": "true",
            "-master.electionTimeout": "500ms",
            "-master.volumeSizeLimitMB": 4096,
            "-volume.max": 1000,
            "-volume.minFreeSpace": "0",
            "-filer.localSocket": self._folder / "filer.sock",
            "-s3.localSocket": self._folder / "s3.sock",
            "-s3.config": self._folder / "s3.json",
            "-s3.port.iceberg": 0,
        }
        with (self._folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [shutil.which("weed"), "server", "-s3", *(f"{name}={value}" for name, value in options.items())],
                cwd=self._folder,
                env={"HOME": str(self._folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1", "GOGC": "400"},
                stdout=log,
                stderr=log,
            )
        self._ports = ports.values()
        atexit.register(self._stop, os.getpid())
        self._wait_until_writable()

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @cache  # noqa: B019 (there is one server, and it lives as long as the process)
    def client(self):
        import boto3

        keys = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
        return boto3.Session(region_name="us-east-1", **keys).client("s3", endpoint_url=self.endpoint)

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        self.client().create_bucket(Bucket=name)
        return f"s3://{name}"

    def _wait_until_writable(self):
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                self.client().put_object(Bucket=self.new_bucket().removeprefix("s3://"), Key="ready", Body=bytes(4096))
                return
            time.sleep(0.1)
        raise RuntimeError(f"SeaweedFS did not start:\n{(self._folder / 'log').read_text()[-4000:]}")

    def _stop(self, owner):
        if os.getpid() == owner:
            self._process.kill()
            self._process.wait()
            shutil.rmtree(self._folder, ignore_errors=True)
            for port in self._ports:  # SeaweedFS has no option for the place of these.
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink()


@cache
def server():
    return Server()


def upload(folder, uri):
    """Copy a folder's files to `uri`, and return it."""
    bucket, _, prefix = uri.removeprefix("s3://").partition("/")
    for path in sorted(path for path in Path(folder).rglob("*") if path.is_file()):
        key = f"{prefix}/{path.relative_to(folder).as_posix()}".lstrip("/")
        server().client().put_object(Bucket=bucket, Key=key, Body=path.read_bytes())
    return uri


@pytest.fixture
def s3():
    """A fresh `s3://bucket`, with the standard AWS variables set to reach it."""
    pytest.importorskip("boto3")
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS: `weed` is not on PATH")
    os.environ.update(server().environment)  # They stay, since each change of them starts new workers.
    return server().new_bucket()
