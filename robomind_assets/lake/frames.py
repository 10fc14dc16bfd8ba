"""The `frames` table: its schema, and reading it a file group at a time."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
import pyarrow as pa

from robomind_assets import storage
from robomind_assets.imports import require
from robomind_assets.lake import columns, paimon
from robomind_assets.lake.columns import Column
from robomind_assets.lake.database import Database
from robomind_assets.lake.paimon import DataFile, Table
from robomind_assets.lake.parquet import DamagedFile, naming_damage, read_parquet
from robomind_assets.media.clips import Clip
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import Array, Camera, FittedSize, Layout, Signal

TABLE = "frames"
COMMENT = "One row is one frame of one episode: every signal and picture as recorded, and what is derived from them."
VECTOR_FORMAT = "vector.file.format"
OPTIONS = {
    "row-tracking.enabled": "true",
    "data-evolution.enabled": "true",
    "deletion-vectors.enabled": "true",
    # Staging decides what shares a file. A file that rolled over would split an episode between two groups.
    "target-file-size": "1 tb",
    "blob.target-file-size": "1 tb",
    "vector.target-file-size": "1 tb",
    "blob.copy-buffer-size": "1 mb",
}


class Stored(Protocol):
    """An episode whose frames are in the table."""

    @property
    def episode_key(self) -> str: ...
    @property
    def streams(self) -> Layout: ...
    @property
    def first_row_id(self) -> int: ...
    @property
    def frame_count(self) -> int: ...


class Frames:
    """A handle on one schema of the table. It pickles, so workers need not look at the catalog."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.vectors = VECTOR_FORMAT in table.options
        if self.vectors:
            require("vortex", "vortex")

    @classmethod
    def open(cls, database: Database, tag: str | None = None) -> Frames:
        if (table := database.table(TABLE, tag)) is None:
            raise RobomindError(f"{database.dataset} has no frames yet. Run `robomind build`.")
        return cls(table)

    @classmethod
    def create(cls, database: Database, vector_format: str | None) -> Frames:
        cls.check_vector_format(database, vector_format)
        options = OPTIONS | ({VECTOR_FORMAT: "vortex"} if vector_format == "vortex" else {})
        return cls(database.create(TABLE, columns.BASE_SCHEMA, COMMENT, options))

    @classmethod
    def check_vector_format(cls, database: Database, vector_format: str | None) -> None:
        if vortex := vector_format == "vortex":
            require("vortex", "vortex")
            if storage.is_remote(database.warehouse):
                # pypaimon gives Vortex a bare URI, which it would open with a client and settings of its own.
                raise RobomindError("A warehouse on S3 cannot hold Vortex files. Remove the `vector_format` setting.")
        if vector_format and (table := database.table(TABLE)) is not None and cls(table).vectors != vortex:
            raise RobomindError(
                f"{database.dataset} was built with another vector_format than {vector_format}. "
                "Remove the setting, or build into a new warehouse."
            )

    @property
    def schema(self) -> pa.Schema:
        return self.table.schema

    @cached_property
    def names(self) -> columns.Names:
        return columns.Names(
            (declared.name, declared.description, self.schema.field(declared.name).type)
            for declared in self.table.fields
        )

    def with_columns(self, database: Database, wanted: Iterable[Column]) -> Frames:
        """A handle on a schema that has these columns, after adding those that are new."""
        names = Frames(self.table).names
        added = [
            (names.add(column), column.type, paimon.DESCRIPTOR_COMMENT * (column.role == "link") + column.comment)
            for column in wanted
            if names.find(column) is None
        ]
        if not added:
            return self
        database.catalog.add_columns(TABLE, added)
        return Frames.open(database)

    def groups[E: Stored](self, episodes: Iterable[E], live_files: Iterable[DataFile] | None = None) -> list[Group[E]]:
        """The file groups that hold these episodes, in the table's order. Pass the table's files if you have them."""
        wanted = sorted(episodes, key=lambda episode: episode.first_row_id)
        if not wanted:
            return []
        if (snapshot := self.table.snapshot()) is None:
            raise DamagedFile(f"{self.table.path} has no snapshot.")
        if live_files is None:
            live_files = paimon.live_files(self.table, snapshot, [episode.first_row_id for episode in wanted])
        files = defaultdict(list)
        for file in live_files:
            files[file.first_row_id].append(file)
        starts = sorted(files)
        members = defaultdict(list)
        for episode in wanted:
            members[starts[bisect_right(starts, episode.first_row_id) - 1]].append(episode)
        return [Group(self, snapshot.id, files[start], held) for start, held in members.items()]


@dataclass
class Group[E: Stored]:
    """The files that share one range of row ids, and some of the episodes in them: the unit of parallel work.

    An episode never spans groups, and a group's episodes all have the same streams. Every file covers the whole
    group, so a column is read from the newest file that has it, once.
    """

    frames: Frames
    snapshot_id: int
    files: list[DataFile]
    episodes: list[E]
    _columns: dict[str, pa.ChunkedArray] = field(default_factory=dict)
    _spans: dict[str, Array] = field(default_factory=dict)

    @property
    def first_row_id(self) -> int:
        return self.files[0].first_row_id

    @property
    def row_count(self) -> int:
        return max(file.row_count for file in self.files)

    @property
    def file_names(self) -> frozenset[str]:
        """They differ between releases as columns are derived again."""
        return frozenset(file.file_name for file in self.files)

    def rows(self, episode: Stored) -> slice:
        start = episode.first_row_id - self.first_row_id
        return slice(start, start + episode.frame_count)

    def forget(self) -> None:
        """Free the columns read so far."""
        self._columns, self._spans = {}, {}

    def read(self, episode: Stored, names: Sequence[str]) -> list[pa.ChunkedArray]:
        """Columns that are not in blob files, for one episode's rows."""
        return [column[self.rows(episode)] for column in self.read_whole(names)]

    def read_whole(self, names: Sequence[str]) -> list[pa.ChunkedArray]:
        """The same for all the group's rows, deleted ones too."""
        holders = defaultdict(list)
        for name in dict.fromkeys(names).keys() - self._columns.keys():
            if file := self.newest_file(name):
                holders[file.file_path].append(name)
            else:
                self._columns[name] = pa.chunked_array([pa.nulls(self.row_count, self.frames.schema.field(name).type)])
        for path, held in holders.items():
            parquet = path.endswith(".parquet")
            values = read_parquet(path, held) if parquet else paimon.read_columns(self.frames.table, self.files, held)
            self._columns |= {name: values[name] for name in held}
        return [self._columns[name] for name in names]

    def signals(self, episode: Stored, signals: Sequence[Signal]) -> dict[str, Array]:
        """Signals at their own precision, as (frames, *shape) arrays."""
        names = [self.frames.names[columns.signal(signal, self.frames.vectors)] for signal in signals]
        read = zip(signals, self.read(episode, names), strict=True)
        return {signal.name: _signal_values(column, signal) for signal, column in read}

    def array(self, episode: Stored, array: Signal) -> Array:
        (column,) = self.read(episode, [self.frames.names[columns.episode_array(array)]])
        return columns.to_numpy(column, array.dtype, array.shape)

    def canonical(self, episode: Stored) -> dict[str, Array]:
        """The float32 state and action."""
        features = episode.streams.recipe.features
        read = zip(features.items(), self.read(episode, [columns.CANONICAL[key] for key in features]), strict=True)
        return {key: columns.to_numpy(column, "float32", (len(names),)) for (key, names), column in read}

    def blob_file(self, camera: Camera, rendition: FittedSize | None = None) -> DataFile | None:
        """The file with a camera's pictures; None if they are linked."""
        return self.newest_file(self.frames.names.find(columns.picture(camera, rendition)))

    def newest_file(self, column: str | None) -> DataFile | None:
        files = (file for file in self.files if column in file.write_cols)
        return max(files, key=lambda file: file.max_sequence_number, default=None)

    def clip(self, episode: Stored, camera: Camera, rendition: FittedSize | None = None) -> Clip:
        """Where one camera's pictures lie, or those of one of its renditions."""
        names = self.frames.names
        file, checksum = self.blob_file(camera, rendition), names[columns.checksum(camera, rendition)]
        if checksum not in self._columns:
            # Opening a file costs more than reading a column of it, so those of the cameras like this one come along.
            alike = [other for other in episode.streams.cameras if other.kind == camera.kind]
            links = [columns.link(other) for other in alike if file is None]
            wanted = [*(columns.checksum(other, rendition) for other in alike), *links]
            self.read(episode, list(filter(None, map(names.find, wanted))))
        (checksums,) = self.read(episode, [checksum])
        if file is None:
            location, spans = paimon.parse_descriptors(*self.read(episode, [names[columns.link(camera)]]))
        else:
            if file.file_name not in self._spans:
                with naming_damage(file.file_path):
                    self._spans[file.file_name] = paimon.blob_spans(self.frames.table, file)
            location, spans = file.file_path, self._spans[file.file_name][self.rows(episode)]
        spans = np.column_stack([spans, checksums.fill_null(0).to_numpy()])
        camera = camera.rendition(rendition) if rendition else camera
        track = self.read(episode, [names[columns.track(camera)]])[0][0].as_py() if camera.is_video else None
        return Clip(episode.episode_key, camera, location, spans, file is None, track or b"")


def _signal_values(column: pa.ChunkedArray, signal: Signal) -> Array:
    values = columns.to_numpy(column[:1] if signal.per_episode else column, signal.dtype, signal.shape)
    return np.broadcast_to(values, (len(column), *signal.shape)) if signal.per_episode else values
