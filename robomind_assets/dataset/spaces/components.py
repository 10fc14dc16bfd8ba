"""What each component of a column is, as far as interpolating and subtracting go: a switch, an angle or a rotation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from robomind_assets.dataset.release_store import ReleaseStore
from robomind_assets.dataset.spaces import rotations
from robomind_assets.dataset.spaces.action_space import shortest, within_turn
from robomind_assets.model.layout import ACTION, STATE, Array, Layout, Slice

METHOD = "components@1"
ROWS_AT_ONCE = 2**16
# The turn, and how often an angle must wrap to be taken for one. A single step of 360 is usually an encoder's fault.
TURNS = ((2 * np.pi, 1), (360.0, 2))
WRAP_STEP = 0.9
TOLERANCE = 1.01


@dataclass(frozen=True)
class Components:
    """A switch has only two values. An angle with a `turn` wraps, from `lowest` on. `rotations` has their forms."""

    is_switch: list[bool]
    turn: list[float]
    lowest: list[float]
    rotations: list[tuple[list[int], str]]

    def between(self, before: Array, after: Array, fraction: Array) -> Array:
        """Values part of the way from one frame to the next. `fraction` has a last axis of 1."""
        values = before + fraction * shortest(after.astype(np.float64) - before, self.turn)
        values = within_turn(values, self.turn, self.lowest)
        for positions, form in self.rotations:
            ends = (rotations.to_quaternion(end[..., positions], form) for end in (before, after))
            values[..., positions] = rotations.from_quaternion(rotations.slerp(*ends, fraction), form)  # type: ignore[call-arg]
        return np.where((fraction == 0) | self.is_switch, before, values).astype(before.dtype)


def components_of(store: ReleaseStore, key: str) -> Components:
    """Of the state, the action or a source signal. The release's values are looked through once."""
    layout = store.columns.usual_layout
    found = store.release.computed((METHOD, key), lambda: _survey(store, key))
    sources = _sources(store, layout, key)
    turning: list[tuple[list[int], str]] = []
    for arm in layout.arms:
        for pose in map(Slice.parse, filter(None, (arm.pose, arm.action_pose))):
            signal = layout.signal(pose.signal)
            rotation = [(pose.signal, at) for at in pose.positions(signal.width if signal else 0)[3:]]
            if rotation and set(rotation) <= set(sources):
                turning.append((list(map(sources.index, rotation)), arm.rotation))
    grippers = {name for arm in layout.arms for name in arm.gripper}
    for at, name in enumerate(layout.recipe.features.get(key, ())):
        if name in grippers:
            found["turn"][at] = 0
    return Components(**found, rotations=turning)


def _sources(store: ReleaseStore, layout: Layout, key: str) -> list[tuple[str, int]]:
    if key in (STATE, ACTION):
        return layout.sources(key)
    signal = store.columns.signals[key]
    return [(signal.name, at) for at in range(signal.width)]


def _survey(store: ReleaseStore, key: str) -> dict[str, list[Any]]:
    starts = store.release.starts
    stored = (
        store.release.canonical(key) if key in (STATE, ACTION) else store.release.signal(store.columns.signals[key])
    )
    stored = stored.reshape(len(stored), -1)

    def blocks() -> Iterator[tuple[int, Array]]:
        """By component, each with the first row of the next."""
        for start in range(0, len(stored), ROWS_AT_ONCE):
            yield start, np.ascontiguousarray(stored[start : start + ROWS_AT_ONCE + 1].T)

    extremes = np.array([[np.fmin.reduce(block, 1), np.fmax.reduce(block, 1)] for _, block in blocks()])
    low, high = np.fmin.reduce(extremes[:, 0]), np.fmax.reduce(extremes[:, 1])
    is_switch, wraps = np.ones(len(low), bool), np.zeros((len(TURNS), len(low)), np.int64)
    for start, block in blocks():
        is_switch &= ((block == low[:, None]) | (block == high[:, None])).all(axis=1)
        with np.errstate(invalid="ignore"):
            steps = np.abs(np.diff(block))
        steps[:, starts[(start < starts) & (starts < start + block.shape[1])] - start - 1] = 0
        wraps += [np.count_nonzero(steps > WRAP_STEP * turn, axis=1) for turn, _ in TURNS]
    turns, lowest = np.zeros(len(low)), np.zeros(len(low))
    for (turn, least), count in zip(TURNS, wraps, strict=True):
        is_centred = np.maximum(high, -low) <= TOLERANCE * turn / 2
        is_angle = (is_centred | ((low >= 0) & (high <= TOLERANCE * turn))) & (count >= least) & ~is_switch
        turns[is_angle], lowest[is_angle & is_centred] = turn, -turn / 2
    return {"is_switch": is_switch.tolist(), "turn": turns.tolist(), "lowest": lowest.tolist()}
