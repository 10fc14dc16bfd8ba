"""Small datasets and warehouses for tests."""

import os
import subprocess
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np

import robomind_assets as rm
from robomind_assets import demo, settings
from robomind_assets.defs.in_process import materialize
from robomind_assets.execution.context import open_build
from robomind_assets.lake.database import Database

CHECKOUT = Path(__file__).parent.parent
SHARED = CHECKOUT.parent / "shared"
AGILEX = "h5_agilex_3rgb"
CAMERAS = ("camera_front", "camera_left_wrist")
FRONT = "observation.images.camera_front"
# Chromium's flags for leaving the network alone, and for not emulating a GPU.
OFFLINE = [
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


def scene(random, size):
    """True-colour pixels that differ from every other scene's, with a pure red top-left quarter."""
    rgb = cv2.resize(random.integers(40, 220, (4, 4, 3), np.uint8), size[::-1])
    rgb[: size[0] // 2, : size[1] // 2] = (255, 0, 0)
    return rgb


def is_red(picture):
    """Whether a channels-first uint8 picture has the marker in its top-left corner."""
    red, green, blue = (int(each) for each in picture[:, 1, 1])
    return red > 200 and green < 80 and blue < 80


def agilex_episode(path, frames=12, seed=0, size=(32, 48), cameras=CAMERAS, depth=True, signals=None):
    """An AgileX file whose float64 joints float32 cannot hold. `signals` replace datasets; None removes one."""
    random = np.random.default_rng(seed)
    arrays, pictures = {}, {}
    for side in ("left", "right"):
        leader = arrays[f"master/joint_position_{side}"] = demo.motion(random, frames, 7)
        arrays[f"puppet/joint_position_{side}"] = demo.following(random, leader)
        arrays[f"puppet/joint_effort_{side}"] = demo.motion(random, frames, 7)
    for camera in cameras:
        # RGB handed to OpenCV, as the real recorder does.
        colour = (cv2.imencode(".jpg", scene(random, size))[1].tobytes() for _ in range(frames))
        pictures[f"observations/rgb_images/{camera}"] = list(colour)
        if depth:
            depths = (random.integers(300, 4000, size, np.uint16) for _ in range(frames))
            pictures[f"observations/depth_images/{camera}"] = [cv2.imencode(".png", d)[1].tobytes() for d in depths]
    arrays = {name: values for name, values in (arrays | (signals or {})).items() if values is not None}
    return demo.write_episode(path, arrays, pictures)


def robomind(*arguments, cwd=None, env=None, check=True):
    """Run the real command."""
    command = [sys.executable, "-m", "robomind_assets", *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True, timeout=600)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


class Project:
    """A data folder, a warehouse and a robomind.toml."""

    def __init__(self, root, data=None, dataset=AGILEX):
        self.root, self.dataset = root, dataset
        self.data, self.warehouse, self.config = data or root / "data", root / "warehouse", root / "robomind.toml"
        self.configure("")

    def configure(self, dataset_table, top=""):
        self.config.write_text(f"{top}\n[datasets.{self.dataset}]\n{dataset_table}\n", encoding="utf-8")

    def add(self, name, task="pick", split="train", outcome="success_episodes", **options):
        """Write an episode, seeded by its name unless told otherwise, and return its path."""
        path = self.data / self.dataset / task / outcome / split / name / "data" / "trajectory.hdf5"
        return agilex_episode(path, **{"seed": zlib.crc32(name.encode())} | options)

    def key(self, path):
        return path.relative_to(self.data).as_posix()

    def settings(self, **options):
        return settings.load(self.config, **{"data": self.data, "warehouse": self.warehouse, "workers": 2} | options)

    def run(self, **options):
        return open_build(self.settings(**options), self.dataset)

    def build(self, *assets, **options):
        """Build as `rm.build` does, or only some assets, such as "*frames". Returns each stage's result by asset."""
        return materialize(self.settings(**options), self.dataset, assets).results

    def open(self, release=None):
        return rm.open(self.warehouse, self.dataset, release)

    @property
    def db(self):
        return Database(str(self.warehouse), self.dataset)

    def files(self, pattern="*"):
        """The warehouse's files, with the time each was written."""
        found = (path for path in Path(self.warehouse).rglob(pattern) if path.is_file() and path.name != ".lock")
        return {path: path.stat().st_mtime_ns for path in found}
