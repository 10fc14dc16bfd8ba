"""Importing LeRobot datasets: as LeRobot writes them, against its own reader, and as they are found in public."""

import json
import shutil
import socket
from functools import cache
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

import robomind_assets as rm
from robomind_assets import formats
from robomind_assets.formats.lerobot import rows
from robomind_assets.media.clips import ClipReader
from robomind_assets.model.errors import BadEpisode, RobomindError
from robomind_assets.model.records import EpisodeRow
from tests import lerobot_data
from tests.factories import Project, robomind
from tests.lerobot_data import DEPTH, JOINTS, TOP, WRIST, lerobot
from tests.s3_server import s3, server, upload  # noqa: F401

DATA, EPISODES = "data/chunk-000/file-000.parquet", "meta/episodes/chunk-000/file-000.parquet"
VIDEO = f"videos/{TOP}/chunk-000/file-000.mp4"
LENGTHS = (9, 14, 6)
MAKERS = {
    "images": lambda root: lerobot_data.image_dataset(root, depth="uint16"),
    "float depth": lambda root: lerobot_data.image_dataset(root, (3,), cameras=(), depth="float32"),
    "av1": lambda root: lerobot_data.video_dataset(root, depth="uint16"),
    "h264": lambda root: lerobot_data.video_dataset(root, LENGTHS, {"vcodec": "h264", "g": 6}, cameras=(TOP,)),
    "bottle v2.1": lerobot_data.bottle_v21,
    "bottle v3": lerobot_data.bottle_v3,
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return cache(lambda kind: MAKERS[kind](tmp_path_factory.mktemp("lerobot") / "toy"))


@pytest.fixture
def copy(made, tmp_path):
    """`copy(kind)` is a project whose data folder holds that dataset, and the dataset's root."""

    def copy(kind, name="toy"):
        return Project(tmp_path, dataset="toy"), shutil.copytree(made(kind), tmp_path / "data" / name)

    return copy


def build(project, *assets, **options):
    return project.build(*assets, **{"workers": 1} | options)


def edit_info(root, change):
    info = json.loads((root / "meta/info.json").read_text())
    change(info)
    (root / "meta/info.json").write_text(json.dumps(info))


def edit_table(path, change, **options):
    pq.write_table(change(pq.read_table(path).replace_schema_metadata()), path, **options)


def put(path, **columns):
    def change(table):
        for name, values in columns.items():
            table = table.drop_columns([name] if name in table.column_names else []).append_column(name, [values])
        return table

    edit_table(path, change)


def played(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def shown(data, key=TOP):
    """Every stored frame of a camera."""
    reader, release = ClipReader(data.storage_options), data.source
    clips = [release.clip(position, key) for position in range(len(release.episodes))]
    return np.concatenate([reader.decode(clip, range(len(clip))) for clip in clips])


def reasons(project):
    return {row["episode_key"]: row["reason"] for row in project.open().rejected().to_pylist()}


def read_episodes(project):
    """What the source yields, with nothing stored: the description and signals, or the rejection, of each episode."""
    settings, source, found = project.settings(), formats.source("lerobot"), {}
    for raw in formats.raw_files(settings, "toy"):
        try:
            described = source.interpret(source.describe(raw, settings.dataset("toy")), settings.dataset("toy"))
            with source.read(raw, described.layout, described.frame_count, settings.dataset("toy")) as episode:
                found[raw.episode_key] = described, episode.signals
        except BadEpisode as error:
            found[raw.episode_key] = str(error)
    return list(found.values())


@pytest.mark.parametrize(
    ("kind", "link"),
    [
        ("images", True),
        ("float depth", False),
        ("av1", False),
        ("h264", True),
        ("bottle v2.1", False),
        ("bottle v3", True),
    ],
)
def test_samples_are_lerobots(made, copy, kind, link):
    project, _ = copy(kind)
    build(project, link=link)
    pytest.importorskip("torch")
    windows = project.open().windows(columns=["*"], tail="pad")
    with lerobot() as LeRobotDataset:
        theirs = LeRobotDataset("test/data", made(kind.replace("v2.1", "v3")), return_uint8=True)
        assert len(windows) == len(theirs)
        for index in np.random.default_rng(0).permutation(len(theirs))[:30].tolist():
            ours, expected = windows[index], theirs[index]
            assert ours["task"] == expected.pop("task")
            assert ours["source/action"].equal(expected["action"])
            for key, value in expected.items():
                value = value * 255 if kind == "images" and key in (TOP, WRIST) else value
                assert ours[key].shape == value.shape
                np.testing.assert_allclose(ours[key], value, rtol=1e-6 if "depth" in kind or kind == "images" else 0)


def test_pictures_and_packets_are_stored_byte_for_byte(copy):
    project, root = copy("images")
    shutil.copytree(copy("h264", "other")[1], project.root / "kept")
    build(project)
    release = project.open().source
    for key in (TOP, DEPTH):
        stored = ClipReader().fetch([(release.clip(1, key), frame) for frame in range(7)])
        assert list(stored) == [each["bytes"] for each in pq.read_table(root / DATA)[key].to_pylist()[5:12]]
    assert project.open().component_names == {"observation.state": JOINTS, "action": JOINTS}

    project.dataset = "other"
    build(project)
    shutil.rmtree(project.data)
    with av.open(str(project.root / "kept" / VIDEO)) as container:
        packets = sorted((each.pts, bytes(each)) for each in container.demux(video=0) if each.size)
    clip = project.open().source.clip(1, TOP)
    assert list(ClipReader().fetch([(clip, frame) for frame in range(14)])) == [data for _, data in packets[9:23]]


def test_the_command_needs_neither_lerobot_nor_torch(copy):
    project, root = copy("av1")
    blocked = project.root / "blocked"
    for name in ("torch", "lerobot", "datasets"):
        (blocked / name).mkdir(parents=True)
        (blocked / name / "__init__.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    robomind("build", "--data", root, "--warehouse", project.warehouse, env={"PYTHONPATH": str(blocked)})
    assert project.open().episodes()["task"].to_pylist() == ["pick up cube 0", "pick up cube 1", "pick up cube 0"]


def test_appending_stores_only_what_is_new(copy):
    project, root = copy("h264")
    build(project)
    lerobot_data.append(root, (4,))
    again = build(project)
    assert (again["raw_files"].opened, again["frames"].stored) == (1, 1)
    assert (shown(project.open()) == np.concatenate(list(map(played, sorted(root.rglob("*.mp4")))))).all()


@pytest.mark.parametrize("link", [False, True])
def test_a_shared_file_that_grows_is_stored_again_only_if_linked(made, copy, link):
    """Recording appends to the MP4, whose index at the front grows and moves every packet."""
    project, root = copy("h264")
    edit_table(root / DATA, lambda table: table[:23])
    edit_table(root / EPISODES, lambda table: table[:2])
    edit_info(root, lambda info: info.update(total_episodes=2))
    with av.open(str(made("h264") / VIDEO)) as source, av.open(str(root / VIDEO), "w") as shorter:
        stream = shorter.add_stream_from_template(source.streams.video[0])
        for packet in list(source.demux(video=0))[:23]:
            packet.stream = stream
            shorter.mux(packet)
    assert build(project, link=link)["frames"].stored == 2
    shutil.copytree(made("h264"), root, dirs_exist_ok=True)
    assert build(project)["frames"].stored == (3 if link else 1)
    assert (shown(project.open()) == played(root / VIDEO)).all()


def test_linked_video_follows_its_folder(copy):
    project, root = copy("h264")
    build(project, link=True)
    expected, before = played(root / VIDEO), project.open()
    project.data = project.data.rename(project.root / "moved")
    moved = build(project)["frames"]
    assert (moved.stored, moved.relinked, project.files("*.blob")) == (0, 3, {})
    assert (shown(project.open()) == expected).all()
    assert (before.windows()[10][TOP].permute(1, 2, 0).numpy() == expected[10]).all()


def test_files_that_disappear_remove_nothing(copy):
    project, root = copy("h264")
    build(project)
    shutil.rmtree(root / "videos")
    again = build(project)
    assert (again["raw_files"].missing, again["release"].new) == (3, False)


def test_renditions_and_encoded_samples_of_video(copy):
    project, root = copy("h264")
    project.configure('renditions = ["32x48"]')
    build(project)
    data, frames = project.open(), played(root / VIDEO).transpose(0, 3, 1, 2)
    assert data.source.clip(1, TOP, (32, 48)).camera.encoding == "jpeg"
    small = np.stack([each[TOP] for each in data.windows(image_size=(32, 48))])
    halved = frames.reshape(-1, 3, 32, 2, 48, 2).mean(axis=(3, 5))
    assert np.abs(small[:, None] - halved).mean(axis=(2, 3, 4)).argmin(axis=1).tolist() == list(range(len(frames)))
    batch = next(iter(data.windows(encoded=True).loader(batch_size=12)))
    assert (rm.decode(batch)[TOP].numpy() == frames[:12]).all()


def test_a_curated_instruction_replaces_a_changing_task(copy):
    project, _ = copy("h264")
    project.configure('curation.instruction = {"toy/episode_000001" = "tidy up"}')
    build(project)
    assert {each["task"] for each in project.open().windows(columns=["action"])} == {"pick up cube 0", "tidy up"}


def test_episodes_may_begin_inside_a_gop(copy):
    project, root = copy("h264")
    put(root / DATA, episode_index=[0] * 4 + [1] * 17 + [2] * 8, frame_index=[*range(4), *range(17), *range(8)])
    put(root / EPISODES, length=[4, 17, 8], **{f"videos/{TOP}/from_timestamp": [0, 0.4, 2.1]})
    expected = played(root / VIDEO)
    build(project)
    shutil.rmtree(root)
    assert project.open().source.clip(1, TOP).track.borrowed
    assert (shown(project.open()) == expected).all()


def wrong_pointers(root):
    put(root / EPISODES, **{"data/file_index": [4] * 3, f"videos/{TOP}/file_index": [0, 1, 1]})
    put(root / EPISODES, dataset_from_index=[0, 0, 3], dataset_to_index=[1, 2, 99])


def gaps_in_numbers(root):
    put(root / DATA, episode_index=np.repeat([2, 5, 11], LENGTHS))
    put(root / EPISODES, episode_index=[2, 5, 11])


def stale_copy(root):
    shutil.copy(root / DATA, root / "data/chunk-000/file-003.parquet")
    put(root / "data/chunk-000/file-003.parquet", action=[[0.0] * 3] * sum(LENGTHS))


def misdeclared_video(info):
    info["features"][TOP] |= {"shape": [3, 480, 640], "names": None, "info": {"video.codec": "av1"}}


QUIRKS = {
    "no episode rows": lambda root: shutil.rmtree(root / "meta/episodes"),
    "episode rows without a footer": lambda root: (root / EPISODES).write_bytes((root / EPISODES).read_bytes()[:-99]),
    "wrong pointers": wrong_pointers,
    "every video from zero": lambda root: put(root / EPISODES, **{f"videos/{TOP}/from_timestamp": [0.0] * 3}),
    "drift": lambda root: put(
        root / EPISODES,
        **{f"videos/{TOP}/from_timestamp": [0, 0.97, 2.44], f"videos/{TOP}/to_timestamp": [0.8, 2.2, 2.8]},
    ),
    "gaps in numbers": gaps_in_numbers,
    "a stale copy": stale_copy,
    "misdeclared video": lambda root: edit_info(root, misdeclared_video),
    "no index": lambda root: edit_table(root / DATA, lambda table: table.drop_columns(["index", "frame_index"])),
    "one row group": lambda root: edit_table(root / DATA, lambda table: table),
    "row groups across episodes": lambda root: edit_table(root / DATA, lambda table: table, row_group_size=4),
    "tasks out of order, by pandas' name": lambda root: edit_table(
        root / "meta/tasks.parquet", lambda table: table.take([2, 0, 1]).rename_columns({"task": "__index_level_0__"})
    ),
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_quirks_change_nothing(made, copy, quirk):
    project, root = copy("h264")
    QUIRKS[quirk](root)
    build(project)
    data, original = project.open(), pq.read_table(made("h264") / DATA)
    assert (data.episodes()["frame_count"].to_pylist(), reasons(project)) == (list(LENGTHS), {})
    assert data.source.canonical("action").tolist() == original["action"].to_pylist()
    assert (shown(data) == played(root / VIDEO)).all()
    begins, tasks = data.source.tasks
    assert begins.tolist() == [0, 9, 16, 23]
    assert tasks.tolist() == ["pick up cube 0", "pick up cube 1", "put it down", "pick up cube 0"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([JOINTS], JOINTS),
        ({"motors": JOINTS}, JOINTS),
        ({"elbow": 1, "gripper": 2, "shoulder": 0}, JOINTS),
        (None, ["action_0", "action_1", "action_2"]),
        (["action"], ["action_0", "action_1", "action_2"]),
    ],
)
def test_spellings_of_names(copy, names, expected):
    project, root = copy("h264")
    edit_info(root, lambda info: info["features"]["action"].update(names=names))
    assert list(read_episodes(project)[0][0].layout.recipe.action_names) == expected


def test_loose_types_missing_tasks_and_jitter(copy):
    project, root = copy("h264")
    doubles = np.random.default_rng(0).random((29, 3))
    times = np.concatenate([np.arange(each) / 10 + (np.arange(each) % 3) / 100 for each in LENGTHS]).astype("float32")
    put(root / DATA, action=doubles.tolist(), timestamp=times, note=["é'; --"] * 29, undeclared=[1] * 29)
    edit_table(root / DATA, lambda table: table.drop_columns(["task_index"]))
    put(root / EPISODES, tasks=[["one"], [""], ["three"]])
    edit_info(root, lambda info: info["features"]["next.reward"].update(shape=[]))
    edit_info(root, lambda info: info["features"].update(note={"dtype": "string", "shape": [1]}))
    edit_info(root, lambda info: info.update(splits={"train": "0:2", "test": "2:3"}))
    build(project)
    data = project.open()
    samples = list(data.windows(None, columns=["source/action", "timestamp", "next.reward", "note"]))
    assert (np.stack([each["source/action"] for each in samples]) == doubles.astype("float32")).all()
    assert [each["timestamp"] for each in samples] == times.tolist()
    assert (samples[0]["next.reward"].shape, samples[0]["note"]) == ((), "é'; --")
    assert [samples[each]["task"] for each in (0, 9, 23)] == ["one", "", "three"]
    assert data.episodes()["split"].to_pylist() == ["train", "train", "val"]
    np.testing.assert_allclose(data.statistics()["action"]["q99"], np.quantile(doubles[:23], 0.99, axis=0), rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "good", "bad", "message"),
    [
        ("int32", 1.0, 1.5, "1.5"),
        ("int32", 1, 2**31, "2147483648"),
        ("int64", 1.0, 2.0**63, "9.223372036854776e+18"),
        ("int32", 1.0, float("nan"), "nan"),
        ("uint8", 1, -1, "-1"),
        ("bool", 1, 2, "2"),
        ("float32", float("inf"), 1e40, "1e+40"),
        ("float32", 0.1, None, "a null"),
    ],
)
def test_a_cast_that_loses_a_value_rejects_its_episode(copy, dtype, good, bad, message):
    project, root = copy("h264")
    put(root / DATA, extra=[[good, bad if row == 11 else good] for row in range(29)])
    edit_info(root, lambda info: info["features"].update(extra={"dtype": dtype, "shape": [2]}))
    (_, first), second, (_, third) = read_episodes(project)
    assert second.startswith(f"extra holds {message} at row 11 of {root / DATA}")
    assert (first["extra"].dtype, third["extra"].tolist()) == (dtype, np.full((6, 2), good, dtype).tolist())


def cut_video(root):
    (root / VIDEO).write_bytes((root / VIDEO).read_bytes()[:-50])


def interrupt(root):
    pq.write_table(pq.read_table(root / DATA)[23:], last := root / "data/chunk-000/file-001.parquet")
    last.write_bytes(last.read_bytes()[:-200])
    edit_table(root / DATA, lambda table: table[:23])


def interrupt_before_the_metadata(root):
    interrupt(root)
    edit_table(root / EPISODES, lambda table: table[:2])


LOSSES = {
    "no data file that can be read": lambda root: edit_table(root / DATA, lambda table: table[:23]),
    "holds 3 of the 6 frames": lambda root: edit_table(root / DATA, lambda table: table[:26]),
    "file-001.parquet cannot be used": interrupt,
    "The metadata lists it": interrupt_before_the_metadata,
    "file-000.mp4 cannot be used: it is cut short": cut_video,
    "a list of another length": lambda root: put(root / DATA, action=[[0.0] * 3] * 28 + [[0.0]]),
    "frame_index goes from 4 to 6": lambda root: put(root / DATA, frame_index=[*range(9), *range(14), *range(5), 6]),
}


@pytest.mark.parametrize("message", LOSSES)
def test_whole_episodes_are_kept_and_the_rest_rejected_by_name(made, copy, message):
    project, root = copy("h264")
    LOSSES[message](root)
    build(project)
    assert list(reasons(project)) == ["toy/episode_000002"]
    assert message in reasons(project)["toy/episode_000002"]
    assert (shown(project.open()) == played(made("h264") / VIDEO)[:23]).all()


def test_an_episode_never_takes_the_next_ones_pictures(copy):
    project, root = copy("h264")
    edit_table(root / DATA, lambda table: table.take([*range(9), 8, 8, *range(9, 29)]).drop_columns(["frame_index"]))
    put(root / DATA, timestamp=np.concatenate([np.arange(count) / 10 for count in (11, 14, 6)]))
    first, *others = read_episodes(project)
    assert "holds 9 frames at 10 Hz for the episode's 11 rows" in first
    assert [described.frame_count for described, _ in others] == [14, 6]


def test_a_missing_v2_video_is_rejected_until_it_arrives(made, copy):
    project, root = copy("bottle v2.1")
    (video,) = root.rglob("episode_000001.mp4")
    video.unlink()
    assert f"{video} is missing" in build(project, "*frames")["episodes"].rejected["toy/episode_000001"]
    shutil.copy(made("bottle v2.1") / video.relative_to(root), video)
    assert build(project, "*frames")["frames"].stored == 1


def test_pictures_named_by_path_stay_inside_the_dataset(copy):
    project, root = copy("images")
    pictures = [each["bytes"] for each in pq.read_table(root / DATA)[TOP].to_pylist()]
    for row, picture in enumerate(pictures):
        (root / f"{row}.png").write_bytes(picture)
    put(root / DATA, **{TOP: [{"bytes": None, "path": f"{row}.png" if row < 15 else "../0.png"} for row in range(16)]})
    build(project)
    assert list(ClipReader().fetch([(project.open().source.clip(1, TOP), 2)])) == [pictures[7]]
    assert "lies outside" in reasons(project)["toy/episode_000002"]


def test_a_row_group_that_episodes_share_is_decoded_once(copy, monkeypatch):
    project, root = copy("images")
    edit_table(root / DATA, lambda table: table)
    build(project, "*episodes")
    streams, iter_batches = [], pq.ParquetFile.iter_batches
    monkeypatch.setattr(rows, "_idle", type(rows._idle)(8))
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", lambda *a, **k: streams.append(a[3]) or iter_batches(*a, **k))
    settings, source = project.settings().dataset("toy"), formats.source("lerobot")
    for raw, row in zip(formats.raw_files(project.settings(), "toy"), project.db.rows(EpisodeRow), strict=True):
        with source.read(raw, row.streams, row.frame_count, settings) as episode:
            assert len(list(episode.pictures[TOP].payloads)) == row.frame_count
    assert len(streams) == 2  # The signals, and that camera.


BREACHES = {
    r"action is .*\['elbow', 'shoulder'": lambda info: info["features"]["action"].update(
        names=["elbow", "shoulder", "gripper"]
    ),
    "next.reward is float64": lambda info: info["features"]["next.reward"].update(dtype="float64"),
    r"observation.grid is float32 of shape \[4\]": lambda info: info["features"]["observation.grid"].update(shape=[4]),
    "top is pictures of 32x48": lambda info: info["features"][TOP].update(shape=[32, 48, 3]),
    "the rate is 20 Hz": lambda info: info.update(fps=20),
    "next.done is missing": lambda info: info["features"].pop("next.done"),
}


def test_the_append_contract(made, copy):
    (project, first), (_, second) = copy("h264", "first"), copy("h264", "second")
    for stored in (False, True):
        project.configure(f'path = ["{second}"]' if stored else f'path = ["{first}", "{second}"]')
        for message, breach in BREACHES.items():
            edit_info(second, breach)
            before = project.files()
            with pytest.raises(RobomindError, match=f"second does not fit.*{message}"):
                build(project)
            assert project.files() == before
            shutil.copy(made("h264") / "meta/info.json", second / "meta")
        project.configure(f'path = "{first}"')
        build(project)

    edit_info(second, lambda info: info["features"]["action"].update(names={"motors": JOINTS}))
    edit_info(second, lambda info: info["features"][TOP].update(shape=[3, 64, 96]))
    project.configure(f'path = ["{first}", "{second}"]')
    assert len(build(project)["raw_files"].duplicates) == 3
    edit_info(second, BREACHES["next.done is missing"])
    project.configure(f'path = ["{first}", "{second}"]\nignore = "next.done"')
    assert build(project)["release"].release.episode_count == 3


def test_settings_choose_the_state_and_action(copy):
    project, root = copy("h264")
    project.configure('state = "observation.stat"')
    with pytest.raises(RobomindError, match=r"names observation\.stat\. Choose from: observation\.state"):
        build(project)
    project.configure('state = ["observation.state", "next.reward"]\naction = "next_state"\nfps = 20')
    build(project)
    data, table = project.open(), pq.read_table(root / DATA).to_pylist()
    sample = data.windows(columns=["action", "timestamp"])[2]
    assert data.component_names["action"] == [*JOINTS, "reward_0"]
    assert sample["action"].tolist() == [*table[3]["observation.state"], table[3]["next.reward"]]
    assert sample["timestamp"] == pytest.approx(0.1)


def test_a_dataset_without_a_state(copy):
    project, root = copy("h264")
    edit_info(root, lambda info: info["features"].pop("observation.state"))
    build(project)
    assert set(project.open().windows()[0]) == {"action", TOP, "episode_index", "frame_index", "task"}
    project.configure('action = "next_state"')
    with pytest.raises(RobomindError, match=r"needs a state\. Set `state` to some of: .*action"):
        build(project)


@pytest.mark.parametrize("text", ["{", '{"codebase_version": "v1.6", "fps": 5, "features": {}}'])
def test_an_unusable_info_file_stops_the_build(copy, text):
    project, root = copy("h264")
    (root / "meta/info.json").write_text(text)
    with pytest.raises(RobomindError, match=r"info\.json describes no LeRobot v2 or v3 dataset"):
        build(project)


def test_a_dataset_with_no_frames_is_nothing_to_do(tmp_path, monkeypatch):
    with lerobot() as LeRobotDataset:
        features = {TOP: {"dtype": "video", "shape": (64, 96, 3), "names": None}}
        LeRobotDataset.create("test/data", 10, features, root=tmp_path / "toy").finalize()
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a network call"))
    rm.build(tmp_path / "toy", tmp_path / "warehouse")
    assert not list(tmp_path.glob("warehouse/toy.db/*/snapshot/*"))


@pytest.mark.slow
@pytest.mark.parametrize("link", [False, True])
def test_from_an_object_store(made, s3, tmp_path, monkeypatch, link):  # noqa: F811
    root, environment = made("h264" if link else "av1"), server().environment
    options = {
        "endpoint_override": server().endpoint,
        "access_key": environment["AWS_ACCESS_KEY_ID"],
        "secret_key": environment["AWS_SECRET_ACCESS_KEY"],
    }
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    project = Project(tmp_path, dataset="toy")
    lines = [f'storage_options.{key} = "{value}"' for key, value in options.items()]
    project.configure("\n".join([f'path = "{upload(root, f"{s3}/sets/toy")}"', *lines]))
    build(project, link=link)
    assert (shown(rm.open(project.warehouse, storage_options=options)) == played(root / VIDEO)).all()
    assert not build(project)["release"].new
    for path in project.files("*.parquet"):
        assert options["secret_key"] not in str(pq.read_table(path).to_pylist())


def test_from_the_hubs_cache(made, tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repo = tmp_path / "hub/datasets--someone--toy"
    (repo / "refs").mkdir(parents=True)
    project = Project(tmp_path, "hf://someone/toy", "toy")
    for revision, stored in (("a" * 40, 3), ("b" * 40, 0)):
        shutil.copytree(made("h264"), repo / "snapshots" / revision, copy_function=lambda a, b: Path(b).symlink_to(a))
        (repo / "refs/main").write_text(revision)
        assert build(project)["frames"].stored == stored
    assert project.open().episodes()["episode_key"][0].as_py() == "toy/episode_000000"
    with pytest.raises(RobomindError, match="hf://someone/toy@v9 cannot be fetched"):
        build(project, data="hf://someone/toy@v9")
