"""Columns that are backfilled into `frames` by row id, without rewriting a picture."""
