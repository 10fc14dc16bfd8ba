"""One dataset's Paimon database: its tables, their commits, and the small tables that are rewritten whole."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import pyarrow as pa
from pypaimon import Schema
from pypaimon.catalog.catalog_exception import TableNotExistException
from pypaimon.catalog.filesystem_catalog import FileSystemCatalog
from pypaimon.common.identifier import Identifier
from pypaimon.common.options import Options
from pypaimon.schema.data_types import PyarrowFieldParser
from pypaimon.schema.schema_change import SchemaChange

from robomind_assets import storage
from robomind_assets.lake import FORMAT_VERSION, paimon, paths
from robomind_assets.lake.paimon import CommitMessage, Snapshot, Table
from robomind_assets.lake.paimon.local_files import DurableFileIO
from robomind_assets.lake.paimon.s3_files import LAZY_CLIENT, S3FileIO
from robomind_assets.lake.schemas import conformed, schema_of
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.records import Record
from robomind_assets.storage import lease

R = TypeVar("R", bound=Record)

FORMAT_OPTION = "robomind.format-version"
# pypaimon's native writers would bypass our file systems, and with them fsync and the lease.
PYTHON_WRITERS = {"write.native.enabled": "false", "commit.native.enabled": "false"}
# A commit that meets another does not hold the lock after all, and must not be laid over it.
NO_RETRIES = {"commit.max-retries": "0"}


class Database:
    """Reading needs no lock and writes nothing. Writers hold `lock.writer_lock` on `folder`."""

    def __init__(self, warehouse: str, dataset: str) -> None:
        self.warehouse, self.dataset = warehouse, dataset
        self.folder = paths.dataset_folder(warehouse, dataset)
        remote = storage.is_remote(warehouse)
        self.catalog = FileSystemCatalog(Options({"warehouse": warehouse} | (LAZY_CLIENT if remote else {})))
        self.catalog.file_io = S3FileIO(self.folder) if remote else DurableFileIO(warehouse)
        self._rows: dict[str, tuple[str, list[Any]]] = {}

    def table(self, name: str, tag: str | None = None) -> Table | None:
        """A fresh handle, since a commit through an old one would record an old schema. None if there is no table."""
        try:
            table = self.catalog.get_table(Identifier(self.dataset, name))
        except TableNotExistException:
            return None
        version = table.table_schema.options.get(FORMAT_OPTION)
        if version != str(FORMAT_VERSION):
            raise RobomindError(
                f"{table.table_path} has format version {version}, and this program reads {FORMAT_VERSION}. "
                "Upgrade robomind_assets, or choose another warehouse."
            )
        return table.copy(PYTHON_WRITERS | NO_RETRIES | ({"scan.tag-name": tag} if tag else {}))

    def create(self, name: str, schema: pa.Schema, comment: str, options: Mapping[str, str] | None = None) -> Table:
        """The table, created if it is not there."""
        if (table := self.table(name)) is not None:
            return table
        self.catalog.create_database(self.dataset, True)
        options = {FORMAT_OPTION: str(FORMAT_VERSION), **(options or {})}
        definition = Schema.from_pyarrow_schema(schema, options=options, comment=comment)
        self.catalog.create_table(Identifier(self.dataset, name), definition, True)
        return self.table(name)

    def record_table(self, record: type[Record]) -> Table:
        """A record's table, created if it is not there, with a column for every field that the record has gained."""
        schema = schema_of(record)
        table = self.create(record.table, schema, (record.__doc__ or "").partition("\n")[0], ALWAYS_COMMIT)
        changes = [
            SchemaChange.add_column(
                field.name,
                PyarrowFieldParser.to_paimon_type(field.type, True),
                field.metadata and field.metadata[b"description"].decode(),
            )
            for field in schema
            if field.name not in table.field_names
        ]
        if changes:
            self.alter(record.table, changes)
        return self.table(record.table) if changes else table

    def alter(self, name: str, changes: list[Any]) -> None:
        self.catalog.alter_table(Identifier(self.dataset, name), changes)

    def snapshot(self, name: str) -> Snapshot | None:
        table = self.table(name)
        return None if table is None else table.snapshot_manager().get_latest_snapshot()

    def rows(self, record: type[R], snapshot: Snapshot | None = None) -> list[R]:
        """A record table's rows in the given snapshot, or else the latest."""
        snapshot = snapshot or self.snapshot(record.table)
        if snapshot is None:
            return []
        known = self._rows.get(record.table)
        if known is None or known[0] != snapshot.delta_manifest_list:
            table: Any = self.table(record.table)
            rows = _read(table.copy({"scan.snapshot-id": str(snapshot.id)}), record).to_pylist()
            known = self._rows[record.table] = snapshot.delta_manifest_list, [record(**row) for row in rows]
        return list(known[1])

    def tagged(self, record: type[Record], tag: str) -> pa.Table:
        """A record table as a release has it."""
        return _read(self.table(record.table, tag), record)

    def replace(self, record: type[R], rows: Sequence[R], properties: dict[str, str] | None = None) -> bool:
        """Make these the table's rows in one commit. Commits nothing, and says so, if they already are."""
        if properties is None and self.snapshot(record.table) and list(rows) == self.rows(record):
            return False
        table = self.record_table(record)
        builder = table.new_batch_write_builder().overwrite()
        # The table's own schema: a column that the record no longer has is left null.
        values = pa.Table.from_pylist([vars(row) for row in rows], PyarrowFieldParser.from_paimon_schema(table.fields))
        writer = builder.new_write()
        try:
            writer.write_arrow(values)
            messages = writer.prepare_commit()
        except BaseException:
            writer.abort()
            raise
        writer.close()
        commit(builder, messages, properties)
        # As a read would give them: 30 comes back as 30.0, and digests must not tell the two apart.
        stored = [record(**row) for row in conformed(values, record).to_pylist()]
        self._rows[record.table] = table.snapshot_manager().get_latest_snapshot().delta_manifest_list, stored
        return True


# An empty table needs a snapshot too, or a release could not tag it.
ALWAYS_COMMIT = {"snapshot.ignore-empty-commit": "false", "dynamic-partition-overwrite": "false"}


def commit(builder: Any, messages: Sequence[CommitMessage], properties: dict[str, str] | None) -> None:
    """Commit durably. Files stay if this fails, since a failure can come after the snapshot is published."""
    if isinstance(builder.table.file_io, DurableFileIO):
        builder.table.file_io.sync_before_next_snapshot(file.file_path for each in messages for file in each.new_files)
    else:
        # The file system asks again, but there pypaimon would log the refusal with a traceback.
        lease.confirm(builder.table.table_path.rpartition("/")[0])
    committer = builder.new_commit()
    paimon.merge_manifests_on(committer)
    try:
        committer.commit(list(messages), snapshot_properties=properties)
    finally:
        committer.close()


def discard(table: Table, messages: Iterable[CommitMessage]) -> None:
    """Remove staged files that no commit has been tried with."""
    for message in messages:
        for file in message.new_files:
            table.file_io.delete_quietly(file.file_path)


def _read(table: Table, record: type[Record]) -> pa.Table:
    builder = table.new_read_builder()
    return conformed(builder.new_read().to_arrow(builder.new_scan().plan().splits()), record)
