"""Tiny recordings that are told apart by their first number, and builds of them through the public calls."""

from pathlib import Path

import cv2
import h5py
import numpy as np

import robomind_assets as rm
from robomind_assets.media.clips import ClipReader

FRANKA = "h5_franka_1rgb"


def episode(path, seed, frames=20):
    """An ALOHA file if it is named episode_N.hdf5, else a RoboMIND Franka one. Returns its state."""
    path, rng = Path(path), np.random.default_rng(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    aloha = path.name.startswith("episode_")
    state = rng.normal(size=(frames, 14 if aloha else 8)).astype("f4")
    with h5py.File(path, "w") as h5:
        for name in ("observations/qpos", "action") if aloha else ("puppet/joint_position", "master/joint_position"):
            h5[name] = state
        name = "observations/images/cam_high" if aloha else "observations/rgb_images/camera_top"
        stream = h5.create_dataset(name, (frames,), dtype=h5py.vlen_dtype(np.uint8))
        for i in range(frames):
            stream[i] = cv2.imencode(".jpg", np.full((32, 32, 3), (200, 3 * i % 256, 20), np.uint8))[1].ravel()
    return state


def cups(count, folder="data/cups", first_seed=0):
    return [episode(f"{folder}/episode_{i}.hdf5", first_seed + i) for i in range(count)]


def franka(task, name, root="data"):
    return f"{root}/{FRANKA}/{task}/success_episodes/train/{name}/data/trajectory.hdf5"


def settings(text, folder="."):
    Path(folder, "robomind.toml").write_text(text)


def build(data=None, datasets=(), warehouse="wh", **options):
    return rm.build(data, warehouse, datasets, workers=1, **options)[0]


def first_numbers(name=None, warehouse="wh"):
    """The release's episodes by the first number of their state."""
    release = rm.open(warehouse, name).source
    firsts = release.canonical("observation.state")[release.starts[:-1], 0].tolist()
    assert len(set(firsts)) == len(firsts), "a recording is there twice"
    return dict(zip(firsts, release.rows(), strict=True))


def served(split="train", name=None, warehouse="wh"):
    """The recordings that training gets. Their pictures are read too."""
    release, found = rm.open(warehouse, name).source, []
    for position, (first, row) in enumerate(first_numbers(name, warehouse).items()):
        if row.default and row.split == split:
            clip = release.clip(position, row.streams.cameras[0].key)
            ClipReader(None, release.relinked).decode(clip, range(len(clip)))
            found.append(first)
    return sorted(found)


def named(states):
    return sorted(float(state[0, 0]) for state in states)
