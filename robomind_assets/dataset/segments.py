"""The unbroken stretches of episodes: the frames that a trim keeps, cut wherever the clock shows that some were lost.

Nothing that training sees crosses the end of one, be it a window or a `next_state` action.
Rows number the stored frames of the given episodes, laid end to end.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from robomind_assets.lake.schemas import schema_of
from robomind_assets.model.layout import ACTION, STATE, Array, Layout
from robomind_assets.model.records import ReleasedEpisode

COLUMNS = ("frame_count", "start_frame", "stop_frame", "findings", "layout")


@dataclass(frozen=True)
class Segments:
    """In row order. Segment `i` is rows `starts[i]` to `stops[i]`, of the episode at `positions[i]`.

    `held` are the rows whose stored action is a state from beyond their segment.
    """

    positions: Array
    starts: Array
    stops: Array
    held: Array

    @classmethod
    def of_table(cls, episodes: pa.Table) -> Segments:
        """Of a release's episode table."""
        counts, start, stop = (episodes[name].to_numpy() for name in ("frame_count", "start_frame", "stop_frame"))
        ends = np.cumsum(counts)
        origins = ends - counts
        findings = pc.list_flatten(episodes["findings"])
        owners = pc.list_parent_indices(episodes["findings"]).to_numpy()
        after = pc.struct_field(findings, "end_frame").to_numpy()
        is_gap = pc.equal(pc.struct_field(findings, "kind"), "timestamp_gap").to_numpy()
        cuts = np.unique((origins[owners] + after)[is_gap & (start[owners] < after) & (after < stop[owners])])
        starts, stops = (np.sort(np.concatenate([origins + edge, cuts])) for edge in (start, stop))
        positions = ends.searchsorted(starts, "right")

        layouts = episodes["layout"].combine_chunks().dictionary_encode()
        next_state = np.array([Layout.parse(text).recipe.next_state for text in layouts.dictionary.to_pylist()], bool)
        ends_early = next_state[layouts.indices.to_numpy()[positions]] & (stops < ends[positions])
        return cls(positions, starts, stops, stops[ends_early] - 1)

    @classmethod
    def of(cls, episodes: Sequence[ReleasedEpisode]) -> Segments:
        return cls.of_table(
            pa.table({name: [getattr(episode, name) for episode in episodes] for name in COLUMNS}, _schema())
        )

    def rows(self) -> Array:
        """Every row of every segment."""
        return np.concatenate(list(map(np.arange, self.starts, self.stops, strict=True)))

    def canonical(self, key: str, rows: Array, stored: Callable[[str], Array]) -> Array:
        """The state or the action at these rows, as training gets it. `stored` gives either for every row.

        A `next_state` action at the end of a segment holds the frame's own state, as it does at the end of an episode.
        """
        values = stored(key).take(rows, axis=0)
        if key == ACTION and len(self.held):
            is_held = self.held.take(self.held.searchsorted(rows), mode="clip") == rows
            values[is_held] = stored(STATE)[rows[is_held]]
        return values


@cache
def _schema() -> pa.Schema:
    return pa.schema(map(schema_of(ReleasedEpisode).field, COLUMNS))
