"""Action spaces, rates and fitted pictures, against NumPy, SciPy's rotations and openpi's resize."""

import pickle
import subprocess
import sys

import cv2
import numpy as np
import pytest

import robomind_assets as rm
from robomind_assets.dataset.spaces import chunk_statistics, rotations
from robomind_assets.media import pictures
from robomind_assets.model.layout import ACTION, STATE, Camera
from tests import oracle
from tests.factories import AGILEX, Project
from tests.robots import ALOHA, FRANKA, UR, Robots, grey_error, read, wrapped

torch = pytest.importorskip("torch")
spatial = pytest.importorskip("scipy.spatial.transform")
Rotation = spatial.Rotation

HORIZON = 5
TOP = "observation.images.camera_top"
FORMS = {
    "6d": lambda rotation: rotation.as_matrix()[..., :2, :].reshape(-1, 6),
    "quaternion": lambda rotation: rotation.as_quat(canonical=True),
    "axis_angle": lambda rotation: rotation.as_rotvec(),
    "euler": lambda rotation: rotation.as_euler("xyz"),
}


@pytest.fixture(scope="module")
def robots(tmp_path_factory):
    built = Robots(tmp_path_factory.mktemp("robots")).build_all()
    # The expected values come from the files that a release lists, so it must list them all.
    for name in (AGILEX, FRANKA, UR, ALOHA):
        assert sorted(built.files_of(name, None)) == sorted((built.data / name).rglob("*.hdf5"))
        assert len(built.files_of(name)) == 3
    return built


def whole(samples):
    return {key: np.asarray(values) for key, values in samples.batch(range(len(samples))).items()}


def numbers(data, **options):
    return data.windows(**{"offsets": {ACTION: range(HORIZON)}, "cameras": []} | options)


def times(frames, rate, fps):
    return np.arange(int((frames - 1) * fps / rate + 1e-9) + 1) * rate / fps


def interpolated(values, at):
    return np.column_stack([np.interp(at, np.arange(len(values)), column) for column in values.T])


def next_rows(values):
    return np.concatenate([values[1:], values[-1:]])


def recorded(path, name, fps):
    """The state, the action, and which components are joints."""
    if name == ALOHA:
        state, action = read(path, "observations/qpos"), read(path, "action")
        at = times(len(state), 50, fps or 50)
        return interpolated(state, at), interpolated(action, at), np.arange(14) % 7 != 6
    joints = read(path, "puppet/joint_position")
    at = times(len(joints), 30, fps or 30)
    state = wrapped(interpolated(np.unwrap(joints, axis=0), at))
    state[:, -1] = joints[(at + 1e-9).astype(int), -1]
    return state, next_rows(state), np.arange(8) != 7


@pytest.mark.parametrize("form", FORMS)
def test_rotations_equal_scipys(form):
    first, second = Rotation.random(500, rng=1), Rotation.random(500, rng=2)
    np.testing.assert_allclose(rotations.from_quaternion(first.as_quat(), form), FORMS[form](first), atol=1e-9)
    awkward = Rotation.from_euler(
        "xyz", [[0, 0, 0], [np.pi, 0, 0], [0, np.pi, 0], [1, np.pi / 2, 2], [1, -np.pi / 2, 2]]
    )
    for rotation in (second, awkward):
        back = rotations.to_quaternion(rotations.from_quaternion(rotation.as_quat(), form), form)
        assert (Rotation.from_quat(back) * rotation.inv()).magnitude().max() < 1e-7


@pytest.mark.parametrize("fps", [None, 12.5, 30, 70])
@pytest.mark.parametrize("actions", ["absolute", "relative", "delta"])
@pytest.mark.parametrize("name", [FRANKA, ALOHA])
def test_joints_in_every_mode_and_at_every_rate(robots, name, actions, fps):
    states, commands, targets, frames = [], [], [], []
    for path in robots.files_of(name):
        state, action, is_joint = recorded(path, name, fps)
        frames.append(state)
        for anchor in range(len(state) - HORIZON + 1):
            chunk = action[anchor : anchor + HORIZON]
            before = state[anchor] if actions == "relative" else np.vstack([state[anchor], chunk[:-1]])
            targets.append(chunk if actions == "absolute" else np.where(is_joint, wrapped(chunk - before), chunk))
            states.append(state[anchor])
            commands.append(chunk)
    windows = numbers(robots[name], actions=actions, fps=fps)
    batch = whole(windows)
    np.testing.assert_allclose(batch[STATE], states, atol=2e-6)
    np.testing.assert_allclose(batch[ACTION], targets, atol=2e-6)
    for per_step, axes in ((True, 0), (False, (0, 1))) if actions != "absolute" else ((True, 0),):
        statistics = windows.statistics(per_step)[ACTION]
        for statistic in ("min", "max", "mean", "std"):
            np.testing.assert_allclose(statistics[statistic], getattr(np, statistic)(targets, axes), atol=2e-6)
        np.testing.assert_allclose(statistics["q99"], np.quantile(targets, 0.99, axes), atol=2e-6)
    np.testing.assert_allclose(windows.statistics()[STATE]["q10"], np.quantile(np.vstack(frames), 0.1, 0), atol=2e-6)
    for options in ({"normalize": True}, {"normalize": "quantile"}, {"normalize": True, "normalize_per_step": True}):
        windows = numbers(robots[name], actions=actions, fps=fps, **options)
        batch = windows.batch(range(len(windows)))
        np.testing.assert_allclose(windows.restore(batch[ACTION], batch[STATE]), commands, atol=1e-5)


def transforms(pose, at):
    matrices = np.tile(np.eye(4), (len(at), 1, 1))
    turned = spatial.Slerp(np.arange(len(pose)), Rotation.from_euler("xyz", pose[:, 3:6]))(at.clip(0, len(pose) - 1))
    matrices[:, :3, :3], matrices[:, :3, 3] = turned.as_matrix(), interpolated(pose[:, :3], at)
    return matrices


def as_vectors(matrices, form):
    flat = matrices.reshape(-1, 4, 4)
    return np.c_[flat[:, :3, 3], FORMS[form](Rotation.from_matrix(flat[:, :3, :3]))].reshape(*matrices.shape[:-2], -1)


@pytest.mark.parametrize("fps", [None, 22])
@pytest.mark.parametrize("actions", ["absolute", "relative", "delta"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", [FRANKA, AGILEX])
def test_poses_compose_as_transforms(robots, name, form, actions, fps):
    states, commands = [], []
    for path in robots.files_of(name):
        own = read(path, "puppet/end_effector" if name == FRANKA else "puppet/end_effector_left")
        at = times(len(own), 30, fps or 30)
        state = transforms(own, at)
        action = next_rows(state) if name == FRANKA else transforms(read(path, "master/end_effector_left"), at)
        states += list(state[: 1 - HORIZON])
        commands += [action[anchor : anchor + HORIZON] for anchor in range(len(at) - HORIZON + 1)]
    states, commands = np.array(states)[:, None], np.array(commands)
    before = {"absolute": np.eye(4), "relative": states, "delta": np.concatenate([states, commands[:, :-1]], 1)}
    targets = as_vectors(np.linalg.inv(before[actions]) @ commands, form)
    options = {"space": "pose", "rotation": form, "actions": actions, "fps": fps}
    windows, width = numbers(robots[name], **options), targets.shape[-1]
    batch, in_joints = whole(windows), whole(numbers(robots[name], fps=fps))
    np.testing.assert_allclose(batch[ACTION][..., :width], targets, atol=2e-6)
    np.testing.assert_allclose(batch[STATE][:, :width], as_vectors(states[:, 0], form), atol=2e-6)
    np.testing.assert_array_equal(batch[ACTION][..., -1], in_joints[ACTION][..., -1])
    np.testing.assert_allclose(windows.statistics(True)[ACTION]["std"][:, :width], targets.std(axis=0), atol=2e-6)
    windows = numbers(robots[name], normalize="quantile", **options)
    batch = whole(windows)
    restored = windows.restore(batch[ACTION], batch[STATE])
    np.testing.assert_allclose(wrapped(restored[..., :6] - as_vectors(commands, "euler")), 0, atol=1e-5)
    np.testing.assert_allclose(restored[..., -1], in_joints[ACTION][..., -1], atol=1e-5)


def test_an_episode_with_a_frozen_pose_is_left_out_and_listed(robots):
    windows, frozen = numbers(robots[UR], space="pose"), robots.key(next(robots.data.glob(f"{UR}/*/*/*/2/*/*")))
    assert windows.report.left_out == {"a sound pose": [frozen]}
    assert len(windows) == len(numbers(robots[UR], where=f"episode_key != '{frozen}'"))
    assert windows.statistics()[STATE]["count"] == 20 + 23
    with pytest.raises(rm.RobomindError, match=f'episodes of {UR} has a sound pose.*space="joints"'):
        numbers(robots[UR], space="pose", where={"episode_key": frozen})


def test_val_is_normalised_by_the_quantiles_of_train(robots):
    train, val = (whole(numbers(robots[AGILEX], split=split, actions="relative"))[ACTION] for split in ("train", "val"))
    low, high = np.quantile(train, [0.01, 0.99], axis=(0, 1))
    normalized = whole(numbers(robots[AGILEX], split="val", actions="relative", normalize="quantile"))[ACTION]
    np.testing.assert_allclose(normalized, 2 * (val - low) / (high - low) - 1, atol=2e-5)


def test_pictures_are_of_the_nearest_frame_and_raw_poses_turn_on_the_sphere(robots):
    first = {"where": {"episode_index": 0}, "columns": [TOP, "timestamp", "puppet/end_effector"]}
    frames, steps = whole(robots[FRANKA].windows(**first)), whole(robots[FRANKA].windows(fps=22, **first))
    at = times(20, 30, 22)
    assert steps["frame_index"].tolist() == at.round().tolist()
    assert np.array_equal(steps[TOP], frames[TOP][steps["frame_index"]])
    np.testing.assert_allclose(steps["timestamp"], np.arange(len(at)) / 22, atol=1e-6)
    expected = as_vectors(transforms(frames["puppet/end_effector"], at), "euler")
    np.testing.assert_allclose(steps["puppet/end_effector"], expected, atol=1e-6)


def test_thinned_quantiles_stay_close_and_moments_exact(monkeypatch):
    monkeypatch.setattr(chunk_statistics, "KEPT_VALUES", 2**14)
    values = np.random.default_rng(0).normal(3, [1e-3, 1], (4, 100_000, 2)).astype(np.float32)
    blocks = (iter(values[:, start : start + 8192].copy()) for start in range(0, 100_000, 8192))
    pooled = chunk_statistics.measure_chunks(blocks, 100_000, 4, 2)["pooled"]
    np.testing.assert_allclose(pooled["std"], values.std(axis=(0, 1), dtype=np.float64), rtol=1e-5)
    np.testing.assert_allclose((values < np.float32(pooled["q01"])).mean(axis=(0, 1)), 0.01, atol=1e-3)


def test_the_json_file_restores_with_numpy_alone(robots, tmp_path):
    offsets = {ACTION: range(HORIZON), STATE: [-1, 0]}
    windows = numbers(robots[FRANKA], offsets=offsets, space="pose", actions="delta", normalize="quantile")
    windows.action_space.save(tmp_path / "space.json")
    sample = pickle.loads(pickle.dumps(windows))[3]
    np.savez(tmp_path / "sample.npz", action=sample[ACTION].numpy(), state=sample[STATE][1].numpy())
    program = """import sys, numpy as np
before = set(sys.modules)
from robomind_assets import ActionSpace
np.save("restored.npy", ActionSpace.load("space.json").restore(**np.load("sample.npz")))
loaded = {name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
assert loaded <= {"numpy", "robomind_assets"}, loaded"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert np.array_equal(np.load(tmp_path / "restored.npy"), windows.restore(sample[ACTION], sample[STATE]))
    path = robots.files_of(FRANKA)[0]
    state = np.r_[read(path, "puppet/end_effector")[4], read(path, "puppet/joint_position")[4, -1]]
    np.testing.assert_allclose(windows.action_space.encode_state(state), sample[STATE][1], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (ALOHA, {"space": "pose"}, "No end-effector pose is known"),
        (AGILEX, {"grippers": "unit"}, "gripper_range"),
        (UR, {"actions": "relativ"}, "Did you mean 'relative'"),
        (UR, {"rotation": "euler"}, "applies to poses"),
        (UR, {"where": "score > 1"}, f"{UR} v1: Unknown episode column 'score'"),
        (UR, {"fps": 0}, "above 0"),
        (UR, {"fit": "fill"}, "Unknown fit"),
        (UR, {"normalize_per_step": True}, "needs normalize"),
    ],
)
def test_what_cannot_be_done_is_refused(robots, name, options, message):
    with pytest.raises(rm.RobomindError, match=message):
        numbers(robots[name], **options)


def test_slices_and_arms_of_ones_own_and_a_rate_must_be_stated(project):
    path = project.add("a", depth=False)
    slices = 'state = ["puppet/joint_position_left[1:4]", "puppet/joint_position_right[6]"]\naction = "next_state"\n'
    project.configure(slices + 'state_names = ["a", "b", "base", "claw"]')
    project.build()
    with pytest.raises(rm.RobomindError, match=r"\[datasets.h5_agilex_3rgb.arms.right\]"):
        numbers(project.open(), actions="relative")
    with pytest.raises(rm.RobomindError, match="30 Hz, is assumed"):
        numbers(project.open(), fps=15)
    project.configure(
        slices + 'state_names = ["a", "b", "base", "claw"]\narms.left = {joints = ["a", "b"], gripper = "claw"}'
    )
    assert project.build()["frames"].stored == 0
    state = oracle.state(path)[:, [1, 2, 3, 13]]
    assert np.array_equal(
        numbers(project.open(), actions="relative")[2][ACTION], state[3:8] - state[2] * np.float32([1, 1, 0, 0])
    )


@pytest.mark.parametrize("size", [(480, 640), (720, 1280), (301, 173), (100, 60)], ids=str)
def test_padding_equals_openpis_and_cropping_takes_the_middle(size):
    resize_with_pad = pytest.importorskip("openpi_client.image_tools").resize_with_pad
    smooth = cv2.resize(np.random.default_rng(0).integers(40, 220, (5, 5, 3), np.uint8), size[::-1])
    camera = Camera(key="", source="", kind="colour", height=size[0], width=size[1], encoding="jpeg")
    out, data = pictures.empty(camera, size=(224, 224)), pictures.encode_jpeg(smooth, 98)
    pictures.decode_into(data, camera, out, "pad")
    expected = resize_with_pad(smooth, 224, 224)
    assert np.array_equal(out == 0, expected == 0)
    assert np.abs(out.astype(int) - expected).mean() < 1.5
    pictures.decode_into(data, camera, out, "crop")
    top, left = ((side - min(size)) // 2 for side in size)
    middle = cv2.resize(smooth[top : top + min(size), left : left + min(size)], (224, 224))
    assert np.abs(out.astype(int) - middle).mean() < 2.5


def test_a_wide_episode_keeps_its_shape(robots):
    assert robots[FRANKA].windows(where={"task": "wide"})[0][TOP].shape == (3, 36, 64)
    windows = robots[FRANKA].windows()
    among_others = next(sample[TOP] for sample in windows.__getitems__(range(len(windows))) if sample["task"] == "wide")
    assert among_others.any(dim=0).any(dim=1).tolist() == [False] * 4 + [True] * 27 + [False] * 5


@pytest.mark.parametrize("fit", ["pad", "crop"])
def test_renditions_and_the_device_decoder_fit_alike(tmp_path, fit):
    project = Project(tmp_path)
    project.add("a", frames=3, size=(64, 128), depth=False)
    project.configure(f'renditions = ["32x32", "32x32 {fit}"]\nrendition_quality = 100')
    project.build()
    key, data = "observation.images.camera_front", project.open()
    stored = data.windows(image_size=(32, 32), fit=fit, encoded=True)[0][key].pictures[0].data
    assert cv2.imdecode(np.frombuffer(stored, np.uint8), cv2.IMREAD_COLOR).shape == (32, 32, 3)
    original = oracle.colour(next(project.data.rglob("*.hdf5")), "camera_front", 0).transpose(1, 2, 0)
    for side, encoded in ((32, False), (48, False), (48, True)):
        part = np.pad(original, ((32, 32), (0, 0), (0, 0))) if fit == "pad" else original[:, 32:96]
        expected = cv2.resize(part, (side, side), interpolation=cv2.INTER_AREA).transpose(2, 0, 1)
        batch = rm.decode(data.windows(image_size=(side, side), fit=fit, encoded=encoded).batch([0]))
        assert np.abs(batch[key][0].numpy().astype(int) - expected).mean() < 6


def test_a_mixture_puts_each_robot_in_its_slots(robots):
    options = {"fps": 30, "actions": "relative", "normalize": "quantile", "image_size": (32, 32), "fit": "pad"}
    names = AGILEX, FRANKA, UR, ALOHA
    datasets = [robots[name].windows(offsets={ACTION: range(HORIZON)}, **options) for name in names]
    mixed = rm.mix(datasets, [3, 1, 1, 1], width=32)
    both, cameras = [*range(6), 7, *range(8, 14), 15], ("base", "left_wrist", "right_wrist")
    slots = [both, list(range(8, 16)), [*range(8, 14), 15], both]
    own_cameras = [
        ("camera_front", "camera_left_wrist", "camera_right_wrist"),
        ("camera_top", None, None),
        ("camera_top", None, None),
        ("cam_high", "cam_left_wrist", None),
    ]
    assert mixed.component_names[ACTION][7:9] == ["left_gripper", "right_joint_0"]
    np.testing.assert_allclose(mixed.shares, [1 / 2, 1 / 6, 1 / 6, 1 / 6], atol=0.01)
    order = np.random.default_rng(0).permutation(len(mixed))[:40].tolist()
    batch, samples = mixed.batch(order), mixed.__getitems__(order)
    for place, sample in enumerate(samples):
        assert all(np.array_equal(values[place], sample[key]) for key, values in batch.items())
        number = int(sample["dataset_index"])
        everything = datasets[number].batch(range(len(datasets[number])))
        index = np.flatnonzero((everything[STATE] == sample[STATE][slots[number]]).all(dim=1))[0]
        own = datasets[number][index]
        assert sample["action_mask"].nonzero().flatten().tolist() == slots[number]
        assert torch.equal(sample[f"{STATE}_mask"], sample["action_mask"])
        assert torch.equal(sample[ACTION][:, slots[number]], own[ACTION])
        assert not sample[ACTION][:, ~sample["action_mask"]].any()
        for slot, camera in zip(cameras, own_cameras[number], strict=True):
            assert sample[f"observation.images.{slot}_is_missing"] == (camera is None)
            picture = sample[f"observation.images.{slot}"]
            if camera:
                path = robots.files_of(names[number], None)[sample["episode_index"]]
                assert grey_error(picture.numpy(), path, camera, int(sample["frame_index"])) < 4
            else:
                assert (picture.shape, picture.any()) == ((3, 32, 32), False)
        restored = mixed.restore(sample[ACTION], sample[STATE], sample["dataset_index"])
        np.testing.assert_allclose(restored, datasets[number].restore(own[ACTION], own[STATE]), atol=1e-6)
    assert set(batch["dataset_index"].tolist()) == {0, 1, 2, 3}

    loader = mixed.loader(16, shuffle=True, num_workers=1, rank=1, world_size=2)
    batches = iter(loader)
    next(batches)
    resumed = mixed.loader(16, shuffle=True, rank=1, world_size=2)
    resumed.load_state_dict(loader.state_dict())
    expected, actual = next(batches), next(iter(resumed))
    assert all(np.array_equal(values, actual[key]) for key, values in expected.items())


def test_grippers_on_one_scale_weights_by_a_power_and_poses_in_slots(robots):
    ur, cups = (numbers(robots[name], fps=25, grippers="unit") for name in (UR, ALOHA))
    mixed = rm.mix([ur, cups], power=0.5, width=16)
    assert mixed.shares[0] == pytest.approx(len(ur) ** 0.5 / (len(ur) ** 0.5 + len(cups) ** 0.5), abs=0.01)
    last, as_recorded = mixed[-1], numbers(robots[ALOHA], fps=25)[-1]
    np.testing.assert_allclose(last[ACTION][:, 15], (1 - as_recorded[ACTION][:, 13]) / 2, atol=1e-6)
    np.testing.assert_allclose(mixed.restore(last[ACTION], dataset=ALOHA), as_recorded[ACTION], atol=1e-6)
    poses = [numbers(robots[name], space="pose") for name in (FRANKA, AGILEX)]
    assert torch.equal(rm.mix(poses, width=20)[0][ACTION][:, 10:], poses[0][0][ACTION])
    with pytest.raises(rm.RobomindError, match="Give a width of 20"):
        rm.mix(poses, width=16)


def test_unlike_datasets_are_never_joined_silently(robots):
    with pytest.raises(rm.RobomindError, match="at 30 Hz, and cups at 50 Hz"):
        rm.mix([numbers(robots[UR]), numbers(robots[ALOHA])], width=32)
    with pytest.raises(rm.RobomindError, match="pass width=32"):
        rm.mix([numbers(robots[UR]), numbers(robots[FRANKA])])
    with pytest.raises(rm.RobomindError, match="differ in actions"):
        rm.mix([numbers(robots[UR]), numbers(robots[FRANKA], actions="delta")], width=32)
    with pytest.raises(rm.RobomindError, match="same image_size"):
        rm.mix([robots[UR].windows(), robots[FRANKA].windows(image_size=(8, 8))], width=32)
