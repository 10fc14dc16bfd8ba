"""Every robot and layout, against files from an independent generator and from h5py by hand."""

import json
import shutil
import tomllib

import cv2
import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import robomind_assets as rm
from robomind_assets import demo, formats, settings
from robomind_assets.defs.preview import preview
from robomind_assets.formats.hdf5 import clock
from robomind_assets.formats.inspection import inspect
from robomind_assets.media import pictures
from robomind_assets.media.clips import ClipReader
from robomind_assets.model.splits import by_hash
from tests import oracle
from tests.factories import Project, is_red, scene
from tests.test_building import both_modes

NEXT, JOINTS = "next", ["puppet/joint_position"]
ARMS = [f"{part}_{side}_position_align/data" for side in ("left", "right") for part in ("arm", "end_effector")]
RECIPES = {
    "h5_agilex_3rgb": (oracle.AGILEX_STATE, oracle.AGILEX_ACTION),
    "h5_tienkung_xsens_1rgb": (["puppet/end_effector", *JOINTS], NEXT),
    "h5_sim_tienkung_1rgb": (
        [f"tiangong/{side}_{part}_joint_pos_seq" for side in ("left", "right") for part in ("arm", "hand")],
        NEXT,
    ),
    **dict.fromkeys(["h5_tienkung_gello_1rgb", "h5_tienkung_prod1_gello_1rgb"], (JOINTS, ["master/joint_position"])),
    **dict.fromkeys(["h5_franka_1rgb", "h5_franka_3rgb", "h5_franka_fr3_dual", "h5_ur_1rgb"], (JOINTS, NEXT)),
    **dict.fromkeys(["h5_simulation", "h5_sim_franka_3rgb"], (["franka/joint_position"], NEXT)),
    **dict.fromkeys(
        ["agilex", "tienkung", "franka_sim"], tuple([f"{who}/{a}" for a in ARMS] for who in ("puppet", "master"))
    ),
    **dict.fromkeys(["aloha_raw", "aloha_jpeg"], (["observations/qpos"], ["action"])),
}


def canonical(path, frames, state_names, action_names):
    def join(names):
        with h5py.File(path) as file:
            streams = [file[name][()] for name in names]
        return np.column_stack([each[np.arange(frames) * len(each) // frames] for each in streams]).astype(np.float32)

    state = join(state_names)
    return state, np.concatenate([state[1:], state[-1:]]) if action_names == NEXT else join(action_names)


def picture(data, position, key, frame=0, rendition=None):
    return ClipReader().decode(data.source.clip(position, key, rendition), [frame])[0].transpose(2, 0, 1)


@both_modes
@pytest.mark.parametrize("kind", ["embodiments", "others"])
def test_a_corpus_builds_with_no_configuration(corpus, tmp_path, kind, link):
    root = corpus(kind)
    expected = {
        key.removeprefix("data/"): each | {"path": root / key}
        for key, each in json.loads((root / "expected.json").read_text()).items()
    }
    names = formats.dataset_names(settings.load(data=root))
    assert set(names) == {key.partition("/")[0] for key in expected}
    findings = set()
    for name in names:
        project = Project(tmp_path, root, name)
        project.configure("" if link else 'renditions = ["32x32"]')
        checked = project.build(link=link)["episode_quality"].rows
        findings |= {(row.episode_key, each["kind"]) for row in checked for each in row.findings}
        data, own = project.open(), {key: each for key, each in expected.items() if key.startswith(f"{name}/")}
        release, train = data.source, []
        assert data.rejected()["episode_key"].to_pylist() == [key for key in own if own[key]["verdict"] == "rejected"]
        assert len(release.episodes) + len(data.rejected()) == len(own)
        for position, row in enumerate(release.rows()):
            facts = own[row.episode_key]
            assert (row.frame_count, row.split, row.success) == (facts["frames"], facts["split"], facts["success"])
            state, action = canonical(facts["path"], row.frame_count, *RECIPES[name])
            rows = slice(*release.starts[position : position + 2])
            assert np.array_equal(release.canonical("observation.state")[rows], state)
            assert np.array_equal(release.canonical("action")[rows], action)
            if row.split == "train" and row.success and facts["note"] != "two cameras, no depth":
                train.append(action)
            for camera in row.streams.colour_cameras:
                assert release.clip(position, camera.key).linked == link
                for rendition in [None] if link else [None, (32, 32)]:
                    assert is_red(picture(data, position, camera.key, row.frame_count - 1, rendition)), row.episode_key
        oracle.assert_statistics(data.statistics()["action"], train)
        with project.run() as run:
            shown = cv2.imdecode(np.frombuffer(preview(run), np.uint8), cv2.IMREAD_COLOR)
            assert is_red(shown[4:, 4:, ::-1].transpose(2, 0, 1))
        check_particulars(name, data, own)
    noted = {"stuck": "stuck_signal", "no instruction": "missing_instruction"}
    faults = {(key, fault) for key, each in expected.items() for note, fault in noted.items() if note in each["note"]}
    # ALOHA files hold no instruction.
    assert {pair for pair in findings if "/episode_" not in pair[0] or pair[1] != "missing_instruction"} == faults


def check_particulars(name, data, own):
    episodes = data.episodes().to_pylist()
    first = episodes[0]
    if name == "h5_ur_1rgb":
        assert [len(each["steps"]) for each in episodes if "1014_152855" in each["episode_key"]] == [3]
    if name == "h5_simulation":
        with h5py.File(own[first["episode_key"]]["path"]) as file:
            assert np.array_equal(
                data.episode_arrays(0)["full_rate/franka/joint_position"], file["franka/joint_position"]
            )
    if name in ("agilex", "franka_sim"):
        assert (first["fps"], first["instruction"], first["description"]) == (
            30,
            "put the cup into the box",
            "把杯子放进盒子",
        )
    if name == "aloha_raw":
        assert [each["episode_key"] for each in episodes] == [f"{name}/episode_{n}.hdf5" for n in (0, 1, 2, 10)]
        with h5py.File(own[first["episode_key"]]["path"]) as file:
            stored = picture(data, 0, "observation.images.cam_low", 5)
            assert np.array_equal(stored.transpose(1, 2, 0), file["observations/images/cam_low"][5])


def write(path, **datasets):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name.replace("__", "/"), **values if isinstance(values, dict) else {"data": values})
    return path


@both_modes
def test_the_aloha_family(tmp_path, link):
    random = np.random.default_rng(0)
    frames = np.stack([scene(random, (32, 48)) for _ in range(6)])
    depth = random.integers(0, 2**16, (6, 32, 48), np.uint16)
    jpegs = [cv2.imencode(".jpg", each)[1].tobytes() for each in frames]
    strings = np.array(jpegs, "S3000")
    forms = [
        frames,
        {"data": frames, "compression": "gzip", "chunks": (2, 16, 48, 3)},
        strings,
        {"data": strings, "compression": "gzip"},
        strings.view(np.uint8).reshape(6, -1),
    ]
    project = Project(tmp_path, dataset="cups")
    joints = random.normal(size=(6, 14)).astype(np.float32)
    for number, form in enumerate(forms):
        path = project.data / "cups" / f"episode_{number}.hdf5"
        write(
            path,
            observations__qpos=joints + number,
            action=joints,
            observations__images__top=form,
            observations__images_depth__top=depth,
        )
    write(project.data / "cups" / "episode_7.hdf5", something=joints)
    write(
        project.data / "cups" / "episode_8.hdf5",
        observations__qpos=joints[:, :7],
        action=joints,
        observations__images__top=frames,
    )
    project.build(link=link)
    data = project.open()
    strange, narrow = data.rejected()["reason"].to_pylist()
    assert "robomind inspect" in strange
    assert "has the 7 components" in narrow
    for position in range(len(forms)):
        expected = frames[5] if position < 2 else cv2.imdecode(np.frombuffer(jpegs[5], np.uint8), cv2.IMREAD_COLOR)
        assert np.array_equal(picture(data, position, "observation.images.top", 5), expected.transpose(2, 0, 1))
        assert np.array_equal(picture(data, position, "observation.depth.top", 5)[0], depth[5])
    stored = [data.source.clip(position, "observation.images.top") for position in range(len(forms))]
    assert [clip.linked for clip in stored] == [link, False, link, False, link]
    assert (stored[0].spans[:, 1].sum() < frames.nbytes) != link
    assert list(ClipReader().fetch([(clip, 2) for clip in stored[2:]])) == [jpegs[2]] * 3


@both_modes
def test_release_folders_raw_frames_among_jpegs_and_unusable_depth(tmp_path, link):
    random = np.random.default_rng(0)
    small, large = scene(random, (32, 48))[..., ::-1], scene(random, (480, 640))[..., ::-1]
    jpeg = cv2.imencode(".jpg", np.ascontiguousarray(small))[1].tobytes()
    project = Project(tmp_path, dataset="h5_ur_1rgb")
    keys = [f"benchmark1_{n}_release/h5_ur_1rgb/t/success_episodes/train/e/data/trajectory.hdf5" for n in (0, 1)]
    for key in keys:
        streams = {
            "observations/rgb_images/camera_top": [jpeg, small.tobytes(), large.tobytes()],
            "observations/depth_images/camera_top": [b"junk"] * 5,
        }
        demo.write_episode(project.data / key, {"puppet/joint_position": demo.motion(random, 3, 7)}, streams)
    project.build(link=link)
    data = project.open()
    assert data.episodes()["episode_key"].to_pylist() == keys
    assert all(is_red(picture(data, 1, "observation.images.camera_top", frame)) for frame in range(3))
    assert not data.source.layout(0).camera("observation.depth.camera_top").usable


def test_failure_data_is_read_and_stays_out_of_training(tmp_path):
    random = np.random.default_rng(0)
    project = Project(tmp_path, dataset="failure_data")
    signals = {
        "puppet/arm_joint_position": demo.motion(random, 4, 7),
        "puppet/hand_joint_position": demo.motion(random, 4, 1),
    }
    streams = {"observations/rgb_images/camera_top": [pictures.encode_jpeg(scene(random, (16, 16)))] * 4}
    demo.write_episode(project.data / "failure_data/pour/夹爪未闭合/0101/data/trajectory.hdf5", signals, streams)
    project.build()
    (row,) = project.open().episodes().to_pylist()
    assert (row["task"], row["success"], row["failure_reason"], row["default"]) == ("pour", False, "夹爪未闭合", False)
    assert project.open().statistics() == {}


def test_a_renamed_folder_or_a_task_folder_is_recognised_by_its_files(project):
    path = project.add("a")
    project.build(data=path.parents[4])
    assert project.open().episodes()["episode_key"].to_pylist() == [project.key(path)]
    shutil.move(project.data / project.dataset, project.data / "my arms")
    project.dataset = "my_arms"
    project.build()
    assert project.open().episodes()["robot"].to_pylist() == ["h5_agilex_3rgb"]


def test_the_starter_settings_for_an_unknown_layout_build_it(tmp_path):
    random = np.random.default_rng(0)
    project = Project(tmp_path, dataset="rover")
    joints, commands = random.normal(size=(2, 5, 3))
    frames = np.stack([scene(random, (16, 24)) for _ in range(5)])
    for day, name in enumerate(("day1/a.h5", "day2/a.h5")):
        write(project.data / "rover" / name, robot__joints=joints + day, robot__command=commands, eyes__left=frames)
    (found,) = inspect(str(project.data / "rover"), settings.load())
    assert "eyes/left  (5, 16, 24, 3)  uint8" in found.tree
    assert tomllib.loads(found.starter)["datasets"]["rover"]["action"] == ["robot/command"]
    project.config.write_text(found.starter + '\nstate_names = ["x", "wheel_{1..2}"]')
    (found,) = inspect(str(project.data / "rover" / "day2" / "a.h5"), project.settings())
    assert found.sample.frame_count == 5
    project.build()
    data = project.open()
    assert data.episodes()["episode_key"].to_pylist() == ["rover/day1/a.h5", "rover/day2/a.h5"]
    assert data.component_names["observation.state"] == ["x", "wheel_1", "wheel_2"]
    oracle.assert_statistics(data.statistics()["action"], [commands.astype(np.float32)] * 2)
    assert is_red(picture(data, 0, "observation.images.left"))

    project.configure('robot = "h5_frnka_1rgb"')
    project.config.write_text(project.config.read_text() + 'path = "data/rover"')
    with pytest.raises(rm.RobomindError, match="Did you mean 'h5_franka_1rgb'"):
        project.build()


def test_a_validation_fraction_never_moves_an_episode(project):
    project.configure("validation_fraction = 0.5")
    for name in "abcdef":
        project.add(name, split="", depth=False)
    project.add("given", split="train")
    project.build()
    project.add("0 first", split="")
    project.build()
    before, after = (project.open(name).episodes()["split"].to_pylist() for name in ("v1", "v2"))
    assert after[:7] == before
    assert set(before[:6]) == {"train", "val"}
    assert before[6] == "train"
    assert [by_hash(str(key), 0.1) for key in range(5000)].count("val") == pytest.approx(500, abs=60)


@pytest.mark.parametrize("rate", [7, 30, 101])
def test_the_rate_is_read_from_either_clock(rate):
    seconds = np.arange(20 * rate) / rate + 0.4
    whole = (1_744_452_000 + seconds).astype(np.int64)
    whole[10 * rate :] -= 3
    assert clock.rate(whole) == rate
    assert clock.rate((seconds * 1000).astype(np.int64)) == pytest.approx(rate, abs=0.1)


@given(
    fps=st.floats(3, 200),
    unit=st.sampled_from([1, 1e-3, 1e-6, 1e-9]),
    start=st.sampled_from([0, 3600, 2e5, 1.7e6, 9e6, 1_744_452_000]),
    seed=st.integers(0, 99),
)
def test_a_clock_in_any_unit_from_any_origin_gives_its_rate(fps, unit, start, seed):
    seconds = start + (np.arange(300) + np.random.default_rng(seed).normal(0, 0.03, 300)) / fps
    seconds[200:] += 5
    ticks = seconds if unit == 1 else (seconds / unit).astype(np.int64)
    assert clock.seconds_per_tick(ticks) == unit
    assert clock.rate(ticks) == pytest.approx(fps, rel=0.03)
    coarse = (np.floor(start + np.arange(2000) / round(fps)) / unit).round()
    assert clock.rate(coarse) == round(fps)


@pytest.mark.parametrize("ticks", [[5] * 9, [7], [np.nan] * 9])
def test_a_dead_clock_gives_no_rate(ticks):
    assert clock.rate(np.array(ticks)) is None
