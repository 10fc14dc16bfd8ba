"""Where sources lie: which of them are in one place, and which are under a folder."""

import re
from collections.abc import Iterable

from robomind_assets.model.records import RawFile
from robomind_assets.storage import patterns

HUB_SNAPSHOT = re.compile(r".*/datasets--(.+?)--([^/]+)/snapshots/[^/]+")
HUB_ADDRESS = re.compile(r"hf://(?:datasets/)?(?P<repo>[^/@]+/(?P<name>[^/@]+))(?:@(?P<revision>.+))?")
# A folder of a repository, as the Hub's file system writes it. A branch with a slash in its name has %2F there.
HUB_FOLDER = re.compile(r"hf://buckets/.*|hf://datasets/[^/]+/[^/@]+(?>@refs/(?:pr|convert)/[^/]+|@[^/]+)?+/.+")


def hub_repository(location: str) -> re.Match[str] | None:
    """A whole repository of the Hub is a LeRobot dataset, which is downloaded. Any other `hf://` URI is streamed."""
    return None if "*" in location or HUB_FOLDER.fullmatch(location) else HUB_ADDRESS.fullmatch(location)


def location(path: str) -> str:
    """The Hub's cache has a folder for each revision of a repository. They are all one place."""
    if path.startswith("hf://") and (address := hub_repository(path)):
        return f"hf://{address['repo']}"
    snapshot = "/snapshots/" in path and HUB_SNAPSHOT.fullmatch(path)
    return f"hf://{snapshot[1]}/{snapshot[2]}" if snapshot else path


def place(raw: RawFile) -> str:
    """Names one episode's source: a file or, where a path holds many episodes, one of them."""
    return f"{location(raw.path)}#{raw.name.partition('/')[2]}" if raw.detail else raw.path


def is_under(path: str, folders: Iterable[str]) -> bool:
    return any(
        patterns.holds(folder, path) or (folder.startswith("hf://") and location(path) == location(folder))
        for folder in folders
    )


def is_found_under(raw: RawFile, folders: Iterable[str]) -> bool:
    """Whether a listing of these folders would come across a source. A member is where its archive is."""
    return is_under(raw.archive or raw.path, folders)


def overlapping(folders: Iterable[str], other: str) -> list[str]:
    """Those of the folders that lie under the other one, or hold it."""
    return [folder for folder in folders if is_under(folder, [other]) or is_under(other, [folder])]
