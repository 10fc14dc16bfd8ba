"""Windows equal a naive reading of the HDF5 files."""

import os
import pickle
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import robomind_assets as rm
from robomind_assets.media import pictures
from tests import oracle
from tests.factories import FRONT, Project, is_red
from tests.test_bad_input import COLOUR, DEPTH, put
from tests.test_building import both_modes

torch = pytest.importorskip("torch")

FRONT_DEPTH, EFFORT = "observation.depth.camera_front", "puppet/joint_effort_left"
READERS = {
    "action": lambda path, frame: oracle.action(path)[frame],
    "observation.state": lambda path, frame: oracle.state(path)[frame],
    EFFORT: lambda path, frame: h5py.File(path)[EFFORT][frame],
    FRONT: lambda path, frame: oracle.colour(path, "camera_front", frame),
    FRONT_DEPTH: lambda path, frame: oracle.depth(path, "camera_front", frame),
}
LENGTHS = {"a": 9, "b": 1, "c": 14, "d": 5}
FILTERS = [
    (None, "abcd"),
    ("frame_count > 4 AND task = 'pick'", "ac"),
    ({"episode_index": [1, 3]}, "bd"),
    (pc.field("frame_count") < 10, "abd"),
    (lambda row: row["task"] == "place", "d"),
]


@pytest.fixture(scope="module", params=[False, True], ids=["copy", "link"])
def built(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("windows"))
    project.paths = {
        name: project.add(name, "place" if name == "d" else "pick", frames=n) for name, n in LENGTHS.items()
    }
    project.build(link=request.param)
    project.add("held_out", split="val")
    project.add("dropped", outcome="failed_episodes")
    project.build()
    return project


def assert_same(first, second):
    assert first.keys() == second.keys()
    for key, value in first.items():
        assert torch.equal(value, second[key]) if torch.is_tensor(value) else value == second[key], key


@settings(max_examples=40)
@given(
    st.dictionaries(st.sampled_from(list(READERS)), st.lists(st.integers(-4, 6), min_size=1, max_size=3), max_size=3),
    st.integers(1, 4),
    st.sampled_from(["drop", "pad", "error"]),
    st.sampled_from(FILTERS),
    st.lists(st.integers(-100, 100), min_size=1, max_size=4),
)
def test_windows_equal_the_oracle(built, offsets, stride, tail, where, picks):
    grid = [(name, frame) for name in where[1] for frame in range(0, LENGTHS[name], stride)]
    reach = [offset for each in offsets.values() for offset in each]
    whole = [(name, frame) for name, frame in grid if all(0 <= frame + each < LENGTHS[name] for each in reach)]
    anchors = grid if tail == "pad" else whole
    options = {"offsets": offsets, "stride": stride, "tail": tail, "where": where[0], "columns": list(READERS)}
    if not anchors or (tail == "error" and whole != grid):
        with pytest.raises(
            rm.RobomindError, match="run past their episode" if anchors else "longer than every episode"
        ):
            built.open().windows(**options)
        return
    windows = built.open().windows(**options)
    assert len(windows) == len(anchors)
    indices = [pick % (2 * len(anchors)) - len(anchors) for pick in (*picks, picks[0], picks[0] + 1)]
    samples = windows.__getitems__(indices)
    for index, sample in zip(indices, samples, strict=True):
        name, frame = anchors[index]
        assert (sample["episode_index"], sample["frame_index"]) == ("abcd".index(name), frame)
        for key, read in READERS.items():
            wanted = frame + np.array(offsets.get(key, 0))
            clamped = wanted.clip(0, LENGTHS[name] - 1)
            expected = np.stack([read(built.paths[name], each) for each in clamped.ravel()])
            assert sample[key].numpy().dtype == expected.dtype
            assert np.array_equal(sample[key], expected if key in offsets else expected[0])
            assert key not in offsets or np.array_equal(sample[f"{key}_is_pad"], wanted != clamped)
    assert_same(windows.batch(indices), torch.utils.data.default_collate(samples))


def test_the_default_sample(built):
    data = built.open()
    sample = data.windows(offsets={"action": range(4)})[0]
    cameras = {FRONT, "observation.images.camera_left_wrist"}
    assert (
        sample.keys()
        == {"observation.state", "action", "action_is_pad", "episode_index", "frame_index", "task"} | cameras
    )
    assert is_red(sample[FRONT])
    assert sample["task"] == "pick"
    lengths = [
        len(data.windows(**options)) for options in ({}, {"split": "val"}, {"split": None, "include_failed": True})
    ]
    assert lengths == [29, 12, 53]
    chosen = data.windows(cameras=["camera_front"], depth=True, columns=["timestamp", "episode_key"])[3]
    assert chosen.keys() == {FRONT, FRONT_DEPTH, "timestamp", "episode_key", "episode_index", "frame_index", "task"}
    assert (chosen["timestamp"], chosen["episode_key"]) == (np.float32(3 / 30), built.key(built.paths["a"]))


def test_a_shared_frame_is_decoded_once_and_no_memory_is_shared(built, monkeypatch):
    windows = built.open().windows(cameras=["camera_front"], offsets={FRONT: [0, 1, 2]})
    decoded, decode = [], pictures.decode_into
    monkeypatch.setattr(pictures, "decode_into", lambda *arguments: (decoded.append(1), decode(*arguments)))
    first, second, twin = windows.__getitems__([0, 1, 0])
    assert len(decoded) == 4
    for value in filter(torch.is_tensor, first.values()):
        value.fill_(1)
    assert_same(twin, windows[0])
    assert_same(second, windows[1])
    assert is_red(twin[FRONT][1])


@pytest.mark.parametrize("size", [None, (1, 1), (1, 3), (3, 1), (5, 7)])
def test_samples_are_contiguous_and_equal_the_channels_last_batch(built, size):
    for dtype in ("uint8", "float32"):
        windows = built.open().windows(depth=True, offsets={FRONT: [0, 1]}, image_size=size, image_dtype=dtype)
        samples = windows.__getitems__([0, 9])
        assert all(value.is_contiguous() for value in samples[1].values() if torch.is_tensor(value))
        assert_same(windows.batch([0, 9]), torch.utils.data.default_collate(samples))


def test_normalisation_floats_transforms_and_adapter(built):
    data = built.open()
    plain, statistics = data.windows()[2], data.statistics()["action"]
    windows = data.windows(normalize=True, image_dtype="float32")
    sample = windows[2]
    expected = (plain["action"].numpy() - statistics["mean"]) / np.maximum(statistics["std"], 1e-2)
    np.testing.assert_allclose(sample["action"], expected, atol=1e-5)
    np.testing.assert_allclose(windows.normalizer.denormalize("action", sample["action"]), plain["action"], atol=1e-6)
    assert torch.equal(sample[FRONT], plain[FRONT].float() / 255)
    assert rm.Normalizer.from_statistics({"x": {"mean": np.zeros(1), "std": np.zeros(1)}}).normalize(
        "x", np.ones(1)
    ) == pytest.approx(100)

    adapted = data.windows(
        transforms=lambda picture: picture[:, :8], adapter=lambda each: (each[FRONT], each["action"])
    )
    pixels, actions = next(iter(adapted.loader(3)))
    assert torch.equal(pixels[2], plain[FRONT][:, :8])
    assert torch.equal(actions[2], plain["action"])


def test_encoded_pictures_decode_to_the_same_batch(built):
    options = {"depth": True, "offsets": {FRONT: [0, 1]}}
    expected = built.open().windows(**options).batch([0, 1, 2])
    encoded = built.open().windows(encoded=True, **options)
    assert encoded[0][FRONT].pictures[1].data == oracle.payloads(built.paths["a"], COLOUR)[1]
    for loader in (encoded.loader(3), torch.utils.data.DataLoader(encoded, 3)):
        assert_same(rm.decode(next(iter(loader)), "cpu"), expected)
    small = rm.decode(built.open().windows(encoded=True, image_size=(16, 20)).batch([0]))[FRONT]
    assert small.shape == (1, 3, 16, 20)
    assert is_red(small[0])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("encoded", [False, True])
def test_pinned_batches_reach_a_busy_gpu_as_the_cpu_gives_them(built, encoded):
    options = {"depth": True, "offsets": {FRONT: [0, 1]}}
    loader = built.open().windows(encoded=encoded, **options).loader(2, num_workers=2, pin_memory=True)
    arrived, square = [], torch.ones(4096, 4096, device="cuda")
    for batch in loader:
        assert batch["action"].is_pinned()
        square @ square  # Still queued when the batch is decoded.
        arrived.append(rm.decode(batch, "cuda"))
    for batch, expected in zip(arrived, built.open().windows(**options).loader(2), strict=True):
        assert all(value.is_cuda for value in batch.values() if torch.is_tensor(value))
        found = rm.decode(batch, "cpu")
        if encoded:  # nvJPEG rounds and widens colour in its own way.
            assert (found[FRONT].float() - expected[FRONT]).abs().mean((2, 3, 4)).max() < 3
            assert is_red(found[FRONT][0, 0])
            found[FRONT] = expected[FRONT]
        assert_same(found, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["acton"]}, "Did you mean 'action'.*observation.state"),
        ({"offsets": {"actions": [0]}}, "Unknown column 'actions'"),
        ({"cameras": ["front"]}, "Available: camera_front, camera_left_wrist"),
        ({"split": "test"}, "Available: train, val"),
        ({"offsets": {"action": range(50)}}, "spans 50 frames.*the longest has 14"),
        ({"offsets": {"action": [0.1]}}, "whole numbers"),
        ({"offsets": {"action": 32}}, r"such as range\(32\)"),
        ({"offsets": {"action": range(10**12)}}, "1 to 100,000"),
        ({"where": "tsk = 'pick'"}, "Did you mean 'task'"),
        ({"where": "task =="}, "on these columns: episode_key"),
        ({"where": "task = 'none'"}, "no episode left"),
        ({"where": {"task": "pik"}}, "Did you mean 'pick'"),
        ({"camera": "camera_front"}, "Unknown option 'camera'. Did you mean 'cameras'"),
        ({"offsets": range(32)}, "offsets by column"),
        ({"transforms": [abs, abs]}, "one function, or functions by column"),
        ({"transforms": {"action": 2}}, "one function, or functions by column"),
        ({"adapter": "openpi"}, "function of one sample"),
        ({"tail": "wrap"}, "Available: drop, pad, error"),
        ({"stride": 0}, "from 1 up"),
        ({"image_size": 224}, r"Give \(height, width\)"),
    ],
)
def test_bad_options_name_the_good_ones(built, options, message):
    with pytest.raises(rm.RobomindError, match=message):
        built.open().windows(**options)


def test_unknown_names_list_the_real_ones(built):
    with pytest.raises(rm.RobomindError, match="Available: v1, v2"):
        built.open("v9")
    with pytest.raises(rm.RobomindError, match="Did you mean 'h5_agilex_3rgb'"):
        rm.open(built.warehouse, "h5_agilex")
    with pytest.raises(IndexError):
        built.open().windows()[29]


def test_undecodable_and_null_payloads_name_their_frame(project):
    path = project.add("a")
    put(COLOUR, 4, lambda data: np.concatenate([data[:200], data[-2:]]))(path)
    put(DEPTH, 6, np.zeros(0, np.uint8))(path)
    project.build()
    with pytest.raises(rm.RobomindError, match=f"{project.key(path)}, camera camera_front, frame 4: .* not decode"):
        project.open().windows()[4]
    with pytest.raises(rm.RobomindError, match=r"frame 4: .* not decode"):
        rm.decode(project.open().windows(encoded=True).batch([3, 4]))
    with pytest.raises(rm.RobomindError, match="frame 6: no picture was recorded"):
        project.open().windows(depth=True)[6]
    masked = project.open().windows(depth=True, missing="mask").batch([5, 6])
    assert masked[f"{FRONT_DEPTH}_is_missing"].tolist() == [False, True]
    assert masked[FRONT_DEPTH].numpy().any(axis=(1, 2, 3)).tolist() == [True, False]


def test_a_linked_source_that_changes_or_moves_never_gives_wrong_pixels(project):
    path = project.add("a")
    project.build(link=True)
    windows = project.open().windows()
    expected, original, status = windows[5], path.read_bytes(), path.stat()
    with path.open("r+b") as file:
        file.seek(original.index(oracle.payloads(path, COLOUR)[5]) + 700)
        file.write(b"\1\2")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(rm.RobomindError, match=r"frame 5: .* has changed"):
        windows[5]
    path.write_bytes(original)
    project.data = project.data.rename(project.root / "moved")
    with pytest.raises(rm.RobomindError, match=r"cannot be read.*robomind build --data"):
        project.open().windows()[5]
    project.build()
    assert_same(project.open("v1").windows()[5], expected)


def test_an_open_dataset_is_unmoved_by_a_build(project, monkeypatch):
    project.add("a"), project.add("b")
    project.build()
    windows = project.open().windows(offsets={"action": range(3)})
    expected = windows.batch(range(len(windows)))
    project.add("a", seed=9), project.add("c")
    project.configure('action = "next_state"')
    project.build()
    monkeypatch.setenv("ROBOMIND_CACHE", str(project.root / "another cache"))
    for each in (windows, pickle.loads(pickle.dumps(windows))):
        assert_same(each.batch(range(len(each))), expected)


@both_modes
def test_a_moved_warehouse_is_read_without_a_write(project, link):
    project.add("a")
    project.build(link=link)
    expected = project.open().windows()[1]
    project.warehouse = shutil.move(project.warehouse, project.root / "elsewhere")
    before = project.files()
    assert_same(project.open().windows()[1], expected)
    assert project.open().windows(depth=True)[1][FRONT_DEPTH].shape == (1, 32, 48)
    assert project.files() == before


def test_a_second_open_loads_neither_pypaimon_nor_dagster(built):
    assert len(pickle.dumps(built.open().windows())) < 2000
    built.open().statistics()
    program = (
        "import sys, robomind_assets as rm; data = rm.open(sys.argv[1]); data.episodes(), data.statistics();"
        "assert 'torch' not in sys.modules; data.windows()[0]; assert not {'pypaimon', 'dagster'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, built.warehouse], check=True)


def test_odd_episodes_are_left_out_or_resized_and_reported(project, caplog):
    usual = [project.add("a"), project.add("b")]
    large, one_eyed = project.add("c", size=(64, 80)), project.add("d", cameras=["camera_front"], depth=False)
    project.build()
    data = project.open()
    windows = data.windows()
    assert windows.report.left_out == {"observation.images.camera_left_wrist": [project.key(one_eyed)]}
    assert windows.report.resized[FRONT] == [project.key(large)]
    assert "lack observation.images.camera_left_wrist" in caplog.text
    (batch,) = torch.utils.data.DataLoader(windows, 100)
    assert batch[FRONT].shape == (36, 3, 32, 48)
    assert all(map(is_red, batch[FRONT][..., 4:]))
    assert not batch[FRONT][24:, ..., :4].any()  # The large pictures keep their shape, and are padded.
    oracle.assert_statistics(data.statistics()["action"], [oracle.action(path) for path in (*usual, large)])
    assert len(data.windows(cameras=["camera_front"])) == 48


@pytest.mark.parametrize("option", ["normalize", "depth", "encoded", "include_failed", "include_excluded"])
def test_only_true_is_taken_for_true(built, option):
    data = built.open()
    for value in ("anything", "false", 2, ["action"]):
        with pytest.raises(rm.RobomindError, match=f"{option} is .* True or False"):
            data.windows(**{option: value})
    assert len(data.windows(**{option: np.True_})) == len(data.windows(**{option: True}))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_commands_keep_their_precision_under_autocast(dtype):
    normalizer = rm.Normalizer({"action": [2.507]}, {"action": [0.05]})
    output = torch.linspace(-1, 1, 101)[:, None].to(dtype)
    expected = output.double().numpy() * 0.05 + 2.507
    with torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_allclose(normalizer.denormalize("action", output), expected, rtol=0, atol=3e-7)
    # 2.5 is exact in every type, and the mean in none.
    normalized = normalizer.normalize("action", torch.tensor([2.5], dtype=dtype))
    assert (normalized.dtype, normalized.item()) == (dtype, pytest.approx(-0.14, abs=1e-3))
    assert normalizer.denormalize("action", np.float16([0.5])) == pytest.approx(2.532, abs=3e-7)
