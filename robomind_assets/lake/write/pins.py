"""Releases that `gc` may not drop, each held by a named holder. Writers hold the dataset's lock."""

import re
import shlex

from robomind_assets.lake import paths
from robomind_assets.lake.database import Database
from robomind_assets.model.errors import unknown
from robomind_assets.model.records import Pin


def holders(db: Database, release: str) -> list[str]:
    return [pin.holder for pin in db.rows(Pin) if pin.release == release]


def pin(db: Database, release: str, holder: str) -> None:
    if release not in (names := paths.release_names(db.warehouse, db.dataset)):
        raise unknown("release", release, names, f"These are the releases of {db.dataset}.")
    if holder not in holders(db, release):
        db.replace(Pin, [*db.rows(Pin), Pin(release, holder)])


def unpin(db: Database, release: str, holder: str) -> bool:
    """Whether it was pinned by this holder."""
    if was_pinned := holder in holders(db, release):
        db.replace(Pin, [pin for pin in db.rows(Pin) if pin != Pin(release, holder)])
    return was_pinned


def mixture_holder(mixture: str, release: str) -> str:
    return f"mixture {mixture} {release}"


def freeing_command(dataset: str, release: str, holder: str) -> str:
    """A mixture's pin goes with its release, which could not be read without it."""
    if mixture := re.fullmatch(mixture_holder(r"(\S+)", r"(v\d+)"), holder):
        return f"robomind gc {mixture[1]} --drop-release {mixture[2]}"
    return f"robomind gc {dataset} --unpin {release} --holder {shlex.quote(holder)}"
