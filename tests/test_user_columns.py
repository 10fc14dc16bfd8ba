"""Users' own columns and checks: from robomind.toml to a release, to training, and without their code."""

import json
import shutil
import textwrap

import numpy as np
import pyarrow.parquet as pq
import pytest

import robomind_assets as rm
from robomind_assets import settings, user_code
from robomind_assets.defs.factory import asset_graph
from robomind_assets.model.declarations import Declaration
from robomind_assets.model.layout import Signal
from robomind_assets.pipeline.derived import user_values
from robomind_assets.pipeline.lerobot_export import export_lerobot
from tests import faults, oracle
from tests.factories import AGILEX, CHECKOUT, FRONT, Project
from tests.test_bad_input import COLOUR, put
from tests.test_building import read_frames
from tests.test_docs import blocks

HEADER = """
import os
from pathlib import Path

import numpy as np
import robomind_assets as rm

def log(text):
    with Path(__file__).with_name("calls.log").open("a") as file:
        file.write(f"{text}\\n")

log("imported")
"""
PROGRESS = """
@rm.column(inputs=["observation.state"], version="1")
def progress(episode):
    log(episode.key)
    return np.linspace(0, 1, len(episode["observation.state"]))
"""
OTHERS = f"""
def load():
    log(f"setup {{os.getpid()}}")
    return np.float64(255)

@rm.column(inputs=["{FRONT}"], version=1, setup=load, name="observation.colour")
def colour(episode, scale):
    return [picture.mean(axis=(0, 1)) / scale for picture in episode["{FRONT}"]]

@rm.column(inputs=["action", "progress"], version="1", per="episode")
def effort(episode):
    return np.abs(episode["action"]).sum() * episode["progress"][-1]

@rm.column(inputs=["puppet/joint_effort_left"], version="1", per="episode")
def last_effort(episode):
    return episode["puppet/joint_effort_left"][-1]

@rm.check(inputs=["action"], version="1")
def too_short(episode):
    if episode.frame_count < 10:
        yield rm.Finding("It ends early.", start_frame=2, value=episode.frame_count)
"""
ONE = 'columns = "my_lab.columns:progress"'
ALL = """
columns = ["my_lab.columns:progress", "my_lab.columns:colour", "my_lab.columns:effort", "my_lab.columns:last_effort"]
checks = ["my_lab.columns:too_short"]
curation = { exclude_findings = "too_short", exclude_where = "effort < 0" }
"""


def write_code(folder, *parts):
    (folder / "my_lab").mkdir(exist_ok=True)
    (folder / "my_lab" / "columns.py").write_text(HEADER + "".join(map(textwrap.dedent, parts)))


def calls(folder):
    """What the code has logged since this was last asked."""
    log = folder / "my_lab" / "calls.log"
    lines = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return lines


def progress(frames):
    return np.linspace(0, 1, frames).astype(np.float32)


def colour(path, frames):
    return [oracle.colour(path, "camera_front", frame).mean(axis=(1, 2)) / 255 for frame in range(frames)]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """v1 has no column, and v2 has them all. b lacks an input of one, and the check finds c."""
    project = Project(tmp_path_factory.mktemp("columns"))
    lacking = {"puppet/joint_effort_left": None}
    project.paths = [project.add("a"), project.add("b", frames=15, signals=lacking), project.add("c", frames=8)]
    project.build()
    project.pictures = project.files("*.blob")
    write_code(project.root, PROGRESS, OTHERS)
    project.configure(ALL)
    project.build()
    project.calls = calls(project.root)
    return project


def test_values_reach_the_release_and_no_picture_is_written(built):
    data, (a, b, _) = built.open("v2"), built.paths
    assert built.files("*.blob") == built.pictures != {}
    assert np.array_equal(data.episode(1)["progress"], progress(15))
    assert np.allclose(data.episode(0)["observation.colour"], colour(a, 12))
    assert np.allclose(data.episodes()["effort"][:2], [np.abs(oracle.action(path)).sum() for path in (a, b)])
    assert data.episode(0)["last_effort"].shape == (12, 7)
    assert "last_effort" not in data.episode(1)
    assert data.sql("SELECT sum(progress) AS total FROM frames")["total"][0].as_py() == pytest.approx(13.5)
    assert sorted(read_frames(built)["progress"].to_pylist()) == sorted(np.concatenate([*map(progress, (12, 15, 8))]))
    assert "progress" not in built.open("v1").episode(0)
    assert list(built.open("v1").statistics()) == ["observation.state", "action"]


def test_setup_runs_once_in_each_worker(built):
    setups = [line for line in built.calls if line.startswith("setup")]
    assert 1 <= len(setups) == len(set(setups))


def test_a_check_makes_findings_that_curation_uses(built):
    episodes = built.open().episodes().to_pylist()
    assert [row["excluded"] for row in episodes] == [None, None, "exclude_findings 'too_short'"]
    (found,) = (finding for finding in episodes[2]["findings"] if finding["kind"] == "too_short")
    assert (found["start_frame"], found["end_frame"], found["value"], found["message"]) == (2, 7, 8, "It ends early.")


def test_statistics_cover_the_train_frames_and_verify(built):
    statistics = built.open().statistics()
    oracle.assert_statistics(statistics["progress"], [progress(frames)[:, None] for frames in (12, 15)])
    assert (statistics["observation.colour"]["mean"].shape, statistics["effort"]["count"]) == ((3,), 27)
    assert faults.verify(built).problems == []


def test_windows_and_lerobot_offer_them(built):
    pytest.importorskip("torch")
    data = built.open()
    windows = data.windows(columns=["action", "effort", "last_effort"], offsets={"progress": range(3)}, normalize=True)
    assert np.array_equal(windows[4]["progress"], progress(12)[4:7])
    assert windows[4]["effort"] == data.episodes()["effort"][0].as_py()
    assert np.array_equal(windows[4]["last_effort"], data.episode(0)["puppet/joint_effort_left"][-1].astype("float32"))
    assert windows.report.left_out == {"last_effort": [built.key(built.paths[1])]}
    assert len(data.windows(where=f"effort = {data.episodes()['effort'][1]}")) == 15
    frames = data.lerobot()
    assert frames[13]["progress"] == progress(15)[1]
    assert frames.meta.stats["progress"]["mean"] == pytest.approx([0.5])


def test_an_export_holds_them(built, tmp_path):
    with built.run() as build:
        export_lerobot(build, None, str(tmp_path / "out"))
    table = pq.read_table(tmp_path / "out" / "data")
    assert np.array_equal(table["progress"], np.concatenate([progress(12), progress(15)]))
    assert json.loads((tmp_path / "out/meta/info.json").read_text())["features"]["observation.colour"]["shape"] == [3]


def test_each_is_an_asset_with_lineage_that_needs_no_import_to_define(built):
    graph = asset_graph(built.settings())
    assert {"progress", "colour", "effort", "too_short"} <= graph.upstream(["episode_quality"])
    assert calls(built.root) == []
    results = built.build("effort", "colour")
    assert results["effort"].made_from == {
        "effort": [*(name.replace("/", "_") for name in oracle.AGILEX_ACTION), "progress"]
    }
    assert results["colour"].made_from == {"observation_colour": ["observation_images_camera_front"]}


def test_the_example_in_the_docs(project):
    page, path = CHECKOUT / "docs" / "extending.md", project.add("a")
    project.add("b", signals={"master/joint_position_left": np.full((12, 7), 4.0)})
    write_code(project.root, blocks(page, "python")[0])
    project.config.write_text(blocks(page, "toml")[0])
    project.build()
    first, second = project.open().episodes().to_pylist()
    assert first["brightness"] == pytest.approx(255 * np.mean(colour(path, 12)[::10]))
    assert (first["excluded"], second["excluded"]) == (None, "exclude_findings 'beyond_limits'")


def test_only_new_episodes_and_new_versions_are_derived(project):
    a = project.add("a")
    write_code(project.root, PROGRESS)
    project.configure(ONE)
    project.build()
    calls(project.root)
    b = project.add("b")
    project.build()
    assert calls(project.root) == [project.key(b)]

    write_code(project.root, PROGRESS.replace('"1"', '"2"').replace("0, 1,", "0, 2,"))
    with pytest.raises(rm.RobomindError, match="`progress` is behind"):
        project.build("release")
    project.build()
    assert {project.key(a), project.key(b)} < set(calls(project.root))
    assert [project.open(name).episode(1)["progress"][-1] for name in ("v2", "v3")] == [1, 2]

    project.configure("")
    project.build()
    assert "progress" not in project.open().episode(0)
    project.configure(ONE)
    assert project.build()["progress"].updated == 0
    assert project.open().episode(0)["progress"][-1] == 2
    assert faults.verify(project).problems == []


def test_a_failure_names_the_episode_shows_its_traceback_and_publishes_nothing(project):
    write_code(project.root, PROGRESS)
    project.configure(ONE)
    project.add("a")
    project.build()
    bad = project.add("b", frames=9)
    with pytest.raises(rm.RobomindError, match=r"1 of the episodes wait for it.*--config .*robomind\.toml"):
        rm.build(project.data, project.warehouse)
    project.build()

    failing = PROGRESS.replace('"1"', '"2"').replace("log(episode.key)", "1 / (episode.frame_count - 9)")
    write_code(project.root, failing)
    with pytest.raises(rm.RobomindError) as raised:
        project.build(commit_seconds=0)
    first, _, where, line, *_, last = str(raised.value).splitlines()
    assert first == f"my_lab.columns:progress failed on episode {project.key(bad)}."
    assert ("columns.py" in where, line.strip()) == (True, "1 / (episode.frame_count - 9)")
    assert last.startswith("ZeroDivisionError")
    with pytest.raises(rm.RobomindError, match="it is half made"):
        rm.build(warehouse=project.warehouse)
    assert project.open().releases() == ["v1", "v2"]


def test_a_picture_that_does_not_decode_rejects_its_episode_only(project):
    project.add("a")
    put(COLOUR, 4, lambda data: np.concatenate([data[:200], data[-2:]]))(spoiled := project.add("0"))
    write_code(project.root, OTHERS.replace("setup=load", "setup=load, gpu=True"))
    project.configure('columns = "my_lab.columns:colour"')
    project.build()
    (rejected,) = project.open().rejected().to_pylist()
    assert rejected["episode_key"] == project.key(spoiled)
    assert "frame 4: the picture does not decode" in rejected["reason"]
    assert len(project.open().episodes()) == 1


def test_a_column_outlives_the_depth_that_compacting_leaves_out(project):
    code = """
        @rm.column(inputs=["observation.depth.camera_front"], version="1")
        def nearest(episode):
            return [picture.min() for picture in episode["observation.depth.camera_front"]]
    """
    table = 'columns = "my_lab.columns:nearest"'
    write_code(project.root, code)
    project.configure(table)
    a = project.add("a", frames=3, cameras=["camera_front"])
    project.build()
    project.configure(f"{table}\ncompact = true\ncompact_depth = false")
    project.build()
    episode = project.open("v2").episode(0)
    assert "observation.depth.camera_front" not in episode
    assert episode["nearest"].tolist() == [oracle.depth(a, "camera_front", frame).min() for frame in range(3)]

    b = project.add("b", frames=3, cameras=["camera_front"])
    with pytest.raises(rm.RobomindError, match=f"`compact_depth = false` leaves out of {project.key(b)}"):
        project.build()
    project.configure(f"{table}\ncompact = true")
    project.build()
    assert project.open("v3").episode(1)["nearest"][2] == oracle.depth(b, "camera_front", 2).min()


def test_stored_settings_import_nothing_and_lose_nothing(built, tmp_path):
    warehouse = shutil.copytree(built.warehouse, tmp_path / "warehouse")
    write_code(built.root, PROGRESS, OTHERS, "\n# An edit, after which loading it would import it again.")
    (again,) = rm.build(warehouse=warehouse)
    assert (again.release, again.new, calls(built.root)) == ("v2", False, [])


def test_a_downloaded_folder_runs_no_code_unless_it_is_chosen(project, monkeypatch):
    project.add("a")
    write_code(project.data, PROGRESS)
    project.configure(ONE)
    config = project.config.rename(project.data / "robomind.toml")
    monkeypatch.syspath_prepend(project.data)
    with pytest.raises(rm.RobomindError, match=f"no episode has it.*--config {config}"):
        rm.build(project.data, project.warehouse)
    assert calls(project.data) == []
    assert settings.load(config).code_folder(AGILEX) == str(project.data)
    monkeypatch.setenv("ROBOMIND_CONFIG", str(config))
    assert settings.load().code_folder(AGILEX) == str(project.data)
    monkeypatch.delenv("ROBOMIND_CONFIG")
    monkeypatch.chdir(project.data)
    rm.build(project.data, project.warehouse)
    assert np.array_equal(project.open().episode(0)["progress"], progress(12))


@pytest.mark.parametrize(
    ("change", "table", "message"),
    [
        (("observation.state", "observation.stat"), ONE, "Did you mean 'observation.state'"),
        (('version="1"', 'version="1", name="split"'), ONE, "that name is taken"),
        (("def progress", "def progres"), ONE, "Did you mean 'progres'"),
        (("@rm.column", "#"), ONE, "is not declared"),
        (("def progress", "def progress ("), ONE, r"(?s)cannot be imported.*SyntaxError"),
        (("", ""), ONE.replace("columns =", "checks ="), "List it under `columns`"),
    ],
)
def test_a_wrong_declaration_is_named(built, tmp_path, change, table, message):
    project = Project(tmp_path, built.data)
    project.warehouse = built.warehouse
    write_code(tmp_path, PROGRESS.replace(*change))
    project.configure(table)
    with pytest.raises(rm.RobomindError, match=message):
        project.build("progress")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('columns = "my_lab.columns.progress"', "MODULE:FUNCTION"),
        ('columns = ["a:f", "b:f"]', "two functions are named f"),
        ('checks = "a:jump"', "jump is the name of"),
        ('checks = "a:slow"\ncuration.exclude_findings = "slo"', "did you mean 'slow'"),
    ],
)
def test_wrong_settings_are_refused(project, table, message):
    project.configure(table)
    with pytest.raises(rm.RobomindError, match=message):
        project.settings()


def test_an_edit_is_loaded_even_within_the_same_second(tmp_path):
    for version in "123":
        write_code(tmp_path, PROGRESS.replace('"1"', f'"{version}"'))
        assert user_code.load("my_lab.columns:progress", str(tmp_path)).declaration.version == version


@pytest.mark.parametrize(
    ("returned", "dtype", "message"),
    [
        (None, "float32", "it is None"),
        (1.0, "float32", 'per="episode"'),
        ([1.0, 2.0], "float32", "for 3 frames"),
        ([[1.0]] * 3, "float32", "where other episodes' have"),
        ([0, np.nan, 0], "float32", "nan at frame 1"),
        ([0, 0, 1e300], "float32", "at frame 2"),
        ([0, 0.5, 1], "int64", 'dtype="float32"'),
        ([0, 2, 1], "bool", "do not fit"),
        (["1", "2", "3"], "float32", "its values are str"),
    ],
)
def test_values_that_do_not_fit_are_refused(returned, dtype, message):
    declaration, signal = Declaration(inputs=(), version=1, per="frame"), Signal(name="x", dtype=dtype, shape=())
    with pytest.raises(ValueError, match=message):
        user_values.conformed(user_values.as_rows(returned, declaration, 3), signal)


@pytest.mark.parametrize("returned", [True, [3], rm.Finding("x", end_frame=3), rm.Finding("x", severity=2)], ids=str)
def test_findings_that_do_not_fit_are_refused(returned):
    with pytest.raises(ValueError, match=r"[Ff]inding"):
        user_values.as_findings(returned, "kind", 3)
