"""The Dagster instance that `robomind build` and `robomind ui` share, so that the UI shows every build."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dagster as dg
from filelock import FileLock

from robomind_assets.defs import history
from robomind_assets.lake.read import cache
from robomind_assets.model.layout import digest


def home(warehouse: str) -> Path:
    """DAGSTER_HOME, or else a cache folder for this warehouse. It holds history only; no decision rests on it."""
    if chosen := os.environ.get("DAGSTER_HOME"):
        return Path(chosen).expanduser()
    folder = cache.folder("dagster", digest(warehouse))
    history.create(folder / "history")
    return folder


def open_instance(warehouse: str) -> dg.DagsterInstance:
    """The whole instance, as the UI and its daemon need it."""
    folder = home(warehouse)
    if not os.environ.get("DAGSTER_HOME"):
        (folder / "dagster.yaml").write_text(json.dumps(_configuration(folder)))
    # Two first builds at once would both try to create the instance's tables.
    with FileLock(cache.folder("dagster") / "setup.lock"):
        return dg.DagsterInstance.from_config(str(folder))


@contextmanager
def recording_instance(warehouse: str) -> Iterator[dg.DagsterInstance]:
    """Enough of the instance to record a run in this process."""
    own = os.environ.get("DAGSTER_HOME")
    with open_instance(warehouse) if own else history.recorder(home(warehouse) / "history") as instance:
        yield instance


def _configuration(folder: Path) -> dict[str, object]:
    # By default Dagster creates a database for every run, which takes longer than a small build.
    events = {"module": "dagster._core.storage.event_log", "class": "ConsolidatedSqliteEventLogStorage"}
    return {
        "telemetry": {"enabled": False},
        # Capturing output starts four helper processes for every run.
        "compute_logs": {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"},
        "nux": {"enabled": False},
        # Fails a run whose process died before it started.
        "run_monitoring": {"enabled": True, "poll_interval_seconds": 30},
        "event_log_storage": events | {"config": {"base_dir": str(folder / "history")}},
    }
