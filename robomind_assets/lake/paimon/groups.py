"""Reading and updating one file group, with no plan of the whole table."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from pypaimon.read.split import DataSplit
from pypaimon.table.row.generic_row import GenericRow
from pypaimon.utils.range import Range
from pypaimon.write.row_id_file_index import RowIdFileIndex

from robomind_assets.lake.paimon.types import DataFile, Table


def split_of(files: Sequence[DataFile]) -> DataSplit:
    """A split of one file group with no deletion vector, so that positions in it are row ids less the first."""
    return DataSplit(files=list(files), partition=GenericRow([], []), bucket=0, raw_convertible=len(files) == 1)


def read_columns(table: Table, files: Sequence[DataFile], names: list[str]) -> pa.Table:
    """Columns of one file group, in any file format."""
    wanted = {"frame_index", *names}  # pypaimon needs the data file that vector files follow.
    read = table.new_read_builder().with_projection([name for name in table.field_names if name in wanted])
    return read.new_read().to_arrow([split_of([file for file in files if wanted & set(file.write_cols)])])


def row_id_updater(table: Table, snapshot_id: int, first_row_id: int, row_count: int, files: list[DataFile]) -> Any:
    """pypaimon's updater for one file group. Left to itself it would plan the whole table again for each."""
    rows = Range(first_row_id, first_row_id + row_count - 1)
    index = RowIdFileIndex(snapshot_id, [first_row_id], {first_row_id: (split_of(files), files)}, [rows])
    return table.new_batch_write_builder().new_update().new_update_by_row_id(index)
