"""A published release, for readers.

The first open reads the tagged tables and keeps what it needs as flat files in the cache. Later opens map those files,
so they neither load pypaimon nor use memory per worker.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from robomind_assets import storage
from robomind_assets.lake import FORMAT_VERSION
from robomind_assets.lake import paths as places
from robomind_assets.lake.read import cache, index, reuse
from robomind_assets.lake.schemas import records_in, schema_of
from robomind_assets.media.clips import Clip
from robomind_assets.model.errors import RobomindError, unknown
from robomind_assets.model.layout import ACTION, STATE, TASK, Array, Camera, FittedSize, Layout, Signal, digest
from robomind_assets.model.records import RawFile, Record, RejectedEpisode, ReleasedEpisode, ReleaseRow, StatisticsRow

if TYPE_CHECKING:
    from robomind_assets.lake.database import Database
    from robomind_assets.lake.frames import Group


class PictureLocations(NamedTuple):
    """Where one camera's pictures lie: a span for every frame, a camera for every layout, the rest by episode."""

    spans: Array
    cameras: list[Any]
    episode_keys: pa.Array
    files: pa.Array
    tracks: pa.Array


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
        self._key = self._key_on_disk()
        self._mapped: dict[Hashable, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("warehouse", "dataset", "name", "_key")} | {"_mapped": {}}

    def _key_on_disk(self) -> str:
        return digest(FORMAT_VERSION, storage.read_bytes(places.release_tag(self.warehouse, self.dataset, self.name)))

    @contextmanager
    def _unless_replaced(self) -> Iterator[None]:
        """Tables are read by path, and what another warehouse holds there must never be cached as this release's."""

        def check() -> None:
            with suppress(FileNotFoundError):
                if self._key_on_disk() == self._key:
                    return
            raise RobomindError(
                f"{self.name} of {self.dataset} was moved, dropped or replaced in {self.warehouse} after it was "
                "opened. Open it again."
            )

        check()
        yield
        check()

    def table(self, record: type[Record]) -> pa.Table:
        """One of the record tables, as this release has it."""
        name = f"{record.table}-{digest(schema_of(record).names)}"
        return self._table(name, lambda: self.database.tagged(record, self.name))

    def records[R: Record](self, record: type[R]) -> list[R]:
        return records_in(self.table(record), record)

    @cached_property
    def record(self) -> ReleaseRow:
        return next(row for row in self.records(ReleaseRow) if row.name == self.name)

    @cached_property
    def episodes(self) -> pa.Table:
        return self.table(ReleasedEpisode)

    @property
    def rejected(self) -> pa.Table:
        return self.table(RejectedEpisode)

    @property
    def statistics(self) -> list[StatisticsRow]:
        """Of the state and the action."""
        return [row for row in self.all_statistics if row.feature in (STATE, ACTION)]

    @property
    def all_statistics(self) -> list[StatisticsRow]:
        """With those of derived columns."""
        return self.records(StatisticsRow)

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
        return self.records(ReleasedEpisode)

    @cached_property
    def database(self) -> Database:
        from robomind_assets.lake.database import Database

        return Database(self.warehouse, self.dataset)

    def groups(self, episodes: Sequence[ReleasedEpisode]) -> list[Group[ReleasedEpisode]]:
        """The file groups of some episodes, read from the tables and not from the cache."""
        from robomind_assets.lake.frames import Frames

        with self._unless_replaced():
            return Frames.open(self.database, self.name).groups(episodes)

    def canonical(self, key: str) -> Array:
        """The state or the action of every frame."""
        return self._array(index.Canonical(key, len(self.layout(0).recipe.features[key])))

    def signal(self, signal: Signal) -> Array:
        """A row for every frame or, if the signal is `per_episode`, for every episode."""
        return self._array(index.SourceSignal(signal))

    def _array(self, column: index.Column) -> Array:
        if column not in self._mapped:
            self._mapped[column] = index.map_array(self.cached([column])[column][0])
        return np.asarray(self._mapped[column])

    def cached(self, columns: Iterable[index.Column]) -> dict[index.Column, list[Path]]:
        """The cache's files of these columns, and last that of their origins."""
        names = {column: [*column.files, reuse.origins_file(self.dataset, column)] for column in columns}
        return cache.files(self._key, names, self._write_columns)

    def _write_columns(self, paths: Mapping[index.Column, Sequence[Path]]) -> None:
        """What the cache has of other releases is copied. One pass over the remaining episodes reads the rest."""
        with self._unless_replaced(), ExitStack() as stack:
            add = {column: stack.enter_context(column.writing(own, self.starts)) for column, own in paths.items()}
            unread: dict[int, list[index.Column]] = defaultdict(list)
            for column, own in paths.items():
                origins = reuse.origins(column, self._located)
                reuse.write_origins(own[-1], origins, self.starts)
                waiting = {origin: position for position, origin in enumerate(origins) if origin}
                for origin, get in reuse.in_other_releases(self.dataset, column):
                    if origin in waiting:
                        add[column](waiting.pop(origin), get())
                    if not waiting:
                        break
                for position in waiting.values():
                    unread[position].append(column)

            def read(position: int) -> list[object]:
                return [column.read(*self._located[position]) for column in unread[position]]

            for position, values in self._by_group(read, unread):
                for column, value in zip(unread[position], values, strict=True):
                    add[column](position, value)

    @cached_property
    def tasks(self) -> tuple[Array, Array]:
        """The rows at which a task begins, and each one's text. Most episodes have one: their instruction."""

        def changes(position: int) -> dict[int, str]:
            group, episode = self._located[position]
            signal = episode.streams.signal(TASK)
            texts = group.signals(episode, [signal])[TASK] if signal and signal.dtype == "str" else None
            # An instruction that curation has replaced holds for the whole episode.
            if texts is None or texts[0] != (episode.instruction or ""):
                return {}
            return {frame: str(texts[frame]) for frame in [0, *np.flatnonzero(texts[1:] != texts[:-1]) + 1]}

        def read() -> pa.Table:
            labels = zip(*self.episodes.select(["instruction", "task"]).to_pydict().values(), strict=True)
            begins = dict(zip(self.starts.tolist(), (own or task for own, task in labels), strict=False))
            if any(layout.signal(TASK) for layout in self.layouts[0]):
                for position, texts in self._by_group(changes, range(len(self.episodes))):
                    begins |= {int(self.starts[position] + frame): text for frame, text in texts.items()}
            return pa.table({"row": list(begins), "task": list(begins.values())}).sort_by("row")

        table = self._table("tasks", read)
        # Arrow hands equal strings over as one object, so this grows with the episodes by a pointer each.
        return table["row"].to_numpy(), table["task"].to_numpy()

    def clip(self, position: int, key: str, rendition: FittedSize | None = None) -> Clip:
        """One camera of one episode, which must have it. Shuffled training asks for one for nearly every picture."""
        spans, cameras, episode_keys, files, tracks = self.pictures(key, rendition)
        camera: Camera = cameras[self.layouts[1].item(position)]
        file = files[position].as_py()
        linked = file.startswith("/") or storage.is_remote(file)
        return Clip(
            episode_keys[position].as_py(),
            camera,
            file if linked else f"{self.warehouse}/{file}",
            spans[self.starts.item(position) : self.starts.item(position + 1)],
            linked,
            tracks[position].as_py() if camera.is_video else b"",
        )

    def relinked(self, clip: Clip) -> Clip:
        """A linked clip at the place where the latest build saw its source."""
        if "moves" not in self._mapped:
            now = {raw.episode_key: raw.path for raw in self.database.rows(RawFile)}
            then = zip(*self.episodes.select(["episode_key", "linked_path"]).to_pydict().values(), strict=True)
            self._mapped["moves"] = {key: (old, now[key]) for key, old in then if old and now.get(key, old) != old}
        old, new = self._mapped["moves"].get(clip.episode_key, ("", ""))
        return replace(clip, file=new + clip.file.removeprefix(old))

    def pictures(self, key: str, rendition: FittedSize | None = None) -> PictureLocations:
        if (key, rendition) not in self._mapped:
            ((spans, listed, _),) = self.cached([index.Pictures(self.warehouse, key, rendition)]).values()
            cameras = [layout.camera(key) for layout in self.layouts[0]]
            self._mapped[key, rendition] = PictureLocations(
                index.map_array(spans),
                [camera.rendition(rendition) if camera and rendition else camera for camera in cameras],
                *(column.chunk(0) for column in (self.episodes["episode_key"], *index.map_table(listed).columns)),
            )
        return self._mapped[key, rendition]  # type: ignore[no-any-return]

    def computed[T](self, name: object, compute: Callable[[], T]) -> T:
        """A JSON value that follows from this release and `name`, computed once on each machine."""
        value: T = json.loads(self._result(digest(name), lambda: json.dumps(compute())))
        return value

    @property
    def results(self) -> dict[str, str]:
        """What `computed` has given through this object, for `adopt` on another machine."""
        results: dict[str, str] = self._mapped.setdefault("results", {})
        return results

    def adopt(self, results: Mapping[str, str]) -> None:
        for name, text in results.items():
            self._result(name, partial(str, text))

    def _result(self, name: str, compute: Callable[[], str]) -> str:
        if name not in self.results:
            path = cache.file(self._key, f"{name}.json", lambda path: path.write_text(compute()))
            self.results[name] = path.read_text()
        return self.results[name]

    def _table(self, name: str, read: Callable[[], pa.Table]) -> pa.Table:
        def write(path: Path) -> None:
            with self._unless_replaced():
                index.write_table(path, read())

        if name not in self._mapped:
            path = cache.file(self._key, f"{name}.arrow", write)
            self._mapped[name] = index.map_table(path)
        return self._mapped[name]

    @cached_property
    def _located(self) -> list[reuse.Located]:
        """Every episode with its file group, by position."""
        rows = self.rows()
        groups = {episode.episode_key: group for group in self.groups(rows) for episode in group.episodes}
        return [reuse.Located(groups[episode.episode_key], episode) for episode in rows]

    def _by_group[T](self, read: Callable[[int], T], positions: Iterable[int]) -> Iterator[tuple[int, T]]:
        """Read some episodes, with each file group in one thread."""
        members: dict[int, list[int]] = defaultdict(list)
        for position in positions:
            members[self._located[position].group.first_row_id].append(position)

        def read_group(own: list[int]) -> list[tuple[int, T]]:
            try:
                return [(position, read(position)) for position in own]
            finally:
                self._located[own[0]].group.forget()

        with ThreadPoolExecutor(16 if storage.is_remote(self.warehouse) else 2) as threads:
            for episodes in threads.map(read_group, members.values()):
                yield from episodes
