"""How our Parquet files are written, on a disk and on S3."""

PARQUET_OPTIONS = {
    # Or a flipped bit in a signal would read as a number like any other.
    "write_page_checksum": True,
    # The writer's memory grows with a row group, and an hour's episode has 100,000 rows.
    "row_group_size": 2**13,
}
