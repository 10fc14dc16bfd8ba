"""RLDS, against the `tfrecord` package."""

import json
import zlib

import cv2
import numpy as np
import pytest

pytest.importorskip("google_crc32c")
tfrecord = pytest.importorskip("tfrecord")

from tests.factories import SHARED, Project  # noqa: E402
from tests.inputs import codes, jpeg, motion, picture  # noqa: E402
from tests.sources import read_all, read_one, shown_codes  # noqa: E402

BRIDGE = SHARED / "rlds/bridge_dataset/1.0.0"


def group(**features):
    return {"featuresDict": {"features": features}}


def tensor(dtype, *shape, encoding="none"):
    return {"tensor": {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, "encoding": encoding}}


def write(folder, shard, numbers, **further):
    """In DROID's layout, with Bridge's flags and placeholder. Episode 1 failed."""
    image = {"image": {"shape": {"dimensions": ["64", "112", "3"]}, "dtype": "uint8"}}
    joints, gripper = tensor("float64", 6, encoding="zlib"), tensor("float64", 1)
    observation = group(wrist=image, absent=image, joint_position=joints, gripper_position=gripper, **further)
    steps = group(observation=observation, action=tensor("float32", 6), language_instruction={"text": {}})
    features = group(steps={"sequence": {"feature": steps}}, episode_metadata=group(file_path={"text": {}}))
    (folder / "features.json").write_text(json.dumps(features))
    writer = tfrecord.TFRecordWriter(str(path := folder / f"droid-{shard}-of-00009"))
    for number in numbers:
        shown = codes(number, 4)
        values = motion(number, shown)
        writer.write(
            {
                "steps/observation/wrist": ([jpeg(picture(code)) for code in shown], "byte"),
                "steps/observation/absent": ([jpeg(0 * picture(0))] * 4, "byte"),
                "episode_metadata/has_wrist": (0, "int"),
                "episode_metadata/has_absent": (0, "int"),
                "steps/observation/joint_position": ([zlib.compress(np.float64(row) / 3) for row in values], "byte"),
                "steps/observation/gripper_position": ([0.5] * 4, "float"),
                "steps/action": (values.ravel().tolist(), "float"),
                "steps/language_instruction": ([b"wipe"] * 4, "byte"),
                "episode_metadata/file_path": (b"/lab/failure/a.h5" if number == 1 else b"/lab/success/a.h5", "byte"),
            }
        )
    writer.close()
    return path


def test_splits_outcomes_encodings_and_damaged_shards(tmp_path):
    write(tmp_path, "train.tfrecord-00000", [0, 1])
    write(tmp_path, "test_unseen.tfrecord-00000", [2])
    cut, flipped = write(tmp_path, "train.tfrecord-00001", [3, 4]), write(tmp_path, "train.tfrecord-00002", [5, 6])
    cut.write_bytes(cut.read_bytes()[:-100])
    flipped.write_bytes(flipped.read_bytes().replace(b"wipe", b"ripe", 1))
    write(tmp_path, "train.tfrecord-00003", [])
    write(tmp_path, "train.tfrecord-00004", []).write_bytes(b"\xff" * 99)
    found = read_all(tmp_path)
    causes = {"00001/1": "cut short", "00002/0": "checksum", "00003/0": "empty", "00004/0": "not a TFRecord"}
    assert all(cause in found.pop(f"train-{key}") for key, cause in causes.items())
    for number, episode in zip([2, 0, 1, 3, 6], found.values(), strict=True):
        values = motion(number, codes(number, 4))
        assert (episode.labels.split, episode.labels.success) == ("val" if number == 2 else "train", number != 1)
        assert (episode.instruction, shown_codes(episode.pixels("wrist"))) == ("wipe", codes(number, 4))
        assert (list(episode.payloads), episode.layout.skipped[-1]) == (["wrist"], "observation/absent")
        assert np.array_equal(episode.action, values)
        assert np.array_equal(episode.signals["observation/joint_position"], np.float64(values) / 3)
    (tmp_path / "features.json").write_text("{")
    assert "features.json cannot be understood" in read_all(tmp_path)["test_unseen-00000/0"]


@pytest.mark.parametrize(
    "feature",
    [{"video": {}}, {"sequence": {"feature": {"image": {}}}}, tensor("uint8", -1, -1, 3, encoding="bytes")],
    ids=["video", "list", "any size"],
)
def test_a_camera_or_an_instruction_that_is_not_read_is_an_error(tmp_path, feature):
    write(tmp_path, "train.tfrecord-00000", [0], top=feature)
    assert "observation/top holds pictures as" in read_one(tmp_path)
    for keys in ({"ignore": "observation/top"}, {"ignore": "top"}, {"cameras": "wrist"}):
        assert list(read_one(tmp_path, **keys).payloads) == ["wrist"]
    assert "There is no text at langauge" in read_one(tmp_path, ignore="top", instruction="langauge")


def test_a_shard_that_cannot_be_listed_for_a_while_loses_nothing(tmp_path, monkeypatch):
    def refuse(path, options):
        raise PermissionError(13, "Permission denied")

    project = Project(tmp_path, dataset="droid")
    (folder := project.data / "droid").mkdir(parents=True)
    write(folder, "train.tfrecord-00000", [0, 2])
    project.build()
    with monkeypatch.context() as patch:
        write(folder, "train.tfrecord-00001", [3, 4])
        patch.setattr("robomind_assets.formats.rlds.records.places", refuse)
        assert project.build(prune=True)["frames"].removed == 0
        assert "Permission denied" in str(project.open().rejected().to_pylist())
    assert project.build()["frames"].stored == 2
    assert (len(project.open().episodes()), len(project.open().rejected())) == (4, 0)


@pytest.mark.skipif(not BRIDGE.exists(), reason="needs the real RLDS dataset")
def test_the_real_bridge_dataset_builds_without_its_placeholder_cameras(tmp_path):
    project = Project(tmp_path, SHARED / "rlds", "bridge_dataset")
    built = project.build()
    assert len(built["raw_files"].duplicates) == 25  # Its two shards are the same.
    data, episodes = project.open(), read_all(BRIDGE)
    loader = tfrecord.tfrecord_loader(str(next(BRIDGE.glob("*train.tfrecord*"))), None)
    for number, (row, record) in enumerate(zip(data.episodes().to_pylist(), loader, strict=True)):
        stored = data.episode(number)
        assert np.array_equal(stored["action"].ravel(), record["steps/action"])
        assert np.array_equal(stored["observation.state"].ravel(), record["steps/observation/state"])
        assert row["instruction"] == (bytes(record["steps/language_instruction"][0]).decode().strip() or None)
        real = ["image_0", "image_1", "image_2"]  # The fourth is black. `has_image_N` is false for all four.
        assert row["cameras"] == real
        for name in real:
            theirs = [cv2.imdecode(np.frombuffer(bytes(data), "u1"), 1) for data in record[f"steps/observation/{name}"]]
            assert np.abs(stored[f"observation.images.{name}"][:] - np.int16(theirs)[..., ::-1]).mean() < 1
        # The action is a delta, so neither its steps nor its distance from the state are faults.
        assert [finding for finding in row["findings"] if finding["stream"] == "action"] == []
        payloads = episodes[f"1.0.0/train-00000/{number}"].payloads
        assert payloads == {name: list(map(bytes, record[f"steps/observation/{name}"])) for name in real}
