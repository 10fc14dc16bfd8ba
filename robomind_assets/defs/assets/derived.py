"""The assets that backfill columns into `frames`."""

import dagster as dg

from robomind_assets.defs import metadata
from robomind_assets.defs.declaration import dataset_asset
from robomind_assets.defs.resources import Robomind
from robomind_assets.lake.frames import TABLE as FRAMES
from robomind_assets.pipeline.canonical_actions import derive_canonical_actions
from robomind_assets.pipeline.renditions import make_renditions


@dataset_asset(deps=["frames"], checks=metadata.NO_REJECTIONS)
def canonical_actions(context: dg.AssetExecutionContext, robomind: Robomind) -> metadata.Result:
    """One row is one frame's float32 state and action, backfilled into `frames` by row id from a versioned recipe."""
    derived = robomind.stage(context, derive_canonical_actions)
    return metadata.materialized(
        robomind.open(context),
        FRAMES,
        derived.frames,
        [metadata.no_rejections(derived.rejected)],
        derived.version,
        episodes_updated=derived.updated,
        recipes=dg.MetadataValue.json({recipe.version: recipe.model_dump(mode="json") for recipe in derived.recipes}),
        **metadata.lineage({name: [("frames", each) for each in used] for name, used in derived.made_from.items()}),
    )


@dataset_asset(deps=["frames"], checks={"all_resized": "Every episode's pictures could be read and resized."})
def renditions(context: dg.AssetExecutionContext, robomind: Robomind) -> metadata.Result:
    """One row is one frame's colour pictures at the sizes named in robomind.toml, backfilled into `frames`."""
    rendered = robomind.stage(context, make_renditions)
    unreadable = [[key] for key in rendered.failed]
    return metadata.materialized(
        robomind.open(context),
        FRAMES,
        rendered.frames,
        [metadata.warning("all_resized", "episodes whose pictures could not be read", ["Episode"], unreadable)],
        rendered.version,
        sizes=", ".join(rendered.sizes) or "none",
        episodes_updated=rendered.updated,
    )
