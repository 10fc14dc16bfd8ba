"""Encoding true-colour pictures as MP4, by default at LeRobot's own settings."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from robomind_assets.model.errors import RobomindError, unknown
from robomind_assets.model.layout import Array

PIXEL_FORMAT = "yuv420p"
SMALLEST_SIDE = 32
BT601, LIMITED_RANGE = 6, 1
# One thread each, since workers fill the cores. It also makes the bytes the same on any number of them.
ENCODERS = {
    "av1": ("libsvtav1", {"preset": "12", "svtav1-params": "fast-decode=0:lp=1"}),
    "h264": ("libx264", {"threads": "1"}),
}


@dataclass(frozen=True)
class Encoding:
    """A key frame every `keyframe_interval` frames keeps shuffled reads cheap. A lower `crf` is a better picture.

    Stored video in one of the `copied_codecs` is copied where it needs no change.
    """

    codec: str = "av1"
    crf: int = 30
    keyframe_interval: int = 2
    copied_codecs: tuple[str, ...] = ()

    @classmethod
    def asked_for(cls, codec: str | None, crf: int | None) -> Encoding:
        """Whatever is asked for must hold, so a quality rules out copying, and a codec the copying of another."""
        copied = () if crf is not None else (codec,) if codec else tuple(ENCODERS)
        return cls(codec or cls.codec, cls.crf if crf is None else crf, copied_codecs=copied)

    def __post_init__(self) -> None:
        if self.codec not in ENCODERS:
            raise unknown("codec", self.codec, ENCODERS)
        if not 1 <= self.crf <= 51:
            raise RobomindError(f"crf is {self.crf}. Give a number from 1 (best) to 51.")

    def describe(self, size: tuple[int, int], fps: float) -> dict[str, Any]:
        """The `info` of a LeRobot video feature. Raises if pictures of this size cannot be encoded."""
        if any(side % 2 or side < SMALLEST_SIDE for side in size):
            raise RobomindError(
                f"Video needs even sides of {SMALLEST_SIDE} pixels or more, and these pictures are "
                f"{size[0]}x{size[1]}. Choose an image size, or export images."
            )
        video = {"height": size[0], "width": size[1], "codec": self.codec, "pix_fmt": PIXEL_FORMAT, "fps": fps}
        video |= {"channels": 3, "g": self.keyframe_interval, "crf": self.crf}
        return {f"video.{name}": value for name, value in video.items()} | {"has_audio": False, "is_depth_map": False}

    def write(self, path: Path, episodes: Iterable[Iterable[Array]], size: tuple[int, int], fps: float) -> None:
        """Encode episodes of (height, width, 3) RGB pictures end to end, as they come."""
        import av
        from av.video.frame import PictureType

        os.environ.setdefault("SVT_LOG", "1")  # Else it prints twenty lines a file.
        encoder, options = ENCODERS[self.codec]
        with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
            stream: Any = container.add_stream(
                encoder,
                Fraction(fps).limit_denominator(1001),
                options | {"g": str(self.keyframe_interval), "crf": str(self.crf)},
            )
            codec = stream.codec_context
            (codec.height, codec.width), codec.pix_fmt = size, PIXEL_FORMAT
            codec.colorspace, codec.color_range = BT601, LIMITED_RANGE
            with _no_new_real_time_threads():
                container.start_encoding()
            for episode in episodes:
                for number, picture in enumerate(episode):
                    frame = av.VideoFrame.from_numpy_buffer(picture, "rgb24")
                    if number == 0:
                        frame.pict_type = PictureType.I
                    container.mux(stream.encode(frame))
            container.mux(stream.encode())


@contextmanager
def _no_new_real_time_threads() -> Iterator[None]:
    """Under root, SVT-AV1 puts its threads and its caller above every other process, which then starve."""
    before = _real_time_threads()
    try:
        yield
    finally:
        for thread in _real_time_threads() - before:
            with suppress(ProcessLookupError):
                os.sched_setscheduler(thread, os.SCHED_OTHER, os.sched_param(0))


def _real_time_threads() -> set[int]:
    found = set()
    for thread in (int(task.name) for task in Path("/proc/self/task").glob("*")):
        with suppress(ProcessLookupError):
            if os.sched_getscheduler(thread) == os.SCHED_FIFO:
                found.add(thread)
    return found


def describe_copy(info: dict[str, Any], file: Path) -> dict[str, Any]:
    """The `info` of video that was copied, whose encoder's settings are not known."""
    import av

    with av.open(str(file)) as container:
        pixel_format = container.streams.video[0].codec_context.pix_fmt
    known = {name: value for name, value in info.items() if name not in ("video.g", "video.crf")}
    return known | {"video.pix_fmt": pixel_format}
