"""The assets that derive columns of `frames`: ours, and one for each function that the settings name."""

from collections.abc import Callable, Mapping
from functools import cache, partial

import dagster as dg

from robomind_assets.defs import metadata
from robomind_assets.defs.declaration import DatasetAsset, dataset_asset
from robomind_assets.defs.resources import Robomind
from robomind_assets.execution.context import BuildContext
from robomind_assets.lake.frames import TABLE as FRAMES
from robomind_assets.pipeline.canonical_actions import derive_canonical_actions
from robomind_assets.pipeline.derived.stage import Derived
from robomind_assets.pipeline.near_duplicates import embed_and_compare
from robomind_assets.pipeline.renditions import make_renditions
from robomind_assets.pipeline.user_columns import derive_user_function
from robomind_assets.settings import Settings


def derived_asset(
    name: str,
    description: str,
    stage: Callable[[BuildContext], Derived],
    before: str,
    checks: Mapping[str, str] = metadata.NO_REJECTIONS,
) -> DatasetAsset:
    """`before` is the asset that waits for it. Any check but `no_rejections` lists the episodes passed over."""

    @dataset_asset(name=name, description=description, deps=["frames"], before=[before], checks=checks)
    def asset(context: dg.AssetExecutionContext, robomind: Robomind) -> metadata.Result:
        derived = robomind.stage(context, stage)
        unread = [[key] for key in derived.failed]
        results = [
            metadata.no_rejections(derived.rejected)
            if check in metadata.NO_REJECTIONS
            else metadata.warning(check, "episodes whose pictures could not be read", ["Episode"], unread)
            for check in checks
        ]
        lineage = {column: [("frames", source) for source in used] for column, used in derived.made_from.items()}
        return metadata.materialized(
            robomind.open(context),
            FRAMES,
            derived.frames,
            results,
            derived.version,
            episodes_updated=derived.updated,
            definitions=dg.MetadataValue.json(derived.definitions),
            **metadata.lineage(lineage),
        )

    return asset


canonical_actions = derived_asset(
    "canonical_actions",
    "One row is one frame's float32 state and action, backfilled into `frames` by row id from a versioned recipe.",
    derive_canonical_actions,
    before="train_statistics",
)
renditions = derived_asset(
    "renditions",
    "One row is one frame's colour pictures at the sizes named in robomind.toml, backfilled into `frames`.",
    make_renditions,
    before="release",
    checks={"all_resized": "Every episode's pictures could be read and resized."},
)
embeddings = derived_asset(
    "embeddings",
    "One row is one episode's embedding by the model under `similarity` in robomind.toml, if there is one.",
    embed_and_compare,
    before="episode_quality",
    checks={"all_embedded": "Every episode's pictures could be read for the model."},
)


def assets_for(settings: Settings) -> list[DatasetAsset]:
    """From the functions' names alone: the code location imports none of them, nor what they import."""
    return [_user_asset(name) for dataset in settings.datasets.values() for name in dataset.functions]


@cache
def _user_asset(name: str) -> DatasetAsset:
    description = f"What your function `{name}` derives for each episode, in the datasets that list it."
    return derived_asset(name, description, partial(derive_user_function, name=name), before="episode_quality")
