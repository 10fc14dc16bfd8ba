"""Custom readers: what they get for one method, and what is refused."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pypaimon.filesystem.local_file_io import LocalFileIO
from pypaimon.table.row.blob import BlobDescriptor, VideoFrameDescriptor

import robomind_assets as rm
from robomind_assets.media.pictures import encode_png
from tests import lerobot_data
from tests.lerobot_checks import assert_same_item, lerobot_warnings
from tests.lerobot_data import TOP, lerobot

pytest.importorskip("torch")
pytestmark = lerobot_warnings

FEATURES = {"action": {"dtype": "float32", "shape": [2]}, TOP: {"dtype": "image", "shape": [4, 6, 3]}}
PICTURES = np.random.default_rng(0).integers(0, 256, (5, 4, 6, 3), np.uint8)
TABLE = pa.table(
    {
        "index": range(5),
        "episode_index": [0, 0, 1, 1, 1],
        "frame_index": [0, 1, 0, 1, 2],
        "timestamp": [0, 0.1, 0, 0.1, 0.2],
        "task_index": [0, 0, 1, 1, 1],
        "action": [[float(row), -1.0] for row in range(5)],
        TOP: [encode_png(each) for each in PICTURES],
    }
)


class TableReader:
    """Returns its rows backwards, as it may."""

    def __init__(self, table, spoil=None, **attributes):
        self.table, self.spoil, self.requests = table, spoil, []
        vars(self).update(attributes)

    def read_indices(self, indices, columns):
        self.requests.append((indices, columns))
        rows = self.table.filter(pc.field("index").isin(indices)).select(columns)[::-1]
        return self.spoil(rows) if self.spoil else rows


def opened(reader, **options):
    return rm.lerobot(reader, rm.LeRobotMeta(10, FEATURES, [2, 3], ["push", "pull"]), **options)


def replaced(table, key, values):
    return table.set_column(table.column_names.index(key), key, pa.array(values))


def test_one_method_gives_windows_pictures_and_tasks():
    reader = TableReader(TABLE)
    frames = opened(reader, episodes=[1], delta_timestamps={"action": [-0.1, 0, 0.1]})
    first, last = frames.__getitems__([0, 2])
    assert (first["action"][:, 0].tolist(), first["action_is_pad"].tolist()) == ([2, 2, 3], [True, False, False])
    assert (last["task"], last["index"], len(frames)) == ("pull", 4, 3)
    np.testing.assert_array_equal((last[TOP] * 255).round().permute(1, 2, 0), PICTURES[4])
    assert [indices for indices, columns in reader.requests if TOP in columns] == [[2, 4]]
    assert_same_item(pickle.loads(pickle.dumps(frames))[2], last)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows: rows[1:], "no row for index 3"),
        (lambda rows: rows[:0], "no row for index 2"),
        (lambda rows: pa.concat_tables([rows, rows[:1]]), "more than one row for index 3"),
        (lambda rows: TABLE, "not asked for, with index 0"),
        (lambda rows: rows.to_pydict(), "a dict instead of a pyarrow.Table"),
        (lambda rows: rows.drop_columns("action"), "lacks the column action"),
        (lambda rows: replaced(rows, "episode_index", [1, 0]), "episode_index 0 for index 2"),
        (lambda rows: replaced(rows, "frame_index", [3, 2]), "frame_index 2 for index 2"),
        (lambda rows: replaced(rows, "timestamp", [np.nan, 0]), "timestamp nan for index 3"),
        (lambda rows: replaced(rows, "task_index", [-1, 1]), "task_index -1 for index 3"),
        (lambda rows: replaced(rows, "index", [3.0, 2.0]), "index as double"),
        (lambda rows: replaced(rows, "action", [[1.0, 2.0], None]), "a null in action"),
        (lambda rows: replaced(rows, "action", [[1.0, None], [1.0, 2.0]]), "a null in action"),
        (lambda rows: replaced(rows, "action", [[1.0], [1.0, 2.0, 3.0]]), "differ in length"),
        (lambda rows: replaced(rows, "action", [[1.0], [2.0]]), "1 values a row of action"),
        (lambda rows: replaced(rows, TOP, [None, b"x"]), "Index 2, .* does not decode"),
        (lambda rows: replaced(rows, TOP, [b"x", None]), f"a null in {TOP}"),
        (lambda rows: replaced(rows, TOP, [BlobDescriptor("picture.png", 0, 9).serialize()] * 2), "no file_io"),
    ],
)
def test_wrong_rows_are_errors(spoil, message):
    with pytest.raises(rm.RobomindError, match=message):
        opened(TableReader(TABLE, spoil)).__getitems__([2, 3])


def test_a_schema_is_checked_before_any_read():
    assert len(opened(TableReader(TABLE, schema=TABLE.schema))) == 5
    for action in (pa.list_(pa.float32(), 3), pa.list_(pa.string()), pa.float32()):
        with pytest.raises(rm.RobomindError, match="has action as"):
            opened(TableReader(None, schema=TABLE.schema.set(5, pa.field("action", action))))
    with pytest.raises(rm.RobomindError, match="no method read_indices"):
        opened(object())
    with pytest.raises(rm.RobomindError, match="needs `meta`"):
        rm.lerobot(TableReader(TABLE))


def test_blob_descriptors_are_read_through_file_io(tmp_path):
    payloads, file = TABLE[TOP].to_pylist(), tmp_path / "pictures"
    file.write_bytes(b"".join(payloads))
    starts = np.cumsum([0, *map(len, payloads)]).tolist()
    lengths = [*map(len, payloads[:-1]), -1]
    described = [BlobDescriptor(str(file), *each).serialize() for each in zip(starts, lengths, strict=False)]
    frames = opened(TableReader(replaced(TABLE, TOP, described), file_io=LocalFileIO()))
    np.testing.assert_array_equal((frames.batch(range(5))[TOP] * 255).round().permute(0, 2, 3, 1), PICTURES)


@pytest.mark.parametrize("kind", ["image", "video"])
def test_a_reader_over_lerobots_own_files_equals_lerobot(tmp_path, kind):
    root = getattr(lerobot_data, f"{kind}_dataset")(tmp_path / "source", cameras=[TOP], depth="uint16")
    table = pq.read_table(root / "data")
    for video in root.glob("videos/*/*/*.mp4"):
        packed = tmp_path / video.parts[-3]
        packed.write_bytes(b"header" + video.read_bytes() + b"trailer")
        frames = [VideoFrameDescriptor(str(packed), 6, video.stat().st_size, row, -1, 0) for row in range(len(table))]
        table = table.append_column(packed.name, pa.array([each.serialize() for each in frames]))
    options = {"episodes": [1, 2], "delta_timestamps": {"action": [0, 0.3], TOP: [-0.1, 0]}}
    ours = rm.lerobot(TableReader(table, schema=table.schema, file_io=LocalFileIO()), root, **options)
    with lerobot() as LeRobotDataset:
        theirs = LeRobotDataset("test/data", root=root, **options)
    ours[0]
    for index, item in enumerate(pickle.loads(pickle.dumps(ours))):
        assert_same_item(item, theirs[index])
    assert index == len(theirs) - 1
