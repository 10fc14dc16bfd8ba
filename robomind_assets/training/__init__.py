"""Training from a release. Nothing here loads Dagster, and opening a release does not load torch."""
