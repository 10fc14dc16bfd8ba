"""The columns of a release that readers map from the cache: each is one array over all the release's frames."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from robomind_assets.lake import columns
from robomind_assets.model.layout import Array, FittedSize, Signal, digest
from robomind_assets.model.records import ReleasedEpisode

if TYPE_CHECKING:
    from robomind_assets.lake.frames import Frames, Group

# Takes an episode's position in the release and what was read of it. Episodes come in any order.
type Add = Callable[[int, Any], None]
# Gives back what was added for the episode at a position.
type Get = Callable[[int], Any]

PLACES = pa.schema({"file": pa.string(), "track": pa.large_binary()})


class Column(Hashable, Protocol):
    @property
    def files(self) -> Sequence[str]:
        """Its names in the cache, the array's first."""

    def stored_in(self, frames: Frames, episode: ReleasedEpisode) -> list[columns.Column]:
        """Every column of `frames` that `read` may use. There are none if the episode does not have it."""

    def read(self, group: Group[ReleasedEpisode], episode: ReleasedEpisode) -> Any:
        """Of an episode that has it."""

    def writing(self, paths: Sequence[Path], starts: Array) -> AbstractContextManager[Add]: ...

    def reading(self, paths: Sequence[Path], starts: Array) -> Get: ...


@dataclass(frozen=True)
class Canonical:
    """The state or the action."""

    key: str
    width: int

    @property
    def files(self) -> Sequence[str]:
        return [f"{digest('canonical', self.key)}.npy"]

    def stored_in(self, frames: Frames, episode: ReleasedEpisode) -> list[columns.Column]:
        return [columns.canonical(self.key)]

    def read(self, group: Group[ReleasedEpisode], episode: ReleasedEpisode) -> Array:
        return group.canonical(episode)[self.key]

    def writing(self, paths: Sequence[Path], starts: Array) -> AbstractContextManager[Add]:
        return _writing_array(paths[0], starts, np.dtype(np.float32), (self.width,))

    def reading(self, paths: Sequence[Path], starts: Array) -> Get:
        return _reading_array(paths[0], starts)


@dataclass(frozen=True)
class SourceSignal:
    """A signal, cast to its dtype. Rows are zero where an episode has none of this shape.

    One that is `per_episode` has a row for each episode, and not for each frame.
    """

    signal: Signal

    @property
    def files(self) -> Sequence[str]:
        signal = self.signal
        return [f"{digest('signal', signal.name, signal.dtype, signal.shape, signal.per_episode)}.npy"]

    def stored_in(self, frames: Frames, episode: ReleasedEpisode) -> list[columns.Column]:
        own = episode.streams.signal(self.signal.name)
        return [columns.signal(own, frames.vectors)] if own and own.shape == self.signal.shape else []

    def read(self, group: Group[ReleasedEpisode], episode: ReleasedEpisode) -> Array:
        (own,) = (signal for signal in episode.streams.signals if signal.name == self.signal.name)
        return group.signals(episode, [own])[own.name][: 1 if self.signal.per_episode else None]

    def writing(self, paths: Sequence[Path], starts: Array) -> AbstractContextManager[Add]:
        if self.signal.dtype == "str":
            return _writing_text(paths[0], self._rows(starts), self.signal.shape)
        return _writing_array(paths[0], self._rows(starts), np.dtype(self.signal.dtype), self.signal.shape)

    def reading(self, paths: Sequence[Path], starts: Array) -> Get:
        return _reading_array(paths[0], self._rows(starts))

    def _rows(self, starts: Array) -> Array:
        return np.arange(len(starts)) if self.signal.per_episode else starts


class _ClipPlace(NamedTuple):
    file: str
    track: bytes
    spans: Array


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

    def stored_in(self, frames: Frames, episode: ReleasedEpisode) -> list[columns.Column]:
        camera, size = episode.streams.camera(self.key), self.rendition
        if camera is None or (size and columns.size_name(size) not in episode.renditions):
            return []
        stored = [columns.picture(camera, size), columns.checksum(camera, size)]
        return stored if size else [*stored, columns.link(camera), columns.track(camera)]

    def read(self, group: Group[ReleasedEpisode], episode: ReleasedEpisode) -> _ClipPlace:
        (camera,) = (camera for camera in episode.streams.cameras if camera.key == self.key)
        clip = group.clip(episode, camera, self.rendition)
        # A file of the warehouse is cached by its path inside it, so that the warehouse can move.
        file = clip.file if clip.linked else clip.file.removeprefix(f"{self.warehouse}/")
        return _ClipPlace(file, clip.stored_track, clip.spans)

    @contextmanager
    def writing(self, paths: Sequence[Path], starts: Array) -> Iterator[Add]:
        places: list[dict[str, str | bytes]] = [{}] * (len(starts) - 1)

        def add(position: int, place: _ClipPlace) -> None:
            places[position] = {"file": place.file, "track": place.track}
            add_spans(position, place.spans)

        with _writing_array(paths[0], starts, np.dtype(np.int64), (3,)) as add_spans:
            yield add
        write_table(paths[1], pa.Table.from_pylist(places, PLACES))

    def reading(self, paths: Sequence[Path], starts: Array) -> Get:
        spans, (files, tracks) = _reading_array(paths[0], starts), map_table(paths[1]).columns
        return lambda position: _ClipPlace(files[position].as_py(), tracks[position].as_py(), spans(position))


def write_table(path: Path, table: pa.Table) -> None:
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table.combine_chunks())


def map_table(path: Path) -> pa.Table:
    with pa.memory_map(str(path)) as mapped:
        return pa.ipc.open_file(mapped).read_all()


def map_array(path: Path) -> Array:
    # A plain view indexes several times faster than np.memmap does.
    return np.asarray(np.load(path, mmap_mode="r"))


def _reading_array(path: Path, starts: Array) -> Get:
    values = map_array(path)
    return lambda position: values[starts.item(position) : starts.item(position + 1)]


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
