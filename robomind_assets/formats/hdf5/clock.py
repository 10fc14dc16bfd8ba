"""The unit and the rate of a recorded clock, which no file states."""

import math

import numpy as np

from robomind_assets.model.layout import Array

UNITS = (1.0, 1e-3, 1e-6, 1e-9)
# The years 2001 to 2039.
EPOCH_SECONDS = (1e9, 2.2e9)
LONGEST_EPOCH_STEP_SECONDS = 2
# Units are a thousand apart, so exactly one of them gives a rate between 1.1 and 1,100 Hz.
LONGEST_STEP_SECONDS = 0.9


def seconds_per_tick(ticks: Array) -> float:
    """Seconds, milli-, micro- or nanoseconds. The step decides, since an uptime can be as large as a date."""
    steps = np.diff(ticks.astype(np.float64))
    steps = steps[np.isfinite(steps)]
    forward = steps[steps > 0]
    if not len(forward):
        return 1.0
    # A clock that is coarser than the frames repeats its values.
    step = float(np.median(forward)) * len(forward) / len(steps)
    for unit in UNITS:
        if EPOCH_SECONDS[0] < float(ticks[0]) * unit < EPOCH_SECONDS[1] and step * unit < LONGEST_EPOCH_STEP_SECONDS:
            return unit
    return next((unit for unit in UNITS if step * unit < LONGEST_STEP_SECONDS), UNITS[-1])


def corrected_unit(unit: float, measured_fps: float, stated_fps: float) -> float:
    """The unit under which the clock's rate is nearest to the stated one."""
    return min(UNITS, key=lambda other: abs(math.log(measured_fps * unit / other / stated_fps)))


def rate(ticks: Array) -> float | None:
    """Frames per second, unmoved by a few gaps, missing values or a clock that steps back."""
    steps = np.diff(ticks.astype(np.float64)) * seconds_per_tick(ticks)
    steps = steps[np.isfinite(steps)]
    if not (steps > 0).any():
        return None
    usual = np.quantile(steps, 0.5, method="lower")
    if usual > 0:
        return round(float(1 / steps[np.abs(steps - usual) <= usual / 2].mean()), 1) or None
    # The clock is coarser than the frames: count the frames in each of its ticks.
    per_tick = np.diff(np.flatnonzero(steps))
    return round(float(np.median(per_tick) / np.median(steps[steps > 0])), 1) or None if len(per_tick) else None
