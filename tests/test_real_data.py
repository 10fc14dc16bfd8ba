"""Holds the whole pipeline to plain h5py, on a RoboMIND folder or archive of your own:

    pytest tests/test_real_data.py --real-data DOWNLOAD

It copies the episodes to a temporary folder, which `--basetemp` moves. Without the option it uses a generated sample.
"""

import importlib.util
import shutil
import tarfile
from collections import defaultdict
from pathlib import Path

import h5py
import numpy as np
import pytest

import robomind_assets as rm
from tests import downloads, oracle
from tests.factories import Project, robomind
from tests.robots import FRANKA, single_arm

PICTURES_PER_CAMERA = 8
# OpenCV and our decoder may round a JPEG's pixels differently.
PIXEL_LEVELS = 2


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """Two AgileX files, and an archive of a Franka's."""
    project = Project(root := tmp_path_factory.mktemp("download"))
    project.add("a", frames=5)
    project.add("b", frames=6, split="val")
    file = single_arm(root / "loose.hdf5", np.random.default_rng(0), 7, 7, ["camera_top"], (32, 48))
    (project.data / FRANKA).mkdir()
    with tarfile.open(project.data / FRANKA / "pick.tar.gz", "w:gz") as archive:
        archive.add(file, "pick/success_episodes/train/c/data/trajectory.hdf5")
    return project.data


@pytest.fixture(scope="module")
def download(request):
    given = request.config.getoption("--real-data")
    return request.config.invocation_params.dir / given if given else request.getfixturevalue("sample")


@pytest.fixture(scope="module")
def built(download, tmp_path_factory):
    warehouse = tmp_path_factory.mktemp("warehouse")
    return warehouse, build(download, warehouse)


def build(download, warehouse):
    # A settings file in the download would change what is stored.
    (config := warehouse / "robomind.toml").touch()
    return rm.build(download, warehouse, config=config)


def test_every_episode_is_as_h5py_reads_it(download, built):
    found = differences(download, *built)
    assert not found, f"{len(found)} differences:\n" + "\n".join(found[:50])


def test_it_verifies_and_a_second_build_finds_nothing_new(download, built):
    robomind("verify", "--warehouse", built[0])
    assert [result.dataset for result in build(download, built[0]) if result.new or result.stored] == []


def test_the_comparison_notices_each_kind_of_difference(request, sample, built, tmp_path):
    if request.config.getoption("--real-data"):
        pytest.skip("it changes the generated sample")
    changed = shutil.copytree(sample, tmp_path / "data")
    first, second = sorted(changed.rglob("*.hdf5"))
    with h5py.File(first, "r+") as file:
        file["master/joint_position_left"][2, 0] += 1e-3
        file["observations/rgb_images/camera_front"][0] = file["observations/rgb_images/camera_front"][1]
        file["puppet/new_signal"] = np.ones(5)
    second.parent.parent.rename(second.parents[2] / "unseen")
    found = "\n".join(differences(changed, *built))
    for problem in (
        ": action differs",
        ": master/joint_position_left differs",
        ": observation.images.camera_front differs in frame 0",
        ": puppet/new_signal is not stored",
        "unseen/data/trajectory.hdf5 is readable, and was not built",
        "b/data/trajectory.hdf5 is in the release, and h5py found no such episode",
        "the statistics of action differ",
    ):
        assert problem in found


def differences(download, warehouse, results):
    releases = [rm.open(warehouse, result.dataset) for result in results if result.release]
    stored = {key: data for data in releases for key in data.episodes()["episode_key"].to_pylist()}
    rejected = {key: reason for result in results for key, reason in result.rejected.items()}
    repeated = {name for result in results for name in result.duplicates}
    found, seen, train = [], set(), defaultdict(list)
    for path, content in downloads.sources(download):
        names = [Path(*path.parts[start:]).as_posix() for start in range(len(path.parts))]
        key = next((name for name in names if name in stored or name in rejected), None)
        if key in seen or repeated.intersection(names):
            continue
        try:
            expected = downloads.read(path, content, PICTURES_PER_CAMERA)
        except (OSError, KeyError, ValueError) as error:
            print(f"{path} is no sound episode: {error!r}")
            continue
        if key not in stored:
            found.append(f"{path} is readable, and was not built. {rejected.get(key, 'The build did not see it.')}")
            continue
        seen.add(key)
        episode = stored[key].episode(key)
        problems = [*_of_labels(episode.info, path, expected), *_of_values(episode, expected)]
        if importlib.util.find_spec("torch"):
            problems += _of_samples(stored[key], key, expected)
        found += [f"{key}: {problem}" for problem in problems]
        if episode.info["default"] and episode.info["split"] == "train":
            train[stored[key]].append({"observation.state": expected.state, "action": expected.action})
    found += [f"{key} is in the release, and h5py found no such episode" for key in sorted(stored.keys() - seen)]
    for data, episodes in train.items():
        for feature in ("observation.state", "action"):
            try:
                oracle.assert_statistics(data.statistics()[feature], [episode[feature] for episode in episodes])
            except AssertionError:
                found.append(f"{data.name}: the statistics of {feature} differ")
    print(f"Compared {len(seen)} episodes.")
    return found if seen else [*found, f"{download} holds no RoboMIND episode."]


def _of_labels(info, path, expected):
    labels = {"success": "success_episodes" in path.parts, "split": "val" if path.parts[-4] == "val" else "train"}
    if labels["success"]:
        labels["task"] = path.parts[path.parts.index("success_episodes") - 1]
    if expected.instruction:
        labels["instruction"] = expected.instruction
    return [f"{name} is {info[name]!r}, not {value!r}" for name, value in labels.items() if info[name] != value]


def _of_values(episode, expected):
    for name, values in {"observation.state": expected.state, "action": expected.action, **expected.signals}.items():
        column = next((column for column in (f"full_rate/{name}", name) if column in episode), None)
        if column is None:
            yield f"{name} is not stored"
        elif not np.array_equal(np.ravel(episode[column]), np.ravel(values), equal_nan=True):
            yield f"{name} differs"
    for camera, pictures in expected.pictures.items():
        if camera not in episode:
            yield f"{camera} is not stored"
        elif wrong := [frame for frame, picture in pictures.items() if not _alike(episode[camera][frame], picture)]:
            yield f"{camera} differs in frame {wrong[0]}"


def _of_samples(data, key, expected):
    """Training's own path: the batch of the frames whose pictures were read."""
    colour = {camera: pictures for camera, pictures in expected.pictures.items() if ".images." in camera}
    frames = list(next(iter(colour.values()), [0]))
    options = {"where": {"episode_key": key}, "include_failed": True, "offsets": {"action": [0, 1]}, "tail": "pad"}
    windows = data.windows(None, cameras=[], **options)
    actions = np.concatenate([batch["action"][:, 0] for batch in windows.loader(256)])
    # Training holds the state where the clock has a gap.
    if len(windows.episode_bounds) == 2 and not np.array_equal(actions, expected.action):
        yield "training's actions differ"
    for camera, pictures in colour.items():
        size = pictures[frames[0]].shape[:2]
        batch = data.windows(None, cameras=[camera.rpartition(".")[2]], image_size=size, **options).batch(frames)
        if not all(map(_alike, batch[camera].permute(0, 2, 3, 1).numpy(), pictures.values(), strict=True)):
            yield f"training's {camera} differs"


def _alike(ours, theirs):
    if ours.shape != theirs.shape:
        return False
    if ours.shape[-1] == 1:  # Depth, which the publisher takes for metres if no reading is above 100.
        return np.array_equal(ours, theirs) or (theirs.max() <= 100 and np.allclose(ours, theirs * 1000.0, atol=0.5))
    return np.abs(ours.astype(int) - theirs).max() <= PIXEL_LEVELS
