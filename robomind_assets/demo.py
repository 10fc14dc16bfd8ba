"""Recordings of three robots in their published layouts, drawn from scratch, with a few faults planted in them."""

import csv
import io
import shutil
import tarfile
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import h5py
import numpy as np

from robomind_assets.model.layout import Array

AGILEX, FRANKA, ALOHA, MIXTURE = "h5_agilex_3rgb", "h5_franka_1rgb", "aloha_cups", "pretrain"
SETTINGS = f"""\
data = "data"

[mixtures.{MIXTURE}]
datasets = {{ {AGILEX} = 2, {FRANKA} = 1, {ALOHA} = 1 }}  # weights
fps = 30
horizon = 16
actions = "relative"
normalize = "quantile"
image_size = "96x96"

# None of these files states its rate.
[datasets.{ALOHA}]
fps = 50
validation_fraction = 0.3

[datasets.{FRANKA}]
fps = 30

[datasets.{AGILEX}]
fps = 30
"""
SIZE = (120, 160)
CAMERAS = {"camera_front": (0.0, 1.0), "camera_left_wrist": (-0.45, 1.7), "camera_right_wrist": (0.45, 1.7)}
TASKS = {
    "1_stack_blocks": "stack the red block on the plate",
    "2_wipe_table": "wipe the table, then put the cloth back",
    "3_push_block": "push the red block",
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
            if len(payloads):
                rows = (np.frombuffer(payload, np.uint8) for payload in payloads)
                stream.write_direct(np.fromiter(rows, stream.dtype))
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
    """Write each dataset that is not there yet. It appears only when whole, so an interrupted run leaves no part."""
    root.mkdir(parents=True, exist_ok=True)
    for dataset, write in {AGILEX: _write_agilex, FRANKA: _write_franka_archive, ALOHA: _write_aloha}.items():
        if not (root / dataset).exists():
            with TemporaryDirectory(dir=root.parent) as scratch:
                write(Path(scratch))
                shutil.move(Path(scratch, dataset), root)
    if not (instructions := root / "RoboMIND_v1_2_instr.csv").exists():
        _write_instructions(instructions)


def _write_agilex(root: Path) -> None:
    """Twelve episodes of two arms. One is cut short on disk, and four have a fault for the quality checks to find."""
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
        path = root / AGILEX / task / "success_episodes" / split / f"2024_10_08-{number:06d}/data/trajectory.hdf5"
        write_episode(path, _signals(leader, follower), _payloads(views))
        if number == 11:
            path.write_bytes(path.read_bytes()[:100_000])  # A download stops.


def _write_franka_archive(root: Path) -> None:
    """Four episodes of one arm, as RoboMIND is downloaded: a task's .tar.gz, cut into parts."""
    random, task, packed = np.random.default_rng(1), "3_push_block", io.BytesIO()
    with (
        TemporaryDirectory() as scratch,
        tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive,
    ):
        for number, split in enumerate(["train", "train", "train", "val"]):
            joints = motion(random, 70 + 5 * number, 8)
            # This recorder gave OpenCV the BGR that it expects.
            jpegs = [_jpeg(_draw(random, frame, 0.2, 1.1)[..., ::-1]) for frame in joints]
            name = f"{task}/success_episodes/{split}/1016_{number:06d}/data/trajectory.hdf5"
            signals, pictures = {"puppet/joint_position": joints}, {"observations/rgb_images/camera_top": jpegs}
            archive.add(write_episode(Path(scratch, name), signals, pictures), name)
    (root / FRANKA).mkdir(parents=True)
    half = (packed.tell() + 1) // 2  # Only the last part may be shorter.
    (root / FRANKA / f"{task}.tar.gz.part-aa").write_bytes(packed.getvalue()[:half])
    (root / FRANKA / f"{task}.tar.gz.part-ab").write_bytes(packed.getvalue()[half:])


def _write_aloha(root: Path) -> None:
    """Four episodes of a lab's own, at another rate."""
    random, cameras = np.random.default_rng(2), {"cam_high": (0.0, 0.9), "cam_left_wrist": (-0.45, 1.7)}
    for number in range(4):
        leader = motion(random, 90 + 5 * number, 14)
        follower = following(random, leader)
        signals = {"action": leader, "observations/qpos": follower, "instruction": np.array(b"pass the block over")}
        pictures = {
            f"observations/images/{camera}": [_jpeg(_draw(random, frame, *view)) for frame in follower]
            for camera, view in cameras.items()
        }
        write_episode(root / ALOHA / f"episode_{number}.hdf5", signals, pictures)


def _jpeg(picture: Array) -> bytes:
    return cv2.imencode(".jpg", picture)[1].tobytes()


def _write_instructions(path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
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
        payloads[f"observations/rgb_images/{camera}"] = [_jpeg(frame) for frame in frames]
        depths = (400 + 64 * (frame[..., 1] // 32).astype(np.uint16) for frame in frames)
        payloads[f"observations/depth_images/{camera}"] = [cv2.imencode(".png", depth)[1].tobytes() for depth in depths]
    return payloads


def _draw(random: np.random.Generator, joints: Array, centre: float, zoom: float) -> Array:
    """An arm for every seven joints, over a table with a red block on it, in RGB."""
    height, width = SIZE
    picture = cv2.rectangle(np.empty((height, width, 3), np.uint8), (0, 0), (width, height), WALL, cv2.FILLED)

    def pixel(x: float, y: float) -> tuple[int, int]:
        return round(width / 2 * (1 + (x - centre) * zoom)), round(height * 0.75 - y * zoom * width / 2)

    cv2.rectangle(picture, (0, pixel(0, 0.12)[1]), (width, height), TABLE, cv2.FILLED)
    cv2.rectangle(picture, pixel(-0.09, 0.14), pixel(0.09, -0.04), RED, cv2.FILLED)
    for base, angles in ((-0.6, joints[:3]), (0.6, joints[7:10]))[: len(joints) // 7]:
        headings = np.pi / 2 + np.sign(base) * 0.55 * np.arange(1, 4) + 0.4 * np.cumsum(angles)
        points = np.cumsum([(base, 0), *(0.27 * np.stack([np.cos(headings), np.sin(headings)], axis=1))], axis=0)
        for start, end in pairwise(points.tolist()):
            cv2.line(picture, pixel(*start), pixel(*end), ARM, round(5 * zoom), cv2.LINE_AA)
            cv2.circle(picture, pixel(*end), round(3 * zoom), (240, 170, 40), cv2.FILLED, cv2.LINE_AA)
    return np.asarray(cv2.add(picture, random.integers(0, 4, picture.shape, np.uint8)))
