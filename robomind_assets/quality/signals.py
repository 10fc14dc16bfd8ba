"""Measuring one episode's state, action and other signals. Thresholds are parts of the episode's own travel."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from statistics import median_low
from typing import Any

import numpy as np

from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import STATE, Array
from robomind_assets.model.recording import AFTER_DROPOUT
from robomind_assets.model.records import Span
from robomind_assets.quality.angles import sign_flips, unwrap_angles
from robomind_assets.quality.clock import clock_spans
from robomind_assets.quality.measurements import (
    MAX_SPANS,
    MIN_FRAMES,
    NO_LAG,
    is_switch,
    make_span,
    repeats,
    runs,
)
from robomind_assets.quality.signal_roles import SignalRoles
from robomind_assets.quality.tracking import measure_tracking
from robomind_assets.settings.quality import MIN_JUMP, Quality

THRESHOLDS = {"grippers", "far_travel", "gap_frames", "idle_travel"}

NEIGHBOURS = np.array([-3, -2, -1, 1, 2, 3])
# A jump is this many times the steps around it.
JUMP_RATIO = 4
# White noise spans about four times its mean second difference; any motion spans far more.
NOISE_RATIO = 5
# Less than this part of its travel, or of a gripper's reach, is no deliberate move.
DELIBERATE_MOVE = 0.2


@np.errstate(all="ignore")
def measure_signals(roles: SignalRoles, signals: Mapping[str, Array], limits: Quality) -> dict[str, Any]:
    """The signal columns of a `Measurement`."""
    clock = roles.layout.clock
    spans = (
        list(clock_spans(clock, signals[clock.signal], limits.gap_frames, signals.get(AFTER_DROPOUT))) if clock else []
    )
    recorded = _components(roles, signals)
    if recorded is None:
        return _columns(spans)
    values = unwrap_angles(recorded, roles)
    travel, reach = np.ptp(values, axis=1), np.abs(recorded).max(axis=1)
    steps = np.diff(values)
    moving, scale = _more_than_noise(travel, steps), roles.scale(travel)
    deliberate = moving & (travel > DELIBERATE_MOVE * scale)
    tracking = measure_tracking(values, roles.pairs, deliberate, limits.far_travel * scale)
    lag = median_low([lag for lag in tracking["lags"] if lag != NO_LAG] or [0])
    spans += _jumps(roles, values, scale, deliberate)
    spans += _idle(roles, signals, values[moving], scale[moving], limits.idle_travel)

    arm_values = _rows([signals[arm.signal.name] for arm in roles.arm_signals], values.shape[1])
    starts = np.cumsum([0, *(arm.signal.width for arm in roles.arm_signals)])[:-1]
    lowest, highest = arm_values.min(axis=1), arm_values.max(axis=1)
    changes = np.logical_or.reduceat(arm_values[:, 1:] != arm_values[:, :-1], starts)
    spans += _repeated_readings(roles, ~changes, values, np.where(moving, scale, np.inf), lag)
    used_grippers = (i for i in roles.grippers if moving[i] and travel[i] > DELIBERATE_MOVE * reach[i])
    return _columns(
        spans,
        travel=travel.tolist(),
        reach=reach.tolist(),
        strokes=[int(i) for i in used_grippers if not is_switch(values[i])],
        signal_travel=_largest(highest - lowest, starts),
        signal_reach=_largest(np.maximum(highest, -lowest), starts),
        motion_digest=hashlib.sha256(recorded.tobytes()).hexdigest()[:32] if travel.any() else "",
        **tracking,
    )


def _columns(spans: list[Span], **measured: Any) -> dict[str, Any]:
    lists = ("travel", "reach", "strokes", "astray", "signal_travel", "signal_reach", "lags", "far_spans")
    return {name: [] for name in lists} | {"motion_digest": "", "signal_spans": spans} | measured


def _components(roles: SignalRoles, signals: Mapping[str, Array]) -> Array | None:
    """A row per component. None if there are none, or if the recipe fails, which `canonical_actions` reports."""
    with suppress(BadEpisode):
        if features := list(roles.layout.recipe.apply(signals).values()):
            return _rows(features, len(features[0]))[: len(roles.components)]
    return None


def _rows(arrays: list[Array], frames: int) -> Array:
    """The arrays' components, one to a row, so that each is contiguous in time."""
    parts = [array.reshape(frames, -1).T for array in arrays]
    return np.concatenate(parts, out=np.empty((sum(map(len, parts)), frames))) if parts else np.empty((0, frames))


def _largest(values: Array, starts: Array) -> list[float]:
    """The largest of each signal's values; -1 for a signal that is not finite."""
    largest = np.maximum.reduceat(values, starts)
    return list(np.where(np.isfinite(largest), largest, -1.0).tolist())


def _more_than_noise(travel: Array, steps: Array) -> Array:
    return np.asarray(travel > NOISE_RATIO * np.abs(np.diff(steps)).sum(axis=1) / max(steps.shape[1] - 1, 1))


def _jumps(roles: SignalRoles, values: Array, scale: Array, moving: Array) -> Iterator[Span]:
    """Sudden steps of single joints, and a `reset` where most moving joints of the state make one together."""
    count = values.shape[1] - 1
    if count <= len(NEIGHBOURS):
        return
    steps = np.abs(np.diff(values))
    sizes = steps / scale[:, None]
    rows, frames = np.nonzero(sizes[roles.joints] > MIN_JUMP)
    joints = roles.joints[rows]
    around = frames[:, None] + NEIGHBOURS
    around = np.where((around < 0) | (around >= count), around - np.sign(NEIGHBOURS) * 7, around)
    # The second largest, since a spike's way back is among the neighbours of its way out.
    usual = np.sort(sizes[joints[:, None], around], axis=1)[:, -2]
    sudden = sizes[joints, frames] > JUMP_RATIO * usual
    if not sudden.any():
        return
    sudden &= ~sign_flips(values)[joints, frames]
    joints, frames = joints[sudden], frames[sudden]
    for index in np.argsort(-sizes[joints, frames], kind="stable")[: 4 * MAX_SPANS]:
        joint, frame = joints[index], frames[index]
        yield make_span("jump", "", frame, frame + 1, steps[joint, frame], joint)

    continuous = [joint for joint in roles.state_joints if moving[joint] and not is_switch(values[joint])]
    together = np.bincount(frames[np.isin(joints, continuous)], minlength=count)
    for start, end in runs(together > max(len(continuous) / 2, 1)):
        yield make_span("reset", "", start, end + 1)


def _idle(roles: SignalRoles, signals: Mapping[str, Array], values: Array, scale: Array, limit: float) -> list[Span]:
    """The frames before the robot starts to move and after it stops. One frame at rest is left at either end."""
    frames = values.shape[1]
    if roles.body_signals:
        body = _rows([signals[signal.name] for signal in roles.body_signals], frames)
        travel = np.ptp(body, axis=1)
        moving = _more_than_noise(travel, np.diff(body))
        values, scale = np.concatenate([values, body[moving]]), np.concatenate([scale, travel[moving]])
    head, tail = _last_at_rest(values, scale, limit), _last_at_rest(values[:, ::-1], scale, limit)
    spans = []
    if head + tail < frames:
        if head >= MIN_FRAMES:
            spans.append(make_span("idle_head", "", 0, head - 1))
        if tail >= MIN_FRAMES:
            spans.append(make_span("idle_tail", "", frames - tail, frames - 1))
    return spans


def _last_at_rest(values: Array, scale: Array, limit: float) -> int:
    """A hand on a leader arm trembles. So find the first clear move, and go back to where it rose out of the tremor."""
    distance = (np.abs(values - values[:, :1]) / scale[:, None]).max(axis=0, initial=0)
    before = distance[: (distance > limit).argmax()]
    if len(before) <= MIN_FRAMES:
        return 0
    return int(np.flatnonzero(before <= 2 * np.sort(before)[len(before) // 4])[-1])


def _repeated_readings(
    roles: SignalRoles, same_as_next: Array, values: Array, scale: Array, lag: int
) -> Iterator[Span]:
    """Where a signal repeats one reading while the rest of its arm moves. A command may be held on purpose."""
    recipe = roles.layout.recipe
    for index in np.flatnonzero(same_as_next.sum(axis=1) >= MIN_FRAMES - 1):
        arm = roles.arm_signals[index]
        name = arm.signal.name
        others = [joint for joint in arm.arm_joints if roles.components[joint].signal != name]
        if name in recipe.signals_of(STATE) or name not in recipe.signals:
            for start, end in repeats(same_as_next[index]):
                # The state has yet to follow what is commanded in the last `lag` frames.
                moves = np.ptp(values[others, start : max(end - lag, start) + 1], axis=1)
                if (moves > DELIBERATE_MOVE * scale[others]).any():
                    yield make_span("held", name, start, end)
