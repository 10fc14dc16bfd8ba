"""Runs whose process was killed. Dagster would show them as started for ever.

A running process holds a file lock, which the system frees however the process ends.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import dagster as dg
from filelock import FileLock, Timeout


@contextmanager
def alive(instance: dg.DagsterInstance, run_id: str) -> Iterator[None]:
    marker = _folder(instance) / f"{run_id}.{os.getpid()}.started"
    marker.parent.mkdir(parents=True, exist_ok=True)
    with _lock(marker):
        marker.touch()
        try:
            yield
        finally:
            _forget(marker)


def cancel(instance: dg.DagsterInstance) -> None:
    """Canceled and not failed: nothing is wrong with their assets."""
    for marker in _folder(instance).glob("*.started"):
        with suppress(Timeout), _lock(marker):
            run = instance.get_run_by_id(marker.name.partition(".")[0])
            if marker.exists() and run and not run.is_finished:
                instance.report_run_canceled(run, "Its process was killed. The next run goes on from its last commit.")
            _forget(marker)


def _folder(instance: dg.DagsterInstance) -> Path:
    return Path(instance.root_directory, "robomind-runs")


def _lock(marker: Path) -> FileLock:
    return FileLock(marker.with_suffix(".lock"), timeout=0, thread_local=False)


def _forget(marker: Path) -> None:
    marker.unlink(missing_ok=True)
    marker.with_suffix(".lock").unlink(missing_ok=True)
