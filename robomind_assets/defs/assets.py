"""The assets from source files to a release. Each takes its partition, calls one stage and reports on it."""

from collections.abc import Iterator
from typing import Any

import dagster as dg

from robomind_assets.dataset.statistics import QUANTILES
from robomind_assets.defs import metadata
from robomind_assets.defs.partitions import NAME, dataset_asset
from robomind_assets.defs.preview import preview
from robomind_assets.defs.resources import Robomind
from robomind_assets.lake import columns
from robomind_assets.lake.frames import TABLE as FRAMES
from robomind_assets.model.layout import digest
from robomind_assets.model.records import EpisodeRow, RawFile, ReleaseRow, StatisticsRow
from robomind_assets.pipeline.canonical_actions import derive_canonical_actions
from robomind_assets.pipeline.episodes import describe_episodes
from robomind_assets.pipeline.frames import store_frames
from robomind_assets.pipeline.raw_files import list_raw_files
from robomind_assets.pipeline.release import publish_release
from robomind_assets.pipeline.renditions import make_renditions
from robomind_assets.pipeline.train_statistics import refresh_train_statistics


@dataset_asset(output_required=False)
def raw_files(context: dg.AssetExecutionContext, robomind: Robomind) -> Iterator[metadata.Result]:
    """One row is the source of one episode, with the fingerprint that tells when it changes."""
    listed = robomind.stage(context, list_raw_files)
    context.instance.add_dynamic_partitions(NAME, [context.partition_key])
    # A dataset that has no frames yet materializes nothing, and Dagster skips the assets after this one.
    if listed.rows:
        facts: dict[str, Any] = vars(listed) | {"settings_changed": "; ".join(listed.settings_changed) or "nothing"}
        yield metadata.materialized(robomind.run(context), RawFile.table, listed.rows, **facts)


@dataset_asset(deps=["raw_files"], checks=["no_rejections"])
def episodes(context: dg.AssetExecutionContext, robomind: Robomind) -> metadata.Result:
    """One row is one episode: its key, stable index, task, split, instruction, steps and streams."""
    described = robomind.stage(context, describe_episodes)
    return metadata.materialized(
        robomind.run(context),
        EpisodeRow.table,
        described.accepted + len(described.rejected),
        [metadata.no_rejections(described.rejected | described.kept)],
        accepted=described.accepted,
        stored_copies_kept=len(described.kept),
        **metadata.lineage(
            {name: [("raw_files", name)] for name in ("episode_key", "fingerprint")}
            | {name: [("raw_files", "path")] for name in ("task", "split", "success", "instruction", "steps", "layout")}
        ),
    )


@dataset_asset(deps=["episodes"], checks=["no_rejections"])
def frames(context: dg.AssetExecutionContext, robomind: Robomind) -> metadata.Result:
    """One row is one frame: every signal at its own precision, and every picture byte for byte or by link."""
    ingested = robomind.stage(context, store_frames)
    run = robomind.run(context)
    stored = run.stored_episodes()
    picture = preview(run)
    return metadata.materialized(
        run,
        FRAMES,
        sum(each.frame_count for each in stored),
        [metadata.no_rejections(ingested.rejected)],
        digest([each.ledger.digest for each in stored]),
        mode="link" if ingested.link else "copy",
        episodes_stored=ingested.stored,
        episodes_removed=ingested.removed,
        episodes_relinked=ingested.relinked,
        preview=picture and metadata.picture(picture),
        **metadata.lineage(
            {"episode_index": [("episodes", "episode_index")], "frame_index": [("episodes", "frame_count")]}
        ),
    )


@dataset_asset(deps=["frames"], checks=["no_rejections"])
def canonical_actions(context: dg.AssetExecutionContext, robomind: Robomind) -> metadata.Result:
    """One row is one frame's float32 state and action, backfilled into `frames` by row id from a versioned recipe."""
    derived = robomind.stage(context, derive_canonical_actions)
    return metadata.materialized(
        robomind.run(context),
        FRAMES,
        derived.frames,
        [metadata.no_rejections(derived.rejected)],
        derived.version,
        episodes_updated=derived.updated,
        recipes=dg.MetadataValue.json({recipe.version: recipe.model_dump(mode="json") for recipe in derived.recipes}),
        **metadata.lineage({name: [("frames", each) for each in used] for name, used in derived.made_from.items()}),
    )


@dataset_asset(deps=["frames"], checks=["all_resized"])
def renditions(context: dg.AssetExecutionContext, robomind: Robomind) -> metadata.Result:
    """One row is one frame's colour pictures at the sizes named in robomind.toml, backfilled into `frames`."""
    rendered = robomind.stage(context, make_renditions)
    unreadable = [[key] for key in rendered.failed]
    return metadata.materialized(
        robomind.run(context),
        FRAMES,
        rendered.frames,
        [metadata.warning("all_resized", "episodes whose pictures could not be read", ["Episode"], unreadable)],
        rendered.version,
        sizes=", ".join(rendered.sizes) or "none",
        episodes_updated=rendered.updated,
    )


@dataset_asset(deps=["canonical_actions", "episode_quality"])
def train_statistics(context: dg.AssetExecutionContext, robomind: Robomind) -> metadata.Result:
    """One row is one feature's moments and exact quantiles, over the frames that default training sees."""
    measured = robomind.stage(context, refresh_train_statistics)
    inputs = [("canonical_actions", name) for name in columns.CANONICAL.values()]
    return metadata.materialized(
        robomind.run(context),
        StatisticsRow.table,
        len(measured.rows),
        train_episodes=measured.episodes,
        train_frames=measured.rows[0].count if measured.rows else 0,
        recomputed=measured.recomputed,
        **metadata.lineage(dict.fromkeys(("min", "max", "mean", "std", *QUANTILES), inputs)),
    )


@dataset_asset(deps=["train_statistics", "renditions"], checks=["no_rejections", "rules_match"])
def release(context: dg.AssetExecutionContext, robomind: Robomind) -> metadata.Result:
    """One row is one release: a tag across the dataset's tables that never changes. Training opens these."""
    published = robomind.stage(context, publish_release)
    record, selection, run = published.release, published.selection, robomind.run(context)
    unmatched = [[rule] for rule in selection.unmatched_rules]
    return metadata.materialized(
        run,
        ReleaseRow.table,
        len(run.db.rows(ReleaseRow)),
        [
            metadata.no_rejections({each.episode_key: each.reason for each in selection.rejected}),
            metadata.warning("rules_match", "curation rules that match nothing", ["Rule"], unmatched),
        ],
        record.digest,
        release=record.name,
        new=published.new,
        episodes=record.episode_count,
        frames=record.frame_count,
        snapshots=dg.MetadataValue.json({each["table"]: each["snapshot_id"] for each in record.snapshots}),
    )
