"""How stages tell of their progress, without knowing who listens."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOG_SECONDS = 10


class Progress:
    """Writes a line now and then, to a log or to nowhere. The command line draws bars instead."""

    def __init__(self, log: Callable[[str], None] = lambda line: None) -> None:
        self.note = log

    @contextmanager
    def task(self, label: str, total: int, unit: str = "episodes") -> Iterator[Callable[[int], None]]:
        """Yields the function to call with each number of `unit` done."""
        done, logged = 0, time.monotonic()

        def advance(count: int) -> None:
            nonlocal done, logged
            done += count
            if time.monotonic() - logged > LOG_SECONDS:
                logged = time.monotonic()
                self.note(f"{label}: {done:,} of {total:,} {unit}")

        yield advance
