"""What the source files cannot state, for the reader to confirm: the colour order, and sometimes the rate."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from robomind_assets.model.records import ReleasedEpisode
from robomind_assets.reports.dataset.folder import RECORDINGS
from robomind_assets.reports.dataset.recordings import INCOMPLETE, THUMBNAIL


@dataclass(frozen=True)
class ColourSample:
    """A picture as training gets it, and the `colour_order` that would swap its red and blue."""

    picture: str
    camera: str
    episode_index: int
    swapping_order: str


def colour_samples(episodes: Sequence[ReleasedEpisode], recordings: Sequence[str]) -> list[ColourSample]:
    """One for each order that the episodes' thumbnails are read in, from an episode whose camera has no fault."""
    best: dict[str, tuple[bool, ColourSample]] = {}
    for episode, recording in zip(episodes, recordings, strict=True):
        for camera in episode.streams.colour_cameras[:1]:
            order = camera.opposite_order
            faulty = recording.endswith(INCOMPLETE) or any(f["stream"] == camera.key for f in episode.findings)
            if order not in best or faulty < best[order][0]:
                picture = f"{RECORDINGS}/{recording}/{THUMBNAIL}"
                best[order] = faulty, ColourSample(picture, camera.name, episode.episode_index, order)
    return [sample for _, sample in best.values()]


def assumed_rate(episodes: Sequence[ReleasedEpisode]) -> tuple[float, int] | None:
    """The commonest rate that is assumed, and how many episodes have an assumed one."""
    rates = Counter(episode.fps for episode in episodes if episode.streams.fps_assumed)
    return (rates.most_common(1)[0][0], rates.total()) if rates else None
