"""`shuffle="runs"`: its order, its samples against those read one by one, and what it decodes, keeps and requests."""

import json
import pickle
import shutil
from collections import Counter
from dataclasses import replace
from itertools import chain, islice

import cv2
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import robomind_assets as rm
from robomind_assets.dataset.runs import Runs
from robomind_assets.media import video
from robomind_assets.media.clips import DamagedPicture
from robomind_assets.media.pool import PicturePool
from tests import inputs
from tests.factories import robomind
from tests.inputs import CAM
from tests.lerobot_checks import lerobot_warnings
from tests.lerobot_data import lerobot
from tests.s3_server import upload
from tests.test_lerobot_training import TINY_ACT

torch = pytest.importorskip("torch")

from robomind_assets.training.order import Order  # noqa: E402
from robomind_assets.training.runs import Mixing  # noqa: E402
from tests.test_windows import assert_same  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning", "ignore:This DataLoader will create")

WRIST, DEPTH = "observation.images.wrist", "observation.depth.top"
LENGTHS = (200, 192, 168, 240)
FRAMES = sum(LENGTHS)
FAST = {"g": "8", "crf": "23", "preset": "ultrafast", "tune": "fastdecode,zerolatency"}
REORDERED = {"x264-params": "keyint=20:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}
FORK = {"multiprocessing_context": "fork"}


def with_depth(episode):
    depths = (np.full((inputs.H, inputs.W), 1 + code, np.uint16) for code in episode["rows"])
    return episode | {
        "extra": {DEPTH: pa.array({"bytes": cv2.imencode(".png", depth)[1].tobytes(), "path": ""} for depth in depths)}
    }


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Torch's idle threads spin, which costs more than these tiny pictures do."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def warehouse(tmp_path_factory):
    """`fast` is encoded as compact pictures are. `odd` has B-frames, cuts between keyframes, and repeated frames."""
    root = tmp_path_factory.mktemp("runs")
    depth = {"dtype": "image", "shape": [inputs.H, inputs.W, 1], "names": None, "info": {"is_depth_map": True}}
    episodes = [with_depth(inputs.episode(number, count)) for number, count in enumerate(LENGTHS)]
    inputs.lerobot(root / "data/fast", episodes, cameras=(CAM, WRIST), features={DEPTH: depth}, options=FAST)
    doubled = [inputs.episode(n, 27, rows=np.repeat(inputs.codes(n, 27), 2).tolist()) for n in range(4, 7)]
    inputs.lerobot(root / "data/odd", doubled, cameras=(CAM, WRIST), video_fps=15, options=REORDERED)
    (root / "robomind.toml").write_text('[datasets.odd]\nrenditions = ["32x56"]')
    rm.build(root / "data", root / "warehouse", config=root / "robomind.toml", workers=1)
    return root / "warehouse"


@pytest.fixture(scope="module")
def data(warehouse):
    return rm.open(warehouse, "fast")


@pytest.fixture
def packets(monkeypatch):
    """Grows by one for each packet that is decoded."""
    decoded, read = [], video.Video.packet
    monkeypatch.setattr(video.Video, "packet", lambda self, position: decoded.append(position) or read(self, position))
    return decoded


@pytest.fixture
def levels(monkeypatch):
    """The pool's bytes after each picture that goes into it."""
    seen, put = [], PicturePool.put
    monkeypatch.setattr(PicturePool, "put", lambda self, *entry: put(self, *entry) or seen.append(self.held_bytes))
    return seen


def codes_of(batches):
    return [round(code) for batch in batches for code in batch["observation.state"][:, -1].tolist()]


def assert_as_read_by_index(samples, loader, oracle=None):
    """The loader gives every sample once, and each is what indexing gives."""
    order = list(loader.sampler.order)
    assert sorted(chain(*order)) == list(range(len(samples)))
    expected = (oracle or samples).__getitems__(range(len(samples)))
    for indices, batch in zip(order, loader, strict=True):
        assert_same(batch, torch.utils.data.default_collate([expected[index] for index in indices]))


@settings(max_examples=80)
@given(
    st.lists(st.integers(1, 16), min_size=1, max_size=40),
    st.integers(0, 200),
    st.integers(1, 2000),
    st.integers(1, 9),
    st.integers(1, 4),
    st.integers(1, 4),
    st.booleans(),
    st.integers(0, 5),
)
def test_an_epoch_is_every_sample_once(lengths, repeats, span, batch_size, world_size, pools, drop_last, seed):
    bounds = np.cumsum([0, *lengths])
    own = int(bounds[-1])
    runs, count = Runs.joined([Runs(bounds), Runs(bounds).repeated_to(own + repeats)]), 2 * own + repeats
    order = Order(count, batch_size, True, seed, drop_last, 0, world_size, mixing=Mixing(runs, span), pools=pools)
    shards = [list(replace(order, rank=rank)) for rank in range(world_size)]
    assert {len(shard) for shard in shards} == {len(order)}
    assert all(len(batch) == batch_size for shard in shards for batch in shard[:-1])
    seen = [index for shard in shards for batch in shard for index in batch]
    if drop_last:
        assert len(set(seen)) == len(seen) == count // world_size // batch_size * batch_size * world_size
    else:
        assert set(seen) == set(range(count))
        assert len(seen) < count + world_size
    assert sorted(order.of_all_ranks()) == list(range(count))
    assert list(replace(order, first_batch=2)) == shards[0][2:]

    # A run never holds a sample twice, and its samples come in order to one pool, unless it is cut between two.
    originals = np.concatenate([np.arange(own), np.arange(own + repeats) * own // (own + repeats)])
    streams = [list(chain(*shard[pool::pools])) for shard in shards for pool in range(pools)]
    cut = 0
    for start in runs.samples_at(runs.bounds[:-1]).tolist():
        run = runs.from_each_on([start])
        assert len(set(originals[run])) == len(run)
        assert len(set(bounds.searchsorted(originals[run], "right"))) == 1
        parts = [part for stream in streams if (part := [index for index in stream if index in run])]
        cut += parts not in ([], [run])
    assert cut <= 2 * len(streams)

    kept = np.arange(seed % 2, count, 2)
    fewer = runs.among(kept)
    for place, index in enumerate(kept.tolist()):
        assert kept[fewer.from_each_on([place])].tolist() == [own for own in runs.from_each_on([index]) if own in kept]


def test_a_long_epoch_is_well_mixed_in_a_level_pool():
    runs = Runs(np.arange(0, 40001, 8), bytes_per_sample=0.6e6)
    mixing = Mixing.within(500_000_000, 64, [runs])
    order = np.array(list(Order(40000, 64, True, 0, False, 0, 1, mixing=mixing)))
    assert all(len(set(batch // 8)) == 64 for batch in order[5:-5])
    steps = order.ravel() % 8
    assert np.cumsum(8 * (steps == 0) - 1).max() * 0.6e6 * 16 / 7 < 500e6
    assert abs(np.corrcoef(order.ravel(), np.arange(40000))[0, 1]) < 0.05


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fast", {"depth": True}),
        ("fast", {"offsets": {CAM: [-20, -1, 0], WRIST: [0, 0, 2], "action": range(4)}, "tail": "pad"}),
        ("fast", {"image_size": (20, 24), "fit": "pad", "image_dtype": "float32", "stride": 3}),
        ("fast", {"fps": 50, "where": "episode_index = 2", "image_size": (64, 96), "fit": "crop"}),
        ("fast", {"fps": 12, "transforms": torch.flipud, "missing": "mask"}),
        ("odd", {"offsets": {CAM: [-3, 0]}}),
    ],
    ids=lambda value: value if isinstance(value, str) else " ".join(value),
)
def test_samples_equal_those_read_by_index(warehouse, name, options, levels):
    windows = rm.open(warehouse, name).windows(**options)
    loader = windows.loader(7, "runs")
    assert_as_read_by_index(windows, loader)
    assert max(levels) > 0 == loader.dataset.open_runs.pool.held_bytes


def test_pictures_belong_to_their_rows(warehouse):
    for name in ("fast", "odd"):
        for batch in rm.open(warehouse, name).windows().loader(16, "runs", num_workers=2, **FORK):
            assert list(map(inputs.read_code, batch[WRIST])) == codes_of([batch])


@pytest.mark.parametrize("size", [None, (32, 56)], ids=["of video", "with a rendition"])
def test_a_mixture_repeats_samples_in_separate_runs(warehouse, data, size, packets):
    parts = [
        data.windows(where="episode_index = 2", image_size=size),
        rm.open(warehouse, "odd").windows(image_size=size),
    ]
    mixed = rm.mix(parts, weights=[5, 2])
    loader = mixed.loader(8, "runs")
    packets.clear()
    batches = list(loader)
    assert len(packets) < 2 * 1.7 * len(mixed)
    shares = [
        float(torch.cat([b["dataset_index"] for b in part]).float().mean()) for part in (batches[:20], batches[-20:])
    ]
    assert shares == pytest.approx([2 / 7] * 2, abs=0.12)
    assert_as_read_by_index(mixed, mixed.loader(8, "runs"))


@pytest.mark.parametrize(
    ("options", "decodes"), [({}, 1), ({"offsets": {"observation.images.*": [-1, 0]}}, 9 / 8)], ids=str
)
def test_a_run_is_decoded_once(data, packets, options, decodes):
    loader = data.windows(**options).loader(8, "runs")
    packets.clear()
    assert len(list(loader)) == len(loader)
    assert 2 * FRAMES <= len(packets) <= 2 * FRAMES * decodes


def test_runs_get_shorter_until_the_pool_holds_enough_of_them(data, levels):
    windows, longest = data.windows(), []
    for batch_size, megabytes in (8, 4.2), (64, 4.2), (8, 0.1):
        loader = windows.loader(batch_size, "runs", pool_megabytes=megabytes)
        longest.append(mixing.runs.longest if (mixing := loader.sampler.order.mixing) else 1)
        levels.clear()
        assert_as_read_by_index(windows, loader)
        assert 0.6e6 * megabytes < max(levels) <= 1e6 * megabytes if mixing else not levels
    assert longest == [8, 4, 1]


@pytest.mark.parametrize("limit", [1, 500_000])
def test_a_pool_that_overflows_stays_bounded_and_right(data, levels, limit):
    windows = data.windows(where="episode_index = 2")
    loader = windows.loader(8, "runs")
    loader.dataset.open_runs.pool.limit_bytes = limit
    assert_as_read_by_index(windows, loader)
    assert max(levels) <= limit


def test_without_video_the_order_is_uniform(warehouse, data):
    for windows in (data.windows(cameras=[]), rm.open(warehouse, "odd").windows(image_size=(32, 56))):
        assert codes_of(windows.loader(8, "runs", seed=3)) == codes_of(windows.loader(8, True, seed=3))


def test_order_follows_seed_and_epoch_and_resumes(data, packets, caplog):
    windows = data.windows(cameras=[CAM], where="episode_index < 2")

    def loader(**options):
        return windows.loader(8, "runs", **options)

    running = loader()
    first, second = codes_of(running), codes_of(running)
    assert sorted(first) == sorted(second)
    assert len({tuple(first), tuple(second), tuple(codes_of(loader(seed=1)))}) == 3

    interrupted, resumed = loader(), loader()
    interrupted.set_epoch(1)
    begun = codes_of(islice(interrupted, 20))
    resumed.load_state_dict(pickle.loads(pickle.dumps(interrupted.state_dict())))
    packets.clear()
    assert begun + codes_of(resumed) == second
    assert len(packets) <= len(windows)

    # Fewer workers finish the epoch in the order that it began in, and then take up their own.
    wide = loader(num_workers=2, **FORK)
    batches = iter(wide)
    next(batches)
    resumed.load_state_dict(wide.state_dict())
    assert "another num_workers" in caplog.text
    assert codes_of(resumed) == codes_of(batches)
    assert codes_of(resumed) == second

    with pytest.raises(rm.RobomindError, match="shuffle=runs and this one has True"):
        windows.loader(8, True).load_state_dict(resumed.state_dict())
    with pytest.raises(rm.RobomindError, match="shuffle=True and this one has runs"):
        loader().load_state_dict(windows.loader(8, True).state_dict())
    with pytest.raises(rm.RobomindError, match="pool_megabytes"):
        loader(pool_megabytes=50).load_state_dict(resumed.state_dict())


@pytest.mark.slow
def test_spawned_workers_keep_their_pools_between_epochs(data):
    windows = data.windows(where="episode_index = 2")
    loader = windows.loader(8, "runs", num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
    next(iter(loader))
    loader.set_epoch(1)
    assert_as_read_by_index(windows, loader)


def test_accelerate_gives_each_rank_whole_runs(data, packets, monkeypatch):
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader
    monkeypatch.setattr(Order, "shard", lambda self: (0, 2))
    windows = data.windows(cameras=[CAM])
    ranks = [prepare(windows.loader(8, "runs"), num_processes=2, process_index=rank) for rank in (0, 1)]
    packets.clear()
    assert sorted(codes_of(chain(*ranks))) == [
        code for n, count in enumerate(LENGTHS) for code in inputs.codes(n, count)
    ]
    assert len(packets) <= FRAMES + 8


@lerobot_warnings
@pytest.mark.parametrize("dropped", [0, 7])
def test_lerobots_loader_keeps_its_samples_and_its_position(data, packets, dropped):
    with lerobot() as LeRobotDataset:
        from lerobot.datasets import EpisodeAwareSampler

        from robomind_assets.training.lerobot.in_runs import in_runs

        frames = LeRobotDataset("robomind/fast", data.lerobot_root(cameras=[CAM]), episodes=[2], return_uint8=True)

    def loader(start, workers=0, first_pools=None):
        bounds = frames.meta.episodes["dataset_from_index"], frames.meta.episodes["dataset_to_index"]
        sampler = EpisodeAwareSampler(*bounds, [2], 0, dropped, True, 5, frames.absolute_to_relative_idx)
        sampler.load_state_dict({"epoch": 0, "start_index": start})
        options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
        return in_runs(torch.utils.data.DataLoader(frames, 8, sampler=sampler, **options), first_pools)

    running = loader(0)
    packets.clear()
    batches = list(running)
    assert len(packets) == LENGTHS[2] - dropped
    assert [inputs.read_code(picture) for batch in batches for picture in batch[CAM]] == codes_of(batches)
    assert sorted(codes_of(batches)) == inputs.codes(2, LENGTHS[2] - dropped)
    assert codes_of(running) != codes_of(batches)
    sent = loader(0)  # As to a spawned worker.
    object.__setattr__(sent, "dataset", pickle.loads(pickle.dumps(sent.dataset)))
    assert codes_of(sent) == codes_of(batches)
    assert codes_of(loader(40, first_pools=2)) == codes_of(loader(0, workers=2))[40:]


@pytest.mark.slow
def test_robomind_train_shuffles_in_runs_and_resumes_in_that_order(warehouse, tmp_path):
    pytest.importorskip("accelerate"), pytest.importorskip("datasets")
    arguments = [
        f"--{name}={value}" for name, value in (TINY_ACT | {"num_workers": 2, "output_dir": tmp_path / "run"}).items()
    ]
    robomind("train", "odd", "--warehouse", warehouse, "--shuffle", "runs", "--", *arguments)
    model = tmp_path / "run/checkpoints/last/pretrained_model"
    resume = ["--resume=true", f"--config_path={model / 'train_config.json'}", "--steps=3", "--num_workers=0"]
    assert "Leave out --shuffle" in robomind("train", "--shuffle", "uniform", "--", *resume, check=False).stderr
    robomind("train", "--", *resume)
    origin = json.loads((model / "robomind_release.json").read_text())
    assert (model.resolve().parent.name, origin["shuffle"], origin["pools"]) == ("000003", "runs", 2)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_run_is_one_request_for_each_camera(warehouse, data, s3, proxy, workers):
    options = {"depth": True, "where": "episode_index = 2"}
    remote = rm.open(upload(warehouse, s3), "fast").windows(**options)
    loader = remote.loader(4, "runs", num_workers=workers)
    proxy.requests.clear()
    assert_as_read_by_index(remote, loader, data.windows(**options))
    asked = Counter(path for method, path in proxy.requests if method == "GET" and path.endswith(".blob"))
    assert len(asked) == 3
    assert max(asked.values()) <= LENGTHS[2] // 8 + workers // 2


def test_damage_is_named(warehouse, tmp_path):
    copy = rm.open(shutil.copytree(warehouse, tmp_path / "warehouse"), "fast")
    clip = copy.source.clip(1, WRIST)
    with open(clip.file, "r+b") as file:  # noqa: PTH123
        file.seek(clip.spans[43, 0])
        file.write(b"broken")
    with pytest.raises(DamagedPicture, match=r"camera wrist, frame 43: .* has changed"):
        list(copy.windows().loader(8, "runs"))


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": "run"},
        {"pool_megabytes": 0},
        {"in_order": False, "num_workers": 2},
        {"generator": torch.Generator()},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_that_cannot_work_are_refused_by_name(data, options):
    with pytest.raises(rm.RobomindError, match=next(iter(options))):
        data.windows().loader(**{"shuffle": "runs"} | options)
