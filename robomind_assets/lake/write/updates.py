"""The one way to change columns of existing frames.

Paimon updates a column by writing it anew for a whole file group. Two such files for one group and column in one
commit both succeed, and one is silently lost. So batches are gathered here and written once per group and column.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from robomind_assets.lake import paimon
from robomind_assets.lake.frames import Group, Stored
from robomind_assets.lake.paimon import ROW_ID, CommitMessage
from robomind_assets.model.errors import RobomindError, unknown
from robomind_assets.model.layout import Array


class ConflictingUpdate(RobomindError):
    """Two values were aimed at one cell."""


class Updater:
    """Gathers values for rows of one group. `stage` writes them, or leaves no file behind."""

    def __init__(self, group: Group[Any]) -> None:
        self._group = group
        self._batches: dict[str, list[tuple[Array, pa.Array]]] = defaultdict(list)

    def add(self, row_ids: Array, values: Mapping[str, pa.Array]) -> None:
        """BLOB values are descriptors of the bytes to store, never the bytes, which pypaimon might mistake for one."""
        group = self._group
        outside = (row_ids < group.first_row_id) | (row_ids >= group.first_row_id + group.row_count)
        if outside.any():
            raise ValueError(f"Row {row_ids[outside][0]} is not in the group that starts at row {group.first_row_id}")
        for name, column in values.items():
            if name not in group.frames.schema.names:
                raise unknown("column", name, group.frames.schema.names)
            if len(column) != len(row_ids):
                raise ValueError(f"{len(column)} values of {name} for {len(row_ids)} rows")
            self._batches[name].append((row_ids, column))

    def add_episode(self, episode: Stored, values: Mapping[str, pa.Array]) -> None:
        self.add(np.arange(episode.first_row_id, episode.first_row_id + episode.frame_count), values)

    def stage(self) -> list[CommitMessage]:
        group, table = self._group, self._group.frames.table
        updates = {name: self._coalesce(name, batches) for name, batches in self._batches.items()}
        blobs = [name for name in updates if pa.types.is_large_binary(group.frames.schema.field(name).type)]
        schema = pa.schema(field for field in group.frames.schema if field.name in updates.keys() - blobs)
        whole = pa.table([self._with_other_rows(field, *updates[field.name]) for field in schema], schema=schema)
        messages = self._stage_blobs({name: updates[name] for name in blobs}) if blobs else []
        try:
            if schema.names:
                messages += paimon.replace_columns(table, group.snapshot_id, group.first_row_id, whole)
        except BaseException:
            table.discard(messages)
            raise
        return messages

    def _with_other_rows(self, field: pa.Field, row_ids: Array, values: pa.Array) -> pa.Array:
        group, values = self._group, values.cast(field.type)
        if len(row_ids) == group.row_count:
            return values
        (stored,) = group.read_whole([field.name])
        sources = np.arange(group.row_count)
        sources[row_ids - group.first_row_id] = group.row_count + np.arange(len(row_ids))
        return pa.concat_arrays([stored.combine_chunks().cast(field.type), values]).take(sources)

    def _stage_blobs(self, updates: Mapping[str, tuple[Array, pa.Array]]) -> list[CommitMessage]:
        group = self._group
        # Columns that cover the same rows are updated together.
        files: dict[bytes, dict[str, pa.Array]] = defaultdict(dict)
        for name, (row_ids, values) in updates.items():
            files[row_ids.tobytes()] |= {ROW_ID: pa.array(row_ids), name: values}
        # Without the old blob files in sight, pypaimon writes a BLOB column whole, and reads no old picture to do it.
        others = [file for file in group.files if not paimon.is_blob(file)]
        rows = range(group.first_row_id, group.first_row_id + group.row_count)
        return paimon.update_group(group.frames.table, group.snapshot_id, rows, others, map(pa.table, files.values()))

    def _coalesce(self, name: str, batches: list[tuple[Array, pa.Array]]) -> tuple[Array, pa.Array]:
        row_ids = np.concatenate([ids for ids, _ in batches]).astype(np.int64)
        order = np.argsort(row_ids)
        row_ids = row_ids[order]
        if len(repeated := row_ids[1:][np.diff(row_ids) == 0]):
            raise ConflictingUpdate(f"Two values for row {repeated[0]} of {name}. Nothing was written.")
        replaces_blobs = any(paimon.is_blob(file) and file.write_cols == [name] for file in self._group.files)
        if replaces_blobs and not np.isin([episode.first_row_id for episode in self._group.episodes], row_ids).all():
            raise ValueError(f"{name} is a BLOB column, and must be given for every episode of the group")
        return row_ids, pa.concat_arrays([values for _, values in batches]).take(order)


def refuse_overlap(messages: Iterable[CommitMessage]) -> None:
    """Guard a commit against two updaters that wrote the same column of the same group."""
    written = set()
    for file in (file for message in messages for file in message.new_files if file.first_row_id is not None):
        for name in file.write_cols:
            if (file.first_row_id, name) in written:
                raise ConflictingUpdate(f"Two updates of {name} from row {file.first_row_id}. Nothing was committed.")
            written.add((file.first_row_id, name))
