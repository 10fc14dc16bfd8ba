"""A Paimon catalog and its tables, with the few operations that we need."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, cast

import pyarrow as pa
from pypaimon import Schema
from pypaimon.catalog.catalog_exception import TableNotExistException
from pypaimon.catalog.filesystem_catalog import FileSystemCatalog
from pypaimon.common.identifier import Identifier
from pypaimon.common.options import Options
from pypaimon.schema.data_types import PyarrowFieldParser
from pypaimon.schema.schema_change import SchemaChange

from robomind_assets import storage
from robomind_assets.lake.paimon.commits import merge_manifests_on
from robomind_assets.lake.paimon.damage import TornTable, naming_torn
from robomind_assets.lake.paimon.local_files import DurableFileIO
from robomind_assets.lake.paimon.s3_files import LAZY_CLIENT, S3FileIO
from robomind_assets.lake.paimon.types import CommitMessage, Field, Snapshot
from robomind_assets.storage import lease

HANDLE_OPTIONS = {
    # pypaimon's native writers would bypass our file systems, and with them fsync and the lease.
    "write.native.enabled": "false",
    "commit.native.enabled": "false",
    # A commit that meets another does not hold the lock after all, and must not be laid over it.
    "commit.max-retries": "0",
}
# A column whose comment starts with this holds descriptors of bytes that lie elsewhere.
DESCRIPTOR_COMMENT = "__BLOB_DESCRIPTOR_FIELD;"


class Table:
    """One schema of a table, at its latest snapshot or at a tag. It pickles. `handle` is for this package only."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle

    @property
    def path(self) -> str:
        return str(self.handle.table_path)

    @property
    def options(self) -> Mapping[str, str]:
        options: dict[str, str] = self.handle.table_schema.options
        return options

    @cached_property
    def schema(self) -> pa.Schema:
        return PyarrowFieldParser.from_paimon_schema(self.handle.fields)

    @property
    def fields(self) -> list[Field]:
        return [Field(field.name, str(field.type), field.description) for field in self.handle.fields]

    def snapshot(self, number: int | None = None) -> Snapshot | None:
        """The one of this number, else that of the table's tag, else the latest."""
        if number is not None:
            found = self.handle.snapshot_manager().get_snapshot_by_id(number)
        elif tag := self.handle.options.scan_tag_name():
            tags = self.handle.tag_manager()
            with naming_torn(tags.tag_path(tag)):
                if (found := tags.get(tag)) is None:
                    raise TornTable(f"{tags.tag_path(tag)} is missing")
        else:
            with naming_torn(f"The newest file in {self.path}/snapshot"):
                found = self.handle.snapshot_manager().get_latest_snapshot()
        return cast(Snapshot | None, found)

    def stage(self, rows: pa.Table) -> list[CommitMessage]:
        """Write new rows, which may lack some columns. If that fails, no file is left behind."""
        writer = self.handle.new_batch_write_builder().new_write().with_write_type(rows.column_names)
        try:
            writer.write_arrow(rows)
            messages = list(writer.prepare_commit())
        except BaseException:
            writer.abort()
            raise
        writer.close()
        return messages

    def commit(
        self, messages: Sequence[CommitMessage], properties: dict[str, str] | None = None, overwrite: bool = False
    ) -> Snapshot:
        """Commit durably. Files stay if this fails, since a failure can come after the snapshot is published."""
        if isinstance(files := self.handle.file_io, DurableFileIO):
            files.sync_before_next_snapshot(file.file_path for message in messages for file in message.new_files)
        else:
            # The file system asks again, but there pypaimon would log the refusal with a traceback.
            lease.confirm(self.path.rpartition("/")[0])
        builder = self.handle.new_batch_write_builder()
        committer = (builder.overwrite() if overwrite else builder).new_commit()
        merge_manifests_on(committer)
        try:
            committer.commit(list(messages), snapshot_properties=properties)
        finally:
            committer.close()
        return cast(Snapshot, self.handle.snapshot_manager().get_latest_snapshot())

    def discard(self, messages: Iterable[CommitMessage]) -> None:
        """Remove staged files that no commit has been tried with."""
        for message in messages:
            for file in message.new_files:
                self.handle.file_io.delete_quietly(file.file_path)

    def set_tag(self, name: str, snapshot: Snapshot) -> None:
        """Tag a snapshot, in place of any tag of this name."""
        tags = self.handle.tag_manager()
        if tags.tag_exists(name):
            self.handle.file_io.delete(tags.tag_path(name))
        tags.create_tag(snapshot, name)


class Catalog:
    """The tables of one database, and their files. Writes are synced on a disk, and need the lease on S3."""

    def __init__(self, warehouse: str, database: str, folder: str) -> None:
        remote = storage.is_remote(warehouse)
        self._database, self._folder = database, folder
        self._catalog = FileSystemCatalog(Options({"warehouse": warehouse} | (LAZY_CLIENT if remote else {})))
        self._catalog.file_io = S3FileIO(folder) if remote else DurableFileIO(warehouse)

    def table(self, name: str, tag: str | None = None) -> Table | None:
        try:
            with naming_torn(f"The newest file in {self._folder}/{name}/schema"):
                handle = self._catalog.get_table(Identifier(self._database, name))
        except TableNotExistException:
            return None
        return Table(handle.copy(HANDLE_OPTIONS | ({"scan.tag-name": tag} if tag else {})))

    def create_table(self, name: str, schema: pa.Schema, comment: str, options: Mapping[str, str]) -> None:
        self._catalog.create_database(self._database, True)
        definition = Schema.from_pyarrow_schema(schema, options=dict(options), comment=comment)
        self._catalog.create_table(Identifier(self._database, name), definition, True)

    def add_columns(self, table: str, columns: Iterable[tuple[str, pa.DataType, str | None]]) -> None:
        """Each is a name, a type and a comment."""
        changes = [
            SchemaChange.add_column(name, PyarrowFieldParser.to_paimon_type(kind, True), comment)
            for name, kind, comment in columns
        ]
        self._catalog.alter_table(Identifier(self._database, table), changes)

    def overwrite_file(self, path: str, text: str) -> None:
        self._catalog.file_io.overwrite_file_utf8(path, text)

    def delete_file(self, path: str) -> None:
        self._catalog.file_io.delete(path)
