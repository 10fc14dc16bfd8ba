"""The contract between a source format and the stages."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np

from robomind_assets.model.errors import UnreadableEpisode
from robomind_assets.model.layout import Array, Episode, Layout, Signal
from robomind_assets.model.records import RawFile, Step
from robomind_assets.settings import DatasetSettings
from robomind_assets.storage.outages import raise_if_outage

MAX_FRAMES = 1_000_000
MAX_SIGNAL_BYTES = 64 * 2**20
# Wider signals, such as tactile arrays, would be slow to read and add nothing to a recording's identity.
WIDEST_IDENTIFYING_SIGNAL = 256


@dataclass(frozen=True)
class Listing:
    """The files under one root. With `dataset` set, the user has said that they all belong to it."""

    root: str
    files: Sequence[str]
    datasets: Mapping[str, DatasetSettings]
    dataset: str | None = None


@dataclass(frozen=True)
class Found:
    """Part of a dataset. Finding it is cheap; `raw_files` takes the fingerprints, once the dataset is built.

    Where that reads or fetches files, `watched` names those that the sensor should look at instead.
    `taken` are its HDF5 files and archives. No later format sees them, and any that none takes is reported.
    """

    dataset: str
    raw_files: Callable[[], Iterable[RawFile]]
    watched: Sequence[str] | None = field(default=None, kw_only=True)
    taken: Collection[str] = field(default=(), kw_only=True)


@dataclass(frozen=True)
class Description:
    """What an episode's own files say. It is kept until they change. For `signals_digest`, see the function."""

    layout: Layout
    frame_count: int
    fps: float | None = None
    instruction: str | None = None
    signals_digest: str = ""
    success: bool = True


@dataclass(frozen=True)
class Labels:
    """What paths and sidecars say of an episode. A split of None leaves the choice to `validation_fraction`."""

    task: str
    split: str | None = None
    success: bool = True
    failure_reason: str | None = None
    instruction: str | None = None
    description: str | None = None
    steps: list[Step] = field(default_factory=list)


class Source(Protocol):
    """A source format: a module with these functions, named in `formats.FORMATS`.

    Any of them raises `BadEpisode` for a fault of one episode, and `RobomindError` for one that must stop the run.
    """

    # Signals that only number rows across episodes, and so change when another episode is deleted.
    ROW_NUMBERS: tuple[str, ...]

    def find(self, listing: Listing) -> Iterator[Found]:
        """The datasets of this format among the files."""

    def check(self, files: Sequence[RawFile], stored: Layout | None, settings: DatasetSettings) -> None:
        """Refuse files or settings that cannot be right for a dataset like `stored`, before anything is written."""

    def describe(self, raw: RawFile, settings: DatasetSettings) -> Description:
        """Open and validate one episode, without reading its pictures. Runs in a worker."""

    def interpret(self, found: Description, settings: DatasetSettings) -> Description:
        """Apply what settings may correct without a new read: the recipe, the colour order and the rate."""

    def labeller(self, settings: DatasetSettings) -> Callable[[RawFile], Labels]:
        """A function that labels episodes, reading each sidecar once."""

    def read(
        self, raw: RawFile, layout: Layout, frame_count: int, settings: DatasetSettings
    ) -> AbstractContextManager[Episode]:
        """The episode's data. Leaving the context fails if the files changed meanwhile. Runs in a worker."""


@dataclass(frozen=True)
class Survey:
    """What a source holds, with either `settings` to start from or the `obstacle` that no settings overcome."""

    tree: list[str]
    settings: str | None = None
    obstacle: str | None = None


@runtime_checkable
class Surveyor(Protocol):
    """A format whose sources hold more than is read of them. `robomind inspect` shows the choice."""

    def survey(self, raw: RawFile, dataset: str, settings: DatasetSettings) -> Survey: ...


def identifying_signals(layout: Layout) -> list[Signal]:
    """The measurements among the signals. Integers may be counters, which tools renumber."""
    return [
        signal for signal in layout.signals if "float" in signal.dtype and signal.width <= WIDEST_IDENTIFYING_SIGNAL
    ]


def signals_digest(frame_count: int, signals: Mapping[str, Array]) -> str:
    """Of the values of `identifying_signals`. Two files of one recording have the same."""
    digest = hashlib.sha256(str(frame_count).encode())
    for name in sorted(signals):
        digest.update(np.ascontiguousarray(signals[name], np.float64))
    return digest.hexdigest()[:32]


def refuse_unreadable(file: str, error: Exception) -> None:
    """Raise if an error comes from the disk or the network, and so says nothing of the file's content."""
    raise_if_outage(error)
    if getattr(error, "errno", None) or "AWS Error" in str(error) or isinstance(error, FileNotFoundError):
        cause = str(error).strip().rstrip(".")
        raise UnreadableEpisode(f"{file} cannot be read: {cause}. Restore it, or check its permissions.") from error


def dataset_name(folder: str) -> str:
    """A folder's name as a dataset's, which is also a Paimon database and a Dagster partition."""
    return re.sub(r"[^\w-]", "_", folder).lstrip("-")[:120] or "dataset"
