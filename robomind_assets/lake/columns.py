"""How an episode's streams map to columns of `frames`, and their values to Arrow and back.

A column's comment names its role and stream. A stream that comes in two types gets a column for each, so that nothing
is ever cast on the way in.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple, cast

import numpy as np
import pyarrow as pa

from robomind_assets.model.layout import ACTION, STATE, Array, Camera, FittedSize, Layout, Signal

type Role = Literal["canonical", "signal", "derived", "episode array", "picture", "link", "crc32", "track"]
type Size = tuple[int, int]

CANONICAL = {STATE: "observation_state", ACTION: "action"}
BASE_SCHEMA = pa.schema(
    [
        pa.field("episode_index", pa.int64()),
        pa.field("frame_index", pa.int32()),
        *(
            pa.field(column, pa.list_(pa.float32()), metadata={"description": f"canonical: {key}"})
            for key, column in CANONICAL.items()
        ),
    ]
)
# Paimon has neither unsigned nor half-precision types. uint64 wraps around, and back when it is read.
STORED_AS = {"uint8": "int16", "uint16": "int32", "uint32": "int64", "uint64": "int64", "float16": "float32"}
MOST_VALUES_IN_ROW = 2**20
NAME_PATTERNS = {
    "signal": "{}",
    "derived": "{}",
    "episode array": "episode_{}",
    "picture": "{}",
    "link": "{}_link",
    "crc32": "{}_crc32",
    "track": "{}_track",
}


class Column(NamedTuple):
    role: Role
    stream: str
    type: pa.DataType

    @property
    def comment(self) -> str:
        return f"{self.role}: {self.stream}"


def size_name(size: FittedSize) -> str:
    return "-".join([f"{size[0]}x{size[1]}", *size[2:]])


def parse_size_name(name: str) -> FittedSize:
    sides, *fit = name.split("-")
    return cast(FittedSize, (*map(int, sides.split("x")), *fit))


def canonical(key: str) -> Column:
    return Column("canonical", key, BASE_SCHEMA.field(CANONICAL[key]).type)


def signal(each: Signal, vectors: bool) -> Column:
    item = _item_type(each)
    if each.derived:
        return Column("derived", each.name, pa.list_(item) if each.shape else item)
    if not each.shape:
        return Column("signal", each.name, item)
    is_vector = vectors and pa.types.is_floating(item)
    return Column("signal", each.name, pa.list_(item, each.width if is_vector else -1))


def episode_array(each: Signal) -> Column:
    """Held by the episode's first rows, so that it is replaced and deleted with the frames."""
    return Column("episode array", each.name, pa.list_(_item_type(each)))


def picture(camera: Camera, rendition: FittedSize | None = None) -> Column:
    return Column("picture", camera.key + (f".{size_name(rendition)}" if rendition else ""), pa.large_binary())


def link(camera: Camera) -> Column:
    return Column("link", camera.key, pa.large_binary())


def checksum(camera: Camera, rendition: FittedSize | None = None) -> Column:
    return Column("crc32", picture(camera, rendition).stream, pa.int64())


def track(camera: Camera) -> Column:
    """How a video's packets decode, held by the episode's first row."""
    return Column("track", camera.key, pa.binary())


def of_layout(layout: Layout, linked: bool, vectors: bool) -> list[Column]:
    return [
        *(signal(recorded, vectors) for recorded in layout.signals),
        *map(episode_array, layout.arrays),
        *(link(camera) if linked and camera.linkable else picture(camera) for camera in layout.cameras),
        *map(checksum, layout.cameras),
        *(track(camera) for camera in layout.cameras if camera.is_video),
    ]


class Names:
    """The column names of one schema."""

    def __init__(self, fields: Iterable[tuple[str, str | None, pa.DataType]]) -> None:
        self._taken: set[str] = set()
        self._by_comment: dict[str | None, list[tuple[str, pa.DataType]]] = defaultdict(list)
        for name, comment, type in fields:
            self._taken.add(name)
            self._by_comment[comment].append((name, type))

    def find(self, column: Column) -> str | None:
        return next((name for name, type in self._by_comment[column.comment] if type == column.type), None)

    def __getitem__(self, column: Column) -> str:
        if (name := self.find(column)) is None:
            raise KeyError(column)
        return name

    def add(self, column: Column) -> str:
        """Choose a name that any SQL engine takes unquoted."""
        stem = NAME_PATTERNS[column.role].format(re.sub(r"[^a-z0-9]+", "_", column.stream.lower()).strip("_"))
        if stem in BASE_SCHEMA.names or not stem[:1].isalpha():
            stem = f"source_{stem}"
        name = next(
            candidate for n in range(1, 10**6) if (candidate := stem if n == 1 else f"{stem}_{n}") not in self._taken
        )
        self._taken.add(name)
        self._by_comment[column.comment].append((name, column.type))
        return name


def to_arrow(values: Array, type: pa.DataType) -> pa.Array:
    """One row per sample."""
    nested = pa.types.is_list(type) or pa.types.is_fixed_size_list(type)
    item = type.value_type if nested else type
    flat = pa.array(
        values.ravel() if pa.types.is_string(item) else values.ravel().astype(item.to_pandas_dtype(), copy=False), item
    )
    if not nested:
        return flat
    if pa.types.is_fixed_size_list(type):
        return pa.FixedSizeListArray.from_arrays(flat, type=type)
    return pa.ListArray.from_arrays(np.linspace(0, len(flat), len(values) + 1).round().astype(np.int32), flat, type)


def in_first_rows(values: Array, type: pa.DataType, rows: int) -> pa.Array:
    """In the first row, or spread over the rows if they are very many: writing a row takes several times its size.

    The other rows are null. It is one chunk, so that the values are not copied to join them.
    """
    flat = to_arrow(values[None], type).values
    step = len(flat) if len(flat) <= MOST_VALUES_IN_ROW else -(-len(flat) // rows)
    offsets = np.minimum(step * np.arange(rows + 1), len(flat)).astype(np.int32)
    is_null = (np.diff(offsets) == 0) & (np.arange(rows) > 0)
    return pa.ListArray.from_arrays(offsets, flat, type, mask=pa.array(is_null))


def to_numpy(column: pa.ChunkedArray, dtype: str, shape: tuple[int, ...]) -> Array:
    values = column.combine_chunks()
    flat = (values.flatten() if pa.types.is_nested(values.type) else values).to_numpy(zero_copy_only=False)
    return np.asarray(flat.astype(dtype, copy=False).reshape(-1, *shape))


def _item_type(each: Signal) -> pa.DataType:
    return pa.string() if each.dtype == "str" else pa.from_numpy_dtype(STORED_AS.get(each.dtype, each.dtype))
