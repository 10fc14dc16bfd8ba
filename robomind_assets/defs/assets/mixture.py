"""The asset that publishes mixtures. It exists where robomind.toml has one."""

from functools import cache

import dagster as dg

from robomind_assets.defs import metadata
from robomind_assets.defs.declaration import DatasetAsset, dataset_asset
from robomind_assets.defs.resources import Robomind
from robomind_assets.pipeline.mixture import publish_mixture
from robomind_assets.settings import Settings


def assets_for(settings: Settings) -> list[DatasetAsset]:
    return [_declared()] if settings.mixtures else []


@cache
def _declared() -> DatasetAsset:
    return dataset_asset(deps=["release"], partition="mixture")(mixture)


def mixture(context: dg.AssetExecutionContext, robomind: Robomind) -> metadata.Result:
    """One row is one release of a mixture: a pinned release of each dataset, and the statistics of its samples."""
    published = robomind.stage(context, publish_mixture, lock=False)
    members = published.release.members
    return dg.MaterializeResult(
        metadata={
            "release": published.release.name,
            "new": published.new,
            "members": {member["dataset"]: member["release"] for member in members},
            "train_samples": {member["dataset"]: member["samples"] for member in members},
        },
        data_version=dg.DataVersion(published.release.digest),
    )
