"""Loaders: workers, order, shards, resuming and mixing."""

import json
import os
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from itertools import chain, islice, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

import robomind_assets as rm
from robomind_assets.media import clips
from tests import inputs
from tests.factories import CHECKOUT, FRONT, Project
from tests.lerobot_inputs import project_of

torch = pytest.importorskip("torch")

from tests.test_windows import assert_same  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning", "ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("loader"))
    for name in "abcd":
        project.add(name, frames=10, depth=name == "a")
    project.build(link=True)
    return project.open()


def frames_of(batches):
    return [int(each) for batch in batches for each in batch["episode_index"] * 10 + batch["frame_index"]]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_give_the_same_batches(data, method):
    windows = data.windows(offsets={"action": range(3)})
    expected = list(windows.loader(2, shuffle=True))
    workers = {"num_workers": 1 + (method == "fork"), "multiprocessing_context": method}
    for ours, theirs in zip(windows.loader(2, shuffle=True, **workers), expected, strict=True):
        assert_same(ours, theirs)
    if method == "fork":
        for ours, theirs in zip(torch.utils.data.DataLoader(windows, 4, **workers), windows.loader(4), strict=True):
            assert_same(ours, theirs)


def test_workers_are_forked_by_default_so_that_nothing_need_be_pickled(data):
    windows = data.windows(cameras=[], adapter=lambda sample: sample["frame_index"])
    assert torch.cat(list(windows.loader(10, num_workers=1))).tolist() == 4 * list(range(10))


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}]
)
def test_a_buffer_is_reused_only_after_its_last_view_is_gone(data, dtype, workers):
    windows = data.windows(cameras=["camera_front"], image_dtype=dtype)
    loader = windows.loader(1, **workers)
    kept = [batch[FRONT].numpy()[0, 1] for number, batch in enumerate(loader) if number % 3 == 0]
    assert len(frames_of(loader)) == 40
    assert all((view == windows[3 * i][FRONT][1].numpy()).all() for i, view in enumerate(kept))


def test_a_worker_allocates_again_only_while_its_buffers_are_on_loan():
    from robomind_assets.training.shared_memory import SharedBuffers

    def borrow():
        buffers = SharedBuffers()
        rebuild, arguments = buffers.lend(buffers.allocate((3, 77), "uint8")).__reduce__()
        return rebuild(*arguments)

    first, second = borrow(), borrow()
    addresses = first.data_ptr(), second.data_ptr()
    del first
    assert addresses[0] != addresses[1]
    assert borrow().data_ptr() == addresses[0]


@given(st.integers(1, 9), st.integers(1, 5), st.booleans(), st.integers(0, 3))
def test_ranks_share_an_epoch_evenly(data, batch_size, world_size, drop_last, seed):
    windows = data.windows(cameras=[])
    options = {"seed": seed, "drop_last": drop_last, "world_size": world_size}
    loaders = [windows.loader(batch_size, True, rank=rank, **options) for rank in range(world_size)]
    shards = [list(loader) for loader in loaders]
    assert {len(shard) for shard in shards} == {len(loaders[0])}
    seen = [frame for shard in shards for frame in frames_of(shard)]
    if drop_last:
        assert len(set(seen)) == len(seen) == 40 // world_size // batch_size * batch_size * world_size
    else:
        assert set(seen) == set(range(40))
        assert len(seen) < 40 + world_size


def test_order_follows_seed_and_epoch_and_resumes(data):
    def loader(**options):
        return data.windows(cameras=[]).loader(6, shuffle=True, **options)

    running = loader()
    first, second = frames_of(running), frames_of(running)
    assert sorted(first) == sorted(second)
    assert len({tuple(first), tuple(second), tuple(frames_of(loader(seed=1)))}) == 3
    assert running.state_dict()["epoch"] == 2

    interrupted = loader(num_workers=1, multiprocessing_context="fork")
    interrupted.set_epoch(1)
    begun = frames_of(islice(interrupted, 3))
    resumed = loader()
    resumed.load_state_dict(interrupted.state_dict())
    resumed.set_epoch(1)
    assert begun + frames_of(resumed) == second
    assert frames_of(resumed) == frames_of(running)
    with pytest.raises(rm.RobomindError, match="seed=0 and this one has 5"):
        loader(seed=5).load_state_dict(resumed.state_dict())


@pytest.mark.slow
@pytest.mark.skipif(not (find_spec("accelerate") and find_spec("lightning")), reason="needs Accelerate and Lightning")
def test_two_ranks_see_every_sample_once_an_epoch_under_each_trainer(data, tmp_path):
    # The ranks meet through a file. Lightning and Accelerate only require that a port is named.
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "OMP_NUM_THREADS": "1"}
    shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    video = project_of(tmp_path, lambda root: inputs.lerobot(root, [inputs.episode(n, 10) for n in range(4)]))
    video.build(workers=1)
    command = [sys.executable, "-m", "tests.ranks", data.source.warehouse, video.warehouse, tmp_path]
    ranks = [
        subprocess.Popen(command, cwd=CHECKOUT, env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    seen = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01"]
    for name in map("".join, product(("ddp", "lightning", "accelerate"), ("", " mixture", " runs"))):
        for first, second in zip(seen[0][name], seen[1][name], strict=True):
            assert (len(first), sorted(first + second)) == (20, list(range(40))), name
        assert len({frozenset(epoch) for epoch in seen[0][name]}) == 3, name
    for own in seen:
        for trainer, steps in ("lightning", 5), ("lightning", 7), ("lightning runs", 7), ("accelerate", 7):
            whole, resumed = (list(chain(*own[name])) for name in (trainer, f"{trainer} after {steps}"))
            assert resumed == whole[4 * steps :], (trainer, steps)


def test_accelerate_reshuffles_and_what_it_would_lose_is_refused(data):
    prepare = pytest.importorskip("accelerate.data_loader").prepare_data_loader
    windows = data.windows(cameras=[])
    loader, unprepared = windows.loader(4, shuffle=True), windows.loader(4, shuffle=True)
    prepared = prepare(loader)
    epochs = [frames_of(prepared) for _ in range(2)]
    assert epochs[0] != epochs[1]
    assert epochs == [frames_of(unprepared) for _ in range(2)]
    with pytest.raises(rm.RobomindError, match="skip_first_batches"):
        loader.state_dict()
    unprepared.load_state_dict(unprepared.state_dict())
    with pytest.raises(rm.RobomindError, match="skip_first_batches"):
        list(prepare(unprepared))
    with pytest.raises(rm.RobomindError, match="Leave out rank and world_size"):
        list(prepare(windows.loader(4, rank=1, world_size=2)))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_epoch_chosen_before_the_first_batch_holds(data, workers):
    windows = data.windows(cameras=[])
    loader, expected = windows.loader(8, shuffle=True, num_workers=workers), windows.loader(8, shuffle=True)
    batches = iter(loader)
    loader.sampler.set_epoch(3), expected.set_epoch(3)
    assert frames_of(batches) == frames_of(expected)
    assert loader.state_dict() == expected.state_dict()


@pytest.mark.parametrize("workers", [0, 1])
def test_collate_fn_is_given_the_samples(data, workers):
    for samples in (data.windows(), rm.mix([data.windows()]), data.lerobot()):
        first, second = samples.loader(25, collate_fn=tuple, num_workers=workers)
        assert (len(first), len(second)) == (25, 15)
        assert_same(second[3], samples[28])


def test_a_generator_seeds_the_workers(data):
    def noise(seed):
        windows = data.windows(cameras=[], adapter=lambda sample: torch.rand(()))
        generator = torch.Generator().manual_seed(seed)
        (batch,) = windows.loader(40, True, seed=0, generator=generator, num_workers=1, multiprocessing_context="fork")
        return batch.tolist()

    assert noise(1) == noise(1) != noise(2)


def test_batches_out_of_order_are_resumed_between_epochs_only(data):
    loader = data.windows(cameras=[]).loader(8, shuffle=True, num_workers=2, in_order=False)
    batches = iter(loader)
    first = next(batches)
    with pytest.raises(rm.RobomindError, match="in_order=False"):
        loader.state_dict()
    assert sorted(frames_of([first, *batches])) == list(range(40))
    assert (loader.state_dict()["epoch"], loader.state_dict()["batches_done"]) == (1, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"generator": torch.Generator(), "shuffle": True},
        {"sampler": [0]},
        {"batch_sampler": [[0]]},
        {"num_worker": 2},
        {"shuffle": "false"},
        {"drop_last": "no"},
        {"pin_memory": "no"},
        {"batch_size": 2.5},
        {"seed": -1},
        {"rank": 2, "world_size": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_that_cannot_work_are_refused_by_name(data, options):
    with pytest.raises(rm.RobomindError, match=next(iter(options))):
        data.windows(cameras=[]).loader(**options)


def test_open_files_are_bounded(data, monkeypatch):
    monkeypatch.setattr(clips, "MAX_OPEN_FILES", 2)
    windows = data.windows()
    windows[0]
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    assert len(frames_of(windows.loader(8, shuffle=True))) == 40
    assert len(os.listdir("/dev/fd")) <= before + 1  # noqa: PTH208


def test_files_that_are_open_at_exit_close_in_silence():
    # Held by `os`, the file outlives the names in its own module.
    program = "import os; from robomind_assets.storage import disk; os.kept = disk, disk.OpenFile(os.devnull)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stderr == b""


def test_mixing_by_weight_keeps_every_sample(data):
    many, few = data.windows(where="episode_index < 3"), data.windows(where="episode_index = 3")
    assert len(rm.mix([many, few])) == 40
    batches = list(rm.mix([many, few], weights=[1, 2]).loader(7, shuffle=True))
    assert Counter(frames_of(batches)) == {frame: 1 if frame < 30 else 6 for frame in range(40)}
    assert all(torch.equal(batch["dataset_index"], (batch["episode_index"] == 3).long()) for batch in batches)


def test_different_features_are_refused_by_name(data):
    with pytest.raises(rm.RobomindError, match=f"differ in {FRONT}"):
        rm.mix([data.windows(), data.windows(image_size=(8, 8))])
    with pytest.raises(rm.RobomindError, match="differ in offsets of action"):
        rm.mix([data.windows(), data.windows(offsets={"action": [0, 1]})])
    with pytest.raises(rm.RobomindError, match="one positive weight"):
        rm.mix([data.windows()], weights=[0])
