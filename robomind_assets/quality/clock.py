"""Measuring one episode's clock: where frames are missing, and where time runs backwards."""

from collections.abc import Iterator

import numpy as np

from robomind_assets.layout import Array, Clock
from robomind_assets.quality.measurements import Span, runs, span

# A late or wrong timestamp is made up for within this many frames. Lost frames never are.
SETTLING = 5


def clock_spans(clock: Clock, ticks: Array, gap_frames: int) -> Iterator[Span]:
    seconds = ticks.reshape(len(ticks), -1)[:, 0].astype(np.float64) * clock.seconds_per_tick
    steps = np.diff(seconds)
    for start, end in runs(steps < 0):
        if np.isfinite(back := seconds[start] - seconds[end + 1]):
            yield span("timestamp_reversal", clock.signal, start, end + 1, back)
    forward = np.sort(steps[(steps > 0) & np.isfinite(steps)])
    if not len(forward):
        return
    if 2 * len(forward) < len(steps) and not (seconds % 1 > 0).any():
        # Whole seconds repeat and then tick by one. Only a second that is skipped shows a gap.
        period, least = 0.0, 1.5
    else:
        # The upper quartile, since frames that are stamped in bursts have many steps far below the period.
        period = forward[3 * (len(forward) - 1) // 4]
        least = (gap_frames - 0.5) * period
    if ticks.dtype.kind == "f":
        least = max(least, 2 * float(np.spacing(np.abs(ticks).max())) * clock.seconds_per_tick)
    late = seconds - period * np.arange(len(seconds))
    for frame in np.flatnonzero(np.isfinite(steps) & (steps - period > least)).tolist():
        before, after = late[max(frame + 1 - SETTLING, 0) : frame + 1], late[frame + 1 : frame + 1 + SETTLING]
        if after.min() - before.max() > (least / 2 if period else least):
            yield span("timestamp_gap", clock.signal, frame, frame + 1, steps[frame])
