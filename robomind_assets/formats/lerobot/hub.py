"""Datasets on the Hugging Face Hub, and in its cache."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import unquote

from robomind_assets import storage
from robomind_assets.dataset.lerobot.info import INFO
from robomind_assets.formats.lerobot.files import Folder
from robomind_assets.formats.lerobot.info import read_info
from robomind_assets.imports import require
from robomind_assets.model.errors import RobomindError
from robomind_assets.settings import DatasetSettings

SNAPSHOT = re.compile(
    r"(?P<repo>.*/datasets--(?:[^/]+?--)?(?P<name>[^/]+))/snapshots/(?P<commit>[0-9a-f]{40})(?P<inside>/.*)?"
)


def download(address: re.Match[str], settings: DatasetSettings) -> str:
    """The folder in the Hub's cache, which fetches only the files that a new revision changes."""
    hub = require("huggingface_hub", "hub")
    revision = address["revision"] and unquote(address["revision"])
    which = {key: value for key, value in settings.storage_options.items() if key in ("token", "endpoint")}
    which |= {"repo_id": address["repo"], "repo_type": "dataset", "revision": revision}
    # A repository in another format may hold terabytes.
    with _fetching(address[0]):
        try:
            info = hub.hf_hub_download(filename=INFO, **which)
        except hub.errors.RemoteEntryNotFoundError:
            raise RobomindError(
                f"{address[0]} has no {INFO}, so it is no LeRobot dataset, and nothing was downloaded. To stream its "
                f"files, name a folder in it or a pattern, such as 'hf://datasets/{address['repo']}/*'."
            ) from None
    read_info(Folder(info.removesuffix(f"/{INFO}")), settings)
    with _fetching(address[0]):
        return str(hub.snapshot_download(**which))


@contextmanager
def _fetching(address: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise RobomindError(
            f"{address} cannot be fetched: {str(error).strip()} Check its name; for a private one, set HF_TOKEN."
        ) from error


def folder_name(root: str) -> str:
    """What a dataset's folder is called. One in the cache goes by its repository, not by its commit."""
    snapshot = SNAPSHOT.fullmatch(root)
    return snapshot["name"] if snapshot and not snapshot["inside"] else root.rpartition("/")[2]


def without_old_snapshots(roots: Sequence[str], files: Sequence[str]) -> list[str]:
    """Of several revisions of a dataset in the cache, only that of the main branch counts."""
    snapshots = [snapshot for root in roots if (snapshot := SNAPSHOT.fullmatch(root))]
    revisions = Counter((snapshot["repo"], snapshot["inside"]) for snapshot in snapshots)
    old = {
        snapshot[0]
        for snapshot in snapshots
        if revisions[snapshot["repo"], snapshot["inside"]] > 1
        and (main := f"{snapshot['repo']}/refs/main") in files
        and (current := storage.read_bytes(main).decode().strip()) != snapshot["commit"]
        and snapshot[0].replace(snapshot["commit"], current) in roots
    }
    return [root for root in roots if root not in old]
