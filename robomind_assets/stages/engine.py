"""Running a stage's tasks in other processes. Tasks stage files and return little; the caller commits."""

import faulthandler
import importlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeVar

import loky

from robomind_assets.errors import RobomindError
from robomind_assets.imports import quick_imports

T = TypeVar("T")
R = TypeVar("R")

TASK_SECONDS = 3600
IDLE_SECONDS = 30
WORKER_MODULES = ("robomind_assets.stages.frames", "robomind_assets.sources.hdf5", "robomind_assets.sources.lerobot")
INHERITED = ("AWS_", "HF_", "ROBOMIND_")
# Workers already fill the cores; libraries that start a thread per core in each would only contend.
SINGLE_THREADED = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1")


@dataclass(frozen=True)
class WorkerDied:
    """Stands for the result of a task that killed its process every time, or never ended."""


class Engine(Protocol):
    @property
    def workers(self) -> int: ...

    def map(self, function: Callable[[T], R], tasks: Iterable[T]) -> Iterator[tuple[T, R | WorkerDied]]:
        """Each task with its result, as they finish. A task may run twice, but yields one result."""

    def close(self) -> None: ...


class LocalEngine:
    """A pool of processes on this machine. It outlives a run briefly, so that the next finds it warm."""

    _forked: ClassVar[Executor | None] = None

    def __init__(self, workers: int | None) -> None:
        # Past this many, one machine's disks are the limit, and each worker still costs its memory.
        self.workers: int = workers or min(loky.cpu_count(), 16)
        self._closed = False

    @property
    def is_warm(self) -> bool:
        return LocalEngine._forked is not None

    def fork_workers(self) -> None:
        """Spare each worker its second of imports. Only for a process of our own that has done no work yet."""
        if sys.platform == "linux" and threading.active_count() == 1:
            _import_worker_modules()
            context = multiprocessing.get_context("fork")
            LocalEngine._forked = ProcessPoolExecutor(self.workers, context, _start_worker, (os.getpid(),))
            LocalEngine._forked.submit(int)

    def map(self, function: Callable[[T], R], tasks: Iterable[T]) -> Iterator[tuple[T, R | WorkerDied]]:
        waiting, suspects = deque(tasks), deque[T]()
        running: dict[Future[R], T] = {}
        try:
            while waiting or running or suspects:
                if self._closed:
                    raise RobomindError("The run was stopped. Committed steps are kept.")
                # A death breaks the whole pool. Those that were running go again, alone, to find the one at fault.
                alone = bool(suspects) and not running
                if alone:
                    task = suspects.popleft()
                    running[self._submit(function, task)] = task
                while waiting and not (suspects or alone) and len(running) <= self.workers:
                    task = waiting.popleft()
                    running[self._submit(function, task)] = task
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    task = running.pop(future)
                    if not isinstance(future.exception(), BrokenExecutor):
                        yield task, future.result()
                        continue
                    LocalEngine._forked = None
                    if alone:
                        yield task, WorkerDied()
                    else:
                        suspects.append(task)
        finally:
            # No worker may still be writing when the dataset's lock is released.
            wait([future for future in running if not future.cancel()])

    def close(self) -> None:
        """Stop a `map` in another thread. The pool is the whole process's, and its workers leave when idle."""
        self._closed = True

    def _pool(self) -> Any:
        # A change to these variables starts new workers.
        environment = {name: value for name, value in os.environ.items() if name.startswith(INHERITED)}
        return LocalEngine._forked or loky.get_reusable_executor(
            self.workers,
            timeout=IDLE_SECONDS,
            initializer=_start_worker,
            initargs=(os.getpid(),),
            env=environment | SINGLE_THREADED,
        )

    def _submit(self, function: Callable[[Any], Any], task: object) -> Future[Any]:
        try:
            future: Future[Any] = self._pool().submit(_interruptibly, function, task)
        except BrokenExecutor as error:
            future = Future()
            future.set_exception(error)
        return future


def with_deadline(function: Callable[[T], R], task: T) -> R:
    """Run a task, and end the process if it hangs. A damaged file can loop inside HDF5, out of Python's reach."""
    faulthandler.dump_traceback_later(TASK_SECONDS, exit=True, file=2)
    try:
        return function(task)
    except RuntimeError as error:
        # An error's causes do not survive the way back to the driver.
        if cause := root_cause(error):
            raise cause from None
        raise
    finally:
        faulthandler.cancel_dump_traceback_later()


def root_cause(error: BaseException | None) -> OSError | RobomindError | None:
    """The system's error, or ours, inside those that pypaimon wraps around it."""
    while error is not None and not isinstance(error, OSError | RobomindError):
        error = error.__cause__ or error.__context__
    return error


def _interruptibly(function: Callable[[T], R], task: T) -> R:
    """Ctrl+C unwinds a task, which removes its files. An idle worker ignores it, and so prints no traceback."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return with_deadline(function, task)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def _start_worker(driver: int) -> None:
    def leave_with_driver() -> None:
        while os.getppid() == driver:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=leave_with_driver, daemon=True).start()
    _import_worker_modules()


def _import_worker_modules() -> None:
    with quick_imports():
        for name in WORKER_MODULES:
            importlib.import_module(name)


def results(engine: Engine, function: Callable[[T], R], tasks: Iterable[T]) -> Iterator[tuple[T, R]]:
    """`Engine.map` for work on our own tables, where a dying worker is nobody's bad episode."""
    for task, result in engine.map(function, tasks):
        if isinstance(result, WorkerDied):
            raise RobomindError("A worker died twice, most likely out of memory. Try again with fewer --workers.")
        yield task, result


def per_episode(
    engine: Engine, function: Callable[[Sequence[T]], R], batches: Iterable[Sequence[T]]
) -> Iterator[tuple[Sequence[T], R | WorkerDied]]:
    """`Engine.map` over batches of source episodes. A batch that kills its worker goes again one episode at a time."""
    singles: list[Sequence[T]] = []
    for batch, result in engine.map(function, batches):
        if isinstance(result, WorkerDied) and len(batch) > 1:
            singles += ([episode] for episode in batch)
        else:
            yield batch, result
    yield from engine.map(function, singles)
