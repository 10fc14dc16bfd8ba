"""Running the assets in this process, for `rm.build` and the commands."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import dagster as dg

from robomind_assets.defs import all_assets, automation
from robomind_assets.defs.instance import open_instance
from robomind_assets.execution.context import BuildContext, open_build
from robomind_assets.execution.progress import Progress
from robomind_assets.pipeline.head_start import Started
from robomind_assets.settings import Settings

R = TypeVar("R")

QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


@dataclass
class _OpenRun:
    """Stands in for the `Robomind` resource with a run that is already open, and keeps each asset's result."""

    opened: BuildContext
    started: Started = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)

    def run(self, context: dg.AssetExecutionContext) -> BuildContext:
        return self.opened

    def stage(self, context: dg.AssetExecutionContext, function: Callable[[BuildContext], R], lock: bool = True) -> R:
        assert self.opened.locked or not lock
        result: R = self.started[function].result() if function in self.started else function(self.opened)
        self.results[context.asset_key.path[-1]] = result
        return result

    def materialize(self, selection: Any, config: Mapping[str, Any]) -> dict[str, Any]:
        resources = {"robomind": self, "io_manager": dg.mem_io_manager}
        run_config = QUIET | {"ops": {name: {"config": each} for name, each in config.items()}}
        db = self.opened.db
        with open_instance(db.warehouse) as instance:
            try:
                dg.materialize(
                    all_assets(), run_config, instance, resources, partition_key=db.dataset, selection=selection
                )
            except dg.DagsterExecutionInterruptedError:
                raise KeyboardInterrupt from None
        return self.results


def materialize_reader(
    settings: Settings, dataset: str, asset: str, progress: Progress, config: Mapping[str, Any] | None = None
) -> Any:
    """Materialize one of the assets that read a release, and return what its stage returned."""
    with open_build(settings, dataset, progress, lock=False) as run:
        return _OpenRun(run).materialize([asset], {asset: config} if config else {})[asset]


def materialize_release(run: BuildContext, started: Started) -> dict[str, Any]:
    return _OpenRun(run, started).materialize(automation.build_release.selection, {})
