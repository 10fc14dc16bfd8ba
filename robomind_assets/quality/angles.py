"""Recognising steps that change how a rotation is written, but not the rotation. Arrays have a row per component."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from robomind_assets.model.layout import Array
from robomind_assets.quality.measurements import is_switch
from robomind_assets.quality.signal_roles import SignalRoles

# The turn, and how often an angle must wrap to be taken for one. A single step of 360 is usually an encoder's fault.
TURNS = ((2 * np.pi, 1), (360.0, 2))
# A step of more than this part of a turn is a wrap.
WRAP_STEP = 0.9
# A switch, such as a hand that goes from -3 to 3, is held to this part instead.
SWITCH_WRAP_STEP = 0.99
# The width and length of a unit quaternion, and of a rotation vector at half a turn: both mean the same when negated.
NEGATABLE = ((4, 1.0), (3, np.pi))
TOLERANCE = 1.01


def unwrap_angles(values: Array, roles: SignalRoles) -> Array:
    """Make angles that wrap continuous, and put each action on the same turn as its state."""
    low, high = values.min(axis=1), values.max(axis=1)
    values, pairs = values.copy(), roles.pairs
    for turn, min_wraps in TURNS:
        centred = np.maximum(high, -low) <= TOLERANCE * turn / 2
        is_angle = centred | ((low >= 0) & (high <= TOLERANCE * turn))
        is_angle[roles.grippers] = False
        for row in np.flatnonzero(is_angle & (high - low > WRAP_STEP * turn)):
            wrap_step = turn * (SWITCH_WRAP_STEP if is_switch(values[row]) else WRAP_STEP)
            steps = np.diff(values[row])
            if np.count_nonzero(np.abs(steps) > wrap_step) >= min_wraps:
                values[row] = np.unwrap(values[row], wrap_step, period=turn)
        means = values.mean(axis=1)
        apart = means[pairs[:, 0]] - means[pairs[:, 1]]
        shifted = is_angle[pairs].all(axis=1) & (np.abs(apart) > WRAP_STEP * turn)
        rows, direction = pairs[shifted, 1], np.sign(apart[shifted, None])
        shifts = turn * direction
        values[rows] += shifts
    return values


def sign_flips(values: Array) -> Array:
    """For each component and step, whether it is part of a quaternion or rotation vector that changes sign."""
    flips = np.zeros((len(values), values.shape[1] - 1), bool)
    for width, length in NEGATABLE:
        if len(values) >= width:
            vectors = sliding_window_view(values, width, axis=0)
            never_longer = np.square(vectors).sum(axis=2).max(axis=1) <= (TOLERANCE * length) ** 2
            opposite = (vectors[:, 1:] * vectors[:, :-1]).sum(axis=2) < -0.9 * length**2
            for offset in range(width):
                flips[offset : offset + len(vectors)] |= opposite & never_longer[:, None]
    return flips
