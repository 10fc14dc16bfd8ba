"""A small warehouse of four unlike robots, and what their files hold."""

import cv2
import h5py
import numpy as np

import robomind_assets as rm
from robomind_assets import demo
from tests.factories import AGILEX, Project, scene

FRANKA, UR, ALOHA = "h5_franka_3rgb", "h5_ur_1rgb", "cups"
# The rest of a mixture's table, after its members.
MIXTURE_OPTIONS = """\
horizon = 4
fps = 30
actions = "relative"
normalize = "quantile"
image_size = "32x32"
"""
SETTINGS = f"""
[datasets.{AGILEX}]
fps = 30
[datasets.{FRANKA}]
fps = 30
[datasets.{UR}]
fps = 30
[datasets.{ALOHA}]
fps = 50
curation.split = {{ "*episode_3.hdf5" = "val" }}
arms.left.gripper_range = [1, -1]
arms.right.gripper_range = [1, -1]
"""


def pose(random, frames):
    """Yaw passes through half a turn, where it wraps."""
    values = demo.motion(random, frames, 6) * [0.3, 0.3, 0.3, 2.5, 1.4, 0.2]
    values[:, 5] = wrapped(values[:, 5] + np.linspace(2.6, 3.7, frames))
    return values


def wrapped(angles):
    return (angles + np.pi) % (2 * np.pi) - np.pi


def _pictures(random, frames, cameras, size):
    return {
        f"observations/rgb_images/{camera}": [
            cv2.imencode(".jpg", scene(random, size))[1].tobytes() for _ in range(frames)
        ]
        for camera in cameras
    }


def single_arm(path, random, frames, joints, cameras, size, frozen=False):
    """The first joint wraps, and the gripper is a switch."""
    positions = demo.motion(random, frames, joints + 1)
    positions[:, 0] = wrapped(np.linspace(2.8, 3.6, frames))
    positions[:, -1] = positions[:, -1] > np.median(positions[:, -1])
    end_effector = pose(random, frames)
    signals = {
        "puppet/joint_position": positions,
        "puppet/end_effector": end_effector[[0] * frames] if frozen else end_effector,
    }
    return demo.write_episode(path, signals, _pictures(random, frames, cameras, size))


def agilex(path, random, frames, size):
    signals = {}
    for side in ("left", "right"):
        for name, leader in (
            ("joint_position", demo.motion(random, frames, 7)),
            ("end_effector", np.c_[pose(random, frames), np.zeros(frames)]),
        ):
            signals |= {f"master/{name}_{side}": leader, f"puppet/{name}_{side}": demo.following(random, leader)}
    cameras = ("camera_front", "camera_left_wrist", "camera_right_wrist")
    return demo.write_episode(path, signals, _pictures(random, frames, cameras, size))


def aloha(path, random, frames, size):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["action"] = leader = demo.motion(random, frames, 14).astype(np.float32)
        file["observations/qpos"] = demo.following(random, leader).astype(np.float32)
        file["observations/effort"] = demo.motion(random, frames, 14).astype(np.float32)
        for camera in ("cam_high", "cam_left_wrist"):
            file[f"observations/images/{camera}"] = np.stack([scene(random, size) for _ in range(frames)])
    return path


class Robots(Project):
    """Each has train and val episodes. One of UR's has a frozen pose, and one of Franka's is 16:9."""

    def __init__(self, root, frames=20, size=(36, 48)):
        super().__init__(root)
        self.config.write_text(SETTINGS)
        random = np.random.default_rng(0)
        for number, split in enumerate(["train", "train", "train", "val"]):
            length, task = frames + 3 * number, "wide" if number == 1 else "pick"
            paths = {
                name: self.data / name / task / "success_episodes" / split / str(number) / "data/trajectory.hdf5"
                for name in (AGILEX, FRANKA, UR)
            }
            agilex(paths[AGILEX], random, length, size)
            wide = (size[0], size[0] * 16 // 9) if number == 1 else size
            single_arm(paths[FRANKA], random, length, 7, ("camera_left", "camera_top"), wide)
            single_arm(paths[UR], random, length, 6, ("camera_top",), size, frozen=number == 2)
            aloha(self.data / ALOHA / f"episode_{number}.hdf5", random, 2 * length, size)

    def build_all(self, *names):
        for self.dataset in names or (AGILEX, FRANKA, UR, ALOHA):
            self.build()
        return self

    def __getitem__(self, name):
        return rm.open(self.warehouse, name)

    def files_of(self, name, split="train"):
        """In the order of the samples."""
        rows = self[name].episodes().to_pylist()
        return [self.data / row["episode_key"] for row in rows if split in (None, row["split"])]


def read(path, *names):
    with h5py.File(path) as file:
        return np.column_stack([file[name][()] for name in names])


def grey_error(picture, path, camera, frame):
    """How far a padded, square, channels-first picture is from the file's. Grey is the same in either colour order."""
    with h5py.File(path) as file:
        raw = file.get(f"observations/images/{camera}")
        pixels = raw[frame] if raw else cv2.imdecode(file[f"observations/rgb_images/{camera}"][frame], cv2.IMREAD_COLOR)
    side = picture.shape[-1]
    height = side * pixels.shape[0] // pixels.shape[1]
    expected = np.zeros((side, side))
    expected[(side - height) // 2 :][:height] = cv2.resize(pixels.mean(2), (side, height), interpolation=cv2.INTER_AREA)
    return np.abs(picture.mean(axis=0) - expected).mean()
