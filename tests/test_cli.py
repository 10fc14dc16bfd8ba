"""The command line, as a user runs it."""

import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

import robomind_assets as rm
from robomind_assets.cli import app
from tests.factories import AGILEX, Project, robomind


def test_help_loads_nothing_heavy():
    program = "import sys, robomind_assets.cli; assert not {'numpy', 'pydantic', 'dagster', 'rich'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert "demo" in robomind("--help").stdout


def test_two_days_of_building(project):
    project.add("a")
    project.add("bad\x1b[31m").write_bytes(b"")
    places = {"ROBOMIND_DATA": str(project.data), "ROBOMIND_WAREHOUSE": str(project.warehouse)}
    first = robomind("build", "--link", env=places)
    assert first.stderr == ""
    assert first.stdout.startswith(f"{AGILEX}: published v1 (1 episode, 12 frames)\n  1 episode linked\n")
    assert "bad\\x1b[31m/data/trajectory.hdf5\n      The file is empty." in first.stdout

    added = project.add("b")
    hopeless = Project(project.root, dataset="h5_broken").add("a")
    hopeless.write_bytes(b"")
    second = robomind("build", "--json", env=places, check=False)
    built, failed = json.loads(second.stdout)
    assert (second.returncode, built["release"], built["stored"], built["link"]) == (1, "v2", 1, True)
    assert failed["error"].startswith("None of the 1 episodes of h5_broken can be used")

    status = robomind("status", "--diff", "v1", "v2", "--rejected", "--fail-on-findings", env=places, check=False)
    assert f"From v1 to v2: 1 added\n    added  {project.key(added)}" in status.stdout
    assert "2 missing_instruction" in status.stdout
    assert "h5_broken" not in status.stdout
    assert status.returncode == 3
    (report,) = json.loads(robomind("status", AGILEX, "--json", env=places).stdout)
    assert [each["name"] for each in report["releases"]] == ["v1", "v2"]
    assert report["size_bytes"] == sum(path.stat().st_size for path in project.files() if AGILEX in str(path))


def test_a_wrong_name_or_folder_is_not_blamed_on_the_data_folder(project, monkeypatch, capsys):
    def run(*arguments):
        app(list(arguments), standalone_mode=False)
        return capsys.readouterr()

    def refused(message, *arguments):
        with pytest.raises(rm.RobomindError, match=message):
            run(*arguments)

    monkeypatch.chdir(project.root)
    monkeypatch.setattr("robomind_assets.cli.build.start_workers", lambda settings: None)  # It would fork pytest.
    project.add("a")
    project.config.write_text("[datasets.agilex]\nfps = 30\n[mixtures.both]\ndatasets = ['h5_agilex']")
    assert f"meant for {AGILEX}, write [datasets.{AGILEX}]" in run("build", AGILEX, "--data", "data").err
    refused(f"Did you mean '{AGILEX}'", "build", "h5_agilex")
    refused(rf"Did you mean '{AGILEX}'.*under \[mixtures.both\]", "build", "both")
    refused("Run `robomind build both`", "status", "both")

    project.configure("fps = 30", f"[mixtures.both]\ndatasets = ['{AGILEX}']\nhorizon = 2\nimage_size = '32x32'")
    built = run("build", "both")
    assert "1 with other renditions" in built.out
    assert "no effect" not in built.err
    refused("Did you mean 'both'", "status", "boht")
    (project.root / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    refused("or pass --warehouse", "build", AGILEX)
    with pytest.raises(rm.RobomindError, match="or pass --warehouse"):
        rm.build(datasets=[AGILEX])
    refused("change to the folder where you built", "status")
    refused("Put it before the `--`", "train", AGILEX, "--", "--where=success")
    refused("name that file with --config", "build", "both", "--warehouse", "../warehouse")


def test_errors_are_one_line(project):
    project.add("a")
    (project.root / "a file").touch()
    mistakes = {
        "Did you mean 'h5_agilex_3rgb'": ["build", "h5_agilex", "--data", "data"],
        "does not exist": ["build", "--data", "nowhere"],
        "cannot be written": ["build", "--data", "data", "--warehouse", "a file"],
        "warehouse does not exist": ["status"],
        "Write --data data": ["build", "data"],
        "go after a `--`": ["train", "--steps=2"],
        "--config_path=run/checkpoints/last/": ["train", "--", "--resume=true", "--output_dir=run"],
    }
    for message, arguments in mistakes.items():
        done = robomind(*arguments, cwd=project.root, check=False)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
        assert message in done.stderr


def test_inspect_tells_what_would_be_stored(project):
    shown = robomind("inspect", project.add("a"), cwd=project.root).stdout
    assert "observation.images.camera_front: 32x48 jpeg, colour order rgb" in shown
    assert "master/joint_position_left + master/joint_position_right (left_joint_0," in shown
    assert not project.warehouse.exists()


def test_inspect_offers_no_guesses_for_a_bad_file_of_a_known_robot(project):
    project.add("a", signals={"master/joint_position_left": np.full((12, 7), np.nan)})
    shown = robomind("inspect", "--data", project.data).stdout
    assert "holds NaN at frame 0" in shown
    assert "[datasets." not in shown


def test_a_folder_near_the_warehouse_points_to_it(project):
    project.add("a")
    project.build()
    with pytest.raises(rm.RobomindError, match=f"Did you mean {project.warehouse}"):
        rm.open(project.root, AGILEX)
    for mistake in (rm.open, lambda folder: project.build(warehouse=folder)):
        with pytest.raises(rm.RobomindError, match=f"one dataset's folder. The warehouse is {project.warehouse}"):
            mistake(project.db.folder)


def test_a_second_build_says_what_is_new_and_its_hints_run(project):
    project.add("a")
    project.add("old").write_bytes(b"")
    project.build()
    project.add("a", seed=1), project.add("b"), project.add("new").write_bytes(b"")
    other = Project(project.root, dataset="h5_other")
    other.add("a")
    other.build()
    (project.root / "warehouse").rename(project.root / "my lake")
    shown = robomind("build", AGILEX, "--data", "data", "--warehouse", "my lake", cwd=project.root).stdout
    assert "Since v1: 1 added, 1 replaced, 1 rejected" in shown
    assert ("/new/" in shown, "/old/" in shown) == (True, False)
    hint = shlex.split(re.findall(r"rejected: robomind (.*)", shown)[0])
    assert "/old/" in robomind(*hint, cwd=project.root).stdout
    both = robomind("status", "--warehouse", "my lake", "--diff", "v1", "v2", cwd=project.root).stdout
    assert "    replaced  " in both
    assert "h5_other: " in both
