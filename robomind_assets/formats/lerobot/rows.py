"""Reading an episode's rows from a Parquet file that it may share with thousands of others."""

import os
import threading
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate

import pyarrow as pa
from cachetools import LRUCache

from robomind_assets.formats.lerobot.files import Folder

SIGNAL_BATCH, PICTURE_BATCH = 4096, 32


class _Cursor:
    """A stream of some columns that only moves forward, and the batch that it is in."""

    def __init__(self, folder: Folder, name: str, columns: Sequence[str], batch_rows: int) -> None:
        self._file, self._columns, self._batch_rows = folder.parquet(name), list(columns), batch_rows
        groups = self._file.metadata
        self.starts = [0, *accumulate(groups.row_group(number).num_rows for number in range(groups.num_row_groups))]
        self._start = self._stop = self._group_stop = 0

    def take(self, start: int, stop: int) -> pa.RecordBatch:
        """Rows from `start`, as far as the batch that holds it goes."""
        if not self._start <= start < self._group_stop:
            group = bisect_right(self.starts, start) - 1
            if group >= len(self.starts) - 1:
                raise ValueError(f"it has no row {start}")
            self._batches = self._file.iter_batches(self._batch_rows, [group], self._columns, use_threads=False)
            self._stop, self._group_stop = self.starts[group : group + 2]
        while self._stop <= start:
            if (batch := next(self._batches, None)) is None:
                raise ValueError(f"it has no row {start}")
            self._batch, self._start, self._stop = batch, self._stop, self._stop + len(batch)
        return self._batch.slice(start - self._start, min(stop, self._stop) - start)


# The next episode carries on where the last one stopped, so a row group that many share is decoded once.
_idle: LRUCache[Hashable, _Cursor] = LRUCache(8)
_lock = threading.Lock()


def read_rows(
    folder: Folder, name: str, stamp: str, columns: Sequence[str], rows: range, batch_rows: int
) -> Iterator[pa.RecordBatch]:
    key = os.getpid(), folder, name, stamp, tuple(columns)
    with _lock:
        cursor = _idle.pop(key, None)
    with folder.reading(name):
        cursor, row = cursor or _Cursor(folder, name, columns, batch_rows), rows.start
        while row < rows.stop:
            batch = cursor.take(row, rows.stop)
            row += len(batch)
            yield batch
    if rows.stop < cursor.starts[-1]:
        with _lock:
            _idle[key] = cursor
