"""Small LeRobot datasets, written by LeRobot itself. Each factory skips its test where LeRobot is absent."""

import shutil
import warnings
from contextlib import contextmanager

import numpy as np
import pytest

from tests.factories import SHARED, scene

BOTTLE = SHARED / "lerobot" / "g1_bottle_v21"
TOP, WRIST, DEPTH = "observation.images.top", "observation.images.wrist", "observation.depth.top"
JOINTS = ["shoulder", "elbow", "gripper"]
FPS = 10


@contextmanager
def lerobot():
    """The `LeRobotDataset` class, with the warnings of LeRobot's dependencies silenced."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pytest.importorskip("datasets")
        yield pytest.importorskip("lerobot.datasets.lerobot_dataset").LeRobotDataset


def image_dataset(root, lengths=(5, 7, 4), **options):
    return _record(root, "image", lengths, **options)


def video_dataset(root, lengths=(5, 7, 4), encoder=None, **options):
    """All episodes share one MP4 per camera. `encoder` holds arguments of `RGBEncoderConfig`; the default is AV1."""
    return _record(root, "video", lengths, encoder=encoder, **options)


def append(root, lengths, seed=1):
    """Record more episodes into a dataset made above."""
    with lerobot() as LeRobotDataset:
        _add_episodes(LeRobotDataset.resume("test/data", root=root), lengths, seed)
    return root


def bottle_v21(root):
    """A writable copy of a public v2.1 dataset: three episodes of AV1 video."""
    if not BOTTLE.exists():
        pytest.skip("needs the shared LeRobot dataset")
    shutil.copytree(BOTTLE, root, copy_function=shutil.copyfile)
    for folder in (root, *filter(lambda path: path.is_dir(), root.rglob("*"))):
        folder.chmod(0o755)
    return root


def bottle_v3(root):
    """The same dataset after LeRobot's own conversion."""
    with lerobot():
        from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset

        convert_dataset("test/bottle", root=bottle_v21(root), push_to_hub=False)
    shutil.rmtree(root.with_name(f"{root.name}_old"))
    return root


def _record(root, dtype, lengths, cameras=(TOP, WRIST), depth=None, size=(64, 96), seed=0, encoder=None):
    """`depth` adds a depth camera, recorded as "uint16" millimetres or "float32" metres."""
    axes = ["height", "width", "channels"]
    features = {
        "observation.state": {"dtype": "float32", "shape": (3,), "names": JOINTS},
        "action": {"dtype": "float32", "shape": (3,), "names": JOINTS},
        "observation.grid": {"dtype": "float32", "shape": (2, 2), "names": None},
        "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
        "next.done": {"dtype": "bool", "shape": (1,), "names": None},
        **{key: {"dtype": dtype, "shape": (*size, 3), "names": axes} for key in cameras},
    }
    if depth:
        features[DEPTH] = {"dtype": dtype, "shape": (*size, 1), "names": axes, "info": {"is_depth_map": True}}
    with lerobot() as LeRobotDataset:
        from lerobot.configs import RGBEncoderConfig

        dataset = LeRobotDataset.create(
            "test/data",
            FPS,
            features,
            root=root,
            robot_type="toy",
            use_videos=dtype == "video",
            rgb_encoder=RGBEncoderConfig(**encoder or {}),
            encoder_threads=1,
        )
        _add_episodes(dataset, lengths, seed, depth)
    return root


def _add_episodes(dataset, lengths, seed, depth="uint16"):
    """Every picture differs from every other. The second episode changes its task half-way."""
    random = np.random.default_rng(seed)
    for episode, length in enumerate(lengths):
        for frame in range(length):
            values = {
                "observation.state": random.normal(size=3).astype(np.float32),
                "action": random.normal(size=3).astype(np.float32),
                "observation.grid": random.normal(size=(2, 2)).astype(np.float32),
                "next.reward": random.random(1, np.float32),
                "next.done": np.array([frame == length - 1]),
                "task": "put it down" if episode == 1 and frame >= length // 2 else f"pick up cube {episode % 2}",
            }
            for key in dataset.meta.camera_keys:
                size = tuple(dataset.meta.features[key]["shape"][:2])
                values[key] = _depth(random, size, depth) if key == DEPTH else scene(random, size)
            dataset.add_frame(values)
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()


def _depth(random, size, dtype):
    millimetres = random.integers(300, 4000, (*size, 1), np.uint16)
    return millimetres if dtype == "uint16" else (millimetres / 1000).astype(np.float32)
