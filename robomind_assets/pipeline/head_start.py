"""Starting a build's first stages while Dagster loads, which takes as long as linking ten gigabytes."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from threading import Thread
from typing import Any, TypeAlias

from robomind_assets.execution.context import BuildContext
from robomind_assets.pipeline.episodes import describe_episodes
from robomind_assets.pipeline.frames import store_frames
from robomind_assets.pipeline.raw_files import list_raw_files

Started: TypeAlias = dict[Callable[[BuildContext], Any], Future[Any]]

FIRST_STAGES = (list_raw_files, describe_episodes, store_frames)


@contextmanager
def head_start(build: BuildContext) -> Iterator[Started]:
    """Run the first stages in a thread. Each one's asset takes its result, or its error, instead of running it."""
    # Ray wants to be started from the main thread, and takes longer to start than Dagster does.
    started: Started = {stage: Future() for stage in FIRST_STAGES if build.settings.engine == "local"}

    def work() -> None:
        for stage, outcome in started.items():
            try:
                outcome.set_result(stage(build))
            except BaseException as error:
                outcome.set_exception(error)
                return
            if not started[list_raw_files].result().rows:
                return

    thread = Thread(target=work)
    thread.start()
    try:
        yield started
    finally:
        # After an interruption, nothing may go on writing once the lock is released.
        if started:
            build.engine.close()
        thread.join()
