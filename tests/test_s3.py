"""Warehouses and sources on a real S3-compatible server."""

import json
import pickle
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest

import robomind_assets as rm
from robomind_assets import storage
from robomind_assets.execution.context import open_build
from robomind_assets.formats.hdf5.file import reading
from robomind_assets.formats.lerobot.files import Folder
from robomind_assets.lake.database import Database
from robomind_assets.maintenance.verify import files
from robomind_assets.maintenance.verify.files import EpisodeChecker
from robomind_assets.media.clips import ClipReader
from robomind_assets.model.errors import BadEpisode, RobomindError
from robomind_assets.model.records import RawFile
from robomind_assets.pipeline.lerobot_export import export_lerobot
from robomind_assets.pipeline.raw_files import list_raw_files
from robomind_assets.storage import lease, outages, transfers
from robomind_assets.storage import s3 as client
from robomind_assets.storage.lock import writer_lock
from tests import oracle
from tests.equality import assert_same_dataset, frames
from tests.factories import AGILEX, CAMERAS, FRONT, Project, robomind
from tests.lerobot_data import bottle_v21
from tests.s3_server import ACCESS_KEY, SECRET_KEY, free_ports, server, upload


def assert_reads_as(warehouse, paths):
    pytest.importorskip("torch")
    windows = rm.open(warehouse, AGILEX).windows(split="train")
    samples = windows.batch(range(len(windows)))
    np.testing.assert_array_equal(samples["action"], np.concatenate([oracle.action(path) for path in paths]))
    expected = [oracle.colour(path, CAMERAS[0], frame) for path in paths for frame in range(12)]
    np.testing.assert_array_equal(samples[FRONT], expected)
    return windows


def test_a_build_from_and_to_s3_equals_a_local_one_and_keeps_no_secret(project, s3, tmp_path):
    paths = [project.add(name) for name in "abc"]
    project.add("empty").write_bytes(b"")
    project.configure('renditions = ["16x24"]')
    data, warehouse = upload(project.data, f"{s3}/raw files"), f"{s3}/ware house"
    command = "build", "--data", data, "--warehouse", warehouse, "--config", project.config, "--workers", 1
    done = robomind(*command, env={"ROBOMIND_CACHE": str(tmp_path / "cache")})
    assert "published v1 (3 episodes, 36 frames)" in done.stdout
    project.build()
    assert_same_dataset(project.warehouse, warehouse, AGILEX)
    assert_reads_as(warehouse, paths)

    bucket = s3.removeprefix("s3://")
    keys = [each["Key"] for each in server().client().list_objects_v2(Bucket=bucket, Prefix="ware house/")["Contents"]]
    kept = [storage.read_bytes(f"{s3}/{key}") for key in keys if not key.endswith("/")]
    kept += [path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    kept += [(done.stdout + done.stderr).encode(), pickle.dumps(Database(warehouse, AGILEX).table("frames"))]
    assert len(kept) > 50
    assert not any(secret.encode() in each for each in kept for secret in (ACCESS_KEY, SECRET_KEY))

    server().client().delete_object(Bucket=bucket, Key=f"raw files/{project.key(paths[1])}")
    built = project.build(data=data, warehouse=warehouse, prune=True)
    assert (built["frames"].stored, built["frames"].removed) == (0, 1)
    assert_reads_as(warehouse, paths[::2])
    with open_build(project.settings(warehouse=warehouse), AGILEX, lock=False) as run:
        export_lerobot(run, None, str(tmp_path / "export"))
    exported = pq.read_table(tmp_path / "export" / "data")["action"].to_pylist()
    np.testing.assert_array_equal(exported, np.concatenate([oracle.action(path) for path in paths[::2]]))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_linked_sources_on_s3_are_read_in_place_by_forked_workers(project, s3):
    paths = [project.add(name) for name in "ab"]
    project.build(data=upload(project.data, s3), link=True)
    assert not project.files("*.blob")
    windows = assert_reads_as(project.warehouse, paths)
    batches = list(windows.loader(batch_size=12, num_workers=1))
    np.testing.assert_array_equal(batches[1][FRONT][5], oracle.colour(paths[1], CAMERAS[0], 5))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:This DataLoader will create")
@pytest.mark.parametrize("mixed", [False, True])
def test_workers_ask_for_each_picture_once_and_a_batch_ahead(project, s3, proxy, mixed):
    pytest.importorskip("torch")
    project.add("a"), project.add("b")
    project.build()

    def opened(warehouse):
        data = rm.open(warehouse)
        return rm.mix([data.windows(where={"episode_index": each}) for each in (0, 1)]) if mixed else data.windows()

    def asked():
        return sum(method == "GET" and path.endswith(".blob") for method, path in proxy.requests)

    local, remote = opened(project.warehouse), opened(upload(project.warehouse, s3))
    proxy.requests.clear()
    options = {"batch_size": 5, "shuffle": True, "drop_last": True}
    for ours, expected in zip(remote.loader(**options, num_workers=2), local.loader(**options), strict=True):
        np.testing.assert_array_equal(ours[FRONT], expected[FRONT])
    assert asked() == 20 * len(CAMERAS)

    # Torch hands this worker two batches, and it asks for the pictures of a third.
    proxy.requests.clear()
    batches = iter(remote.loader(**options, num_workers=1, prefetch_factor=1))
    next(batches)
    deadline = time.monotonic() + 30
    while asked() < 15 * len(CAMERAS) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert asked() == 15 * len(CAMERAS)


def test_video_that_is_expected_is_fetched_once(tmp_path, s3, proxy):
    project = Project(tmp_path, dataset="bottle")
    bottle_v21(project.data / "bottle")
    project.build()
    local, remote = project.open().source, rm.open(upload(project.warehouse, s3)).source
    key = local.record.cameras[0]["key"]
    clip, reader = remote.clip(1, key), ClipReader()
    proxy.requests.clear()
    reader.expect([(clip, frame) for frame in (7, 30, 41)])
    for wanted in ([7], [30, 41]):
        np.testing.assert_array_equal(reader.decode(clip, wanted), ClipReader().decode(local.clip(1, key), wanted))
    assert Counter(method for method, _ in proxy.requests)["GET"] == 1  # They lie close together.


def test_an_hdf5_file_costs_a_few_requests_however_many_pictures_it_has(project, s3, proxy):
    project.add("long", frames=400)
    project.build("*frames", data=upload(project.data, s3))
    assert frames(project.warehouse, AGILEX).num_rows == 400
    assert sum(path.endswith(".hdf5") for _, path in proxy.requests) < 40


def test_a_build_with_nothing_to_do_reads_each_piece_of_metadata_once(project, s3, proxy):
    project.add("a")
    project.build("*frames", warehouse=s3)
    proxy.requests.clear()
    project.build("*frames", warehouse=s3)
    reads = Counter(path for method, path in proxy.requests if method == "GET" and path.endswith("/LATEST"))
    assert 0 < max(reads.values()) <= 4  # Recovery looks for itself, and the settings are read before the lock.


def test_a_commit_reads_no_manifest_twice_and_writes_each_small_file_in_one_request(s3, proxy):
    db = Database(s3, "cups")
    with writer_lock(db.folder, 0, print):
        for key in "abc":
            db.replace(RawFile, [RawFile(key, "hdf5", key, 0, "")])
    reads = Counter(path for method, path in proxy.requests if method == "GET" and "?" not in path)
    assert {count for path, count in reads.items() if "/manifest/" in path} == {1}
    assert [path for path in reads if "/snapshot/" in path] == []
    assert "POST" not in dict(proxy.requests)
    assert [row.episode_key for row in Database(s3, "cups").rows(RawFile)] == ["c"]


def test_a_range_of_a_known_object_costs_one_request_and_follows_a_replacement(s3, proxy):
    storage.write_bytes(f"{s3}/file", b"cut short")
    assert storage.read_range(f"{s3}/file", 4, 50) == b"short"
    storage.write_bytes(f"{s3}/file", bytes(range(256)))
    assert storage.read_range(f"{s3}/file", 4, 50) == bytes(range(4, 54))
    proxy.requests.clear()
    assert storage.read_range(f"{s3}/file", 10, 5) == bytes(range(10, 15))
    assert [method for method, _ in proxy.requests] == ["GET"]


@pytest.mark.parametrize("whole", [False, True])
def test_any_read_of_a_source_gives_its_bytes(s3, monkeypatch, whole):
    for name, value in {"BLOCK_BYTES": 64, "CACHED_BLOCKS": 4, "PART_BYTES": 300}.items():
        monkeypatch.setattr(transfers, name, value)
    seeded = random.Random(0)
    data = seeded.randbytes(1000)
    storage.write_bytes(f"{s3}/file", data)
    with transfers.open_source(f"{s3}/file", None, whole) as file:
        assert file.size() == len(data)
        for _ in range(60):
            offset, length = seeded.randint(0, 1000), seeded.randint(0, 130)
            assert file.read_at(length, offset) == data[offset : offset + length]


@pytest.mark.parametrize("format", ["hdf5", "lerobot"])
def test_an_outage_is_blamed_on_no_episode(s3, proxy, monkeypatch, format):
    monkeypatch.setattr(outages, "ATTEMPTS", 1)
    storage.write_bytes(f"{s3}/file", b"sound")
    proxy.close()
    with (
        pytest.raises(RobomindError, match="S3 stopped answering") as raised,
        reading() if format == "hdf5" else Folder(s3).reading("file"),
    ):
        storage.read_bytes(f"{s3}/file")
    assert not isinstance(raised.value, BadEpisode)


def test_an_outage_is_no_damage(project, s3, proxy, monkeypatch):
    monkeypatch.setattr(outages, "ATTEMPTS", 1)
    project.add("a")
    project.build()
    release = rm.open(upload(project.warehouse, s3)).source
    (group,) = release.groups(release.rows())
    assert EpisodeChecker(None, {}).fault(group, group.episodes[0]) is None
    proxy.close()
    monkeypatch.setattr(files, "file_fault", lambda file: None)
    for _ in ("in the pictures", "in the signals"):
        with pytest.raises(RobomindError, match="S3 stopped answering"):
            EpisodeChecker(None, {}).fault(group, group.episodes[0])
        group.forget()


def test_a_profile_gives_the_endpoint_and_the_credentials(s3, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(f"[profile lab]\nregion = us-east-1\nendpoint_url = {server().endpoint}\n")
    (tmp_path / "keys").write_text(f"[lab]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n")
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    # Were the profile passed over, the request would go to Amazon.
    monkeypatch.setattr("pyarrow.fs.resolve_s3_region", lambda bucket: pytest.fail("the profile was not read"))
    assert not storage.exists(f"{s3}/file")
    assert client.put_if(f"{s3}/file", b"written by boto3", None)
    assert storage.read_bytes(f"{s3}/file") == b"written by boto3"


def test_a_dataset_can_have_credentials_of_its_own(project, s3, monkeypatch):
    project.add("a")
    keys = f'access_key = "{ACCESS_KEY}", secret_key = "{SECRET_KEY}"'
    project.configure(f'path = "{upload(project.data, s3)}"\nstorage_options = {{ {keys} }}')
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    assert project.build("raw_files")["raw_files"].files == 1
    project.configure(f'path = "{s3}"\nstorage_options = {{ secretkey = "{SECRET_KEY}" }}')
    with pytest.raises(RobomindError, match=r"storage_options.*secretkey") as refusal:
        project.build()
    assert SECRET_KEY not in str(refusal.value)


@pytest.mark.parametrize("place", ["data", "warehouse"])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("AWS_ENDPOINT_URL", "http://user:hunter2@127.0.0.1:{closed}", "does not answer.*Check AWS_ENDPOINT_URL"),
        ("AWS_SECRET_ACCESS_KEY", "hunter2", "refuses the request.*signature.*AWS_SECRET_ACCESS_KEY"),
        ("AWS_ACCESS_KEY_ID", "hunter2", "refuses the request.*AWS_ACCESS_KEY_ID"),
        ("AWS_PROFILE", "absent", r"profile \(absent\) could not be found"),
        (None, None, "The bucket s3://.*-absent does not exist"),
    ],
)
def test_wrong_settings_give_one_message(project, s3, monkeypatch, place, name, value, message):
    project.add("a")
    if name:
        monkeypatch.setenv(name, value.format(closed=free_ports(1)[0]))
    with pytest.raises(RobomindError, match=message) as refusal:
        project.build(**{place: f"{s3}{'' if name else '-absent'}/folder"})
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "uri",
    ["s3://key:hunter2@bucket/x", "s3://key:hunter2/more@bucket", "s3://hunter2@bucket", "s3://b/x?Signature=hunter2"],
)
def test_a_uri_with_credentials_is_refused_and_not_quoted(project, uri):
    for attempt in (lambda: project.settings(warehouse=uri), lambda: project.settings(data=uri), lambda: rm.open(uri)):
        with pytest.raises(RobomindError, match="may not hold credentials") as refusal:
            attempt()
        assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_racing_builds_lose_no_commit_and_store_nothing_twice(project, request, where):
    warehouse = request.getfixturevalue("s3") if where == "s3" else str(project.warehouse)
    paths = [project.add(f"{task}{name}", task=task) for task in ("own0", "own1", "shared") for name in "ab"]
    project.configure("", top="commit_seconds = 0")
    # Each build sees the shared task and one of its own, so a lost commit would lose episodes.
    for racer in "01":
        (project.root / racer / AGILEX).mkdir(parents=True)
        for task in (f"own{racer}", "shared"):
            (project.root / racer / AGILEX / task).symlink_to(project.data / AGILEX / task)
    command = [sys.executable, "-m", "robomind_assets", "build", "--json", "--workers=1", f"--warehouse={warehouse}"]
    with writer_lock(Database(warehouse, AGILEX).folder, 0, print):
        racers = [
            subprocess.Popen([*command, f"--data={racer}"], cwd=project.root, stdout=-1, stderr=-1, text=True)
            for racer in "01"
        ]
        for racer in racers:
            assert "Another run is writing" in racer.stderr.readline()
    built = [json.loads(racer.communicate(timeout=300)[0])[0] for racer in racers]
    assert sorted((each["release"], each["stored"]) for each in built) == [("v1", 4), ("v2", 2)]
    data = rm.open(warehouse, AGILEX)
    assert sorted(data.episodes()["episode_key"].to_pylist()) == sorted(map(project.key, paths))
    assert frames(warehouse, AGILEX).num_rows == 72
    oracle.assert_statistics(data.statistics()["action"], [oracle.action(path) for path in paths])


def test_the_lease_admits_one_writer_at_a_time(s3, monkeypatch):
    monkeypatch.setattr(lease, "POLL_SECONDS", 0.01)

    def count(_):
        with writer_lock(f"{s3}/x.db", 120, lambda message: None):
            storage.write_bytes(f"{s3}/count", storage.read_bytes(f"{s3}/count") + b".")

    storage.write_bytes(f"{s3}/count", b"")
    with ThreadPoolExecutor(6) as writers:
        list(writers.map(count, range(24)))
    assert len(storage.read_bytes(f"{s3}/count")) == 24


def test_a_live_writer_keeps_its_lease_and_a_dead_one_loses_it(s3):
    script = f"""
from robomind_assets.storage import lease
lease.LEASE_SECONDS = 2
print(lease.Lease("{s3}/x.db", ".lock").acquire(0), flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1, text=True) as holder:
        assert holder.stdout.readline() == "True\n"
        with pytest.raises(RobomindError, match="still writing"), writer_lock(f"{s3}/x.db", 4.5, print):
            pass
        holder.kill()
    with writer_lock(f"{s3}/x.db", 60, print):
        assert json.loads(storage.read_bytes(f"{s3}/x.db/.lock"))["process"] != holder.pid


def test_a_writer_that_lost_its_lease_commits_nothing(project, s3):
    project.add("a")
    with project.run(warehouse=s3) as run:
        list_raw_files(run)
        table, snapshot = run.db.table(RawFile.table).handle, run.db.snapshot(RawFile.table)
        lock = f"{run.db.folder}/.lock"
        taken = client.put_if(lock, b"another's", client.get(lock).etag)
        project.add("b")
        for change in (
            lambda: list_raw_files(run),
            lambda: table.file_io.try_to_write_atomic(table.snapshot_manager().get_snapshot_path(2), "{}"),
            lambda: table.tag_manager().create_tag(snapshot, "v1"),
            lambda: table.file_io.delete(table.snapshot_manager().get_snapshot_path(1)),
        ):
            with pytest.raises(RobomindError, match="another took over"):
                change()
    assert len(Database(s3, AGILEX).rows(RawFile)) == 1
    assert not table.tag_manager().tag_exists("v1")
    assert client.get(lock).etag == taken


def test_a_commit_that_arrives_late_from_a_former_writer_is_not_built_upon(project, s3):
    project.add("a")
    with pytest.raises(RobomindError, match="Another writer has committed"), project.run(warehouse=s3) as run:  # noqa: PT012
        list_raw_files(run)
        path = run.db.table(RawFile.table).handle.snapshot_manager().get_snapshot_path
        storage.write_bytes(path(2), json.dumps(json.loads(storage.read_bytes(path(1))) | {"id": 2}).encode())
        project.add("b")
        list_raw_files(run)
    assert len(Database(s3, AGILEX).rows(RawFile)) == 1


def test_a_conditional_write_that_is_sent_twice_succeeds_and_a_rival_fails(s3):
    etag = client.put_if(f"{s3}/snapshot-1", b"ours", None)
    assert client.put_if(f"{s3}/snapshot-1", b"ours", None) == etag
    assert client.put_if(f"{s3}/snapshot-1", b"theirs", None) is None
    assert storage.read_bytes(f"{s3}/snapshot-1") == b"ours"


def test_a_server_that_ignores_conditions_is_refused(s3, monkeypatch):
    def unconditional(IfMatch=None, IfNoneMatch=None, **request):
        return server().client().put_object(**request)

    monkeypatch.setattr(client._boto3(), "put_object", unconditional)
    with pytest.raises(RobomindError, match="ignores conditional writes"), writer_lock(f"{s3}/x.db", 0, print):
        pass


def test_vortex_is_refused_on_s3(project, s3):
    pytest.importorskip("vortex")
    project.add("a")
    project.configure('vector_format = "vortex"')
    with pytest.raises(RobomindError, match="cannot hold Vortex"):
        project.build(warehouse=s3)
