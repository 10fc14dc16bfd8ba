"""Backfilling resized copies of the colour pictures, as columns beside the originals."""

import tempfile
from dataclasses import dataclass, replace
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa

from robomind_assets.execution.context import BuildContext, StoredEpisode
from robomind_assets.lake import columns, paimon
from robomind_assets.lake.columns import Size, size_name
from robomind_assets.lake.frames import Frames, Group
from robomind_assets.lake.write.updates import Updater
from robomind_assets.media import payloads, pictures
from robomind_assets.media.clips import NO_PICTURE, Clip, ClipReader, DamagedPicture, UndecodablePicture
from robomind_assets.model.layout import Array, Layout, digest
from robomind_assets.pipeline.derived.backfill import Backfilled, backfill
from robomind_assets.settings import DatasetSettings
from robomind_assets.storage import disk

# Frames read at once, which an object store serves side by side.
CHUNK = 32


@dataclass(frozen=True)
class Rendered:
    sizes: list[str]
    updated: int
    frames: int
    version: str
    failed: list[str]


def version(layout: Layout, size: Size, settings: DatasetSettings) -> str:
    orders = [camera.colour_order for camera in layout.cameras]
    return f"{size_name(size)} {digest('jpeg@1', settings.rendition_quality, orders)}"


def sizes_made(episode: StoredEpisode, settings: DatasetSettings) -> list[str]:
    """The configured sizes that this episode has, made from its present colour order."""
    made = (
        size for size in settings.renditions if version(episode.streams, size, settings) in episode.ledger.renditions
    )
    return [size_name(size) for size in made]


def is_up_to_date(build: BuildContext) -> bool:
    """Whether every episode has every size, or was tried and could not be read."""
    sizes = build.dataset_settings.renditions
    return all(
        {*each.ledger.renditions, *each.ledger.unrendered}
        >= {version(each.streams, size, build.dataset_settings) for size in sizes}
        for each in (build.stored_episodes() if sizes else ())
    )


def make_renditions(build: BuildContext) -> Rendered:
    settings, updated = build.dataset_settings, set()
    for size in settings.renditions:
        episodes = build.stored_episodes()
        stale = {each.episode_key for each in episodes if size_name(size) not in sizes_made(each, settings)}
        if not stale:
            continue
        cameras = {camera for each in episodes for camera in each.streams.colour_cameras}
        wanted = (
            column(camera, size)
            for camera in sorted(cameras, key=lambda each: each.key)
            for column in (columns.picture, columns.checksum)
        )
        groups = Frames.open(build.db).with_columns(build.db, wanted).groups(episodes)
        # A blob file covers its whole group, so one stale episode has its neighbours made again too.
        groups = [group for group in groups if any(each.episode_key in stale for each in group.episodes)]
        backfill(build, f"Resizing to {size_name(size)}", partial(_render_group, size, settings), groups)
        updated |= stale
    episodes = build.stored_episodes()
    made = {each.episode_key: sizes_made(each, settings) for each in episodes}
    return Rendered(
        sizes=[size_name(size) for size in settings.renditions],
        updated=len(updated),
        frames=sum(each.frame_count for each in episodes if made[each.episode_key]),
        version=digest([(each.ledger.digest, each.ledger.renditions) for each in episodes]),
        failed=[key for key, sizes in made.items() if len(sizes) < len(settings.renditions)],
    )


def _render_group(size: Size, settings: DatasetSettings, group: Group[StoredEpisode]) -> Backfilled:
    updater, reader, names = Updater(group), ClipReader(settings.storage_options), group.frames.names
    entries, progressed = [], False
    # Pictures wait on disk until the updater copies them, so that memory does not grow with an episode's length.
    with tempfile.NamedTemporaryFile(buffering=0) as spool:
        for episode in group.episodes:
            made = [each for each in episode.ledger.renditions if not each.startswith(f"{size_name(size)} ")]
            failed = [each for each in episode.ledger.unrendered if not each.startswith(f"{size_name(size)} ")]
            cameras = episode.streams.colour_cameras
            try:
                spans = [
                    _render(reader, group.clip(episode, each), size, settings.rendition_quality, spool)
                    for each in cameras
                ]
                made.append(version(episode.streams, size, settings))
                progressed |= made[-1] not in episode.ledger.renditions
            except DamagedPicture:
                # A linked source that is away. The episode is read from its originals until a later build gets to it.
                failed.append(version(episode.streams, size, settings))
                spans = [np.full((episode.frame_count, 3), NO_PICTURE) for _ in cameras]
            for camera, each in zip(cameras, spans, strict=True):
                values = {
                    names[columns.picture(camera, size)]: paimon.descriptors(spool.name, each),
                    names[columns.checksum(camera, size)]: pa.array(each[:, 2], mask=each[:, 1] == NO_PICTURE),
                }
                updater.add_episode(episode, values)
            entries.append(replace(episode.ledger, renditions=sorted(made), unrendered=sorted(failed)))
        if progressed:
            return Backfilled(entries, updater.stage())
        pairs = zip(group.episodes, entries, strict=True)
        return Backfilled([replace(each.ledger, unrendered=entry.unrendered) for each, entry in pairs], [])


def _render(reader: ClipReader, clip: Clip, size: Size, quality: int, spool: IO[bytes]) -> Array:
    spans = np.full((len(clip), 3), NO_PICTURE, np.int64)
    present = list(filter(clip.has_picture, range(len(clip))))
    for start in range(0, len(present), CHUNK):
        for frame, pixels in _decodable(reader, clip, present[start : start + CHUNK], size):
            data = pictures.encode_rendition(pixels, quality)
            spans[frame] = spool.tell(), len(data), payloads.checksum(data)
            with disk.naming_temporary_folder():
                while data:
                    data = data[spool.write(data) :]
    return spans


def _decodable(reader: ClipReader, clip: Clip, frames: list[int], size: Size) -> list[tuple[int, Array]]:
    """Left null, any other frame is read from its original in training, and the error names it there."""
    try:
        return list(zip(frames, reader.decode(clip, frames, size), strict=True))
    except UndecodablePicture:
        return [each for frame in frames if len(frames) > 1 for each in _decodable(reader, clip, [frame], size)]
