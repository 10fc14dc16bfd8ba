"""Video frames by ordinal, decoded from bare packets: no container is opened, and no timestamp is trusted."""

import struct
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from cachetools import LRUCache

from robomind_assets.layout import Array, Camera, Quantisation
from robomind_assets.media import payloads, pictures

if TYPE_CHECKING:
    from av import VideoFrame

MAX_DECODERS = 16
# CRC-32 of the rest, codec name, bytes of codec parameters, packets.
TRACK_HEADER = struct.Struct("<I12sII")
DEPTH_CODES = 4096
BT601, UNSPECIFIED, FULL_RANGE = (5, 6), 2, 2


@dataclass(frozen=True, eq=False)
class Track:
    """How some packets decode. They are numbered by position, in decoding order; `ordinals` gives each one's frame.

    `borrowed` holds the packets of frames outside an episode that its own frames depend on.
    """

    codec: str
    parameters: bytes
    ordinals: Array
    is_key: Array
    borrowed: Mapping[int, bytes] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        lengths = np.zeros(len(self.ordinals), np.int64)
        lengths[list(self.borrowed)] = [len(packet) for packet in self.borrowed.values()]
        table = np.column_stack([self.ordinals, self.is_key, lengths]).astype("<i4").tobytes()
        header = TRACK_HEADER.pack(0, self.codec.encode(), len(self.parameters), len(lengths))[4:]
        rest = b"".join([header, self.parameters, table, *(self.borrowed[each] for each in sorted(self.borrowed))])
        return struct.pack("<I", payloads.checksum(rest)) + rest

    @classmethod
    def parse(cls, data: bytes) -> "Track":
        if len(data) < TRACK_HEADER.size or data[:4] != struct.pack("<I", payloads.checksum(memoryview(data)[4:])):
            raise ValueError("its decoding order is missing or altered")
        _, codec, parameter_bytes, count = TRACK_HEADER.unpack_from(data)
        start = TRACK_HEADER.size + parameter_bytes
        ordinals, is_key, lengths = np.frombuffer(data, "<i4", 3 * count, start).reshape(count, 3).T
        ends = start + 12 * count + np.cumsum(lengths)
        borrowed = {int(each): data[ends[each] - lengths[each] : ends[each]] for each in np.flatnonzero(lengths)}
        return cls(codec.rstrip(b"\0").decode(), data[TRACK_HEADER.size : start], ordinals, is_key, borrowed)

    @cached_property
    def _sorted(self) -> tuple[Array, Array, Array, Array]:
        order, keys = np.argsort(self.ordinals), np.flatnonzero(self.is_key)
        ordinals = self.ordinals.astype(np.int64)  # Or every search would convert them all.
        return order, ordinals[order], keys, ordinals[keys]

    def positions(self, frames: Any) -> Any:
        order, ordinals, _, _ = self._sorted
        return order[ordinals.searchsorted(frames)]

    def needed(self, frame: int) -> range:
        """The packets to decode for a frame. One shown before its keyframe (an open GOP) needs the one before too."""
        _, _, keys, key_ordinals = self._sorted
        key = key_ordinals.searchsorted(frame, "right") - 1
        return range(keys[key] if key >= 0 else 0, self.positions(frame) + 1)


class _Cursor:
    """A decoder, and how far it has come in which video."""

    def __init__(self, track: Track) -> None:
        import av
        from av.video.reformatter import VideoReformatter

        self._av, self._converter = av, VideoReformatter()
        self._codec: Any = av.CodecContext.create("libdav1d" if track.codec == "av1" else track.codec, "r")
        self._codec.extradata = track.parameters or None
        # Workers already decode side by side, and frame threads would delay every picture.
        self._codec.thread_count = 1
        self._video: Hashable = None
        self._asked, self._next, self._drained = -1, 0, False
        self._ready: dict[int, VideoFrame] = {}

    def decode_into(self, video: "Video", frame: int, out: Array) -> None:
        try:
            self._convert(self._frame(video, frame), video.camera, out)
        except self._av.FFmpegError as error:
            raise ValueError(error.strerror) from error

    def _frame(self, video: "Video", frame: int) -> "VideoFrame":
        same = video.identity == self._video
        if not (same and frame in self._ready):
            needed = video.track.needed(frame)
            onward = same and frame > self._asked and needed.start <= self._next
            if self._drained or not onward:
                self._codec.flush_buffers()
                self._video, self._next, self._drained, self._ready = video.identity, needed.start, False, {}
            self._ready = {ordinal: each for ordinal, each in self._ready.items() if ordinal > frame}
            # A decoder holds frames back to reorder them. Draining it is the quickest way to one frame, but ends the
            # run; so someone who reads onward gets theirs pushed out by the packets that they will want next.
            self._feed(video, frame, len(video.track.ordinals) if onward else needed.stop)
        self._asked = frame
        if frame not in self._ready or self._ready[frame].is_corrupt:
            raise ValueError("the video data are damaged")
        return self._ready[frame]

    def _feed(self, video: "Video", frame: int, stop: int) -> None:
        while not (self._ready or self._drained):
            packet = None
            if self._next < stop:
                packet = self._av.Packet(video.track.borrowed.get(self._next) or video.packet(self._next))
                packet.pts = int(video.track.ordinals[self._next])
                self._next += 1
            self._drained = packet is None
            self._ready = {each.pts: each for each in self._codec.decode(packet) if each.pts >= frame}

    def _convert(self, frame: "VideoFrame", camera: Camera, out: Array) -> None:
        if camera.kind == "depth":
            codes: Array = self._converter.reformat(frame, format="gray12le").to_ndarray()
            pictures.resize_into(_millimetres(camera.quantisation or Quantisation()).take(codes, mode="clip"), out)
            return
        # PyAV heeds a video's colour matrix and range only when they differ from those asked for.
        tags: dict[str, Any] = {} if frame.colorspace in (*BT601, UNSPECIFIED) else {"dst_colorspace": BT601[0]}
        if frame.color_range == FULL_RANGE:
            tags["src_color_range"] = FULL_RANGE
        order = "bgr24" if camera.colour_order == "rgb" else "rgb24"
        pictures.resize_into(self._converter.reformat(frame, format=order, **tags).to_ndarray(), out)


@dataclass(frozen=True)
class Video:
    """`identity` tells one video from another, and `packet` reads one by its position."""

    identity: Hashable
    camera: Camera
    track: Track
    packet: Callable[[int], bytes]


class Decoders:
    """A bounded cache with a decoder per camera and codec, whatever the episode. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: LRUCache[Hashable, _Cursor] = LRUCache(MAX_DECODERS)

    def decode_into(self, video: Video, frame: int, out: Array) -> None:
        """Fill `out`, resizing to fit. Frames asked for in order are decoded once. Raises ValueError if one fails."""
        key = video.camera.key, video.track.codec, video.track.parameters
        with self._lock:
            cursor = self._idle.pop(key, None)
        cursor = cursor or _Cursor(video.track)
        cursor.decode_into(video, frame, out)  # One that fails is not kept.
        with self._lock:
            self._idle[key] = cursor


def frames_needed(track: Track, frames: Iterable[int]) -> list[int]:
    """The frames whose own packets it takes to decode these."""
    stops = {needed.start: needed.stop for needed in sorted(map(track.needed, frames), key=lambda each: each.stop)}
    positions = {position for start, stop in stops.items() for position in range(start, stop)}
    return [int(track.ordinals[position]) for position in sorted(positions - track.borrowed.keys())]


@lru_cache(maxsize=16)
def _millimetres(scale: Quantisation) -> Array:
    """The depth that each code stands for, worked out in float32 as LeRobot does, so that it rounds alike."""
    low, high = (np.log(each + scale.shift) if scale.log else each for each in (scale.near, scale.far))
    metres = np.arange(DEPTH_CODES, dtype=np.float32) * np.float32((high - low) / (DEPTH_CODES - 1)) + np.float32(low)
    if scale.log:
        metres = np.exp(metres, dtype=np.float64).astype(np.float32) - np.float32(scale.shift)
    return pictures.whole_millimetres(metres.clip(scale.near, scale.far), 1000)
