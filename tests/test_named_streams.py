"""A camera or an instruction that the settings name and no episode has is an error, in every format."""

import h5py
import pytest

import robomind_assets as rm
from tests.factories import CAMERAS, Project
from tests.test_demos import robomimic

FRONT, WRIST = (f"observations/rgb_images/{camera}" for camera in CAMERAS)


def assert_refused(project, table, message):
    project.configure(table)
    with pytest.raises(rm.RobomindError, match=message):
        project.build()
    assert project.db.table("frames") is None


def test_a_misspelt_name_stops_the_build_before_a_picture_is_stored(project):
    project.add("a"), project.add("one camera", cameras=CAMERAS[:1]), project.add("b")
    assert_refused(project, f'cameras = ["{FRONT}", "{WRIST}t"]', f"{WRIST}t, which `cameras`.*Did you mean {WRIST}\\?")
    assert_refused(project, 'depth = ["observations/depth/camera_front"]', "which `depth` names")
    assert_refused(project, 'instruction = "prompt"', "has text at prompt, which `instruction` names")

    project.configure(f'cameras = ["{FRONT}", "/{WRIST}", "later/*"]')
    assert project.build()["frames"].stored == 3


def test_one_demo_with_the_instruction_is_enough(tmp_path):
    project = Project(tmp_path, dataset="lift")
    path = robomimic(project.data / "lift/demos.hdf5", [0, 1])
    with h5py.File(path, "a") as file:
        file["data/demo_1/goal"] = "lift it"
    assert_refused(project, 'instruction = "gaol"', "has text at gaol")
    assert_refused(project, 'cameras = ["agentview", "eye_in_hand"]', "has pictures at eye_in_hand")

    project.configure('instruction = "goal"\ncameras = "obs/agentview_image"')
    project.build()
    assert project.open().episodes()["instruction"].to_pylist() == [None, "lift it"]


def test_a_bags_camera_goes_by_its_topic_or_its_short_name(tmp_path):
    pytest.importorskip("rosbags")
    from tests import bags

    project = Project(tmp_path, dataset="bags")
    bags.ordinary("mcap", frames=6).write(project.data / "bags/take")
    assert_refused(project, 'cameras = ["front", "wirst"]', "has pictures at wirst")
    assert_refused(project, 'instruction = "/instructions"', r"Did you mean instruction\?")

    project.configure(f'cameras = ["front", "{bags.WRIST}"]\ninstruction = "/instruction"')
    project.build()
    assert project.open().episodes()["instruction"].to_pylist() == ["Lift the cup."]
