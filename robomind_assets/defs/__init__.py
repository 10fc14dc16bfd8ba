"""Assets, checks, partitions, resources and automation. The only importer of dagster."""

import os
from typing import Any

import dagster as dg

from robomind_assets.defs import assets, automation, benchmark_report, dataset_report, episode_quality, lerobot_export
from robomind_assets.defs.resources import Robomind


def all_assets() -> list[dg.AssetsDefinition]:
    modules = (assets, episode_quality, dataset_report, lerobot_export, benchmark_report)
    return [each for module in modules for each in vars(module).values() if isinstance(each, dg.AssetsDefinition)]


def definitions(executor: dg.ExecutorDefinition | None = None, **settings: Any) -> dg.Definitions:
    """Everything, ready for `dg.Definitions.merge`. Settings are those of the `Robomind` resource."""
    return dg.Definitions(
        assets=all_assets(),
        jobs=[automation.build_release],
        schedules=[automation.nightly_build],
        sensors=[automation.register_datasets, automation.build_changed_datasets],
        resources={
            "robomind": Robomind(
                **{
                    key: os.fspath(value) if isinstance(value, os.PathLike) else value
                    for key, value in settings.items()
                }
            )
        },
        executor=executor,
    )
