"""Searching a data folder: many datasets share one search, and what it leaves out is named."""

import shutil

import h5py
import pytest
from hypothesis import given
from hypothesis import strategies as st

import robomind_assets as rm
from robomind_assets import formats, settings, storage
from robomind_assets.formats.inspection import inspect
from robomind_assets.storage import patterns
from tests.factories import agilex_episode, robomind

NAMES = ["h5_agilex_3rgb", "h5_agilex_3rgb_b", "h5_agilex_3rgb_c"]


def add(data, name, number):
    path = data / name / f"pick/success_episodes/train/{number}/data/trajectory.hdf5"
    return agilex_episode(path, frames=4, seed=number, cameras=("camera_front",), depth=False)


@pytest.fixture
def data(tmp_path):
    for number, name in enumerate(NAMES):
        add(tmp_path / "data", name, number)
    return tmp_path / "data"


@pytest.fixture
def walks(monkeypatch):
    roots, list_files = [], storage.list_files
    monkeypatch.setattr(storage, "list_files", lambda root, *rest: (roots.append(root), list_files(root, *rest))[1])
    return roots


def test_the_walks_of_a_build_and_of_inspect_do_not_grow_with_the_datasets(data, tmp_path, walks):
    (data / "robomind.toml").write_text(f"[datasets.{NAMES[0]}]\nfps = 30\n[datasets.{NAMES[1]}]\n")
    assert [(built.dataset, built.episodes) for built in rm.build(data, tmp_path / "warehouse")] == [
        (name, 1) for name in NAMES
    ]
    assert walks.count(str(data)) == 2
    walks.clear()
    assert [found.episodes for found in inspect(str(data), settings.load(data=data))] == [1, 1, 1]
    assert walks.count(str(data)) == 2


@pytest.mark.parametrize(("prune", "seconds", "expected"), [(False, 60, 1), (True, 60, 2), (False, 0, 2)])
def test_an_old_search_is_not_used_and_nor_is_any_when_pruning(data, monkeypatch, prune, seconds, expected):
    chosen, clock = settings.load(data=data, prune=prune), [0]
    monkeypatch.setattr(formats, "SEARCH_KEPT_SECONDS", seconds)
    monkeypatch.setattr(formats.time, "monotonic", lambda: clock[0])
    with formats.SharedSearch(chosen).in_use():
        formats.raw_files(chosen, NAMES[0])
        add(data, NAMES[1], 7)
        clock[0] += 1
        assert len(formats.raw_files(chosen, NAMES[1])) == expected


def test_a_dataset_with_settings_of_its_own_is_searched_for_under_them(data):
    chosen = settings.load(data=data)
    placed = chosen.with_datasets({NAMES[0]: settings.DatasetSettings(path=(str(data / NAMES[1]),))})
    with formats.SharedSearch(chosen).in_use():
        (raw,) = formats.raw_files(placed, NAMES[0])
    assert raw.path.startswith(f"{data / NAMES[1]}/")


def paths(*names):
    return st.lists(st.lists(st.sampled_from(names), min_size=1, max_size=3).map(lambda parts: "/" + "/".join(parts)))


@given(paths("a", "ab", "b", "a*"), paths("a", "ab", "b"))
def test_outside_leaves_the_paths_that_no_location_holds(locations, files):
    unheld = [file for file in files if not any(patterns.holds(location, file) for location in locations)]
    assert patterns.outside(locations, files) == unheld


def test_data_that_is_not_built_is_named_with_a_remedy(project, tmp_path, caplog):
    project.add("a")
    data = project.data
    add(tmp_path / "packed", project.dataset, 1)
    whole = shutil.make_archive(data / project.dataset / "pick", "tar", tmp_path / "packed" / project.dataset)
    shutil.copy(whole, f"{whole}.part-aa")  # Parts that were joined belong to the archive.
    rm.build(data, project.warehouse)
    assert "Not built" not in caplog.text

    (tmp_path / "cups/meta").mkdir(parents=True)
    (tmp_path / "cups/meta/info.json").write_text("{}")
    for format in ("zip", "gztar"):
        shutil.make_archive(data / "cups", format, tmp_path, "cups")
    with h5py.File(data / "my run.h5", "w") as file:
        file["joints"] = [[0.0]]
    for folder in (data / "logs", data / project.dataset):
        folder.mkdir(exist_ok=True)
        (folder / "calibration.bag").write_bytes(b"#ROSBAG V2.0\n")
    (built,) = rm.build(data, project.warehouse)
    assert (built.new, built.episodes) == (False, 2)
    packed, unknown, logs, second = notes = [line for line in caplog.messages if line.startswith("Not built")]
    assert f"{data}/cups.tar.gz and 1 more" in packed
    assert unknown.endswith(f"robomind inspect '{data}/my run.h5'")
    assert "[datasets.logs]" in logs
    assert f"second format in {project.dataset}" in second
    for command in ("build", "inspect"):
        said = robomind(command, "--json", "--data", data, cwd=tmp_path).stderr
        assert [line for line in said.splitlines() if line.startswith("Not built")] == notes
