"""The writer's lock on S3: an object that its holder keeps rewriting, each time on condition that no one else has."""

import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from typing import Any

from robomind_assets import storage
from robomind_assets.model.errors import RobomindError
from robomind_assets.storage import s3

LEASE_SECONDS = 60.0
POLL_SECONDS = 1.0

_held: dict[str, Lease] = {}


class Lease:
    """Anyone may take it once it has gone unrenewed for its term, by the server's clock."""

    def __init__(self, folder: str, name: str) -> None:
        self._folder, self._uri = folder, f"{folder}/{name}"
        self._etag: str | None = None
        self._holder = uuid.uuid4().hex
        self.renewed_at = 0.0
        # What the holder has read or written, by URI. No one else writes, so it stays true.
        self.known: dict[str, dict[Any, Any]] = {}
        self._writing, self._released = threading.Lock(), threading.Event()

    def acquire(self, wait_seconds: float) -> bool:
        storage.filesystem(self._uri)  # It is the quickest to say what is wrong with the settings.
        deadline = time.monotonic() + wait_seconds
        while not self._take():
            if time.monotonic() >= deadline:
                return False
            time.sleep(POLL_SECONDS)
        if s3.put_if(self._uri, self._claim(0), None):
            raise RobomindError(
                f"The server of {self._folder} ignores conditional writes, so two runs could overwrite each other. "
                "Upgrade it, or keep the warehouse elsewhere."
            )
        _held[self._folder] = self
        threading.Thread(target=self._keep, daemon=True).start()
        return True

    def release(self) -> None:
        self._released.set()
        _held.pop(self._folder, None)
        with suppress(RobomindError):  # It then runs out by itself.
            self.renew(0)

    def renew(self, seconds: float) -> None:
        with self._writing:
            if seconds and self._released.is_set():
                return
            now = time.time()
            etag = self._etag and s3.put_if(self._uri, self._claim(seconds), self._etag)
            # An earlier renewal may have been applied although it seemed to fail, and so have changed the ETag.
            if self._etag and not etag and (found := s3.get(self._uri)) and self._holder.encode() in found.body:
                etag = s3.put_if(self._uri, self._claim(seconds), found.etag)
            self._etag = etag
            if self._etag is None:
                self.renewed_at = 0
                raise RobomindError(
                    f"This run was out of touch for over {LEASE_SECONDS:g} s, and another took over {self._folder}. "
                    "It stopped without committing more. Build again; committed steps are kept."
                )
            self.renewed_at = now

    def _take(self) -> bool:
        found = s3.get(self._uri)
        # The server's times are whole seconds.
        if found and (seconds := _term(found.body)) and found.age_seconds <= seconds + 1:
            return False
        self._etag = s3.put_if(self._uri, self._claim(LEASE_SECONDS), found.etag if found else None)
        return self._etag is not None

    def _claim(self, seconds: float) -> bytes:
        """Never the same twice, so that no ETag comes back. The host and process tell people who holds it."""
        holder = {"holder": self._holder, "host": socket.gethostname(), "process": os.getpid()}
        return json.dumps({"seconds": seconds, **holder, "write": uuid.uuid4().hex}).encode()

    def _keep(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 6):
            with suppress(RobomindError):  # The next commit reports it.
                self.renew(LEASE_SECONDS)


def held(folder: str) -> Lease | None:
    return _held.get(folder)


def confirm(folder: str, unless_within_seconds: float = 0) -> None:
    """Before a change that others would see: renew this process's lease on a folder, or fail if it was taken."""
    if (lease := held(folder)) and abs(time.time() - lease.renewed_at) >= unless_within_seconds:
        lease.renew(LEASE_SECONDS)


def _term(claim: bytes) -> float:
    try:
        return float(json.loads(claim)["seconds"])
    except ValueError:  # The empty lock file of a warehouse that was copied from a disk.
        return 0
