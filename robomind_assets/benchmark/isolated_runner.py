"""Giving each run a process of its own.

Importing torch and LeRobot takes as long as a run. So one clean process imports them and does nothing else, and each
piece of work is a fork of it. The caller loads neither.
"""

import importlib
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import loky

from robomind_assets.benchmark.experiment import Backend, Experiment, Result
from robomind_assets.imports import quick_imports, require
from robomind_assets.model.errors import RobomindError
from robomind_assets.settings.benchmark import Benchmark


@dataclass(frozen=True)
class IsolatedRunner:
    _host: Executor

    def prepare(self, warehouse: str, dataset: str, config: Benchmark) -> Experiment:
        return cast(Experiment, self._host.submit(_in_a_fork, "prepare", warehouse, dataset, None, config).result())

    def run(self, experiment: Experiment, backend: Backend) -> Result:
        return cast(Result, self._host.submit(_in_a_fork, "measure", experiment, backend).result())


@contextmanager
def open_runner() -> Iterator[IsolatedRunner]:
    require("lerobot", "lerobot")
    host = loky.ProcessPoolExecutor(1, env={"HF_HUB_OFFLINE": "1"})
    try:
        yield IsolatedRunner(host)
    except BrokenExecutor as error:
        raise RobomindError(
            "A process of the benchmark was killed, most likely for lack of memory. Lower batch_size or workers."
        ) from error
    finally:
        host.shutdown(kill_workers=True)  # It holds nothing, and an interrupted run must not go on.


def _in_a_fork(name: str, *arguments: Any) -> Any:
    """Call the function that shares its module's name."""
    with quick_imports():
        require("torch", "lerobot")
        from robomind_assets.benchmark import environment, measure  # noqa: F401

    environment.revision()  # Of the code now loaded, whatever is checked out later.
    function = getattr(importlib.import_module(f"{__package__}.{name}"), name)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        return fork.submit(function, *arguments).result()
