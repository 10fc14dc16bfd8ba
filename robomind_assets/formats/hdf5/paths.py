"""What an HDF5 file's path says: its dataset, its key and its labels."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from robomind_assets import storage
from robomind_assets.formats.base import Found, Listing, dataset_name
from robomind_assets.formats.hdf5.failures import FAILURES, by_robot
from robomind_assets.formats.hdf5.robotwin import ROBOTWIN_FILE
from robomind_assets.model.records import RawFile

SUFFIXES = (".hdf5", ".h5")
OUTCOMES = {"success_episodes": True, "failed_episodes": False}
SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val"}
RELEASE_FOLDER = re.compile(r"benchmark\d+_\d+\w*", re.IGNORECASE)
ALOHA_FILE = re.compile(r"episode_\d+\.(hdf5|h5)", re.IGNORECASE)


@dataclass(frozen=True)
class RobomindPath:
    """Where an episode sits in RoboMIND's folders. `parts` run from the embodiment folder to the file."""

    parts: list[str]
    release_folder: str | None

    @classmethod
    def of(cls, path: str) -> RobomindPath | None:
        parts = path.split("/")
        lowered = [part.lower() for part in parts]
        outcome = max((i for i, part in enumerate(lowered[:-1]) if part in OUTCOMES), default=-1)
        start = outcome - 2 if outcome >= 2 else len(parts) - 6
        if start < 0 or (outcome < 2 and lowered[start] != FAILURES):
            return None
        above = parts[start - 1] if start else ""
        return cls(parts[start:], above if RELEASE_FOLDER.fullmatch(above) else None)

    @property
    def embodiment(self) -> str:
        return self.parts[0]

    @property
    def task(self) -> str:
        return self.parts[1]

    @property
    def key(self) -> str:
        return "/".join([self.release_folder, *self.parts] if self.release_folder else self.parts)

    @property
    def success(self) -> bool:
        return self.embodiment.lower() != FAILURES and OUTCOMES.get(self.parts[2].lower(), False)

    @property
    def failure_reason(self) -> str | None:
        return None if self.parts[2].lower() in OUTCOMES else self.parts[2]

    @property
    def split(self) -> str | None:
        return SPLITS.get(self.parts[3].lower())


def find(listing: Listing) -> Iterator[Found]:
    keys: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for path in listing.files:
        if path.lower().endswith(SUFFIXES) and (claimed := claim(path, listing)):
            keys[listing.dataset or dataset_name(claimed[0])].append((claimed[1], path))
    if FAILURES in keys and not listing.dataset:
        _split_failures(keys, listing)
    for name, episodes in keys.items():
        options = listing.datasets[name].storage_options if name in listing.datasets else None
        yield Found(name, partial(_fingerprint, episodes, options), taken=[path for _, path in episodes])


def _split_failures(keys: dict[str, list[tuple[str, str]]], listing: Listing) -> None:
    """A dataset for each robot, if there are several. One that was built from the whole folder keeps all its files."""
    episodes = keys[FAILURES]
    robots = by_robot(sorted(printable(path) for _, path in episodes), None)
    for robot, paths in robots.items():
        if len(robots) > 1 or f"{FAILURES}_{robot}" in listing.datasets:
            own = set(paths)
            keys[f"{FAILURES}_{robot}"] = [(key, path) for key, path in episodes if printable(path) in own]
            if FAILURES not in listing.datasets:
                keys.pop(FAILURES, None)


def claim(path: str, listing: Listing) -> tuple[str, str] | None:
    """The folder that names a file's dataset, and its episode key."""
    if place := RobomindPath.of(path):
        return place.embodiment, place.key
    parts = path.split("/")
    root = min(listing.root.count("/"), len(parts) - 2)
    if listing.dataset:
        return parts[root], "/".join(parts[root:])
    for i in range(root, len(parts) - 1):
        described = listing.datasets.get(dataset_name(parts[i]))
        if described and (described.state or described.robot):
            return parts[i], "/".join(parts[i:])
    if robotwin := ROBOTWIN_FILE.fullmatch(path):
        return robotwin["setting"], "/".join(parts[-4:])
    return (parts[-2], "/".join(parts[-2:])) if ALOHA_FILE.fullmatch(parts[-1]) else None


def _fingerprint(episodes: list[tuple[str, str]], options: storage.Options) -> Iterator[RawFile]:
    # Tables hold UTF-8. A name that is not stays recognisable, and is rejected because nothing can be opened by it.
    episodes = [(printable(key), printable(path)) for key, path in episodes]
    for (key, path), file in zip(episodes, storage.infos([path for _, path in episodes], options), strict=True):
        yield RawFile(key, "hdf5", path, file.size or 0, storage.fingerprint(file), present=file.is_file)


def task_and_split(path: str) -> tuple[str, str | None]:
    """From the folders `task/` or `task/split/` above a path."""
    *_, above, folder, _ = ["", "", *path.split("/")]
    split = SPLITS.get(folder.lower())
    return above if split else folder, split


def printable(name: str) -> str:
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
