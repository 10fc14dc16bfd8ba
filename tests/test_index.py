"""The cache of a release's columns: written in one pass, by one reader, and whole or not at all."""

import errno
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from robomind_assets.dataset.release_store import ReleaseStore
from robomind_assets.execution.engines.local import LocalEngine
from robomind_assets.lake import frames, paimon
from robomind_assets.lake.read import index
from robomind_assets.media.clips import ClipReader
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.records import StatisticsRow
from robomind_assets.pipeline import train_statistics
from tests import oracle
from tests.factories import CAMERAS, FRONT, Project

KEYS = ["observation.state", "action", *(f"observation.images.{camera}" for camera in CAMERAS)]


@pytest.fixture(scope="module", params=[False, True], ids=["copy", "link"])
def built(request, tmp_path_factory):
    """Two builds, and so two file groups."""
    project = Project(tmp_path_factory.mktemp("index"))
    project.paths = []
    for name in "ab":
        project.paths.append(project.add(name))
        project.build(link=request.param)
    return project


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ROBOMIND_CACHE", str(tmp_path))
    return tmp_path


@pytest.fixture
def opened(monkeypatch):
    paths, read = [], frames.read_parquet
    monkeypatch.setattr(frames, "read_parquet", lambda path, names: (paths.append(path), read(path, names))[1])
    return paths


def prepare(project, keys):
    ReleaseStore(project.open().source).prepare(keys)


def assert_right(project):
    release = project.open().source
    assert np.array_equal(release.canonical("action"), np.concatenate([oracle.action(each) for each in project.paths]))
    for position, path in enumerate(project.paths):
        for camera in CAMERAS:
            (picture,) = ClipReader().decode(release.clip(position, f"observation.images.{camera}"), [5])
            assert np.array_equal(picture.transpose(2, 0, 1), oracle.colour(path, camera, 5))


def test_a_first_open_reads_each_file_once(built, opened):
    prepare(built, KEYS)
    assert_right(built)
    assert len(opened) == len(set(opened)) == 4


def test_readers_that_want_the_same_columns_in_other_orders_write_them_once(built, opened):
    with ThreadPoolExecutor(4) as readers:
        for each in [readers.submit(prepare, built, KEYS[start:] + KEYS[:start]) for start in range(4)]:
            each.result(timeout=60)
    assert_right(built)
    assert len(opened) == 4


def test_any_one_file_of_the_cache_can_go(built, cache):
    prepare(built, KEYS)
    written = [path for path in cache.glob("releases/*/*") if path.suffix in (".npy", ".arrow")]
    assert len(written) > len(KEYS)
    for path in written:
        path.unlink()
        prepare(built, KEYS)
        assert_right(built)


def test_a_full_disk_leaves_no_half_of_a_column(built, cache, monkeypatch):
    def full(path, table):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    store = ReleaseStore(built.open().source)
    store.prepare(["episode_index"])
    with monkeypatch.context() as patch:
        patch.setattr(index, "write_table", full)
        with pytest.raises(RobomindError, match=r"The cache .* is full"):
            store.prepare(["action", FRONT])
    assert not [*cache.rglob("*partial"), *cache.rglob("*.npy")]
    assert_right(built)


def test_a_first_open_reads_only_the_files_that_no_cached_release_has(built, opened, monkeypatch):
    ReleaseStore(built.open("v1").source).prepare(KEYS)
    earlier, footers, blob_spans = list(opened), [], paimon.blob_spans
    monkeypatch.setattr(paimon, "blob_spans", lambda table, file: (footers.append(file), blob_spans(table, file))[1])
    prepare(built, KEYS)
    assert_right(built)
    assert len(earlier) == 2
    assert len(opened) == len(set(opened)) == 4
    assert {file.first_row_id for file in footers} <= {12}


@pytest.mark.parametrize(
    "damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"")], ids=["gone", "torn"]
)
def test_what_is_left_of_another_release_in_the_cache_is_passed_over(built, cache, damage):
    for pattern in ("*-origins.npy", "*[0-9a-f].npy", "*-places.arrow"):
        shutil.rmtree(cache / "releases", ignore_errors=True)
        ReleaseStore(built.open("v1").source).prepare(KEYS)
        for path in list(cache.glob(f"releases/*/{pattern}")):
            damage(path)
        prepare(built, KEYS)
        assert_right(built)


def test_statistics_and_readers_take_nothing_stale_from_the_cache_and_read_only_what_changed(
    project, cache, opened, monkeypatch
):
    monkeypatch.setattr(LocalEngine, "is_warm", False)  # So that the reads are made here, where they are counted.
    monkeypatch.setattr(train_statistics, "BLOCK_ROWS", 24)

    def files_read_for_statistics(actions):
        project.build("*episode_quality", "canonical_actions")
        opened.clear()
        project.build("train_statistics")
        count = len(opened)
        (row,) = (row for row in project.db.rows(StatisticsRow) if row.feature == "action")
        exact = np.concatenate(actions).astype(np.float64)
        np.testing.assert_allclose([row.mean, row.q10], [exact.mean(axis=0), np.quantile(exact, 0.1, axis=0)])
        project.build("release")
        assert np.array_equal(project.open().source.canonical("action"), exact)
        return count

    paths = {}
    for name, seed in (("a", 0), ("b", 1), ("c", 2), ("a", 3)):
        paths[name] = project.add(name, seed=seed, cameras=CAMERAS[:1], depth=False)
        assert files_read_for_statistics(list(map(oracle.action, paths.values()))) == 1

    for path in cache.glob("releases/*/*.npz"):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    project.db.replace(StatisticsRow, [])
    assert files_read_for_statistics(list(map(oracle.action, paths.values()))) == 3

    project.configure('action = ["puppet/joint_position_left", "puppet/joint_position_right"]')
    assert files_read_for_statistics(list(map(oracle.state, paths.values()))) == 3
