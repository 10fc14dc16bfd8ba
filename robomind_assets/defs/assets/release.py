"""The assets that publish a release, with its statistics."""

from typing import Any

import dagster as dg

from robomind_assets.dataset.statistics import QUANTILES
from robomind_assets.defs import metadata
from robomind_assets.defs.declaration import dataset_asset
from robomind_assets.defs.resources import Robomind
from robomind_assets.lake import columns
from robomind_assets.model.records import ReleaseRow, StatisticsRow
from robomind_assets.pipeline.release import publish_release
from robomind_assets.pipeline.train_statistics import refresh_train_statistics

STATISTICS = ("mean", "std", "min", *QUANTILES, "max")


@dataset_asset(deps=["episode_quality"])
def train_statistics(context: dg.AssetExecutionContext, robomind: Robomind) -> metadata.Result:
    """One row is one feature's moments and exact quantiles, over the frames that default training sees."""
    measured = robomind.stage(context, refresh_train_statistics)
    inputs = [("canonical_actions", name) for name in columns.CANONICAL.values()]
    # A user's column may have the name of another entry.
    tables: dict[str, Any] = {
        "column " * (row.feature not in columns.CANONICAL) + row.feature: _components(row) for row in measured.rows
    }
    return metadata.materialized(
        robomind.open(context),
        StatisticsRow.table,
        len(measured.rows),
        train_episodes=measured.episodes,
        train_frames=measured.rows[0].count if measured.rows else 0,
        recomputed=measured.recomputed,
        **tables,
        **metadata.lineage(dict.fromkeys(STATISTICS, inputs)),
    )


@dataset_asset(
    deps=["train_statistics"],
    checks=metadata.NO_REJECTIONS | {"rules_match": "Every curation rule matches an accepted episode."},
)
def release(context: dg.AssetExecutionContext, robomind: Robomind) -> metadata.Result:
    """One row is one release: a tag across the dataset's tables that never changes. Training opens these."""
    published = robomind.stage(context, publish_release)
    record, selection, run = published.release, published.selection, robomind.open(context)
    unmatched = [[rule] for rule in selection.unmatched_rules]
    return metadata.materialized(
        run,
        ReleaseRow.table,
        len(run.db.rows(ReleaseRow)),
        [
            metadata.no_rejections({rejection.episode_key: rejection.reason for rejection in selection.rejected}),
            metadata.warning("rules_match", "curation rules that match nothing", ["Rule"], unmatched),
        ],
        record.digest,
        release=record.name,
        new=published.new,
        episodes=record.episode_count,
        frames=record.frame_count,
        snapshots=dg.MetadataValue.json({snapshot["table"]: snapshot["snapshot_id"] for snapshot in record.snapshots}),
    )


def _components(row: StatisticsRow) -> dg.MarkdownMetadataValue:
    by_component = zip(*(getattr(row, name) for name in STATISTICS), strict=True)
    lines = [(number, *(f"{value:.4g}" for value in values)) for number, values in enumerate(by_component)]
    return metadata.table(("Component", *STATISTICS), lines)
