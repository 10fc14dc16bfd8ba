"""Releases and custom readers as LeRobot datasets. Only `backend`, `patch` and `trainer` need LeRobot itself."""
