"""One dataset's Paimon database: its tables, and the small ones that are read and rewritten whole."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import pyarrow as pa

from robomind_assets import storage
from robomind_assets.lake import FORMAT_VERSION, paths
from robomind_assets.lake.paimon import RESTORE, Catalog, DamagedTable, DataFile, Manifests, Snapshot, Table
from robomind_assets.lake.parquet import DamagedFile, read_parquet
from robomind_assets.lake.schemas import conformed, records_in, schema_of
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.records import RECORDS, Record

FORMAT_OPTION = "robomind.format-version"
# An empty table needs a snapshot too, or a release could not tag it.
ALWAYS_COMMIT = {"snapshot.ignore-empty-commit": "false", "dynamic-partition-overwrite": "false"}


class Database:
    """Reading needs no lock and writes nothing. Writers hold `lock.writer_lock` on `folder`."""

    def __init__(self, warehouse: str, dataset: str) -> None:
        self.warehouse, self.dataset = warehouse, dataset
        self.folder = paths.dataset_folder(warehouse, dataset)
        self.catalog = Catalog(warehouse, dataset, self.folder)
        self._rows: dict[str, tuple[str, list[Any]]] = {}
        self._handles: dict[str, Table | None] = {}
        self._manifests: dict[str, Manifests] = {}

    def table(self, name: str, tag: str | None = None) -> Table | None:
        """A fresh handle, since a commit through an old one would record an old schema. None if there is no table."""
        table = self.catalog.table(name, tag)
        if table and (version := table.options.get(FORMAT_OPTION)) != str(FORMAT_VERSION):
            raise RobomindError(
                f"{table.path} has format version {version}, and this program reads {FORMAT_VERSION}. "
                "Upgrade robomind_assets, or choose another warehouse."
            )
        return table

    def existing_table(self, name: str, tag: str | None = None) -> Table:
        if (table := self.table(name, tag)) is None:
            raise RobomindError(f"{self.folder}/{name} is missing. Restore it, or run `robomind build`.")
        return table

    def create(self, name: str, schema: pa.Schema, comment: str, options: Mapping[str, str]) -> Table:
        """The table, created if it is not there."""
        if (table := self.table(name)) is not None:
            return table
        self.catalog.create_table(name, schema, comment, {FORMAT_OPTION: str(FORMAT_VERSION), **options})
        return self.existing_table(name)

    def record_table(self, record: type[Record]) -> Table:
        """A record's table, created if it is not there, with a column for every field that the record has gained."""
        schema = schema_of(record)
        table = self.create(record.table, schema, (record.__doc__ or "").partition("\n")[0], ALWAYS_COMMIT)
        if not (gained := [field for field in schema if field.name not in table.schema.names]):
            return table
        self.catalog.add_columns(
            record.table,
            ((field.name, field.type, field.metadata and field.metadata[b"description"].decode()) for field in gained),
        )
        return self.existing_table(record.table)

    def snapshot(self, name: str) -> Snapshot | None:
        # A build asks a hundred times. An old handle finds the latest snapshot too, without reading the schema again.
        table = self._handles[name] = self._handles.get(name) or self.table(name)
        return table.snapshot() if table else None

    def prefetch_snapshots(self) -> None:
        """On S3 each costs ten requests, whose answers the lease's holder keeps. Stages would ask one by one."""
        if storage.is_s3(self.folder):
            storage.overlapped(self.snapshot, [record.table for record in RECORDS], self.folder)

    def rows[R: Record](self, record: type[R], snapshot: Snapshot | None = None) -> list[R]:
        """A record table's rows in the given snapshot, or else the latest."""
        snapshot = snapshot or self.snapshot(record.table)
        if snapshot is None:
            return []
        known = self._rows.get(record.table)
        if known is None or known[0] != snapshot.delta_manifest_list:
            known = self._remember(record, snapshot, self.read(record, snapshot))
        return list(known[1])

    def tagged(self, record: type[Record], tag: str) -> pa.Table:
        """A record table as a release has it."""
        return self.read(record, cast(Snapshot, self.existing_table(record.table, tag).snapshot()))

    def read(self, record: type[Record], snapshot: Snapshot) -> pa.Table:
        """A record table in one snapshot, with the record's present schema."""
        try:
            parts = [read_parquet(file.file_path) for file in self.live_files(record.table, snapshot)]
        except DamagedFile as error:
            raise DamagedTable(f"{error.args[0]} {RESTORE}") from error
        return pa.concat_tables([conformed(part, record) for part in parts] or [schema_of(record).empty_table()])

    def live_files(self, name: str, snapshot: Snapshot) -> list[DataFile]:
        """A snapshot's data files. Those of one table share most of their manifests, which are read once."""
        if name not in self._manifests:
            self._manifests[name] = Manifests(self._handles.get(name) or self.existing_table(name))
        return self._manifests[name].live_files(snapshot)

    def replace[R: Record](self, record: type[R], rows: Sequence[R], properties: dict[str, str] | None = None) -> bool:
        """Make these the table's rows in one commit. Commits nothing, and says so, if they already are."""
        if properties is None and self.snapshot(record.table) and list(rows) == self.rows(record):
            return False
        table = self.record_table(record)
        # The table's own schema: a column that the record no longer has is left null.
        values = pa.Table.from_pylist([vars(row) for row in rows], table.schema)
        self._remember(record, table.commit(table.stage(values), properties, overwrite=True), conformed(values, record))
        return True

    def _remember(self, record: type[Record], snapshot: Snapshot, stored: pa.Table) -> tuple[str, list[Any]]:
        """Always from Arrow, since 30 is read back as 30.0, and digests must not tell the two apart."""
        self._rows[record.table] = snapshot.delta_manifest_list, records_in(stored, record)
        return self._rows[record.table]
