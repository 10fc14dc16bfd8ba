"""Encoding a camera's pictures as H.264 that is quick to decode: one packet per frame, in the order of showing."""

from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import simplejpeg

from robomind_assets.media import jpeg, pictures, video
from robomind_assets.media.payloads import Bytes
from robomind_assets.media.track import Track
from robomind_assets.media.video_encoding import BT601, LIMITED_RANGE
from robomind_assets.model.compaction import CompactSettings
from robomind_assets.model.layout import Array, Camera

if TYPE_CHECKING:
    from av import VideoFrame

# x264 spends fewer bits on a frame at a higher rate. With a fixed one, correcting `fps` never changes a picture.
NOMINAL_RATE = 30
# No B-frames, lookahead, arithmetic coding or deblocking. Packets and parameters are framed as an MP4 holds them.
OPTIONS = {"preset": "ultrafast", "tune": "fastdecode,zerolatency", "x264-params": "annexb=0:scenecut=0"}
LONGEST_SIDE = 16384  # x264 refuses more.
# A prime, so that the frames whose error is measured fall at every distance from a keyframe.
MEASURE_EVERY = 37
BRIGHTNESS_ROW_STEP = 8


class CompactEncoder:
    """Takes one episode's pictures in order. `camera` is the stored one, and has the source's as its `original`.

    It notes each picture's `brightness`, and the mean `squared_errors` of a sample as readers decode them.
    """

    def __init__(self, camera: Camera, frame_count: int, settings: CompactSettings) -> None:
        import av
        from av.codec.context import Flags
        from av.video.reformatter import VideoReformatter

        assert camera.original
        self._camera, self._original, self._rgb = camera, camera.original, pictures.empty(camera)
        # Not `from_numpy_buffer`: in PyAV 15 that misplaces the chroma planes unless the height divides by four.
        self._frame_of: Callable[[Array, str], VideoFrame] = av.VideoFrame.from_ndarray
        self._converter, self._decoders = VideoReformatter(), video.Decoders()
        # 4:2:0 cannot hold an odd side, and some builds of x264 crash on a single row of its chroma.
        self._format = "yuv444p" if camera.height % 2 or camera.width % 2 or camera.height == 2 else "yuv420p"
        codec: Any = av.CodecContext.create("libx264", "w")
        codec.height, codec.width, codec.pix_fmt = camera.height, camera.width, self._format
        codec.framerate, codec.time_base = Fraction(NOMINAL_RATE), Fraction(1, NOMINAL_RATE)
        codec.colorspace, codec.color_range, codec.thread_count = BT601, LIMITED_RANGE, 1
        codec.flags |= Flags.global_header
        codec.options = OPTIONS | {"crf": str(settings.crf), "g": str(settings.keyframe_interval)}
        codec.open()
        self._codec, self._interval = codec, settings.keyframe_interval
        frames = np.arange(frame_count)
        self.track = Track("h264", bytes(codec.extradata), frames, frames % self._interval == 0)
        self._first_measured = min(MEASURE_EVERY, frame_count) // 2
        self._since_keyframe: dict[int, bytes] = {}
        self.brightness: list[float] = []
        self.squared_errors: list[float] = []

    def encode(self, data: Bytes) -> bytes:
        """The next picture's packet. Raises ValueError if the picture does not decode."""
        number, frame = len(self.brightness), self._planes(data)
        self.brightness.append(sum(cv2.mean(self._rgb[::BRIGHTNESS_ROW_STEP])) / 3)
        frame.pts = number
        packets = self._codec.encode(frame)
        if [packet.is_keyframe for packet in packets] != [number % self._interval == 0]:
            raise RuntimeError(f"x264 did not give frame {number} the one packet that its track lists")
        if packets[0].is_keyframe:
            self._since_keyframe.clear()
        self._since_keyframe[number] = encoded = bytes(packets[0])
        if number % MEASURE_EVERY == self._first_measured and number < len(self.track.ordinals):
            self._measure(number, data)
        return encoded

    def _planes(self, data: Bytes) -> VideoFrame:
        if self._format == "yuv420p" and self._is_420_jpeg(data):
            # Each chroma sample is repeated over four pixels, and OpenCV takes one of them back, so none is blurred.
            order = "BGR" if self._original.colour_order == "rgb" else "RGB"
            jpeg.decode(data, order, buffer=self._rgb, fastupsample=True)
            return self._frame_of(cv2.cvtColor(self._rgb, cv2.COLOR_RGB2YUV_I420), "yuv420p")
        pictures.decode_into(data, self._original, self._rgb)
        return self._converter.reformat(self._frame_of(self._rgb, "rgb24"), format=self._format)

    def _is_420_jpeg(self, data: Bytes) -> bool:
        with suppress(ValueError, KeyError):  # The general decoder says what is wrong with it.
            wanted = (*self._camera.size, "YCbCr", "420")
            return self._original.encoding == "jpeg" and simplejpeg.decode_jpeg_header(data, strict=False) == wanted
        return False

    def _measure(self, number: int, data: Bytes) -> None:
        source = video.Video(number, self._camera, self.track, self._since_keyframe.__getitem__)
        self._decoders.decode_into(source, number, self._rgb)
        original = pictures.decode(data, self._original, self._camera.size)
        self.squared_errors.append(cv2.norm(original, self._rgb, cv2.NORM_L2SQR) / original.size)
