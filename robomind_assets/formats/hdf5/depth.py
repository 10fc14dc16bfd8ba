"""The unit of a depth stream, which no file states."""

from collections.abc import Iterable

import numpy as np

from robomind_assets.model.layout import Array

# RoboMIND's publisher takes depth for metres where its maximum is no more than this.
MOST_METRES = 100
# No depth camera sees anything nearer than this many millimetres.
LEAST_MILLIMETRES = 10


def millimetres_per_unit(frames: Iterable[Array]) -> int:
    """1000 for metres, else 1. The first frame that can only be millimetres settles it, and no more are read."""
    unit = 1
    for frame in frames:
        readings = frame[(frame > 0) & np.isfinite(frame)]
        if not readings.size:
            continue
        # A simulator fills the background with its far plane, so the maximum of floats says little.
        near = frame.dtype.kind == "f" and np.mean(readings < LEAST_MILLIMETRES) > 0.1
        if readings.max() > MOST_METRES and not near:
            return 1
        unit = 1000
    return unit
