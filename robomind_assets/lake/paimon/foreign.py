"""Reading a Paimon table that another program wrote. Nothing is written to it."""

from collections.abc import Mapping, Sequence
from typing import cast

import pyarrow as pa
from pypaimon.common.identifier import Identifier
from pypaimon.filesystem.local_file_io import LocalFileIO
from pypaimon.schema.data_types import PyarrowFieldParser
from pypaimon.schema.schema_manager import SchemaManager
from pypaimon.table.file_store_table import FileStoreTable

from robomind_assets import storage
from robomind_assets.lake.paimon.s3_files import S3FileIO
from robomind_assets.lake.paimon.types import Snapshot

# A column, with its least and greatest value.
type Bounds = tuple[str, int | str, int | str]


class ForeignTable:
    """The table in a folder. Its BLOB columns read as descriptors, for `parse_location`."""

    def __init__(self, path: str) -> None:
        files = S3FileIO(path) if storage.is_remote(path) else LocalFileIO(path)
        if (schema := SchemaManager(files, path).latest()) is None:
            raise ValueError(f"{path} has no schema")
        self._handle = FileStoreTable(files, Identifier("source", "table"), path, schema)
        self.options: Mapping[str, str] = schema.options
        self.schema: pa.Schema = PyarrowFieldParser.from_paimon_schema(schema.fields)
        self.blobs = {field.name for field in schema.fields if str(field.type).startswith("BLOB")}

    def latest(self) -> Snapshot | None:
        return cast(Snapshot | None, self._handle.snapshot_manager().get_latest_snapshot())

    @property
    def has_row_ids(self) -> bool:
        """Whether `ROW_ID` can be read as a column. A range of it is read without opening any other file."""
        return bool(self._handle.options.data_evolution_enabled())

    def read(self, snapshot_id: int | None, columns: Sequence[str], between: Bounds | None = None) -> pa.Table:
        pinned = {} if snapshot_id is None else {"scan.snapshot-id": str(snapshot_id)}
        builder = self._handle.copy({"blob-as-descriptor": "true"} | pinned).new_read_builder()
        builder = builder.with_projection(list(dict.fromkeys([*columns, *(between or ())[:1]])))
        if between:
            builder = builder.with_filter(builder.new_predicate_builder().between(*between))
        return builder.new_read().to_arrow(builder.new_scan().plan().splits())
