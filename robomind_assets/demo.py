"""A small AgileX dataset in the published layout, drawn from scratch, with a few faults planted in it."""

import csv
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import cv2
import h5py
import numpy as np

from robomind_assets.model.layout import Array

DATASET = "h5_agilex_3rgb"
SIZE = (120, 160)
CAMERAS = {"camera_front": (0.0, 1.0), "camera_left_wrist": (-0.45, 1.7), "camera_right_wrist": (0.45, 1.7)}
TASKS = {
    "1_stack_blocks": "stack the red block on the plate",
    "2_wipe_table": "wipe the table, then put the cloth back",
}
RED, TABLE, WALL, ARM = (220, 30, 30), (176, 140, 96), (206, 212, 220), (52, 56, 66)


def write_episode(path: Path, signals: Mapping[str, Array], pictures: Mapping[str, Sequence[bytes]]) -> Path:
    """One `trajectory.hdf5`: arrays and variable-length payloads, by their paths in the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in signals.items():
            file[name] = values
        for name, payloads in pictures.items():
            stream = file.create_dataset(name, (len(payloads),), h5py.vlen_dtype(np.uint8))
            for frame, payload in enumerate(payloads):
                stream[frame] = np.frombuffer(payload, np.uint8)
    return path


def motion(random: np.random.Generator, frames: int, width: int) -> Array:
    """Smooth joint positions that never rest."""
    time = np.arange(frames)[:, None] / 30
    return np.asarray(
        random.uniform(0.7, 1, width) * np.sin(random.uniform(1.5, 3, width) * time + random.uniform(0, 6, width))
    )


def following(random: np.random.Generator, leader: Array) -> Array:
    """The follower arm: a frame late, with encoder noise."""
    return np.asarray(np.concatenate([leader[:1], leader[:-1]]) + random.normal(0, 1e-3, leader.shape))


def write_sample(root: Path) -> None:
    """Twelve episodes. One is cut short on disk, and four have a fault for the quality checks to find."""
    random = np.random.default_rng(0)
    for number in range(12):
        leader = motion(random, 80 + 4 * number, 14)
        if number == 2:
            leader[:30] = leader[30]  # The operator waits before starting.
        follower = following(random, leader)
        if number == 4:
            follower[40:, 2] += 2.5  # An encoder jumps.
        views = {camera: [_draw(random, joints, *view) for joints in follower] for camera, view in CAMERAS.items()}
        if number == 6:
            views["camera_left_wrist"][20:70] = [views["camera_left_wrist"][20]] * 50  # A camera freezes.
        if number == 7:
            views["camera_front"][60:80] = [np.zeros((*SIZE, 3), np.uint8)] * 20  # Another goes dark.
        task, split = list(TASKS)[number % 2], "val" if number in (8, 9) else "train"
        path = (
            root / DATASET / task / "success_episodes" / split / f"2024_10_08-{number:06d}" / "data" / "trajectory.hdf5"
        )
        write_episode(path, _signals(leader, follower), _payloads(views))
        if number == 11:
            path.write_bytes(path.read_bytes()[:100_000])  # A download stops.
    with (root / "RoboMIND_v1_2_instr.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("", "task", "instruction"), *((i, *task) for i, task in enumerate(TASKS.items()))])


def _signals(leader: Array, follower: Array) -> dict[str, Array]:
    signals = {}
    for arm, joints in (("master", leader), ("puppet", follower)):
        for side, positions in (("left", joints[:, :7]), ("right", joints[:, 7:])):
            velocity = np.gradient(positions, axis=0) * 30
            signals[f"{arm}/joint_position_{side}"] = positions
            signals[f"{arm}/joint_velocity_{side}"] = velocity
            signals[f"{arm}/joint_effort_{side}"] = 0.4 * np.cos(positions) + 0.05 * velocity
            signals[f"{arm}/end_effector_{side}"] = np.cumsum(0.1 * np.sin(positions), axis=1)
    return signals


def _payloads(views: Mapping[str, list[Array]]) -> dict[str, list[bytes]]:
    payloads = {}
    for camera, frames in views.items():
        # RGB arrays go straight to OpenCV, as in the real recordings, so these JPEGs look swapped in a viewer.
        payloads[f"observations/rgb_images/{camera}"] = [cv2.imencode(".jpg", frame)[1].tobytes() for frame in frames]
        depths = (400 + 64 * (frame[..., 1] // 32).astype(np.uint16) for frame in frames)
        payloads[f"observations/depth_images/{camera}"] = [cv2.imencode(".png", depth)[1].tobytes() for depth in depths]
    return payloads


def _draw(random: np.random.Generator, joints: Array, centre: float, zoom: float) -> Array:
    """Two arms over a table with a red block on it, in RGB."""
    height, width = SIZE
    picture = np.full((height, width, 3), WALL, np.uint8)

    def pixel(x: float, y: float) -> tuple[int, int]:
        return round(width / 2 * (1 + (x - centre) * zoom)), round(height * 0.75 - y * zoom * width / 2)

    picture[pixel(0, 0.12)[1] :] = TABLE
    cv2.rectangle(picture, pixel(-0.09, 0.14), pixel(0.09, -0.04), RED, cv2.FILLED)
    for base, angles in ((-0.6, joints[:3]), (0.6, joints[7:10])):
        headings = np.pi / 2 + np.sign(base) * 0.55 * np.arange(1, 4) + 0.4 * np.cumsum(angles)
        points = np.cumsum([(base, 0), *(0.27 * np.stack([np.cos(headings), np.sin(headings)], axis=1))], axis=0)
        for start, end in pairwise(points):
            cv2.line(picture, pixel(*start), pixel(*end), ARM, round(5 * zoom), cv2.LINE_AA)
            cv2.circle(picture, pixel(*end), round(3 * zoom), (240, 170, 40), cv2.FILLED, cv2.LINE_AA)
    return np.asarray(cv2.add(picture, random.integers(0, 4, picture.shape, np.uint8)))
