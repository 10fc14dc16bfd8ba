"""Paimon tables that other programs wrote, as sources."""

import json

import cv2
import h5py
import numpy as np
import pyarrow as pa
import pypaimon.multimodal
import pytest
from pypaimon.benchmark.act import robomind_agilex

from robomind_assets import demo
from robomind_assets.model.errors import RobomindError
from tests import inputs
from tests.factories import Project, agilex_episode, is_red
from tests.inputs import codes, jpeg, motion, picture
from tests.sources import read_all, read_one, shown_codes

COLUMNS = {"take": pa.string(), "tick": pa.int64(), "q": pa.list_(pa.float32()), "eye": pa.large_binary()}
KEYS = {"episode_column": "take", "order_column": "tick", "state": "q", "action": "next_state"}


def add(table, number, count=5):
    """The rows come in reverse."""
    shown = codes(number, count)
    columns = [[f"take{number}"] * count, shown, list(motion(number, shown)), [jpeg(picture(code)) for code in shown]]
    table.add(pa.table([column[::-1] for column in columns], schema=pa.schema(COLUMNS)))


def test_any_table_builds_given_its_episode_and_order_columns(tmp_path):
    table = pypaimon.multimodal.connect(options={"warehouse": str(tmp_path / "theirs")}).create_table(
        "takes", schema=pa.schema(COLUMNS)
    )
    project, folder = Project(tmp_path, dataset="takes"), tmp_path / "theirs/default.db/takes"
    add(table, 0), add(table, 1)
    with pytest.raises(RobomindError, match="Set `episode_column`"):
        read_all(folder)
    project.configure("\n".join(f"{key} = {json.dumps(value)}" for key, value in KEYS.items()))
    assert project.build(data=folder)["frames"].stored == 2
    add(table, 2), add(table, 3), add(table, 3, count=2)
    assert project.build(data=folder)["frames"].stored == 1
    data = project.open()
    assert "repeat a value of tick" in data.rejected()["reason"][0].as_py()
    for number in range(3):
        episode = data.episode(f"takes/take{number}")
        assert np.array_equal(episode["observation.state"], motion(number, codes(number, 5)))
        assert shown_codes(episode["observation.images.eye"][:]) == codes(number, 5)
    blob = min(folder.rglob("*.blob"), key=lambda path: path.stat().st_mtime_ns)
    blob.write_bytes(blob.read_bytes()[:100])
    found = read_all(folder, **KEYS)
    assert ("damaged" in found["take0"], found["take1"].frame_count) == (True, 5)
    max(folder.glob("snapshot/snapshot-*")).write_text("{")
    assert "damaged" in read_all(folder, **KEYS)["table"]


def plain_table(folder, shown, **further):
    catalog = pypaimon.CatalogFactory.create({"warehouse": str(folder)})
    catalog.create_database("lab", False)
    columns = {"episode_index": [code // 256 for code in shown], "frame_index": shown, "state": np.float32(shown)}
    rows = pa.table(columns | further)
    catalog.create_table("lab.frames", pypaimon.Schema.from_pyarrow_schema(rows.schema), False)
    builder = catalog.get_table("lab.frames").new_batch_write_builder()
    writer = builder.new_write()
    writer.write_arrow(rows)
    builder.new_commit().commit(writer.prepare_commit())
    return folder / "lab.db/frames"


def test_a_plain_table_whose_episodes_are_interleaved(tmp_path):
    shown = [0, 256, 1, 257, 2]
    pictures = [jpeg(picture(code)) for code in shown]
    table = plain_table(tmp_path, shown, top=pictures, side=[{"bytes": data, "path": "a.jpg"} for data in pictures])
    for episode, expected in zip(read_all(table, action="next_state").values(), ([0, 1, 2], [256, 257]), strict=True):
        assert shown_codes(episode.pixels("top")) == episode.state.ravel().tolist() == expected
        assert shown_codes(episode.pixels("side")) == expected


def test_columns_that_cannot_serve_are_named(tmp_path):
    webp = cv2.imencode(".webp", picture(0))[1].tobytes()
    table = plain_table(tmp_path, [0, 1], top=[webp] * 2, task=["push"] * 2)
    assert "top holds pictures as WebP" in read_one(table, action="next_state")
    keys = {"action": "next_state", "ignore": "top"}
    assert read_one(table, **keys, instruction="task").instruction == "push"
    for mistake in ("tsak", "state"):
        assert "Set `instruction` in robomind.toml to one of ['task']" in read_one(table, **keys, instruction=mistake)
    assert "which `timestamps` names" in read_one(table, **keys, timestamps="tiem")


def test_no_next_state_is_taken_from_beyond_a_gap_in_a_tables_clock(tmp_path):
    shown = np.r_[:8, 60:68]
    project = Project(tmp_path, plain_table(tmp_path, shown, timestamp=shown / 10, slow=shown), "frames")
    for keys, fps in (("", 10), ('timestamps = "slow"\nfps = 1', 1)):
        project.configure(f'action = "next_state"\n{keys}')
        project.build(workers=1)
        episode = project.open().episode(0)
        gaps = [(f["start_frame"], f["value"]) for f in episode.info["findings"] if f["kind"] == "timestamp_gap"]
        assert (gaps, episode.info["fps"]) == ([(7, pytest.approx(53 / fps))], fps)
        assert episode["action"].ravel().tolist() == [*range(1, 8), 7, *range(61, 68), 67]


def test_what_pypaimon_made_of_robomind_needs_no_settings(tmp_path):
    random, sources = np.random.default_rng(0), []
    signals = {path: demo.motion(random, 4, 7) for _, path in robomind_agilex.NUMERIC_FIELDS}
    cameras = ("camera_front", "camera_left_wrist", "camera_right_wrist")
    for outcome, split in (("failed_episodes", "val"), ("success_episodes", "train")):
        path = tmp_path / f"h5_agilex_3rgb/pick/{outcome}/{split}/{split}_0/data/trajectory.hdf5"
        sources.append(agilex_episode(path, 4, cameras=cameras, signals=signals))
    robomind_agilex.ingest_local(tmp_path / "h5_agilex_3rgb", tmp_path / "theirs")
    failed, good = read_all(tmp_path / "theirs/robomind.db/agilex__frame").values()
    assert [(each.labels.success, each.labels.split) for each in (failed, good)] == [(False, "val"), (True, "train")]
    with h5py.File(sources[1]) as h5:
        assert np.array_equal(good.action[:, 7:], np.float32(h5["master/joint_position_right"]))
        assert good.payloads == {
            prefix + name: list(map(bytes, h5[f"observations/{kind}_images/{camera}"]))
            for kind, prefix in (("rgb", ""), ("depth", "depth_"))
            for name, camera in zip(("front", "wrist_left", "wrist_right"), cameras, strict=True)
        }
    assert is_red(good.pixels("front")[0].transpose(2, 0, 1))


@pytest.mark.filterwarnings("ignore")
def test_what_pypaimon_made_of_lerobot_builds_with_its_video(tmp_path):
    pytest.importorskip("datasets")
    inputs.lerobot(tmp_path / "source", [inputs.episode(number, 7) for number in range(2)])
    connection = pypaimon.multimodal.connect(options={"warehouse": str(tmp_path / "theirs")})
    connection.load_from_lerobot("cubes", (tmp_path / "source").as_uri())
    project = Project(tmp_path, tmp_path / "theirs/default.db/cubes", "cubes")
    project.build()
    data = project.open()
    assert data.component_names["action"] == inputs.NAMES
    assert {(row["instruction"], row["fps"]) for row in data.episodes().to_pylist()} == {("pick the cube", 30)}
    assert np.array_equal(data.episode(1)["action"], motion(1, codes(1, 7)))
    assert shown_codes(data.episode(1)[inputs.CAM][:]) == codes(1, 7)
