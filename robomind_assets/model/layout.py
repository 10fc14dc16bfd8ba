"""What an episode holds, in terms that no source format owns. Sources describe it, the lake stores it."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from robomind_assets.model.errors import BadEpisode

type Array = NDArray[Any]

ACTION = "action"
STATE = "observation.state"
# The signal that holds each frame's task, in an episode whose task changes.
TASK = "task"

# The channel order of the arrays that the recorder held, and then wrote as they were or passed to `cv2.imencode`.
# OpenCV takes every array for BGR, so "rgb" JPEGs look swapped in any viewer. "standard" pictures look right.
type ColourOrder = Literal["rgb", "bgr", "standard"]
# How a picture gets another shape: distorted, centred on black, or cut to its middle.
type Fit = Literal["stretch", "pad", "crop"]
# A rendition's height and width, and then its fit unless that is "stretch".
type FittedSize = tuple[int, int] | tuple[int, int, Literal["pad", "crop"]]
type Side = Literal["left", "right"]
type RecordedRotation = Literal["euler", "quaternion", "quaternion_wxyz", "axis_angle", "6d"]
type CameraSlot = Literal["base", "left_wrist", "right_wrist"]
CAMERA_SLOTS: tuple[CameraSlot, ...] = ("base", "left_wrist", "right_wrist")


def fitted(size: tuple[int, int], fit: Fit) -> FittedSize:
    return size if fit == "stretch" else (*size, fit)


def fit_of(size: FittedSize) -> Fit:
    return size[2] if len(size) == 3 else "stretch"


def digest(*parts: object) -> str:
    """A short, stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def key_safe(name: str) -> str:
    """A camera's name as it stands in its key."""
    return name.replace("/", "_").replace(".", "_")


def unqualified(source: str) -> str:
    """A camera's source as settings name it, without a remark such as " (flipped)"."""
    return source.partition(" (")[0]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def but(self, **changes: object) -> Self:
        return type(self)(**{name: getattr(self, name) for name in type(self).model_fields} | changes)


class Signal(Frozen):
    """A stream of numbers or text. `shape` is that of one sample, `()` for a scalar.

    In a release, a layout also lists the columns that the settings derive. `derived` is the version of such a one,
    and `per_episode` says that all frames share its value.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    names: tuple[str, ...] | None = None
    derived: str = ""
    per_episode: bool = False

    @property
    def is_episode_vector(self) -> bool:
        """These are stored once for each episode, and have no statistics."""
        return self.per_episode and bool(self.shape)

    @property
    def width(self) -> int:
        return int(np.prod(self.shape, dtype=np.int64))


class Quantisation(Frozen):
    """How the 12-bit codes of a depth video span `near` to `far` metres. The defaults are LeRobot's."""

    near: float = 0.01
    far: float = 10.0
    shift: float = 3.5
    log: bool = True

    @classmethod
    def declared(cls, info: Mapping[str, Any]) -> Self:
        """From the `info` of a LeRobot feature, whose keys come with and without their prefix."""
        names = {"depth_min": "near", "depth_max": "far", "shift": "shift", "use_log": "log"}
        given = {key.removeprefix("video."): value for key, value in info.items() if value is not None}
        return cls(**{ours: given[name] for name, ours in names.items() if name in given})


class Camera(Frozen):
    """A stream of pictures. `key` is its name in samples, `source` its name in the source.

    With an `encoding` of "video" each payload is a packet, which decodes only through its clip.
    Raw pixels are rows of interleaved channels unless `channels_first`. Raw depth is uint8 or little-endian uint16
    unless `pixel_dtype` names another NumPy type. Compact video has the camera that it was made from as its `original`.
    """

    key: str
    source: str
    kind: Literal["colour", "depth"]
    height: int
    width: int
    encoding: str
    colour_order: ColourOrder = "standard"
    linkable: bool = False
    quantisation: Quantisation | None = None
    millimetres_per_unit: int = 1
    channels_first: bool = False
    pixel_dtype: str | None = None
    original: Camera | None = None

    @property
    def name(self) -> str:
        return re.sub(r"^observation\.([^.]+\.)?", "", self.key)

    @property
    def is_video(self) -> bool:
        return self.encoding == "video"

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def usable(self) -> bool:
        """Depth that is no picture is kept as bytes, but cannot be trained on."""
        return self.encoding != "unknown"

    @property
    def recorded_order(self) -> ColourOrder:
        """That of the source's pictures, which compacting does not change."""
        return (self.original or self).colour_order

    @property
    def opposite_order(self) -> ColourOrder:
        """The order that would swap red and blue. "standard" is "rgb" for raw pixels and "bgr" for the rest."""
        if self.original:
            return self.original.opposite_order
        standard = "rgb" if self.encoding in ("raw", "packed") else "bgr"
        return "bgr" if (standard if self.colour_order == "standard" else self.colour_order) == "rgb" else "rgb"

    def rendition(self, size: FittedSize) -> Camera:
        """This camera's stored copy at another size: standard JPEGs in true colour."""
        return _rendition(self.key, self.source, size[:2])


@lru_cache(maxsize=1024)
def _rendition(key: str, source: str, size: tuple[int, int]) -> Camera:
    return Camera(key=key, source=source, kind="colour", height=size[0], width=size[1], encoding="jpeg")


class Slice(NamedTuple):
    """A signal's name, or some of its components, written as in `puppet/end_effector[0:3]` or `joints[6]`."""

    signal: str
    start: int = 0
    stop: int | None = None

    @staticmethod
    @lru_cache(maxsize=1024)
    def parse(text: str) -> Slice:
        if not (match := re.fullmatch(r"(.+)\[(?:(\d+)|(\d*):(\d*))\]", text)):
            return Slice(text)
        signal, only, start, stop = match.groups()
        if only:
            return Slice(signal, int(only), int(only) + 1)
        return Slice(signal, int(start or 0), int(stop) if stop else None)

    def positions(self, width: int) -> list[int]:
        """Those that a signal of this width has."""
        return list(range(width)[self.start : self.stop])


class Arm(Frozen):
    """Which components of the state and the action, by name, are one arm's joints and its gripper or hand.

    `gripper_range` is the gripper's value when open and when closed. `pose` is the slice of a signal that holds the end
    effector's position and `rotation`, and `action_pose` the commanded one, if that is recorded.
    """

    side: Side
    joints: tuple[str, ...] = ()
    gripper: tuple[str, ...] = ()
    gripper_range: tuple[float, float] | None = None
    pose: str | None = None
    action_pose: str | None = None
    rotation: RecordedRotation = "euler"


class Recipe(Frozen):
    """How the canonical float32 state and action come from an episode's signals, or from slices of them."""

    state: tuple[str, ...]
    action: tuple[str, ...]
    next_state: bool = False
    state_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()

    @cached_property
    def version(self) -> str:
        """Changes when the numbers would; renaming a component recomputes nothing."""
        return digest("concatenate@1", self.state, self.action, self.next_state)

    @property
    def signals(self) -> tuple[str, ...]:
        return self.signals_of(STATE, ACTION)

    def signals_of(self, *keys: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(part.signal for key in keys for part in self.slices(key)))

    def slices(self, key: str) -> list[Slice]:
        return list(map(Slice.parse, self.state if key == STATE else self.action))

    @property
    def features(self) -> dict[str, tuple[str, ...]]:
        """The component names of each canonical feature that this recipe makes."""
        return {key: names for key, names in ((STATE, self.state_names), (ACTION, self.action_names)) if names}

    def apply(self, signals: Mapping[str, Array]) -> dict[str, Array]:
        made = {key: _join(signals, names) for key, names in ((STATE, self.state), (ACTION, self.action)) if names}
        if self.next_state:
            made[ACTION] = np.concatenate([made[ACTION][1:], made[ACTION][-1:]])
        return made


def _join(signals: Mapping[str, Array], names: tuple[str, ...]) -> Array:
    parts = []
    for name in names:
        signal, start, stop = Slice.parse(name)
        values = signals[signal].reshape(len(signals[signal]), -1)[:, start:stop]
        with np.errstate(over="ignore"):
            parts.append(values.astype(np.float32))
        if not np.isfinite(parts[-1]).all():
            frame, component = np.argwhere(~np.isfinite(parts[-1]))[0]
            value = values[frame, component]
            raise BadEpisode(
                f"{name} holds {'NaN' if np.isnan(value) else value} at frame {frame}, component {component}, "
                "and training needs a finite float32 there. Repair the value if you want the episode."
            )
    return np.concatenate(parts, axis=1)


class Clock(Frozen):
    """The signal that holds each frame's time."""

    signal: str
    seconds_per_tick: float


class Layout(Frozen):
    """An episode's streams. Most episodes of a dataset share one layout.

    `signals` have one sample per frame. `arrays` have a length of their own and belong to the whole episode.
    `contract` is what the source declares of its rate and features, in words, for later sources to be held to.
    `fps_assumed` says that neither the source nor the settings state the rate, so it is a robot's usual one.
    `camera_slots` pairs each slot of a mixture with the names of the cameras that can fill it, best first.
    """

    robot: str
    signals: tuple[Signal, ...]
    cameras: tuple[Camera, ...]
    arrays: tuple[Signal, ...] = ()
    recipe: Recipe = Recipe(state=(), action=())
    clock: Clock | None = None
    alignment: str | None = None
    skipped: tuple[str, ...] = ()
    contract: tuple[tuple[str, str], ...] = ()
    fps_assumed: bool = False
    arms: tuple[Arm, ...] = ()
    camera_slots: tuple[tuple[CameraSlot, tuple[str, ...]], ...] = ()

    @staticmethod
    @lru_cache(maxsize=1024)
    def parse(text: str) -> Layout:
        return Layout.model_validate_json(text)

    @cached_property
    def text(self) -> str:
        return self.model_dump_json(exclude_defaults=True)

    @cached_property
    def storage_version(self) -> str:
        """Changes when the stored frames would. The recipe and the colour order are applied later, so not those."""
        streams = [
            (signal.name, signal.dtype, signal.shape) for signal in self.signals + self.arrays if not signal.derived
        ]
        return digest(streams, [(camera.key, camera.source) for camera in self.cameras], self.alignment)

    @cached_property
    def derived_signals(self) -> tuple[Signal, ...]:
        return tuple(signal for signal in self.signals if signal.derived)

    @cached_property
    def measured_signals(self) -> list[Signal]:
        """The derived signals that have statistics."""
        return [signal for signal in self.derived_signals if signal.dtype != "str" and not signal.is_episode_vector]

    @cached_property
    def without_derived(self) -> Layout:
        return self.but(signals=tuple(signal for signal in self.signals if not signal.derived))

    @property
    def colour_cameras(self) -> list[Camera]:
        return [camera for camera in self.cameras if camera.kind == "colour"]

    def camera(self, key: str) -> Camera | None:
        return next((camera for camera in self.cameras if camera.key == key), None)

    def signal(self, name: str) -> Signal | None:
        return next((signal for signal in self.signals if signal.name == name), None)

    def sources(self, key: str) -> list[tuple[str, int]]:
        """The signal, and the position in it, of each component of the state or the action."""
        widths = {signal.name: signal.width for signal in self.signals}
        return [(part.signal, at) for part in self.recipe.slices(key) for at in part.positions(widths[part.signal])]


class Payload(NamedTuple):
    """One picture's bytes, and where they lie if they are one plain run in a file."""

    data: bytes | memoryview
    offset: int | None = None


@dataclass(frozen=True)
class PictureStream:
    """One camera's payloads, a frame each, read as they are consumed. None is a frame without a picture.

    Video also has a `track`, which says how its packets decode.
    """

    file: str
    payloads: Iterable[Payload | None]
    track: bytes = b""


@dataclass(frozen=True)
class Episode:
    """What every source yields. The mappings are keyed by `Signal.name` and `Camera.key`."""

    signals: Mapping[str, Array]
    arrays: Mapping[str, Array]
    pictures: Mapping[str, PictureStream]
