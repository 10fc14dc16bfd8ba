"""How our Parquet files are written, on a disk and on S3."""

from typing import Any

import pyarrow as pa

LARGE_LIST_COLUMN_BYTES = 2**24


def parquet_options(rows: pa.Table) -> dict[str, Any]:
    """With a CRC on every page, or a flipped bit in a signal would read as a number like any other.

    Parquet gives up on a dictionary only between rows. For an hour of samples in one row, it would take ten times
    their memory.
    """
    lists = [column for column in rows.columns if pa.types.is_list(column.type) and column.null_count]
    is_large = any(pa.types.is_primitive(c.type.value_type) and c.nbytes > LARGE_LIST_COLUMN_BYTES for c in lists)
    return {"write_page_checksum": True} | ({"use_dictionary": False} if is_large else {})
