"""The engine for this machine: a pool of processes."""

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
from typing import Any, ClassVar

import loky

from robomind_assets.execution.engines import INHERITED, WORKER_ENVIRONMENT, WorkerDied, with_deadline
from robomind_assets.imports import quick_imports

IDLE_SECONDS = 30
# loky would take a worker that has loaded a model for one that leaks memory, and replace it.
KEEP_LARGE_WORKERS = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}
WORKER_MODULES = ("robomind_assets.pipeline.frames", "robomind_assets.formats.hdf5", "robomind_assets.formats.lerobot")


class LocalEngine:
    """A pool of processes on this machine. It outlives a run briefly, so that the next finds it warm."""

    _forked: ClassVar[Executor | None] = None

    def __init__(self, workers: int | None) -> None:
        # Past this many, one machine's disks are the limit, and each worker still costs its memory.
        self.workers: int = workers or min(loky.cpu_count(), 16)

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

    def map[T, R](
        self, function: Callable[[T], R], tasks: Iterable[T], gpu: bool = False
    ) -> Iterator[tuple[T, R | WorkerDied]]:
        if gpu:
            # In this process: every worker would put a copy of the model on the same GPU.
            yield from ((task, function(task)) for task in tasks)
            return
        waiting, suspects = deque(tasks), deque[T]()
        running: dict[Future[R], T] = {}
        try:
            while waiting or running or suspects:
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

    def expect_sources(self, paths: Sequence[str]) -> None:
        """These workers see what this process sees."""

    def close(self) -> None:
        """The pool is the whole process's, and its workers leave when idle."""

    def _pool(self) -> Any:
        # A change to these variables starts new workers.
        environment = {name: value for name, value in os.environ.items() if name.startswith(INHERITED)}
        return LocalEngine._forked or loky.get_reusable_executor(
            self.workers,
            timeout=IDLE_SECONDS,
            initializer=_start_worker,
            initargs=(os.getpid(),),
            env=environment | WORKER_ENVIRONMENT | KEEP_LARGE_WORKERS,
        )

    def _submit(self, function: Callable[[Any], Any], task: object) -> Future[Any]:
        try:
            future: Future[Any] = self._pool().submit(_interruptibly, function, task)
        except BrokenExecutor as error:
            future = Future()
            future.set_exception(error)
        return future


def _interruptibly[T, R](function: Callable[[T], R], task: T) -> R:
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
