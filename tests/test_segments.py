"""Nothing that training sees comes from beyond a trim or a gap in the clock."""

from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robomind_assets.dataset.segments import Segments
from robomind_assets.pipeline.lerobot_export import export_lerobot
from tests import faults, inputs, oracle
from tests.factories import Project
from tests.lerobot_checks import lerobot_warnings
from tests.lerobot_data import lerobot

pytestmark = lerobot_warnings

# Episode 0 is trimmed, 1 loses frames twice, 2 is whole, and 3 loses frames only where it is trimmed anyway.
GAPS = {0: [], 1: [12, 25], 2: [], 3: [30]}
TRIMS = '[datasets.cubes.curation.trim]\n"*/episode_000000" = [3, 15]\n"*/episode_000003" = [0, 30]'
SEGMENTS = [(0, 3, 15), (1, 0, 12), (1, 12, 25), (1, 25, 40), (2, 0, 40), (3, 0, 30)]
STATES = [inputs.motion(number, inputs.codes(number, 40))[start:stop] for number, start, stop in SEGMENTS]
ACTIONS = [np.concatenate([states[1:], states[-1:]]) for states in STATES]
CHUNKS = [each[np.minimum(frame + np.arange(3), len(each) - 1)] for each in ACTIONS for frame in range(len(each))]
PADS = [frame + np.arange(3) >= len(each) for each in ACTIONS for frame in range(len(each))]
DELTAS = {"action": [0, 1 / 30, 2 / 30]}


def cubes(root):
    project = Project(root, dataset="cubes")
    clocks = {number: (np.arange(40) + 20 * np.searchsorted(gaps, range(40), "right")) for number, gaps in GAPS.items()}
    inputs.lerobot(project.data / "cubes", [inputs.episode(n, timestamp=ticks / 30) for n, ticks in clocks.items()])
    project.configure(f'action = "next_state"\n{TRIMS}')
    return project


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = cubes(tmp_path_factory.mktemp("segments"))
    project.build()
    return project


def assert_chunks(dataset):
    items = [dataset[index] for index in range(len(dataset))]
    np.testing.assert_array_equal([item["observation.state"] for item in items], np.concatenate(STATES))
    np.testing.assert_array_equal([item["action"] for item in items], CHUNKS)
    np.testing.assert_array_equal([item["action_is_pad"] for item in items], PADS)
    return items


def test_statistics_are_of_the_held_actions_and_verify(built):
    oracle.assert_statistics(built.open().statistics()["action"], ACTIONS)
    oracle.assert_statistics(built.open().statistics()["observation.state"], STATES)
    assert faults.verify(built).problems == []


def test_windows_and_lerobots_items(built, caplog):
    pytest.importorskip("torch")
    data = built.open()
    np.testing.assert_array_equal(
        next(iter(data.windows(columns=["action"]).loader(999)))["action"], np.vstack(ACTIONS)
    )
    assert_chunks(data.windows(cameras=[], offsets={"action": range(3)}, tail="pad"))
    items = assert_chunks(data.lerobot(delta_timestamps=DELTAS, return_uint8=True))
    assert all(inputs.read_code(item[inputs.CAM]) == item["observation.state"][-1] for item in items)
    assert [item["frame_index"] for item in items] == [frame for each in STATES for frame in range(len(each))]
    np.testing.assert_allclose([item["timestamp"] - item["frame_index"] / 30 for item in items], 0, atol=1e-5)
    assert "1 episodes have gaps" in caplog.text


def test_an_export_has_an_episode_for_each_segment(built, tmp_path):
    with built.run() as run:
        export_lerobot(run, None, str(tmp_path / "out"), image_size="8x8")
    assert pq.read_table(tmp_path / "out/data")["action"].to_pylist() == np.vstack(ACTIONS).tolist()
    listed = pq.read_table(tmp_path / "out/meta/episodes").to_pylist()
    assert [(int(each["episode_key"][-1]), each["start_frame"], each["length"]) for each in listed] == [
        (number, start, stop - start) for number, start, stop in SEGMENTS
    ]
    assert [each["stats/action/max"] for each in listed] == [each.max(axis=0).tolist() for each in ACTIONS]
    with lerobot() as LeRobotDataset:
        assert_chunks(LeRobotDataset("test/out", root=tmp_path / "out", delta_timestamps=DELTAS))
        assert_chunks(LeRobotDataset("test/root", root=built.open().lerobot_root(), delta_timestamps=DELTAS))


def test_statistics_that_were_published_without_holding_verify_and_are_replaced(tmp_path, monkeypatch):
    project, of_table = cubes(tmp_path), Segments.of_table
    with monkeypatch.context() as earlier:
        earlier.setattr(Segments, "of_table", lambda table: replace(of_table(table), held=np.zeros(0, np.int64)))
        project.build()
    results = project.build()
    assert (results["frames"].stored, results["release"].release.name) == (0, "v2")
    assert project.open("v1").statistics()["action"]["max"][-1] == ACTIONS[-1][-1, -1] + 1
    oracle.assert_statistics(project.open("v2").statistics()["action"], ACTIONS)
    assert faults.verify(project).problems == []


def test_verify_finds_statistics_that_should_be_of_held_actions_and_are_not(tmp_path, monkeypatch):
    project = cubes(tmp_path)
    with monkeypatch.context() as faulty:
        faulty.setattr(Segments, "canonical", lambda self, key, rows, stored: stored(key)[rows])
        project.build()
    assert [each.cause for each in faults.verify(project).problems] == ["The statistics are not those of the frames."]


@given(st.lists(st.tuples(st.lists(st.integers(0, 8), min_size=2, unique=True), st.booleans()), max_size=4))
def test_segments_equal_a_walk_over_the_frames(built, drawn):
    sample, episodes, expected, held = built.open().source.rows()[0], [], [], []
    for position, ((first, second, *gaps), next_state) in enumerate(drawn):
        start, stop = sorted((first, second))
        findings = [{"kind": kind, "end_frame": frame} for frame in gaps for kind in ("timestamp_gap", "jump")]
        findings.append({"kind": "jump", "end_frame": 4})
        layout = sample.streams.but(recipe=sample.streams.recipe.but(next_state=next_state)).text
        episodes.append(
            replace(sample, frame_count=8, start_frame=start, stop_frame=stop, findings=findings, layout=layout)
        )
        for frame in range(start, stop):
            if frame == start or frame in gaps:
                expected.append([position, 8 * position + frame, None])
            expected[-1][2] = 8 * position + frame + 1
            if next_state and frame < 7 and frame + 1 in (stop, *gaps):
                held.append(8 * position + frame)
    segments = Segments.of(episodes)
    assert np.column_stack([segments.positions, segments.starts, segments.stops]).tolist() == expected
    assert segments.held.tolist() == held
