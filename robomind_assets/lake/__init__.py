"""The warehouse: schemas, commits, row-id updates, releases and maintenance. The only importer of pypaimon."""

FORMAT_VERSION = 1
