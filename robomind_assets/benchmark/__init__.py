"""The paired ACT benchmark and the comparison with peers."""
