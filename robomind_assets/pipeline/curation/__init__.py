"""Which episodes and frames a release made now would hold."""
