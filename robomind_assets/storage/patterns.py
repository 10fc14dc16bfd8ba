"""Locations in which `*` chooses among the files and folders at one level, such as `downloads/h5_ur_1rgb/pick_*`."""

import re
from collections.abc import Sequence
from functools import lru_cache

from robomind_assets import storage
from robomind_assets.storage.archives import NAME as ARCHIVE


def root(location: str) -> str:
    """The folder above the first `*`, or the location itself if it has none."""
    return location.partition("*")[0].rpartition("/")[0] if "*" in location else location


def holds(location: str, path: str) -> bool:
    """Whether a path is at or under a location, or under something that it matches."""
    if "*" not in location:
        return f"{path}/".startswith(f"{location.rstrip('/')}/")
    wanted, names = location.split("/"), path.split("/")
    return len(names) >= len(wanted) and all(map(_matches, wanted, names, strict=False))


def outside(locations: Sequence[str], paths: list[str]) -> list[str]:
    """The paths that none of the locations holds, in a time that hardly grows with the locations."""
    plain = {location.rstrip("/") for location in locations if "*" not in location}
    for length in set(map(len, plain)):
        paths = [path for path in paths if not (path[:length] in plain and path[length : length + 1] in ("", "/"))]
    for pattern in (location for location in locations if "*" in location):
        paths = [path for path in paths if not holds(pattern, path)]
    return paths


def expand(location: str, options: storage.Options) -> list[str]:
    """The files and folders at a location. Only the folders that a pattern leads through are listed.

    A part of an archive brings the other parts.
    """
    start = root(location)
    if start == location:
        if not storage.exists(location, options):
            return []
        if not (part := ARCHIVE.fullmatch(location)) or part["whole"] == location:
            return [location]
        start = location.rpartition("/")[0]
    found = [start]
    for wanted in location.removeprefix(f"{start}/").split("/"):
        found = [f"{folder}/{name}" for folder in found for name in _chosen(folder, wanted, options)]
    return found or ([] if "*" in location else [location])


def _chosen(folder: str, wanted: str, options: storage.Options) -> list[str]:
    if storage.info(folder or "/", options).is_file:
        return []
    names = [
        name for name in storage.children(folder or "/", options) if name == wanted or not storage.is_ignored(name)
    ]
    wholes = {name: part["whole"] if (part := ARCHIVE.fullmatch(name)) else name for name in names}
    chosen = {whole for name, whole in wholes.items() if _matches(wanted, name)}
    return [name for name, whole in wholes.items() if whole in chosen]


def _matches(wanted: str, name: str) -> bool:
    """An archive also goes by the name of the folder that it would unpack to."""
    part = ARCHIVE.fullmatch(name)
    return any(map(_expression(wanted).fullmatch, (name, part["whole"], part["stem"]) if part else (name,)))


@lru_cache
def _expression(wanted: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, wanted.split("*"))))
