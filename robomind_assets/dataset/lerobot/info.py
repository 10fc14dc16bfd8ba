"""LeRobot's `meta/info.json`, for importing and exporting: in all the ways that public datasets spell it."""

import math
import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, Field

from robomind_assets.model.layout import Signal, digest

INFO = "meta/info.json"
FILES_PER_CHUNK = 1000
# Where we write data and video files, by the format's version.
PATHS = {
    "v3": (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
    "v2.1": (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
}
TIMESTAMP = "timestamp"
# LeRobot's own columns. Any can be missing: the first two are the warehouse's own, and the others are derived.
POSITIONS = ("episode_index", "frame_index")
BOOKKEEPING = (*POSITIONS, "index", "task_index", TIMESTAMP)
NUMBERS = {
    "bool",
    *(f"float{bits}" for bits in (16, 32, 64)),
    *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)),
}
TEXTS = {"string", "language"}
RATE = "the rate"
LIKE_A_CAMERA = re.compile(r"image|img|video|rgb|depth|cam", re.IGNORECASE)
SMALLEST_PICTURE_SIDE = 16


class Feature(BaseModel):
    dtype: str
    shape: tuple[int | None, ...] | None = None
    names: Any = None
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None

    @property
    def stored_as(self) -> str | None:
        """ "image", "video", or None for a feature that is no camera."""
        spelt = self.dtype.strip().lower().removesuffix("s")
        if spelt == "depth":
            return "video" if self.details.keys() & {"codec", "pix_fmt"} else "image"
        return spelt if spelt in ("image", "video") else None

    @property
    def is_picture(self) -> bool:
        return self.stored_as is not None

    @property
    def details(self) -> dict[str, Any]:
        merged = (self.video_info or {}) | (self.info or {})
        return {key.removeprefix("video."): value for key, value in merged.items() if value is not None}

    @property
    def is_depth(self) -> bool:
        return bool(self.details.get("is_depth_map")) or "depth" in self.dtype.lower()

    def is_unknown_camera(self, name: str) -> bool:
        """Whether it looks like a camera, with a dtype that does not say how to read it."""
        if self.is_picture or self.dtype in NUMBERS | TEXTS:
            return False
        sides = [side for side in self.shape or () if side and side >= SMALLEST_PICTURE_SIDE]
        is_named_so = self.dtype != "audio" and bool(LIKE_A_CAMERA.search(self.dtype) or "image" in name)
        return is_named_so or len(sides) == 2 or "pix_fmt" in self.details

    def signal(self, name: str) -> Signal | None:
        """None for what is neither text nor numbers of one shape."""
        if self.dtype in TEXTS:
            return Signal(name=name, dtype="str", shape=())
        shape = tuple(size or 0 for size in self.shape or ())
        if self.dtype not in NUMBERS or min(shape, default=1) < 1:
            return None
        names = tuple(_flatten(self.names))
        shape = () if shape == (1,) else shape
        return Signal(name=name, dtype=self.dtype, shape=shape, names=names if len(names) == math.prod(shape) else None)

    def in_words(self) -> str | None:
        """What another source's feature of this name must also be. Pictures may be images or video."""
        if self.dtype in ("image", "video"):
            sides = list(self.shape or ())
            sides = sides[1:] if len(sides) == 3 and sides[0] in (1, 3) and sides[2] not in (1, 3) else sides[:2]
            return f"{'depth' if self.is_depth else 'pictures'} of {'x'.join(map(str, sides))}"
        if (signal := self.signal("")) is None:
            return None
        return f"{signal.dtype} of shape {list(signal.shape)}" + (
            f" named {list(signal.names)}" if signal.names else ""
        )


def _flatten(names: Any) -> Iterator[str]:
    if isinstance(names, dict):
        by_position = all(isinstance(name, int) for name in names.values())
        names = sorted(names, key=names.__getitem__) if by_position else list(names.values())
    if isinstance(names, list):
        yield from (name for inner in names for name in _flatten(inner))
    elif names is not None:
        yield str(names)


class Info(BaseModel):
    codebase_version: Annotated[str, Field(pattern=r"^v[23]\.\d+$")]
    fps: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    features: dict[str, Feature]
    robot_type: str | None = None
    total_episodes: Annotated[int, Field(le=10**7)] = 0
    total_frames: int = 0
    chunks_size: Annotated[int, Field(gt=0)] = FILES_PER_CHUNK
    splits: dict[str, Any] | None = None
    data_path: str | None = None
    video_path: str | None = None
    storage_format: str | None = None

    @property
    def version(self) -> str:
        """Changes when an episode would be read differently, and not when one is added."""
        return digest(self.model_dump(include={"fps", "features", "robot_type"}))

    @property
    def file_per_episode(self) -> bool:
        return self.codebase_version.startswith("v2")

    @property
    def videos(self) -> list[str]:
        return [key for key, feature in self.features.items() if feature.stored_as == "video"]

    @property
    def contract(self) -> dict[str, str]:
        words = {name: feature.in_words() for name, feature in self.features.items() if name not in BOOKKEEPING}
        return {RATE: f"{self.fps:g} Hz"} | {name: text for name, text in words.items() if text}

    def split(self, episode: int) -> str | None:
        """None if no episode is held out: LeRobot calls everything `train` unless told otherwise."""
        held_out = {name: span for name, span in (self.splits or {}).items() if name != "train"}
        for name, span in held_out.items():
            start, _, stop = str(span).partition(":")
            if start.isdecimal() and stop.isdecimal() and int(start) <= episode < int(stop):
                return "train" if name.startswith("train") else "val"
        return "train" if held_out else None
