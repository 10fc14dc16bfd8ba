"""Changing a dataset's tables: staging, commits, row-id updates, publishing and recovery. The caller holds the lock."""
