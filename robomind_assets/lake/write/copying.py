"""Writing stored episodes into another table, with every picture and every derived column. Nothing is decoded."""

from collections.abc import Iterator, Mapping
from typing import Protocol, cast, get_args

import numpy as np

from robomind_assets.lake import columns
from robomind_assets.lake.columns import Column, Role
from robomind_assets.lake.frames import Frames, Group, Stored
from robomind_assets.lake.paimon import CommitMessage
from robomind_assets.lake.write import staging
from robomind_assets.media.clips import NO_PICTURE, Clip, ClipReader
from robomind_assets.model.layout import FittedSize, Layout, Payload, PictureStream

PICTURES_AT_ONCE = 256
# The writer makes these anew from the pictures themselves.
PICTURE_ROLES = ("picture", "link", "crc32", "track")


class Copyable(Stored, Protocol):
    @property
    def episode_index(self) -> int: ...
    @property
    def renditions(self) -> list[str]: ...


def value_columns[E: Copyable](group: Group[E]) -> dict[str, Column]:
    """The group's signals, arrays and derived values, by their names in its table."""
    written = {name for file in group.files for name in file.write_cols}
    found = {}
    for field in group.frames.table.fields:
        role, _, stream = (field.description or "").partition(": ")
        if field.name in written and role in get_args(Role.__value__) and role not in PICTURE_ROLES:
            found[field.name] = Column(cast(Role, role), stream, group.frames.schema.field(field.name).type)
    return found


def columns_needed[E: Copyable](group: Group[E], layout: Layout | None = None) -> list[Column]:
    """In the order that the group's own table has them. `layout` is the one to be written, if not the group's own."""
    layout = layout or group.episodes[0].streams
    renditions = [
        column(camera, size)
        for size in _sizes(group)
        for camera in layout.colour_cameras
        for column in (columns.picture, columns.checksum)
    ]
    needed = [*columns.of_layout(layout, False, group.frames.vectors), *value_columns(group).values(), *renditions]
    places = {name: place for place, name in enumerate(group.frames.schema.names)}
    return sorted(needed, key=lambda column: places.get(group.frames.names.find(column), len(places)))


def copy_group[E: Copyable](target: Frames, reader: ClipReader, group: Group[E]) -> CommitMessage:
    """Stage the group's episodes, in their order, as one new group. Linked pictures are copied too."""
    with staging.new_group(target, link=False) as writer:
        for episode in group.episodes:
            copy_episode(writer, reader, group, episode, episode.streams, picture_streams(reader, group, episode))
        return writer.finish()


def picture_streams[E: Copyable](reader: ClipReader, group: Group[E], episode: E) -> dict[str, PictureStream]:
    clips = {camera.key: group.clip(episode, camera) for camera in episode.streams.cameras}
    return {key: PictureStream(clip.file, _payloads(reader, clip), clip.stored_track) for key, clip in clips.items()}


def copy_episode[E: Copyable](
    writer: staging.GroupWriter,
    reader: ClipReader,
    group: Group[E],
    episode: E,
    layout: Layout,
    pictures: Mapping[str, PictureStream],
) -> None:
    """Write the episode's values and renditions, with these pictures for the cameras of `layout`."""
    values, sizes = value_columns(group), _sizes(group)
    writer.add_indexes(episode.episode_index, episode.frame_count)
    for column, rows in zip(values.values(), group.read(episode, list(values)), strict=True):
        writer.add_values(column, rows.combine_chunks())
    for camera in layout.cameras:
        writer.add_pictures(camera, pictures[camera.key], episode.frame_count)
        for size in sizes if camera.kind == "colour" else ():
            made = columns.size_name(size) in episode.renditions
            payloads = _payloads(reader, group.clip(episode, camera, size)) if made else None
            stream = PictureStream("", payloads or [None] * episode.frame_count)
            writer.add_pictures(camera.rendition(size), stream, episode.frame_count, size)


def _sizes[E: Copyable](group: Group[E]) -> list[FittedSize]:
    names = sorted({name for episode in group.episodes for name in episode.renditions})
    return list(map(columns.parse_size_name, names))


def _payloads(reader: ClipReader, clip: Clip) -> Iterator[Payload | None]:
    """The reader holds each against its checksum, so damage is never passed on."""
    for start in range(0, len(clip), PICTURES_AT_ONCE):
        present = clip.spans[start : start + PICTURES_AT_ONCE, 1] != NO_PICTURE
        fetched = reader.fetch([(clip, start + frame) for frame in np.flatnonzero(present).tolist()])
        yield from (Payload(next(fetched)) if there else None for there in present)
