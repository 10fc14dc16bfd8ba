"""Snapshots and their manifests: which files they hold."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from pypaimon.common.json_util import JSON
from pypaimon.manifest.index_manifest_file import IndexManifestFile
from pypaimon.manifest.manifest_file_manager import ManifestFileManager
from pypaimon.manifest.manifest_list_manager import ManifestListManager
from pypaimon.snapshot.snapshot import Snapshot as PaimonSnapshot
from pypaimon.utils.file_store_path_factory import canonical_data_file_path

from robomind_assets import storage
from robomind_assets.lake.paimon.commits import MOST_MANIFESTS
from robomind_assets.lake.paimon.damage import naming_damaged_manifests
from robomind_assets.lake.paimon.table import Table
from robomind_assets.lake.paimon.types import DataFile, Snapshot


def parse_snapshot(text: str) -> Snapshot:
    """The content of a snapshot file or of a tag."""
    snapshot: Snapshot = JSON.from_json(text, PaimonSnapshot)
    return snapshot


def indexes(table: Table, snapshot: Snapshot) -> list[Any]:
    if not snapshot.index_manifest:
        return []
    # pypaimon takes a missing index manifest for an empty one, which would bring deleted rows back.
    if not table.handle.file_io.exists(path := f"{table.path}/manifest/{snapshot.index_manifest}"):
        raise FileNotFoundError(path)
    return list(IndexManifestFile(table.handle).read(snapshot.index_manifest))


def live_files(table: Table, snapshot: Snapshot, row_ids: Sequence[int] | None = None) -> list[DataFile]:
    """A snapshot's data files, or those that hold any of these sorted rows. Planning a scan would read them all."""
    return Manifests(table, row_ids).live_files(snapshot)


class Manifests:
    """What the snapshots of one table hold and need. Snapshots taken in order, either way, read each manifest once.

    Building a file's object is most of the cost, so with `row_ids` it is built only for files that hold any of them.
    """

    def __init__(self, table: Table, row_ids: Sequence[int] | None = None) -> None:
        self._table, self._row_ids = table, row_ids
        self._lists, self._files = ManifestListManager(table.handle), ManifestFileManager(table.handle)
        self._folder = canonical_data_file_path(table.handle, (), 0, "")
        self._changes = lru_cache(4 * MOST_MANIFESTS)(self._read_changes)

    def live_files(self, snapshot: Snapshot) -> list[DataFile]:
        with naming_damaged_manifests(self._table.path):
            manifests = self._lists.read_all(snapshot)
            names = [each.file_name for each in manifests if self._wanted(each.min_row_id, each.max_row_id)]
            return [file for file in self._live(names).values() if file]

    def needed(self, snapshot: Snapshot, data_files: set[str]) -> set[str]:
        """The names of a snapshot's manifests and indexes, and those of these data files that it holds."""
        manifests = *self._lists.read_all(snapshot), *self._lists.read_changelog(snapshot)
        names = [manifest.file_name for manifest in manifests]
        files = self._live(names).keys() & data_files if data_files else set()
        files.update(names, (index.index_file.file_name for index in indexes(self._table, snapshot)))
        own = snapshot.base_manifest_list, snapshot.delta_manifest_list, snapshot.changelog_manifest_list
        files.update(filter(None, (*own, snapshot.index_manifest)))
        return files

    def _live(self, manifests: list[str]) -> dict[str, DataFile | None]:
        live: dict[str, DataFile | None] = {}
        for added, deleted in storage.overlapped(self._changes, manifests, self._folder):
            for name in deleted:
                live.pop(name, None)
            live |= added
        return live

    def _wanted(self, first: int | None, last: int | None) -> bool:
        if self._row_ids is None or first is None or last is None:
            return self._row_ids != ()
        return bisect_left(self._row_ids, first) < bisect_right(self._row_ids, last)

    def _read_changes(self, manifest: str) -> tuple[dict[str, DataFile | None], list[str]]:
        """The files that a manifest adds, by name, and the names of those that it deletes."""
        added: dict[str, DataFile | None] = {}
        deleted: list[str] = []

        def note(entry: dict[str, Any]) -> bool:
            file, first = entry["_FILE"], entry["_FILE"]["_FIRST_ROW_ID"]
            names = file["_FILE_NAME"], *file["_EXTRA_FILES"]
            if entry["_KIND"]:
                deleted.extend(names)
                return False
            added.update(dict.fromkeys(names))
            return self._wanted(first, (first or 0) + file["_ROW_COUNT"] - 1)

        for entry in self._files.read(manifest, early_record_filter=note):
            entry.file.file_path = self._folder + entry.file.file_name
            added[entry.file.file_name] = entry.file
        return added, deleted
