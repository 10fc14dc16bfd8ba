"""The checks on LeRobot datasets: video, absent features, and a real recording."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from robomind_assets import demo
from robomind_assets.media.video_encoding import Encoding
from tests.factories import Project, scene
from tests.lerobot_data import TOP, bottle_v21
from tests.test_quality import check

SIZE, FRAMES, FPS = (64, 96), 90, 30


def footage(seed=0):
    """A scene that slides past, with sensor noise."""
    random = np.random.default_rng(seed)
    wide = np.concatenate([scene(random, SIZE) for _ in range(2 + 4 * FRAMES // SIZE[1])], axis=1)
    return [
        wide[:, 4 * frame :][:, : SIZE[1]] // 2 + random.integers(0, 9, (*SIZE, 3), np.uint8) for frame in range(FRAMES)
    ]


def dataset(root, episodes, encoding=None, features=("observation.state", "action"), clock=None):
    """LeRobot v2.1, with an episode for each list of pictures, or for each None if there is no camera."""
    declared = {key: {"dtype": "float32", "shape": [4], "names": None} for key in features}
    declared["timestamp"] = {"dtype": "float32", "shape": [1], "names": None}
    for folder in ("meta", "data", "videos"):
        (root / "data" / "toy" / folder).mkdir(parents=True)
    folder = root / "data" / "toy"
    for index, pictures in enumerate(episodes):
        joints = demo.motion(np.random.default_rng(index), FRAMES, 4).astype(np.float32)
        columns = {key: list(joints) for key in features} | {
            "timestamp": np.float32(np.arange(FRAMES) / FPS if clock is None else clock),
            "frame_index": np.arange(FRAMES),
            "episode_index": np.full(FRAMES, index),
            "task_index": np.zeros(FRAMES, int),
        }
        pq.write_table(pa.table(columns), folder / "data" / f"episode_{index:06d}.parquet")
        if pictures:
            declared[TOP] = {"dtype": "video", "shape": [*SIZE, 3], "names": ["height", "width", "channels"]}
            (encoding or Encoding()).write(folder / "videos" / f"{TOP}_{index:06d}.mp4", [pictures], SIZE, FPS)
    info = {
        "codebase_version": "v2.1",
        "fps": FPS,
        "chunks_size": 1000,
        "features": declared,
        "data_path": "data/episode_{episode_index:06d}.parquet",
        "video_path": "videos/{video_key}_{episode_index:06d}.mp4",
    }
    rows = ({"episode_index": index, "tasks": ["go"], "length": FRAMES} for index in range(len(episodes)))
    (folder / "meta/info.json").write_text(json.dumps(info))
    (folder / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "go"}))
    (folder / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return Project(root, dataset="toy")


def found(project, **options):
    rows = check(project, **options).rows
    return [{(each["kind"], each["start_frame"], each["end_frame"]) for each in row.findings} for row in rows]


def frozen():
    pictures = footage(1)
    pictures[21:61] = [pictures[21]] * 40
    return pictures


def black():
    pictures = footage(2)
    pictures[31:56] = np.random.default_rng(0).integers(0, 5, (25, *SIZE, 3), np.uint8)
    return pictures


@pytest.mark.parametrize("link", [False, True], ids=["copy", "link"])
def test_faults_in_lerobots_default_video_are_found_at_their_frames(tmp_path, link):
    project = dataset(tmp_path, [footage(), frozen(), black()])
    assert found(project, link=link) == [set(), {("frozen_picture", 21, 60)}, {("black_picture", 31, 55)}]


def test_between_distant_keyframes_darkness_is_found_and_a_freeze_takes_decoding_everything(tmp_path):
    project = dataset(tmp_path, [footage(), frozen(), black()], Encoding("h264", 23, 250))
    assert found(project) == [set(), set(), {("black_picture", 31, 55)}]
    project.configure("quality.decode_all = true")
    clean, ((kind, start, end),), dark = found(project)
    assert (clean, kind, dark) == (set(), "frozen_picture", {("black_picture", 31, 55)})
    # The encoder goes on sharpening a still picture for a few frames.
    assert 21 <= start < end - 15
    assert end <= 60


def test_a_dataset_without_cameras_has_its_clock_checked(tmp_path):
    project = dataset(tmp_path, [None], clock=np.r_[:40, 50 : FRAMES + 10] / FPS)
    assert found(project) == [{("timestamp_gap", 39, 40)}]


def test_timestamps_that_are_all_zero_are_a_finding(tmp_path):
    project = dataset(tmp_path, [footage()], clock=np.zeros(FRAMES))
    assert found(project) == [{("timestamp_stuck", 0, FRAMES - 1)}]


@pytest.mark.parametrize(("features", "episodes"), [((), 2), (("action",), 3), (("observation.state",), 3)])
def test_the_same_pictures_are_one_recording_only_where_there_is_no_motion_to_go_by(tmp_path, features, episodes):
    project = dataset(tmp_path, [footage(), footage(3), footage()], features=features)
    assert found(project) == [set()] * episodes


def test_idle_ends_of_a_real_recording_are_found_under_the_tremor(tmp_path):
    project = Project(tmp_path, dataset="bottle")
    bottle_v21(project.data / "bottle")
    # In the first two episodes the arm sets off at about frame 22, under a trembling hand. In the third, at once.
    project.configure("quality.idle_seconds = 0.5")
    ((first,), (second,), third) = found(project)
    assert {first, second} <= {("idle_head", 0, end) for end in range(15, 24)}
    assert third == set()
