"""What the answers should be, from h5py, NumPy and OpenCV alone."""

import cv2
import h5py
import numpy as np

AGILEX_STATE = ("puppet/joint_position_left", "puppet/joint_position_right")
AGILEX_ACTION = ("master/joint_position_left", "master/joint_position_right")


def joined(path, names):
    with h5py.File(path) as file:
        return np.column_stack([file[name][()] for name in names]).astype(np.float32)


def state(path):
    return joined(path, AGILEX_STATE)


def action(path):
    return joined(path, AGILEX_ACTION)


def payloads(path, name):
    with h5py.File(path) as file:
        return [each.tobytes() for each in file[name]]


def colour(path, camera, frame):
    """Channels-first RGB. For AgileX, the array that OpenCV returns already is RGB."""
    with h5py.File(path) as file:
        return cv2.imdecode(file[f"observations/rgb_images/{camera}"][frame], cv2.IMREAD_COLOR).transpose(2, 0, 1)


def depth(path, camera, frame):
    with h5py.File(path) as file:
        return cv2.imdecode(file[f"observations/depth_images/{camera}"][frame], cv2.IMREAD_UNCHANGED)[None]


def assert_statistics(actual, episodes):
    values = np.concatenate(episodes).astype(np.float64)
    assert actual["count"] == len(values)
    expected = {name: getattr(values, name)(axis=0) for name in ("min", "max", "mean", "std")}
    expected |= {f"q{percent:02d}": np.quantile(values, percent / 100, axis=0) for percent in (1, 10, 50, 90, 99)}
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=1e-11, atol=1e-13, err_msg=name)
