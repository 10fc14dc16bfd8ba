"""Many episodes in one HDF5 file, RoboTwin, `failure_data`, and HDF5 streams with clocks."""

import json

import h5py
import numpy as np
import pytest

from robomind_assets import demo, formats, settings
from robomind_assets.formats.inspection import inspect
from robomind_assets.model.errors import RobomindError
from tests import inputs
from tests.factories import Project
from tests.inputs import codes, motion, picture
from tests.sources import read_all, read_one, shown_codes

ROBOSUITE = {"env_name": "Lift", "type": 1, "env_kwargs": {"control_freq": 20, "controller": {"type": "OSC_POSE"}}}


def robomimic(path, numbers, rewarded=lambda number: True):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "a") as h5:
        h5.require_group("data").attrs["env_args"] = json.dumps(ROBOSUITE)
        for number in numbers:
            shown, group = codes(number, 6 + number % 3), h5.create_group(f"data/demo_{number}")
            values = motion(number, shown).astype(float)
            group["actions"], group["states"] = np.hstack([values, values[:, :1]]), values
            group["rewards"] = np.arange(len(shown)) == (5 if rewarded(number) else -1)
            for when in ("obs", "next_obs"):
                group[f"{when}/robot0_eef_pos"], group[f"{when}/robot0_eef_quat"] = values[:, :3], values[:, :4]
                group[f"{when}/robot0_gripper_qpos"] = values[:, 4:]
                pixels = np.stack([picture(code) for code in shown])
                group.create_dataset(f"{when}/agentview_image", data=pixels, compression="gzip")
    return path


def test_robomimic_builds_without_settings_and_added_demos_alone_are_stored(tmp_path):
    project = Project(tmp_path, dataset="lift_ph")
    path = robomimic(project.data / "lift/ph/image.hdf5", [0, 1, 2, 10], rewarded=lambda number: number != 1)
    cloud = np.arange(2**20 + 2.0).reshape(-1, 2)  # So large that it is spread over the episode's rows.
    with h5py.File(path, "a") as h5:
        h5["data/demo_1/cloud"] = h5["data/demo_10/cloud"] = cloud
        h5["mask/train"], h5["mask/valid"] = [b"demo_0", b"demo_1", b"demo_10"], [b"demo_2"]
    assert formats.dataset_names(settings.load(data=project.data)) == ["lift_ph"]
    ingested = project.build(link=True)["frames"]
    assert (ingested.stored, ingested.linked) == (4, 0)
    robomimic(path, [3, 11])
    assert project.build()["frames"].stored == 2
    data = project.open()
    rows = data.episodes().to_pylist()
    assert [row["episode_key"] for row in rows] == [f"lift/ph/image.hdf5/demo_{n}" for n in (0, 1, 2, 10, 3, 11)]
    assert [row["split"] for row in rows] == ["train", "train", "val", "train", "train", "train"]
    assert [row["success"] for row in rows] == [True, False, True, True, True, True]
    assert {(row["task"], row["fps"], row["fps_assumed"]) for row in rows} == {("Lift", 20, False)}
    assert all(np.array_equal(data.episode_arrays(index)["cloud"], cloud) for index in (1, 3))
    assert data.component_names["action"][-1] == "gripper"
    with h5py.File(path) as h5:
        for row in rows:
            episode, group = data.episode(row["episode_key"]), h5["data"][row["episode_key"].rpartition("/")[2]]
            assert np.array_equal(episode["action"], np.float32(group["actions"]))
            assert np.array_equal(episode["observation.state"][:, -2:], np.float32(group["obs/robot0_gripper_qpos"]))
            assert np.array_equal(episode["observation.images.agentview"][:], group["obs/agentview_image"])


@pytest.mark.parametrize(
    ("convention", "keys", "turned"), [("opengl", {}, 1), ("opencv", {}, 0), ("opengl", {"upside_down": False}, 0)]
)
def test_libero_has_its_instruction_and_upright_pictures(tmp_path, convention, keys, turned):
    shown = codes(1, 4)
    pixels = np.stack([picture(code)[::-1] for code in shown])
    with h5py.File(tmp_path / "open_the_drawer_demo.hdf5", "w") as h5:
        h5["data/demo_0/obs/agentview_rgb"], h5["data/demo_0/actions"] = pixels, motion(0, shown)
        h5["data/demo_0/obs/ee_states"], h5["data/demo_0/obs/gripper_states"] = motion(1, shown), np.ones((4, 2))
        h5["data"].attrs["problem_info"] = json.dumps({"language_instruction": "open the drawer"})
        h5["data"].attrs["macros_image_convention"] = convention
    episode = read_one(tmp_path, **keys)
    assert (episode.instruction, episode.labels.task) == ("open the drawer", "open_the_drawer")
    assert episode.state.shape == (4, 8)
    assert np.array_equal(episode.pixels("agentview"), pixels[:, ::-1] if turned else pixels)


def test_isaac_lab_has_its_rate_outcomes_and_nested_states(tmp_path):
    with h5py.File(tmp_path / "stack.hdf5", "w") as h5:
        for number, success in enumerate([True, False]):
            group, values = h5.create_group(f"data/demo_{number}"), motion(number, range(5))
            group.attrs["success"] = success
            group["actions"] = group["states/articulation/robot/joint_position"] = values
            group["initial_state/articulation/robot/joint_position"] = values[:1]
            group["obs/table_cam"] = np.full((5, 8, 8, 4), (200, 0, 9, 255), np.uint8)
            group["obs/table_cam_depth"] = np.full((5, 8, 8, 1), 1.25, np.float32)
        h5.create_group("data/demo_2")
        h5["data"].attrs["env_args"] = json.dumps({"type": 2, "sim_args": {"dt": 0.01, "decimation": 5}})
    first, second, aborted = read_all(tmp_path).values()
    assert (first.labels.success, second.labels.success, first.fps, first.layout.robot) == (
        True,
        False,
        20,
        "isaac_lab",
    )
    assert np.array_equal(second.state, values)
    assert np.array_equal(second.arrays["initial_state/articulation/robot/joint_position"], values[:1])
    assert first.pixels("table_cam")[0][0, 0].tolist() == [200, 0, 9]
    assert first.pixels("table_cam_depth")[0][0, 0] == 1250
    assert "demo_2 has no actions" in aborted


def test_inspect_finds_the_demos_or_names_the_setting_if_their_file_is_called_like_an_episode(tmp_path):
    inputs.many_demos_in_one_file(folder := tmp_path / "lift")
    (found,) = inspect(str(folder), settings.load())
    assert (found.episodes, found.sample.frame_count, found.sample.colours_problem) == (5, 50, None)
    (folder / "demos.hdf5").rename(folder / "episode_0.hdf5")
    (found,) = inspect(str(folder), settings.load())
    assert (found.starter, 'Set `format = "demos"` under [datasets.lift]' in found.problem) == (None, True)
    (found,) = inspect(str(folder), settings.load(datasets={"lift": {"format": "demos"}}))
    assert found.episodes == 5


def test_bad_files_and_bad_demos_are_rejected_by_name(tmp_path):
    whole = robomimic(tmp_path / "a.hdf5", range(4)).read_bytes()
    (tmp_path / "cut.hdf5").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "empty.hdf5").touch()
    (tmp_path / "text.hdf5").write_text("no HDF5 at all")
    with h5py.File(tmp_path / "a.hdf5", "a") as h5:
        h5["data/demo_1/actions"][2, 0] = np.nan
        del h5["data/demo_2/obs/agentview_image"]
        h5["data/demo_2/obs/agentview_image"] = np.stack([picture(0)] * 3)
        h5["data/demo_3"].create_dataset("obs/huge", (10**12, 8), "f8", chunks=(1, 8))
    found = read_all(tmp_path)
    assert found.pop("a.hdf5/demo_0").frame_count == 6
    causes = ["NaN at frame 2", "differ in length", "claims to have", "cut short", "empty", "not valid HDF5"]
    assert list(found) == [*(f"a.hdf5/demo_{n}" for n in (1, 2, 3)), "cut.hdf5", "empty.hdf5", "text.hdf5"]
    assert all(cause in reason for cause, reason in zip(causes, found.values(), strict=True)), found


def test_a_camera_behind_a_link_is_read_and_one_that_cannot_be_read_is_an_error(tmp_path):
    camera = "obs/agentview_image"
    with h5py.File(robomimic(tmp_path / "a.hdf5", range(6)), "a") as h5, h5py.File(tmp_path / "part.bin", "w") as part:
        for number in range(6):
            h5.move(f"data/demo_{number}/{camera}", f"moved/{number}")
        h5.copy("moved/1", part, "pixels")
        places = [
            h5py.SoftLink("/moved/0"),
            h5py.ExternalLink("part.bin", "pixels"),
            h5[f"data/demo_2/next_{camera}"],
            h5["moved/3"],
            h5py.ExternalLink("gone.bin", "pixels"),
            np.float32(h5["moved/5"]) / 255,
        ]
        for number, place in enumerate(places):
            h5[f"data/demo_{number}/{camera}"] = place
        h5["data/demo_3/notes"] = h5py.SoftLink("/gone")
    *read, dangling, floats = read_all(tmp_path).values()
    assert [shown_codes(each.pixels("agentview")) for each in read] == [codes(n, 6 + n % 3) for n in range(4)]
    assert f"{camera} is a link to pixels in gone.bin, which is missing" in dangling
    assert "float32 pixels, which is not read" in floats
    assert [each.payloads for each in read_all(tmp_path, ignore=camera).values()] == [{}] * 6


def test_a_demo_whose_pictures_alone_changed_is_stored_again(tmp_path):
    project = Project(tmp_path, dataset="lift")
    path = robomimic(project.data / "lift/a.hdf5", range(2))
    project.build(workers=1)
    with h5py.File(path, "a") as h5:
        h5["data/demo_1/obs/agentview_image"][0] = picture(77)
    assert project.build(workers=1)["frames"].stored == 1
    assert shown_codes(project.open().episode(1)["observation.images.agentview"][:2]) == [77, 257]


def test_other_formats_beside_a_dataset_leave_it_as_it_was(project):
    episode = project.add("a")
    inputs.rdt_instruction(project.data / "cups")
    before = formats.raw_files(project.settings(), "cups")
    assert len(before) == 3
    for folder in (project.data / "cups", project.data / "logs", episode.parent):
        folder.mkdir(exist_ok=True)
        (folder / "calibration.bag").write_bytes(b"#ROSBAG V2.0\n")
    robomimic(project.data / "cups/a_simulation.hdf5", [0])
    assert formats.dataset_names(project.settings()) == ["cups", project.dataset]
    assert formats.raw_files(project.settings(), "cups") == before
    project.configure("[datasets.logs]")
    assert formats.dataset_names(project.settings()) == ["cups", project.dataset, "logs"]


def test_robotwin_is_built_in(tmp_path):
    project = Project(tmp_path, dataset="demo_clean")
    folder = project.data / "stack_blocks/demo_clean"
    inputs.robotwin_raw(folder)
    (folder / "instructions").mkdir()
    (folder / "instructions/episode1.json").write_text(json.dumps({"seen": ["Stack them."], "unseen": ["Pile."]}))
    project.build()
    data = project.open()
    labels = data.episodes().select(["task", "instruction"]).to_pydict()
    assert labels == {"task": ["stack_blocks"] * 2, "instruction": [None, "Stack them."]}
    with h5py.File(folder / "data/episode1.hdf5") as h5:
        assert np.array_equal(data.episode(1)["action"][:-1], np.float32(h5["joint_action/vector"][1:]))
    assert shown_codes(data.episode(1)["observation.images.head_camera"][:]) == codes(1, 60)
    assert data.source.layout(0).cameras[0].colour_order == "rgb"
    described = read_all(folder, state="joint_action/vector", action="next_state", cameras="observation/*/rgb")
    assert "observation_head_camera_rgb" in described["data/episode0.hdf5"].payloads


def test_failure_data_is_a_dataset_for_each_robot(tmp_path):
    project, random = Project(tmp_path, dataset="failure_data_arm6_hand1"), np.random.default_rng(0)
    streams = {"observations/rgb_images/camera_top": [inputs.jpeg(picture(0))] * 4}

    def add(name, arm, hand):
        widths = {"puppet/arm_joint_position": arm, "puppet/hand_joint_position": hand}
        signals = {path: demo.motion(random, 4, width) for path, width in widths.items()}
        return demo.write_episode(
            project.data / f"failure_data/pour/slip/{name}/data/trajectory.hdf5", signals, streams
        )

    add("a", 7, 1), add("b", 6, 1), add("c", 14, 12), add("d", 7, 1), add("e", 7, 1).write_bytes(b"")
    found = {each.dataset: each.episodes for each in inspect(str(project.data), settings.load())}
    assert found == {"failure_data_arm14_hand12": 1, "failure_data_arm6_hand1": 1, "failure_data_arm7_hand1": 3}
    project.build()
    assert project.open().episodes()["failure_reason"].to_pylist() == ["slip"]
    project.configure("[datasets.failure_data]")
    assert len(formats.raw_files(project.settings(), "failure_data")) == 5


def test_hdf5_streams_with_clocks_are_aligned_by_time(tmp_path):
    arm, shots = np.arange(200) / 100, 0.2 + np.arange(15) / 10
    with h5py.File(tmp_path / "take.h5", "w") as h5:
        h5["arm/joints"], h5["arm/time"] = np.column_stack([arm, 2 * arm]), np.int64(1.7e12 + (arm * 1000).round())
        h5["eyes/front"], h5["eyes/time"] = np.stack([picture(code) for code in range(15)]), 1.7e9 + shots + 0.004
    keys = {"state": "arm/joints", "action": "next_state", "align": "interpolate"}
    episode = read_one(tmp_path, **keys, clocks={"arm/*": "arm/time", "eyes/*": "eyes/time"})
    assert (episode.fps, shown_codes(episode.pixels("front"))) == (10, list(range(15)))
    assert np.allclose(episode.state[:, 0], shots + 0.004, atol=1e-5)
    assert len(episode.arrays["full_rate/arm/joints"]) == 200
    assert "not as many finite times" in read_one(tmp_path, **keys, clocks={"*": "arm/time"})
    with pytest.raises(RobomindError, match="needs their `clocks`"):
        read_one(tmp_path, **keys)
    with h5py.File(tmp_path / "take.h5", "a") as h5:
        h5["eyes/side"] = h5py.SoftLink("/gone")
    assert "eyes/side is a link to" in read_one(tmp_path, **keys, clocks={"arm/*": "arm/time", "eyes/*": "eyes/time"})
