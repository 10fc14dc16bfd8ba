"""Where a release keeps its end-effector poses, and which episodes have sound ones."""

import numpy as np
import pyarrow.compute as pc

from robomind_assets.dataset.release_store import ReleaseStore
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import STATE, Arm, Array, Slice

METHOD = "poses@1"
# A pose that changes by less than this, in metres or radians, is frozen if a joint moves by more than the next.
FROZEN_TRAVEL = 1e-3
MOVING_TRAVEL = 0.05
QUATERNION_TOLERANCE = 0.05


def pose_column(store: ReleaseStore, pose: str) -> tuple[str, list[int]]:
    """The column that holds a pose, and its positions there."""
    wanted = Slice.parse(pose)
    for key, signal in store.columns.signals.items():
        if signal.name == wanted.signal:
            return key, wanted.positions(signal.width)
    raise RobomindError(f'No episode of {store.release.dataset} has the pose {pose}. Use space="joints".')


def has_sound_poses(store: ReleaseStore) -> Array:
    """Whether each episode has every arm's pose, finite, and not frozen while the arm's joints move."""
    return np.array(store.release.computed((METHOD,), lambda: _survey(store).tolist()), bool)


def _survey(store: ReleaseStore) -> Array:
    episodes = store.release.episodes
    sound = np.ones(len(episodes), bool)
    findings = pc.list_flatten(episodes["findings"])
    owners = pc.list_parent_indices(episodes["findings"]).to_numpy()
    stuck_streams = pc.if_else(
        pc.equal(pc.struct_field(findings, "kind"), "stuck_signal"), pc.struct_field(findings, "stream"), ""
    ).to_numpy()
    for arm in store.columns.usual_layout.arms:
        for pose in filter(None, (arm.pose, arm.action_pose)):
            key, positions = pose_column(store, pose)
            sound &= store.columns.supplied(key)
            sound[owners[stuck_streams == Slice.parse(pose).signal]] = False
            for position in np.flatnonzero(sound):
                rows = np.arange(*store.release.starts[position : position + 2])
                sound[position] = _is_sound(store, arm, store.values(key, rows)[:, positions], rows)
    return sound


def _is_sound(store: ReleaseStore, arm: Arm, pose: Array, rows: Array) -> bool:
    if not np.isfinite(pose).all():
        return False
    if "quaternion" in arm.rotation and np.abs(np.linalg.norm(pose[:, 3:], axis=1) - 1).max() > QUATERNION_TOLERANCE:
        return False
    if np.ptp(pose, axis=0).max() >= FROZEN_TRAVEL:
        return True
    joints = [at for at, name in enumerate(store.columns.canonical.get(STATE, ())) if name in arm.joints]
    moves = bool(joints) and np.ptp(store.values(STATE, rows)[:, joints], axis=0).max() > MOVING_TRAVEL
    return bool(pose.any()) and not moves
