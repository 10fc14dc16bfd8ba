"""This process's connection to Ray: to a cluster at an address, or to one of our own that stays on this machine."""

import atexit
import logging
import os
import secrets
import shutil
import site
import socket
import tempfile
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from robomind_assets.execution.engines import WORKER_ENVIRONMENT
from robomind_assets.imports import require
from robomind_assets.model.errors import RobomindError

LOOPBACK = "127.0.0.1"
CONNECT_SECONDS = 5
# Tasks pass only names of files and small results, and Ray would set aside a third of the memory.
OBJECT_STORE_BYTES = 512 * 2**20
QUIET: dict[str, Any] = {"logging_level": logging.CRITICAL, "log_to_driver": False}

# An address, or the number of workers of our own Ray. None while the connection is not of our making.
_target: str | int | None = None


def connect(address: str | None, workers: int) -> bool:
    """Connect, or keep the connection there is; it lasts as long as the process. Says whether the Ray is our own."""
    global _target
    ray = require("ray", "ray")
    if not ray.is_initialized():
        _target = None
    elif _target is None:
        return False
    if _target != (address or workers):
        ray.shutdown()
        # Whatever `log_to_driver` says, Ray prints a dead node's log on standard output, where our results go.
        vars(require("ray._private.worker", "ray"))["_worker_logs_enabled"] = False
        _join(ray, address) if address else _start(ray, workers)
        _target = address or workers
    return not address


@contextmanager
def confined() -> Iterator[None]:
    """A Ray started inside listens on loopback only, asks no cloud about this machine, and reports to no one."""
    constants = require("ray._private.ray_constants", "ray")
    environment = WORKER_ENVIRONMENT | {
        "HOME": _home(),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    # Ray has read these two on import. The second would have it copy the current folder when run by uv.
    read_on_import = {"ENABLE_RAY_CLUSTER": False, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False}
    with _overridden(os.environ, environment), _overridden(vars(constants), read_on_import):
        yield


@contextmanager
def _overridden(values: MutableMapping[str, Any], changes: Mapping[str, Any]) -> Iterator[None]:
    before = {name: values[name] for name in changes if name in values}
    values.update(changes)
    try:
        yield
    finally:
        for name in changes.keys() - before.keys():
            values.pop(name, None)
        values.update(before)


@cache
def _home() -> str:
    """One for the whole process, since Ray keeps its access token there and reads it once."""
    home = tempfile.mkdtemp(prefix="robomind-ray-")
    atexit.register(_leave, home, os.getpid())
    # Unless this file is in its home, Ray asks the clouds' metadata services, even with usage statistics off.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    # Ray would announce a token of its own making.
    Path(home, ".ray").mkdir(0o700)
    Path(home, ".ray", "auth_token").touch(0o600)
    Path(home, ".ray", "auth_token").write_text(secrets.token_hex(32))
    return home


def _leave(home: str, owner: int) -> None:
    if os.getpid() == owner:
        # Ray goes first: a part of it that is still starting must not find its home gone.
        require("ray", "ray").shutdown()
        shutil.rmtree(home, ignore_errors=True)


def _start(ray: Any, workers: int) -> None:
    with confined():
        ray.init(
            "local",
            num_cpus=workers,
            num_gpus=0,
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            _node_ip_address=LOOPBACK,
            **QUIET,
        )


def _join(ray: Any, address: str) -> None:
    try:
        if address != "auto":
            # Ray itself keeps trying for minutes.
            place = urlsplit(address if "://" in address else f"//{address}")
            if not (place.hostname and place.port):
                raise ValueError("it is not HOST:PORT")
            socket.create_connection((place.hostname, place.port), CONNECT_SECONDS).close()
        ray.init(address, **QUIET)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise RobomindError(
            f"Ray at {address} cannot be used: {str(error).rstrip('.')}. Check the address with `ray status`, or "
            "leave it out to run on this machine."
        ) from None
