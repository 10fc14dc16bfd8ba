"""The resource through which assets reach their dataset."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import dagster as dg
from pydantic import Field, PrivateAttr

from robomind_assets import settings
from robomind_assets.execution.context import BuildContext, open_build, warehouse_errors
from robomind_assets.execution.progress import Progress
from robomind_assets.model.errors import RobomindError
from robomind_assets.settings import Settings

R = TypeVar("R")


class Robomind(dg.ConfigurableResource):  # type: ignore[type-arg]
    """Where the data and the warehouse are. What is left unset comes from the environment and robomind.toml."""

    data: str | None = Field(None, description="The folder of source files. Default: ROBOMIND_DATA.")
    warehouse: str | None = Field(None, description="The Paimon warehouse. Default: ROBOMIND_WAREHOUSE.")
    config: str | None = Field(None, description="The path of robomind.toml.")
    link: bool | None = Field(None, description="Point at the pictures in the source files instead of copying them.")
    prune: bool | None = Field(None, description="Remove episodes whose source is gone.")
    engine: str | None = Field(None, description="local or ray.")
    ray_address: str | None = Field(None, description="A running Ray cluster. Default: start one on this machine.")
    workers: int | None = Field(None, description="Worker processes. Default: one per core.")

    _held: ExitStack = PrivateAttr(default_factory=ExitStack)
    _runs: dict[str, BuildContext] = PrivateAttr(default_factory=dict)

    def settings(self) -> Settings:
        return settings.load(**self.model_dump())

    def teardown_after_execution(self, context: dg.InitResourceContext) -> None:
        self._runs.clear()
        self._held.close()

    def run(self, context: dg.AssetExecutionContext, lock: bool = False) -> BuildContext:
        """The partition's dataset. A lock is held until the Dagster run ends, so that no other run cuts in."""
        name = context.partition_key
        if name not in self._runs or (lock and not self._runs[name].locked):
            with as_failure():
                opening = open_build(self.settings(), name, Progress(context.log.info), lock)
                self._runs[name] = self._held.enter_context(opening)
        return self._runs[name]

    def stage(self, context: dg.AssetExecutionContext, function: Callable[[BuildContext], R], lock: bool = True) -> R:
        run = self.run(context, lock)
        with as_failure(), warehouse_errors(run.settings.warehouse):
            return function(run)


@contextmanager
def as_failure() -> Iterator[None]:
    try:
        yield
    except RobomindError as error:
        raise dg.Failure(str(error), allow_retries=False) from None
