"""Putting tables right after a crash, before anything is written to them."""

from collections.abc import Callable

from robomind_assets.lake.database import Database


def repair(db: Database, notify: Callable[[str], None]) -> None:
    pass
