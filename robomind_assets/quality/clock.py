"""Measuring one episode's clock: where frames are missing, and where time stops or runs backwards."""

from collections.abc import Iterator

import numpy as np

from robomind_assets.model.layout import Array, Clock
from robomind_assets.model.records import Span
from robomind_assets.quality.measurements import make_span, repeats, runs

# A late or wrong timestamp is made up for within this many frames. Lost frames never are.
CATCH_UP_FRAMES = 5


def clock_spans(clock: Clock, ticks: Array, gap_frames: int, after_dropout: Array | None = None) -> Iterator[Span]:
    """`after_dropout` marks the frames before which alignment left some out. However few, those are a gap."""
    seconds = ticks.reshape(len(ticks), -1)[:, 0].astype(np.float64) * clock.seconds_per_tick
    steps = np.diff(seconds)
    dropouts = np.zeros(len(steps), bool) if after_dropout is None else after_dropout[1:]
    for frame in np.flatnonzero(dropouts).tolist():
        yield make_span("timestamp_gap", clock.signal, frame, frame + 1, steps[frame])
    for start, end in runs(steps < 0):
        if np.isfinite(back := seconds[start] - seconds[end + 1]):
            yield make_span("timestamp_reversal", clock.signal, start, end + 1, back)
    forward = np.sort(steps[(steps > 0) & np.isfinite(steps)])
    # The value is the clock's resolution, up to a second: a coarse clock repeats itself for that long.
    resolution = min(forward[0], 1.0) if len(forward) else 0.0
    for start, end in repeats((steps == 0) | ~np.isfinite(steps)):
        yield make_span("timestamp_stuck", clock.signal, start, end, resolution)
    if not len(forward):
        return
    if 2 * len(forward) < len(steps) and not (seconds % 1 > 0).any():
        # Whole seconds repeat and then tick by one. Only a second that is skipped shows a gap.
        period, min_gap = 0.0, 1.5
    else:
        # The upper quartile, since frames that are stamped in bursts have many steps far below the period.
        period = forward[3 * (len(forward) - 1) // 4]
        min_gap = (gap_frames - 0.5) * period
    if ticks.dtype.kind == "f":
        min_gap = max(min_gap, 2 * float(np.spacing(np.abs(ticks).max())) * clock.seconds_per_tick)
    late = seconds - period * np.arange(len(seconds))
    for frame in np.flatnonzero(np.isfinite(steps) & (steps - period > min_gap) & ~dropouts).tolist():
        before, after = (
            late[max(frame + 1 - CATCH_UP_FRAMES, 0) : frame + 1],
            late[frame + 1 : frame + 1 + CATCH_UP_FRAMES],
        )
        if after.min() - before.max() > (min_gap / 2 if period else min_gap):
            yield make_span("timestamp_gap", clock.signal, frame, frame + 1, steps[frame])
