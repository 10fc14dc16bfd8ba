"""Running a stage's tasks in other processes. Tasks stage files and return little; the caller commits."""

import faulthandler
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from robomind_assets.model.errors import RobomindError

TASK_SECONDS = 3600
INHERITED = ("AWS_", "FSSPEC_", "GOOGLE_", "HF_", "ROBOMIND_")
# Workers already fill the cores; libraries that start a thread per core in each would only contend.
SINGLE_THREADED = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1")
# Arrow's own allocator cannot use what NumPy has freed, which adds 60 MB to a worker on an hour's episode.
SYSTEM_ALLOCATOR = {"ARROW_DEFAULT_MEMORY_POOL": "system"}
WORKER_ENVIRONMENT = SINGLE_THREADED | SYSTEM_ALLOCATOR


@dataclass(frozen=True)
class WorkerDied:
    """Stands for the result of a task that killed its process every time, or never ended."""


class Engine(Protocol):
    @property
    def workers(self) -> int: ...

    def map[T, R](
        self, function: Callable[[T], R], tasks: Iterable[T], gpu: bool = False
    ) -> Iterator[tuple[T, R | WorkerDied]]:
        """Each task with its result, as they finish. A task may run twice, but yields one result.

        With `gpu`, no two tasks share a GPU.
        """

    def expect_sources(self, paths: Sequence[str]) -> None:
        """Say which sources tasks will read, so that a worker that cannot see them is not taken for a bad file."""

    def close(self) -> None: ...


def in_batches[T](tasks: list[T], largest: int, fewest: int) -> list[list[T]]:
    """Batches of up to `largest` tasks, and smaller ones if it takes that to make `fewest` of them."""
    size = max(1, min(largest, len(tasks) // fewest))
    return [tasks[start : start + size] for start in range(0, len(tasks), size)]


def results[T, R](
    engine: Engine, function: Callable[[T], R], tasks: Iterable[T], gpu: bool = False
) -> Iterator[tuple[T, R]]:
    """`Engine.map` for work on our own tables, where a dying worker is nobody's bad episode."""
    for task, result in engine.map(function, tasks, gpu):
        if isinstance(result, WorkerDied):
            raise RobomindError("A worker died twice, most likely out of memory. Try again with fewer --workers.")
        yield task, result


def per_episode[T, R](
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


def extend_deadline() -> None:
    """For a long task, to say that it is making progress."""
    faulthandler.dump_traceback_later(TASK_SECONDS, exit=True, file=2)


def with_deadline[T, R](function: Callable[[T], R], task: T) -> R:
    """Run a task, and end the process if it hangs. A damaged file can loop inside HDF5, out of Python's reach."""
    extend_deadline()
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
