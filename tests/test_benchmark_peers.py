"""Every peer reads the same frames, and one that cannot run is listed with the reason."""

import json
import os
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest

pytest.importorskip("torch")

from benchmarks.peers import compare_readers, stores
from benchmarks.peers.readers import Field
from robomind_assets.building import build_dataset
from robomind_assets.model.errors import RobomindError
from tests.factories import Project, robomind

SMALL = "benchmark = {horizon = 3, batch_size = 2}"


def run(project, *keys, note=print):
    """Only these lines, in this process."""
    lines, rivals = {key: compare_readers.LINES[key] for key in ("ours", *keys)}, {"ours": keys}
    with mock.patch.dict(os.environ), mock.patch.multiple(compare_readers, LINES=lines, RIVALS=rivals):
        return compare_readers.compare_readers(
            project.settings(), project.dataset, project.root / "work", 2, 0, build_dataset, note
        ).markdown()


@pytest.mark.slow
def test_every_installed_peer_is_timed_on_the_same_windows(corpus, tmp_path, monkeypatch):
    project = Project(tmp_path, corpus("speed", "--episodes", "3", "--frames", "4"))
    project.configure(SMALL)
    options = ("--data", project.data, "--work", "work", "--episodes", 2, "--seconds", 0, "--json")
    standings = json.loads(robomind("benchmark", "peers", *options, cwd=tmp_path).stdout)
    lines, needs = standings["lines"], {"lerobot_mp4": "datasets", "lerobot_lance": "lerobot_lancedb"}
    assert "2 episodes, 8 frames" in standings["setting"]
    assert lines.keys() == compare_readers.LINES.keys()
    absent = {key for key, module in needs.items() if not find_spec(module)}
    assert {key for key, line in lines.items() if len(line["rates"]) != 3} == absent
    assert lines["pypaimon"]["size_bytes"] > 0 < lines["pypaimon"]["conversion_seconds"]

    # The stores are kept, and a peer that is given other windows is caught.
    monkeypatch.setattr(Field, "_pypaimon_positions", lambda field: np.arange(len(field.anchors))[::-1])
    with pytest.raises(RobomindError, match=r"pypaimon's HDF5 .* gives other actions"):
        run(project, "pypaimon_hdf5", note=pytest.fail)


def test_a_peer_that_cannot_run_is_listed(corpus, tmp_path, monkeypatch):
    project = Project(tmp_path, corpus("others"), "aloha_raw")
    project.configure(SMALL)
    monkeypatch.setattr(stores, "find_spec", lambda module: None)
    table = run(project, "decoding", "hdf5", "pypaimon", "lerobot_mp4")
    for reason in ("not JPEGs", "reads only RoboMIND's AgileX", "| LeRobot, MP4 | not installed: lerobot[dataset]"):
        assert reason in table
    assert table.rpartition("--:|\n")[2].startswith("| Ours, `loader()` | Our tuned HDF5 reader |")


def test_pictures_that_would_crash_the_video_encoder_are_kept_from_it(project):
    pytest.importorskip("datasets")
    project.add("a", size=(24, 32))
    project.configure(SMALL)
    assert "| LeRobot, MP4 | its AV1 encoder needs even sides" in run(project, "lerobot_mp4")
