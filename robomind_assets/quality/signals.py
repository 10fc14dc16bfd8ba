"""Measuring one episode's state, action and other signals. Lengths are in the episode's own travel, not in units."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from robomind_assets.errors import BadEpisode
from robomind_assets.layout import Array
from robomind_assets.quality.anatomy import Anatomy
from robomind_assets.quality.clock import clock_spans
from robomind_assets.quality.measurements import LEAST_FRAMES, MOST_SPANS, Span, repeats, runs, span
from robomind_assets.settings.quality import LEAST_JUMP, Quality

THRESHOLDS = {"grippers", "far_travel", "gap_frames", "idle_travel"}

NEIGHBOURS = np.array([-3, -2, -1, 1, 2, 3])
# A jump is this many times the steps around it.
SUDDEN = 4
# White noise spans about four times its mean second difference; any motion spans far more.
NOISE = 5
# Less than this part of its travel, or of a gripper's reach, is no deliberate move.
DELIBERATE = 0.2
STROKE_LEVELS = 8


@np.errstate(all="ignore")
def measure_signals(robot: Anatomy, signals: Mapping[str, Array], limits: Quality) -> dict[str, Any]:
    """The signal columns of a `Measurement`."""
    clock = robot.layout.clock
    spans = list(clock_spans(clock, signals[clock.signal], limits.gap_frames)) if clock else []
    values = _components(robot, signals)
    if values is None:
        return _columns(spans)
    low, high = values.min(axis=1), values.max(axis=1)
    travel, reach = high - low, np.maximum(high, -low)
    steps = np.diff(values)
    moving, scale = _more_than_noise(travel, steps), robot.scale(travel)

    far = np.abs(values[robot.pairs[:, 0]] - values[robot.pairs[:, 1]])
    is_far = far > limits.far_travel * scale[robot.pairs[:, 1], None]
    far_frames = is_far.sum(axis=1)
    for pair in np.flatnonzero(far_frames >= LEAST_FRAMES):
        for start, end in sorted(runs(is_far[pair], LEAST_FRAMES), key=lambda run: run[0] - run[1])[:2]:
            spans.append(span("far", "", start, end, far[pair, start : end + 1].max(), robot.pairs[pair, 0]))
    spans += _jumps(robot, steps, scale)
    spans += _idle(robot, signals, values[moving], scale[moving], limits.idle_travel)

    watched = _rows([signals[each.signal.name] for each in robot.watched], values.shape[1])
    starts = np.cumsum([0, *(each.signal.width for each in robot.watched)])[:-1]
    lowest, highest = watched.min(axis=1), watched.max(axis=1)
    changes = np.logical_or.reduceat(watched[:, 1:] != watched[:, :-1], starts)
    spans += _held(robot, ~changes, values, np.where(moving, scale, np.inf))
    strokes = (i for i in robot.grippers if moving[i] and travel[i] > DELIBERATE * reach[i])
    return _columns(
        spans,
        travel=travel.tolist(),
        reach=reach.tolist(),
        strokes=[int(i) for i in strokes if len(set(values[i].tolist())) >= STROKE_LEVELS],
        astray=robot.pairs[2 * far_frames > values.shape[1], 0].tolist(),
        signal_travel=_largest(highest - lowest, starts),
        signal_reach=_largest(np.maximum(highest, -lowest), starts),
        motion_digest=hashlib.sha256(values.tobytes()).hexdigest()[:32] if travel.any() else "",
    )


def _columns(spans: list[Span], **measured: Any) -> dict[str, Any]:
    lists = ("travel", "reach", "strokes", "astray", "signal_travel", "signal_reach")
    return {name: [] for name in lists} | {"motion_digest": "", "signal_spans": spans} | measured


def _components(robot: Anatomy, signals: Mapping[str, Array]) -> Array | None:
    """A row per component. None if there are none, or if the recipe fails, which `canonical_actions` reports."""
    with suppress(BadEpisode):
        if features := list(robot.layout.recipe.apply(signals).values()):
            return _rows(features, len(features[0]))[: len(robot.components)]
    return None


def _rows(arrays: list[Array], frames: int) -> Array:
    """The arrays' components, one to a row, so that each is contiguous in time."""
    parts = [each.reshape(frames, -1).T for each in arrays]
    return np.concatenate(parts, out=np.empty((sum(map(len, parts)), frames))) if parts else np.empty((0, frames))


def _largest(values: Array, starts: Array) -> list[float]:
    """The largest of each signal's values; -1 for a signal that is not finite."""
    largest = np.maximum.reduceat(values, starts)
    return list(np.where(np.isfinite(largest), largest, -1.0).tolist())


def _more_than_noise(travel: Array, steps: Array) -> Array:
    return np.asarray(travel > NOISE * np.abs(np.diff(steps)).sum(axis=1) / max(steps.shape[1] - 1, 1))


def _jumps(robot: Anatomy, steps: Array, scale: Array) -> Iterator[Span]:
    count = steps.shape[1]
    if count <= len(NEIGHBOURS):
        return
    sizes = np.abs(steps[robot.joints]) / scale[robot.joints, None]
    joints, frames = np.nonzero(sizes > LEAST_JUMP)
    if not len(frames):
        return
    around = frames[:, None] + NEIGHBOURS
    around = np.where((around < 0) | (around >= count), around - np.sign(NEIGHBOURS) * 7, around)
    # The second largest, since a spike's way back is among the neighbours of its way out.
    usual = np.sort(sizes[joints[:, None], around], axis=1)[:, -2]
    sudden = np.flatnonzero(sizes[joints, frames] > SUDDEN * usual)
    for each in sudden[np.argsort(-sizes[joints, frames][sudden], kind="stable")][: 4 * MOST_SPANS]:
        component, frame = robot.joints[joints[each]], frames[each]
        yield span("jump", "", frame, frame + 1, abs(steps[component, frame]), component)


def _idle(robot: Anatomy, signals: Mapping[str, Array], values: Array, scale: Array, limit: float) -> Iterator[Span]:
    """The frames before the robot sets off and after it arrives. One frame at rest is left at either end."""
    frames = values.shape[1]
    if robot.body:
        body = _rows([signals[each.name] for each in robot.body], frames)
        travel = np.ptp(body, axis=1)
        moving = _more_than_noise(travel, np.diff(body))
        values, scale = np.concatenate([values, body[moving]]), np.concatenate([scale, travel[moving]])
    head, tail = (_last_at_rest(each, scale, limit) for each in (values, values[:, ::-1]))
    if head + tail < frames:
        if head >= LEAST_FRAMES:
            yield span("idle_head", "", 0, head - 1)
        if tail >= LEAST_FRAMES:
            yield span("idle_tail", "", frames - tail, frames - 1)


def _last_at_rest(values: Array, scale: Array, limit: float) -> int:
    """A hand on a leader arm trembles. So find the first clear move, and go back to where it rose out of the tremor."""
    distance = (np.abs(values - values[:, :1]) / scale[:, None]).max(axis=0, initial=0)
    before = distance[: (distance > limit).argmax()]
    if len(before) <= LEAST_FRAMES:
        return 0
    return int(np.flatnonzero(before <= 2 * np.sort(before)[len(before) // 4])[-1])


def _held(robot: Anatomy, same_as_next: Array, values: Array, scale: Array) -> Iterator[Span]:
    """Where a signal repeats one reading while the rest of its arm moves. A command may be held on purpose."""
    recipe = robot.layout.recipe
    for index in np.flatnonzero(same_as_next.sum(axis=1) >= LEAST_FRAMES - 1):
        watched = robot.watched[index]
        name = watched.signal.name
        others = [i for i in watched.arm if robot.components[i].signal != name]
        if name in recipe.state or name not in recipe.action:
            for start, end in repeats(same_as_next[index]):
                if (np.ptp(values[others, start : end + 1], axis=1) > DELIBERATE * scale[others]).any():
                    yield span("held", name, start, end)
