"""The `paimon` storage format of LeRobot. Importing this module registers it.

A root of this format holds only `meta/`, which names the release that the frames are read from.
"""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from robomind_assets import storage
from robomind_assets.dataset.lerobot.meta import write_json
from robomind_assets.dataset.lerobot.statistics import train_statistics
from robomind_assets.dataset.lerobot.view import NUMBERING, ORIGIN_FILE, View
from robomind_assets.imports import how_to_install
from robomind_assets.lake.read import cache
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import digest
from robomind_assets.storage import disk
from robomind_assets.training.lerobot.facade import LeRobotFrames

try:
    from lerobot.datasets.dataset_reader import BaseDatasetReader
    from lerobot.datasets.storage import register_dataset_reader
    from lerobot.datasets.utils import resolve_episode_indices
except ImportError as error:
    raise RobomindError(f"LeRobotDataset cannot be imported ({error}). {how_to_install('lerobot')}") from error

STORAGE_FORMAT = "paimon"


class PaimonReader(BaseDatasetReader):  # type: ignore[misc]
    """Unpickling one imports this module, so spawned workers need nothing done for them."""

    def __init__(
        self,
        meta: Any,
        root: object,
        episodes: list[int] | None,
        revision: object,
        token: object,
        video_decoder_cache_size: object = None,
        storage_options: storage.Options = None,
        **options: Any,
    ) -> None:
        view = View.reopen(json.loads((meta.root / "meta" / ORIGIN_FILE).read_bytes()), storage_options)
        self.episodes = resolve_episode_indices(episodes, meta.total_episodes)
        self.frames = LeRobotFrames(view, episodes=self.episodes, **options)

    @property
    def num_frames(self) -> int:
        return self.frames.num_frames

    @property
    def num_episodes(self) -> int:
        return self.frames.num_episodes

    @property
    def absolute_to_relative_idx(self) -> Mapping[int, int] | None:
        return self.frames.absolute_to_relative_idx

    def get_item(self, idx: int) -> Any:
        return self.frames[idx]

    def get_items(self, indices: list[int]) -> list[Any]:
        return self.frames.__getitems__(indices)

    def set_image_transforms(self, image_transforms: Callable[[Any], Any] | None) -> None:
        super().set_image_transforms(image_transforms)
        self.frames.image_transforms = image_transforms

    def clear_image_transforms(self) -> None:
        self.set_image_transforms(None)


def localize_root(repo_id: str | None, root: str | Path, *arguments: object, **options: object) -> Path:
    """LeRobot offers every object-store root to every format."""
    raise FileNotFoundError("a release is opened through the local folder that `lerobot_root()` returns")


def root_of(view: View) -> Path:
    def write(root: Path) -> None:
        replace(view.meta, stats=train_statistics(view)).write(root, view.episode_columns(), STORAGE_FORMAT)
        write_json(root / "meta" / ORIGIN_FILE, view.origin)

    return cached_root(view.origin, write)


def cached_root(origin: object, write: Callable[[Path], None]) -> Path:
    """A root with only `meta/`, kept in the cache. Processes that write it at once write the same."""
    root = cache.folder("releases", digest(STORAGE_FORMAT, NUMBERING, origin))
    os.utime(root)
    if not (root / "meta").exists():
        with cache.naming_full(), disk.written_whole(root / "meta", _publish_meta, locked=False) as scratch:
            write(scratch)
    return root


def _publish_meta(scratch: Path, target: Path) -> None:
    with suppress(OSError):  # Another process was first.
        (scratch / "meta").rename(target)


DATASET_READER = PaimonReader
register_dataset_reader(STORAGE_FORMAT, __name__)
