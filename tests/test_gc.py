"""`robomind gc` removes all that is not needed, and nothing else."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from pypaimon import CatalogFactory, Schema

import robomind_assets as rm
from robomind_assets import storage
from robomind_assets.lake import paimon
from robomind_assets.lake import paths as places
from robomind_assets.lake.paimon import Table
from robomind_assets.lake.read.release import Release
from robomind_assets.lake.write import publishing
from robomind_assets.media.clips import ClipReader
from tests import faults
from tests.factories import FRONT, Project, robomind
from tests.faults import add, clone, content, folder, gc, jpegs, releases
from tests.s3_server import s3  # noqa: F401


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """v1 holds a and b in one group, v2 adds c, and v3 replaces b and c: one group is half dead, and one dead."""
    project = Project(tmp_path_factory.mktemp("template"))
    add(project, "a"), add(project, "b")
    project.build()
    add(project, "c")
    project.build()
    paths = [add(project, "a"), add(project, "b", seed=1), add(project, "c", seed=2)]
    project.build()
    return project, paths


@pytest.fixture
def built(template, tmp_path):
    return clone(template[0], tmp_path), template[1]


def sizes(project):
    return {path: path.stat().st_size for path in project.files() if path.name != "EARLIEST"}


def test_every_release_stays_and_the_bytes_are_those_reported(built):
    project, _ = built
    expected, before = {name: content(project, name) for name in releases(project)}, sizes(project)
    written = project.files()
    planned = gc(project, dry_run=True)
    assert project.files() == written
    collected = gc(project)
    gone = before.keys() - sizes(project).keys()
    assert (collected.files, collected.freed_bytes) == (len(gone), sum(before[path] for path in gone))
    assert (planned.freed_bytes, collected.kept_bytes) == (collected.freed_bytes, sum(sizes(project).values()))
    assert [path.name for path in folder(project, "frames").glob("snapshot/snapshot-*")] == ["snapshot-6"]
    assert {name: content(project, name) for name in releases(project)} == expected
    assert gc(project).files == 0
    assert not project.build()["release"].new


def test_dropping_releases_frees_dead_groups_and_other_engines_still_read(built):
    project, paths = built
    old = faults.read(project, "frames", "v2")[faults.PICTURE][-1].as_py()
    arguments = "gc", "--warehouse", project.warehouse, "--drop-release", "v1", "--drop-release", "v2", "--json"
    assert json.loads(robomind(*arguments).stdout)[0]["dropped"] == ["v1", "v2"]
    assert not any(old in path.read_bytes() for path in project.files("*.blob"))
    assert not project.files("tag-v[12]")
    faults.assert_no_orphans(project)
    faults.assert_holds(project, paths)
    with pytest.raises(rm.RobomindError, match="Unknown release 'v1'"):
        project.open("v1")

    engine = pytest.importorskip("pypaimon_rust.datafusion").SQLContext()
    engine.register_catalog("paimon", {"warehouse": str(project.warehouse)})
    for table in (path.name for path in folder(project, "").iterdir() if path.is_dir()):
        order = "ORDER BY episode_index, frame_index" if table == "frames" else ""
        batches = engine.sql(f"SELECT * FROM paimon.{project.dataset}.{table} {order}")
        assert sum(map(len, batches)) == len(faults.read(project, table))
        if table == "frames":
            pictures = pa.Table.from_batches(batches)[faults.PICTURE].to_pylist()
            assert pictures == [each for path in paths for each in jpegs(path)]


def test_a_dropped_name_is_never_used_again(built):
    project, paths = built
    before = project.files()
    with pytest.raises(rm.RobomindError, match="Unknown release 'v9'"):
        gc(project, "v1", "v9")
    assert gc(project, "v3", dry_run=True).dropped == ["v3"]
    assert project.files() == before
    gc(project, "v3")
    assert project.open().release == "v2"
    results = project.build()
    assert (results["frames"].stored, releases(project)) == (0, ["v1", "v2", "v4"])
    faults.assert_holds(project, paths)


def test_what_is_not_ours_is_left_alone(built):
    project, _ = built
    catalog = CatalogFactory.create({"warehouse": str(project.warehouse)})
    rows = pa.table({"note": ["mine"]})
    catalog.create_table(f"{project.dataset}.notes", Schema.from_pyarrow_schema(rows.schema), False)
    for _ in range(2):
        builder = catalog.get_table(f"{project.dataset}.notes").new_batch_write_builder().overwrite()
        writer = builder.new_write()
        writer.write_arrow(rows)
        builder.new_commit().commit(writer.prepare_commit())
        writer.close()
    catalog.get_table(f"{project.dataset}.frames").create_tag("mine", 3)
    tagged = faults.read(project, "frames", "mine")
    strays = [folder(project, name) for name in ("README", "frames/bucket-0/data-mine.parquet", "frames/manifest/x")]
    orphans = [f"bucket-0/data-{uuid.uuid4()}-0.blob", f"tag/.tag-v4.{uuid.uuid4()}.tmp"]
    for path in [*strays, *(folder(project, "frames") / name for name in orphans)]:
        path.write_text("x")
    theirs = {*strays, *(path for path in project.files() if "notes" in path.parts)}
    gc(project, "v1", "v2")
    assert theirs <= project.files().keys()
    assert not any((folder(project, "frames") / name).exists() for name in orphans)
    assert faults.read(project, "frames", "mine").equals(tagged)


@pytest.mark.parametrize("dies_in", ["frames", "release"])
def test_after_a_run_that_died_between_two_commits(project, monkeypatch, dies_in):
    paths = [add(project, "a")]
    project.build()
    paths.append(add(project, "b"))
    commit = Table.commit

    def die(*arguments, **options):
        if dies_in == "release" or arguments[0].path.endswith("/frames"):
            raise KeyboardInterrupt
        return commit(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(*((Table, "commit") if dies_in == "frames" else (publishing, "write_record")), die)
        with pytest.raises(KeyboardInterrupt):
            project.build()
    freed = gc(project).freed_bytes_by_kind
    assert freed["tags" if dies_in == "release" else "data"] > 0
    assert not project.files("tag-v2")
    faults.assert_no_orphans(project)
    assert project.build()["frames"].stored == (dies_in == "frames")
    faults.assert_holds(project, paths, "v2")


def test_it_waits_for_a_build_and_disturbs_no_reader(built):
    project, paths = built
    release = Release(str(project.warehouse), project.dataset, "v3")
    staged = folder(project, "frames") / "bucket-0" / f"data-{uuid.uuid4()}-0.blob"
    with ThreadPoolExecutor(1) as thread:
        with project.run():
            staged.write_text("being written")
            with pytest.raises(rm.RobomindError, match="still writing"):
                gc(project, wait_seconds=0.05)
            collecting = thread.submit(gc, project, "v1", "v2")
            assert staged.exists()
        while True:
            done = collecting.done()
            (group, *_) = release.groups(release.rows()[:1])
            clip = group.clip(group.episodes[0], group.episodes[0].streams.camera(FRONT))
            assert list(ClipReader().fetch([(clip, frame) for frame in range(6)])) == jpegs(paths[0])
            if done:
                break
    assert collecting.result().dropped == ["v1", "v2"]


def test_an_unreadable_manifest_stops_it_before_it_removes_anything(built):
    project, _ = built
    tag = json.loads((folder(project, "frames") / "tag" / "tag-v1").read_text())
    (folder(project, "frames") / "manifest" / tag["deltaManifestList"]).unlink()
    before = project.files()
    with pytest.raises(rm.RobomindError, match=r"Nothing was removed.*tag-v1"):
        gc(project, "v2")
    assert project.files() == before


def test_older_manifests_are_searched_only_for_files_that_the_newest_snapshot_lacks(project, monkeypatch):
    monkeypatch.setattr(paimon.commits, "MOST_MANIFESTS", 4)
    for name in "abcde":
        add(project, name)
        project.build()
    read, reader = [], paimon.Manifests._read_changes

    def noting(self, name):
        read.extend(folder(project, "frames").glob(f"manifest/{name}"))
        return reader(self, name)

    monkeypatch.setattr(paimon.Manifests, "_read_changes", noting)
    gc(project)
    newest = len(read)
    (folder(project, "frames") / "bucket-0" / f"data-{uuid.uuid4()}-0.blob").write_text("x")
    read.clear()
    assert gc(project).freed_bytes_by_kind["data"] == 1
    assert newest <= 4 < len(read) == len(set(read))
    assert faults.verify(project).problems == []


def test_a_folder_that_is_no_warehouse_is_refused(built, tmp_path):
    with pytest.raises(rm.RobomindError, match="does not exist"):
        places.built_datasets(str(tmp_path / "elsewhere"))
    with pytest.raises(rm.RobomindError, match="Unknown dataset"):
        places.built_datasets(str(built[0].warehouse), ["../other"])


def test_repair_verify_and_gc_on_s3(project, s3):  # noqa: F811
    project.warehouse = f"{s3}/warehouse"
    path = add(project, "a")
    project.build()
    bucket = f"{project.db.folder}/frames/bucket-0"
    (blob,) = (f"{bucket}/{name}" for name in storage.children(bucket) if name.endswith(".blob"))
    damaged = bytearray(storage.read_bytes(blob))
    damaged[100] ^= 1
    storage.write_bytes(blob, bytes(damaged))
    storage.write_bytes(f"{project.db.folder}/frames/snapshot/snapshot-2", b"")
    assert [each.episode_key for each in faults.verify(project).problems] == [project.key(path)]
    assert project.build()["frames"].stored == 1
    assert gc(project, "v1").freed_bytes_by_kind["data"] > len(damaged)
    assert not storage.exists(blob)
    verified = faults.verify(project)
    assert (verified.releases, verified.problems, verified.pictures) == (["v2"], [], 6)
    assert gc(project).files == 0
