"""Lag and wrapping angles are no faults, resets are, and real recordings have no false finding."""

import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from robomind_assets import demo
from robomind_assets.model.layout import ACTION, STATE, Layout, Recipe, Signal
from robomind_assets.model.records import EpisodeRow, Measurement
from robomind_assets.quality.measurements import MeasuredEpisode
from robomind_assets.quality.motion_findings import MotionChecker
from robomind_assets.quality.signal_roles import signal_roles
from robomind_assets.quality.signals import measure_signals
from robomind_assets.settings.quality import Quality
from tests import inputs
from tests.factories import SHARED, Project
from tests.test_quality import check
from tests.test_released_formats import ARCHIVE

FRAMES, WIDTH = 300, 7
RESETS = {("jump", frame, frame + 1) for frame in (39, 79, 119, 159)}
seeds = st.integers(0, 2**32)


def where(findings):
    return {(finding["kind"], finding["start_frame"], finding["end_frame"]) for finding in findings}


def check_case(root, name):
    inputs.CASES[name](root / "data" / "case")
    return check(Project(root, dataset="case"), link=True)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("wrist_wraps", [set()] * 3 + [{("jump", 49, 50)}] + [set()] * 4),
        ("rollouts_run_together", [RESETS] * 4),
        ("rollouts_in_one_episode", [RESETS]),
        ("roll_wraps_at_pi", [set()] * 5),
        ("hardware_timestamps", [set()] * 3),
        ("repeated_component_names", [set()] * 10),
    ],
)
def test_reported_inputs(tmp_path, name, expected):
    assert [where(row.findings) for row in check_case(tmp_path, name).rows] == expected


def test_a_camera_at_under_one_hertz_is_frozen(tmp_path):
    before, slow, after = (where(row.findings) for row in check_case(tmp_path, "camera_at_under_one_hertz").rows)
    assert before == after == set()
    assert slow >= {("frozen_picture", start, start + 59) for start in (0, 60, 120)}


def test_lag_is_reported_for_the_dataset_and_not_for_its_episodes(tmp_path):
    checked = check_case(tmp_path, "follower_lags_everywhere")
    assert ([row.findings for row in checked.rows], checked.lag_seconds) == ([[]] * 12, 0.9)
    again = check(Project(tmp_path, dataset="case"), link=True)
    assert (again.measured, again.lag_seconds) == (0, 0.9)


@pytest.mark.parametrize(
    ("name", "fps", "arm_joints"), [("g1_bottle_v21", 30, slice(14)), ("groot_pick_place_v2", 20, slice(22, 29))]
)
def test_real_recordings_have_no_finding(tmp_path, name, fps, arm_joints):
    if not (SHARED / "lerobot" / name).exists():
        pytest.skip("needs the shared LeRobot datasets")
    checked = check(Project(tmp_path, SHARED / "lerobot", name), link=True)
    tables = [pq.read_table(path).to_pydict() for path in (SHARED / "lerobot" / name).glob("data/*/*.parquet")]
    assert [row.findings for row in checked.rows] == [[]] * len(tables)
    episodes = [[np.array(table[key])[:, arm_joints] for key in (STATE, ACTION)] for table in tables]
    errors = [sum(np.square(state - delayed(action, lag)).sum() for state, action in episodes) for lag in range(30)]
    assert checked.lag_seconds * fps == pytest.approx(np.argmin(errors), abs=1.1)


def test_a_released_warehouse_has_its_signals_measured_again_but_not_its_pictures(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    project = Project(tmp_path)
    before = project.db.rows(Measurement)
    assert check(project).measured == len(before) == 3
    after = project.db.rows(Measurement)
    assert [(len(old.lags), len(new.lags)) for old, new in zip(before, after, strict=True)] == [(0, 28)] * 3
    assert [row.pictures_version for row in after] == [row.pictures_version for row in before]


def checked(episodes, fps=30):
    """Where the motion findings of each (state, action) are, and the lag."""
    names = tuple(f"joint_{number}" for number in range(WIDTH))
    layout = Layout(
        robot="arm",
        signals=tuple(Signal(name=key, dtype="float64", shape=(WIDTH,)) for key in (STATE, ACTION)),
        cameras=(),
        recipe=Recipe(state=(STATE,), action=(ACTION,), state_names=names, action_names=names),
    )
    measured = [
        MeasuredEpisode(
            EpisodeRow("a", frame_count=len(state), fps=fps, layout=layout.text),
            Measurement(
                "a", **measure_signals(signal_roles(layout.text, ()), {STATE: state, ACTION: action}, Quality())
            ),
        )
        for state, action in episodes
    ]
    checker = MotionChecker(measured, Quality())
    return [where(checker.findings(episode)) for episode in measured], checker.lag_seconds


def leaders(seed, count=5):
    random = np.random.default_rng(seed)
    return [demo.motion(random, FRAMES, WIDTH) for _ in range(count)]


def delayed(action, frames):
    return action[np.maximum(np.arange(len(action)) - frames, 0)]


@settings(max_examples=20)
@given(seeds, st.integers(0, 40), st.sampled_from([15, 30, 50]), st.sampled_from([1, 57.3, 1e-4]))
def test_any_lag_is_measured_and_a_fault_is_still_found_under_it(seed, lag, fps, unit):
    episodes = [(delayed(action, lag) * unit, action * unit) for action in leaders(seed)]
    assert checked(episodes, fps) == ([set()] * 5, pytest.approx(lag / fps))
    episodes[2][0][100:220, 1] += unit * np.minimum(4, 0.2 * np.r_[1:61, 60:0:-1])
    found, _ = checked(episodes, fps)
    assert [bool(findings) for findings in found] == [False, False, True, False, False]
    assert any(kind == "action_far_from_state" and start < 125 and end > 195 for kind, start, end in found[2])


def test_a_follower_with_a_top_speed_or_one_slow_joint_is_not_singled_out():
    episodes = []
    for number, action in enumerate(leaders(0, 6)):
        action[:, 0] = np.clip((np.arange(FRAMES) - 100) / 10, 0, 1) * (2 if number < 2 else 0.5)
        action[:, 1] *= 1 if number < 2 else 0.4
        state = delayed(action, 9)
        state[:, 0] = np.minimum(state[:, 0], np.maximum(np.arange(FRAMES) - 109, 0) / 14)
        state[:, 1] = delayed(action, 40)[:, 1]
        episodes.append((state, action))
    assert checked(episodes) == ([set()] * 6, pytest.approx(0.3))


def test_an_episode_that_lags_far_more_than_the_others_is_found():
    episodes = [(delayed(action, 30 if number == 3 else 2), action) for number, action in enumerate(leaders(0))]
    found, lag = checked(episodes)
    assert [{kind for kind, *_ in findings} for findings in found] == [set()] * 3 + [{"action_far_from_state"}, set()]
    assert lag == pytest.approx(2 / 30)


def test_a_delta_may_step_and_leave_the_state_but_its_spike_is_found():
    episodes = [(state + 5, np.gradient(state, axis=0)) for state in leaders(0)]
    for state, action in episodes:
        action[:, 6] = state[:, 6]  # A gripper, which is commanded by its position.
    step = np.median([np.ptp(action[:, 0]) for _, action in episodes])
    episodes[0][1][100:, 0] += step
    episodes[1][0][100:200, 6] += 2 * np.sin(np.linspace(0, np.pi, 100))
    episodes[2][1][70, 0] += 10 * step
    assert checked(episodes)[0] == [set(), set(), {("jump", 69, 71)}, set(), set()]


def test_an_action_that_is_a_velocity_has_no_lag():
    assert checked([(state, 30 * np.gradient(state, axis=0)) for state in leaders(0)]) == ([set()] * 5, None)


@given(seeds, st.sampled_from([(2 * np.pi, -np.pi), (2 * np.pi, 0), (360, -180)]), st.integers(0, 9))
def test_an_angle_that_wraps_is_no_fault_but_its_jump_is(seed, circle, lag):
    (turn, low), episodes = circle, []
    for number, action in enumerate(leaders(seed)):
        action *= turn / (2 * np.pi)
        action[:, 3] += low if number < 2 else low + turn / 2
        state = delayed(action, lag) + turn * 1e-3
        if number == 0:
            state[150:, 3] += turn / 4
        for values in (state, action):
            values[:, 3] = (values[:, 3] - low) % turn + low
        episodes.append((state, action))
    (first, *others), _ = checked(episodes)
    assert ({place for place in first if place[0] == "jump"}, others) == ({("jump", 149, 150)}, [set()] * 4)


@pytest.mark.parametrize(("width", "length"), [(4, 1), (3, np.pi)], ids=["quaternion", "rotation vector"])
def test_a_rotation_that_changes_sign_is_no_jump(width, length):
    poses = leaders(0)
    for pose in poses:
        rotation = pose[:, -width:] + 2
        pose[:, -width:] = length * rotation / np.linalg.norm(rotation, axis=1, keepdims=True)
    poses[0][100:, -width:] *= -1
    poses[1][100:, -1] *= -1
    assert checked([(pose, pose) for pose in poses])[0] == [set(), {("jump", 99, 100)}, set(), set(), set()]


def test_a_step_of_the_action_at_one_frame_of_most_episodes_is_a_handover():
    episodes = [(delayed(action, 1), action) for action in leaders(0)]
    for number, (_, action) in enumerate(episodes):
        action[:6, number] += 1.5
    episodes[4][1][70, 0] += 1.5
    assert checked(episodes)[0] == [set()] * 4 + [{("jump", 69, 71)}]
