"""The one factory of Dagster definitions, for the UI, the commands and users' own projects."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import Any

import dagster as dg

from robomind_assets.defs import automation
from robomind_assets.defs.assets import built_in
from robomind_assets.defs.declaration import DatasetAsset
from robomind_assets.defs.graph import BUILD_JOB, Graph
from robomind_assets.defs.resources import Robomind
from robomind_assets.execution import stored_settings
from robomind_assets.execution.context import warehouse_errors
from robomind_assets.settings import Settings


def definitions(
    executor: dg.ExecutorDefinition | None = None,
    *,
    key_prefix: str | Sequence[str] = (),
    assets: Iterable[DatasetAsset | dg.AssetsDefinition] = (),
    **settings: Any,
) -> dg.Definitions:
    """The assets, their resource and their automation, ready for `dg.Definitions.merge`.

    Args:
        executor: For runs outside the `build_release` job. `dg.in_process_executor` is the quickest.
        key_prefix: Goes before every asset's key, and before the names of the job, sensors, schedule and resource.
        assets: Your own, from `rm.dataset_asset`. Plain Dagster assets are added as they are.
        settings: The fields of `Robomind`: data, warehouse, config, link, compact, prune, engine, ray_address and
            workers.
    """
    resource = Robomind(
        **{key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in settings.items()}
    )
    assets = list(assets)
    chosen = resource.settings()
    # The settings kept with a dataset may call for assets too.
    with warehouse_errors(chosen.warehouse):
        stored = {name: in_force.dataset for name, in_force in stored_settings.of_every_dataset(chosen).items()}
    graph = asset_graph(
        chosen.with_datasets(stored), [asset for asset in assets if isinstance(asset, DatasetAsset)], key_prefix
    )
    job = graph.job(
        BUILD_JOB, sorted(graph.upstream(["release"])), "From source files to a release, doing what is new."
    )
    return dg.Definitions(
        assets=[*graph.assets, *(asset for asset in assets if not isinstance(asset, DatasetAsset))],
        jobs=[job],
        schedules=[automation.nightly_build(graph, job)],
        sensors=[automation.register_datasets(graph), automation.build_changed_datasets(graph, job)],
        resources={graph.name("robomind"): resource},
        executor=executor,
    )


def asset_graph(settings: Settings, own: Iterable[DatasetAsset] = (), key_prefix: str | Sequence[str] = ()) -> Graph:
    """A built-in asset with no code version of its own has the package's."""
    ours = [replace(asset, code_version=asset.code_version or _package_version()) for asset in built_in(settings)]
    return Graph((*ours, *own), (key_prefix,) if isinstance(key_prefix, str) else tuple(key_prefix))


@cache
def _package_version() -> str:
    return version("robomind-assets")
