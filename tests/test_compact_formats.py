"""Compact datasets from each format that yields arrays and pictures, held to the pixels that were written."""

import json
import pickle
from collections import ChainMap

import cv2
import h5py
import numpy as np
import pyarrow as pa
import pypaimon.multimodal
import pytest

from tests import faults
from tests.factories import Project
from tests.test_compact import build, moving, psnr, rows

FRAMES, ODD, EVEN, MS = 11, (33, 47), (34, 48), 10**6
EYE, SIDE, DEPTH = "observation.images.eye", "observation.images.side", "observation.depth.eye_depth"
STATE = "observation.state"
PICKLES = """
import pickle
from pathlib import Path
import robomind_assets as rm

class Pickles(rm.Format):
    def episodes(self, path):
        return sorted(file.name for file in Path(path).iterdir())

    def read(self, path, name):
        return rm.Recording(**pickle.loads(Path(path, name).read_bytes()))
"""


def take(number):
    """An episode's true values. A writer returns them as the release must show them."""
    random = np.random.default_rng(number)
    return {
        EYE: np.stack(moving([number, 0], ODD, FRAMES)),
        SIDE: np.stack(moving([number, 1], EVEN, FRAMES)),
        DEPTH: random.integers(300, 4000, (FRAMES, *ODD, 1), np.uint16),
        STATE: random.normal(size=(FRAMES, 3)).astype(np.float32),
    }


def encoded(pictures, suffix=".jpg"):
    return [cv2.imencode(suffix, picture[..., ::-1])[1].tobytes() for picture in pictures]


def bags(project, folder, number):
    """The joints drop out at frame 3 and a camera at frame 7, so neither is a frame."""
    pytest.importorskip("rosbags"), pytest.importorskip("mcap")
    from tests.bags import Messages

    project.configure('action = "next_state"\ntolerance = 0.03')
    values, messages = take(number), Messages(("bag-lz4", "mcap-zstd")[number])
    for frame, data in enumerate(encoded(values[SIDE])):
        times = (100 * MS * frame,) * 2
        messages.image("/eye/image_raw", *times, values[EYE][frame][..., ::-1], "bgr8")
        messages.image("/eye/depth/image_raw", *times, np.float32(values[DEPTH][frame][..., 0] / 1000), "32FC1")
        if frame != 7:
            messages.compressed("/side/image_raw/compressed", *times, data)
        if frame != 3:
            messages.joints("/joint_states", *times, dict(zip("abc", values[STATE][frame], strict=True)))
    messages.write(folder / f"take{number}")
    return {key: np.delete(column, [3, 7], axis=0) for key, column in values.items()}


def libero(project, folder, number):
    """Both episodes are in one file, upside down."""
    values = take(number)
    with h5py.File(folder / "open_the_drawer_demo.hdf5", "a") as h5:
        demo = h5.create_group(f"data/demo_{number}")
        demo["actions"] = demo["obs/joint_pos"] = values[STATE]
        demo["obs/eye_rgb"], demo["obs/side_rgb"] = values[EYE][:, ::-1], values[SIDE][:, ::-1]
        h5["data"].attrs["problem_info"] = json.dumps({"language_instruction": "open the drawer"})
    return {key: values[key] for key in (EYE, SIDE, STATE)}


def rlds(project, folder, number):
    tfrecord = pytest.importorskip("tfrecord")
    from tests.test_rlds import group, tensor

    def image(size, channels=3, dtype="uint8"):
        return {"image": {"shape": {"dimensions": [*map(str, size), str(channels)]}, "dtype": dtype}}

    values = take(number)
    seen = group(eye=image(ODD), side=image(EVEN), eye_depth=image(ODD, 1, "uint16"), state=tensor("float32", 3))
    steps = group(observation=seen, action=tensor("float32", 3))
    (folder / "features.json").write_text(json.dumps(group(steps={"sequence": {"feature": steps}})))
    writer = tfrecord.TFRecordWriter(str(folder / f"takes-train.tfrecord-0000{number}-of-00002"))
    numbers = values[STATE].ravel().tolist(), "float"
    writer.write(
        {
            "steps/observation/eye": (encoded(values[EYE]), "byte"),
            "steps/observation/side": (encoded(values[SIDE], ".png"), "byte"),
            "steps/observation/eye_depth": (encoded(values[DEPTH], ".png"), "byte"),
            "steps/observation/state": numbers,
            "steps/action": numbers,
        }
    )
    writer.close()
    return values


def paimon(project, folder, number):
    """The rows come in reverse."""
    values = take(number)
    columns = {
        "episode_index": [number] * FRAMES,
        "frame_index": range(FRAMES),
        "state": pa.array(list(values[STATE])),
        "eye": pa.array(encoded(values[EYE], ".png"), pa.large_binary()),
        "side": pa.array(encoded(values[SIDE]), pa.large_binary()),
        "eye_depth": pa.array(encoded(values[DEPTH], ".png"), pa.large_binary()),
    }
    table = pa.table({name: column[::-1] for name, column in columns.items()})
    connection = pypaimon.multimodal.connect(options={"warehouse": str(project.root / "theirs")})
    (connection.get_table("takes") if number else connection.create_table("takes", schema=table.schema)).add(table)
    project.configure('path = "theirs/default.db/takes"\naction = "next_state"')
    return values


def own(project, folder, number):
    """One camera has its channels first. The other is swapped, and runs at half the rate."""
    project.configure('path = "data/takes"\nformat = "pickles:Pickles"\ntolerance = 0.2\nalign = "previous"')
    (project.root / "pickles.py").write_text(PICKLES)
    values, times = take(number), np.arange(FRAMES) * 100 * MS
    recording = {
        "signals": {"q": values[STATE]},
        "cameras": {"eye": values[EYE].transpose(0, 3, 1, 2), "side": encoded(values[SIDE][::2, ..., ::-1])},
        "depth": {"eye_depth": values[DEPTH][..., 0]},
        "times": {"q": times, "eye": times, "eye_depth": times, "side": times[::2]},
    }
    (folder / f"take{number}").write_bytes(
        pickle.dumps(recording | {"swapped": ["side"], "state": "q", "action": "next_state"})
    )
    return values | {SIDE: values[SIDE][np.arange(FRAMES) // 2 * 2], "full_rate/q": values[STATE]}


@pytest.mark.parametrize("write", [bags, libero, rlds, paimon, own])
def test_episodes_are_compacted_from_their_copy_and_from_their_source(tmp_path, write):
    project = Project(tmp_path, dataset="takes")
    (folder := project.data / "takes").mkdir(parents=True)
    written = [write(project, folder, 0)]
    project.build("*frames", workers=1)
    written.append(write(project, folder, 1))
    built = build(project, compact=True)
    assert (built.compacted, built.stored) == (1, 1)
    data = project.open()
    for number, (expected, row) in enumerate(zip(written, rows(project), strict=True)):
        assert [camera.is_video for camera in row.streams.colour_cameras] == [True, True]
        episode = ChainMap(data.episode_arrays(number), data.episode(number))
        for key, values in expected.items():
            if key in (EYE, SIDE):
                assert episode[key][:].shape == values.shape
                assert min(map(psnr, episode[key][:], values, strict=True)) > 30 > psnr(episode[key][1:], values[:-1])
            else:
                np.testing.assert_array_equal(episode[key][:], values, strict=True)
    assert faults.verify(project).problems == []
