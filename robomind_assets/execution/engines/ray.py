"""Running a stage's tasks on Ray. Workers read the sources and stage files themselves; only the driver commits."""

import os
import pickle
import random
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from robomind_assets import storage
from robomind_assets.execution.engines import INHERITED, WorkerDied, ray_cluster, with_deadline
from robomind_assets.execution.engines.local import LocalEngine
from robomind_assets.imports import require
from robomind_assets.lake.database import Database
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.records import RawFile
from robomind_assets.settings import Settings

PROBE = ".ray-probe"
SAMPLED_SOURCES = 16
MOST_LOSSES = 8
PATIENCE_SECONDS = 30


@dataclass(frozen=True)
class Needs:
    """What a node must see: a file that the driver has just written in the warehouse, and a sample of the sources."""

    probe: str
    sources: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class _Attempt[T]:
    task: T
    node: str | None = None
    losses: int = 0


class RayEngine:
    """It reaches for Ray only once there is work, so a build with nothing to do starts none."""

    def __init__(self, settings: Settings, db: Database, notify: Callable[[str], None]) -> None:
        self._ray: Any = require("ray", "ray")
        self._settings, self._db, self._notify = settings, db, notify
        self._address = settings.ray_address or os.environ.get("RAY_ADDRESS")
        self._local_workers = LocalEngine(settings.workers).workers
        self._probe: str | None = None
        self._sources: list[str] = []
        self._is_own = False

    @property
    def workers(self) -> int:
        if self._settings.workers or not (self._address or self._ray.is_initialized()):
            return self._local_workers
        ray_cluster.connect(self._address, self._local_workers)
        return max(1, int(self._ray.cluster_resources().get("CPU", 0)))

    def map[T, R](
        self, function: Callable[[T], R], tasks: Iterable[T], gpu: bool = False
    ) -> Iterator[tuple[T, R | WorkerDied]]:
        waiting = deque(_Attempt(task) for task in tasks)
        if not waiting:
            return
        if self._probe is None:
            self._connect()
            self._answers(self._nodes())
        if gpu and self._is_own:  # It is on this machine, and has been given no GPU.
            yield from LocalEngine(1).map(function, [attempt.task for attempt in waiting], gpu)
            return
        resource = "GPU" if gpu else "CPU"
        work = self._ray.put(pickle.dumps(function))
        running: dict[Any, _Attempt[T]] = {}
        try:
            while waiting or running:
                # The tasks that queue keep the workers busy, and ask an autoscaler for more of them.
                most = self._settings.workers or 2 * self.workers
                while waiting and len(running) < most:
                    attempt = waiting.popleft()
                    running[self._submit(work, attempt.task, attempt.node, gpus=int(gpu))] = attempt
                attempt = running.pop(done := self._first_done(list(running), resource))
                try:
                    result = self._result(done)
                except self._ray.exceptions.RayError as error:
                    if again := self._retry(attempt, error, resource):
                        waiting.appendleft(again)
                        continue
                    result = WorkerDied()
                yield attempt.task, result
        finally:
            # No worker should still be writing when the dataset's lock is released.
            for reference in running:
                self._ray.cancel(reference)
            if running:
                self._ray.wait(list(running), num_returns=len(running), timeout=PATIENCE_SECONDS, fetch_local=False)

    def close(self) -> None:
        """Ray stays for the next dataset."""
        if self._probe:
            with suppress(OSError):
                storage.delete(self._probe)

    def _retry[T](self, attempt: _Attempt[T], error: Exception, resource: str) -> _Attempt[T] | None:
        """The next attempt, or None if the task is to blame: it killed a second worker, on a node that lives on."""
        # A node that goes down looks like a crashed worker at first, so the second attempt is on one that can be asked.
        if isinstance(error, self._ray.exceptions.WorkerCrashedError):
            if attempt.node is None and (nodes := self._nodes(resource)):
                return replace(attempt, node=random.choice(nodes))
            if attempt.node and self._answers([attempt.node]):
                return None
        if attempt.losses == MOST_LOSSES:
            raise RobomindError(
                f"Ray lost one task {MOST_LOSSES + 1} times, last with {type(error).__name__}. Check the cluster's "
                "health, or try fewer --workers if memory ran out. Committed steps are kept."
            )
        self._notify(f"Ray lost a task ({type(error).__name__}), which will run again.")
        return _Attempt(attempt.task, None, attempt.losses + 1)

    def _answers(self, nodes: list[str]) -> bool:
        """Whether all these nodes run a task, busy or not. One that cannot see what it needs is an error."""
        answered = True
        for reference in [self._submit(pickle.dumps(bool), None, node, cpus=0) for node in nodes]:
            try:
                self._result(reference)
            except self._ray.exceptions.RayError:
                answered = False
        return answered

    def _nodes(self, resource: str = "CPU") -> list[str]:
        return [node["NodeID"] for node in self._ray.nodes() if node["Alive"] and node["Resources"].get(resource)]

    def _submit(self, work: object, task: object, node: str | None, cpus: int = 1, gpus: int = 0) -> Any:
        affinity = require("ray.util.scheduling_strategies", "ray").NodeAffinitySchedulingStrategy
        placed = self._remote.options(
            num_cpus=cpus, num_gpus=gpus, scheduling_strategy=affinity(node, soft=False) if node else "DEFAULT"
        )
        return placed.remote(self._context, work, pickle.dumps(task))

    def _first_done(self, references: list[Any], resource: str) -> Any:
        while not (done := self._ray.wait(references, timeout=PATIENCE_SECONDS)[0]):
            if not self._nodes(resource):
                self._notify(f"No node of the Ray cluster has a {resource}. Waiting for one to join.")
        return done[0]

    def _result(self, reference: Any) -> Any:
        try:
            return pickle.loads(self._ray.get(reference))
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, ImportError):
                raise RobomindError(f"{error.cause} Install on every node what is installed here.") from None
            raise error.cause from error

    def _connect(self) -> None:
        # Ray sends a nested function whole, so this one runs even where nothing of ours is installed.
        def run(context: bytes, work: bytes, task: bytes) -> bytes:
            import socket

            node = f"The Ray node {socket.gethostname()}"
            try:
                from robomind_assets.execution.engines.ray import execute

                return execute(node, context, work, task)
            except ImportError as error:
                raise ImportError(f"{node} cannot import what it needs: {error}.") from None

        own = self._is_own = ray_cluster.connect(self._address, self._local_workers)
        # Our own workers act as the user does. A cluster's have their own settings, and are sent no credentials.
        self._context = self._ray.put(pickle.dumps((self._needs(), _inherited() if own else None)))
        self._remote = self._ray.remote(max_retries=0)(run)

    def expect_sources(self, paths: Sequence[str]) -> None:
        self._sources = list(paths)

    def _needs(self) -> Needs:
        options = self._settings.dataset(self._db.dataset).storage_options
        paths = self._sources or [raw.archive or raw.path for raw in self._db.rows(RawFile) if raw.present]
        seen = (path for path in paths[:: len(paths) // SAMPLED_SOURCES + 1] if _sees(path, options))
        needs = Needs(f"{self._db.folder}/{PROBE}-{uuid.uuid4().hex}", tuple(seen), tuple(options.items()))
        storage.write_bytes(needs.probe, b"")
        self._probe = needs.probe
        return needs


def execute(node: str, context: bytes, work: bytes, task: bytes) -> bytes:
    """Run one task in a worker. Every worker checks its node first, since nodes may join at any time."""
    needs, environment = pickle.loads(context)
    if environment is not None and environment != _inherited():
        for name in _inherited():
            del os.environ[name]
        os.environ.update(environment)
    _check(node, needs)
    return pickle.dumps(with_deadline(pickle.loads(work), pickle.loads(task)))


def _inherited() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(INHERITED) or name == "HOME"}


def _sees(location: str, options: storage.Options = None) -> bool:
    try:
        return storage.exists(location, options)
    except OSError:
        return False


@cache
def _check(node: str, needs: Needs) -> None:
    remedy = "Every node needs it at the same path, on a shared file system or on S3."
    folder = needs.probe.rpartition("/")[0]
    try:
        shared = _sees(needs.probe)
        unseen = [path for path in needs.sources if not _sees(path, dict(needs.options))]
    except RobomindError as error:
        raise RobomindError(f"{node} uses settings and packages of its own, and with them {error}") from None
    if not shared:
        raise RobomindError(f"{node} cannot see the warehouse folder {folder}. {remedy}")
    if unseen:
        raise RobomindError(f"{node} cannot see the source {unseen[0]}. {remedy}")
