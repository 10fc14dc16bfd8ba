"""A sheet of labels, from the build to filters, findings and training."""

import shutil
from collections import Counter

import h5py
import numpy as np
import pyarrow as pa
import pytest

import robomind_assets as rm
from robomind_assets import settings
from robomind_assets.dataset import filters
from robomind_assets.defs.in_process import materialize
from robomind_assets.execution.progress import Progress
from tests import oracle
from tests.factories import AGILEX, Project

SHEET = """episode,success,instruction,instruction_2,instruction_3,split,Operator,score
0,,lift it,raise it,pick it up,,ana,4
*/b/*,no,,,,,ben,
2,,,,,val,ana,5
*/d/*,yes,,,,,,1
*/e/*,,,,,,,2
*/gone/*,no,,,,,,
"""
SETTINGS = 'labels = "sheets/cups.csv"\ncuration = { exclude_where = ["score = 2"] }'


def with_sheet(project, text, table=SETTINGS):
    project.sheet = project.root / "sheets" / "cups.csv"
    project.sheet.parent.mkdir(exist_ok=True)
    project.sheet.write_text(text)
    project.configure(table)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The sheet comes in the second release, after the sources are deleted."""
    project = Project(tmp_path_factory.mktemp("labels"))
    paths = [
        project.add(name, frames=60 if name == "a" else 12, cameras=["camera_front"], depth=False) for name in "abce"
    ]
    project.build()
    paths.append(project.add("d", outcome="failed_episodes", cameras=["camera_front"], depth=False))
    project.build()
    project.actions = list(map(oracle.action, paths))
    shutil.rmtree(project.data)
    with_sheet(project, SHEET)
    project.pictures = project.files("*.blob")
    project.published = project.build()["release"]
    return project


def test_the_sheet_corrects_labels_and_adds_columns(made):
    episodes = made.open().episodes().to_pydict()
    assert episodes["success"] == [True, False, True, True, True]
    assert episodes["split"] == ["train", "train", "val", "train", "train"]
    assert episodes["instruction"] == ["lift it", None, None, None, None]
    assert episodes["other_instructions"][0] == ["raise it", "pick it up"]
    assert (episodes["operator"], episodes["score"]) == (["ana", "ben", "ana", None, None], [4, None, 5, 2, 1])
    assert episodes["default"] == [True, False, True, False, True]
    assert made.published.selection.unmatched_rules == ["cups.csv, line 7 ('*/gone/*')"]
    assert made.open().sql("SELECT sum(score) AS total FROM episodes")["total"].to_pylist() == [10]


def test_statistics_and_findings_follow_and_nothing_else_is_rewritten(made):
    trained_on = np.concatenate([made.actions[0], made.actions[4]])
    assert made.open().statistics()["action"]["mean"] == pytest.approx(trained_on.mean(axis=0), abs=1e-6)
    for release, lacking in (("v2", True), ("v3", False)):
        findings = made.open(release).episodes()["findings"][0].as_py()
        assert any(finding["kind"] == "missing_instruction" for finding in findings) == lacking
    assert "score" not in made.open("v2").episodes().column_names
    assert made.files("*.blob") == made.pictures != {}


def test_training_filters_on_the_columns_and_draws_instructions_by_seed(made):
    pytest.importorskip("torch")

    def tasks(**options):
        windows = made.open().windows(where="operator = 'ana'", cameras=[], **options)
        return windows.batch(range(len(windows)))["task"]

    assert tasks() == ["lift it"] * 60
    drawn = tasks(instruction_seed=1)
    assert drawn == tasks(instruction_seed=1) != tasks(instruction_seed=2)
    assert drawn[::3] == tasks(instruction_seed=1, stride=3)
    assert set(drawn) == {"lift it", "raise it", "pick it up"}
    assert min(Counter(drawn).values()) >= 10
    assert set(tasks(split="val", instruction_seed=1)) == {"pick"}


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("note LIKE 'bad%'", [False, False]),
        ("lower(note) = 'bad' OR abs(score) < 2 OR frames > 1", [False, True]),
        ("note IS NULL AND coalesce(score, 3) > 2", [True, True]),
        ("NOT checked", [False, False]),
    ],
)
def test_a_column_that_is_still_blank_can_be_filtered_on(condition, expected):
    episodes = pa.table({"frames": [1, 2]} | {name: [None, None] for name in ("note", "score", "checked")})
    assert filters.matching(episodes, condition).tolist() == expected


class Notes(Progress):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


def test_the_labels_stay_with_the_dataset(project, tmp_path_factory, monkeypatch):
    def build_elsewhere():
        materialize(settings.load(warehouse=project.warehouse, workers=1), AGILEX, progress=(progress := Notes()))
        return project.open().release, project.open().episodes()["instruction"].to_pylist(), progress.notes

    project.add("a", cameras=["camera_front"], depth=False)
    with_sheet(project, "episode,instruction\n0,one", 'labels = "sheets/cups.csv"')
    project.build()
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    assert build_elsewhere() == ("v1", ["one"], [])
    project.sheet.write_text("episode,instruction\n0,two")
    assert build_elsewhere() == ("v2", ["two"], [])

    written = project.files()
    project.sheet.write_text("episode,instruction\n0,two\n*,three")
    with pytest.raises(rm.RobomindError, match="lines 2 and 3 disagree"):
        project.build()
    project.sheet.unlink()
    with pytest.raises(rm.RobomindError, match=r"cups\.csv is missing\. Restore it"):
        project.build()
    assert project.files() == written
    project.config.unlink()
    release, instructions, (note,) = build_elsewhere()
    assert (release, instructions) == ("v2", ["two"])
    assert "cups.csv is missing" in note
    project.configure("")
    project.build()
    assert project.open().episodes()["instruction"].to_pylist() == [None]


def test_a_copy_marked_as_failed_is_not_the_one_that_duplicates_keep(project):
    project.add("a", seed=1, cameras=["camera_front"], depth=False)
    with h5py.File(project.add("b", seed=1, cameras=["camera_front"], depth=False), "r+") as file:
        file["puppet/joint_effort_left"][0, 0] += 1e-3
    for failed, marked in (("1", [False, True]), ("0", [False, False])):
        with_sheet(project, f"episode,success\n{failed},no", 'labels = "sheets/cups.csv"')
        project.build()
        findings = project.open().episodes()["findings"].to_pylist()
        assert [any(finding["kind"] == "duplicate" for finding in own) for own in findings] == marked
