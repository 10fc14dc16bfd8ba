"""A published release, for readers.

The first open reads the tagged tables and keeps what it needs as flat files in the cache: a column is one array over
all the release's frames. Later opens map those files, so they neither load pypaimon nor use memory per worker.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from robomind_assets import storage
from robomind_assets.errors import RobomindError, unknown
from robomind_assets.lake import FORMAT_VERSION, cache, places
from robomind_assets.lake.columns import Size, size_name
from robomind_assets.layout import TASK, Array, Camera, Layout, Signal, digest
from robomind_assets.media.clips import Clip
from robomind_assets.records import RawFile, Record, RejectedEpisode, ReleasedEpisode, ReleaseRow, StatisticsRow

if TYPE_CHECKING:
    from robomind_assets.lake.database import Database
    from robomind_assets.lake.frames import Group


class Pictures(NamedTuple):
    """Where one camera's pictures lie: a span for every frame, and the rest for every episode."""

    spans: Array
    episode_keys: pa.ChunkedArray
    files: pa.ChunkedArray
    tracks: pa.ChunkedArray


class Release:
    """Episodes are addressed by their position in `episodes`; `starts[position]` is where their frames begin."""

    def __init__(self, warehouse: str, dataset: str | None = None, name: str | None = None) -> None:
        """By default the latest release, of the only dataset."""
        dataset = dataset or places.only_dataset(warehouse)
        if not (names := places.release_names(warehouse, dataset)):
            places.built_datasets(warehouse, [dataset])
            raise RobomindError(f"{warehouse} holds no release of {dataset} yet. Run `robomind build`.")
        if name is not None and name not in names:
            raise unknown("release", name, names, f"These are the releases of {dataset}.")
        self.warehouse, self.dataset, self.name = warehouse, dataset, name or names[-1]
        # The tag names manifests that are unique to it, so a rebuilt warehouse never meets a stale cache.
        self._key = digest(FORMAT_VERSION, storage.read_bytes(places.release_tag(warehouse, dataset, self.name)))
        self._mapped: dict[Hashable, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("warehouse", "dataset", "name", "_key")} | {"_mapped": {}}

    def table(self, record: type[Record]) -> pa.Table:
        """One of the record tables, as this release has it."""
        return self._table(record.table, lambda: self.database.tagged(record, self.name))

    @cached_property
    def record(self) -> ReleaseRow:
        return next(ReleaseRow(**row) for row in self.table(ReleaseRow).to_pylist() if row["name"] == self.name)

    @property
    def episodes(self) -> pa.Table:
        return self.table(ReleasedEpisode)

    @property
    def rejected(self) -> pa.Table:
        return self.table(RejectedEpisode)

    @property
    def statistics(self) -> list[StatisticsRow]:
        return [StatisticsRow(**row) for row in self.table(StatisticsRow).to_pylist()]

    @cached_property
    def starts(self) -> Array:
        return np.concatenate([[0], np.cumsum(self.episodes["frame_count"].to_numpy())])

    @cached_property
    def layouts(self) -> tuple[list[Layout], Array]:
        """The distinct layouts, and which of them each episode has."""
        encoded = self.episodes["layout"].combine_chunks().dictionary_encode()
        return [Layout.parse(text) for text in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()

    def layout(self, position: int) -> Layout:
        layouts, which = self.layouts
        return layouts[int(which[position])]

    def rows(self) -> list[ReleasedEpisode]:
        return [ReleasedEpisode(**row) for row in self.episodes.to_pylist()]

    @cached_property
    def database(self) -> "Database":
        from robomind_assets.lake.database import Database

        return Database(self.warehouse, self.dataset)

    def groups(self, episodes: Sequence[ReleasedEpisode]) -> "list[Group[ReleasedEpisode]]":
        """The file groups of some episodes, read from the tables and not from the cache."""
        from robomind_assets.lake.frames import Frames

        return Frames.open(self.database, self.name).groups(episodes)

    def canonical(self, key: str) -> Array:
        """The state or the action of every frame."""
        shape = (len(self.layout(0).recipe.features[key]),)
        return self._column(("canonical", key), "float32", shape, lambda group, each: group.canonical(each)[key])

    def signal(self, signal: Signal) -> Array:
        """A source signal of every frame, cast to its dtype. Rows are zero where an episode has none of this shape."""

        def read(group: "Group[ReleasedEpisode]", episode: ReleasedEpisode) -> Array | None:
            own = episode.streams.signal(signal.name)
            return group.signals(episode, [own])[signal.name] if own and own.shape == signal.shape else None

        return self._column(("signal", signal.name, signal.dtype, signal.shape), signal.dtype, signal.shape, read)

    @cached_property
    def tasks(self) -> tuple[Array, Array]:
        """The rows at which a task begins, and each one's text. Most episodes have one: their instruction."""

        def changing(group: "Group[ReleasedEpisode]", episode: ReleasedEpisode) -> Array | None:
            signal = episode.streams.signal(TASK)
            texts = group.signals(episode, [signal])[TASK] if signal and signal.dtype == "str" else None
            # An instruction that curation has replaced holds for the whole episode.
            return texts if texts is not None and texts[0] == (episode.instruction or "") else None

        def read() -> pa.Table:
            labels = zip(*self.episodes.select(["instruction", "task"]).to_pydict().values(), strict=True)
            begins = dict(zip(self.starts.tolist(), (own or task for own, task in labels), strict=False))
            if any(layout.signal(TASK) for layout in self.layouts[0]):
                for position, texts in self._each_episode(changing):
                    changes = [0, *np.flatnonzero(texts[1:] != texts[:-1]) + 1]
                    begins |= {int(self.starts[position] + frame): str(texts[frame]) for frame in changes}
            return pa.table({"row": list(begins), "task": list(begins.values())}).sort_by("row")

        table = self._table("tasks", read)
        # Arrow hands equal strings over as one object, so this grows with the episodes by a pointer each.
        return table["row"].to_numpy(), table["task"].to_numpy()

    def clip(self, position: int, key: str, rendition: Size | None = None) -> Clip:
        """One camera of one episode, which must have it."""
        located = self.pictures(key, rendition)
        camera: Any = self.layout(position).camera(key)
        file = located.files[position].as_py()
        # A file of the warehouse is cached by its path inside it, so that the warehouse can move.
        linked = file.startswith("/") or storage.is_remote(file)
        return Clip(
            located.episode_keys[position].as_py(),
            camera.rendition(rendition) if rendition else camera,
            file if linked else f"{self.warehouse}/{file}",
            located.spans[self.starts[position] : self.starts[position + 1]],
            linked,
            located.tracks[position].as_py(),
        )

    def relinked(self, clip: Clip) -> Clip:
        """A linked clip at the place where the latest build saw its source."""
        if "moves" not in self._mapped:
            now = {raw.episode_key: raw.path for raw in self.database.rows(RawFile)}
            then = zip(*self.episodes.select(["episode_key", "linked_path"]).to_pydict().values(), strict=True)
            self._mapped["moves"] = {key: (old, now[key]) for key, old in then if old and now.get(key, old) != old}
        old, new = self._mapped["moves"].get(clip.episode_key, ("", ""))
        return replace(clip, file=new + clip.file.removeprefix(old))

    def pictures(self, key: str, rendition: Size | None = None) -> Pictures:
        if (key, rendition) in self._mapped:
            return self._mapped[key, rendition]  # type: ignore[no-any-return]
        files: dict[str, dict[str, str | bytes]] = {}

        def locate(group: "Group[ReleasedEpisode]", episode: ReleasedEpisode) -> Array | None:
            camera: Camera | None = episode.streams.camera(key)
            if camera is None or (rendition and size_name(rendition) not in episode.renditions):
                return None
            clip = group.clip(episode, camera, rendition)
            file = clip.file if clip.linked else clip.file.removeprefix(f"{self.warehouse}/")
            files[episode.episode_key] = {"file": file, "track": clip.stored_track}
            return clip.spans

        def list_files() -> pa.Table:
            if not files:
                list(self._each_episode(locate))
            rows = [files.get(each, {}) for each in self.episodes["episode_key"].to_pylist()]
            return pa.Table.from_pylist(rows, pa.schema({"file": pa.string(), "track": pa.large_binary()}))

        spans = self._column(("spans", key, rendition), "int64", (3,), locate)
        listed = self._table(f"{digest('pictures', key, rendition)}-places", list_files)
        self._mapped[key, rendition] = Pictures(spans, self.episodes["episode_key"], listed["file"], listed["track"])
        return self.pictures(key, rendition)

    def _table(self, name: str, read: Callable[[], pa.Table]) -> pa.Table:
        def write(path: Path) -> None:
            table = read().combine_chunks()
            with pa.ipc.new_file(str(path), table.schema) as writer:
                writer.write_table(table)

        if name not in self._mapped:
            path = cache.file(self._key, f"{name}.arrow", write)
            with pa.memory_map(str(path)) as mapped:
                self._mapped[name] = pa.ipc.open_file(mapped).read_all()
        return self._mapped[name]

    def _column(self, identity: tuple[object, ...], dtype: str, shape: tuple[int, ...], read: "_Read") -> Array:
        def write(path: Path) -> None:
            values: Any = self._each_episode(read)
            kind = np.dtype(dtype)
            if kind.kind == "U":  # Text needs the longest value's width.
                values = list(values)
                kind = np.result_type("U1", *{each.dtype for _, each in values})
            header = {"descr": kind.str, "fortran_order": False, "shape": (int(self.starts[-1]), *shape)}
            row_bytes = kind.itemsize * int(np.prod(shape))
            with path.open("wb") as file:
                np.lib.format.write_array_header_1_0(file, header)
                base = file.tell()
                for position, rows in values:
                    file.seek(base + int(self.starts[position]) * row_bytes)
                    file.write(rows.astype(kind, copy=False).tobytes())
                file.truncate(base + int(self.starts[-1]) * row_bytes)

        if identity not in self._mapped:
            path = cache.file(self._key, f"{digest(*identity)}.npy", write)
            # A plain view indexes several times faster than np.memmap does.
            self._mapped[identity] = np.asarray(np.load(path, mmap_mode="r"))
        return np.asarray(self._mapped[identity])

    @cached_property
    def _all_groups(self) -> "list[Group[ReleasedEpisode]]":
        return self.groups(self.rows())

    def _each_episode(self, read: "_Read") -> Iterator[tuple[int, Array]]:
        positions = {key: position for position, key in enumerate(self.episodes["episode_key"].to_pylist())}

        def read_group(group: "Group[ReleasedEpisode]") -> list[tuple[int, Array | None]]:
            try:
                return [(positions[each.episode_key], read(group, each)) for each in group.episodes]
            finally:
                group.forget()

        with ThreadPoolExecutor(16 if storage.is_remote(self.warehouse) else 2) as threads:
            for episodes in threads.map(read_group, self._all_groups):
                yield from ((position, values) for position, values in episodes if values is not None)


if TYPE_CHECKING:
    _Read = Callable[[Group[ReleasedEpisode], ReleasedEpisode], Array | None]
