"""Video frames by ordinal, decoded from bare packets: no container is opened, and no timestamp is trusted."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from cachetools import LRUCache

from robomind_assets.media import pictures
from robomind_assets.media.track import UNSPECIFIED, Display
from robomind_assets.media.track import Track as Track
from robomind_assets.model.layout import Array, Camera, Fit, Quantisation

if TYPE_CHECKING:
    from av import VideoFrame

MAX_DECODERS = 16
DEPTH_CODES = 4096
BT601, FULL_RANGE = (5, 6), 2
DAMAGED = "the video data are damaged"

# Fills an array from a frame, resizing to fit. Raises ValueError if that fails.
type Convert = Callable[[VideoFrame, Array, Fit], None]


class _Cursor:
    """A decoder, and how far it has come in which video."""

    def __init__(self, track: Track) -> None:
        import av
        from av.video.reformatter import VideoReformatter

        self._av, self._converter = av, VideoReformatter()
        self._codec = cast(Any, av.CodecContext.create("libdav1d" if track.codec == "av1" else track.codec, "r"))
        self._codec.extradata = track.parameters or None
        # The container's colour tags count unless the codec's own stream has some, as in FFmpeg's demuxer.
        # For AV1 only FFmpeg 8 would heed them, and a release's pictures must not depend on the version installed.
        if track.codec != "av1" and track.display.colour_matrix != UNSPECIFIED:
            self._codec.colorspace = track.display.colour_matrix
        if track.codec != "av1" and track.display.full_range:
            self._codec.color_range = FULL_RANGE
        # Workers already decode side by side, and frame threads would delay every picture.
        self._codec.thread_count = 1
        self._video: Hashable = None
        self._asked, self._next, self._run_stop, self._drained = -1, 0, 0, False
        self._ready: dict[int, VideoFrame] = {}

    def decode(self, video: Video, frame: int) -> VideoFrame:
        try:
            return self._frame(video, frame)
        except self._av.FFmpegError as error:
            raise ValueError(error.strerror) from error

    def decode_all(self, video: Video, frames: Sequence[int]) -> Iterator[VideoFrame]:
        """Rising frames, which may repeat, from no more packets than they need."""
        self._video, waiting = None, deque(frames)
        try:
            for positions, last in _stretches(video.track, frames):
                self._codec.flush_buffers()
                for packet in [*(self._packet(video, position) for position in positions), None]:
                    for picture in self._codec.decode(packet):
                        while waiting and waiting[0] == picture.pts <= last and not picture.is_corrupt:
                            yield picture
                            waiting.popleft()
                if waiting and waiting[0] <= last:
                    raise ValueError(DAMAGED)
        except self._av.FFmpegError as error:
            raise ValueError(error.strerror) from error

    def _frame(self, video: Video, frame: int) -> VideoFrame:
        same = video.identity == self._video
        if not (same and frame in self._ready):
            needed = video.track.needed(frame)
            onward = same and frame > self._asked and needed.start <= self._next and needed.stop <= self._run_stop
            if self._drained or not onward:
                self._codec.flush_buffers()
                self._video, self._next, self._drained, self._ready = video.identity, needed.start, False, {}
                self._run_stop = video.track.run_stop(needed.start)
            self._ready = {ordinal: picture for ordinal, picture in self._ready.items() if ordinal > frame}
            # A decoder holds frames back to reorder them. Draining it is the quickest way to one frame, but ends the
            # run; so someone who reads onward gets theirs pushed out by the packets that they will want next.
            self._feed(video, frame, self._run_stop if onward else needed.stop)
        self._asked = frame
        if frame not in self._ready or self._ready[frame].is_corrupt:
            raise ValueError(DAMAGED)
        return self._ready[frame]

    def _feed(self, video: Video, frame: int, stop: int) -> None:
        while not (self._ready or self._drained):
            packet = None
            if self._next < stop:
                packet = self._packet(video, self._next)
                self._next += 1
            self._drained = packet is None
            self._ready = {picture.pts: picture for picture in self._codec.decode(packet) if picture.pts >= frame}

    def _packet(self, video: Video, position: int) -> Any:
        packet = self._av.Packet(video.packet(position))
        packet.pts = video.track.frames.item(position)
        return packet

    def converter(self, like: VideoFrame, camera: Camera, display: Display) -> Convert:
        """For frames with the colour tags of this one."""
        # PyAV heeds a video's colour matrix and range only when they differ from those asked for.
        tags: dict[str, Any] = {} if like.colorspace in (*BT601, UNSPECIFIED) else {"dst_colorspace": BT601[0]}
        if like.color_range == FULL_RANGE:
            tags["src_color_range"] = FULL_RANGE
        order = "bgr24" if camera.colour_order == "rgb" else "rgb24"
        depths = _millimetres(camera.quantisation or Quantisation()) if camera.kind == "depth" else None

        def convert(frame: VideoFrame, out: Array, fit: Fit) -> None:
            try:
                if depths is None:
                    # `to_ndarray` takes a third as long as the conversion does.
                    plane: Any = self._converter.reformat(frame, format=order, **tags).planes[0]
                    pixels: Array = np.ndarray(
                        (plane.height, plane.width, 3), np.uint8, plane, 0, (plane.line_size, 3, 1)
                    )
                else:
                    codes: Array = self._converter.reformat(frame, format="gray12le").to_ndarray()
                    pixels = depths.take(codes, mode="clip")
            except self._av.FFmpegError as error:
                raise ValueError(error.strerror) from error
            pictures.resize_into(display.upright(pixels), out, fit)

        return convert


def _stretches(track: Track, frames: Sequence[int]) -> list[tuple[range, int]]:
    """The packets that a decoder takes without starting afresh, each time with the last of these frames they give."""
    stretches: list[tuple[range, int]] = []
    starts, stops = track.first_needed(np.array(frames)).tolist(), (track.positions(frames) + 1).tolist()
    for frame, start, stop in zip(frames, starts, stops, strict=True):
        if stretches and start <= (previous := stretches[-1][0]).stop and stop <= track.run_stop(previous.start):
            stretches[-1] = range(previous.start, max(previous.stop, stop)), frame
        else:
            stretches.append((range(start, stop), frame))
    return stretches


@dataclass(frozen=True)
class Video:
    """`identity` tells one video from another, and `payload` reads the payload that holds the packet at a position."""

    identity: Hashable
    camera: Camera
    track: Track
    payload: Callable[[int], bytes]

    def packet(self, position: int) -> bytes:
        if (selection := self.track.selection) is None:
            return self.track.borrowed.get(position) or self.payload(position)
        start = selection.starts[position]
        return self.payload(position)[start : start + selection.lengths[position]]


class Decoded(NamedTuple):
    """A frame as the codec gives it, which is usually half the size of its RGB pixels."""

    frame: VideoFrame
    convert: Convert
    nbytes: int


class Decoders:
    """A bounded cache with a decoder per camera and codec, whatever the episode. Threads may share it.

    Without `per_camera`, like cameras share a decoder, which suits a reader that never goes on where it left off.
    """

    def __init__(self, per_camera: bool = True) -> None:
        self._lock, self._per_camera = threading.Lock(), per_camera
        self._idle: LRUCache[Hashable, _Cursor] = LRUCache(MAX_DECODERS)

    def decode_into(self, video: Video, row: int, out: Array, fit: Fit = "stretch") -> None:
        """Fill `out`, resizing to fit. Frames asked for in order are decoded once. Raises ValueError if one fails."""
        with self._cursor(video) as cursor:
            frame = cursor.decode(video, video.track.frame_of(row))
            cursor.converter(frame, video.camera, video.track.display)(frame, out, fit)

    def decode_run(self, video: Video, rows: Sequence[int], like: Array, fit: Fit) -> Iterator[Decoded | Array]:
        """Rising rows, each as it is decoded or as pixels `like` these, whichever is smaller.

        A `Decoded` converts through its decoder, so this is not for decoders that threads share.
        """
        convert, size = None, 0
        with self._cursor(video) as cursor:
            for frame in cursor.decode_all(video, [video.track.frame_of(row) for row in rows]):
                convert = convert or cursor.converter(frame, video.camera, video.track.display)
                size = size or sum(plane.buffer_size for plane in frame.planes)
                if size < like.nbytes:
                    yield Decoded(frame, convert, size)
                else:
                    convert(frame, pixels := np.empty_like(like), fit)
                    yield pixels

    @contextmanager
    def _cursor(self, video: Video) -> Iterator[_Cursor]:
        camera, track = video.camera, video.track
        owner = camera.key if self._per_camera else (camera.kind, camera.size, camera.colour_order)
        key = owner, track.codec, track.parameters, track.display
        with self._lock:
            cursor = self._idle.pop(key, None)
        yield (cursor := cursor or _Cursor(track))  # One that fails is not kept.
        with self._lock:
            self._idle[key] = cursor


def decoded_bytes(video: Video) -> int:
    """The size of a frame as the codec gives it, less any padding, which differs between machines."""
    frame = _Cursor(video.track).decode(video, video.track.frame_of(0))
    return frame.width * frame.height * frame.format.padded_bits_per_pixel // 8


def colour_tags(track: Track, packet: Callable[[int], bytes]) -> tuple[int, bool]:
    """The colour matrix that a track's first frame decodes with, and whether its range is full."""
    camera = Camera(key="", source="", kind="colour", height=0, width=0, encoding="video")
    frame = _Cursor(track).decode(Video("", camera, track, packet), 0)
    return frame.colorspace, frame.color_range == FULL_RANGE


def frames_needed(track: Track, rows: Iterable[int]) -> list[int]:
    """The rows whose payloads it takes to decode the pictures of these."""
    frames = sorted(map(track.frame_of, rows))
    positions = {position for packets, _ in (_stretches(track, frames) if frames else ()) for position in packets}
    return list(dict.fromkeys(track.ordinals[sorted(positions - track.borrowed.keys())].tolist()))


@lru_cache(maxsize=16)
def _millimetres(scale: Quantisation) -> Array:
    """The depth that each code stands for, worked out in float32 as LeRobot does, so that it rounds alike."""
    low, high = (np.log(limit + scale.shift) if scale.log else limit for limit in (scale.near, scale.far))
    metres = np.arange(DEPTH_CODES, dtype=np.float32) * np.float32((high - low) / (DEPTH_CODES - 1)) + np.float32(low)
    if scale.log:
        metres = np.exp(metres, dtype=np.float64).astype(np.float32) - np.float32(scale.shift)
    return pictures.whole_millimetres(metres.clip(scale.near, scale.far), 1000)
