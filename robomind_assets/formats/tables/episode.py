"""One episode's rows as a recording."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from robomind_assets import storage
from robomind_assets.formats.arrays import listing
from robomind_assets.formats.arrays.frames import Stamped
from robomind_assets.formats.arrays.pictures import refuse_unread_camera
from robomind_assets.formats.arrays.video import VideoFrames
from robomind_assets.formats.hdf5.robots import matches
from robomind_assets.formats.tables.companions import Companions
from robomind_assets.formats.tables.listing import Part, key_columns
from robomind_assets.lake.paimon import parse_location
from robomind_assets.lake.paimon.foreign import ForeignTable
from robomind_assets.media import payloads
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Array
from robomind_assets.model.recording import Recording, Samples
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings

AGILEX_STATE = ("state_joint_position_left", "state_joint_position_right")
STATES = (("observation.state",), ("observation_state",), ("state",), AGILEX_STATE)
ACTIONS = (("action_joint_position_left", "action_joint_position_right"), ("action",), ("actions",))
CAMERA_PREFIX = re.compile(r"^observation[._]images[._](rgb_)?")
CLOCKS = ("timestamp", "timestamp_ns")
OTHER_PICTURES = {
    "WebP": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
    "TIFF": re.compile(rb"II\*\0|MM\0\*"),
    "an MP4 in each row": re.compile(rb".{4}ftyp", re.DOTALL),
}


@dataclass(frozen=True)
class _Blobs:
    """Each picture is read when it is asked for."""

    descriptors: Sequence[bytes]
    options: storage.Options

    def __len__(self) -> int:
        return len(self.descriptors)

    def __getitem__(self, index: int) -> bytes:
        if (place := parse_location(self.descriptors[index])) is None:
            return self.descriptors[index]
        with storage.open_file(storage.absolute(place.uri), self.options) as file:
            rest = file.size() - place.offset
            return bytes(file.read_at(rest if place.length < 0 else min(place.length, rest), place.offset))


@lru_cache(maxsize=4)
def _opened(path: str, fingerprint: str) -> tuple[ForeignTable, Companions]:
    return ForeignTable(path), Companions.of(path)


@contextmanager
def open_episode(raw: RawFile, settings: DatasetSettings) -> Iterator[Recording]:
    part = Part.model_validate_json(listing.detail(raw).part)
    table, companions = _opened(raw.path, raw.fingerprint)
    episode, order = key_columns(table.schema.names, settings)
    columns = [name for name in table.schema.names if name in (episode, order) or not matches(name, settings.ignore)]
    rows = table.read(part.snapshot_id, columns, part.bounds)
    rows = rows.filter(pc.equal(rows[episode], part.episode)).sort_by(order)
    if pc.count_distinct(rows[order]).as_py() < len(rows):
        raise BadEpisode(
            f"Its rows repeat a value of {order}, or lack one, as when a source is imported twice. Delete the extra "
            "rows, or correct `episode_column` and `order_column` in robomind.toml."
        )
    signals: dict[str, Array] = {}
    pictures: dict[str, Samples] = {}
    for name in (name for name in columns if name not in (episode, "frame_index")):
        column = rows[name].combine_chunks()
        if (values := _numbers(column)) is not None:
            signals[name] = values
        elif (samples := _pictures(name, column, name in table.blobs, settings)) is not None:
            pictures[name] = samples
    depth = {name for name in pictures if "depth" in name.lower() or matches(name, settings.depth)}
    short = {name: CAMERA_PREFIX.sub("", name) for name in pictures}
    state = next((names for names in STATES if signals.keys() >= set(names)), ())
    named = {name: names for name in signals if (names := companions.names(name))}
    said = _instruction(rows, settings.instruction) if settings.instruction else part.instruction
    yield Stamped(
        clocks=CLOCKS,
        signals=signals,
        cameras={short[name]: samples for name, samples in pictures.items() if name not in depth},
        depth={short[name]: pictures[name] for name in depth},
        state=state,
        action=next((names for names in ACTIONS if signals.keys() >= set(names)), ()),
        names={name: names for name, names in named.items() if len(names) == signals[name][0].size},
        fps=companions.info.get("fps"),
        instruction=said,
        robot=companions.info.get("robot_type") or "table",
        # pypaimon copies RoboMIND's JPEGs as they are.
        swapped=short.values() if state == AGILEX_STATE else (),
        sources={camera: name for name, camera in short.items()},
        skipped=set(table.schema.names) - {episode, "frame_index", settings.instruction, *signals, *pictures},
    )


def _instruction(rows: pa.Table, name: str) -> str | None:
    texts = [field.name for field in rows.schema if field.type in (pa.string(), pa.large_string())]
    if name not in texts:
        raise BadEpisode(f"The table has no text in {name}. Set `instruction` in robomind.toml to one of {texts}.")
    return next(filter(None, rows[name].to_pylist()), None)


def _numbers(column: pa.Array) -> Array | None:
    """None unless every row holds numbers of one shape."""
    shape = [len(column)]
    while not column.null_count and (pa.types.is_list(column.type) or pa.types.is_fixed_size_list(column.type)):
        lengths = pc.unique(pc.list_value_length(column)).to_pylist()
        if len(lengths) != 1:
            return None
        column, shape = column.flatten(), [*shape, *lengths]
    is_number = (
        pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or pa.types.is_boolean(column.type)
    )
    return column.to_numpy(zero_copy_only=False).reshape(shape) if is_number and not column.null_count else None


def _pictures(name: str, column: pa.Array, is_blob: bool, settings: DatasetSettings) -> Samples | None:
    """None if the column is empty, or holds something else."""
    options = settings.storage_options
    if pa.types.is_struct(column.type) and "bytes" in (field.name for field in column.type):
        column = pc.struct_field(column, "bytes")  # Hugging Face's images.
    if not (pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)) or column.null_count == len(
        column
    ):
        return None
    values = column.to_pylist()
    first = next(filter(None, values), b"")
    place = parse_location(first) if is_blob else None
    is_video = place is not None and place.frame is not None
    start = b"" if is_video else _Blobs([first], options)[0] if is_blob else first
    if not (is_video or start.startswith((payloads.JPEG_START, payloads.PNG_START))):
        form = next((form for form, mark in OTHER_PICTURES.items() if mark.match(start)), None)
        if form and "depth" not in name.lower():
            refuse_unread_camera(name, form, settings)
        return None
    if column.null_count:
        raise BadEpisode(f"{column.null_count} rows have no picture in {name}. Fill them, or `ignore` the column.")
    if not is_video:
        return _Blobs(values, options) if is_blob else list(values)
    places = list(filter(None, map(parse_location, values)))
    videos = {(place.uri, place.offset, place.length) for place in places}
    if len(videos) > 1:
        raise BadEpisode(f"{name} spans several videos. Write each episode from one, or `ignore` the column.")
    uri, offset, length = videos.pop()
    return VideoFrames(storage.absolute(uri), offset, length, np.array([place.frame for place in places]), options)
