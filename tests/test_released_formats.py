"""A warehouse that a released version wrote opens whole, and later builds go on from it.

`warehouses/format-1.tar.xz` holds generated sources, and the warehouse that 0.1.0 built from them in another folder.
Never write it again: a new format gets an archive of its own.

- h5_agilex_3rgb: v1 has a, b and c, and rejects d. v2 replaces b and adds a rendition.
- cups: ALOHA raw pixels, copied. linked: the same, linked. cubes: LeRobot video, copied.
"""

import tarfile
from pathlib import Path

import av
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest

from robomind_assets.media.clips import ClipReader
from tests import faults, oracle
from tests.factories import AGILEX, FRONT, Project, is_red

ARCHIVE = Path(__file__).parent / "warehouses" / "format-1.tar.xz"


@pytest.fixture
def unpacked(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def pictures(release, key, rendition=None):
    clips = (release.clip(position, key, rendition) for position in range(len(release.episodes)))
    return np.concatenate([ClipReader(None, release.relinked).decode(clip, range(len(clip))) for clip in clips])


def build_stores_nothing(project):
    results = project.build()
    assert (results["frames"].stored, results["canonical_actions"].updated) == (0, 0)
    assert results["renditions"].updated == 0
    faults.gc(project)
    assert faults.verify(project).problems == []


def test_both_releases_hold_their_sources_and_a_third_follows(unpacked):
    project = Project(unpacked)
    project.configure('renditions = ["8x12"]')
    a, b, c, d = (next(project.data.glob(f"{AGILEX}/*/*/*/{name}/data/*.hdf5")) for name in "abcd")

    def assert_holds(name, paths):
        data = project.open(name)
        assert data.rejected()["episode_key"].to_pylist() == [project.key(d)]
        assert np.array_equal(data.source.canonical("action"), np.concatenate([oracle.action(each) for each in paths]))
        expected = [oracle.colour(path, "camera_front", frame) for path in paths for frame in range(6)]
        assert np.array_equal(pictures(data.source, FRONT).transpose(0, 3, 1, 2), expected)
        oracle.assert_statistics(data.statistics()["action"], [oracle.action(each) for each in paths if each != c])

    assert_holds("v1", [a, unpacked / "b-as-in-v1.hdf5", c])
    assert_holds("v2", [a, b, c])
    assert all(map(is_red, pictures(project.open("v2").source, FRONT, (8, 12)).transpose(0, 3, 1, 2)))
    build_stores_nothing(project)
    e = project.add("e", frames=6, size=(16, 24))
    assert project.build()["frames"].stored == 1
    assert_holds(None, [a, b, c, e])


@pytest.mark.parametrize("dataset", ["cups", "linked"])
def test_raw_pixels(unpacked, dataset):
    project = Project(unpacked, dataset=dataset)
    build_stores_nothing(project)
    expected = []
    for path in sorted((project.data / dataset).iterdir()):
        with h5py.File(path) as file:
            expected += list(file["observations/images/cam_high"])
    assert np.array_equal(pictures(project.open("v1").source, "observation.images.cam_high"), expected)


def test_video(unpacked):
    project = Project(unpacked, dataset="cubes")
    release = project.open("v1").source
    with av.open(next(project.data.glob("cubes/videos/*/*/*.mp4"))) as container:
        expected = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert np.array_equal(pictures(release, "observation.images.top"), expected)
    assert np.array_equal(release.canonical("action"), pq.read_table(project.data / "cubes/data")["action"].to_pylist())
    build_stores_nothing(project)
