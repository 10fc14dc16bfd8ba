"""SQL over a release's curated episodes and frames. Polars runs it, and reads only the columns that a query uses."""

from collections.abc import Collection, Iterator
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa
from polars.io.plugins import register_io_source

from robomind_assets.dataset.release_store import ReleaseStore
from robomind_assets.dataset.sql_checks import TOKEN
from robomind_assets.lake.read.release import Release
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import TASK, Array

BATCH_ROWS = 250_000
# In a join, `task` would hide the episodes' column of that name.
FRAME_TASK = "frame_instruction"


def run_query(release: Release, episodes: pa.Table, query: str) -> pa.Table:
    """`episodes` is the release's whole episode table, as users see it."""
    _refuse_index_zero(query)
    kept = episodes["excluded"].is_null()
    frames = _Frames(release, kept.to_numpy(), episodes.column_names)
    tables = {
        "episodes": pl.DataFrame(episodes.filter(kept)).lazy(),
        "frames": register_io_source(frames.batches, schema=pl.DataFrame(frames.schema.empty_table()).schema),
    }
    try:
        return pl.SQLContext(tables).execute(query).collect().to_arrow(compat_level=pl.CompatLevel.oldest())
    except pl.exceptions.PolarsError as error:
        if frames.error:
            raise frames.error from None
        raise RobomindError(
            f"The query fails: {str(error).splitlines()[0].partition('; valid columns')[0]}. Put text in 'single "
            'quotes\', and names with a dot or a slash in "double quotes".\n'
            f"  episodes: {', '.join(episodes.column_names)}\n  frames: {', '.join(frames.schema.names)}"
        ) from None


def _refuse_index_zero(query: str) -> None:
    tokens = TOKEN.findall(query)
    for (before, bracket), (index, after) in zip(pairwise(tokens), pairwise(tokens[2:]), strict=False):
        is_list = before.upper() == "ARRAY" or not (before[-1].isalnum() or before[-1] in '"`_])')
        if (bracket, index, after) == ("[", "0", "]") and not is_list:
            raise RobomindError(f"SQL counts from 1, so {before}[0] is always null. The first value is {before}[1].")


class _Frames:
    """The `frames` table: every column but pictures, for the frames that curation keeps."""

    def __init__(self, release: Release, kept_episodes: Array, episode_columns: Collection[str]) -> None:
        self._store, self._kept = ReleaseStore(release), kept_episodes
        # Polars turns whatever a source raises into an error of its own.
        self.error: RobomindError | None = None
        offered = self._store.columns
        types = {"episode_index": pa.int64(), "frame_index": pa.int64(), "timestamp": pa.float32()}
        types |= {FRAME_TASK: pa.string(), "subtask": pa.string()}
        types |= dict.fromkeys(offered.canonical, pa.large_list(pa.float32()))
        self._keys = {name: name for name in types} | {FRAME_TASK: TASK}
        for key, signal in offered.signals.items():
            if signal.per_episode and key in episode_columns:
                continue
            name = f"source/{key}" if key in episode_columns or key == FRAME_TASK else key
            dtype = "float32" if signal.dtype == "float16" else signal.dtype
            item = pa.string() if dtype == "str" else pa.from_numpy_dtype(dtype)
            types[name], self._keys[name] = pa.large_list(item) if signal.shape else item, key
        self.schema = pa.schema(types)

    def batches(
        self, columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _batch_size: int | None
    ) -> Iterator[pl.DataFrame]:
        wanted = self.schema.names if columns is None else columns or ["episode_index"]
        names = list(dict.fromkeys([*wanted, *([] if predicate is None else predicate.meta.root_names())]))
        segments = self._store.segments
        positions = np.repeat(segments.positions, segments.stops - segments.starts)
        chosen = np.flatnonzero(self._kept[positions])[:limit]
        rows, positions = segments.rows()[chosen], positions[chosen]
        try:
            self._store.prepare(self._keys[name] for name in names)
            for start in range(0, max(len(rows), 1), BATCH_ROWS):
                part = slice(start, start + BATCH_ROWS)
                batch = pl.DataFrame(pa.table({name: self._read(name, rows[part], positions[part]) for name in names}))
                yield (batch if predicate is None else batch.filter(predicate)).select(wanted)
        except RobomindError as error:
            self.error = error
            raise

    def _read(self, name: str, rows: Array, positions: Array) -> pa.Array:
        """Null where an episode lacks the column."""
        key, kind = self._keys[name], self.schema.field(name).type
        values = np.asarray(self._store.read({key: rows}, np.empty)[key])
        values = values.astype(np.float32) if values.dtype == np.float16 else values
        absent = ~self._store.columns.supplied(key)[positions]
        if not pa.types.is_large_list(kind):
            return pa.array(values, kind, mask=absent)
        offsets = np.arange(len(rows) + 1) * int(np.prod(values.shape[1:]))
        return pa.LargeListArray.from_arrays(offsets, pa.array(values.ravel(), kind.value_type), mask=pa.array(absent))
