"""Pointing linked frames at sources that have moved. No picture is read."""

from dataclasses import dataclass, replace

from robomind_assets.execution.context import BuildContext, StoredEpisode
from robomind_assets.lake import columns, paimon
from robomind_assets.lake.frames import Frames, Group
from robomind_assets.lake.write.updates import Updater
from robomind_assets.model.records import RawFile
from robomind_assets.pipeline.derived.backfill import Backfilled, backfill


@dataclass(frozen=True)
class Moved(StoredEpisode):
    path: str


def relink(build: BuildContext, raw_files: dict[str, RawFile]) -> int:
    moved = [
        Moved(episode.row, episode.ledger, raw.path)
        for episode in build.stored_episodes()
        if (raw := raw_files.get(episode.episode_key)) and episode.ledger.linked_path not in (None, raw.path)
    ]
    backfill(build, "Relinking", _relink_group, Frames.open(build.db).groups(moved), light=True)
    return len(moved)


def _relink_group(group: Group[Moved]) -> Backfilled:
    updater = Updater(group)
    for episode in group.episodes:
        for camera in episode.streams.cameras:
            if (clip := group.clip(episode, camera)).linked:
                file = episode.path + clip.file.removeprefix(episode.ledger.linked_path or "")
                links = paimon.descriptors(file, clip.spans)
                updater.add_episode(episode, {group.frames.names[columns.link(camera)]: links})
    return Backfilled(
        [replace(episode.ledger, linked_path=episode.path) for episode in group.episodes], updater.stage()
    )
