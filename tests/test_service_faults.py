"""A fault of the object store, the file system or a full disk is never taken for a fault of the data."""

import errno
import os
import random
import resource
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import robomind_assets as rm
from robomind_assets import storage
from robomind_assets.execution.context import warehouse_errors
from robomind_assets.lake.database import Database
from robomind_assets.lake.paimon import Table
from robomind_assets.lake.write import ledger
from robomind_assets.maintenance.verify import command as verification
from robomind_assets.model.records import RawFile, ReleaseRow
from robomind_assets.storage import lease, outages
from robomind_assets.storage import s3 as client
from robomind_assets.storage.lock import writer_lock
from tests import faults
from tests.equality import assert_same_dataset
from tests.factories import AGILEX, FRONT
from tests.s3_server import upload


def verify(project, warehouse):
    return verification.verify(project.settings(warehouse=warehouse, workers=1), AGILEX)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_one_request_in_ten_fails_and_everything_ends_as_without(project, s3, proxy):
    pytest.importorskip("torch")
    faults.add(project, "a")
    seeded, injected = random.Random(0), Counter()

    def one_in_ten(method, path, head):
        conditional = method == "PUT" and b"\r\nif-" in head.lower()
        kinds = ["conflict", "lost"] * 2 * conditional + ["throttled", "failed", "silence", "lost"]
        fault = seeded.choice(kinds) if seeded.random() < 0.1 else None
        injected[fault] += 1
        return fault

    proxy.fault, warehouse = one_in_ten, f"{s3}/warehouse"
    for seed in range(2):
        faults.add(project, "b", seed=seed)
        project.build(data=upload(project.data, f"{s3}/data"), warehouse=warehouse), project.build()
    assert faults.gc(project, "v1", warehouse=warehouse).dropped == ["v1"]
    assert verify(project, warehouse).problems == []
    for ours, local in zip(
        *(rm.open(each).windows().loader(4, num_workers=1) for each in (warehouse, project.warehouse)), strict=True
    ):
        np.testing.assert_array_equal(ours[FRONT], local[FRONT])
    proxy.fault = lambda *request: None
    assert_same_dataset(project.warehouse, warehouse, AGILEX)
    assert all(injected[kind] for kind in ("conflict", "lost", "throttled", "failed", "silence"))


@pytest.mark.parametrize(
    ("fault", "message"),
    [pytest.param("throttled", "not at fault", marks=pytest.mark.slow), ("expired", "may have expired")],
)
def test_a_lasting_fault_marks_rejects_and_removes_nothing(project, s3, proxy, monkeypatch, fault, message):
    pytest.importorskip("torch")
    monkeypatch.setattr(outages, "ATTEMPTS", 1)
    faults.add(project, "a"), project.build(), faults.add(project, "b")
    warehouse, data = upload(project.warehouse, f"{s3}/warehouse"), upload(project.data, f"{s3}/data")
    windows = rm.open(warehouse).windows()
    proxy.fault = lambda method, path, head: method == "GET" and path.endswith((".blob", ".hdf5")) and fault
    for attempt in (
        lambda: windows[0],
        lambda: project.build(data=data, warehouse=warehouse, prune=True),
        lambda: verify(project, warehouse),
    ):
        with pytest.raises(rm.RobomindError, match=message) as raised:
            attempt()
        assert "verify" not in str(raised.value)
    assert [(row.damaged, row.stored) for row in ledger.read(Database(warehouse, AGILEX)).values()] == [(False, True)]


def test_credentials_for_one_prefix_can_create_a_dataset(project, s3, proxy):
    bucket = s3.removeprefix("s3:/")

    def outside(method, path, head):
        allowed = path.startswith(f"{bucket}/lab/") or "prefix=lab%2F" in path or "prefix=lab/" in path
        return None if allowed else "denied"

    faults.add(project, "a")
    data, proxy.fault = upload(project.data, f"{s3}/lab/data"), outside
    project.build(data=data, warehouse=f"{s3}/lab/warehouse")
    assert rm.open(f"{s3}/lab/warehouse").episodes().num_rows == 1


def test_a_lease_outlasts_a_conflict_and_a_renewal_whose_answers_were_all_lost(s3, proxy, monkeypatch):
    monkeypatch.setattr(outages, "ATTEMPTS", 2)
    with writer_lock(f"{s3}/x.db", 0, print):
        planned = ["conflict", None, "lost", "lost"]
        proxy.fault = lambda method, path, head: planned.pop(0) if planned else None
        lease.confirm(f"{s3}/x.db")
        with pytest.raises(outages.Outage):
            lease.confirm(f"{s3}/x.db")
        lease.confirm(f"{s3}/x.db")
        assert b'"seconds": 60' in storage.read_bytes(f"{s3}/x.db/.lock")


@pytest.mark.parametrize(
    ("endpoint", "is_default"),
    [
        ("https://s3.amazonaws.com", True),
        ("https://s3.eu-west-1.amazonaws.com", True),
        ("https://s3-fips.us-east-1.amazonaws.com", False),
        ("https://bucket.vpce-0a1b.s3.us-east-1.vpce.amazonaws.com", False),
    ],
)
def test_only_amazons_plain_endpoint_gives_way_to_the_buckets_region(endpoint, is_default):
    assert bool(client.DEFAULT_ENDPOINT.fullmatch(endpoint)) == is_default


@pytest.mark.parametrize("hard_links", [True, False])
def test_of_two_writers_that_no_lock_kept_apart_one_commits(tmp_path, monkeypatch, hard_links):
    def row(key):
        return [RawFile(key, "hdf5", key, 0, "")]

    def unsupported(*paths):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    ours, theirs = (Database(str(tmp_path), "cups") for _ in range(2))
    ours.replace(RawFile, row("first"))
    publish = Path.hardlink_to if hard_links else unsupported

    def after_the_rival(target, source):
        monkeypatch.setattr(Path, "hardlink_to", publish)
        theirs.replace(RawFile, row("theirs"))
        publish(target, source)

    monkeypatch.setattr(Path, "hardlink_to", after_the_rival)
    with pytest.raises(rm.RobomindError, match="Another writer has committed"), warehouse_errors(str(tmp_path)):
        ours.replace(RawFile, row("ours"))
    assert Database(str(tmp_path), "cups").rows(RawFile) == row("theirs")


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_release_can_be_dropped_from_a_full_disk(project, monkeypatch):
    faults.add(project, "a"), project.build(), faults.add(project, "a", seed=1), project.build()
    (old,) = {
        path for path in faults.data_files(project, "v1") - faults.data_files(project, "v2") if path.suffix == ".blob"
    }
    commit = Table.commit

    def while_full(*arguments, **options):
        if old.exists() or stays_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return commit(*arguments, **options)

    monkeypatch.setattr(Table, "commit", while_full)
    stays_full = True
    with pytest.raises(rm.RobomindError, match="No space left"):
        faults.gc(project, "v1")
    assert (old.exists(), faults.releases(project), faults.verify(project).releases) == (False, ["v2"], ["v2"])
    stays_full = False
    faults.gc(project)
    assert [row.dropped for row in project.db.rows(ReleaseRow)] == [True, False]
    assert (faults.releases(project), project.files("dropping-*")) == (["v2"], {})


def test_a_full_cache_is_named(project):
    faults.add(project, "a", frames=40), project.build()
    release = project.open().source
    release.layout(0)
    with pytest.raises(rm.RobomindError, match=r"The cache .* is full.*ROBOMIND_CACHE"), files_limited_to(1000):
        release.canonical("action")


def test_a_full_temporary_folder_is_named(s3):
    from robomind_assets.storage import transfers

    storage.write_bytes(f"{s3}/file", bytes(5000))
    message = f"{tempfile.gettempdir()} is full.*TMPDIR"
    with (
        pytest.raises(rm.RobomindError, match=message),
        files_limited_to(1000),
        transfers.open_source(f"{s3}/file", None, True),
    ):
        pass
