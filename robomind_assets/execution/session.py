"""One dataset, open for the length of one run."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from robomind_assets.execution.context import BuildContext, open_build, warehouse_errors
from robomind_assets.execution.progress import Progress
from robomind_assets.settings import Settings


class Session:
    """Its stages share one engine and what has been read. `results` and `seconds` are theirs, by asset."""

    def __init__(self, settings: Settings, dataset: str, progress: Progress) -> None:
        self.settings, self.progress = settings, progress
        self.results: dict[str, Any] = {}
        self.seconds: dict[str, float] = {}
        self._opened, self._lock = ExitStack(), ExitStack()
        self.build = self._unlocked = self._opened.enter_context(open_build(settings, dataset, progress, lock=False))

    def set_lock(self, held: bool) -> None:
        with warehouse_errors(self.settings.warehouse):
            if held and not self.build.locked:
                self.build = self._lock.enter_context(self._unlocked.writing())
            elif not held:
                self.build = self._unlocked
                self._lock.close()

    def run[R](self, asset: str, stage: Callable[[BuildContext], R], lock: bool) -> R:
        self.set_lock(lock)
        started = time.perf_counter()
        with warehouse_errors(self.settings.warehouse):
            result = self.results[asset] = stage(self.build)
        self.seconds[asset] = time.perf_counter() - started
        return result

    def close(self) -> None:
        # The engine stops first: no worker may write once the lock is released.
        with warehouse_errors(self.settings.warehouse), self._lock:
            self._opened.close()
