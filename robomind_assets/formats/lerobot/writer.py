"""The workers' part of an export: each task streams some episodes into one Parquet or MP4 file."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robomind_assets.dataset.lerobot.info import FILES_PER_CHUNK, PATHS
from robomind_assets.dataset.lerobot.meta import Feature, value_shape
from robomind_assets.dataset.lerobot.statistics import measure
from robomind_assets.dataset.lerobot.view import View
from robomind_assets.media import mp4_writer, payloads, pictures
from robomind_assets.media.clips import ClipReader
from robomind_assets.media.video_encoding import Encoding
from robomind_assets.model.layout import Array, Camera

PICTURES_AT_ONCE = 32
SAMPLED_PER_EPISODE = 4
PNG_BIT_DEPTH = 24
IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


@dataclass(frozen=True)
class Export:
    """`features` and `encodings` go by the view's keys, and `renamed` has those that are written under another."""

    view: View
    features: dict[str, Feature]
    encodings: dict[str, Encoding]
    folder: Path
    format: str
    renamed: dict[str, str]

    def name(self, key: str) -> str:
        return self.renamed.get(key, key)

    def path(self, video_key: str | None, number: int) -> Path:
        chunk, file = divmod(number, FILES_PER_CHUNK)
        place = {"chunk_index": chunk, "file_index": file, "episode_chunk": chunk, "episode_index": number}
        return self.folder / PATHS[self.format][bool(video_key)].format(video_key=self.name(video_key or ""), **place)

    def indices(self, episode: int) -> range:
        return range(*self.view.meta.starts[episode : episode + 2])

    def batches(self, episode: int, size: int) -> Iterator[Array]:
        indices = self.indices(episode)
        return (np.arange(start, min(start + size, indices.stop)) for start in indices[::size])


class File(NamedTuple):
    """A camera's video, or the data file if there is no `video_key`."""

    video_key: str | None
    number: int
    episodes: range


def write_file(export: Export, file: File) -> pa.Table:
    """Returns what the episode table says of each episode in this file."""
    place = dict(zip(("chunk_index", "file_index"), divmod(file.number, FILES_PER_CHUNK), strict=True))
    path = export.path(file.video_key, file.number)
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = _write_video(export, file, path) if file.video_key else _write_data(export, file, path)
    prefix = f"videos/{file.video_key}" if file.video_key else "data"
    pointers = {f"{prefix}/{name}": number for name, number in place.items()}
    return pa.Table.from_pylist([pointers | row for row in rows])


def _write_video(export: Export, file: File, path: Path) -> list[dict[str, Any]]:
    view, key = export.view, str(file.video_key)

    def decoded(episode: int) -> Iterator[Array]:
        return (picture for batch in export.batches(episode, PICTURES_AT_ONCE) for picture in view.values(key, batch))

    skipped = _copy_video(export, key, file.episodes[0], path) if len(file.episodes) == 1 else None
    if skipped is None:
        export.encodings[key].write(path, map(decoded, file.episodes), export.features[key]["shape"][:2], view.fps)
    seconds = (view.meta.starts - view.meta.starts[file.episodes[0]] + (skipped or 0)) / view.fps
    return [
        {f"videos/{key}/from_timestamp": seconds[episode], f"videos/{key}/to_timestamp": seconds[episode + 1]}
        for episode in file.episodes
    ]


def copyable_codec(view: View, key: str, encoding: Encoding) -> str | None:
    """The codec of a camera's stored video, if some episode's could be copied."""
    layouts, which = view.release.layouts
    for position in view.positions[np.unique(which[view.positions], return_index=True)[1]].tolist():
        if _is_as_exported(layouts[which[position]].camera(view.columns[key]), view, key):
            codec = view.release.clip(position, view.columns[key]).track.codec
            return codec if codec in encoding.copied_codecs else None
    return None


def _is_as_exported(camera: Camera | None, view: View, key: str) -> bool:
    size = view.meta.features[key]["shape"][:2]
    return bool(camera and camera.is_video and camera.colour_order != "rgb" and camera.size == size)


def _copy_video(export: Export, key: str, episode: int, path: Path) -> int | None:
    """How many frames of the file come before the episode's first; None if its packets cannot be copied.

    In v3 an episode may start within its file, so trimmed compact video keeps the few frames since its keyframe.
    """
    view, encoding, position = export.view, export.encodings[key], int(export.view.positions[episode])
    if encoding.codec not in encoding.copied_codecs:
        return None
    clip = view.release.clip(position, view.columns[key])
    frames = view.release_rows(np.array(export.indices(episode))) - view.release.starts[position]
    if (
        not _is_as_exported(clip.camera, view, key)
        or clip.track.codec != encoding.codec
        or (np.diff(frames) != 1).any()
    ):
        return None
    first = int(frames[0])
    start = clip.track.needed(first).start if clip.camera.original and export.format == "v3" else first
    if (positions := mp4_writer.own_packets(clip.track, range(start, frames[-1] + 1))) is None:
        return None
    reader = ClipReader(view.storage_options, view.release.relinked)
    packets = reader.fetch([(clip, frame) for frame in clip.track.ordinals[positions].tolist()])
    mp4_writer.write_mp4(path, clip.track, positions, packets, clip.camera.size, view.fps)
    return first - start


def _write_data(export: Export, file: File, path: Path) -> list[dict[str, Any]]:
    features = {key: feature for key, feature in export.features.items() if feature["dtype"] != "video"}
    images = {export.name(key): {"_type": "Image"} for key, feature in features.items() if feature["dtype"] == "image"}
    schema = pa.schema(
        {export.name(key): _arrow_type(feature) for key, feature in features.items()},
        {"huggingface": json.dumps({"info": {"features": images}})},
    )
    with pq.ParquetWriter(path, schema) as writer:
        for episode in file.episodes:
            for indices in export.batches(episode, PICTURES_AT_ONCE if images else 2**16):
                columns = [
                    _column(export, key, kind, indices) for key, kind in zip(features, schema.types, strict=True)
                ]
                writer.write_table(pa.table(columns, schema=schema))
    # LeRobot's tools for splitting and deleting episodes rebuild a dataset's statistics from these.
    measured = (measure(export.view, export.indices(episode), SAMPLED_PER_EPISODE) for episode in file.episodes)
    return [
        {
            f"stats/{export.name(key)}/{name}": values.tolist()
            for key, statistics in stats.items()
            for name, values in statistics.items()
        }
        for stats in measured
    ]


def _arrow_type(feature: Feature) -> pa.DataType:
    if feature["dtype"] == "image":
        return IMAGE
    kind = pa.type_for_alias(feature["dtype"])
    for length in reversed(value_shape(feature)):
        kind = pa.list_(kind, length)
    return kind


def _column(export: Export, key: str, kind: pa.DataType, indices: Array) -> pa.Array:
    view = export.view
    if kind == IMAGE:
        return pa.array([{"bytes": data} for data in _images(view, key, indices)], IMAGE)
    if key == "timestamp" and (export.encodings or export.format == "v2.1"):
        # LeRobot looks video frames up by it, and v2.1 checks it, so it cannot be a jittery recorder's clock.
        return pa.array(view.values("frame_index", indices) / view.fps, kind)
    values = view.values(key, indices)
    column = pa.array(values.ravel())
    for length in reversed(values.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, length)
    return column.cast(kind)


def _images(view: View, key: str, indices: Array) -> Iterator[bytes]:
    """The stored bytes where any viewer shows them right, else a PNG of the true pixels. Neither loses anything."""
    release, rows = view.release, view.release_rows(indices)
    position = int(view.positions[view.meta.locate(indices[0])[0]])
    clip = release.clip(position, view.columns[key])
    camera, size = clip.camera, view.meta.features[key]["shape"][:2]
    stored: Any = [None] * len(rows)
    if (
        camera.encoding in ("jpeg", "png")
        and camera.millimetres_per_unit == 1
        and (camera.kind == "depth" or camera.colour_order != "rgb")
    ):
        frames = [(clip, frame) for frame in (rows - release.starts[position]).tolist()]
        stored = ClipReader(view.storage_options, release.relinked).fetch(frames)
    for index, data in zip(indices, stored, strict=True):
        # LeRobot would take depth of fewer bits for a grey picture.
        is_whole = data and (camera.kind == "colour" or (camera.encoding, data[PNG_BIT_DEPTH]) == ("png", 16))
        if is_whole and payloads.header(data, camera.kind) == (camera.encoding, *size):
            yield data
        else:
            yield pictures.encode_png(view.values(key, index[None])[0])
