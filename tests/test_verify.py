"""`robomind verify` finds what is damaged, and the next build repairs it."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from pypaimon.manifest.manifest_file_manager import ManifestFileManager
from pypaimon.read.reader import format_blob_reader, format_pyarrow_reader

from robomind_assets.lake.write import ledger
from robomind_assets.maintenance.verify import command as verification
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.records import StatisticsRow
from robomind_assets.pipeline import train_statistics
from tests import faults
from tests.factories import FRONT, Project, robomind
from tests.faults import add, clone, flip, folder, jpegs, verify
from tests.lerobot_data import bottle_v21


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """v1 holds a and b in one group, and v2 adds c."""
    project = Project(tmp_path_factory.mktemp("template"))
    project.configure('renditions = ["8x8"]')
    paths = [add(project, "a"), add(project, "b")]
    project.build()
    paths.append(add(project, "c"))
    project.build()
    return project, paths


@pytest.fixture
def built(template, tmp_path):
    project = clone(template[0], tmp_path)
    project.data = shutil.copytree(project.data, tmp_path / "data")
    return project, [project.data / template[0].key(path) for path in template[1]]


def holding(project, payload):
    (path,) = (path for path in project.files("*.blob") if payload in path.read_bytes())
    return path


def found(project):
    return [(each.episode_key or each.table, each.releases) for each in verify(project).problems]


def test_each_picture_is_read_once_and_nothing_is_written(built, monkeypatch, tmp_path):
    project, paths = built
    project.configure('renditions = ["8x8"]\naction = "next_state"')
    project.build()
    monkeypatch.setenv("ROBOMIND_CACHE", str(tmp_path / "cache"))
    before = project.files()
    with project.run():  # A running build does not hold it up.
        verified = verify(project)
    renditions = faults.read(project, "frames")[f"{faults.PICTURE}_8x8"].to_pylist()
    assert (verified.releases, verified.problems, verified.pictures) == (["v1", "v2", "v3"], [], 2 * 18)
    assert verified.picture_bytes == sum(map(len, [*renditions, *(each for path in paths for each in jpegs(path))]))
    assert project.files() == before
    assert not (tmp_path / "cache").exists()


def test_one_flipped_bit_is_found_and_repaired(built):
    project, paths = built
    payload, key = jpegs(paths[1])[4], project.key(paths[1])
    flip(holding(project, payload), payload)
    done = robomind("verify", "--warehouse", project.warehouse, "--workers", 1, check=False)
    assert done.returncode == 1
    assert f"{key} in v1, v2\n    Camera camera_front, frame 4:" in done.stdout
    assert "Run `robomind build`" in done.stdout

    assert project.build()["frames"].stored == 1
    faults.assert_holds(project, paths, "v3")
    verified = verify(project)
    assert [(each.episode_key, each.releases) for each in verified.problems] == [(key, ["v1", "v2"])]
    (remedy,) = verified.remedies
    assert f"robomind gc {project.dataset} --drop-release v1 --drop-release v2" in remedy
    assert project.build()["frames"].stored == 0

    faults.gc(project, "v1", "v2")
    done = robomind("verify", "--warehouse", project.warehouse, "--workers", 1, "--json")
    assert [(each["ok"], each["releases"]) for each in json.loads(done.stdout)] == [(True, ["v3"])]


def test_a_flipped_bit_in_a_rendition(built):
    project, paths = built
    payload = faults.read(project, "frames")[f"{faults.PICTURE}_8x8"][-1].as_py()
    flip(holding(project, payload), payload)
    assert found(project) == [(project.key(paths[2]), ["v2"])]


def _signals_of_first_group(project):
    files = (path for path in faults.data_files(project, "v1") if path.suffix == ".parquet")
    return next(path for path in files if "puppet_joint_effort_left" in pq.read_schema(path).names)


def _flip_an_effort(project, paths):
    """Efforts feed neither the state nor the action, so only their page's checksum can tell."""
    path = _signals_of_first_group(project)
    columns = pq.read_metadata(path).row_group(0).to_dict()["columns"]
    chunk = next(each for each in columns if each["path_in_schema"].startswith("puppet_joint_effort_left"))
    start = chunk["dictionary_page_offset"] or chunk["data_page_offset"]
    flip(path, path.read_bytes()[start : start + chunk["total_compressed_size"]])


HARMS = {
    "blob cut short": lambda project, paths: os.truncate(holding(project, jpegs(paths[0])[0]), 1000),
    "parquet missing": lambda project, paths: _signals_of_first_group(project).unlink(),
    "signal flipped": _flip_an_effort,
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_broken_file_has_its_whole_group_stored_again(built, harm):
    project, paths = built
    HARMS[harm](project, paths)
    assert found(project) == [(project.key(path), ["v1", "v2"]) for path in paths[:2]]
    assert project.build()["frames"].stored == 2
    faults.assert_holds(project, paths, "v3")
    assert verify(project, "v3").problems == []


def test_a_flipped_bit_in_a_signal_is_an_error_for_readers_too(built, monkeypatch, tmp_path):
    project, paths = built
    monkeypatch.setenv("ROBOMIND_CACHE", str(tmp_path / "cache"))
    _flip_an_effort(project, paths)
    release = project.open().source
    with pytest.raises(RobomindError, match=r"\.parquet does not read back .*CRC.* Run `robomind verify`"):
        release.signal(release.layout(0).signal("puppet/joint_effort_left"))


def test_a_build_that_replaces_a_damaged_release_does_not_compare_itself_with_it(built, tmp_path):
    project, _ = built
    for path in folder(project, "release_episodes").glob("bucket-0/*"):
        path.write_bytes(b"")
    verify(project)
    done = robomind("build", "--data", project.data, cwd=project.root, env={"ROBOMIND_CACHE": str(tmp_path / "cache")})
    assert "published v3" in done.stdout


def test_without_its_source_a_damaged_episode_is_left_out_until_it_is_whole(built):
    project, paths = built
    project.build()  # The episodes follow their sources into this copy of the project.
    payload = jpegs(paths[1])[0]
    blob, original = holding(project, payload), paths[1].rename(project.root / "away")
    flip(blob, payload)
    verify(project)
    project.build()
    assert "damaged" in project.open().rejected()["reason"][0].as_py()
    assert len(project.open().episodes()) == 2

    blob.write_bytes(blob.read_bytes().replace(_flipped(payload), payload))
    assert found(project) == []
    assert project.build()["frames"].stored == 0
    original.rename(paths[1])
    faults.assert_holds(project, paths)


def _flipped(payload):
    flipped = bytearray(payload)
    flipped[len(payload) // 2] ^= 4
    return bytes(flipped)


def test_linked_sources_after_a_move_and_after_rot(project):
    add(project, "a"), add(project, "b")
    project.build(link=True)
    project.data = project.data.rename(project.root / "moved")
    paths = sorted(project.data.rglob("*.hdf5"))
    project.build()
    verified = verify(project)
    assert (verified.problems, verified.pictures) == ([], 12)

    payload = jpegs(paths[1])[2]
    flip(paths[1], payload)
    assert found(project) == [(project.key(paths[1]), ["v1", "v2"])]
    # Linking it again would only give the rot a checksum of its own.
    assert project.build()["frames"].stored == 0
    assert project.open().rejected()["episode_key"].to_pylist() == [project.key(paths[1])]
    flip(paths[1], _flipped(payload))
    project.build()
    faults.assert_holds(project, paths)


def test_a_flipped_bit_in_video(tmp_path):
    project = Project(tmp_path, dataset="bottle")
    bottle_v21(project.data / "bottle")
    project.build()
    blob = max(project.files("*.blob"), key=lambda path: path.stat().st_size)
    flip(blob, blob.read_bytes()[40:60])
    ((key, _),) = found(project)
    assert project.build(link=True)["frames"].stored == 1
    assert found(project) == [(key, ["v1"])]


def test_wrong_statistics_are_found_and_measured_again(project):
    paths = [add(project, "a")]
    project.build("*train_statistics", "renditions")
    rows = project.db.rows(StatisticsRow)
    rows[0].q90[3] += 1e-6
    project.db.replace(StatisticsRow, rows)
    project.build()
    assert found(project) == [("train_statistics", ["v1"])]
    project.build()
    faults.assert_holds(project, paths, "v2")
    assert found(project) == [("train_statistics", ["v1"])]


@pytest.mark.slow
def test_releases_that_only_add_episodes_share_their_passes_and_not_their_faults(project, monkeypatch):
    add(project, "a", split="val")
    project.build()
    for name in "bcd":
        add(project, name)
        project.build("*train_statistics", "renditions")
        if name == "c":
            rows = project.db.rows(StatisticsRow)
            rows[1].q10[0] += 1e-6
            project.db.replace(StatisticsRow, rows)
        project.build()
    add(project, "e", split="val")
    project.build()
    add(project, "b", seed=1)
    project.build()
    passes, compute = [], train_statistics.compute

    def noting(run, steps):
        passes.append([len(groups) for _, groups in steps])
        return compute(run, steps)

    monkeypatch.setattr(train_statistics, "compute", noting)
    assert found(project) == [("train_statistics", ["v3"])]
    assert passes == [[0, 1, 1, 1, 0], [3]]


def test_no_manifest_is_read_again_for_another_release_and_no_footer_stays_in_memory(built, monkeypatch):
    project, _ = built
    read, names = ManifestFileManager.read, []
    monkeypatch.setattr(
        ManifestFileManager, "read", lambda *given, **options: (names.append(given[1]), read(*given, **options))[1]
    )
    monkeypatch.setattr(format_pyarrow_reader, "_FILE_FORMAT_DATASET_CACHE", None)
    footers = len(format_blob_reader._BLOB_INDEX_CACHE)
    assert found(project) == []
    assert len(names) == len(set(names)) > 10
    add(project, "d"), project.build(), project.open().episode(3)[FRONT][0]
    assert format_pyarrow_reader._FILE_FORMAT_DATASET_CACHE is None
    assert len(format_blob_reader._BLOB_INDEX_CACHE) == footers


def test_a_damaged_record_table_is_named_to_a_build(built):
    project, _ = built
    for path in folder(project, "episodes").rglob("*.parquet"):
        flip(path, path.read_bytes()[30:50])
    with pytest.raises(RobomindError, match=r"episodes/bucket-0/.*does not read back.*Restore it from a backup"):
        project.build()


def test_frames_that_do_not_read_are_no_fault_of_the_releases_before_them(built):
    project, paths = built
    for path in faults.data_files(project, "v2") - faults.data_files(project, "v1"):
        path.write_bytes(b"")
    assert found(project) == [(project.key(paths[2]), ["v2"])]


def test_lost_tags_manifests_and_deletions(built):
    project, _ = built
    add(project, "a", seed=1)
    project.build()
    (folder(project, "episodes") / "tag" / "tag-v1").unlink()
    tag = json.loads((folder(project, "frames") / "tag" / "tag-v2").read_text())
    (folder(project, "frames") / "manifest" / tag["deltaManifestList"]).write_bytes(b"Obj")
    path = folder(project, "frames") / "tag" / "tag-v3"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"indexManifest": None}))
    assert found(project) == [("episodes", ["v1"]), ("frames", ["v2"]), ("frames", ["v3"])]
    assert verify(project, "v3").problems[0].cause == "It holds 24 rows, and 18 are on record."
    with pytest.raises(RobomindError, match="Unknown release 'v4'"):
        verify(project, "v4")


def _verify_as_nobody(project):
    faults.fork_worker()
    verify(project)  # Loads what it needs while it may still read the program's files.
    flip(holding(project, payload := jpegs(next(project.data.rglob("*.hdf5")))[0]), payload)
    settings = project.settings()
    for path in [project.warehouse, *project.warehouse.rglob("*")]:
        path.chmod(0o555)
    if os.getuid() == 0:
        os.setuid(65534)
    verified = verification.verify(settings, project.dataset)
    assert len(verified.problems) == 1
    assert "Nothing could be marked for repair" in verified.remedies[0]


def test_a_read_only_warehouse(built, open_folder):
    project = clone(built[0], open_folder)
    assert faults.in_victim(_verify_as_nobody, project) == 0
    assert not any(row.damaged for row in ledger.read(project.db).values())


@pytest.fixture
def open_folder():
    """A folder that any user can reach, which pytest's own are not."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)
