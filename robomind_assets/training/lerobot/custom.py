"""A user's own storage as a `FrameStore`. Nothing that their reader returns is taken on trust."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from robomind_assets.dataset.lerobot.meta import CONTROL_FEATURES, Feature, Meta, is_depth, is_picture, value_shape
from robomind_assets.dataset.store import Allocate, Pixels, Read
from robomind_assets.media import payloads, pictures
from robomind_assets.media.clips import UndecodablePicture
from robomind_assets.media.mp4 import Mp4Reader
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import Array, Camera, Quantisation


class Reader(Protocol):
    """It may also have a `schema` (Arrow), and a `file_io` whose `new_input_stream(uri)` opens a descriptor's file.

    The schema is checked against the features before anything is read. A missing, repeated or unrequested row is an
    error, and so is a null, a wrong type or width, an unknown `task_index`, or an `episode_index`, `frame_index` or
    `timestamp` (beyond `tolerance_s`) other than the index implies.
    """

    def read_indices(self, indices: Sequence[int], columns: Sequence[str]) -> pa.Table:
        """One row for each of these distinct values of `index`, in any order."""


class ReaderStore:
    """Rows are LeRobot's `index`. It pickles if the reader does."""

    def __init__(self, reader: Reader, meta: Meta, tolerance_s: float) -> None:
        self._reader, self.meta, self._tolerance_s, self._videos = reader, meta, tolerance_s, Mp4Reader()
        if not callable(getattr(reader, "read_indices", None)):
            raise self._error("has no method read_indices(indices, columns)")
        self._cameras = {key: _camera(key, meta.features[key]) for key in meta.camera_keys}
        self._tasks = np.array(meta.tasks, object)
        if (schema := getattr(reader, "schema", None)) is not None:
            self._check_schema(schema, list(meta.features))

    def read(self, rows: Mapping[str, Array], allocate: Allocate) -> Read:
        # One request per set of rows, so that a window of actions fetches no pictures.
        requests: dict[bytes, list[str]] = {}
        for key, wanted in rows.items():
            requests.setdefault(np.unique(wanted).tobytes(), []).append(key)
        read: Read = {}
        for keys in requests.values():
            indices = np.unique(rows[keys[0]])
            table = self._fetch(indices, [key for key in keys if key != "task"])
            for key in keys:
                at = indices.searchsorted(rows[key])
                if key in self._cameras:
                    decoded = self._pictures(self._cameras[key], table[key], indices)
                    read[key] = Pixels(decoded.take(at, 0, allocate((*at.shape, *decoded.shape[1:]), decoded.dtype)))
                elif key == "task":
                    read[key] = self._tasks[self._values(table, "task_index")[at]]
                else:
                    read[key] = self._values(table, key)[at]
        return read

    def _fetch(self, indices: Array, keys: list[str]) -> pa.Table:
        """The rows in the order of `indices`."""
        columns = list(dict.fromkeys([*CONTROL_FEATURES, *keys]))
        table = self._reader.read_indices(indices.tolist(), list(columns))
        if not isinstance(table, pa.Table):
            raise self._error(f"returned a {type(table).__name__} instead of a pyarrow.Table")
        self._check_schema(table.schema, columns)
        found, counts = np.unique(self._values(table, "index"), return_counts=True)
        for problem, wrong in {
            "no row for": np.setdiff1d(indices, found),
            "more than one row for": found[counts > 1],
            "a row that was not asked for, with": np.setdiff1d(found, indices),
        }.items():
            if len(wrong):
                raise self._error(f"returned {problem} index {wrong[0]}")
        table = table.select(columns).sort_by("index")
        episodes, frames = self.meta.locate(indices)
        expected = {
            "episode_index": episodes,
            "frame_index": frames,
            "timestamp": (frames / self.meta.fps).astype(np.float32),
            "task_index": self._values(table, "task_index").clip(0, len(self._tasks) - 1),
        }
        for key, values in expected.items():
            actual = self._values(table, key)
            right = np.isclose(actual, values, rtol=0, atol=self._tolerance_s if key == "timestamp" else 0)
            if not right.all():
                at = right.argmin()
                raise self._error(
                    f"returned {key} {actual[at]} for index {indices[at]}, which does not agree with meta"
                )
        return table

    def _check_schema(self, schema: pa.Schema, keys: list[str]) -> None:
        for key in keys:
            if key not in schema.names:
                raise self._error(f"lacks the column {key}")
            if not _fits(schema.field(key).type, self.meta.features[key]):
                feature = self.meta.features[key]
                raise self._error(f"has {key} as {schema.field(key).type}, not {feature['dtype']} {feature['shape']}")

    def _values(self, table: pa.Table, key: str) -> Array:
        feature, values = self.meta.features[key], table[key].combine_chunks()
        values = getattr(values, "storage", values)
        while not values.null_count and pa.types.is_nested(values.type):
            if len(values.value_lengths().unique()) > 1:
                raise self._error(f"returned rows of {key} that differ in length")
            values = values.flatten()
        if values.null_count:
            raise self._error(f"returned a null in {key}")
        if len(values) != len(table) * np.prod(feature["shape"]):
            raise self._error(f"returned {len(values) // len(table)} values a row of {key}, not {feature['shape']}")
        return np.asarray(values.to_numpy(zero_copy_only=False).reshape(len(table), *value_shape(feature)))

    def _pictures(self, camera: Camera, column: pa.ChunkedArray, indices: Array) -> Array:
        decoded = pictures.empty(camera, len(indices))
        for index, cell, out in zip(indices, column.to_pylist(), decoded, strict=True):
            if not (data := cell["bytes"] if isinstance(cell, dict) else cell):
                raise self._error(f"returned a null in {camera.key}")
            try:
                if payloads.encoding_of(data, camera) == "unknown":
                    self._decode_described(data, camera, out)
                else:
                    pictures.decode_into(data, camera, out)
            except ValueError as error:
                raise UndecodablePicture.because(f"Index {index}, {camera.key}", error) from error
        return decoded

    def _decode_described(self, data: bytes, camera: Camera, out: Array) -> None:
        from robomind_assets.lake import paimon

        if (place := paimon.parse_location(data)) is None:
            raise ValueError("it is no JPEG, PNG, TIFF or descriptor")
        if (file_io := getattr(self._reader, "file_io", None)) is None:
            raise self._error(f"returned a descriptor in {camera.key}, but has no file_io to open it with")
        with closing(file_io.new_input_stream(place.uri)) as stream:

            def read_at(length: int, offset: int) -> bytes:
                stream.seek(offset)
                return bytes(stream.read(length))

            length = place.length if place.length >= 0 else stream.seek(0, os.SEEK_END) - place.offset
            if place.frame is None:
                pictures.decode_into(read_at(length, place.offset), camera, out)
            else:
                self._videos.decode_into((place.uri, place.offset, length), read_at, camera, [place.frame], [out])

    def _error(self, problem: str) -> RobomindError:
        return RobomindError(f"The reader {type(self._reader).__name__} {problem}. Correct the reader or its meta.")


def _fits(kind: pa.DataType, feature: Feature) -> bool:
    """Whether values of this type can be the feature's. The length of a plain list shows only in its rows."""
    kind = getattr(kind, "storage_type", kind)
    if is_picture(feature):
        kind = kind.field("bytes").type if pa.types.is_struct(kind) and "bytes" in kind.names else kind
        return kind in (pa.binary(), pa.large_binary())
    if feature["dtype"] == "string":
        return kind in (pa.string(), pa.large_string())
    lengths: list[Any] = []
    while hasattr(kind, "value_type"):
        lengths.append(getattr(kind, "list_size", None))
        kind = kind.value_type
    is_kind = {"f": pa.types.is_floating, "b": pa.types.is_boolean}.get(np.dtype(feature["dtype"]).kind)
    return (is_kind or pa.types.is_integer)(kind) and (None in lengths or np.prod(lengths) == np.prod(feature["shape"]))


def _camera(key: str, feature: Feature) -> Camera:
    shape, info = feature["shape"], feature.get("info") or {}
    if len(shape) != 3:
        raise RobomindError(f"Give {key} the shape (height, width, channels), not {shape}.")
    height, width = shape[:2] if shape[2] in (1, 3) else shape[1:]
    return Camera(
        key=key,
        source=key,
        kind="depth" if is_depth(feature) else "colour",
        height=height,
        width=width,
        encoding="png",  # Each picture speaks for itself.
        quantisation=Quantisation.declared(info),
        millimetres_per_unit=1000 if info.get("depth_unit") == "m" else 1,
    )
