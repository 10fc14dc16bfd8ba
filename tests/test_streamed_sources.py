"""Sources at fsspec's URIs, and patterns that choose among them. The only server is one on loopback."""

import random
import shutil
import sys
import time
from contextlib import closing
from types import SimpleNamespace
from urllib.parse import urlsplit

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

import robomind_assets as rm
from robomind_assets import formats, settings, storage
from robomind_assets.execution.engines.local import LocalEngine
from robomind_assets.formats.inspection import inspect
from robomind_assets.formats.locations import hub_repository, is_under
from robomind_assets.model.errors import RobomindError
from robomind_assets.storage import archives, outages, ranges
from tests import faults
from tests.equality import assert_same_dataset
from tests.factories import AGILEX
from tests.hub_server import REPOSITORY, TOKEN, Hub
from tests.test_archives import names, pack, tree  # noqa: F401 (a fixture)


class Flaky(LocalFileSystem):
    """This machine's disk as `flaky://`. Each request first raises what `fault` returns, if anything."""

    protocol, fault = "flaky", staticmethod(lambda kind, path: None)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://") if isinstance(path, str) else path)

    def ls(self, path, **options):
        if error := self.fault("list", path):
            raise error
        return super().ls(path, **options)

    def _open(self, path, *arguments, **options):
        if error := self.fault("read", path):
            raise error
        return super()._open(path, *arguments, **options)


fsspec.register_implementation("flaky", Flaky, clobber=True)


@pytest.fixture(autouse=True)
def _here_and_without_pauses(monkeypatch):
    """Workers would know neither `flaky://` nor what is patched."""
    monkeypatch.setattr(LocalEngine, "map", lambda self, work, tasks: ((task, work(task)) for task in tasks))
    monkeypatch.setattr(outages, "FIRST_PAUSE_SECONDS", 0)


@pytest.fixture
def hub(project, monkeypatch):
    library, constants = map(pytest.importorskip, ("huggingface_hub", "huggingface_hub.constants"))
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": bool}))
    storage.stores._store.cache_clear()
    with closing(Hub(project.data)) as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
        template = server.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        for url in (library.HfFileSystem(skip_instance_cache=True).endpoint, library.hf_hub_url(REPOSITORY, "file")):
            assert urlsplit(url).hostname == "127.0.0.1"
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
        library.close_session()


def test_chosen_tasks_stream_from_the_hub_through_dropped_connections(tree, project, hub, monkeypatch):  # noqa: F811
    parts, _ = pack(tree, project, "pick", part_bytes=9000), pack(tree, project, "wipe")
    folder = f"hf://datasets/{REPOSITORY}/{AGILEX}"
    with pytest.raises(outages.AccessDenied, match=r"pick\.tar\.gz\.part-aa was refused.*Set HF_TOKEN"):
        rm.build(f"{folder}/pi*", project.warehouse)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(ranges, "SMALLEST_REQUEST", 2000)
    assert "Pick it up" in inspect(data := f"{folder}/pi*", settings.load(data=data))[0].sample.instruction

    hub.drops = 30
    rm.build(f"hf://{REPOSITORY}/*/pick", project.warehouse)
    assert (names(project), hub.drops) == ("abcd", 0)
    assert not any("wipe" in name for name, _, _ in hub.fetched)

    hub.fetched.clear()
    (narrower,) = rm.build(f"{folder}/w*", project.warehouse, prune=True)
    assert (narrower.stored, narrower.removed, narrower.missing) == (1, 0, 0)
    assert_same_dataset(tree[0].warehouse, project.warehouse, AGILEX)
    # With no folder given, the patterns are those of before, and a task that neither matches is not fetched.
    shutil.copy(project.data / AGILEX / "wipe.tar.gz", project.data / AGILEX / "other.tar.gz")
    assert not rm.build(warehouse=project.warehouse)[0].new
    assert {name for name, _, _ in hub.fetched} == {f"{AGILEX}/wipe.tar.gz", "RoboMIND_v1_2_instr.csv"}
    assert not any(TOKEN.encode() in path.read_bytes() for path in project.files())

    pinned = f"hf://datasets/{REPOSITORY}@v1"
    assert formats.files_at(f"{pinned}/*/wipe", None) == [f"{pinned}/{AGILEX}/wipe.tar.gz"]
    assert f"{pinned}/{AGILEX}/wipe.tar.gz" in formats.files_at(f"{pinned}/{AGILEX}", None)

    # The Hub gives no times, and a new upload of the same size is still seen.
    before = storage.fingerprint(storage.info(f"{folder}/{parts[1].name}"))
    parts[1].write_bytes(parts[1].read_bytes()[::-1])
    assert storage.fingerprint(storage.info(f"{folder}/{parts[1].name}")) != before


def test_loose_files_are_streamed_and_options_are_neither_stored_nor_shown(tree, project, monkeypatch):  # noqa: F811
    project.configure(f'path = "flaky://{tree[0].data}/{AGILEX}"\nstorage_options.key = "hunter2"')
    with monkeypatch.context() as patch:
        # fsspec's own walk would pass over this folder, and the release would lack its episodes.
        error = OSError("timed out at https://host/file?Signature=hunter3 with hunter2")
        patch.setattr(Flaky, "fault", staticmethod(lambda kind, path: path.endswith("/val") and error))
        with pytest.raises(RobomindError, match=r"/val cannot be reached \(OSError: timed out") as refusal:
            rm.build(None, project.warehouse, config=project.config)
        assert "hunter" not in str(refusal.value)
    rm.build(None, project.warehouse, config=project.config)
    assert_same_dataset(tree[0].warehouse, project.warehouse, AGILEX)
    assert not any(b"hunter2" in path.read_bytes() for path in project.files())
    assert "hunter2" not in str(faults.read(project, "settings").to_pylist())


def test_an_outage_that_lasts_is_no_fault_of_the_archive(tree, project, monkeypatch):  # noqa: F811
    last = str(pack(tree, project, "pick", ".tar", part_bytes=9000)[-3])
    monkeypatch.setattr(ranges, "SMALLEST_REQUEST", 2000)
    with monkeypatch.context() as patch:
        patch.setattr(ranges, "PATIENCE_SECONDS", 0.1)
        patch.setattr(Flaky, "fault", staticmethod(lambda kind, path: path == last and ConnectionResetError()))
        with pytest.raises(RobomindError, match="The data is not at fault"):
            rm.build(f"flaky://{project.data}", project.warehouse)
    assert (written := set(project.files("*.blob")))
    (built,) = rm.build(f"flaky://{project.data}", project.warehouse)
    assert (built.stored, built.rejected, written <= set(project.files("*.blob"))) == (4, {}, True)
    faults.assert_no_orphans(project)


def test_reading_ahead_gives_any_range_through_outages_and_fetches_little_twice(monkeypatch):
    monkeypatch.setattr(ranges, "SMALLEST_REQUEST", 16)
    monkeypatch.setattr(ranges, "LARGEST_REQUEST", 256)
    seeded, fetched, failing = random.Random(0), [], set()
    data = seeded.randbytes(20_000)

    def read_at(length, offset):
        if hit := failing & set(range(offset, offset + length)):
            failing.discard(min(hit))
            raise outages.Outage
        fetched.append(length)
        return data[offset : offset + length]

    with closing(ranges.ReadAhead(len(data), read_at)) as ahead:
        file = ranges.RangeFile(len(data), ahead.read_at)
        assert (file.read(10), fetched) == (data[:10], [16])
        failing.update(range(9000, 9020))
        assert b"".join(iter(lambda: file.read(seeded.randint(1, 700)), b"")) == data[10:]
        assert (failing, max(fetched)) == (set(), 256)
        assert sum(fetched) <= len(data) + 20 * ranges.CONCURRENT_REQUESTS * 256
        for _ in range(300):
            offset = file.seek(
                max(0, seeded.choice([file.tell() + seeded.randint(-50, 300), seeded.randint(0, 20_100)]))
            )
            assert file.read(length := seeded.randint(0, 400)) == data[offset : offset + length]


@pytest.mark.parametrize(
    ("pattern", "chosen"),
    [
        ("*/pick", "ur/pick.tar.gz.part-aa ur/pick.tar.gz.part-ab arx/pick/a.h5"),
        ("ur/pick*", "ur/pick.tar.gz.part-aa ur/pick.tar.gz.part-ab ur/pick[2].zip"),
        ("u*/pick[2]", "ur/pick[2].zip"),
        ("ur/*.part-aa", "ur/pick.tar.gz.part-aa ur/pick.tar.gz.part-ab"),
        ("ur/pick.tar.gz.part-aa", "ur/pick.tar.gz.part-aa ur/pick.tar.gz.part-ab"),
        ("*/*/*.h5", "arx/pick/a.h5 arx/wipe/a.h5"),
    ],
)
@pytest.mark.parametrize("protocol", ["", "flaky://"])
def test_a_pattern_chooses_names_and_whole_archives(tmp_path, protocol, pattern, chosen):
    everything = (
        "ur/pick.tar.gz.part-aa ur/pick.tar.gz.part-ab ur/pick[2].zip arx/pick/a.h5 arx/wipe/a.h5 .old/pick/a.h5"
    )
    for name in [*everything.split(), "notes.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    root = f"{protocol}{tmp_path}"
    found = formats.files_at(f"{root}/{pattern}", None)
    assert sorted(found) == sorted(f"{root}/{name}" for name in chosen.split())
    # What a build may prune is what it would have listed.
    held = {name for name in everything.split()[:-1] if is_under(f"{root}/{name}", [f"{root}/{pattern}"])}
    assert set(chosen.split()) - {"ur/pick.tar.gz.part-ab"} <= held <= set(chosen.split())


def test_a_pattern_prunes_only_what_it_matches_and_must_match_something(tree, project):  # noqa: F811
    (archive,), wipe = pack(tree, project, "pick"), pack(tree, project, "wipe")
    everything = archive.rename(archive.with_name("all.tar.gz"))
    shutil.copytree(tree[0].data / AGILEX / "wipe", project.data / AGILEX / "pick_more")
    wipe[0].unlink()
    rm.build(project.data, project.warehouse)
    # The members of all.tar.gz would unpack to pick/, but this pattern does not lead to them.
    assert rm.build(f"{project.data}/*/pick*", project.warehouse, prune=True)[0].removed == 0
    for datasets in ([], [AGILEX]):
        with pytest.raises(RobomindError, match=r"pikc\* matches nothing.* holds: all\.tar\.gz, pick_more\."):
            rm.build(f"{everything.parent}/pikc*", project.warehouse, datasets, prune=True)
    project.configure(f'path = "{everything.parent}/pick*"')
    rm.build(None, project.warehouse, config=project.config, prune=True)
    assert names(project) == "abcde"


def test_a_part_that_shrinks_while_it_is_read_is_not_taken_for_a_partial_download(tree, project):  # noqa: F811
    parts = pack(tree, project, "pick", part_bytes=9000)
    (archive,) = archives.find(map(str, parts))
    parts[1].write_bytes(b"short")
    with pytest.raises(archives.Unreadable, match="part-ab changed during the build"):
        list(archives.members(archive))


@pytest.mark.parametrize(
    ("uri", "module", "message"),
    [
        ("gs://bucket/data", "gcsfs", "pip install gcsfs"),
        ("oss://bucket/data", "ossfs", "pip install ossfs"),
        ("hf://datasets/lab/robots/data", "huggingface_hub", r"pip install '\.\[hub\]'"),
        ("sgc://bucket/data", "sgc", "No installed package reads sgc://"),
    ],
)
def test_a_missing_package_is_named(project, monkeypatch, uri, module, message):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(fsspec, "url_to_fs", pytest.fail)
    storage.stores._store.cache_clear()
    with pytest.raises(RobomindError, match=message):
        rm.build(uri, project.warehouse)


@pytest.mark.parametrize(
    "uri",
    [
        "oss://key:hunter2@b/x",
        "oss://key:hunter2/more@b",
        "gs://hunter2@b",
        "gs://b/x?sig=hunter2",
        "zip::gs://hunter2",
    ],
)
def test_a_uri_that_may_hold_a_secret_is_refused_and_not_quoted(uri):
    with pytest.raises(RobomindError, match=r"may not hold credentials|do not chain") as refusal:
        settings.load(data=uri)
    assert "hunter2" not in str(refusal.value)


def test_only_sources_may_be_at_any_uri():
    for uri in ("gs://bucket/a/pick_*", "abfs://box@account/a", "sftp://localhost:2222/a", "hf://lab/cups@fix/grip"):
        assert settings.load(data=uri).data == uri
        with pytest.raises(RobomindError, match="Give a path or s3://"):
            settings.load(warehouse=uri)
    whole = ["hf://lab/cups", "hf://lab/cups@fix/grip", "hf://datasets/lab/cups@refs/pr/1", "hf://datasets/lab/cups@v1"]
    streamed = [
        "hf://lab/cups/a",
        "hf://datasets/lab/cups@v1/a",
        "hf://datasets/lab/cups@refs/pr/1/a",
        "hf://lab/cups/*",
    ]
    assert [uri for uri in whole + streamed if hub_repository(settings.load(data=uri).data)] == whole
