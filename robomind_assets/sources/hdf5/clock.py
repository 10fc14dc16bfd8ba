"""The unit and the rate of a recorded clock, which no file states."""

import numpy as np

from robomind_assets.layout import Array

EPOCH_SECONDS = (1e8, 1e10)


def seconds_per_tick(ticks: Array) -> float:
    """RoboMIND 2.0 counts whole epoch seconds on real robots and milliseconds in simulation."""
    step = np.median(np.diff(ticks.astype(np.float64))) if len(ticks) > 1 else 0
    return 1.0 if step < 1 or EPOCH_SECONDS[0] < ticks[0] < EPOCH_SECONDS[1] else 1e-3


def rate(ticks: Array) -> float | None:
    """Frames per second, unmoved by a few gaps or a clock that steps back."""
    steps = np.diff(ticks.astype(np.float64)) * seconds_per_tick(ticks)
    if not len(steps) or not np.isfinite(steps).all():
        return None
    usual = np.median(steps)
    if usual > 0:
        return round(float(1 / steps[np.abs(steps - usual) <= usual / 2].mean()), 1) or None
    # The clock is coarser than the frames: count the frames in each whole second.
    per_second = np.diff(np.flatnonzero(steps))
    return float(np.median(per_second)) if len(per_second) else None
