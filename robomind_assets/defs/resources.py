"""The resource through which assets reach their dataset."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import dagster as dg
from pydantic import Field, PrivateAttr

from robomind_assets import formats, settings
from robomind_assets.defs import dead_runs, partitions
from robomind_assets.execution import stored_settings
from robomind_assets.execution.context import BuildContext, warehouse_errors
from robomind_assets.execution.progress import Progress
from robomind_assets.execution.session import Session
from robomind_assets.lake import paths
from robomind_assets.model.errors import RobomindError
from robomind_assets.settings import Settings

# Set by a command, which has progress bars and settings that a run's config cannot carry.
caller_session: ContextVar[Session | None] = ContextVar("caller_session", default=None)


class StageFailure(dg.Failure):
    """A `RobomindError` as the UI shows it: its message, with no retry."""

    def __init__(self, error: RobomindError) -> None:
        super().__init__(str(error), allow_retries=False)
        self.error = error


class Robomind(dg.ConfigurableResource):  # type: ignore[type-arg]
    """Where the data and the warehouse are. What is left unset comes from the environment and robomind.toml."""

    data: str | None = Field(default=None, description="The folder of source files. Default: ROBOMIND_DATA.")
    warehouse: str | None = Field(default=None, description="The Paimon warehouse. Default: ROBOMIND_WAREHOUSE.")
    config: str | None = Field(default=None, description="The path of robomind.toml.")
    link: bool | None = Field(default=None, description="Point at the sources' pictures instead of copying them.")
    compact: bool | None = Field(default=None, description="Store colour pictures as video, which is lossy.")
    prune: bool | None = Field(default=None, description="Remove episodes whose source is gone.")
    engine: str | None = Field(default=None, description="local or ray.")
    ray_address: str | None = Field(default=None, description="A running Ray cluster. Default: start one here.")
    workers: int | None = Field(default=None, description="Worker processes. Default: one per core.")

    _sessions: dict[str, Session] = PrivateAttr(default_factory=dict)
    _held: ExitStack = PrivateAttr(default_factory=ExitStack)

    def settings(self) -> Settings:
        session = caller_session.get()
        return session.settings if session else settings.load(**self.model_dump())

    def setup_for_execution(self, context: dg.InitResourceContext) -> None:
        if context.instance and context.run:
            self._held.enter_context(dead_runs.alive(context.instance, context.run.run_id))

    def teardown_after_execution(self, context: dg.InitResourceContext) -> None:
        self._sessions.clear()
        self._held.close()

    def open(self, context: dg.AssetExecutionContext) -> BuildContext:
        """The partition's dataset, to read: its `settings`, and its tables in `db`."""
        with _as_failure():
            return self._session(context).build

    def stage[R](
        self, context: dg.AssetExecutionContext, function: Callable[[BuildContext], R], lock: bool = True
    ) -> R:
        """Call a function on the partition's dataset, by default with its writer's lock.

        The lock is kept for the next stage, so that no other run cuts in, until a stage needs none or the run ends.
        """
        with _as_failure():
            session = self._session(context)
            if lock and not caller_session.get() and not session.build.locked:
                _refuse_unknown_dataset(context, session.settings)
            return session.run(context.asset_key.path[-1], function, lock)

    def _session(self, context: dg.AssetExecutionContext) -> Session:
        if session := caller_session.get():
            return session
        name = context.partition_key
        if name not in self._sessions:
            # A run that gave up on the lock would mark sound assets as failed, so it waits for its turn.
            patient = self.settings().model_copy(update={"wait_seconds": math.inf})
            self._sessions[name] = Session(patient, name, Progress())
            self._held.callback(self._sessions[name].close)
        self._sessions[name].progress.note = context.log.info  # Each step has a log of its own.
        return self._sessions[name]


def _refuse_unknown_dataset(context: dg.AssetExecutionContext, chosen: Settings) -> None:
    """Taking the lock would create a folder for a mistyped name."""
    name = context.partition_key
    if partitions.name_in(context).endswith(partitions.NAME):
        with warehouse_errors(chosen.warehouse):
            if name not in paths.dataset_names(chosen.warehouse):
                formats.dataset_names(stored_settings.for_discovery(chosen), [name])


@contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except RobomindError as error:
        raise StageFailure(error) from None
