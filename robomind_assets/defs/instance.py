"""The Dagster instance that `robomind build` and `robomind ui` share, so that the UI shows every build."""

import json
import os
from pathlib import Path
from typing import Any

import dagster as dg
from filelock import FileLock
from sqlalchemy import Engine, event

from robomind_assets.lake.read import cache
from robomind_assets.model.layout import digest


def home(warehouse: str) -> Path:
    """DAGSTER_HOME, or else a cache folder for this warehouse. It holds history only; no decision rests on it."""
    if chosen := os.environ.get("DAGSTER_HOME"):
        return Path(chosen).expanduser()
    folder = cache.folder("dagster", digest(warehouse))
    if not (folder / "dagster.yaml").exists():
        (folder / "dagster.yaml").write_text(json.dumps(_configuration(folder)))
    return folder


def _configuration(folder: Path) -> dict[str, object]:
    # By default Dagster creates a database for every run, which takes longer than a small build.
    events = {"module": "dagster._core.storage.event_log", "class": "ConsolidatedSqliteEventLogStorage"}
    return {
        "telemetry": {"enabled": False},
        # Capturing output starts four helper processes, and takes the terminal from the progress bars.
        "compute_logs": {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"},
        "nux": {"enabled": False},
        "event_log_storage": events | {"config": {"base_dir": str(folder / "history")}},
    }


@event.listens_for(Engine, "do_connect")
def _connect_without_fsync(dialect: Any, record: Any, arguments: Any, options: Any) -> Any:
    """Dagster syncs its history at every event, queueing behind the frames being written. Ours is only a cache."""
    if dialect.name != "sqlite" or not Path(arguments[0]).is_relative_to(cache.root()):
        return None
    connection = dialect.connect(*arguments, **options)
    connection.execute("PRAGMA synchronous = OFF")
    return connection


def open_instance(warehouse: str) -> dg.DagsterInstance:
    # Two first builds at once would both try to create the instance's tables.
    with FileLock(cache.folder("dagster") / "setup.lock"):
        return dg.DagsterInstance.from_config(str(home(warehouse)))
