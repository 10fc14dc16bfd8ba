"""Parquet columns as arrays of the declared type. A cast may round a float, but never loses a value otherwise."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from robomind_assets.dataset.lerobot.info import Feature
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Array, Signal

REMEDY = "Correct the data or meta/info.json."


def to_array(column: pa.ChunkedArray, signal: Signal, where: str, first_row: int = 0) -> Array:
    """(rows, *shape) values. An error names the row, counted from `first_row`, of `where`."""

    def refuse(row: int, what: object, why: str) -> BadEpisode:
        return BadEpisode(f"{signal.name} holds {what} at row {first_row + row} of {where}, {why}. {REMEDY}")

    if signal.dtype == "str":
        return np.array([_text(value) for value in column.to_pylist()], object)
    values, width = _storage(column.combine_chunks()), 1
    while True:
        if values.null_count:
            row = pc.index(values.is_null(), True).as_py() // width
            raise refuse(row, "a null", "where a number is declared")
        if not hasattr(values, "value_lengths"):
            break
        lengths = values.value_lengths().to_numpy()
        if not lengths[0] or len(uneven := np.flatnonzero(lengths != lengths[0])):
            row = int(uneven[0]) // width if lengths[0] else 0
            raise refuse(row, "a list of another length", f"where shape {list(signal.shape)} is declared")
        values, width = _storage(values.flatten()), width * int(lengths[0])
    source = values.to_numpy(zero_copy_only=False)
    if source.dtype.kind not in "biuf":
        raise refuse(0, values.type, f"where {signal.dtype} is declared")
    if width != signal.width:
        raise refuse(0, f"{width} numbers", f"where shape {list(signal.shape)} is declared")
    with np.errstate(all="ignore"):
        cast = source.astype(signal.dtype, copy=False)
        if cast is not source and len(lost := np.flatnonzero(_lost(source, cast))):
            raise refuse(int(lost[0]) // width, source[lost[0]], f"which {signal.dtype} cannot hold")
    return np.asarray(cast.reshape(-1, *signal.shape))


def with_shape_of_rows(feature: Feature, signal: Signal, column: pa.ChunkedArray) -> Signal:
    """A feature that declares no shape has that of its first row."""
    if feature.shape or signal.dtype == "str":
        return signal
    shape, value = [], column[0].as_py()
    while isinstance(value, list) and value:
        shape.append(len(value))
        value = value[0]
    shaped = feature.model_copy(update={"shape": tuple(shape)}).signal(signal.name)
    return shaped if shaped and shaped.width > 1 else signal


def integers(column: pa.ChunkedArray, name: str, where: str, first_row: int = 0) -> Array:
    if not len(column):
        return np.zeros(0, np.int64)
    return to_array(column, Signal(name=name, dtype="int64", shape=()), where, first_row)


def _lost(source: Array, cast: Array) -> Array:
    if cast.dtype.kind == "f":
        return np.asarray(np.isfinite(source) & ~np.isfinite(cast))
    if source.dtype.kind == "f" and cast.dtype.kind != "b":
        # Casting a float that is out of range gives whatever the processor likes, which may even compare equal.
        return np.asarray((cast != source) | (source.astype(np.float64) >= float(np.iinfo(cast.dtype).max + 1)))
    return np.asarray(cast != source)


def _storage(values: pa.Array) -> pa.Array:
    return values.storage if isinstance(values, pa.ExtensionArray) else values


def _text(value: object) -> str:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        return value[0]
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, default=str)
