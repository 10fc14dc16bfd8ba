"""The columns of a release that readers map from the cache: each is one array over all the release's frames."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
import pyarrow as pa

from robomind_assets.lake.columns import size_name
from robomind_assets.media.clips import Clip
from robomind_assets.model.layout import Array, FittedSize, Signal, digest
from robomind_assets.model.records import ReleasedEpisode

if TYPE_CHECKING:
    from robomind_assets.lake.frames import Group

# Takes an episode's position in the release and what was read of it. Episodes come in any order.
Add: TypeAlias = Callable[[int, Any], None]

PLACES = pa.schema({"file": pa.string(), "track": pa.large_binary()})


class Column(Hashable, Protocol):
    @property
    def files(self) -> Sequence[str]:
        """Its names in the cache, the array's first."""

    def read(self, group: "Group[ReleasedEpisode]", episode: ReleasedEpisode) -> object:
        """None if the episode does not have it."""

    def writing(self, paths: Sequence[Path], starts: Array) -> AbstractContextManager[Add]: ...


@dataclass(frozen=True)
class Canonical:
    """The state or the action."""

    key: str
    width: int

    @property
    def files(self) -> Sequence[str]:
        return [f"{digest('canonical', self.key)}.npy"]

    def read(self, group: "Group[ReleasedEpisode]", episode: ReleasedEpisode) -> Array:
        return group.canonical(episode)[self.key]

    def writing(self, paths: Sequence[Path], starts: Array) -> AbstractContextManager[Add]:
        return _writing_array(paths[0], starts, np.dtype(np.float32), (self.width,))


@dataclass(frozen=True)
class SourceSignal:
    """A signal, cast to its dtype. Rows are zero where an episode has none of this shape.

    One that is `per_episode` has a row for each episode, and not for each frame.
    """

    signal: Signal

    @property
    def files(self) -> Sequence[str]:
        return [f"{digest('signal', self.signal.name, self.signal.dtype, self.signal.shape)}.npy"]

    def read(self, group: "Group[ReleasedEpisode]", episode: ReleasedEpisode) -> Array | None:
        own = episode.streams.signal(self.signal.name)
        if own is None or own.shape != self.signal.shape:
            return None
        return group.signals(episode, [own])[own.name][: 1 if own.per_episode else None]

    def writing(self, paths: Sequence[Path], starts: Array) -> AbstractContextManager[Add]:
        starts = np.arange(len(starts)) if self.signal.per_episode else starts
        if self.signal.dtype == "str":
            return _writing_text(paths[0], starts, self.signal.shape)
        return _writing_array(paths[0], starts, np.dtype(self.signal.dtype), self.signal.shape)


@dataclass(frozen=True)
class Pictures:
    """Where a camera's pictures lie: a span for every frame, and in a second file `PLACES` for every episode."""

    warehouse: str
    key: str
    rendition: FittedSize | None

    @property
    def files(self) -> Sequence[str]:
        which = self.key, self.rendition
        return [f"{digest('spans', *which)}.npy", f"{digest('pictures', *which)}-places.arrow"]

    def read(self, group: "Group[ReleasedEpisode]", episode: ReleasedEpisode) -> Clip | None:
        camera = episode.streams.camera(self.key)
        if camera is None or (self.rendition and size_name(self.rendition) not in episode.renditions):
            return None
        return group.clip(episode, camera, self.rendition)

    @contextmanager
    def writing(self, paths: Sequence[Path], starts: Array) -> Iterator[Add]:
        places: list[dict[str, str | bytes]] = [{}] * (len(starts) - 1)

        def add(position: int, clip: Clip) -> None:
            # A file of the warehouse is cached by its path inside it, so that the warehouse can move.
            file = clip.file if clip.linked else clip.file.removeprefix(f"{self.warehouse}/")
            places[position] = {"file": file, "track": clip.stored_track}
            add_spans(position, clip.spans)

        with _writing_array(paths[0], starts, np.dtype(np.int64), (3,)) as add_spans:
            yield add
        write_table(paths[1], pa.Table.from_pylist(places, PLACES))


def write_table(path: Path, table: pa.Table) -> None:
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table.combine_chunks())


def map_table(path: Path) -> pa.Table:
    with pa.memory_map(str(path)) as mapped:
        return pa.ipc.open_file(mapped).read_all()


def map_array(path: Path) -> Array:
    # A plain view indexes several times faster than np.memmap does.
    return np.asarray(np.load(path, mmap_mode="r"))


@contextmanager
def _writing_array(path: Path, starts: Array, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Iterator[Add]:
    """Through plain writes: on a full disk, a write to a mapped file would kill the process."""
    frames, row_bytes = int(starts[-1]), dtype.itemsize * int(np.prod(shape))

    def add(position: int, rows: Array) -> None:
        file.seek(base + int(starts[position]) * row_bytes)
        file.write(rows.astype(dtype, copy=False).tobytes())

    with path.open("wb") as file:
        header = {"descr": dtype.str, "fortran_order": False, "shape": (frames, *shape)}
        np.lib.format.write_array_header_1_0(file, header)
        base = file.tell()
        yield add
        file.truncate(base + frames * row_bytes)


@contextmanager
def _writing_text(path: Path, starts: Array, shape: tuple[int, ...]) -> Iterator[Add]:
    """Text waits until the longest value's width is known."""
    texts: dict[int, Array] = {}
    yield texts.__setitem__
    with _writing_array(path, starts, np.result_type("U1", *{text.dtype for text in texts.values()}), shape) as add:
        for position, rows in texts.items():
            add(position, rows)
