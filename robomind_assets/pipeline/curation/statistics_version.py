"""The version of a release's statistics, which changes when they would."""

from collections.abc import Sequence
from functools import lru_cache

from robomind_assets.dataset.segments import Segments
from robomind_assets.model.layout import digest
from robomind_assets.model.records import ReleasedEpisode

METHOD = "moments and exact linear quantiles@1"
# Ends the version of statistics in which a `next_state` action was held at a trim or a gap. Those that 0.1.0
# published took it from beyond, and lack this mark.
HELD = "-held"
_layout_version = lru_cache(maxsize=1024)(digest)


def version_of_statistics(train: Sequence[ReleasedEpisode]) -> str:
    covered: list[object] = [
        (episode.digest, episode.streams.recipe.version, episode.start_frame, episode.stop_frame) for episode in train
    ]
    # A derived signal's values also follow the settings in the layout, and the episode's task and rate.
    covered += [
        (_layout_version(episode.layout), episode.task, episode.fps)
        for episode in train
        if episode.streams.measured_signals
    ]
    held = Segments.of(train).held.tolist()
    return digest(METHOD, covered, held) + HELD if held else digest(METHOD, covered)
