"""Exports for openpi and GR00T, parts of a release, and video that is copied.

OLD_LEROBOT_PYTHON names the Python of an environment with lerobot==0.3.3, datasets<4 and av<16, to read the exports.
"""

import json
import os
import pickle
import subprocess

import av
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

from robomind_assets import RobomindError
from robomind_assets.defs.in_process import materialize_reader
from robomind_assets.execution.progress import Progress
from tests import lerobot_data, oracle
from tests.factories import AGILEX, FRONT, SHARED, Project, is_red, robomind
from tests.lerobot_checks import imported, lerobot_warnings
from tests.robots import Robots

pytestmark = lerobot_warnings

OLD_LEROBOT = os.environ.get("OLD_LEROBOT_PYTHON")
IS_JOINT = np.arange(14) % 7 != 6
HORIZON = 6
READ_ITEMS = """
import pickle, sys
from lerobot.datasets.lerobot_dataset import LeRobotDataset
root, action, fps, out = sys.argv[1:]
data = LeRobotDataset("test/data", root, delta_timestamps={action: [0, 1 / int(fps)]}, video_backend="pyav")
items = [{key: getattr(value, "tolist", lambda: value)() for key, value in data[i].items()} for i in range(len(data))]
pickle.dump(items, open(out, "wb"))
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Robots(tmp_path_factory.mktemp("exports"), frames=8).build_all(AGILEX)


def export(project, to, **config):
    config["to"] = str(to)
    return materialize_reader(project.settings(), project.dataset, "lerobot_export", Progress(), config)


@pytest.fixture(scope="module")
def exports(project):
    done = robomind("export", "--for", "openpi", "--horizon", HORIZON, "--to", "openpi", cwd=project.root)
    groot = export(project, project.root / "groot", trainer="groot", horizon=HORIZON, crf=12)
    return {"openpi": done.stdout, "groot": groot.usage}


def meta(project, trainer, name):
    return json.loads((project.root / trainer / "meta" / name).read_text())


def relative_chunks(project, pad):
    chunks = []
    for path in project.files_of(AGILEX):
        state, action = oracle.state(path), oracle.action(path)
        for anchor in range(len(state) if pad else len(state) - HORIZON + 1):
            chunks.append(action.take(range(anchor, anchor + HORIZON), 0, mode="clip") - state[anchor] * IS_JOINT)
    return np.array(chunks, np.float64)


def test_openpi_gets_absolute_data_and_statistics_of_relative_chunks(project, exports):
    assert "make_bool_mask(6, -1, 6, -1)" in exports["openpi"]
    info, stats = meta(project, "openpi", "info.json"), meta(project, "openpi", "norm_stats.json")["norm_stats"]
    assert (info["codebase_version"], info["total_episodes"], info["total_videos"]) == ("v2.1", 3, 9)
    assert list(info["features"])[:5] == ["state", "actions", "image", "left_wrist_image", "right_wrist_image"]
    paths = project.files_of(AGILEX)
    written = pq.read_table(project.root / "openpi/data/chunk-000/episode_000001.parquet")
    assert np.array_equal(written["actions"].to_pylist(), oracle.action(paths[1]))
    for slot, camera in {"": "front", "left_wrist_": "left_wrist", "right_wrist_": "right_wrist"}.items():
        pixels, _ = decoded(project.root / f"openpi/videos/chunk-000/{slot}image/episode_000001.mp4")
        recorded = [oracle.colour(paths[1], f"camera_{camera}", frame) for frame in range(written.num_rows)]
        assert np.abs(pixels.transpose(0, 3, 1, 2).astype(int) - recorded).mean(axis=(1, 2, 3)).max() < 10
    states = np.concatenate([oracle.state(path) for path in paths])
    for key, values in {"state": states, "actions": relative_chunks(project, pad=True).reshape(-1, 14)}.items():
        expected = [values.mean(0), values.std(0), *np.quantile(values, [0.01, 0.99], axis=0)]
        np.testing.assert_allclose([stats[key][name] for name in ("mean", "std", "q01", "q99")], expected, atol=1e-6)


def test_groot_gets_its_modalities_and_statistics_per_step(project, exports):
    modality, relative = meta(project, "groot", "modality.json"), meta(project, "groot", "relative_stats.json")
    spans = {name: (span["start"], span["end"]) for name, span in modality["action"].items()}
    assert spans == {"left_arm": (0, 6), "left_gripper": (6, 7), "right_arm": (7, 13), "right_gripper": (13, 14)}
    assert modality["video"]["camera_front"] == {"original_key": FRONT}
    assert "['RELATIVE', 'ABSOLUTE', 'RELATIVE', 'ABSOLUTE']" in exports["groot"]
    assert relative.keys() == {"left_arm", "right_arm"}
    chunks = relative_chunks(project, pad=False)[..., 7:13]
    np.testing.assert_allclose(relative["right_arm"]["std"], chunks.std(axis=0), atol=1e-6)
    np.testing.assert_allclose(relative["right_arm"]["q01"], np.quantile(chunks, 0.01, axis=0), atol=1e-6)
    features = meta(project, "groot", "info.json")["features"]
    floats = {key for key in features if "float" in features[key]["dtype"]}
    assert meta(project, "groot", "stats.json").keys() == floats == {"observation.state", "action", "timestamp"}
    assert features[FRONT]["info"]["video.codec"] == "h264"


def test_a_v2_export_imports_as_the_same_episodes(project, exports, tmp_path):
    again = imported(project.root / "groot", tmp_path).open()
    assert np.array_equal(again.episode(2)["action"], oracle.action(project.files_of(AGILEX)[2]))
    assert is_red(np.moveaxis(np.asarray(again.episode(2)[FRONT][3]), -1, 0))


@pytest.mark.skipif(not (SHARED / "lerobot").exists(), reason="needs the shared LeRobot datasets")
def test_no_column_of_an_export_holds_the_task_numbers_of_its_source(tmp_path):
    source = SHARED / "lerobot/groot_pick_place_v2"
    project = Project(tmp_path, source, source.name)
    project.build()
    export(project, tmp_path / "out", trainer="groot", actions="absolute", where="episode_index = 1")

    def task(folder, episode, column):
        texts = [json.loads(line)["task"] for line in (folder / "meta/tasks.jsonl").read_text().splitlines()]
        return texts[pq.read_table(folder / f"data/chunk-000/episode_{episode:06}.parquet")[column][0].as_py()]

    assert task(tmp_path / "out", 0, "task_index") == task(source, 1, "annotation.human.action.task_description")
    columns = pq.read_schema(tmp_path / "out/data/chunk-000/episode_000000.parquet").names
    assert "next.reward" in columns
    assert not [name for name in columns if name.startswith("annotation.")]


@pytest.mark.skipif(not OLD_LEROBOT, reason="needs OLD_LEROBOT_PYTHON")
@pytest.mark.parametrize("trainer", ["openpi", "groot", "images"])
def test_the_old_lerobot_reads_every_item(project, exports, tmp_path, trainer):
    state, action, camera = (
        ("state", "actions", "image") if trainer != "groot" else ("observation.state", "action", FRONT)
    )
    if trainer == "images":
        export(project, project.root / trainer, trainer="openpi", images=True)
    command = [OLD_LEROBOT, "-c", READ_ITEMS, project.root / trainer, action, "30", tmp_path / "items"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": ""})
    items = pickle.loads((tmp_path / "items").read_bytes())
    frames = [(path, frame) for path in project.files_of(AGILEX) for frame in range(len(oracle.state(path)))]
    truth = np.stack([oracle.colour(path, "camera_front", frame) for path, frame in frames])
    for index, (item, (path, frame)) in enumerate(zip(items, frames, strict=True)):
        assert (item["index"], item["frame_index"], item["task"]) == (index, frame, path.parts[-6])
        assert np.array_equal(item[state], oracle.state(path)[frame])
        assert np.array_equal(item[action], oracle.action(path).take([frame, frame + 1], 0, mode="clip"))
        errors = np.abs(np.array(item[camera]) * 255 - truth).mean(axis=(1, 2, 3))
        assert (errors.argmin(), errors.min() < (0.01 if trainer == "images" else 8)) == (index, True)


def test_an_export_takes_a_split_a_filter_or_a_fraction(project, tmp_path):
    def exported(**config):
        export(project, tmp_path / "out", images=True, cameras=[], **config)
        keys = pq.read_table(tmp_path / "out/meta/episodes")["episode_key"].to_pylist()
        mean = json.loads((tmp_path / "out/meta/stats.json").read_text())["action"]["mean"]
        return [project.data / key for key in keys], mean

    train = project.files_of(AGILEX)
    assert exported()[0] == train
    assert exported(split="val") == (project.files_of(AGILEX, "val"), exported()[1])
    paths, mean = exported(where="task = 'wide'")
    assert [path.parts[-6] for path in paths] == ["wide"]
    np.testing.assert_allclose(mean, oracle.action(paths[0]).mean(axis=0), atol=1e-6)
    (third,), two_thirds = exported(fraction=0.3)[0], exported(fraction=0.6)[0]
    assert (third in two_thirds, len(two_thirds)) == (True, 2)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"trainer": "openpi", "format": "v3"}, "only the format v2.1"),
        ({"trainer": "groot", "images": True}, "only video"),
        ({"trainer": "gr00t"}, "Did you mean 'groot'"),
        ({"horizon": 5}, "Add --for"),
        ({"fraction": 2.0}, "up to 1"),
        ({"where": "task = 'none'"}, "must also match"),
    ],
)
def test_what_a_trainer_cannot_read_is_refused(project, tmp_path, config, message):
    with pytest.raises(RobomindError, match=message):
        export(project, tmp_path / "out", **config)


def decoded(*files):
    frames = []
    for file in files:
        with av.open(file) as container:
            frames += [(frame.to_ndarray(format="rgb24"), frame.time) for frame in container.decode(video=0)]
    return np.array([pixels for pixels, _ in frames]), [time for _, time in frames]


@pytest.mark.parametrize("encoder", [None, {"vcodec": "h264", "g": 30}], ids=["av1", "h264 with B-frames"])
def test_video_that_needs_no_change_is_copied(tmp_path, encoder):
    top = lerobot_data.TOP
    source = lerobot_data.video_dataset(tmp_path / "source", (9, 8), encoder, cameras=(top,))
    project = imported(source, tmp_path)
    second = project.open().episodes()["episode_key"][1].as_py()
    project.configure(f'curation.trim = {{ "{second}" = [1, 8] }}')
    project.build()
    export(project, tmp_path / "out")
    original, _ = decoded(*source.glob("videos/*/*/*.mp4"))
    whole, trimmed = sorted(tmp_path.glob("out/videos/*/*/*.mp4"))
    pixels, times = decoded(whole)
    assert np.array_equal(pixels, original[:9])
    np.testing.assert_allclose(times, np.arange(9) / lerobot_data.FPS)
    assert 0 < np.abs(decoded(trimmed)[0].astype(int) - original[10:]).mean() < 8
    with lerobot_data.lerobot() as LeRobotDataset:
        before, after = (LeRobotDataset("test/data", root=root) for root in (source, tmp_path / "out"))
        assert all(np.array_equal(before[index][top], after[index][top]) for index in (8, 0, 5))
    export(project, tmp_path / "out", crf=40)
    assert not np.array_equal(decoded(min(tmp_path.glob("out/videos/*/*/*.mp4")))[0][:9], original[:9])


def test_episodes_of_unlike_rates_are_resampled(tmp_path):
    project = Project(tmp_path)
    for name, fps in {"a": 10, "b": 10, "c": 25}.items():
        with h5py.File(path := project.add(name, frames=11, depth=False), "r+") as file:
            file["clock"] = 1.7e9 + np.arange(11) / fps
    project.configure('timestamps = "clock"')
    project.build()
    assert export(project, tmp_path / "out", images=True).frames == 11 + 11 + 5
    written = pq.read_table(tmp_path / "out/data")
    expected = [np.interp([0, 2.5, 5, 7.5, 10], range(11), column) for column in oracle.action(path).T]
    np.testing.assert_allclose(written["action"].to_pylist()[22:], np.transpose(expected), atol=1e-4)
    stats = json.loads((tmp_path / "out/meta/stats.json").read_text())
    np.testing.assert_allclose(stats["action"]["mean"], np.mean(written["action"].to_pylist(), axis=0), atol=1e-6)
