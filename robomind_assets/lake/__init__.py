"""The warehouse: schemas, commits, row-id updates and releases. The only importer of pypaimon."""

FORMAT_VERSION = 1
