"""Compacting episodes that are copied or linked, from their stored frames. Their derived columns go with them."""

from dataclasses import dataclass, replace
from functools import partial

from robomind_assets.execution.context import BuildContext, StoredEpisode
from robomind_assets.lake.columns import size_name
from robomind_assets.lake.frames import Frames, Group
from robomind_assets.lake.parquet import DamagedFile
from robomind_assets.lake.write import copying, staging
from robomind_assets.media.clips import ClipReader, DamagedPicture
from robomind_assets.model.compaction import Compaction
from robomind_assets.model.records import RENDITION, LedgerRow
from robomind_assets.pipeline.compaction.episode import Compactor, NotEncodable
from robomind_assets.pipeline.renditions import renditions_of
from robomind_assets.settings import DatasetSettings
from robomind_assets.storage.outages import raise_if_outage


@dataclass(frozen=True)
class _Exact(StoredEpisode):
    """An episode to compact, with the sizes of its renditions that are still wanted."""

    plan: Compaction
    renditions: list[str]

    @property
    def episode_index(self) -> int:
        return self.row.episode_index or 0


def compact_stored(build: BuildContext) -> tuple[list[str], dict[str, str]]:
    """The keys of the episodes that were compacted, and why each of those that stay as they are could not be read."""
    if build.compact_settings is None:
        return [], {}
    renditions = renditions_of(build.dataset_settings)
    exact = [
        _Exact(
            episode.row, episode.ledger, plan, [size_name(made.size) for made in renditions if made.is_made(episode)]
        )
        for episode in build.stored_episodes()
        if not episode.ledger.compaction and (plan := Compaction.plan(build.compact_settings, episode.streams))
    ]
    if not exact:
        return [], {}
    frames, unread = Frames.open(build.db), dict[str, str]()
    groups = frames.groups(exact)
    layouts = ((group, group.episodes[0].plan.stored_layout(group.episodes[0].streams)) for group in groups)
    frames = frames.with_columns(build.db, (column for pair in layouts for column in copying.columns_needed(*pair)))
    with build.committer() as committer:
        work = partial(_compact_group, frames, build.dataset_settings)
        for _, (staged, failed) in build.map_groups("Compacting stored frames", work, groups):
            for message, entries in staged:
                committer.append(message, entries)
            unread |= failed
            committer.commit_if_due()
    return [episode.episode_key for episode in exact if episode.episode_key not in unread], unread


def _compact_group(
    target: Frames, settings: DatasetSettings, group: Group[_Exact]
) -> tuple[list[staging.StagedGroup], dict[str, str]]:
    unread = {}

    def on_error(episode: _Exact, error: Exception) -> _Exact | None:
        if isinstance(error, NotEncodable):
            return replace(episode, plan=episode.plan.without(error.camera_key))
        if not isinstance(error, DamagedPicture | DamagedFile):
            raise error
        raise_if_outage(error)
        unread[episode.episode_key] = str(error)
        return None

    write = partial(_write, ClipReader(settings.storage_options), group, settings)
    return staging.write_groups(target, False, group.episodes, write, on_error), unread


def _write(
    reader: ClipReader, group: Group[_Exact], settings: DatasetSettings, writer: staging.GroupWriter, episode: _Exact
) -> LedgerRow:
    source = episode.streams
    compactor = Compactor(episode.plan, source, copying.picture_streams(reader, group, episode), episode.frame_count)
    copying.copy_episode(writer, reader, group, episode, compactor.layout, compactor.streams())
    carried = [RENDITION + size for size in episode.renditions]
    derived = [
        state for state in episode.ledger.derived if not state["name"].startswith(RENDITION) or state["name"] in carried
    ]
    entry = replace(episode.ledger, linked_path=None, derived=derived)
    return compactor.recorded(entry, settings.quality.black_level)
