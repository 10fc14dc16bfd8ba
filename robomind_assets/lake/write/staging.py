"""Writing episodes into the files of a new group. This runs in workers; nothing is visible until it is committed."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from robomind_assets import storage
from robomind_assets.lake import columns, paimon
from robomind_assets.lake.frames import Frames
from robomind_assets.lake.paimon import BlobFile, CommitMessage, Table, WrittenBlob
from robomind_assets.media import payloads
from robomind_assets.media.clips import NO_PICTURE
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Array, Camera, Episode, FittedSize, Layout, Payload, PictureStream
from robomind_assets.model.records import LedgerRow
from robomind_assets.storage.disk import start_writeback

type StagedGroup = tuple[CommitMessage, list[LedgerRow]]


@dataclass(frozen=True)
class CopiedPictures:
    """Stands for a stream's payloads once they are in a blob file."""

    blob: WrittenBlob
    spans: Array
    checksums: Array

    def __iter__(self) -> Iterator[Payload | None]:
        raise TypeError("These pictures are already written, and can only be committed")


class GroupWriter:
    """Takes episodes with the same streams. Pictures pass through one at a time; only signals are held."""

    def __init__(self, frames: Frames, link: bool) -> None:
        self._frames, self._link = frames, link
        self._values: dict[str, list[pa.Array]] = defaultdict(list)
        self._blobs: dict[str, BlobFile] = {}
        self._written: dict[str, WrittenBlob] = {}

    def add(self, episode_index: int, layout: Layout, frame_count: int, episode: Episode) -> str:
        """Write one episode and return the digest of its content."""
        self.add_indexes(episode_index, frame_count)
        for signal in layout.signals:
            column = columns.signal(signal, self._frames.vectors)
            self.add_values(column, columns.to_arrow(episode.signals[signal.name], column.type))
        for whole in layout.arrays:
            column = columns.episode_array(whole)
            self.add_values(column, columns.in_first_rows(episode.arrays[whole.name], column.type, frame_count))
        spans = [self.add_pictures(camera, episode.pictures[camera.key], frame_count) for camera in layout.cameras]
        return content_digest(layout, episode, spans, self._link)

    def finish(self) -> CommitMessage:
        table = self._frames.table
        schema = pa.schema(field for field in self._frames.schema if field.name in self._values)
        rows = pa.table([pa.chunked_array(self._values[field.name], field.type) for field in schema], schema=schema)
        self._written |= {name: blob.finish() for name, blob in self._blobs.items()}
        blobs = [blob.as_column(table, name) for name, blob in self._written.items()]
        (message,) = table.stage(rows.combine_chunks())
        # Blob files take their row ids from the data file that comes before them.
        message.new_files += blobs
        if not storage.is_remote(table.path):
            for file in message.new_files:
                start_writeback(file.file_path)
        return message

    def abort(self) -> None:
        for blob in self._blobs.values():
            blob.abort()

    def add_indexes(self, episode_index: int, frame_count: int) -> None:
        self._values["episode_index"].append(pa.array(np.full(frame_count, episode_index, np.int64)))
        self._values["frame_index"].append(pa.array(np.arange(frame_count, dtype=np.int32)))

    def add_values(self, column: columns.Column, values: pa.Array) -> None:
        self._values[self._frames.names[column]].append(values)

    def add_pictures(
        self, camera: Camera, stream: PictureStream, frame_count: int, rendition: FittedSize | None = None
    ) -> Array:
        if self._link and camera.linkable:
            spans = _survey(stream)
            checksums = spans[:, 2]
            self.add_values(columns.link(camera), paimon.descriptors(stream.file, spans))
        else:
            spans, checksums = self._copy(camera, stream, rendition)
        if len(spans) != frame_count or (self._link and camera.linkable and (spans[spans[:, 1] >= 0, 0] < 0).any()):
            raise BadEpisode(
                f"{camera.source} does not hold the pictures that it lists. Replace the file, or remove it."
            )
        self.add_values(
            columns.checksum(camera, rendition), pa.array(checksums, pa.int64(), mask=spans[:, 1] == NO_PICTURE)
        )
        if camera.is_video:
            column = columns.track(camera)
            self.add_values(column, pa.array([stream.track, *[None] * (frame_count - 1)], column.type))
        return spans

    def _copy(self, camera: Camera, stream: PictureStream, rendition: FittedSize | None) -> tuple[Array, Array]:
        name = self._frames.names[columns.picture(camera, rendition)]
        if isinstance(copied := stream.payloads, CopiedPictures):
            self._written[name] = copied.blob
            return copied.spans, copied.checksums
        if name not in self._blobs:
            self._blobs[name] = BlobFile(self._frames.table)
        return _copy_pictures(self._blobs[name], camera, stream)


def copy_ahead(table: Table, layout: Layout, episode: Episode) -> tuple[Episode, str]:
    """Write an episode's pictures now. Returns it as `GroupWriter` can take it later, alone, and its digest."""
    blobs, copied = [], []
    try:
        for camera in layout.cameras:
            blobs.append(blob := BlobFile(table))
            spans, checksums = _copy_pictures(blob, camera, episode.pictures[camera.key])
            copied.append(CopiedPictures(blob.finish(), spans, checksums))
    except BaseException:
        for blob in blobs:
            blob.abort()
        raise
    pictures = {
        camera.key: replace(episode.pictures[camera.key], payloads=written)
        for camera, written in zip(layout.cameras, copied, strict=True)
    }
    return replace(episode, pictures=pictures), content_digest(
        layout, episode, [stream.spans for stream in copied], False
    )


def _copy_pictures(blob: BlobFile, camera: Camera, stream: PictureStream) -> tuple[Array, Array]:
    """The pictures' spans in their source, and the checksums of what is stored."""
    spans, checksums = array("q"), array("q")  # An hour of tuples would take 20 MB a camera.
    for payload in stream.payloads:
        span = span_of(payload)
        data, checksum = None if payload is None else payload.data, span[2]
        if data is not None and payloads.encoding_of(data, camera) == "raw":
            data = payloads.pack(payloads.raw_pixels(data, camera))
            checksum = payloads.checksum(data)
        blob.add(data)
        spans.extend(span)
        checksums.append(checksum)
    return np.array(spans, np.int64).reshape(-1, 3), np.array(checksums, np.int64)


@contextmanager
def new_group(frames: Frames, link: bool) -> Iterator[GroupWriter]:
    """A writer whose files are removed if anything inside fails."""
    writer = GroupWriter(frames, link)
    try:
        yield writer
    except BaseException:
        writer.abort()
        raise


def write_groups[E](
    frames: Frames,
    link: bool,
    episodes: Sequence[E],
    write: Callable[[GroupWriter, E], LedgerRow],
    on_error: Callable[[E, Exception], E | None],
) -> list[StagedGroup]:
    """One group, unless an episode fails. That spoils the files so far, so those before it are written again.

    `on_error` raises, or leaves the episode out, or gives another form of it to write as a group of its own.
    """
    groups: list[StagedGroup] = []
    parts = [list(episodes)]
    try:
        while parts:
            part, entries = parts.pop(0), []
            if not part:
                continue
            try:
                with new_group(frames, link) as writer:
                    for episode in part:
                        entries.append(write(writer, episode))
                    groups.append((writer.finish(), entries))
            except Exception as error:
                if (failed := len(entries)) == len(part):
                    raise
                instead = on_error(part[failed], error)
                parts += part[:failed], [] if instead is None else [instead], part[failed + 1 :]
    except BaseException:
        frames.table.discard(message for message, _ in groups)
        raise
    return groups


def survey(layout: Layout, episode: Episode) -> list[Array]:
    """Read each camera's pictures for their offsets, lengths and checksums, with nothing written."""
    return [_survey(episode.pictures[camera.key]) for camera in layout.cameras]


def span_of(payload: Payload | None) -> tuple[int, int, int]:
    """A picture's offset in its source, its length and its checksum."""
    if payload is None:
        return -1, NO_PICTURE, 0
    return -1 if payload.offset is None else payload.offset, len(payload.data), payloads.checksum(payload.data)


def _survey(stream: PictureStream) -> Array:
    return np.fromiter(map(span_of, stream.payloads), np.dtype((np.int64, 3)))


def content_digest(layout: Layout, episode: Episode, spans: list[Array], link: bool) -> str:
    """Offsets count too: a file that holds the same pictures elsewhere cannot stand in for a linked one.

    Copied video is the exception, since each episode that is added to an MP4 moves all those before it.
    """
    digest = hashlib.sha256(layout.storage_version.encode())
    spans = list(spans)
    for number, camera in enumerate(layout.cameras):
        if camera.is_video:
            stream = episode.pictures[camera.key]
            digest.update(stream.track + ("/".join(stream.file.split("/")[-3:]).encode() if link else b""))
            spans[number] = spans[number] if link else spans[number][:, 1:]
    signals = [episode.signals[signal.name] for signal in layout.signals]
    for values in (*signals, *(episode.arrays[whole.name] for whole in layout.arrays), *spans):
        digest.update(np.ascontiguousarray(values.astype(str) if values.dtype == object else values))
    return digest.hexdigest()[:32]
