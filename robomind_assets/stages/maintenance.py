"""`robomind gc`, and choosing the datasets that maintenance works on."""

from collections.abc import Collection, Sequence

from robomind_assets.errors import RobomindError, unknown
from robomind_assets.lake import garbage, places, recovery
from robomind_assets.lake.database import Database
from robomind_assets.lake.lock import writer_lock
from robomind_assets.settings import Settings
from robomind_assets.stages.progress import Progress
from robomind_assets.stages.run import warehouse_errors


def built_datasets(warehouse: str, named: Sequence[str] = ()) -> list[str]:
    if not (known := places.dataset_names(warehouse)):
        raise RobomindError(f"{warehouse} holds no dataset. Check the path, or run `robomind build`.")
    for name in named:
        if name not in known:
            raise unknown("dataset", name, known)
    return list(dict.fromkeys(named)) or known


def collect_garbage(
    settings: Settings,
    dataset: str,
    drop: Collection[str] = (),
    dry_run: bool = False,
    progress: Progress | None = None,
) -> garbage.Collected:
    """Under the writer's lock, without which a running build's staged files would pass for orphans."""
    notify = (progress or Progress()).note
    with warehouse_errors(settings.warehouse):
        db = Database(settings.warehouse, dataset)
        with writer_lock(db.folder, settings.wait_seconds, notify):
            if not dry_run:
                recovery.repair(db, notify, every_release=True)
            return garbage.collect(db, drop, dry_run)
