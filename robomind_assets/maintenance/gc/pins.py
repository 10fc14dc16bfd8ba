"""Pinning releases by hand, and dropping a mixture's releases, which frees those that they pin."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from robomind_assets.execution.context import warehouse_errors
from robomind_assets.execution.progress import Progress
from robomind_assets.lake import paths
from robomind_assets.lake.database import Database
from robomind_assets.lake.write import pins, recovery
from robomind_assets.model.errors import RobomindError, unknown
from robomind_assets.model.records import MixtureRow
from robomind_assets.settings import Settings


@contextmanager
def _writing(settings: Settings, name: str, progress: Progress) -> Iterator[Database]:
    with warehouse_errors(settings.warehouse):
        db = Database(settings.warehouse, name)
        with recovery.writing(db, settings.wait_seconds, progress.note):
            yield db


def set_pins(
    settings: Settings, dataset: str, pin: Collection[str], unpin: Collection[str], holder: str, progress: Progress
) -> None:
    with _writing(settings, dataset, progress) as db:
        for release in pin:
            pins.pin(db, release, holder)
        for release in unpin:
            if not pins.unpin(db, release, holder):
                others = ", ".join(map(repr, pins.holders(db, release))) or "nobody"
                raise RobomindError(f"{dataset} {release} is not pinned by {holder!r}. It is pinned by {others}.")


def repair_mixtures(settings: Settings, progress: Progress) -> None:
    for mixture in paths.mixture_names(settings.warehouse):
        with _writing(settings, mixture, progress):
            pass


def drop_mixture_releases(
    settings: Settings, mixture: str, drop: Collection[str], dry_run: bool, progress: Progress
) -> None:
    """A release goes before its pins do. Dropping it again frees any that an interruption left."""
    unlocked = nullcontext(Database(settings.warehouse, mixture))
    with unlocked if dry_run else _writing(settings, mixture, progress) as db:
        rows = {row.name: row for row in db.rows(MixtureRow)}
        for name in set(drop) - rows.keys():
            raise unknown("release", name, (row.name for row in rows.values() if not row.dropped))
        if dry_run:
            return
        db.replace(MixtureRow, [replace(row, dropped=True) if row.name in drop else row for row in rows.values()])
        built = paths.dataset_names(settings.warehouse)
        for name in drop:
            for member in (member for member in rows[name].members if member["dataset"] in built):
                with _writing(settings, member["dataset"], progress) as own:
                    pins.unpin(own, member["release"], pins.mixture_holder(mixture, name))
