"""One release of one dataset, as far as it can be read without torch."""

from typing import Any

import numpy as np
import pyarrow as pa

from robomind_assets import storage
from robomind_assets.dataset.columns import with_assumed_rate
from robomind_assets.dataset.normalizer import Normalizer
from robomind_assets.lake.read.release import Release
from robomind_assets.model.errors import RobomindError, unknown
from robomind_assets.model.layout import Array

INTERNAL_COLUMNS = ["layout", "first_row_id", "digest"]


class ReleaseReader:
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
