"""RoboMIND's `failure_data`, whose paths do not say which robot an episode is of."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from robomind_assets import storage
from robomind_assets.formats.hdf5 import robots
from robomind_assets.formats.hdf5.file import open_file, reading
from robomind_assets.lake.read import cache
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Signal, digest
from robomind_assets.settings import DatasetSettings

FAILURES = "failure_data"


def by_robot(paths: Sequence[str], options: storage.Options) -> dict[str, list[str]]:
    """The files under a name for their robot. Those that cannot be read go with most, to be rejected there."""
    names = _cached_names(paths, options)
    usual = next((name for name, _ in Counter(filter(None, names)).most_common(1)), "")
    grouped = defaultdict(list)
    for path, name in zip(paths, names, strict=True):
        grouped[name or usual].append(path)
    return grouped


def _cached_names(paths: Sequence[str], options: storage.Options) -> list[str]:
    """Every build of the data folder asks, and there are thousands of files."""

    def write(file: Path) -> None:
        file.write_text(json.dumps([_robot(path, options) for path in paths]), encoding="utf-8")

    key = digest(FAILURES, list(paths), [storage.fingerprint(file) for file in storage.infos(paths, options)])
    file = cache.file(key, "robots.json", write)
    names = json.loads(file.read_text(encoding="utf-8"))
    return [name or _robot(path, options) for path, name in zip(paths, names, strict=True)]


def _robot(path: str, options: storage.Options) -> str:
    try:
        with open_file(path, options) as file, reading():
            signals = {
                name: Signal(name=name, dtype=dataset.dtype.name, shape=dataset.shape[1:])
                for name, dataset in file.tree().datasets.items()
                if dataset.shape and dataset.dtype.kind in "iuf"
            }
            robot = robots.identify(signals, FAILURES, DatasetSettings())
            state = robots.recipe(robots.built_in()[robot], signals).state
    except BadEpisode:
        return ""
    return "arm{}_hand{}".format(*(signals[name].width for name in state)) if robot == FAILURES else robot
