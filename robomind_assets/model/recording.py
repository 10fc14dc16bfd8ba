"""An episode as arrays and pictures, and the class that users derive from to read a format of their own."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

# What a stream's every sample is stored under, when the frames take only some of them.
FULL_RATE = "full_rate/"
# Signals of an episode whose streams were aligned by time.
FRAME_TIME = "alignment/time_ns"
SKEW = "alignment/skew_ns"
AFTER_DROPOUT = "alignment/after_dropout"


class Samples(Protocol):
    """A list, or an array of NumPy, h5py or zarr. One that has a `shape` is read by slices, and only when needed."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class Recording:
    """One episode. Without `times`, every stream has one sample for each frame.

    Attributes:
        signals: Numbers by name, with time along the first axis. They are stored at their own precision.
        cameras: Pictures by name: JPEG or PNG bytes, which are stored as they are, or uint8 RGB arrays.
        depth: Depth pictures by name: PNG bytes or two-dimensional arrays, in millimetres or metres.
        state: The signals to join into the state, unless the settings name others.
        action: The same for the action, or "next_state".
        names: The names of a signal's components.
        times: When each sample of each stream was taken, as float seconds or integer nanoseconds. With these the
            streams are aligned by time, and a NaN in a signal stands for no sample.
        fps: Frames per second. With `times` it is measured.
        instruction: What the robot was asked to do.
        success: False keeps the episode out of training by default.
        robot: A name for the robot.
        arrays: Numbers that belong to the whole episode, such as a calibration.
        swapped: The cameras whose JPEGs or PNGs show red and blue swapped in a viewer.
        sources: What the source calls a camera, if not by its name. A change stores the episode again.
        skipped: What the source holds and this leaves out, for `robomind inspect` to list.
    """

    signals: Mapping[str, Samples]
    cameras: Mapping[str, Samples] = field(default_factory=dict)
    depth: Mapping[str, Samples] = field(default_factory=dict)
    state: str | Sequence[str] = ()
    action: str | Sequence[str] = ()
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    times: Mapping[str, Samples] = field(default_factory=dict)
    fps: float | None = None
    instruction: str | None = None
    success: bool = True
    robot: str = "custom"
    arrays: Mapping[str, Samples] = field(default_factory=dict)
    swapped: Collection[str] = ()
    sources: Mapping[str, str] = field(default_factory=dict)
    skipped: Collection[str] = ()


@dataclass(frozen=True)
class Entry:
    """One episode in a format's list.

    Attributes:
        name: Tells it from the others under the same path.
        task: By default, the name of the path's folder.
        split: "train" or "val". None leaves it to `validation_fraction`.
        files: The files that hold it, relative to the path. It is read again only when one of these changes, or by
            default when any file under the path does.
    """

    name: str
    task: str | None = None
    split: str | None = None
    files: Sequence[str] = ()


class Format(ABC):
    """A source format of your own. Name the class in robomind.toml: `format = "module:Class"`.

    Raise `version` when a change to the code changes what is read. An error in `read` rejects that episode alone.
    """

    version: str = "1"

    @abstractmethod
    def episodes(self, path: str) -> Iterable[str | Entry]:
        """The episodes under one `path` of the dataset. Every build calls this, so it should read little."""

    @abstractmethod
    def read(self, path: str, name: str) -> Recording:
        """One of those episodes. It is called in worker processes, at least twice for a new episode."""
