"""`rm.build` and `robomind build`: the assets up to `release`, for each dataset in turn."""

import logging
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from robomind_assets import formats
from robomind_assets import settings as configuration
from robomind_assets.defs.declaration import DatasetAsset
from robomind_assets.defs.in_process import materialize
from robomind_assets.execution import stored_settings
from robomind_assets.execution.context import warehouse_errors
from robomind_assets.execution.progress import Progress
from robomind_assets.lake import paths
from robomind_assets.model.errors import RobomindError, unknown
from robomind_assets.model.records import EpisodeRow
from robomind_assets.settings import Settings


@dataclass(frozen=True)
class Built:
    """What a build did to one dataset. There is no release while the dataset has no frames.

    `rejected` gives the cause for every source that cannot be used. Those of them in `kept` have a good stored copy,
    which stays in the release. `duplicates` maps each second copy of a recording to its episode's key.
    `linked` counts those of the `stored` episodes that point at their sources: some formats are copied in any mode.
    `compacted` counts the copied or linked episodes that became compact. Of those `compacted_without_source`, earlier
    releases hold the only exact pictures. `left_as_stored` says why episodes are not compact, or exact, as was asked.
    A mixture has `members`, the release of each of its datasets, and counts their train episodes and samples.
    """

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
    moved: int = 0
    kept: list[str] = field(default_factory=list)
    duplicates: dict[str, str] = field(default_factory=dict)
    settings_file: str | None = None
    settings_recalled: bool = False
    settings_inferred: bool = False
    settings_changed: list[str] = field(default_factory=list)
    members: dict[str, str] = field(default_factory=dict)
    compact: bool = False
    compacted: int = 0
    compacted_without_source: int = 0
    left_as_stored: dict[str, str] = field(default_factory=dict)
    linked: int = 0


def datasets_to_build(settings: Settings, named: Sequence[str], note: formats.Note) -> list[str]:
    """Datasets, and then mixtures. A mixture that is named brings its datasets."""
    mixtures = [name for name in settings.mixtures if name in named or not named]
    members = [member for name in mixtures if named for member in settings.mixtures[name].datasets]
    wanted = dict.fromkeys([*(name for name in named if name not in mixtures), *members])
    try:
        return [*_datasets(settings, list(wanted), note), *mixtures]
    except formats.NoSources:
        if not settings.data:
            _refuse_unbuildable(settings, named)
        raise


def _datasets(settings: Settings, named: Sequence[str], note: formats.Note) -> list[str]:
    """A dataset that is named may be one whose sources are all gone. With no folder given, all are built again."""
    with warehouse_errors(settings.warehouse):
        built = paths.dataset_names(settings.warehouse)
    if named and set(named) <= set(built):
        return list(dict.fromkeys(named))
    if built and not (named or settings.data or any(dataset.path for dataset in settings.datasets.values())):
        return built
    for name in named:
        if "/" in name or (not settings.data and name not in settings.datasets and Path(name).is_dir()):
            raise RobomindError(f"{name} is a folder, not a dataset's name. Write --data {shlex.quote(name)}")
    return formats.dataset_names(stored_settings.for_discovery(settings), named, note)


def _refuse_unbuildable(settings: Settings, names: Sequence[str]) -> None:
    """For a build with no data folder, which can only build again what the warehouse holds."""
    built = paths.dataset_names(settings.warehouse)
    for name in names:
        if name in settings.mixtures:
            for member in settings.mixtures[name].datasets:
                if built and member not in built:
                    raise unknown("dataset", member, built, f"Correct it under [mixtures.{name}], or pass its --data.")
        elif paths.is_mixture(settings.warehouse, name):
            raise RobomindError(
                f"{name} is a mixture, and no [mixtures.{name}] table was found. "
                "Run this in the folder of its robomind.toml, or name that file with --config."
            )
        elif not built:
            raise RobomindError(
                f"The warehouse {settings.warehouse} does not hold {name}. If you have built it, run this in the same "
                "folder as then, or pass --warehouse. For its first build, pass --data."
            )
        elif name not in built:
            raise unknown("dataset", name, [*built, *settings.mixtures], "For a new dataset, pass --data.")


class Builder:
    """Builds what `datasets_to_build` lists, one by one. No mixture is published of a dataset whose build failed."""

    def __init__(self, settings: Settings, assets: Sequence[DatasetAsset] = ()) -> None:
        self._settings, self._assets, self._failed = settings, assets, set[str]()
        self._search = formats.SharedSearch(settings)

    def __call__(self, name: str, progress: Progress | None = None) -> Built:
        if name in self._settings.mixtures:
            return self._mixture(name, progress)
        try:
            with self._search.in_use():
                return build_dataset(self._settings, name, progress, self._assets)
        except RobomindError:
            self._failed.add(name)
            raise

    def _mixture(self, name: str, progress: Progress | None) -> Built:
        if failed := sorted(self._failed & self._settings.mixtures[name].datasets.keys()):
            raise RobomindError(f"The mixture {name} was not published, since the build of {failed[0]} failed.")
        published = materialize(self._settings, name, ["mixture"], progress=progress).results["mixture"]
        members = published.release.members
        return Built(
            dataset=name,
            release=published.release.name,
            new=published.new,
            episodes=sum(member["episodes"] for member in members),
            frames=sum(member["samples"] for member in members),
            members={member["dataset"]: member["release"] for member in members},
        )


def build_dataset(
    settings: Settings, dataset: str, progress: Progress | None = None, assets: Sequence[DatasetAsset] = ()
) -> Built:
    session = materialize(settings, dataset, progress=progress, own_assets=assets)
    build, results = session.build, session.results
    if "release" not in results:
        return Built(dataset)
    listed, ingested, published = results["raw_files"], results["frames"], results["release"]
    selection = published.selection
    # From the table, since `frames` may have refused a replacement after `episodes` ran.
    kept = {row.episode_key: row.source_fault for row in build.db.rows(EpisodeRow) if row.source_fault}
    return Built(
        dataset=dataset,
        release=published.release.name,
        new=published.new,
        episodes=published.release.episode_count,
        frames=published.release.frame_count,
        stored=ingested.stored,
        linked=ingested.linked,
        removed=ingested.removed,
        missing=listed.missing,
        link=ingested.link,
        with_findings=sum(bool(episode.findings) for episode in selection.episodes),
        excluded=sum(episode.excluded is not None for episode in selection.episodes),
        rejected={rejection.episode_key: rejection.reason for rejection in selection.rejected} | kept,
        unmatched_rules=selection.unmatched_rules,
        moved=listed.moved,
        kept=list(kept),
        duplicates=listed.duplicates,
        settings_file=build.in_force.row.file,
        settings_recalled=build.in_force.recalled,
        settings_inferred=build.in_force.row.inferred,
        settings_changed=listed.settings_changed,
        compact=ingested.compact,
        compacted=ingested.compacted,
        compacted_without_source=ingested.compacted_without_source,
        left_as_stored=ingested.left_as_stored,
    )


def build(
    data: str | os.PathLike[str] | None = None,
    warehouse: str | os.PathLike[str] | None = None,
    datasets: Sequence[str] = (),
    assets: Sequence[DatasetAsset] = (),
    **options: Any,
) -> list[Built]:
    """Build the named datasets and mixtures, or all. Options are `config` and robomind.toml's top-level keys.

    `assets` are your own, from `rm.dataset_asset`, to materialize in the same run.
    A dataset that fails does not stop the others; its error is raised once they are built.
    """
    settings = configuration.load(data=data, warehouse=warehouse, **options)
    built, errors, builder = [], [], Builder(settings, assets)
    named = [datasets] if isinstance(datasets, str) else datasets
    for name in datasets_to_build(settings, named, logging.getLogger(__name__).warning):
        try:
            built.append(builder(name))
        except RobomindError as error:
            errors.append(str(error))
    if errors:
        raise RobomindError("\n".join(errors))
    return built
