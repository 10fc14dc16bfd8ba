"""The workers' part of an export: each task streams some episodes into one Parquet or MP4 file."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robomind_assets.dataset.lerobot.meta import DATA_PATH, FILES_PER_CHUNK, VIDEO_PATH, Feature, value_shape
from robomind_assets.dataset.lerobot.statistics import measure
from robomind_assets.dataset.lerobot.view import View
from robomind_assets.media import payloads, pictures
from robomind_assets.media.clips import ClipReader
from robomind_assets.media.video_encoding import Encoding
from robomind_assets.model.layout import Array

PICTURES_AT_ONCE = 32
SAMPLED_PER_EPISODE = 4
PNG_BIT_DEPTH = 24
IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


@dataclass(frozen=True)
class Export:
    view: View
    features: dict[str, Feature]
    encoding: Encoding | None
    folder: Path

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
    path = export.folder / (VIDEO_PATH if file.video_key else DATA_PATH).format(video_key=file.video_key, **place)
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = _write_video(export, file, path) if file.video_key else _write_data(export, file, path)
    prefix = f"videos/{file.video_key}" if file.video_key else "data"
    pointers = {f"{prefix}/{name}": number for name, number in place.items()}
    return pa.Table.from_pylist([pointers | row for row in rows])


def _write_video(export: Export, file: File, path: Path) -> list[dict[str, Any]]:
    view, key = export.view, str(file.video_key)
    assert export.encoding

    def decoded(episode: int) -> Iterator[Array]:
        return (picture for batch in export.batches(episode, PICTURES_AT_ONCE) for picture in view.values(key, batch))

    export.encoding.write(path, map(decoded, file.episodes), export.features[key]["shape"][:2], view.fps)
    seconds = (view.meta.starts - view.meta.starts[file.episodes[0]]) / view.fps
    return [
        {f"videos/{key}/from_timestamp": seconds[episode], f"videos/{key}/to_timestamp": seconds[episode + 1]}
        for episode in file.episodes
    ]


def _write_data(export: Export, file: File, path: Path) -> list[dict[str, Any]]:
    features = {key: feature for key, feature in export.features.items() if feature["dtype"] != "video"}
    images = {key: {"_type": "Image"} for key, feature in features.items() if feature["dtype"] == "image"}
    schema = pa.schema(
        {key: _arrow_type(feature) for key, feature in features.items()},
        {"huggingface": json.dumps({"info": {"features": images}})},
    )
    with pq.ParquetWriter(path, schema) as writer:
        for episode in file.episodes:
            for indices in export.batches(episode, PICTURES_AT_ONCE if images else 2**16):
                writer.write_table(pa.table([_column(export, each, indices) for each in schema], schema=schema))
    # LeRobot's tools for splitting and deleting episodes rebuild a dataset's statistics from these.
    measured = (measure(export.view, export.indices(episode), SAMPLED_PER_EPISODE) for episode in file.episodes)
    return [
        {f"stats/{key}/{name}": values.tolist() for key, each in stats.items() for name, values in each.items()}
        for stats in measured
    ]


def _arrow_type(feature: Feature) -> pa.DataType:
    if feature["dtype"] == "image":
        return IMAGE
    kind = pa.type_for_alias(feature["dtype"])
    for length in reversed(value_shape(feature)):
        kind = pa.list_(kind, length)
    return kind


def _column(export: Export, field: pa.Field, indices: Array) -> pa.Array:
    view = export.view
    if field.type == IMAGE:
        return pa.array([{"bytes": data} for data in _images(view, field.name, indices)], IMAGE)
    if field.name == "timestamp" and export.encoding:
        # LeRobot looks video frames up by it, so it must be the video's clock and not a jittery recorder's.
        return pa.array(view.values("frame_index", indices) / view.fps, field.type)
    values = view.values(field.name, indices)
    column = pa.array(values.ravel())
    for length in reversed(values.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, length)
    return column.cast(field.type)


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
