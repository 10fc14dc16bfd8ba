"""Instructions and steps, from files as they are published and as people save them."""

import json

import h5py
import numpy as np
import pytest

import robomind_assets as rm
from robomind_assets.dataset.release_store import subtask_at
from robomind_assets.formats.hdf5.sidecars import read_instructions, read_steps
from tests.factories import SHARED

CSV = "RoboMIND_v1_2_instr.csv"
WANTED = {"3_eggplantOven": "open it, then close it", "3_eggplantoven": "放好"}


@pytest.mark.parametrize(
    "text",
    [
        ',task,instruction\n0,3_eggplantOven,"open it, then close it"\n1,3_eggplantoven,放好\n2,3_eggplantoven,放好\n',
        'task,instruction,\n3_eggplantOven,"open it, then close it",0\n3_eggplantoven,放好,1\n',
        "Task;Instruction\r\n3_eggplantOven;open it, then close it\r\n\r\n;\r\n3_eggplantoven;放好",
        "Instructions, v1.2\n\nINSTRUCTION\t task \nopen it, then close it\t3_eggplantOven \n放好\t3_eggplantoven\n",
        'task, instruction,,\r3_eggplantOven, "open it, then close it",,\r3_eggplantoven, 放好,,\rblank,\r',
    ],
)
def test_instructions_as_people_save_them(text):
    assert read_instructions(text, CSV) == WANTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("task,instruction,,\na,one,two,\n", "line 2: more cells than columns"),
        ("name,text\na,b\n", "no header"),
        ("task,instruction\na,one,two\n", "line 2: more cells than columns"),
        ("task,instruction\na,one\na,two\n", "line 3: task a has two different instructions"),
        ('task,instruction\na,"one\nb,two\n', "not valid CSV"),
    ],
)
def test_ambiguous_instructions_name_the_cause(text, cause):
    with pytest.raises(rm.RobomindError, match=f"{CSV}.*{cause}"):
        read_instructions(text, CSV)


def step(text, start, end):
    return {
        "step_description": text,
        "start_frame": f"camera_top_{start:04}.jpg",
        "end_frame": f"camera_top_{end:04}.jpg",
    }


def test_labels_come_from_the_file_then_the_sidecar_and_follow_edits(project):
    spoken, listed, _ = project.add("a"), project.add("b"), project.add("c", task="unlisted")
    with h5py.File(spoken, "r+") as file:
        file["language_raw"] = np.array(["把杯子放好"], h5py.string_dtype())
        file["language_distilbert"] = embedding = np.random.default_rng(0).normal(size=(1, 1, 768)).astype(np.float16)
    (project.root / CSV).write_text("\ufefftask,instruction\npick,pick it up\n")
    steps = [step("reach", 0, 5), step("[none]", 0, 0), step("grab", 4, 8), step("backwards", 11, 10)]
    folder = project.data / "language_description_annotation_json"
    folder.mkdir()
    record = {"id": project.key(listed.parent), "response": {"steps": steps}}
    (folder / "any_name.json").write_text(json.dumps([record]))
    project.build()
    data = project.open()
    assert data.episodes()["instruction"].to_pylist() == ["把杯子放好", "pick it up", None]
    assert np.array_equal(data.episode_arrays(0)["language_distilbert"], embedding)
    stored = data.episodes()["steps"].to_pylist()[1]
    assert [subtask_at(stored, frame) for frame in range(12)] == ["reach"] * 4 + ["grab"] * 5 + [""] * 3

    (project.root / CSV).write_text("task,instruction\npick,lift it\n")
    results = project.build()
    assert results["raw_files"].opened == results["frames"].stored == 0
    assert project.open().episodes()["instruction"].to_pylist() == ["把杯子放好", "lift it", None]


def test_a_broken_sidecar_stops_the_build_and_names_itself(project):
    project.add("a")
    (project.data / CSV).write_bytes("task,instruction\npick,café".encode("cp1252"))
    with pytest.raises(rm.RobomindError, match=f"{CSV} cannot be read.*Save it as UTF-8"):
        project.build()
    with pytest.raises(rm.RobomindError, match=r"a\.json: 0\.response: Field required"):
        read_steps('[{"id": "x"}]', "a.json")


@pytest.mark.skipif(not (SHARED / "sidecars").exists(), reason="needs RoboMIND's real sidecars")
def test_the_real_sidecars_load_whole():
    assert len(read_instructions((SHARED / "sidecars" / CSV).read_text(), CSV)) == 468
    for file in (SHARED / "sidecars").rglob("*.json"):
        records = json.loads(file.read_text())
        published = {each["id"]: sum("[none]" not in s.values() for s in each["response"]["steps"]) for each in records}
        assert {key: len(steps) for key, steps in read_steps(file.read_text(), file.name).items()} == published
