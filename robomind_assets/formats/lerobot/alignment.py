"""Which of an episode's video frames each row shows: counted when the counts agree, else found by `timestamp`.

Equal counts ignore the timestamps, since real clocks drift by tens of frames. With more frames than rows, a row takes
the nearest, as in LeRobot; at a lower rate, the one on show. With one frame too few, the last row is left out. Any
other row with no frame, or timestamps that stand still or go back, reject the episode.
"""

import numpy as np

from robomind_assets.model.layout import Array

# A row this many steps before a frame still shows it. It is under a half, so a row midway shows the earlier frame.
SLACK = 0.49
# Frames this many usual steps apart have a dropped one between them.
GAP = 1.75
RATE_TOLERANCE = 0.1
# How far from a frame LeRobot lets a time lie.
TOLERANCE_SECONDS = 1e-4


class Unaligned(Exception):
    """The rows cannot be matched to the frames. The message says why."""


def align(seconds: Array, timestamps: Array, fps: float, frame_step: float) -> Array:
    """A frame for each row, given the times of both on one clock. Raises Unaligned.

    A video may lack its last frame, so the result leaves out the last rows if they would show just that one.
    """
    if len(seconds) == len(timestamps):
        return np.arange(len(seconds))
    if not len(seconds):
        raise Unaligned("the video ends before the episode starts")
    # With a frame per row but for one, counting is at most a frame off, where a real clock may drift by tens.
    nearly_agree = abs(len(seconds) - len(timestamps)) == 1 and is_rate(frame_step, fps)
    can_count = nearly_agree and not (np.diff(seconds) > GAP * frame_step).any()
    try:
        frames = _by_timestamp(seconds, timestamps, frame_step)
        is_exact = np.abs(seconds[frames] - timestamps[: len(frames)]).max() < TOLERANCE_SECONDS
        if is_exact or not can_count or (len(frames) >= min(len(seconds), len(timestamps)) and np.diff(frames).all()):
            return frames
    except Unaligned:
        if not can_count:
            raise
    return np.arange(min(len(seconds), len(timestamps)))


def usual_step(seconds: Array, fps: float) -> float:
    """The time between a video's frames. One of a single frame is taken to have the rows' rate."""
    return (float(np.median(np.diff(seconds))) if len(seconds) > 1 else 0) or 1 / fps


def is_rate(frame_step: float, fps: float) -> bool:
    return abs(frame_step * fps - 1) < RATE_TOLERANCE


def _by_timestamp(seconds: Array, timestamps: Array, frame_step: float) -> Array:
    """The nearest frame; of a video slower than the rows, the one on show at the time."""
    if not np.isfinite(timestamps).all():
        raise Unaligned("a timestamp is not a finite number")
    row_step = float(np.median(np.diff(timestamps))) if len(timestamps) > 1 else frame_step
    if row_step <= 0:
        raise Unaligned("the timestamps do not advance")
    times = timestamps + SLACK * min(row_step, frame_step)
    end = seconds[-1] + frame_step
    if times[0] < seconds[0] or times[0] >= end or times.max() >= end + frame_step:
        raise Unaligned(
            f"the timestamps run from {timestamps[0]:.3f} to {timestamps.max():.3f} s, "
            f"and the frames from {seconds[0]:.3f} to {seconds[-1]:.3f} s"
        )
    frames = np.append(seconds, end).searchsorted(times, "right") - 1
    if len(back := np.flatnonzero(np.diff(frames) < 0)):
        raise Unaligned(f"the timestamps go back at frame {back[0] + 1}")
    frames, times = frames[frames < len(seconds)], times[frames < len(seconds)]
    in_gap = (np.diff(seconds, append=end)[frames] > GAP * frame_step) & (times - seconds[frames] > frame_step)
    if in_gap.any():
        raise Unaligned(f"the video has no frame at {timestamps[in_gap.argmax()]:.3f} s")
    return np.asarray(frames)
