"""`rm.open`: one release of one dataset."""

import inspect
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robomind_assets import settings, storage
from robomind_assets.dataset.reader import ReleaseReader
from robomind_assets.imports import require
from robomind_assets.lake import paths
from robomind_assets.lake.read.release import Release
from robomind_assets.model.errors import unknown

if TYPE_CHECKING:
    from robomind_assets.training.lerobot.facade import LeRobotFrames
    from robomind_assets.training.windows import Windows


class Dataset(ReleaseReader):
    """One release of one dataset: its episodes and statistics, and the ways to train from it."""

    def windows(self, split: str | None = "train", **options: Any) -> "Windows":
        """A map-style torch dataset of this release. See `Windows` for the options."""
        require("torch", "torch")
        from robomind_assets.training.windows import Windows

        known = list(inspect.signature(Windows).parameters)[1:]
        for name in options.keys() - known:
            raise unknown("option", name, known, "Batching, shuffling and workers are options of `.loader()`.")
        return Windows(self, split, **options)

    def lerobot(self, split: str | None = "train", **options: Any) -> "LeRobotFrames":
        """A torch dataset with `LeRobotDataset`'s items and options. It does not need LeRobot. See docs/lerobot.md."""
        require("torch", "torch")
        from robomind_assets.dataset.lerobot.view import CHOICES, View
        from robomind_assets.training.lerobot.facade import LeRobotFrames

        choices = {name: options.pop(name) for name in CHOICES if name in options}
        return LeRobotFrames(View(self.source, self.storage_options, split, **choices), **options)

    def lerobot_root(self, split: str | None = "train", **choices: Any) -> Path:
        """A folder that LeRobot's own `LeRobotDataset(name, root=...)` opens as this release. It holds no frames."""
        require("torch", "lerobot")
        from robomind_assets.dataset.lerobot.view import View
        from robomind_assets.training.lerobot.backend import root_of

        return root_of(View(self.source, self.storage_options, split, **choices))


def open(
    warehouse: str | os.PathLike[str] | None = None,
    dataset: str | None = None,
    release: str | None = None,
    *,
    storage_options: storage.Options = None,
) -> Dataset:
    """Open a dataset's latest release, or the named one. The dataset may go unnamed if it is the only one.

    `storage_options` reach linked sources in an object store.
    """
    return Dataset(Release(_location(warehouse), dataset, release), storage_options)


def datasets(warehouse: str | os.PathLike[str] | None = None) -> list[str]:
    """The names of the datasets that have a release in a warehouse."""
    location = _location(warehouse)
    return sorted(name for name in paths.built_datasets(location) if paths.release_names(location, name))


def _location(warehouse: str | os.PathLike[str] | None) -> str:
    return settings.load().warehouse if warehouse is None else storage.absolute(warehouse)
