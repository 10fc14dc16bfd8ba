"""Rotations and poses over the last axis of NumPy arrays. Within this module a rotation is a unit quaternion, xyzw.

Euler angles are roll, pitch and yaw about the fixed x, y and z axes, in radians. 6D is the matrix's first two rows.
"""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Rotation = Literal["6d", "quaternion", "quaternion_wxyz", "axis_angle", "euler"]

COMPONENTS: dict[str, tuple[str, ...]] = {
    "6d": ("r00", "r01", "r02", "r10", "r11", "r12"),
    "quaternion": ("qx", "qy", "qz", "qw"),
    "quaternion_wxyz": ("qw", "qx", "qy", "qz"),
    "axis_angle": ("rx", "ry", "rz"),
    "euler": ("roll", "pitch", "yaw"),
}
TINY = 1e-12


def _apart(values: Array) -> Array:
    return np.moveaxis(values, -1, 0)


def _together(*components: Array) -> Array:
    """Each component stays contiguous, which is several times faster to compute on."""
    return np.moveaxis(np.stack(components), 0, -1)


def _length(values: Array) -> Array:
    return np.asarray(np.sqrt(np.square(values).sum(axis=-1, keepdims=True)))


def _unit(values: Array) -> Array:
    length = np.maximum(_length(values), TINY)
    return np.asarray(values / length)


def to_quaternion(values: Array, form: str) -> Array:
    """A model's quaternion need not have unit length, nor its 6D rows be orthogonal."""
    values = np.asarray(values, np.float64)
    if form == "euler":
        (cx, cy, cz), (sx, sy, sz) = _apart(np.cos(values / 2)), _apart(np.sin(values / 2))
        return _together(
            sx * cy * cz - cx * sy * sz,
            cx * sy * cz + sx * cy * sz,
            cx * cy * sz - sx * sy * cz,
            cx * cy * cz + sx * sy * sz,
        )
    if form == "axis_angle":
        half = _length(values) / 2
        return np.concatenate([values * np.sinc(half / np.pi) / 2, np.cos(half)], axis=-1)
    if form == "6d":
        return _from_rows(values[..., :3], values[..., 3:])
    return _unit(np.roll(values, -1, axis=-1) if form == "quaternion_wxyz" else values)


def _from_rows(first: Array, second: Array) -> Array:
    first = _unit(first)
    second = _unit(second - first * (first * second).sum(axis=-1, keepdims=True))
    (a, b, c), (d, e, f), (g, h, i) = _apart(first), _apart(second), _apart(np.cross(first, second))
    # Each row is the quaternion times one of its own components. The row of the largest is the most precise.
    multiples = np.array(
        [
            [1 + a - e - i, b + d, c + g, h - f],
            [b + d, 1 - a + e - i, f + h, c - g],
            [c + g, f + h, 1 - a - e + i, d - b],
            [h - f, c - g, d - b, 1 + a + e + i],
        ]
    )
    largest = np.einsum("ii...->i...", multiples).argmax(axis=0)
    return _unit(np.moveaxis(np.take_along_axis(multiples, largest[None, None], axis=0)[0], 0, -1))


def from_quaternion(quaternion: Array, form: str) -> Array:
    """Quaternions come out with w of 0 or more, and angles within half a turn."""
    x, y, z, w = _apart(quaternion)
    if form == "6d":
        return _together(
            1 - 2 * (y * y + z * z),
            2 * (x * y - z * w),
            2 * (x * z + y * w),
            2 * (x * y + z * w),
            1 - 2 * (x * x + z * z),
            2 * (y * z - x * w),
        )
    if form == "euler":
        # From half the sum and half the difference of yaw and roll, which stay right where pitch is a right angle.
        half_sum, half_difference = np.arctan2(z + x, w - y), np.arctan2(z - x, w + y)
        pitch = 2 * np.arctan2(np.hypot(w + y, z - x), np.hypot(w - y, z + x)) - np.pi / 2
        return _together(_wrapped(half_sum - half_difference), pitch, _wrapped(half_sum + half_difference))
    quaternion = quaternion * np.where(w < 0, -1, 1)[..., None]
    if form == "axis_angle":
        half = np.arctan2(_length(quaternion[..., :3]), quaternion[..., 3:])
        return np.asarray(2 * quaternion[..., :3] / np.sinc(half / np.pi))
    return np.asarray(np.roll(quaternion, 1, axis=-1) if form == "quaternion_wxyz" else quaternion)


def _wrapped(angle: Array) -> Array:
    return np.asarray(angle - 2 * np.pi * np.round(angle / (2 * np.pi)))


def slerp(start: Array, end: Array, fraction: Array) -> Array:
    """The shorter way round. `fraction` has a last axis of 1."""
    is_opposed = (start * end).sum(axis=-1, keepdims=True) < 0
    end = end * np.where(is_opposed, -1, 1)
    angle = 2 * np.arctan2(_length(end - start), _length(end + start)) / np.pi
    return _unit(start * (1 - fraction) * np.sinc((1 - fraction) * angle) + end * fraction * np.sinc(fraction * angle))


def to_pose(values: Array, form: str) -> Array:
    """From a position and a rotation of this form, to a position and a quaternion."""
    return _together(*_apart(values[..., :3]), *_apart(to_quaternion(values[..., 3:], form)))


def from_pose(pose: Array, form: str) -> Array:
    return _together(*_apart(pose[..., :3]), *_apart(from_quaternion(pose[..., 3:], form)))


def compose(first: Array, second: Array) -> Array:
    """The pose `second`, which is given in the frame of `first`, in the frame that `first` is given in."""
    px, py, pz, x, y, z, w = _apart(first)
    vx, vy, vz, qx, qy, qz, qw = _apart(second)
    tx, ty, tz = 2 * (y * vz - z * vy), 2 * (z * vx - x * vz), 2 * (x * vy - y * vx)
    return _together(
        px + vx + w * tx + y * tz - z * ty,
        py + vy + w * ty + z * tx - x * tz,
        pz + vz + w * tz + x * ty - y * tx,
        w * qx + x * qw + y * qz - z * qy,
        w * qy - x * qz + y * qw + z * qx,
        w * qz + x * qy - y * qx + z * qw,
        w * qw - x * qx - y * qy - z * qz,
    )


def inverse(pose: Array) -> Array:
    return compose(pose * [0, 0, 0, -1, -1, -1, 1], pose * [-1, -1, -1, 0, 0, 0, 0] + [0, 0, 0, 0, 0, 0, 1])
