"""What is stored of a measured episode, and how a finding is made from it."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from robomind_assets.model.layout import Array
from robomind_assets.model.records import EpisodeRow, Finding, Measurement, Span

# Nothing shorter counts as a stretch of frames, and no more stretches of a kind are kept for one stream.
MIN_FRAMES = 5
MAX_SPANS = 8
# Stands for the lag of a component that follows no action.
NO_LAG = -1
# A component with fewer distinct values is a switch.
MIN_LEVELS = 8

# The severity of each kind when it covers the whole episode. One frame of it has half of that.
WEIGHTS = {
    "undecodable_picture": 1.0,
    "black_picture": 1.0,
    "jump": 1.0,
    "frozen_picture": 0.9,
    "stuck_signal": 0.9,
    "action_far_from_state": 0.8,
    "timestamp_gap": 0.8,
    "timestamp_reversal": 0.8,
    "timestamp_stuck": 0.8,
    "gripper_scale": 0.7,
    "split_leak": 0.7,
    "inert_gripper": 0.6,
    "duplicate": 0.5,
    "near_duplicate": 0.5,
    "outlying_length": 0.4,
    "idle_head": 0.3,
    "idle_tail": 0.3,
    "missing_instruction": 0.1,
}


class MeasuredEpisode(NamedTuple):
    """An episode with its measurement."""

    row: EpisodeRow
    measurement: Measurement

    @property
    def key(self) -> str:
        return self.row.episode_key

    def spans(self, *kinds: str) -> list[Span]:
        found = self.measurement.signal_spans + self.measurement.picture_spans
        return [span for span in found if span["kind"] in kinds]

    def seconds(self, span: Span | None = None) -> float:
        frames = span["end_frame"] - span["start_frame"] + 1 if span else self.row.frame_count
        return frames / self.row.fps if self.row.fps else 0.0

    def finding(
        self, kind: str, stream: str | None, value: float, message: str, span: Span | None = None, weight: float = 1.0
    ) -> Finding:
        """A finding over a span's frames, or else the whole episode."""
        start, end = (span["start_frame"], span["end_frame"]) if span else (0, self.row.frame_count - 1)
        severity = weight * WEIGHTS[kind] * (1 + (end - start + 1) / self.row.frame_count) / 2
        return Finding(
            kind=kind,
            stream=stream,
            start_frame=start,
            end_frame=end,
            value=float(f"{value:.4g}"),
            severity=round(severity, 3),
            message=message,
        )


def make_span(kind: str, stream: str, start: int, end: int, value: float = 0.0, component: int = -1) -> Span:
    return Span(
        kind=kind,
        stream=stream,
        component=int(component),
        start_frame=int(start),
        end_frame=int(end),
        value=float(value),
    )


def runs(mask: Array, min_length: int = 1) -> list[tuple[int, int]]:
    """The first and last position of the longest runs of True, in order."""
    if np.count_nonzero(mask) < min_length:
        return []
    starts, stops = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).T
    longest = np.sort(np.argsort(starts - stops, kind="stable")[:MAX_SPANS])
    return [(int(starts[i]), int(stops[i]) - 1) for i in longest if stops[i] - starts[i] >= min_length]


def repeats(same_as_next: Array) -> list[tuple[int, int]]:
    """The first and last frame of each stretch that shows one value."""
    return [(start, end + 1) for start, end in runs(same_as_next, MIN_FRAMES - 1)]


def pictures_digest(spans: Sequence[Array]) -> str:
    """Of the lengths and checksums in each colour camera's spans."""
    return hashlib.sha256(b"".join(rows[:, 1:].tobytes() for rows in spans)).hexdigest()[:32] if spans else ""


def is_switch(values: Array) -> bool:
    return len(np.unique(values)) < MIN_LEVELS


def overlap(one: Span | Finding, other: Span | Finding) -> bool:
    return one["start_frame"] <= other["end_frame"] and other["start_frame"] <= one["end_frame"]
