"""Every use of pypaimon, behind types of ours, so that an upgrade has one folder to check."""

import logging

from robomind_assets.lake.paimon.blobs import (
    BlobFile,
    WrittenBlob,
    blob_spans,
    descriptors,
    is_blob,
    parse_descriptors,
    parse_location,
)
from robomind_assets.lake.paimon.damage import RESTORE, DamagedTable, TornTable
from robomind_assets.lake.paimon.deletions import deleted_row_count, deletion
from robomind_assets.lake.paimon.groups import ROW_ID, read_columns, replace_columns, update_group
from robomind_assets.lake.paimon.manifests import Manifests, live_files, parse_snapshot
from robomind_assets.lake.paimon.table import DESCRIPTOR_COMMENT, Catalog, Table
from robomind_assets.lake.paimon.types import CommitMessage, DataFile, Snapshot

__all__ = [
    "DESCRIPTOR_COMMENT",
    "RESTORE",
    "ROW_ID",
    "BlobFile",
    "Catalog",
    "CommitMessage",
    "DamagedTable",
    "DataFile",
    "Manifests",
    "Snapshot",
    "Table",
    "TornTable",
    "WrittenBlob",
    "blob_spans",
    "deleted_row_count",
    "deletion",
    "descriptors",
    "is_blob",
    "live_files",
    "parse_descriptors",
    "parse_location",
    "parse_snapshot",
    "read_columns",
    "replace_columns",
    "update_group",
]

# pypaimon logs a traceback for a failed commit and then raises it too. With no handler, users would get both.
logging.getLogger("pypaimon").addHandler(logging.NullHandler())
