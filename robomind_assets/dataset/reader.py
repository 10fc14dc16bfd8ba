"""One release of one dataset, as far as it can be read without torch."""

from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from robomind_assets import storage
from robomind_assets.dataset.columns import with_assumed_rate
from robomind_assets.dataset.normalizer import Normalizer
from robomind_assets.dataset.own_columns import with_own_columns
from robomind_assets.dataset.similarity import most_similar
from robomind_assets.lake import paths
from robomind_assets.lake.read.release import Release
from robomind_assets.model.errors import RobomindError, unknown
from robomind_assets.model.layout import Array
from robomind_assets.model.records import ReleasedEpisode

if TYPE_CHECKING:
    from robomind_assets.dataset.episode import EpisodeView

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
        return with_own_columns(episodes.append_column("fps_assumed", pa.array(with_assumed_rate(self.source))))

    def releases(self) -> list[str]:
        """The names of the dataset's releases, oldest first."""
        return paths.release_names(self.source.warehouse, self.name)

    def episode(self, episode: int | str) -> "EpisodeView":
        """One episode, by its index or key, as NumPy arrays by column name. Pictures are decoded when indexed.

        It holds the frames that curation keeps. A notebook shows it as a video.
        """
        from robomind_assets.dataset.episode import EpisodeView

        position = self._position(episode)
        (info,) = self.episodes().slice(position, 1).to_pylist()
        return EpisodeView(self.source, self.storage_options, position, info)

    def similar(self, episode: int | str, count: int = 10) -> pa.Table:
        """The `count` episodes that look most like this one, nearest first, with their cosine `similarity`.

        It needs `similarity.model` in the dataset's settings; see docs/curation.md.
        """
        return most_similar(self.source, self._position(episode), count)

    def sql(self, query: str) -> pa.Table:
        """Run a query, in Polars' SQL, on the tables `episodes` and `frames`. They join on `episode_index`.

        Excluded episodes and trimmed frames are in neither, and no picture is read.
        """
        from robomind_assets.dataset.sql import run_query

        return run_query(self.source, self.episodes(), query)

    def rejected(self) -> pa.Table:
        """The `episode_key` and `reason` of each source that could not be used."""
        return self.source.rejected

    def statistics(self) -> dict[str, dict[str, Any]]:
        """By feature: count, and min, max, mean, std, q01, q10, q50, q90 and q99 of each component."""
        return {
            row.feature: {"count": row.count}
            | {name: np.array(values) for name, values in vars(row).items() if isinstance(values, list)}
            for row in self.source.all_statistics
        }

    def normalizer(self) -> Normalizer:
        """What `windows(normalize=True)` applies, with its inverse."""
        if not (statistics := {key: row for key, row in self.statistics().items() if key in self.component_names}):
            raise RobomindError(f"{self.name} {self.release} has no train episodes, so nothing to normalise with.")
        return Normalizer.from_statistics(statistics)

    def episode_arrays(self, episode: int | str) -> dict[str, Array]:
        """What an episode holds beside its frames, such as full-rate signals. Takes its index or its key."""
        row = ReleasedEpisode(**self.source.episodes.slice(self._position(episode), 1).to_pylist()[0])
        (group,) = self.source.groups([row])
        return {array.name: group.array(row, array) for array in row.streams.arrays}

    def _position(self, episode: int | str) -> int:
        known = self.source.episodes["episode_key" if isinstance(episode, str) else "episode_index"].to_pylist()
        if isinstance(episode, bool) or not isinstance(episode, str | Integral) or episode not in known:
            raise unknown("episode", episode, known)
        return int(known.index(episode))
