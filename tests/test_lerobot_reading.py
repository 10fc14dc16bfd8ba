"""The facade and the `paimon` storage format, against h5py and against stock `LeRobotDataset`."""

import pickle
import shutil
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import robomind_assets as rm
from tests import lerobot_data, oracle
from tests.factories import FRONT, is_red
from tests.lerobot_checks import assert_same_item, curated, imported, lerobot_warnings
from tests.lerobot_data import DEPTH, TOP, WRIST, lerobot

torch = pytest.importorskip("torch")
pytestmark = lerobot_warnings

BOTTLE_CAMERA = "observation.images.cam_high"
WINDOWS = {"action": [-0.1, 0, 0.1, 0.7], "next.done": [0, 0.1], "observation.grid": [0], TOP: [-0.2, 0], WRIST: [0]}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return curated(tmp_path_factory.mktemp("curated"))


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """`recorded(kind)` is a dataset written by LeRobot, and its release."""

    @cache
    def make(kind):
        root = tmp_path_factory.mktemp(kind)
        source = getattr(lerobot_data, f"{kind}_dataset")(root / "source", depth="uint16")
        return source, imported(source, root).open()

    return make


def stock(root, **options):
    with lerobot() as LeRobotDataset:
        return LeRobotDataset("test/data", root=root, **options)


def native(data, split="train", **options):
    with lerobot():
        return stock(data.lerobot_root(split), **options)


def test_lerobots_episode_numbers_lead_back_to_the_release(built):
    project, episodes = built
    data = project.open()
    keys = [data.episode(index).info["episode_key"] for index in data.lerobot(None).release_episode_indices]
    assert keys == [project.key(path) for path, _, _ in episodes]


@pytest.mark.parametrize("opened", [rm.Dataset.lerobot, native], ids=["facade", "native"])
def test_curated_episodes_are_renumbered_without_gaps(built, opened):
    project, episodes = built
    frames = opened(project.open(), None, return_uint8=True)
    items = iter(frames[index] for index in range(len(frames)))
    index = 0
    for number, (path, kept, task) in enumerate(episodes):
        for frame, stored in enumerate(range(kept.start, kept.stop)):
            item = next(items)
            assert (item["index"], item["episode_index"], item["frame_index"]) == (index, number, frame)
            assert (item["task"], item["task_index"], item["timestamp"]) == (task, number % 3, np.float32(frame / 30))
            np.testing.assert_array_equal(item["observation.state"], oracle.state(path)[stored])
            assert item[FRONT].shape == (3, 32, 48)
            assert is_red(item[FRONT])
            if task != "place":
                np.testing.assert_array_equal(item[FRONT], oracle.colour(path, "camera_front", stored))
            index += 1
    assert len(frames) == index
    assert len(opened(project.open())) == index - len(opened(project.open(), "val")) == 17
    train = np.concatenate([oracle.action(path)[kept] for path, kept, _ in episodes[:3]])
    np.testing.assert_allclose(frames.meta.stats["action"]["mean"], train.mean(axis=0, dtype=np.float64))


@given(offsets=st.lists(st.integers(-9, 9), min_size=1, max_size=4), chosen=st.sets(st.integers(0, 3), min_size=1))
def test_windows_stop_at_the_trims(built, offsets, chosen):
    project, episodes = built
    windows = {"action": [offset / 30 for offset in offsets]}
    frames = project.open().lerobot(None, episodes=chosen, delta_timestamps=windows)
    batch = frames.batch(range(len(frames)))
    actions = [oracle.action(episodes[each][0])[episodes[each][1]] for each in sorted(chosen)]
    reached = [(each, [frame + offset for offset in offsets]) for each in actions for frame in range(len(each))]
    np.testing.assert_array_equal(batch["action"], [each.take(at, axis=0, mode="clip") for each, at in reached])
    assert batch["action_is_pad"].tolist() == [[not 0 <= i < len(each) for i in at] for each, at in reached]
    assert dict(frames.absolute_to_relative_idx) == {index: at for at, index in enumerate(batch["index"].tolist())}


@pytest.mark.parametrize("kind", ["image", "video"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"delta_timestamps": WINDOWS | {DEPTH: [0]}, "return_uint8": True},
        {"delta_timestamps": WINDOWS, "episodes": [2, 1], "depth_output_unit": "m", "image_transforms": torch.neg},
    ],
    ids=["plain", "windows", "filtered"],
)
def test_items_equal_lerobots(recorded, kind, options):
    source, data = recorded(kind)
    theirs = stock(source, **options)
    for ours in (data.lerobot(**options), native(data, **options)):
        assert (len(ours), ours.num_episodes, ours.fps) == (len(theirs), theirs.num_episodes, theirs.fps)
        assert ours.absolute_to_relative_idx == theirs.absolute_to_relative_idx
        for index, item in enumerate(ours.__getitems__(list(range(len(ours))))):
            expected = theirs[index]
            if kind == "video" and "depth_output_unit" in options:  # A release gives depth in whole millimetres.
                torch.testing.assert_close(item.pop(DEPTH), expected.pop(DEPTH), atol=5.1e-4, rtol=0)
            assert_same_item(item, expected)


def test_a_public_dataset_reads_alike_in_both_versions(tmp_path):
    v3 = lerobot_data.bottle_v3(tmp_path / "v3" / "bottle")
    v21 = lerobot_data.bottle_v21(tmp_path / "v21" / "bottle")
    options = {"episodes": [0, 2], "delta_timestamps": {"action": [0, 1 / 30, 1], BOTTLE_CAMERA: [-1 / 30, 0]}}
    theirs = stock(v3, **options)
    first = theirs.meta.episodes[0]["length"]
    expected = {index: theirs[index] for index in (0, 101, first - 1, first, first + 78, len(theirs) - 1)}
    for source in (v3, v21):
        ours = imported(source, source.parent).open().lerobot(**options)
        assert len(ours) == len(theirs)
        for index, item in expected.items():
            assert_same_item(ours[index], item)


@pytest.mark.slow
def test_spawned_workers_read_the_same(recorded):
    source, data = recorded("video")
    options = {"delta_timestamps": WINDOWS, "episodes": [1, 2], "return_uint8": True}
    theirs = stock(source, **options)
    both = torch.utils.data.ConcatDataset([data.lerobot(**options), native(data, **options)])
    both[0], both[-1]  # Open files and decoders must not travel.
    items = list(torch.utils.data.DataLoader(both, None, num_workers=1, multiprocessing_context="spawn"))
    assert len(items) == 2 * len(theirs)
    for index, item in enumerate(items):
        assert_same_item(item, theirs[index % len(theirs)])


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("return_uint8", [False, True])
def test_the_loader_gives_what_collating_does(built, return_uint8):
    frames = built[0].open().lerobot(delta_timestamps={FRONT: [0]}, return_uint8=return_uint8)
    assert len(pickle.dumps(frames)) < 4096
    for batch, expected in zip(frames.loader(5, num_workers=1), torch.utils.data.DataLoader(frames, 5), strict=True):
        assert batch.pop("task") == expected.pop("task")
        assert_same_item(batch, expected)


def test_choosing_one_camera_brings_in_episodes_that_lack_the_others(built):
    frames = built[0].open().lerobot(cameras=["camera_front"], image_size=(16, 20))
    assert (frames.num_episodes, frames.meta.camera_keys, frames[0][FRONT].shape) == (4, [FRONT], (3, 16, 20))


def test_a_root_holds_no_frames_and_stays_with_its_release(project):
    project.add("a", frames=5)
    project.build()
    with lerobot():
        root = project.open().lerobot_root()
    assert [path.name for path in root.iterdir()] == ["meta"]
    project.add("b", frames=6)
    project.build()
    assert (len(stock(root)), len(native(project.open()))) == (5, 11)
    shutil.rmtree(project.warehouse)
    project.build()
    with pytest.raises(rm.RobomindError, match="holds other data"):
        stock(root)


def test_choosing_cameras_leaves_out_imported_depth_unless_it_is_asked_for(recorded):
    data = recorded("video")[1]
    assert data.lerobot(cameras=[TOP]).meta.camera_keys == [TOP]
    assert set(data.lerobot(cameras=[TOP], depth=True).meta.camera_keys) == {TOP, DEPTH}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delta_timestamps": {"action": [0.01]}}, "multiples of 1/30"),
        ({"delta_timestamps": {"action": []}}, "at least one"),
        ({"delta_timestamps": {"actoin": [0]}}, "Did you mean 'action'"),
        ({"episodes": [3]}, "from 0 to 2"),
        ({"episodes": []}, "at least one"),
        ({"split": "test"}, "Unknown split"),
        ({"depth_output_unit": "cm"}, "Unknown depth_output_unit"),
    ],
)
def test_wrong_options_are_refused(built, options, message):
    with pytest.raises(rm.RobomindError, match=message):
        built[0].open().lerobot(**options)
