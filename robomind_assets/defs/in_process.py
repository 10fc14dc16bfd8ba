"""Materializing assets in this process, for `rm.build` and the commands."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from functools import lru_cache
from typing import Any

import dagster as dg
from dagster._core.definitions.job_base import InMemoryJob
from dagster._core.execution.execute_in_process import core_execute_in_process

from robomind_assets.defs.declaration import DatasetAsset
from robomind_assets.defs.factory import asset_graph
from robomind_assets.defs.graph import BUILD_JOB, Graph
from robomind_assets.defs.instance import recording_instance
from robomind_assets.defs.resources import Robomind, StageFailure, caller_session
from robomind_assets.execution.context import warehouse_errors
from robomind_assets.execution.progress import Progress
from robomind_assets.execution.session import Session
from robomind_assets.model.errors import unknown
from robomind_assets.settings import Settings

QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def materialize(
    settings: Settings,
    dataset: str,
    selection: Sequence[str] = (),
    *,
    progress: Progress | None = None,
    config: Mapping[str, Mapping[str, Any]] | None = None,
    own_assets: Iterable[DatasetAsset] = (),
) -> Session:
    """Run the selected assets, and return the closed session with their results.

    `*name` adds all that an asset is made from, and `name*` the assets from it to the release. The default is
    `*release` with `own_assets`.
    """
    # Inside a running event loop, as in a notebook, Dagster cannot shut down a loop of its own that nothing has used.
    warnings.filterwarnings("ignore", "coroutine .*shutdown_asyncgens", RuntimeWarning, r"dagster\.")
    own = list(own_assets)
    run_config = QUIET | {"ops": {name: {"config": values} for name, values in (config or {}).items()}}
    with closing(Session(settings, dataset, progress or Progress())) as session:
        with warehouse_errors(settings.warehouse):
            graph = asset_graph(settings.with_datasets({dataset: session.build.dataset_settings}), own)
        build = graph.upstream(["release"])
        names = _resolve(graph, selection or [f"*{name}" for name in ("release", *(asset.name for asset in own))])
        job = _job(graph, BUILD_JOB if names >= build else f"materialize_{'_'.join(sorted(names))}"[:120], names)
        # Before the run is recorded: one that times out on the lock would mark sound assets as failed.
        session.set_lock(bool(names & build))
        token = caller_session.set(session)
        try:
            with recording_instance(settings.warehouse) as instance:
                # `execute_in_process` would copy the job, and compute its snapshot again, for every run.
                tags = {"dagster/partition": dataset}
                core_execute_in_process(run_config, InMemoryJob(job), instance, False, True, run_tags=tags)
        except StageFailure as failure:
            raise failure.error from failure.error.__cause__
        except dg.DagsterExecutionInterruptedError:
            raise KeyboardInterrupt from None
        finally:
            caller_session.reset(token)
    return session


def materialize_reader(
    settings: Settings, dataset: str, asset: str, progress: Progress, config: Mapping[str, Any] | None = None
) -> Any:
    """Materialize one of the assets that read a release, and return what its stage returned."""
    configs = {asset: config} if config else {}
    return materialize(settings, dataset, [asset], progress=progress, config=configs).results[asset]


def _resolve(graph: Graph, selection: Sequence[str]) -> frozenset[str]:
    known = [asset.name for asset in graph.declared]
    names: set[str] = set()
    for word in selection:
        if (name := word.strip("*")) not in known:
            raise unknown("asset", name, known)
        names |= graph.upstream([name]) if word.startswith("*") else {name}
        if word.endswith("*"):
            names |= {later for later in graph.upstream(["release"]) if name in graph.upstream([later])}
    return frozenset(names)


@lru_cache(maxsize=64)
def _job(graph: Graph, name: str, assets: frozenset[str]) -> dg.JobDefinition:
    selected = [graph.define(asset) for asset in graph.declared if asset.name in assets]
    resources = {"robomind": Robomind(), "io_manager": dg.mem_io_manager}
    return dg.Definitions(selected, jobs=[graph.job(name, sorted(assets))], resources=resources).resolve_job_def(name)
