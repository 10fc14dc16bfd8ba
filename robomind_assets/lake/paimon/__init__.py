"""Every use of pypaimon below its documented surface, so that an upgrade has one folder to check."""

import logging

from robomind_assets.lake.paimon.blobs import (
    BlobFile,
    blob_spans,
    descriptors,
    is_blob,
    parse_descriptors,
    parse_location,
)
from robomind_assets.lake.paimon.deletions import deleted_rows, deletion
from robomind_assets.lake.paimon.groups import read_columns, row_id_updater
from robomind_assets.lake.paimon.manifests import Manifests, live_files, merge_manifests_on, parse_snapshot, snapshot_of
from robomind_assets.lake.paimon.types import CommitMessage, DataFile, Snapshot, Table

__all__ = [
    "BlobFile",
    "CommitMessage",
    "DataFile",
    "Manifests",
    "Snapshot",
    "Table",
    "blob_spans",
    "deleted_rows",
    "deletion",
    "descriptors",
    "is_blob",
    "live_files",
    "merge_manifests_on",
    "parse_descriptors",
    "parse_location",
    "parse_snapshot",
    "read_columns",
    "row_id_updater",
    "snapshot_of",
]

# pypaimon logs a traceback for a failed commit and then raises it too. With no handler, users would get both.
logging.getLogger("pypaimon").addHandler(logging.NullHandler())
