"""Reading and updating one file group, with no plan of the whole table."""

from collections.abc import Iterable, Sequence

import pyarrow as pa
from pypaimon.read.split import DataSplit
from pypaimon.table.row.generic_row import GenericRow
from pypaimon.utils.range import Range
from pypaimon.write.row_id_file_index import RowIdFileIndex

from robomind_assets.lake.paimon.table import Table
from robomind_assets.lake.paimon.types import CommitMessage, DataFile

ROW_ID = "_ROW_ID"


def split_of(files: Sequence[DataFile]) -> DataSplit:
    """A split of one file group with no deletion vector, so that positions in it are row ids less the first."""
    return DataSplit(files=list(files), partition=GenericRow([], []), bucket=0, raw_convertible=len(files) == 1)


def read_columns(table: Table, files: Sequence[DataFile], names: list[str]) -> pa.Table:
    """Columns of one file group, in any file format."""
    wanted = {"frame_index", *names}  # pypaimon needs the data file that vector files follow.
    read = table.handle.new_read_builder().with_projection(
        [name for name in table.handle.field_names if name in wanted]
    )
    return read.new_read().to_arrow([split_of([file for file in files if wanted & set(file.write_cols)])])


def update_group(
    table: Table, snapshot_id: int, rows: range, files: list[DataFile], updates: Iterable[pa.Table]
) -> list[CommitMessage]:
    """Write columns of one file group anew, a file for each table of values by `ROW_ID`, or leave no file behind.

    Left to itself, pypaimon would plan the whole table again for each group.
    """
    index = RowIdFileIndex(
        snapshot_id, [rows.start], {rows.start: (split_of(files), files)}, [Range(rows.start, rows.stop - 1)]
    )
    updater = table.handle.new_batch_write_builder().new_update().new_update_by_row_id(index)
    try:
        for values in updates:
            updater.update_columns(values, [name for name in values.column_names if name != ROW_ID])
    except BaseException:
        table.discard(updater.commit_messages)
        raise
    return list(updater.commit_messages)


def replace_columns(table: Table, snapshot_id: int, first_row_id: int, values: pa.Table) -> list[CommitMessage]:
    """Write columns that are no BLOBs for all of one group's rows.

    The file is the one that `update_group` would write, after several passes over the rows in Python.
    """
    (message,) = table.stage(values.combine_chunks())
    (file,) = message.new_files
    file.first_row_id, message.check_from_snapshot = first_row_id, snapshot_id
    return [message]
