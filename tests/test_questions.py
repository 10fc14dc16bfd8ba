"""Everyday questions, answered without torch, and held against the source files."""

import base64
import io
import json
import re
import shutil
import subprocess
import sys

import av
import cv2
import h5py
import numpy as np
import pytest
from typer.testing import CliRunner

import robomind_assets as rm
from robomind_assets.cli import app
from robomind_assets.dataset import sql
from tests.factories import AGILEX, FRONT, Project, is_red

LENGTHS = {"a": 12, "b": 15, "c": 9, "d": 10}
# Of the episodes that the second release keeps.
KEPT = {0: range(12), 1: range(3, 11), 3: range(10)}
RULES = '[datasets.h5_agilex_3rgb.curation]\nexclude = ["*/c/*"]\ntrim = { "*/b/*" = [3, 11] }'


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("questions"))
    project.paths = [
        project.add(name, "wipe" if name == "d" else "pick", frames=frames, signals={"reward": reward})
        for name, frames in LENGTHS.items()
        for reward in [np.arange(frames) / 4 if name == "b" else None]
    ]
    project.build()
    project.configure(RULES)
    project.build()
    return project


def source(path, arm):
    with h5py.File(path) as file:
        return np.hstack([file[f"{arm}/joint_position_{side}"] for side in ("left", "right")]).astype(np.float32)


def command(made, *words):
    return CliRunner().invoke(app, [*words, "--warehouse", str(made.warehouse)], catch_exceptions=False).stdout


def test_datasets_and_releases_are_listed(made, tmp_path):
    assert rm.datasets(made.warehouse) == [AGILEX]
    assert made.open("v1").releases() == ["v1", "v2"]
    with pytest.raises(rm.RobomindError, match="does not exist"):
        rm.datasets(tmp_path / "typo")


def test_an_episode_is_its_kept_frames_as_the_source_has_them(made):
    episode = made.open().episode(1)
    assert (
        episode.info["episode_key"] == made.key(made.paths[1]) == made.open().episode(np.int64(1)).info["episode_key"]
    )
    assert np.array_equal(episode["action"], source(made.paths[1], "master")[3:11])
    assert episode["frame_index"].tolist() == list(KEPT[1])
    assert episode["reward"].tolist() == [frame / 4 for frame in KEPT[1]]
    assert "reward" not in made.open().episode(made.key(made.paths[0]))
    with h5py.File(made.paths[1]) as file:
        recorded = np.stack([cv2.imdecode(data, 1) for data in file["observations/rgb_images/camera_front"][3:11]])
    front = episode[FRONT]
    assert (len(front), front.shape) == (8, recorded.shape)
    for index in (0, -1, slice(1, 7, 2), [5, 2], (2, slice(4)), (slice(None), 0, 0), (..., 0), slice(0)):
        np.testing.assert_allclose(front[index], recorded[index], atol=3, strict=True)
    assert np.array_equal(np.asarray(front), list(front))
    assert all(len(values) == 8 for values in episode.values())


def test_unknown_episodes_and_columns_are_named(made):
    for wrong in (4, -1, True, 1.5, "pick"):
        with pytest.raises(rm.RobomindError, match="Unknown episode"):
            made.open().episode(wrong)
    with pytest.raises(KeyError, match="Did you mean 'action'"):
        made.open().episode(0)["actions"]


def test_a_notebook_gets_a_video_in_true_colour(made):
    video = base64.b64decode(re.search(r'base64,([^"]+)', made.open().episode(1)._repr_html_())[1])
    with av.open(io.BytesIO(video)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert (len(frames), frames[0].shape) == (8, (240, 720, 3))
    assert is_red(frames[0].transpose(2, 0, 1))


@pytest.mark.parametrize("batch_rows", [7, 1000])
def test_sql_sees_the_curated_frames(made, monkeypatch, batch_rows):
    monkeypatch.setattr(sql, "BATCH_ROWS", batch_rows)
    query = made.open().sql
    rows = query("SELECT * FROM frames ORDER BY episode_index, frame_index").to_pydict()
    assert rows["frame_index"] == [frame for frames in KEPT.values() for frame in frames]
    state = np.concatenate([source(made.paths[index], "puppet")[frames] for index, frames in KEPT.items()])
    assert np.array_equal(rows["observation.state"], state)
    assert rows["reward"] == [None] * 12 + [frame / 4 for frame in KEPT[1]] + [None] * 10
    by_task = "SELECT task, count(*) AS n FROM frames JOIN episodes USING (episode_index) GROUP BY task ORDER BY task"
    assert query(by_task).to_pydict() == {"task": ["pick", "wipe"], "n": [20, 10]}
    assert query("SELECT count(*) AS n FROM frames")["n"].to_pylist() == [30]
    assert made.open("v1").sql("SELECT count(*) AS n FROM frames")["n"].to_pylist() == [sum(LENGTHS.values())]
    late = query('SELECT frame_index FROM frames WHERE "observation.state"[1] > 0 AND frame_index > 4 LIMIT 3')
    frames = np.array(rows["frame_index"])
    assert late["frame_index"].to_pylist() == frames[(state[:, 0] > 0) & (frames > 4)][:3].tolist() != []
    assert query("SELECT episode_index FROM episodes")["episode_index"].to_pylist() == list(KEPT)


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("SELECT nothing FROM frames", r"(?s)nothing.*frames: episode_index"),
        ("SELEC 1", "The query fails"),
        ("SELECT * FROM frame", "frame"),
        ("SELECT action[0] FROM frames", "counts from 1"),
    ],
)
def test_a_wrong_query_says_why(made, query, cause):
    with pytest.raises(rm.RobomindError, match=cause):
        made.open().sql(query)


def test_sql_reads_no_picture_and_no_question_loads_torch(made, tmp_path):
    copy = shutil.copytree(made.warehouse, tmp_path / "copy", ignore=shutil.ignore_patterns("*.blob"))
    assert made.files("*.blob")
    program = (
        "import sys, robomind_assets as rm; data = rm.open(sys.argv[1]); data.episode(0)['action'];"
        "print(len(data.sql('SELECT * FROM frames')), {'torch', 'dagster'} & set(sys.modules))"
    )
    environment = {"ROBOMIND_CACHE": str(tmp_path / "cache")}
    done = subprocess.run([sys.executable, "-c", program, copy], env=environment, capture_output=True, text=True)
    assert done.stdout == "30 set()\n", done.stderr


def test_the_commands_print_rows_and_hours(made):
    query = "SELECT task, count(*) AS n FROM episodes GROUP BY task ORDER BY task"
    assert command(made, "sql", AGILEX, query) == "task  n\npick  2\nwipe  1\n"
    assert json.loads(command(made, "sql", query, "--release", "v1", "--json"))[0] == {"task": "pick", "n": 3}
    fps = made.open().episodes()["fps"][0].as_py()
    hours = json.loads(command(made, "status", "--json"))[0]["hours"]
    assert hours == pytest.approx({"pick": 20 / fps / 3600, "wipe": 10 / fps / 3600})
    assert re.search(r"Hours of train and val: \S+\n +\S+  pick\n +\S+  wipe", command(made, "status"))
