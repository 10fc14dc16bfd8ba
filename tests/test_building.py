"""Builds are right, incremental and atomic."""

import asyncio
import os
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pytest

import robomind_assets as rm
from robomind_assets.model.records import EpisodeRow
from tests import oracle
from tests.factories import CAMERAS

both_modes = pytest.mark.parametrize("link", [False, True], ids=["copy", "link"])


def read_frames(project, release=None):
    """The frames table through stock pypaimon, with deletion vectors applied and links followed."""
    from pypaimon import CatalogFactory

    table = CatalogFactory.create({"warehouse": str(project.warehouse)}).get_table(f"{project.dataset}.frames")
    builder = (table.copy({"scan.tag-name": release}) if release else table).new_read_builder()
    rows = builder.new_read().to_arrow(builder.new_scan().plan().splits())
    return rows.sort_by([("episode_index", "ascending"), ("frame_index", "ascending")])


def assert_holds(project, paths, release=None):
    """The release is these files, in this order, down to the last byte."""
    data = project.open(release)
    assert data.episodes()["episode_key"].to_pylist() == [project.key(path) for path in paths]
    frames = read_frames(project, data.release)
    assert np.array_equal(frames["action"].to_pylist(), np.concatenate([oracle.action(path) for path in paths]))
    assert np.array_equal(
        frames["observation_state"].to_pylist(), np.concatenate([oracle.state(each) for each in paths])
    )
    for camera in CAMERAS:
        for column, group in ((f"observation_images_{camera}", "rgb"), (f"observation_depth_{camera}", "depth")):
            variants = [frames[name] for name in (column, f"{column}_link") if name in frames.column_names]
            expected = [
                each for path in paths for each in oracle.payloads(path, f"observations/{group}_images/{camera}")
            ]
            assert pa.compute.coalesce(*variants).to_pylist() == expected
    train = [path for path in paths if "success_episodes/train" in str(path)]
    oracle.assert_statistics(data.statistics()["action"], [oracle.action(path) for path in train])
    oracle.assert_statistics(data.statistics()["observation.state"], [oracle.state(path) for path in train])


@both_modes
def test_a_release_equals_its_files_and_a_rerun_writes_nothing(project, link):
    paths = [project.add("failed", outcome="failed_episodes"), project.add("a2"), project.add("a10", frames=9)]
    paths.append(project.add("b", split="val"))
    project.build(link=link)
    assert_holds(project, paths)
    efforts = [h5py.File(path)["puppet/joint_effort_left"][()] for path in paths]
    assert np.array_equal(read_frames(project)["puppet_joint_effort_left"].to_pylist(), np.concatenate(efforts))
    assert bool(project.files("*.blob")) != link

    before = project.files()
    results = project.build()
    assert project.files() == before
    assert (results["raw_files"].opened, results["release"].new) == (0, False)


@both_modes
def test_only_new_episodes_are_processed_and_indexes_hold(project, link):
    old = [project.add("m"), project.add("n")]
    project.build(link=link)
    new = project.add("a")
    results = project.build()
    assert results["raw_files"].opened == results["frames"].stored == 1
    assert results["canonical_actions"].updated == 1
    assert results["frames"].link == link
    assert_holds(project, [*old, new])
    assert_holds(project, old, "v1")


def test_a_changed_file_replaces_its_episode_in_one_commit(project):
    paths = [project.add(name) for name in "abc"]
    project.build()
    first, snapshot = read_frames(project), project.db.snapshot("frames").id
    project.add("b", seed=7, frames=20)
    project.build("*frames")
    assert project.db.snapshot("frames").id == snapshot + 1
    assert read_frames(project)["episode_index"].to_pylist() == [0] * 12 + [1] * 20 + [2] * 12
    project.build()
    assert_holds(project, paths)
    assert read_frames(project, "v1").equals(first)


@both_modes
def test_a_file_that_was_only_touched_is_not_stored_again(project, link):
    path = project.add("a")
    project.build(link=link)
    os.utime(path, ns=(1, 1))
    results = project.build()
    assert (results["frames"].stored, results["release"].new) == (0, False)


def test_a_missing_source_stays_until_pruned_and_keeps_its_index(project):
    a, b = project.add("a"), project.add("b")
    project.build()
    b.unlink()
    assert not project.build()["release"].new
    project.build(prune=True)
    assert_holds(project, [a])
    c = project.add("c")
    project.build()
    project.add("b")
    project.build()
    assert_holds(project, [a, b, c])
    assert project.open().episodes()["episode_index"].to_pylist() == [0, 1, 2]


def test_pruning_one_task_folder_spares_the_other_tasks(project):
    paths = [project.add("a", task="one"), project.add("b", task="two")]
    project.build()
    project.build(data=project.data / project.dataset / "one", prune=True)
    assert_holds(project, paths)


def test_an_empty_mount_point_prunes_nothing(project):
    project.add("a")
    project.build()
    shutil.rmtree(project.data / project.dataset)
    before = project.files()
    with pytest.raises(rm.RobomindError, match="No episodes under"):
        project.build(prune=True)
    assert project.files() == before


def test_copied_sources_can_all_be_deleted(project):
    linked, plain = project.add("a"), project.add("b")
    actions = [oracle.action(linked), oracle.action(plain)]
    blob = linked.rename(project.root / "blob")
    linked.symlink_to(blob)
    project.build()
    blob.unlink()  # As when a Hugging Face cache is cleared.
    assert not project.build()["release"].new
    shutil.rmtree(project.data)
    project.configure('curation = { exclude = "*/b/*" }')
    (built,) = rm.build(warehouse=project.warehouse, datasets=[project.dataset], config=project.config)
    assert (built.release, built.episodes, built.missing) == ("v2", 2, 2)
    oracle.assert_statistics(project.open().statistics()["action"], actions[:1])


def test_a_new_recipe_rewrites_no_picture_and_needs_no_source(project):
    kept, gone = project.add("a"), project.add("b")
    states = [oracle.state(kept), oracle.state(gone)]
    project.build()
    blobs = project.files("*.blob")
    gone.unlink()
    project.configure('action = "next_state"')
    results = project.build()
    assert (results["raw_files"].opened, results["frames"].stored) == (0, 0)
    assert project.files("*.blob") == blobs
    shifted = [np.concatenate([each[1:], each[-1:]]) for each in states]
    assert np.array_equal(read_frames(project)["action"].to_pylist(), np.concatenate(shifted))
    oracle.assert_statistics(project.open().statistics()["action"], shifted)
    assert np.array_equal(read_frames(project, "v1")["action"].to_pylist()[:12], oracle.action(kept))


def test_a_recipe_that_one_episode_cannot_meet_rejects_it_and_keeps_its_frames(project):
    paths = [project.add("a"), project.add("b", signals={"puppet/joint_effort_left": np.full((12, 7), np.nan)})]
    paths.append(project.add("c", signals={"puppet/joint_effort_left": None}))
    project.build()
    blobs = project.files("*.blob")
    project.configure('state = "puppet/joint_effort_left"')
    project.build()
    nan, missing = project.open().rejected()["reason"].to_pylist()
    assert "NaN at frame 0" in nan
    assert "puppet/joint_effort_left, which the state is made from, is missing" in missing
    project.configure("")
    project.build()
    assert_holds(project, paths)
    assert project.files("*.blob") == blobs


def test_a_recipe_that_no_episode_can_meet_stops_before_writing(project):
    project.add("a")
    project.build()
    before = project.files()
    project.configure('state = "puppet/typo"')
    with pytest.raises(rm.RobomindError, match=r"None of the 1 episodes .* puppet/typo"):
        project.build()
    assert project.files() == before


def test_a_release_is_refused_while_a_stage_is_behind(project):
    project.add("a")
    project.build()
    project.add("b")
    for done, behind in (
        (["*episodes"], "frames"),
        (["*frames"], "canonical_actions"),
        (["*canonical_actions", "episode_quality", "renditions"], "train_statistics"),
    ):
        project.build(*done)
        with pytest.raises(rm.RobomindError, match=f"`{behind}` is behind"):
            project.build("release")
    assert project.open().release == "v1"


def test_a_moved_data_root_is_relinked_for_old_releases_too(project):
    project.add("a")
    project.build(link=True)
    project.data = project.data.rename(project.root / "moved")
    results = project.build()
    assert (results["frames"].relinked, results["frames"].stored) == (1, 0)
    assert_holds(project, list(project.data.rglob("*.hdf5")))


def test_copy_turns_links_into_copies(project):
    paths = [project.add("a")]
    project.build(link=True)
    project.build(link=False)
    assert_holds(project, paths)
    assert project.open().episodes()["linked_path"].to_pylist() == [None]


def test_vectors_as_vortex(project):
    pytest.importorskip("vortex")
    project.configure('vector_format = "vortex"')
    paths = [project.add("a"), project.add("b")]
    project.build()
    project.add("a", seed=3)
    paths.append(project.add("c", signals={"extra": np.ones((12, 3), np.float32)}))
    project.build()
    assert project.files("*.vortex")
    assert_holds(project, paths)
    project.configure('vector_format = "parquet"')
    with pytest.raises(rm.RobomindError, match="another vector_format"):
        project.build()


def test_a_second_writer_waits_and_then_refuses(project):
    project.add("a")
    with project.run(), pytest.raises(rm.RobomindError, match="Another run is still writing"):
        project.build(wait_seconds=0.1)


def test_a_warehouse_of_a_later_format_is_refused(project):
    project.add("a")
    project.build()
    schema = project.warehouse / f"{project.dataset}.db" / EpisodeRow.table / "schema" / "schema-0"
    schema.write_text(schema.read_text().replace('"robomind.format-version": "1"', '"robomind.format-version": "2"'))
    with pytest.raises(rm.RobomindError, match="format version 2"):
        project.build()


def test_an_independent_engine_reads_every_table(project):
    rust = pytest.importorskip("pypaimon_rust.datafusion")
    paths = [project.add("a"), project.add("b")]
    project.configure('renditions = ["16x16"]')
    project.build()
    project.add("a", seed=5)
    project.build()
    engine = rust.SQLContext()
    engine.register_catalog("paimon", {"warehouse": str(project.warehouse)})

    def query(columns, table, rest=""):
        return pa.Table.from_batches(engine.sql(f"SELECT {columns} FROM paimon.{project.dataset}.{table} {rest}"))

    frames = query("action, observation_images_camera_front", "frames", "ORDER BY episode_index, frame_index")
    assert np.array_equal(frames["action"].to_pylist(), np.concatenate([oracle.action(path) for path in paths]))
    jpegs = [each for path in paths for each in oracle.payloads(path, "observations/rgb_images/camera_front")]
    assert frames["observation_images_camera_front"].to_pylist() == jpegs
    for table in ("raw_files", "episodes", "frame_ledger", "train_statistics", "release_episodes", "releases"):
        assert len(query("*", table)) == 2, table


def test_a_build_inside_an_event_loop_warns_of_nothing(project, recwarn):
    async def notebook_cell():
        return rm.build(project.data, project.warehouse, workers=1)

    project.add("a", frames=3, depth=False)
    assert asyncio.run(notebook_cell())[0].release == "v1"
    assert [warning for warning in recwarn if warning.category is RuntimeWarning] == []
