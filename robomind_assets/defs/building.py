"""Running the assets in this process, for `rm.build` and the command line."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import dagster as dg

from robomind_assets import settings as configuration
from robomind_assets import sources
from robomind_assets.defs import all_assets, automation
from robomind_assets.defs.instance import open_instance
from robomind_assets.errors import RobomindError
from robomind_assets.lake import places
from robomind_assets.settings import Settings
from robomind_assets.stages.progress import Progress
from robomind_assets.stages.run import Run, open_run

R = TypeVar("R")

QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


@dataclass(frozen=True)
class Built:
    """What a build did to one dataset. There is no release while the dataset has no frames."""

    dataset: str
    release: str | None = None
    new: bool = False
    episodes: int = 0
    frames: int = 0
    stored: int = 0
    removed: int = 0
    missing: int = 0
    link: bool = False
    with_findings: int = 0
    excluded: int = 0
    rejected: dict[str, str] = field(default_factory=dict)
    unmatched_rules: list[str] = field(default_factory=list)


@dataclass
class _OpenRun:
    """Stands in for the `Robomind` resource with a run that is already open, and keeps each asset's result."""

    opened: Run
    results: dict[str, Any] = field(default_factory=dict)

    def run(self, context: dg.AssetExecutionContext) -> Run:
        return self.opened

    def stage(self, context: dg.AssetExecutionContext, function: Callable[[Run], R]) -> R:
        result = self.results[context.asset_key.path[-1]] = function(self.opened)
        return result


def materialize(
    settings: Settings,
    dataset: str,
    selection: Any,
    progress: Progress | None = None,
    config: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Materialize some assets of one dataset, and return what each one's stage returned. `config` is by asset."""
    with open_run(settings, dataset, progress) as run, open_instance(settings.warehouse) as instance:
        resource = _OpenRun(run)
        resources = {"robomind": resource, "io_manager": dg.mem_io_manager}
        run_config = QUIET | {"ops": {name: {"config": each} for name, each in (config or {}).items()}}
        dg.materialize(all_assets(), run_config, instance, resources, partition_key=dataset, selection=selection)
    return resource.results


def datasets_to_build(settings: Settings, named: Sequence[str]) -> list[str]:
    """A dataset that is named may be one whose sources are all gone."""
    if named and set(named) <= set(places.dataset_names(settings.warehouse)):
        return list(dict.fromkeys(named))
    return sources.dataset_names(settings, named)


def build_dataset(settings: Settings, dataset: str, progress: Progress | None = None) -> Built:
    results = materialize(settings, dataset, automation.build_release.selection, progress)
    if "release" not in results:
        return Built(dataset)
    published, ingested = results["release"], results["frames"]
    selection = published.selection
    return Built(
        dataset=dataset,
        release=published.release.name,
        new=published.new,
        episodes=published.release.episode_count,
        frames=published.release.frame_count,
        stored=ingested.stored,
        removed=ingested.removed,
        missing=results["raw_files"].missing,
        link=ingested.link,
        with_findings=sum(bool(each.findings) for each in selection.episodes),
        excluded=sum(each.excluded is not None for each in selection.episodes),
        rejected={each.episode_key: each.reason for each in selection.rejected},
        unmatched_rules=selection.unmatched_rules,
    )


def build(
    data: str | os.PathLike[str] | None = None,
    warehouse: str | os.PathLike[str] | None = None,
    datasets: Sequence[str] = (),
    **options: Any,
) -> list[Built]:
    """Build the named datasets, or all. Options are `config` and the top-level keys of robomind.toml.

    A dataset that fails does not stop the others; its error is raised once they are built.
    """
    settings = configuration.load(data=data, warehouse=warehouse, **options)
    built, errors = [], []
    for name in datasets_to_build(settings, [datasets] if isinstance(datasets, str) else datasets):
        try:
            built.append(build_dataset(settings, name))
        except RobomindError as error:
            errors.append(str(error))
    if errors:
        raise RobomindError("\n".join(errors))
    return built
