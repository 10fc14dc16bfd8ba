"""ROS 1 bags, ROS 2 bags and MCAP files."""

import re
import shutil
import sqlite3
import struct
import tomllib
from contextlib import closing
from functools import partial

import cv2
import numpy as np
import pytest
from hypothesis import given, strategies

pytest.importorskip("rosbags")
pytest.importorskip("mcap")

from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from robomind_assets import settings
from robomind_assets.formats.inspection import inspect
from robomind_assets.formats.ros import topics
from tests.bags import FRONT, KINDS, START, WRIST, Messages, ordinary
from tests.factories import SHARED, Project
from tests.inputs import jpeg, picture
from tests.sources import read_all, read_one, shown_codes

MS = 10**6


def only_file(bag):
    return next(path for path in bag.iterdir() if path.suffix != ".yaml") if bag.is_dir() else bag


@pytest.mark.parametrize("kind", KINDS)
def test_an_ordinary_recording_needs_no_settings(tmp_path, kind):
    ordinary(kind).write(tmp_path / "take")
    episode = read_one(tmp_path)
    assert (episode.fps, episode.instruction, episode.layout.skipped) == (10, "Lift the cup.", ("battery",))
    assert episode.layout.recipe.state_names == episode.layout.recipe.action_names == ("elbow", "wrist")
    assert episode.payloads["front"] == [jpeg(picture(code)) for code in range(20)]
    assert np.array_equal(episode.pixels("wrist"), [picture(code) for code in range(20)])
    expected = np.column_stack([np.arange(20), np.sin(np.arange(20) * 10**8 / 1e9)])
    assert np.array_equal(episode.signals["joint_states"], expected)
    assert np.array_equal(episode.signals["joint_states/velocity"], -expected)
    assert np.allclose(episode.action, expected + np.array([0, 0.01]))
    skews = dict(
        zip(episode.layout.signal("alignment/skew_ns").names, episode.signals["alignment/skew_ns"].T, strict=True)
    )
    assert (set(skews["wrist"]), set(skews["joint_states"])) == ({MS}, {0})


def test_bags_build_incrementally_and_no_window_spans_a_dropout(tmp_path):
    project = Project(tmp_path, dataset="cups")
    project.configure("tolerance = 0.03")
    folder = project.data / "cups"
    ordinary("mcap", 0).write(folder / "a")
    ordinary("bag", 1, lost=[7]).write(folder / "b")
    (folder / "c.mcap").write_text("no bag")
    assert project.build()["frames"].stored == 2
    ordinary("db3", 2).write(folder / "d")
    (folder / "b.bag").rename(folder / "renamed.bag")
    assert project.build()["frames"].stored == 1
    data = project.open()
    assert data.rejected()["episode_key"].to_pylist() == ["cups/c.mcap"]
    rows = data.episodes().to_pylist()
    assert [row["episode_key"] for row in rows] == ["cups/a", "cups/b.bag", "cups/d"]
    gaps = [
        [(f["start_frame"], f["end_frame"]) for f in row["findings"] if f["kind"] == "timestamp_gap"] for row in rows
    ]
    assert gaps == [[], [(6, 7)], []]
    for row in rows:
        episode = data.episode(row["episode_key"])
        for camera in ("front", "wrist"):
            assert shown_codes(episode[f"observation.images.{camera}"][:]) == episode["action"][:, 0].tolist()
    assert data.episode_arrays(1)["full_rate/joint_states"].shape == (190, 2)
    project.configure('tolerance = 0.03\njoints = ["wrist", "elbow"]')
    project.build()
    assert project.open().episode(2)["observation.state"][:, 1].tolist() == list(range(512, 532))
    pytest.importorskip("torch")
    windows = data.windows(offsets={"action": range(3)}, cameras=[])
    steps = {float(step) for index in range(len(windows)) for step in windows[index]["action"][:, 0].diff()}
    assert (steps, len(windows)) == ({1}, 18 + 5 + 10 + 18)


@given(
    seed=strategies.integers(0, 2**16),
    method=strategies.sampled_from(["nearest", "previous", "interpolate"]),
    align_to=strategies.sampled_from(["front", 12.5]),
    kind=strategies.sampled_from(["bag", "mcap-zstd"]),
)
def test_alignment_equals_a_search_of_every_message(tmp_path_factory, seed, method, align_to, kind):
    """With unlike rates, jitter, messages out of order, dropouts, zero stamps, and joints in any order and subset."""
    random, bag, sent, tolerance = np.random.default_rng(seed), Messages(kind), {}, 90 * MS
    for stream, rates in {"front": (15, 30), "side": (15, 40), "arm": (20, 120), "gripper": (15, 40)}.items():
        period = 1e9 / random.uniform(*rates)
        times = np.int64((np.arange(1.5e9 // period) + random.uniform(-0.3, 0.3, int(1.5e9 // period))) * period)
        dropout = random.uniform(0.2e9, 1.1e9)
        sent[stream] = times = times[(times < dropout) | (times > dropout + random.choice([0, 0, 0.25e9]))]
        for number, time in enumerate(times):
            # Most messages take 5 ms to arrive, which is what a zero stamp is corrected by. Some are overtaken.
            fate = random.random()
            received, stamp = time + (150 if fate < 0.1 else 5) * MS, None if fate > 0.9 else time
            if stream in ("front", "side"):
                bag.compressed(f"/{stream}/compressed", received, stamp, jpeg(picture(number)))
            else:
                names = random.permutation(["a", "b"]).tolist() if stream == "arm" else ["gripper"]
                bag.joints("/joint_states", received, stamp, {name: number**2 + (name == "b") for name in names})
    folder = tmp_path_factory.mktemp("aligned")
    bag.write(folder / "take")
    episode = read_one(folder, action="next_state", align=method, align_to=align_to, tolerance=tolerance / 1e9)

    def sample(stream, frame):
        """The picture's number or the joint's value, or None."""
        times, is_picture = sent[stream].tolist(), stream in ("front", "side")
        near = [(abs(time - frame), n) for n, time in enumerate(times) if abs(time - frame) <= tolerance]
        before = min((each for each in near if times[each[1]] <= frame), default=None)
        after = min((each for each in near if times[each[1]] >= frame), default=None)
        if method == "interpolate" and not is_picture:
            return before and after and np.interp(frame, times, np.arange(len(times)) ** 2)
        taken = before if method == "previous" else min(near, default=None)
        return taken and taken[1] ** (1 if is_picture else 2)

    frames = sent["front"].tolist()
    if align_to != "front":
        start = max(sent["front"][0], sent["side"][0], min(sent["arm"][0], sent["gripper"][0]))
        frames = range(start, max(times[-1] for times in sent.values()) + 1, 80 * MS)
    rows = {number: [sample(stream, frame) for stream in sent] for number, frame in enumerate(frames)}
    kept = [number for number, row in rows.items() if None not in row]
    if len(kept) < len(frames) / 2:
        assert "has a sample near only" in episode
        return
    front, side, arm, gripper = np.array([rows[number] for number in kept]).T
    assert (episode.signals["alignment/time_ns"] - START).tolist() == [frames[number] for number in kept]
    assert (shown_codes(episode.pixels("front")), shown_codes(episode.pixels("side"))) == (list(front), list(side))
    assert np.allclose(episode.signals["joint_states"], np.column_stack([arm, arm + 1, gripper]))
    assert episode.signals["alignment/after_dropout"].tolist() == [n > kept[0] and n - 1 not in kept for n in kept]
    assert np.abs(episode.signals["alignment/skew_ns"]).max() <= tolerance


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_file_is_rejected_if_it_was_closed_and_a_killed_recorder_gives_what_it_wrote(tmp_path, kind):
    bag = ordinary(kind, frames=40).write(tmp_path / "take")
    file = only_file(bag)
    data = file.read_bytes()
    data = bytearray(data[: len(data) * 2 // 3])
    file.write_bytes(data)
    if not kind.startswith("mcap-"):
        assert "cut short" in read_one(tmp_path)
    if bag.is_dir():
        (bag / "metadata.yaml").unlink()
    elif kind.startswith("bag"):
        at = data.index(b"index_pos=") + 10
        data[at : at + 8] = bytes(8)
        at = data.rindex(b"size=", 0, data.rindex(b"compression=") + 40) + 5
        data[at : at + 8] = bytes(8)  # The last chunk's two lengths.
        file.unlink()
        file.with_suffix(".bag.active").write_bytes(data)
    episode = read_one(tmp_path)
    assert 15 < episode.frame_count < 40
    assert shown_codes(episode.pixels("front")) == list(range(episode.frame_count))


def test_messages_in_a_write_ahead_log_are_read_and_the_source_is_left_alone(tmp_path):
    file = only_file(ordinary("db3").write(tmp_path / "live"))
    with closing(sqlite3.connect(file)) as database:
        rows = database.execute("SELECT * FROM messages WHERE id > 100").fetchall()
        database.executescript("DELETE FROM messages WHERE id > 100; PRAGMA journal_mode = WAL")
        database.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", rows)
        database.commit()
        killed = shutil.copytree(file.parent, tmp_path / "data/live", ignore=shutil.ignore_patterns("*.yaml", "*-shm"))
    before = {path: path.read_bytes() for path in killed.iterdir()}
    assert read_one(killed.parent).frame_count == 20
    assert {path: path.read_bytes() for path in killed.iterdir()} == before


def test_large_velocities_are_stored_only_if_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(topics, "MAX_OPTIONAL_BYTES", 1000)
    monkeypatch.setattr(topics, "BLOCK_BYTES", 1000)
    bag = Messages("bag")
    for number in range(1100):
        bag.joints("/joint_states", number * MS, number * MS, {"b": number, "a": -number})
    bag.write(tmp_path / "take")
    episode = read_one(tmp_path, action="next_state")
    assert episode.layout.skipped == ("joint_states/velocity",)
    assert episode.state.tolist() == [[-number, number] for number in range(1100)]
    asked = read_one(tmp_path, action="next_state", streams="/joint_states/velocity")
    assert np.array_equal(asked.signals["joint_states/velocity"], -episode.state)


def test_the_files_of_a_split_bag_are_one_episode(tmp_path):
    rows = sorted(ordinary("mcap-zstd").rows, key=lambda row: row[0])
    for number, part in enumerate(np.array_split(np.arange(len(rows)), 11)):
        bag = Messages("mcap-zstd")
        bag.rows = [rows[index] for index in part]
        bag.write(tmp_path / "take" / f"take_{number}")
    assert shown_codes(read_one(tmp_path).pixels("wrist")) == list(range(20))


@pytest.mark.parametrize("kind", KINDS)
def test_damage_anywhere_is_at_worst_a_rejection(tmp_path, kind):
    file, random = only_file(ordinary(kind, frames=3).write(tmp_path / "take")), np.random.default_rng(0)
    whole, rejected = file.read_bytes(), 0
    for at in np.geomspace(1, len(whole) - 9, 25).astype(int):
        file.write_bytes(whole[:at] + random.choice([b"\xff" * 8, b"\x7f" * 4 + b"\x01" * 4]) + whole[at + 8 :])
        episode = read_one(tmp_path)
        rejected += isinstance(episode, str)
        assert isinstance(episode, str) or 2 <= episode.frame_count <= 3
    assert rejected


def test_empty_and_mislabelled_files(tmp_path):
    ordinary("bag").write(tmp_path / "a").rename(tmp_path / "a.mcap")
    Messages("bag").write(tmp_path / "b")
    (tmp_path / "c.db3").touch()
    (tmp_path / "d.bag").write_bytes(jpeg(picture(0)))
    (tmp_path / "e.mcap").write_bytes(b"\x89MCAP0\r\n" + struct.pack("<BQ16xQII", 6, 2**60, 2**60, 0, 2**31))
    renamed, *reasons = read_all(tmp_path).values()
    assert renamed.frame_count == 20
    causes = ("no messages", "c.db3 is empty", "d.bag is not a ROS bag", "past the limit")
    assert all(cause in reason for cause, reason in zip(causes, reasons, strict=True)), reasons


def test_two_arms_depth_and_swapped_jpegs(tmp_path):
    bag, depth = Messages("bag"), np.arange(1000, 1048, dtype=np.uint16).reshape(6, 8)
    for time in range(0, 500 * MS, 100 * MS):
        for number, topic in enumerate(
            f"/{role}/joint_{side}" for role in ("puppet", "master") for side in ("left", "right")
        ):
            bag.joints(topic, time, time, {"joint10": number, "joint2": time})
        bag.image("/top/depth/image_raw", time, time, depth.astype(">u2"), "16UC1")
        bag.image("/side/depth/image_raw", time, time, np.float32(depth / 1000), "32FC1")
        png = bytes(12) + cv2.imencode(".png", depth)[1].tobytes()
        bag.compressed("/low/depth/image_raw/compressedDepth", time, time, png, "16UC1; compressedDepth png")
        bag.compressed(FRONT, time, time, cv2.imencode(".jpg", picture(0))[1].tobytes(), "rgb8; jpeg compressed rgb8")
        bag.image(FRONT.removesuffix("/compressed"), time, time, picture(0), "bayer_rggb8")
    bag.write(tmp_path / "take")
    episode = read_one(tmp_path)
    names = ("left_joint2", "left_joint10", "right_joint2", "right_joint10")
    assert episode.layout.recipe.state_names == episode.layout.recipe.action_names == names
    assert (episode.state[0].tolist(), episode.action[0].tolist()) == ([0, 0, 0, 1], [0, 2, 0, 3])
    for camera in ("top_depth", "side_depth", "low_depth"):
        assert np.array_equal(episode.pixels(camera)[0][..., 0], depth)
    assert episode.pixels("front")[0][2, 2, 0] > 200
    assert "'bayer_rggb8', which is not read" in read_one(tmp_path, cameras="/front/color/image_raw")


def test_a_camera_that_is_not_read_is_left_out_only_on_request(tmp_path):
    bag = ordinary("mcap")
    for topic, type in {
        "/top/video": "foxglove_msgs/CompressedVideo",
        f"{WRIST}/theora": "theora_image_transport/Packet",  # The same camera as one that is read.
    }.items():
        bag.store.register(get_types_from_msg("uint8[] data", type.replace("/", "/msg/")))
        bag.add(topic, 0, type, data=np.zeros(9, np.uint8))
    bag.write(tmp_path / "take")
    remedy = re.search(r"top/video holds pictures as foxglove.*`(.*)`", read_one(tmp_path))[1]
    assert list(read_one(tmp_path, **tomllib.loads(remedy)).payloads) == ["front", "wrist"]
    assert list(read_one(tmp_path, cameras="front").payloads) == ["front"]


@pytest.mark.parametrize("wrist", ["wrist", WRIST])
def test_alignment_settings_take_a_cameras_name_or_its_topic(tmp_path, wrist):
    ordinary("mcap").write(tmp_path / "take")
    times = read_one(tmp_path, align_to=wrist).signals["alignment/time_ns"]
    assert times.tolist() == [START + MS + frame * 100 * MS for frame in range(20)]
    assert "wrist has a sample near only 0 of 20" in read_one(tmp_path, tolerance={wrist: 0.0001})


def test_what_is_ambiguous_or_sparse_is_an_error_whose_remedy_works(tmp_path):
    bag = Messages("db3")
    layout = bag.make("std_msgs/MultiArrayLayout", dim=[], data_offset=0)
    for time in range(0, 3000 * MS, 100 * MS):
        # These stamps count from another origin than the time of receipt, by which the commands go.
        bag.joints("/joint_states", time, time - 10**15, {"a": time / MS})
        bag.joints("/arm/joint_states", time, time, {"a": 0})
    for time in (0, 200 * MS):
        bag.add("/gripper/commands", time, "std_msgs/Float64MultiArray", layout=layout, data=np.array([time / MS]))
    bag.write(tmp_path / "take")
    assert "Both /arm/joint_states and /joint_states could be the state" in read_one(tmp_path)
    assert "no numbers at /joint_state." in read_one(tmp_path, state="/joint_state")
    assert "raise its `tolerance`" in read_one(tmp_path, state="/joint_states")
    episode = read_one(tmp_path, state="/joint_states", align="previous", tolerance={"/gripper/*": 60})
    assert episode.action[:, 0].tolist() == [0, 0, *[200] * 28]


@pytest.mark.skipif(not (SHARED / "bags").exists(), reason="needs the real bags")
@pytest.mark.parametrize("name", ["fake_joint_state.bag", "rosbag2_test"])
def test_real_bags_build_with_the_proposed_settings_and_equal_what_rosbags_reads(tmp_path, name):
    project, source = Project(tmp_path, dataset="real"), SHARED / "bags" / name
    (project.data / "real").mkdir(parents=True)
    (project.data / "real" / name).symlink_to(source)
    (found,) = inspect(str(project.data), settings.load())
    (topic,) = tomllib.loads(found.starter)["datasets"]["real"]["state"]
    project.config.write_text(found.starter)
    project.build()
    with AnyReader([source], default_typestore=get_typestore(Stores.ROS2_FOXY)) as reader:
        sent = [reader.deserialize(data, c.msgtype) for c, _, data in reader.messages() if c.topic == topic]
    assert any(f"{topic}: " in line and f"{len(sent):,} messages" in line for line in found.tree)
    if topic == "/pose":
        points = [(message.pose.position, message.pose.orientation) for message in sent]
        expected = [[p.x, p.y, p.z, q.x, q.y, q.z, q.w] for p, q in points]
    else:
        expected = [message.position for message in sent]
    data = project.open()
    assert np.array_equal(data.episode(0)["observation.state"], np.float32(expected))
    assert np.array_equal(data.episode_arrays(0)[f"full_rate{topic}"], expected)
    stamps = [message.header.stamp.sec * 10**9 + message.header.stamp.nanosec for message in sent]
    assert data.episode_arrays(0)[f"full_rate{topic}/time_ns"].tolist() == stamps


@pytest.mark.parametrize(("kind", "little_endian"), [("bag", True), ("mcap", True), ("db3", False)])
def test_pictures_and_stamps_are_right_whatever_the_byte_order_and_the_fields_before_them(
    tmp_path, kind, little_endian
):
    bag = Messages(kind)
    bag.store.serialize_cdr = partial(bag.store.serialize_cdr, little_endian=little_endian)
    pictures = [jpeg(picture(code)) for code in range(8)]
    for frame, data in enumerate(pictures):
        time = frame * 10**8
        bag.compressed(FRONT, time + 10**7, time, data, "jpeg" if frame % 4 < 2 else "bgr8; jpeg compressed bgr8")
        for topic in ("/joint_states", "/arm/command"):
            bag.joints(topic, time + 10**7, time, {"elbow": frame})
    bag.write(tmp_path / "take")
    episode = read_one(tmp_path)
    assert (episode.payloads["front"], episode.state.ravel().tolist()) == (pictures, list(range(8)))
    assert episode.signals["alignment/time_ns"].tolist() == [START + frame * 10**8 for frame in range(8)]
