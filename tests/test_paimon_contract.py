"""Each of our hooks into pypaimon, held to what its public calls read. An upgrade that breaks one fails here first."""

import numpy as np
import pyarrow as pa
import pytest
from pypaimon import CatalogFactory
from pypaimon.manifest.manifest_list_manager import ManifestListManager
from pypaimon.table.row.blob import BlobDescriptor

from robomind_assets.lake import frames, paimon
from robomind_assets.lake.paimon import commits, local_files

SCHEMA = pa.schema({"frame_index": pa.int32(), "reward": pa.float32(), "picture": pa.large_binary()})
PICTURES = [b"first", None, BlobDescriptor("looks/like/one", 0, 1).serialize()]


@pytest.fixture
def table(tmp_path):
    catalog = paimon.Catalog(str(tmp_path), "cups", f"{tmp_path}/cups.db")
    catalog.create_table("frames", SCHEMA, "", frames.OPTIONS)
    return catalog.table("frames")


def append(table):
    blob = paimon.BlobFile(table)
    for picture in PICTURES:
        blob.add(picture)
    (message,) = table.stage(pa.table({"frame_index": pa.array(range(3), pa.int32())}))
    message.new_files.append(blob.finish().as_column(table, "picture"))
    return table.commit([message], {"note": "kept"})


def stock(table):
    return CatalogFactory.create({"warehouse": table.path.rsplit("/", 2)[0]}).get_table("cups.frames")


def read(table, column):
    builder = stock(table).new_read_builder()
    return builder.new_read().to_arrow(builder.new_scan().plan().splits())[column].to_pylist()


def test_a_blob_file_holds_its_payloads_at_the_spans_of_its_footer(table):
    snapshot = append(table)
    assert (snapshot.id, snapshot.next_row_id, snapshot.properties) == (1, 3, {"note": "kept"})
    assert read(table, "picture") == PICTURES
    (file,) = filter(paimon.is_blob, paimon.live_files(table, snapshot))
    with pa.OSFile(file.file_path) as content:
        spans = paimon.blob_spans(table, file).tolist()
        assert [content.read_at(length, at) if length >= 0 else None for at, length in spans] == PICTURES


def test_descriptors_are_pypaimons():
    spans = np.array([[7, 11], [-1, -1]])
    column = paimon.descriptors("/data/ü.hdf5", spans)
    assert column.to_pylist() == [BlobDescriptor("/data/ü.hdf5", 7, 11).serialize(), None]
    uri, parsed = paimon.parse_descriptors(pa.chunked_array([column]))
    assert (uri, parsed.tolist()) == ("/data/ü.hdf5", spans.tolist())
    assert paimon.parse_location(column[0].as_py()) == ("/data/ü.hdf5", 7, 11, None)


def test_one_group_is_updated_and_read_without_a_plan(table):
    append(table)
    snapshot = append(table)
    files = [file for file in paimon.live_files(table, snapshot, [4]) if not paimon.is_blob(file)]
    values = pa.table({paimon.ROW_ID: [3, 5], "reward": pa.array([0.5, 1], pa.float32())})
    snapshot = table.commit(paimon.update_group(table, snapshot.id, range(3, 6), files, [values]))
    assert read(table, "reward") == [None, None, None, 0.5, None, 1]
    updated = paimon.live_files(table, snapshot, [4])
    assert paimon.read_columns(table, updated, ["reward"])["reward"].to_pylist() == [0.5, None, 1]


def test_a_file_that_is_given_a_groups_first_row_replaces_its_column(table):
    append(table)
    snapshot = append(table)
    for rewards in ([1, 2, 3], [4, None, 6]):
        values = pa.table({"reward": pa.array(rewards, pa.float32())})
        snapshot = table.commit(paimon.replace_columns(table, snapshot.id, 3, values))
        assert read(table, "reward") == [None, None, None, *rewards]
        assert max(file.max_sequence_number for file in paimon.live_files(table, snapshot, [4])) == snapshot.id
    assert snapshot.next_row_id == 6


def test_rows_are_deleted_and_an_emptied_group_leaves(table):
    append(table)
    snapshot = table.commit([paimon.deletion(table, append(table), [range(3), range(4, 5)])])
    assert read(table, "frame_index") == [0, 2]
    assert paimon.deleted_row_count(table, snapshot) == 1
    assert {file.first_row_id for file in paimon.live_files(table, snapshot)} == {3}


def test_manifests_are_merged_and_list_the_files_that_a_scan_does(table, monkeypatch):
    monkeypatch.setattr(commits, "MOST_MANIFESTS", 3)
    snapshot = [append(table) for _ in range(6)][-1]
    assert len(ManifestListManager(stock(table)).read_all(snapshot)) <= 3
    scanned = {
        file.file_name for split in stock(table).new_read_builder().new_scan().plan().splits() for file in split.files
    }
    manifests = paimon.Manifests(table)
    for files in (paimon.live_files(table, snapshot), manifests.live_files(snapshot)):
        assert {file.file_name for file in files} == scanned
    assert manifests.needed(snapshot, {*scanned, "orphan"}) & {*scanned, "orphan"} == scanned


def test_a_blob_file_that_fits_no_group_is_still_a_conflict(table):
    snapshot, blob = append(table), paimon.BlobFile(table)
    files = [file for file in paimon.live_files(table, snapshot) if not paimon.is_blob(file)]
    values = pa.table({paimon.ROW_ID: [0], "reward": pa.array([1], pa.float32())})
    (message,) = paimon.update_group(table, snapshot.id, range(3), files, [values])
    for picture in PICTURES * 2:
        blob.add(picture)
    message.new_files.append(blob.finish().as_column(table, "picture").assign_first_row_id(0))
    with pytest.raises(RuntimeError, match=r"(?i)conflict"):
        table.commit([message])


def test_a_commit_goes_through_our_file_system(table, monkeypatch):
    synced = []
    monkeypatch.setattr(local_files, "sync", lambda path: synced.append(str(path)))
    snapshot = append(table)
    assert {file.file_path for file in paimon.live_files(table, snapshot)} <= set(synced)
    with pa.OSFile(f"{table.path}/snapshot/snapshot-1") as file:
        assert paimon.parse_snapshot(file.read().decode()).delta_manifest_list == snapshot.delta_manifest_list
