"""Row-id updates lose nothing, and leave nothing behind when they fail."""

import numpy as np
import pyarrow as pa
import pytest

import robomind_assets as rm
from robomind_assets.lake.frames import Frames
from robomind_assets.lake.write.updates import ConflictingUpdate, Updater
from tests import oracle
from tests.test_building import read_frames


def actions(*values):
    return {"action": pa.array([[value] * 14 for value in values], pa.list_(pa.float32()))}


@pytest.fixture
def table(project):
    """The open run, and the one file group that holds both episodes."""
    project.paths = [project.add("a"), project.add("b")]
    project.build()
    with project.run() as run:
        (group,) = Frames.open(run.db).groups(run.stored_episodes())
        yield run, group


def test_two_batches_for_different_rows_of_one_file_both_land(project, table):
    run, group = table
    updater = Updater(group)
    updater.add(np.array([20, 1]), actions(20.5, 1.5))
    updater.add(np.array([7]), actions(7.5))
    updater.add(np.array([3]), {"frame_index": pa.array([3], pa.int32())})
    with run.committer() as committer:
        committer.record([], updater.stage())
    expected = np.concatenate([oracle.action(path) for path in project.paths])
    assert np.array_equal(read_frames(project, "v1")["action"].to_pylist(), expected)
    expected[[1, 7, 20]] = [[1.5], [7.5], [20.5]]
    assert np.array_equal(read_frames(project)["action"].to_pylist(), expected)


def test_two_values_for_one_cell_are_refused(project, table):
    before, updater = project.files(), Updater(table[1])
    updater.add(np.array([1, 2]), actions(1, 2))
    updater.add(np.array([2]), actions(3))
    with pytest.raises(ConflictingUpdate, match="row 2 of action"):
        updater.stage()
    assert project.files() == before


def test_two_updaters_on_one_file_cannot_share_a_commit(project, table):
    (run, group), before = table, project.files()
    first, second = Updater(group), Updater(group)
    first.add(np.array([1]), actions(1))
    second.add(np.array([2]), actions(2))
    with pytest.raises(ConflictingUpdate, match="Two updates of action"), run.committer() as committer:
        committer.record([], first.stage() + second.stage())
    assert project.files() == before


def test_a_failure_removes_what_was_staged_before_it(project, table):
    before, updater = project.files(), Updater(table[1])
    updater.add(np.array([1]), actions(1))
    updater.add(np.array([2]), {"frame_index": pa.array(["not a number"])})
    with pytest.raises(pa.ArrowException):
        updater.stage()
    assert project.files() == before


def test_unknown_columns_and_foreign_rows_are_refused(table):
    with pytest.raises(rm.RobomindError, match="Did you mean 'action'"):
        Updater(table[1]).add(np.array([1]), {"acton": pa.array([1])})
    with pytest.raises(ValueError, match="Row 24 is not in the group"):
        Updater(table[1]).add(np.array([24]), actions(1))
