"""The asset that checks episodes."""

import dagster as dg

from robomind_assets.defs import metadata
from robomind_assets.defs.partitions import dataset_asset
from robomind_assets.defs.resources import Robomind
from robomind_assets.records import QualityRow
from robomind_assets.stages.episode_quality import check_episodes


@dataset_asset(deps=["frames"])
def episode_quality(context: dg.AssetExecutionContext, robomind: Robomind) -> metadata.Result:
    """One row holds the findings of one episode."""
    robomind.stage(context, check_episodes)
    return metadata.materialized(robomind.run(context), QualityRow.table, 0)
