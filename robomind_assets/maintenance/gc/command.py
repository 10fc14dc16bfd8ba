"""`robomind gc`."""

from collections.abc import Collection

from robomind_assets.execution.context import warehouse_errors
from robomind_assets.execution.progress import Progress
from robomind_assets.lake.database import Database
from robomind_assets.lake.write import recovery
from robomind_assets.maintenance.gc import orphans
from robomind_assets.settings import Settings
from robomind_assets.storage.lock import writer_lock


def collect_garbage(
    settings: Settings,
    dataset: str,
    drop: Collection[str] = (),
    dry_run: bool = False,
    progress: Progress | None = None,
) -> orphans.Collected:
    """Under the writer's lock, without which a running build's staged files would pass for orphans."""
    notify = (progress or Progress()).note
    with warehouse_errors(settings.warehouse):
        db = Database(settings.warehouse, dataset)
        with writer_lock(db.folder, settings.wait_seconds, notify):
            if not dry_run:
                recovery.repair(db, notify, every_release=True)
            return orphans.collect(db, drop, dry_run)
