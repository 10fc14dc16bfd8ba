"""The assets from source files to stored frames."""

from typing import Any

import dagster as dg

from robomind_assets.defs import metadata, partitions
from robomind_assets.defs.declaration import dataset_asset
from robomind_assets.defs.preview import preview
from robomind_assets.defs.resources import Robomind
from robomind_assets.lake.frames import TABLE as FRAMES
from robomind_assets.model.layout import digest
from robomind_assets.model.records import EpisodeRow, RawFile
from robomind_assets.pipeline.episodes import describe_episodes
from robomind_assets.pipeline.frames import store_frames
from robomind_assets.pipeline.raw_files import list_raw_files


@dataset_asset(optional=True)
def raw_files(context: dg.AssetExecutionContext, robomind: Robomind) -> metadata.Result | None:
    """One row is the source of one episode, with the fingerprint that tells when it changes."""
    listed = robomind.stage(context, list_raw_files)
    context.instance.add_dynamic_partitions(partitions.name_in(context), [context.partition_key])
    # A dataset that has no frames yet materializes nothing, and Dagster skips the assets after this one.
    if not listed.rows:
        return None
    facts: dict[str, Any] = vars(listed) | {"settings_changed": "; ".join(listed.settings_changed) or "nothing"}
    return metadata.materialized(robomind.open(context), RawFile.table, listed.rows, **facts)


@dataset_asset(deps=["raw_files"], checks=metadata.NO_REJECTIONS)
def episodes(context: dg.AssetExecutionContext, robomind: Robomind) -> metadata.Result:
    """One row is one episode: its key, stable index, task, split, instruction, steps and streams."""
    described = robomind.stage(context, describe_episodes)
    return metadata.materialized(
        robomind.open(context),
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


@dataset_asset(deps=["episodes"], checks=metadata.NO_REJECTIONS)
def frames(context: dg.AssetExecutionContext, robomind: Robomind) -> metadata.Result:
    """One row is one frame: every signal at its own precision, and every picture copied, linked or compact."""
    ingested = robomind.stage(context, store_frames)
    run = robomind.open(context)
    stored = run.stored_episodes()
    picture = preview(run)
    return metadata.materialized(
        run,
        FRAMES,
        sum(episode.frame_count for episode in stored),
        [metadata.no_rejections(ingested.rejected)],
        digest([episode.ledger.digest for episode in stored]),
        mode="compact" if ingested.compact else "link" if ingested.link else "copy",
        episodes_stored=ingested.stored,
        episodes_removed=ingested.removed,
        episodes_relinked=ingested.relinked,
        episodes_compacted=ingested.compacted,
        episodes_left_as_stored=len(ingested.left_as_stored),
        preview=picture and metadata.picture(picture),
        **metadata.lineage(
            {"episode_index": [("episodes", "episode_index")], "frame_index": [("episodes", "frame_count")]}
        ),
    )
