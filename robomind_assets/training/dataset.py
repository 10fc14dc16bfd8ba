"""`rm.open`: one release of one dataset."""

import inspect
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from robomind_assets import settings, storage
from robomind_assets.errors import RobomindError, unknown
from robomind_assets.imports import require
from robomind_assets.lake.release import Release
from robomind_assets.layout import Array
from robomind_assets.training.columns import with_assumed_rate
from robomind_assets.training.normalizer import Normalizer

if TYPE_CHECKING:
    from robomind_assets.training.lerobot.facade import LeRobotFrames
    from robomind_assets.training.windows import Windows

INTERNAL_COLUMNS = ["layout", "first_row_id", "digest"]


class Dataset:
    """A release never changes, whatever is built after it is opened."""

    def __init__(self, source: Release, storage_options: storage.Options = None) -> None:
        self.source, self.storage_options = source, storage_options

    def __repr__(self) -> str:
        record = self.source.record
        size = f"{record.episode_count:,} episodes, {record.frame_count:,} frames"
        return f"<{self.name} {self.release}: {size}{', fps assumed' if self.fps_assumed else ''}>"

    @property
    def name(self) -> str:
        return self.source.dataset

    @property
    def release(self) -> str:
        return self.source.name

    @property
    def fps_assumed(self) -> bool:
        """Whether any episode's `fps` is a guess, since neither its file nor the settings state one."""
        return bool(with_assumed_rate(self.source).any())

    @property
    def component_names(self) -> dict[str, list[str]]:
        """The name of each number in `observation.state` and `action`."""
        return {key: list(names) for key, names in self.source.layout(0).recipe.features.items()}

    def episodes(self) -> pa.Table:
        """Every complete episode, in index order. `default` marks those that `windows` takes unless told otherwise."""
        episodes = self.source.episodes.drop_columns(INTERNAL_COLUMNS)
        return episodes.append_column("fps_assumed", pa.array(with_assumed_rate(self.source)))

    def rejected(self) -> pa.Table:
        """The `episode_key` and `reason` of each source that could not be used."""
        return self.source.rejected

    def statistics(self) -> dict[str, dict[str, Any]]:
        """By feature: count, and min, max, mean, std, q01, q10, q50, q90 and q99 of each component."""
        return {
            row.feature: {"count": row.count}
            | {name: np.array(values) for name, values in vars(row).items() if isinstance(values, list)}
            for row in self.source.statistics
        }

    def normalizer(self) -> Normalizer:
        """What `windows(normalize=True)` applies, with its inverse."""
        if not (statistics := self.statistics()):
            raise RobomindError(f"{self.name} {self.release} has no train episodes, so nothing to normalise with.")
        return Normalizer.from_statistics(statistics)

    def episode_arrays(self, episode: int | str) -> dict[str, Array]:
        """What an episode holds beside its frames, such as full-rate signals. Takes its index or its key."""
        rows = self.source.rows()
        row = next((each for each in rows if episode in (each.episode_index, each.episode_key)), None)
        if row is None:
            raise unknown(
                "episode",
                episode,
                [each.episode_key if isinstance(episode, str) else each.episode_index for each in rows],
            )
        (group,) = self.source.groups([row])
        return {array.name: group.array(row, array) for array in row.streams.arrays}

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
        from robomind_assets.training.lerobot.facade import LeRobotFrames
        from robomind_assets.training.lerobot.view import CHOICES, View

        choices = {name: options.pop(name) for name in CHOICES if name in options}
        return LeRobotFrames(View(self.source, self.storage_options, split, **choices), **options)

    def lerobot_root(self, split: str | None = "train", **choices: Any) -> Path:
        """A folder that LeRobot's own `LeRobotDataset(name, root=...)` opens as this release. It holds no frames."""
        require("torch", "lerobot")
        from robomind_assets.training.lerobot.backend import root_of
        from robomind_assets.training.lerobot.view import View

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
    location = settings.load().warehouse if warehouse is None else storage.absolute(warehouse)
    return Dataset(Release(location, dataset, release), storage_options)
