"""Where sources lie: which of them are in one place, and which are under a folder."""

import re
from collections.abc import Iterable

from robomind_assets.model.records import RawFile

HUB_SNAPSHOT = re.compile(r".*/datasets--(.+?)--([^/]+)/snapshots/[^/]+")
HUB_ADDRESS = re.compile(r"hf://(?:datasets/)?([^/@]+)/([^/@]+)(?:@.*)?")


def location(path: str) -> str:
    """The Hub's cache has a folder for each revision of a repository. They are all one place."""
    hub = HUB_ADDRESS.fullmatch(path) or ("/snapshots/" in path and HUB_SNAPSHOT.fullmatch(path))
    return f"hf://{hub[1]}/{hub[2]}" if hub else path


def place(raw: RawFile) -> str:
    """Names one episode's source: a file or, where a path holds many episodes, one of them."""
    return f"{location(raw.path)}#{raw.name.partition('/')[2]}" if raw.detail else raw.path


def is_under(path: str, folders: Iterable[str]) -> bool:
    return any(
        f"{path}/".startswith(f"{folder.rstrip('/')}/")
        or (folder.startswith("hf://") and location(path) == location(folder))
        for folder in folders
    )


def overlapping(folders: Iterable[str], other: str) -> list[str]:
    """Those of the folders that lie under the other one, or hold it."""
    return [folder for folder in folders if is_under(folder, [other]) or is_under(other, [folder])]
