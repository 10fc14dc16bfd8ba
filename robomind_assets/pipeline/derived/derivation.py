"""What it takes to derive columns: a name, a version, inputs, outputs, a function and each worker's set-up."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import pyarrow as pa

from robomind_assets.execution.context import StoredEpisode
from robomind_assets.lake.columns import Column
from robomind_assets.lake.frames import Group
from robomind_assets.media.clips import ClipReader
from robomind_assets.model.layout import Layout
from robomind_assets.model.records import DerivedState


class Postponed(Exception):
    """The episode is released without these columns, and every later build tries again."""


@dataclass(frozen=True)
class Workspace:
    """What a function has at hand for one file group. Pictures that it makes wait in `spool` until they are stored."""

    group: Group[StoredEpisode]
    pictures: ClipReader
    spool: IO[bytes]
    prepared: Any


class Output(NamedTuple):
    """One episode's values, a row for each frame, and a short `result` that the ledger keeps."""

    columns: Mapping[Column, pa.Array]
    result: str = ""


@dataclass(frozen=True)
class Derivation(ABC):
    """Columns of `frames` that follow from others. It is pickled to the workers.

    `light` work reads no picture, and needs no workers if there is little of it. `gpu` work needs a GPU.
    """

    name: str
    light: bool = field(default=False, kw_only=True)
    gpu: bool = field(default=False, kw_only=True)

    @abstractmethod
    def version(self, episode: StoredEpisode) -> str:
        """Changes when the episode's values would. Frames that are stored again are derived again in any case."""

    @abstractmethod
    def outputs(self, layout: Layout, vectors: bool) -> Mapping[Column, Sequence[Column]]:
        """Each column that is written, with its inputs. `vectors` says how the table stores signals."""

    @abstractmethod
    def compute(self, episode: StoredEpisode, workspace: Workspace) -> Output:
        """`BadEpisode` rejects the episode, `Postponed` passes over it, and any other error stops the build."""

    def set_up(self) -> object:
        """What `compute` finds in `workspace.prepared`, such as a model. Each worker makes it once."""
        return None

    def definition(self, layout: Layout) -> dict[str, Any]:
        """What the UI shows of how the values are made."""
        return {}

    def state(self, episode: StoredEpisode) -> DerivedState | None:
        """What came of this version for the episode; None if it has not been tried."""
        state = episode.ledger.state_of(self.name)
        return state if state and state["version"] == self.version(episode) else None

    def is_made(self, episode: StoredEpisode) -> bool:
        return (state := self.state(episode)) is not None and state["failure"] is None

    def is_stale(self, episode: StoredEpisode) -> bool:
        return (state := self.state(episode)) is None or state["retry"]
