"""Exports, as stock LeRobot, PyAV and pyarrow read them."""

import json
import shutil
import subprocess
import sys

import av
import cv2
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

from robomind_assets import RobomindError
from robomind_assets.defs.in_process import materialize_reader
from robomind_assets.execution import engines, progress
from robomind_assets.media.video_encoding import Encoding
from robomind_assets.pipeline.lerobot_export import export_lerobot
from tests import lerobot_data, oracle
from tests.factories import FRONT, Project, is_red, robomind
from tests.lerobot_checks import assert_same_item, curated, imported, lerobot_warnings
from tests.lerobot_data import lerobot

pytestmark = lerobot_warnings


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return curated(tmp_path_factory.mktemp("curated"))


def export(project, to, encoding=None, **options):
    with project.run() as run:
        return export_lerobot(run, encoding, str(to), **{"split": "all"} | options)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_stock_lerobot_reads_exported_images_exactly(built, tmp_path):
    project, episodes = built
    export(project, tmp_path / "out", depth=True, signals=["puppet/joint_effort_left"])
    with lerobot() as LeRobotDataset:
        stock = LeRobotDataset("test/out", root=tmp_path / "out")
    assert stock.meta.info.splits == {"train": "0:3", "val": "3:4"}
    assert list(stock.meta.episodes["episode_key"]) == [project.key(path) for path, _, _ in episodes]
    assert list(stock.meta.episodes["release_episode_index"]) == [
        project.open().episode(project.key(path)).info["episode_index"] for path, _, _ in episodes
    ]
    frames = [(path, frame, task) for path, kept, task in episodes for frame in range(kept.start, kept.stop)]
    assert len(stock) == len(frames)
    for index, (path, frame, task) in enumerate(frames):
        item = stock[index]
        assert (item["task"], item["index"], is_red(item[FRONT] * 255)) == (task, index, True)
        np.testing.assert_array_equal(item["action"], oracle.action(path)[frame])
        if task != "place":
            np.testing.assert_array_equal((item[FRONT] * 255).round(), oracle.colour(path, "camera_front", frame))
            depth = oracle.depth(path, "camera_front", frame)
            np.testing.assert_array_equal(item["observation.depth.camera_front"], depth)
    with h5py.File(episodes[0][0]) as file:
        written = pq.read_table(tmp_path / "out/data/chunk-000/file-000.parquet")["puppet.joint_effort_left"]
        assert written.to_pylist() == file["puppet/joint_effort_left"][()].tolist()


def test_progress_counts_each_episode_once(built, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "LOG_SECONDS", -1)
    lines, options = [], {"to": str(tmp_path / "out"), "codec": "h264"}
    materialize_reader(
        built[0].settings(), built[0].dataset, "lerobot_export", progress.Progress(lines.append), options
    )
    assert {line.partition(" of ")[2] for line in lines} == {"3 episodes"}
    assert lines[-1] == "Exporting: 3 of 3 episodes"
    assert lines.count(lines[-1]) == 1


@pytest.mark.parametrize("codec", ["av1", "h264"])
def test_stock_lerobot_finds_each_frame_in_the_video(project, tmp_path, codec):
    paths = [project.add(f"{number:02}", frames=3, depth=False, cameras=["camera_front"]) for number in range(34)]
    project.build()
    export(project, tmp_path / "out", Encoding(codec, crf=12))
    assert len(list(tmp_path.glob("out/videos/*/*/*.mp4"))) == 17
    with lerobot() as LeRobotDataset:
        stock = LeRobotDataset("test/out", root=tmp_path / "out", return_uint8=True)
        pictures = np.stack([stock[index][FRONT] for index in range(len(stock))]).astype(float)
    truth = np.stack([oracle.colour(path, "camera_front", frame) for path in paths for frame in range(3)])
    errors = np.abs(pictures[:, None] - truth).mean(axis=(2, 3, 4))
    assert errors.argmin(axis=1).tolist() == list(range(len(truth)))
    assert errors.diagonal().max() < 5


def test_statistics_are_the_releases_and_cover_train_only(built, tmp_path):
    project, episodes = built
    export(project, tmp_path / "out", Encoding())
    stats = json.loads((tmp_path / "out/meta/stats.json").read_text())
    (stats["action"]["count"],) = stats["action"]["count"]
    oracle.assert_statistics(stats["action"], [oracle.action(path)[kept] for path, kept, _ in episodes[:3]])
    train = [oracle.colour(path, "camera_front", frame) for path, kept, _ in episodes[:3] for frame in range(9)[kept]]
    assert stats[FRONT]["count"] == [len(train)]
    means = np.mean([picture.mean(axis=(1, 2), keepdims=True) for picture in train], axis=0) / 255
    np.testing.assert_allclose(stats[FRONT]["mean"], means, atol=1e-3)


def test_lerobots_own_tools_split_an_export(built, tmp_path):
    project, episodes = built
    export(project, tmp_path / "out", Encoding())
    with lerobot() as LeRobotDataset:
        from lerobot.datasets import delete_episodes

        rest = delete_episodes(LeRobotDataset("test/out", root=tmp_path / "out"), [1, 2, 3], tmp_path / "rest")
    np.testing.assert_allclose(rest.meta.stats["action"]["mean"], oracle.action(episodes[0][0]).mean(axis=0), atol=1e-6)


@pytest.mark.parametrize("encoding", [None, Encoding()], ids=["images", "video"])
def test_export_then_import_keeps_every_number(built, tmp_path, encoding):
    pytest.importorskip("torch")
    project, _ = built
    export(project, tmp_path / "out", encoding, depth=True, signals=["puppet/joint_effort_*"])
    before, after = project.open(), imported(tmp_path / "out", tmp_path).open()
    assert after.component_names == before.component_names
    assert after.episodes()["split"].to_pylist() == ["train", "train", "train", "val"]
    for key, stats in before.statistics().items():
        for name, values in stats.items():
            np.testing.assert_allclose(after.statistics()[key][name], values, rtol=1e-12, atol=1e-15)
    originals, copies = before.lerobot(None, depth=True, signals=["puppet/joint_effort_*"]), after.lerobot(None)
    for original, copy in zip(originals, copies, strict=True):
        assert_same_item(copy, original, picture_levels=255 if encoding else 0)
        assert is_red(copy[FRONT] * 255)


def test_an_imported_dataset_is_exported_as_it_came(tmp_path):
    source = lerobot_data.image_dataset(tmp_path / "source", depth="uint16")
    export(imported(source, tmp_path), tmp_path / "out")
    with lerobot() as LeRobotDataset:
        original, copy = (LeRobotDataset("test/data", root=root) for root in (source, tmp_path / "out"))
    assert (copy.meta.robot_type, copy.meta.names["action"], copy.fps) == ("toy", lerobot_data.JOINTS, lerobot_data.FPS)
    assert len(copy) == len(original)
    for index in range(len(original)):
        assert_same_item(copy[index], original[index])
    stored = [pq.read_table(root / "data")[lerobot_data.TOP].to_pylist() for root in (source, tmp_path / "out")]
    assert [each["bytes"] for each in stored[0]] == [each["bytes"] for each in stored[1]]


def test_a_second_export_does_nothing_and_another_replaces_it(built, tmp_path):
    project, out = built[0], tmp_path / "out"
    assert export(project, out, Encoding()).new
    first = contents(out)
    assert not export(project, out, Encoding()).new
    next(out.glob("videos/*/*/*.mp4")).unlink()
    assert export(project, out, Encoding()).new
    assert contents(out) == first
    assert export(project, out, image_size="16x20").new
    assert not (out / "videos").exists()
    picture = pq.read_table(out / "data")[FRONT][0]["bytes"].as_py()
    assert cv2.imdecode(np.frombuffer(picture, np.uint8), cv2.IMREAD_COLOR).shape == (16, 20, 3)


@pytest.mark.parametrize(
    ("exported_first", "name"), [(False, "meta/robomind_release.json"), (True, "notes.txt"), (True, "meta/info.json")]
)
def test_a_folder_with_anything_of_the_users_is_left_alone(built, tmp_path, exported_first, name):
    out = tmp_path / "out"
    (out / "meta").mkdir(parents=True)
    if exported_first:
        export(built[0], out)
    (out / name).write_text("[]")
    before = contents(out)
    with pytest.raises(RobomindError, match=f"no export wrote its {name}"):
        export(built[0], out, Encoding())
    assert contents(out) == before
    with pytest.raises(RobomindError, match="is a file"):
        export(built[0], out / name)


def test_a_failed_export_keeps_the_one_before_and_leaves_nothing(project, tmp_path):
    project.add("a")
    damaged = project.add("b", split="val")
    project.build(link=True)
    export(project, tmp_path / "exports/out")
    before = contents(tmp_path / "exports")
    damaged.unlink()
    for name in ("out", "new"):
        with pytest.raises(RobomindError, match="val/b/"):
            export(project, tmp_path / "exports" / name, Encoding())
    assert {path: data for path, data in contents(tmp_path / "exports").items() if data} == {
        path: data for path, data in before.items() if data
    }
    assert [path.name for path in (tmp_path / "exports").iterdir() if path.is_dir()] == ["out"]


def test_what_cannot_be_exported_is_refused_before_writing(built, tmp_path):
    for options, message in [
        ({"image_size": "33x48"}, "even sides"),
        ({"image_size": "big"}, "224x224"),
        ({"cameras": ["camera_frnt"]}, "Did you mean 'camera_front'"),
        ({"release": "v9"}, "Unknown release"),
    ]:
        with pytest.raises(RobomindError, match=message):
            export(built[0], tmp_path / "out", Encoding(), **options)
    with pytest.raises(RobomindError, match="Unknown codec"):
        Encoding("gif")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("robot", ["h5_franka_3rgb", "h5_sim_tienkung_1rgb"])
def test_other_robots_export_and_train_alike(corpus, tmp_path, robot):
    pytest.importorskip("torch")
    project = Project(tmp_path, corpus("embodiments"), robot)
    project.build()
    export(project, tmp_path / "out", Encoding(), image_size="48x64")
    windows = project.open().windows(image_size=(48, 64))
    with lerobot() as LeRobotDataset:
        native = LeRobotDataset("test/out", root=project.open().lerobot_root(image_size="48x64"), return_uint8=True)
        stock = LeRobotDataset("test/out", root=tmp_path / "out", return_uint8=True)
    assert len(native) == len(windows)
    for index in (0, len(native) - 1):
        assert_same_item(stock[index], native[index], picture_levels=255)
        for key in ("action", *stock.meta.camera_keys):
            np.testing.assert_array_equal(native[index][key], windows[index][key])
            assert (stock[index][key].float() - native[index][key]).abs().mean() < 8


def test_the_command_exports_without_torch_or_lerobot(built, tmp_path):
    project, _ = built
    for name in ("torch", "lerobot"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError('absent', name='{name}')")
    absent = {"PYTHONPATH": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", "import torch"], env=absent, capture_output=True).returncode
    with project.run():  # A running build does not hold it up.
        result = json.loads(robomind("export", "--warehouse", project.warehouse, "--json", env=absent).stdout)
    out = project.warehouse / "lerobot_export" / project.dataset
    assert (result["path"], result["release"], result["frames"]) == (str(out), "v1", 17)
    with av.open(out / f"videos/{FRONT}/chunk-000/file-000.mp4") as video:
        assert [is_red(frame.to_ndarray(format="rgb24").transpose(2, 0, 1)) for frame in video.decode()] == [True] * 7


@pytest.mark.parametrize("sees_the_folder", [False, True])
def test_an_export_fails_if_its_workers_write_to_another_disk(built, tmp_path, monkeypatch, sees_the_folder):
    shared, aside = tmp_path / "shared", tmp_path / "aside"

    def on_another_node(engine, function, tasks):
        for task in tasks:
            shared.rename(aside)
            if sees_the_folder:  # As through an overlay, whose writes stay on the node.
                shutil.copytree(aside, shared)
            try:
                result = function(task)
            finally:
                shutil.rmtree(shared, ignore_errors=True)
                aside.rename(shared)
            yield task, result

    monkeypatch.setattr(engines, "results", on_another_node)
    with pytest.raises(RobomindError, match=f"do not share {shared} with this machine"):
        export(built[0], shared / "out")
    assert list(shared.iterdir()) == []


def test_an_assumed_rate_is_said_to_be_one(project, caplog):
    project.add("a", frames=4)
    project.build()
    project.configure("fps = 25")
    project.build()
    for release, fps, assumed in ("v2", 25, False), ("v1", 30, True):
        data, out = project.open(release), project.root / release
        assert (data.fps_assumed, "fps assumed" in repr(data)) == (assumed, assumed)
        assert data.episodes()["fps_assumed"].to_pylist() == [assumed]
        exported = export(project, out, release=release)
        record = json.loads((out / "meta/robomind_release.json").read_text())
        assert (record["fps"], record["fps_assumed"]) == (exported.fps, exported.fps_assumed) == (fps, assumed)
        assert ("Hz, is assumed" in caplog.text) == assumed
    again = robomind("export", "--release=v1", "--images", f"--to={out}", cwd=project.root)
    assert "4 frames at an assumed 30 Hz" in again.stdout
