"""How much of each episode the page holds. The worst get the most, so the page grows slowly with the dataset."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from robomind_assets.model.layout import Array
from robomind_assets.model.records import Finding, ReleasedEpisode, Step

MAX_FINDINGS_PICTURED = 32
MAX_FINDINGS_FRAMED = 4
MAX_STEPS_PICTURED = 32


@dataclass(frozen=True)
class Detail:
    """The most evenly spread frames with pictures, pixels of their height and points of a plot; JPEG quality."""

    frames: int
    height: int
    points: int
    quality: int


FULL = Detail(frames=2**31, height=720, points=2**31, quality=85)
FINE = Detail(frames=150, height=240, points=2048, quality=80)
COARSE = Detail(frames=24, height=240, points=512, quality=70)
MINIMAL = Detail(frames=6, height=120, points=128, quality=70)


def worst_first(episodes: Iterable[ReleasedEpisode]) -> list[ReleasedEpisode]:
    """By the severest finding, then by all of them. Excluded episodes have been dealt with, so they come last."""

    def rank(episode: ReleasedEpisode) -> tuple[bool, float, float, int]:
        severities = [finding["severity"] for finding in episode.findings]
        return episode.excluded is not None, -max(severities, default=-1), -sum(severities), episode.episode_index

    return sorted(episodes, key=rank)


def detail_at(rank: int) -> Detail:
    return FINE if rank < 24 else COARSE if rank < 300 else MINIMAL


def severest_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: -finding["severity"])


def stops(frame_count: int, findings: Sequence[Finding], detail: Detail, steps: Sequence[Step] = ()) -> list[int]:
    """Where the scrubber stops. Each finding and step starts on one; the severest also show before and after."""
    frames = set(np.linspace(0, frame_count - 1, min(frame_count, detail.frames)).round().astype(int).tolist())
    frames.update(min(step["start_frame"], step["end_frame"]) for step in steps[:MAX_STEPS_PICTURED])
    ranked = severest_first(findings)
    frames.update(finding["start_frame"] for finding in ranked[:MAX_FINDINGS_PICTURED])
    for finding in ranked[:MAX_FINDINGS_FRAMED]:
        frames.update((finding["start_frame"] - 1, finding["end_frame"], finding["end_frame"] + 1))
    return sorted(frame for frame in frames if 0 <= frame < frame_count)


def outline(values: Array, points: int) -> Array:
    """At most `points` rows that keep every spike: the two extremes of each equal stretch, in their own order."""
    if len(values) <= points:
        return values
    edges = np.linspace(0, len(values), points // 2 + 1).astype(int)
    low, high = np.minimum.reduceat(values, edges[:-1]), np.maximum.reduceat(values, edges[:-1])
    rising = values[edges[:-1]] <= values[edges[1:] - 1]
    return np.stack([np.where(rising, low, high), np.where(rising, high, low)], axis=1).reshape(-1, values.shape[1])
