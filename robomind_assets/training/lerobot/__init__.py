"""Releases and custom readers as LeRobot datasets. Only `backend` and `trainer` need LeRobot itself."""
