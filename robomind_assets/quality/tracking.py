"""Measuring how one episode's state follows its action: how late, and where it is far away."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from robomind_assets.model.layout import Array
from robomind_assets.model.records import FarSpan
from robomind_assets.quality.measurements import MIN_FRAMES, NO_LAG, make_span, runs

MAX_LAG_FRAMES = 120
# About this many frames, evenly spread, are compared at each lag.
FRAMES_COMPARED = 64
# A joint follows its action if the best lag leaves less than this part of the action's variance.
MAX_RESIDUAL = 0.15
MAX_SPANS_PER_JOINT = 4


def measure_tracking(values: Array, pairs: Array, moving: Array, far_distance: Array) -> dict[str, Any]:
    """The `lags`, `far_spans` and `astray` of a `Measurement`. The other arrays have a row per component."""
    states, actions, limits = values[pairs[:, 0]], values[pairs[:, 1]], far_distance[pairs[:, 1]]
    lags, commanded = np.full(len(values), NO_LAG), moving[pairs[:, 1]]
    lags[pairs[commanded, 0]] = _lags(states[commanded], actions[commanded])

    distances = np.abs(states - actions)
    is_far = distances > limits[:, None]
    far_spans, mostly_far = [], []
    for pair in np.flatnonzero(is_far.sum(axis=1) >= MIN_FRAMES):
        joint, spans = int(pairs[pair, 0]), []
        for start, end in runs(is_far[pair], MIN_FRAMES):
            span = make_span("far", "", start, end, distances[pair, start : end + 1].max(), joint)
            spans.append(FarSpan(**span, delay=_delay(states[pair], actions[pair], start, end, limits[pair])))
        spans.sort(key=lambda span: (-span["delay"], span["start_frame"] - span["end_frame"]))
        far_spans += spans[:MAX_SPANS_PER_JOINT]
        if lags[joint] == NO_LAG and is_far[pair].mean() > 0.5:
            mostly_far.append(joint)
    return {"lags": lags.tolist(), "far_spans": far_spans, "astray": mostly_far}


def _history(states: Array, actions: Array, frames: int) -> Array:
    """The action at each frame and the `frames` before it, latest first. Before the episode it is the first state."""
    padded = np.concatenate([np.repeat(states[..., :1], frames, axis=-1), actions], axis=-1)
    return sliding_window_view(padded, frames + 1, axis=-1)[..., ::-1]


def _lags(states: Array, actions: Array) -> Array:
    """The frames by which each state follows its action. An action that is a velocity, say, gives NO_LAG."""
    count = states.shape[1]
    every = max(count // FRAMES_COMPARED, 1)
    errors = _history(states, actions, min(MAX_LAG_FRAMES, count // 2))[:, ::every] - states[:, ::every, None]
    residuals = np.einsum("jfl,jfl->jl", errors, errors) / errors.shape[1]
    follows = residuals.min(axis=1) < MAX_RESIDUAL * actions.var(axis=1)
    # One joint of many may fit by chance.
    return np.asarray(np.where(follows & (2 * follows.sum() >= len(follows)), residuals.argmin(axis=1), NO_LAG))


def _delay(state: Array, action: Array, start: int, end: int, limit: float) -> int:
    """How many frames back the action last was near the state, or passed it, at the span's worst frame."""
    frames = slice(start, end + 1, max((end - start) // FRAMES_COMPARED, 1))
    offsets = _history(state, action, 3 * MAX_LAG_FRAMES)[frames] - state[frames, None]
    reached = offsets * np.sign(offsets[:, :1]) <= limit
    return int(reached.argmax(axis=1).max()) if reached.any(axis=1).all() else np.iinfo(np.int32).max
