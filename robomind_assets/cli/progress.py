"""Progress on the terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich import progress
from rich.console import Console

from robomind_assets.cli.app import say
from robomind_assets.execution.progress import Progress


class Bars(Progress):
    """Bars on a terminal, and a line now and then in a log. Both go to standard error."""

    def __init__(self, dataset: str) -> None:
        super().__init__(lambda line: say(f"{dataset}: {line}", err=True))
        self._dataset, self._console = dataset, Console(stderr=True)

    @contextmanager
    def task(self, label: str, total: int, unit: str = "episodes") -> Iterator[Callable[[int], None]]:
        if not (total and self._console.is_terminal):
            with super().task(label, total, unit) as advance:
                yield advance
            return
        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn(unit),
            progress.TimeRemainingColumn(),
        )
        with progress.Progress(*columns, console=self._console, transient=True) as bar:
            yield partial(bar.advance, bar.add_task(f"{self._dataset}: {label}", total=total))
