"""Hooks into pypaimon's commit that keep it quick on a table with a long history."""

import uuid
from typing import Any

from pypaimon.manifest.manifest_file_manager import ManifestFileManager
from pypaimon.manifest.manifest_list_manager import ManifestListManager

from robomind_assets.lake.paimon.types import Snapshot

MOST_MANIFESTS = 16


class _MergingManifests(ManifestListManager):  # type: ignore[misc]
    def read_all(self, snapshot: Snapshot) -> list[Any]:
        manifests = super().read_all(snapshot)
        if len(manifests) < MOST_MANIFESTS:
            return list(manifests)
        # A manifest that outweighs all later ones stays, so an entry is rewritten a logarithmic number of times.
        kept, sizes = 0, [manifest.num_added_files for manifest in manifests]
        if not any(manifest.num_deleted_files for manifest in manifests):
            while kept < MOST_MANIFESTS // 2 and sizes[kept] > sum(sizes[kept + 1 :]):
                kept += 1
        files = ManifestFileManager(self.table)
        live = files.read_entries_parallel(manifests[kept:], drop_stats=False)
        merged = files.rolling_write(live, self.table.options.manifest_target_size(), f"manifest-{uuid.uuid4()}")
        return [*manifests[:kept], *merged]


def merge_manifests_on(commit: Any) -> None:
    """Make a commit merge its base manifests, as Java's does. Otherwise planning slows with every commit ever made."""
    commit.file_store_commit.manifest_list_manager = _MergingManifests(commit.table)
    _check_blob_ranges_by_lookup(commit.file_store_commit.conflict_detection)


def _check_blob_ranges_by_lookup(detection: Any) -> None:
    """pypaimon searches all groups for each blob file's, which takes minutes a commit at 10,000 groups."""
    search = detection._check_dedicated_file_row_id_range_conflicts

    def check(data: list[Any], blobs: list[Any]) -> Any:
        groups = {(entry.file.first_row_id, entry.file.row_count) for entry in data}
        return search(data, [blob for blob in blobs if (blob.file.first_row_id, blob.file.row_count) not in groups])

    detection._check_dedicated_file_row_id_range_conflicts = check
