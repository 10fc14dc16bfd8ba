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

from robomind_assets.lake.paimon.commits import MOST_MANIFESTS
from robomind_assets.lake.paimon.table import Table
from robomind_assets.lake.paimon.types import DataFile, Snapshot


def parse_snapshot(text: str) -> Snapshot:
    """The content of a snapshot file or of a tag."""
    snapshot: Snapshot = JSON.from_json(text, PaimonSnapshot)
    return snapshot


def live_files(table: Table, snapshot: Snapshot | None, row_ids: Sequence[int] | None = None) -> list[DataFile]:
    """A snapshot's data files, or those that hold any of these sorted rows. Planning a scan would read them all."""

    def wanted(first: int | None, last: int | None) -> bool:
        if row_ids is None or first is None or last is None:
            return True
        return bisect_left(row_ids, first) < bisect_right(row_ids, last)

    def is_wanted(entry: dict[str, Any]) -> bool:
        first = entry["_FILE"]["_FIRST_ROW_ID"]
        return wanted(first, (first or 0) + entry["_FILE"]["_ROW_COUNT"] - 1)

    names = [
        each
        for each in ManifestListManager(table.handle).read_all(snapshot)
        if wanted(each.min_row_id, each.max_row_id)
    ]
    entries = ManifestFileManager(table.handle).read_entries_parallel(names, early_record_filter=is_wanted)
    return [each.file for each in _with_paths(table, entries)]


def _with_paths(table: Table, entries: list[Any]) -> list[Any]:
    folder = canonical_data_file_path(table.handle, (), 0, "")
    for each in entries:
        each.file.file_path = folder + each.file.file_name
    return entries


def indexes(table: Table, snapshot: Snapshot) -> list[Any]:
    if not snapshot.index_manifest:
        return []
    # pypaimon takes a missing index manifest for an empty one, which would bring deleted rows back.
    if not table.handle.file_io.exists(path := f"{table.path}/manifest/{snapshot.index_manifest}"):
        raise FileNotFoundError(path)
    return list(IndexManifestFile(table.handle).read(snapshot.index_manifest))


class Manifests:
    """What the snapshots of one table hold and need. Snapshots taken in order, either way, read each manifest once."""

    def __init__(self, table: Table) -> None:
        self._table, self._lists, self._files = (
            table,
            ManifestListManager(table.handle),
            ManifestFileManager(table.handle),
        )
        self._changes = lru_cache(16 * MOST_MANIFESTS)(self._read_changes)
        self._entries: dict[str, list[Any]] = {}

    def live_files(self, snapshot: Snapshot) -> list[DataFile]:
        self._entries = {
            name: self._entries.get(name) or _with_paths(self._table, self._files.read(name))
            for name in (each.file_name for each in self._lists.read_all(snapshot))
        }
        entries = [entry for each in self._entries.values() for entry in each]
        deleted = {entry.file.file_name for entry in entries if entry.kind}
        return [entry.file for entry in entries if entry.file.file_name not in deleted]

    def needed(self, snapshot: Snapshot, data_files: set[str]) -> set[str]:
        """The names of a snapshot's manifests and indexes, and those of these data files that it holds."""
        names = [each.file_name for each in (*self._lists.read_all(snapshot), *self._lists.read_changelog(snapshot))]
        files: set[str] = set()
        for added, deleted in map(self._changes, names if data_files else ()):
            files -= deleted & data_files
            files |= added & data_files
        files.update(names, (each.index_file.file_name for each in indexes(self._table, snapshot)))
        own = snapshot.base_manifest_list, snapshot.delta_manifest_list, snapshot.changelog_manifest_list
        files.update(filter(None, (*own, snapshot.index_manifest)))
        return files

    def _read_changes(self, manifest: str) -> tuple[set[str], set[str]]:
        by_kind: tuple[set[str], set[str]] = set(), set()

        def note(entry: dict[str, Any]) -> None:
            by_kind[entry["_KIND"]].update((entry["_FILE"]["_FILE_NAME"], *entry["_FILE"]["_EXTRA_FILES"]))

        # A filter that passes nothing sees the bare records, and spares building an object for each.
        self._files.read(manifest, early_record_filter=note)
        return by_kind
