"""Planted faults are found at their frames in any units, clean episodes have no findings, and nothing is done twice."""

import shutil

import cv2
import h5py
import numpy as np
import pytest

import robomind_assets as rm
from robomind_assets import demo
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.records import FINDING_KINDS
from robomind_assets.quality.measurements import WEIGHTS
from tests.factories import AGILEX, FRONT

STATE, FRAMES, LAST = "observation.state", 120, 119
COLOUR = "observations/rgb_images/camera_front"
TIMED = 'timestamps = "clock"\n'


def check(project, **options):
    return project.build("*episode_quality", **options)["episode_quality"]


def places(rows):
    """Where each episode's findings are, by the name of its folder."""
    return {
        row.episode_key.split("/")[-3]: {
            (f["kind"], f["stream"], f["start_frame"], f["end_frame"]) for f in row.findings
        }
        for row in rows
        if row.findings
    }


def kinds(project, **options):
    return {name: {place[0] for place in found} for name, found in places(check(project, **options).rows).items()}


def record(project, name, fault=None, frames=FRAMES, unit=1.0, instruction="pick it up", **options):
    """An episode whose leader, follower and other signals `fault` may change before they are written."""
    random = np.random.default_rng(list(name.encode()))
    signals = {"clock": np.arange(frames) / 30 + random.uniform(-0.012, 0.012, frames)}
    for side in ("left", "right"):
        leader = signals[f"master/joint_position_{side}"] = demo.motion(random, frames, 7)
        signals[f"puppet/joint_position_{side}"] = demo.following(random, leader)
        signals[f"puppet/end_effector_{side}"] = demo.motion(random, frames, 7)
        signals[f"puppet/joint_effort_{side}"] = demo.motion(random, frames, 7)
    if fault:
        fault(signals)
    signals = {key: values if key == "clock" else values * unit for key, values in signals.items()}
    if instruction:
        signals["language_raw"] = np.array([instruction], h5py.string_dtype())
    options = {"cameras": ["camera_front"], "depth": False} | options
    return project.add(name, frames=frames, signals=signals, **options)


def change(*patterns, to):
    """A fault that edits, in place, every signal whose name holds one of the patterns."""

    def fault(signals):
        for name, values in signals.items():
            if any(pattern in name for pattern in patterns):
                to(values)

    return fault


def hold(frames, at, columns=slice(None)):
    return lambda values: values.__setitem__((frames, columns), values[at, columns])


def add(where, amount):
    return lambda values: values.__setitem__(where, values[where] + amount)


def times(where, factor):
    return lambda values: values.__setitem__(where, values[where] * factor)


def repaint(path, frames, payload):
    with h5py.File(path, "r+") as file:
        for frame in frames:
            file[COLOUR][frame] = np.frombuffer(payload(frame, file[COLOUR]), np.uint8)


def replay(path, folder, frame=3):
    """A copy of an episode in which one picture differs, so that it is a recording of its own."""
    copy = shutil.copytree(path.parents[1], folder) / "data" / path.name
    repaint(copy, [frame], lambda frame, stream: stream[30])


def dark(frame, stream):
    return cv2.imencode(".jpg", np.random.default_rng(frame).integers(0, 7, (32, 48, 3), np.uint8))[1].tobytes()


def garbled(frame, stream):
    """As long as the picture was, and with both of its markers."""
    data = stream[frame].tobytes()
    return data[:-60] + b"\xff\xc4" * 29 + data[-2:]


def drift_apart(signals):
    signals["puppet/joint_position_left"][40:80, 1] += np.minimum(1.5, 0.5 * np.r_[1:21, 20:0:-1])


def park_left_arm(signals):
    change("_left", to=hold(slice(None), 0, slice(6)))(signals)
    change("end_effector_left", "effort_left", to=hold(slice(None), 0))(signals)


LEFT_STATE, RIGHT_STATE = "puppet/joint_position_left", "puppet/joint_position_right"
SIGNAL_FAULTS = {
    "stuck_pose": (
        change("end_effector_left", to=hold(slice(None), 0)),
        {("stuck_signal", "puppet/end_effector_left", 0, LAST)},
    ),
    "stuck_state": (change(RIGHT_STATE, to=hold(slice(30, 80), 30)), {("stuck_signal", RIGHT_STATE, 30, 79)}),
    "zero_arm": (change(LEFT_STATE, to=times(..., 0)), {("stuck_signal", LEFT_STATE, 0, LAST)}),
    "motionless": (change("/", to=hold(slice(None), 0)), {("stuck_signal", STATE, 0, LAST)}),
    "step": (change(LEFT_STATE, to=add(np.s_[50:, 3], 1.5)), {("jump", STATE, 49, 50)}),
    "spike": (change("master/joint_position_left", to=add(np.s_[70, 0], -1.5)), {("jump", "action", 69, 71)}),
    "first_frame": (change(LEFT_STATE, to=add(np.s_[0, 0], 2)), {("jump", STATE, 0, 1)}),
    "apart": (drift_apart, {("action_far_from_state", "action", 41, 78)}),
    "inert": (change("position_right", to=hold(slice(None), 0, 6)), {("inert_gripper", STATE, 0, LAST)}),
    "small_gripper": (change("position_left", to=times(np.s_[:, 6], 0.013)), {("gripper_scale", STATE, 0, LAST)}),
    "large_gripper": (change("position_left", to=times(np.s_[:, 6], 77)), {("gripper_scale", STATE, 0, LAST)}),
    "gap": (change("clock", to=add(np.s_[60:], 0.5)), {("timestamp_gap", "clock", 59, 60)}),
    "gap_in_motion": (change("clock", "position", to=add(np.s_[60:], 1)), {("timestamp_gap", "clock", 59, 60)}),
    "reversal": (change("clock", to=add(np.s_[90:], -0.4)), {("timestamp_reversal", "clock", 89, 90)}),
    "dead_clock": (change("clock", to=times(..., 0)), {("timestamp_stuck", "clock", 0, LAST)}),
    "clock_stops": (
        change("clock", to=lambda ticks: ticks[70:].fill(ticks[70])),
        {("timestamp_stuck", "clock", 70, LAST)},
    ),
    "waits": (change("position", to=hold(slice(45), 45)), {("idle_head", None, 0, 44)}),
    "lingers": (change("position", to=hold(slice(80, None), 80)), {("idle_tail", None, 81, LAST)}),
}


@pytest.mark.parametrize(("unit", "link"), [(1, False), (57.3, True), (1e-4, False)], ids=["rad", "degrees", "tiny"])
def test_each_planted_fault_is_found_at_its_frames_and_nothing_else(project, unit, link):
    project.configure(TIMED)
    expected = {name: found for name, (_, found) in SIGNAL_FAULTS.items()}
    paths = {name: record(project, name, fault, unit=unit) for name, (fault, _) in SIGNAL_FAULTS.items()}
    repaint(paths["waits"], range(46), lambda frame, stream: stream[0])  # As a simulator draws a robot at rest.
    clean = [record(project, f"clean_{number}", frames=100 + 10 * number, unit=unit) for number in range(4)]
    record(project, "parked", park_left_arm, unit=unit)
    repaint(record(project, "frozen", unit=unit), range(20, 50), lambda frame, stream: stream[20])
    repaint(record(project, "black", unit=unit), [*range(33, 91), LAST], dark)
    repaint(record(project, "broken", unit=unit), (7, 8), lambda frame, stream: b"\xff\xd8\xff\xda\0\xff\xd9")
    record(project, "short", frames=20, unit=unit)
    record(project, "mute", instruction=None, unit=unit)
    replay(clean[0], clean[0].parents[2] / "copy")
    replay(clean[1], clean[1].parents[3] / "val" / "leak")
    expected |= {
        "frozen": {("frozen_picture", FRONT, 20, 49)},
        "black": {("black_picture", FRONT, 33, 90), ("black_picture", FRONT, LAST, LAST)},
        "broken": {("undecodable_picture", FRONT, 7, 8)},
        "short": {("outlying_length", None, 0, 19)},
        "mute": {("missing_instruction", None, 0, LAST)},
        "copy": {("duplicate", None, 0, 99)},
        "leak": {("duplicate", None, 0, 109), ("split_leak", None, 0, 109)},
    }
    rows = check(project, link=link).rows
    assert places(rows) == expected
    assert {place[0] for found in expected.values() for place in found} == set(FINDING_KINDS) - {"near_duplicate"}
    assert all(0 < each["severity"] <= 1 for row in rows for each in row.findings)
    (step,) = next(row.findings for row in rows if "/step/" in row.episode_key)
    assert step["value"] == pytest.approx(1.5 * unit, rel=0.08)
    assert step["message"].startswith(f"left_joint_3 of the state jumps by {step['value']:.3g}")


def test_every_kind_has_a_weight_and_one_dagster_check():
    assert sorted(FINDING_KINDS) == sorted(WEIGHTS)


def test_the_demo_has_its_four_faults_and_dagster_warns_of_them(project, demo_folder):
    import dagster as dg

    from robomind_assets.defs.resources import Robomind

    shutil.copytree(demo_folder / "robomind-demo/data", project.data)
    resource = Robomind(data=str(project.data), warehouse=str(project.warehouse), config=str(project.config), workers=2)
    result = dg.materialize_to_memory(
        rm.definitions().assets, resources={"robomind": resource}, partition_key=AGILEX, selection="*episode_quality"
    )
    assert places(check(project).rows) == {
        "2024_10_08-000002": {("idle_head", None, 0, 29)},
        "2024_10_08-000004": {("jump", STATE, 39, 40)},
        "2024_10_08-000006": {("frozen_picture", "observation.images.camera_left_wrist", 20, 69)},
        "2024_10_08-000007": {("black_picture", FRONT, 60, 79)},
    }
    checks = [each for each in result.get_asset_check_evaluations() if each.asset_key.path == ["episode_quality"]]
    failed = {each.check_name: each.metadata["count"].value for each in checks if not each.passed}
    assert failed == {"signals_sound": 1, "pictures_sound": 2, "timing_sound": 1}
    (materialized,) = result.asset_materializations_for_node("episode_quality")
    assert materialized.metadata["state_lag_seconds"].value == pytest.approx(1 / 30, abs=1e-3)


def test_only_what_changed_is_measured_again(project):
    paths = [record(project, name, frames=40) for name in "abc"]
    assert check(project).measured == 3
    files = project.files()
    assert check(project).measured == 0
    assert project.files() == files

    record(project, "d", frames=40)
    assert check(project).measured == 1
    repaint(paths[0], range(10, 20), lambda frame, stream: stream[10])
    checked = check(project)
    assert (checked.measured, places(checked.rows)) == (1, {})

    project.configure("quality.frozen_seconds = 0.3")
    checked = check(project)
    assert (checked.measured, places(checked.rows)) == (0, {"a": {("frozen_picture", FRONT, 10, 19)}})
    project.configure('quality = { frozen_seconds = 0.3, ignore = "frozen_picture" }')
    assert kinds(project) == {}
    for setting in ('colour_order = "bgr"', 'action = "next_state"', "quality.idle_travel = 0.2"):
        project.configure(setting)
        assert check(project).measured == 4

    paths[1].unlink()
    assert len(check(project, prune=True).rows) == 3


def test_pictures_that_are_away_are_measured_when_they_return(project):
    path = record(project, "a", SIGNAL_FAULTS["step"][0])
    repaint(path, range(5), dark)
    record(project, "b")
    project.build("*frames", link=True)
    away = path.rename(project.root / "away")
    checked = check(project)
    assert (checked.unread, places(checked.rows)) == ([project.key(path)], {"a": {("jump", STATE, 49, 50)}})
    files = project.files()
    assert check(project).unread
    assert project.files() == files
    away.rename(path)
    assert kinds(project) == {"a": {"jump", "black_picture"}}


def test_decoding_everything_finds_what_sampling_misses(project):
    path = record(project, "a")
    with h5py.File(path) as file:
        ordinary = np.argsort([len(each) for each in file[COLOUR]])[30]
    repaint(path, [ordinary], garbled)
    assert kinds(project) == {}
    project.configure("quality.decode_all = true")
    assert places(check(project).rows) == {"a": {("undecodable_picture", FRONT, ordinary, ordinary)}}


def test_copies_and_instructions_follow_the_curation_rules(project):
    first = record(project, "a", frames=40, instruction=None)
    for frame, name in enumerate("bc"):
        replay(first, first.parents[2] / name, frame)
    mute = {"missing_instruction"}
    assert kinds(project) == {"a": mute, "b": {"duplicate", *mute}, "c": {"duplicate", *mute}}

    rules = '[datasets.h5_agilex_3rgb.curation]\ninstruction = { "*" = "go" }\nsplit = { "*/c/*" = "val" }\n'
    project.configure(rules)
    assert kinds(project) == {"b": {"duplicate"}, "c": {"duplicate", "split_leak"}}

    project.configure(f'{rules}exclude = "*/a/*"\nexclude_findings = ["duplicate", "split_leak"]')
    project.build()
    assert [each is None for each in project.open().episodes()["excluded"].to_pylist()] == [False, True, False]


def test_the_same_motion_under_other_pictures_is_a_lesser_duplicate(project):
    first = record(project, "a", frames=40)
    with h5py.File(shutil.copytree(first.parents[1], first.parents[2] / "b") / "data" / first.name, "r+") as file:
        file["puppet/joint_effort_left"][0, 0] += 1
    replay(first, first.parents[2] / "c")
    (whole,), (partial,) = (row.findings for row in check(project).rows[1:])
    assert whole["severity"] > partial["severity"]
    assert "not the picture files" in partial["message"]


def test_what_most_episodes_do_is_no_fault(project):
    def habits(signals):
        signals[LEFT_STATE][:, 0] = signals["master/joint_position_left"][:, 0] = np.arange(FRAMES) // 25 % 2
        signals["master/joint_position_right"][:] = np.gradient(signals[RIGHT_STATE], axis=0)
        signals["puppet/joint_effort_left"][:] = 0

    for name in "abc":
        record(project, name, habits)
        record(project, f"push_{name}", lambda each: [habits(each), SIGNAL_FAULTS["inert"][0](each)], task="push")
    assert kinds(project) == {}


def test_a_pose_is_stuck_even_if_it_is_in_every_episode(project):
    record(project, "a", SIGNAL_FAULTS["stuck_pose"][0])
    assert kinds(project) == {"a": {"stuck_signal"}}


def test_a_robot_that_drives_is_not_idle(project):
    def drive(signals):
        SIGNAL_FAULTS["waits"][0](signals)
        signals["chassis_pose"] = np.outer(np.minimum(np.arange(FRAMES), 40), [0.1, 0.0, 0.01])

    project.configure('streams = ["chassis_pose", "*/joint_position*"]')
    record(project, "a", drive)
    assert kinds(project) == {}


def test_grippers_can_be_named(project):
    for name in "abc":
        record(project, name)
    record(project, "d", change("position_left", to=hold(slice(None), 0, 2)))
    assert kinds(project) == {}
    project.configure('quality.grippers = "*_joint_2"')
    assert kinds(project) == {"d": {"inert_gripper"}}


def test_odd_episodes_are_taken_in_stride(project):
    project.configure(TIMED)
    for frames in (1, 2, 3, 8):
        record(project, f"of_{frames}", frames=frames)
    record(project, "nan", change("end_effector", "clock", to=add(np.s_[7], np.nan)))
    repaint(record(project, "inf", change("effort", to=add(np.s_[7], np.inf))), [0], dark)
    checked = check(project)
    assert (len(checked.rows), places(checked.rows)) == (6, {"inf": {("black_picture", FRONT, 0, 0)}})

    project.configure(f'{TIMED}action = "puppet/joint_effort_left"')
    checked = check(project)
    assert (checked.measured, places(checked.rows)["inf"]) == (6, {("black_picture", FRONT, 0, 0)})


@pytest.mark.parametrize(
    ("setting", "message"),
    [('ignore = "jumps"', "did you mean 'jump'"), ("jump_travel = 0.01", "quality.jump_travel"), ("idle = 1", "idle")],
)
def test_a_wrong_threshold_stops_the_build(project, setting, message):
    record(project, "a", frames=2)
    project.configure(f"quality.{setting}")
    with pytest.raises(RobomindError, match=message):
        rm.build(project.data, project.warehouse, config=project.config)
