"""How an episode's stored video packets decode, and which frame each of its rows shows.

A camera's `_track` column holds this on each episode's first row, in little-endian numbers:

1. `HEADER`, then the codec's av1C, avcC or hvcC record.
2. Three int32 for each packet, in decoding order: the `frame_index` of the row that holds it, 1 for a keyframe, and
   its length if it is borrowed.
3. The borrowed packets: those of neighbouring episodes that this one's frames depend on.
4. `TRAILER`, if the MP4 is rotated or tagged, or rows skip or repeat frames: a byte each for transpose, flip rows,
   flip columns, colour matrix (ITU-T H.273) and full range; then a count of rows, or 0.
5. If that count is not 0, four int32 arrays by packet: its frame's number, its offset and its length in its row's BLOB,
   and 1 if packets before it were left out. Then one by row: its frame's number.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from robomind_assets.media import payloads
from robomind_assets.model.layout import Array

# CRC-32 of the rest, codec name, bytes of codec parameters, packets.
HEADER = struct.Struct("<I12sII")
# A `Display`, then the rows of a `Selection` or zero. A track with neither has no trailer.
TRAILER = struct.Struct("<???B?I")
UNSPECIFIED = 2


class Display(NamedTuple):
    """What the container says of showing the pictures. They are transposed before they are flipped."""

    transposed: bool = False
    flip_rows: bool = False
    flip_columns: bool = False
    colour_matrix: int = UNSPECIFIED
    full_range: bool = False

    def upright(self, pixels: Array) -> Array:
        if not (self.transposed or self.flip_rows or self.flip_columns):
            return pixels
        pixels = pixels.swapaxes(0, 1) if self.transposed else pixels
        return np.ascontiguousarray(pixels[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1])


AS_CODED = Display()


class Selection(NamedTuple):
    """For rows that skip or repeat frames. `shown` is each row's frame; the other arrays are by packet.

    A row's payload then holds the packets that lead up to its frame, at `starts`, and is empty if it repeats a frame.
    """

    frames: Array
    starts: Array
    lengths: Array
    follows_gap: Array
    shown: Array


@dataclass(frozen=True, eq=False)
class Track:
    """Packets are numbered by position, in decoding order. `ordinals` gives the row whose payload holds each.

    Without a `selection` every row is one frame and one packet. `borrowed` then holds the packets of frames outside an
    episode that its own frames depend on.
    """

    codec: str
    parameters: bytes
    ordinals: Array
    is_key: Array
    borrowed: Mapping[int, bytes] = field(default_factory=dict)
    display: Display = AS_CODED
    selection: Selection | None = None

    def to_bytes(self) -> bytes:
        lengths = np.zeros(len(self.ordinals), np.int64)
        lengths[list(self.borrowed)] = [len(packet) for packet in self.borrowed.values()]
        table = np.column_stack([self.ordinals, self.is_key, lengths]).astype("<i4").tobytes()
        header = HEADER.pack(0, self.codec.encode(), len(self.parameters), len(lengths))[4:]
        parts = [header, self.parameters, table, *(self.borrowed[position] for position in sorted(self.borrowed))]
        if self.selection or self.display != AS_CODED:
            parts.append(TRAILER.pack(*self.display, len(self.selection.shown) if self.selection else 0))
            parts += (values.astype("<i4").tobytes() for values in self.selection or ())
        rest = b"".join(parts)
        return struct.pack("<I", payloads.checksum(rest)) + rest

    @classmethod
    def parse(cls, data: bytes) -> Track:
        if len(data) < HEADER.size or data[:4] != struct.pack("<I", payloads.checksum(memoryview(data)[4:])):
            raise ValueError("its decoding order is missing or altered")
        _, codec, parameter_bytes, count = HEADER.unpack_from(data)
        start = HEADER.size + parameter_bytes
        ordinals, is_key, lengths = np.frombuffer(data, "<i4", 3 * count, start).reshape(count, 3).T
        ends = start + 12 * count + np.cumsum(lengths)
        borrowed = {int(row): data[ends[row] - lengths[row] : ends[row]] for row in np.flatnonzero(lengths)}
        display, selection = AS_CODED, None
        if (trailer := ends.item(-1)) < len(data):
            *fields, rows = TRAILER.unpack_from(data, trailer)
            display, values = Display(*fields), np.frombuffer(data, "<i4", offset=trailer + TRAILER.size)
            selection = Selection._make([*values[:-rows].reshape(4, count), values[-rows:]]) if rows else None
        name, parameters = codec.rstrip(b"\0").decode(), data[HEADER.size : start]
        return cls(name, parameters, ordinals, is_key, borrowed, display, selection)

    @property
    def frames(self) -> Array:
        """Each packet's frame, numbered in the order of showing."""
        return self.selection.frames if self.selection else self.ordinals

    def frame_of(self, row: int) -> int:
        return int(self.selection.shown[row]) if self.selection else row

    @cached_property
    def _sorted(self) -> tuple[Array, Array, Array, Array]:
        order, keys = np.argsort(self.frames), np.flatnonzero(self.is_key)
        frames = self.frames.astype(np.int64)  # Or every search would convert them all.
        return order, frames[order], keys, frames[keys]

    def positions(self, frames: Any) -> Any:
        order, sorted_frames, _, _ = self._sorted
        return order[sorted_frames.searchsorted(frames)]

    def needed(self, frame: int) -> range:
        """The packets to decode for a frame. One shown before its keyframe (an open GOP) needs the one before too."""
        _, _, keys, key_frames = self._sorted
        key = key_frames.searchsorted(frame, "right") - 1
        return range(keys[key] if key >= 0 else 0, self.positions(frame) + 1)

    def first_needed(self, frames: Array) -> Array:
        """Where `needed` starts, for many frames."""
        _, _, keys, key_frames = self._sorted
        return np.asarray(np.append(0, keys)[key_frames.searchsorted(frames, "right")])

    def keyframe_rows(self, rows: int) -> Array:
        """Of so many rows, the first, and each that is decoded from another keyframe than the row before."""
        frames = self.selection.shown if self.selection else np.arange(rows)
        return np.flatnonzero(np.diff(self.first_needed(frames), prepend=-1))

    def run_stop(self, position: int) -> int:
        """How far a decoder may go on from a packet. It must start afresh where packets were left out."""
        later = self.selection.follows_gap[position + 1 :] if self.selection else None
        return position + 1 + int(later.argmax()) if later is not None and later.any() else len(self.ordinals)
