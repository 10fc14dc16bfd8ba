"""Torn snapshots, schemas, tags and hints are put right by the next build."""

import shutil
from pathlib import Path

import pytest

import robomind_assets as rm
from robomind_assets.lake.write import recovery
from robomind_assets.maintenance.copy.command import copy_release
from tests import faults
from tests.factories import Project
from tests.faults import add, clone, content, folder


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("built"))
    paths = [add(project, "a"), add(project, "b")]
    project.build()
    paths.append(add(project, "c"))
    project.build()
    return project, paths


@pytest.fixture(scope="module")
def unreleased(built):
    """The same, with one more episode that has been through every stage but the release."""
    project = clone(built[0], built[0].root / "unreleased")
    project.data = project.root / "data"
    paths = [add(project, name) for name in "abcd"]
    project.build("*train_statistics", "renditions")
    return project, paths


def tables(project):
    return [path.name for path in folder(project, "").iterdir() if path.is_dir()]


def newest(project, table, kind):
    return max(folder(project, table).glob(f"{kind}/{kind}-*"), key=lambda path: (len(path.name), path.name))


def tear(path, share=0.5):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])


def repair(project):
    notes = []
    recovery.repair(project.db, notes.append)
    return notes


def test_whole_tables_are_left_alone(built):
    before = built[0].files()
    assert repair(built[0]) == []
    assert built[0].files() == before


@pytest.mark.parametrize(("kind", "share"), [("snapshot", 0), ("snapshot", 0.5), ("tag", 0.5)])
def test_a_snapshot_and_its_tag_restore_each_other(built, tmp_path, kind, share):
    project = clone(built[0], tmp_path)
    faults.gc(project)
    expected = content(project, "v2")
    for table in tables(project):
        if (folder(project, table) / "tag").exists():
            tear(newest(project, table, kind), share)
        (folder(project, table) / "snapshot" / "LATEST").write_bytes(b"\0\xff" if share else b"")
    if kind == "snapshot":
        assert content(project, "v2") == expected
    results = project.build()
    assert (results["frames"].stored, results["release"].new) == (0, False)
    assert content(project, "v2") == expected
    assert repair(project) == []
    for table in tables(project):
        hint = (folder(project, table) / "snapshot" / "LATEST").read_text()
        assert newest(project, table, "snapshot").name == f"snapshot-{hint}"


@pytest.mark.parametrize(
    ("torn", "collected", "stored_again"),
    [
        (["frames"], False, 0),
        (["frame_ledger"], False, 0),
        (["frames"], True, 1),
        (["frame_ledger"], True, 1),
        (["episodes", "raw_files", "train_statistics"], True, 1),
    ],
)
def test_a_torn_snapshot_without_a_tag_costs_its_step(unreleased, tmp_path, torn, collected, stored_again):
    project = clone(unreleased[0], tmp_path)
    if collected:
        faults.gc(project)
    for table in torn:
        tear(newest(project, table, "snapshot"))
    faults.assert_holds(project, unreleased[1][:3], "v2")
    results = project.build()
    assert (results["frames"].stored, results["canonical_actions"].updated) == (stored_again, 1)
    faults.assert_holds(project, unreleased[1])
    faults.gc(project)
    assert faults.verify(project).problems == []


def test_a_table_that_lost_all_its_snapshots_is_restored_before_gc_judges_it(built, tmp_path):
    project = clone(built[0], tmp_path)
    shutil.rmtree(folder(project, "frames") / "snapshot")
    tear(newest(project, "releases", "snapshot"))
    with pytest.raises(rm.RobomindError, match="releases/snapshot is torn"):
        faults.gc(project, dry_run=True)
    faults.gc(project)
    assert project.build()["frames"].stored == 0
    faults.assert_holds(project, built[1], "v2")


def test_the_very_first_snapshots_torn(project):
    paths = [add(project, "a")]
    project.build("*frames")
    for table in ("frame_ledger", "raw_files"):
        tear(newest(project, table, "snapshot"), 0)
    project.build()
    faults.assert_holds(project, paths)


def test_torn_schemas(built, tmp_path):
    project = clone(built[0], tmp_path)
    for table in ("episodes", "releases"):
        tear(newest(project, table, "schema"))
    used = newest(project, "frames", "schema")
    used.with_name("schema-9").write_text("")
    assert not project.build()["release"].new
    faults.assert_holds(project, built[1])

    tear(used)
    before = project.files()
    with pytest.raises(rm.RobomindError, match=f"{used} is damaged. Restore it"):
        project.build()
    assert project.files() == before


@pytest.mark.parametrize("kind", ["snapshot", "schema"])
def test_torn_settings_are_repaired_though_a_build_reads_them_before_it_locks(project, kind):
    paths = [add(project, "a")]
    project.configure("fps = 15")
    project.build()
    project.config.unlink()
    tear(newest(project, "settings", kind))
    (again,) = rm.build(project.data, project.warehouse, workers=2)
    assert (again.new, project.open().episodes()["fps"].to_pylist()) == (False, [15])
    faults.assert_holds(project, paths)


@pytest.mark.parametrize(
    ("table", "kind", "damage"),
    [
        ("quality_measurements", "snapshot", tear),
        ("quality_measurements", "schema", tear),
        ("frames", "tag", tear),
        ("frames", "tag", Path.unlink),
    ],
)
def test_a_reader_names_a_torn_file_and_a_remedy_that_works(built, tmp_path, table, kind, damage):
    project = clone(built[0], tmp_path)
    damage(newest(project, table, kind))
    with pytest.raises(rm.RobomindError, match=f"{table}/{kind}.* is (torn|missing).*robomind gc"):
        copy_release(project.settings(), project.open().source, tmp_path / "first")
    faults.gc(project)
    assert copy_release(project.settings(), project.open().source, tmp_path / "second").episodes == 3


def test_verify_reads_releases_from_their_tags_when_the_newest_snapshot_is_torn(built, tmp_path):
    project = clone(built[0], tmp_path)
    tear(newest(project, "releases", "snapshot"))
    verified = faults.verify(project)
    assert (verified.releases, verified.problems) == (["v1", "v2"], [])


@pytest.mark.parametrize("damage", [tear, Path.unlink])
@pytest.mark.parametrize(
    ("files", "remedy"),
    [("manifest/manifest-list-*", "backup"), ("manifest/manifest-[0-9a-f]*", "backup"), ("bucket-0/*.blob", "verify")],
)
def test_a_reader_names_other_damage_and_nothing_is_rolled_back(built, tmp_path, files, remedy, damage):
    project = clone(built[0], tmp_path)
    for path in list(folder(project, "frames").glob(files)):
        damage(path)
    before = project.files()
    assert repair(project) == []
    with pytest.raises(rm.RobomindError, match=f"frames/{files.partition('/')[0]}.* does not read back.*{remedy}"):
        copy_release(project.settings(), project.open().source, tmp_path / "copy")
    assert project.files() == before


def test_a_tag_that_cannot_be_restored_gets_a_new_release(unreleased, tmp_path):
    project = clone(unreleased[0], tmp_path)
    faults.gc(project)
    tear(newest(project, "frames", "tag"))
    unreleased[1][3].rename(hidden := tmp_path / "hidden")
    try:
        assert project.build(prune=True)["release"].release.name == "v3"
    finally:
        hidden.rename(unreleased[1][3])
    faults.assert_holds(project, unreleased[1][:3])
    (problem,) = faults.verify(project).problems
    assert (problem.table, problem.releases) == ("frames", ["v2"])
    with pytest.raises(rm.RobomindError, match=r"Nothing was removed.*tag-v2"):
        faults.gc(project)
    faults.gc(project, "v2")
    assert faults.verify(project).problems == []


def test_released_frames_are_never_rolled_back(built, tmp_path):
    project = clone(built[0], tmp_path)
    for kind in ("snapshot", "tag"):
        tear(newest(project, "frame_ledger", kind))
    with pytest.raises(rm.RobomindError, match="lost the snapshot that describes v2"):
        project.build()
    faults.assert_holds(project, built[1])
