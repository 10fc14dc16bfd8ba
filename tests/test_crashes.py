"""Builds that are killed, starved or fed a changing file lose one step at most, and the next ends as a clean one does.

KILLS=100 kills that many builds and 40 compact ones, and KILL_SEED=N at other moments.
"""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import h5py
import pytest

import robomind_assets as rm
from robomind_assets.execution.session import Session
from robomind_assets.pipeline import frames as frames_stage
from tests import faults
from tests.factories import Project
from tests.faults import add, clone, content, releases

KILLS, SEED = int(os.environ.get("KILLS", "5")), int(os.environ.get("KILL_SEED", "0"))
# In an order that makes the first few rounds the most telling.
TARGETS = [
    "frames",
    "gc",
    "release",
    "canonical_actions",
    "renditions",
    "episodes",
    "train_statistics",
    "episode_quality",
    "raw_files",
]
# "compact_stored" is the part of `frames` that compacts copies. The rest of it compacts sources.
COMPACT_TARGETS = [
    ("later", "compact_stored"),
    ("later", "frames"),
    ("first", "frames"),
    ("later", "compact_stored"),
    ("later", "gc"),
    ("later", "renditions"),
    ("later", "release"),
]


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """`story(when, compact)` is a warehouse, and how a clean build of it ends.

    The "first" is empty. The "later" one is a copy at v2, whose sources have since been changed, removed and added to.
    """
    before = Project(tmp_path_factory.mktemp("story"))
    before.configure('renditions = ["8x8"]')
    add(before, "a"), add(before, "b")
    before.build()
    gone, _ = add(before, "c"), add(before, "f")
    before.build()
    gone.unlink()
    add(before, "b", seed=1), add(before, "d"), add(before, "e")

    @cache
    def tell(when, compact=False):
        start = clone(before, tmp_path_factory.mktemp(when))
        if compact:
            start.configure('renditions = ["8x8"]\ncompact = true')
        if when == "first":
            shutil.rmtree(start.warehouse)
        return _told(start, releases(start))

    return tell


def _told(start, published):
    clean = clone(start, start.root / "clean")
    assert faults.in_victim(_build_and_collect, clean, None) == 0
    expected = {name: content(start, name) for name in published}
    last = f"v{len(published) + 1}"
    writes = json.loads((clean.root / "writes").read_text())
    return SimpleNamespace(start=start, expected=expected | {last: content(clean, last)}, last=last, writes=writes)


def _build_and_collect(project, doom):
    """`doom` is when to die: a stage, one of its changes to a file, and a delay after that."""
    faults.fork_worker()
    frames_stage.GROUP_ROWS = 6  # Each episode is then a step of its own.
    writes, stage = Counter(), None

    def watch(event, arguments):
        if event in ("os.rename", "os.remove") or (event == "open" and "w" in str(arguments[1])):
            writes[stage] += 1
            if doom and (stage, writes[stage]) == doom[:2]:
                # Alone, so that its worker goes on for a moment, or with the worker.
                kill = threading.Timer(doom[2], os.killpg if doom[3] else os.kill, (os.getpid(), signal.SIGKILL))
                kill.start()
                if not doom[2]:
                    kill.join()

    def watched(name, function, *arguments):
        nonlocal stage
        outer, stage = stage, name
        result = function(*arguments)
        stage = outer
        return result

    Session.run = lambda session, asset, *others, run=Session.run: watched(asset, run, session, asset, *others)
    frames_stage.compact_stored = partial(watched, "compact_stored", frames_stage.compact_stored)
    sys.addaudithook(watch)
    project.build(commit_seconds=0, prune=True, workers=1)
    stage = "gc"
    faults.gc(project, *releases(project)[:-1])
    if doom:
        os.kill(os.getpid(), signal.SIGKILL)
    (project.root / "writes").write_text(json.dumps(writes))


def _committed(project, final):
    """How many episodes have their final frames, actions and renditions, by stock pypaimon."""
    if not list(faults.folder(project, "frames").glob("snapshot/snapshot-*")):
        return 0, 0, 0
    wanted = set(final["frames"][faults.PICTURE])
    rows = faults.read(project, "frames").to_pylist()
    firsts = [row for row in rows if row["frame_index"] == 0 and row[faults.PICTURE] in wanted]
    return tuple(
        sum(row.get(column) is not None for row in firsts)
        for column in (faults.PICTURE, "action", f"{faults.PICTURE}_8x8")
    )


def assert_survives(project, told):
    """Every release reads whole, and the next build does what is left and no more."""
    published = releases(project)
    for name in published:
        assert content(project, name) == told.expected[name]
        assert len(project.open(name).episodes()) == len(told.expected[name]["episodes"])
    assert published or told.last == "v1"
    final = told.expected[told.last]
    left = tuple(len(final["episodes"]) - done for done in _committed(project, final))

    results = project.build(prune=True)
    done = results["frames"].stored, results["canonical_actions"].updated, results["renditions"].updated
    # A copy that is compacted takes its actions and renditions with it.
    assert left == tuple(count + results["frames"].compacted for count in done)
    assert (releases(project)[-1], results["release"].new) == (told.last, told.last not in published)
    faults.gc(project)
    faults.assert_no_orphans(project)
    assert content(project, told.last) == final
    assert faults.verify(project).problems == []


@pytest.mark.parametrize("round", range(KILLS))
def test_kill_9(story, tmp_path, round):
    _kill_and_resume(story("first" if round % 4 == 3 else "later"), TARGETS[round % len(TARGETS)], round, tmp_path)


@pytest.mark.parametrize("round", range(KILLS * 2 // 5))
def test_kill_9_while_compacting(story, tmp_path, round):
    when, stage = COMPACT_TARGETS[round % len(COMPACT_TARGETS)]
    project = _kill_and_resume(story(when, compact=True), stage, round, tmp_path)
    faults.gc(project, *releases(project)[:-1])
    faults.assert_no_orphans(project)
    assert [row.streams.cameras[0].is_video for row in project.open().source.rows()] == [True] * 5
    originals = [faults.jpegs(path)[0] for path in project.data.rglob("*.hdf5")]
    assert not any(jpeg in blob.read_bytes() for blob in project.files("*.blob") for jpeg in originals)


def _kill_and_resume(told, stage, round, folder):
    chance, project = random.Random(f"{SEED} {round}"), clone(told.start, folder)
    delay = chance.choice([0, chance.uniform(0, 0.03)])
    doom = stage, chance.randint(1, told.writes[stage]), delay, chance.random() < 0.5
    assert faults.in_victim(_build_and_collect, project, doom) == -signal.SIGKILL
    if chance.random() < 0.3 and releases(project):
        faults.gc(project)
    assert_survives(project, told)
    return project


@contextmanager
def small_disk(folder):
    """Whether a small file system could be mounted there."""
    command = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder]
    mounted = shutil.which("mount") and subprocess.run(command, capture_output=True).returncode == 0
    try:
        yield mounted
    finally:
        if mounted:
            subprocess.run(["umount", "--lazy", folder], check=True)


def _build_without_room(project, largest_file):
    if largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    faults.fork_worker()
    with pytest.raises(rm.RobomindError, match=r"cannot be written: .*(No space left|too large).* free space"):
        project.build(commit_seconds=0, prune=True, workers=1)


@pytest.mark.parametrize("share", list(map(float, os.environ.get("DISK_SHARES", "0.3 0.8").split())))
def test_a_full_disk(story, tmp_path, share):
    told = story("later")
    with small_disk(tmp_path) as mounted:
        project = clone(told.start, tmp_path)
        ballast = tmp_path / "ballast"
        if mounted:
            free, trial = shutil.disk_usage(tmp_path).free, clone(told.start, tmp_path / "trial")
            copied = free - shutil.disk_usage(tmp_path).free
            trial.build(prune=True)
            needed = free - shutil.disk_usage(tmp_path).free - copied
            ballast.write_bytes(bytes(shutil.disk_usage(tmp_path).free - int(share * needed)))
        assert faults.in_victim(_build_without_room, project, None if mounted else int(share * 8000)) == 0
        assert releases(project) == ["v1", "v2"]
        assert faults.gc(project).freed_bytes > 0
        ballast.unlink(missing_ok=True)
        assert_survives(project, told)


def _build_while_a_source_changes(project, path, new_content):
    read = h5py.Dataset.__getitem__

    def read_and_change(dataset, *arguments, **options):
        if dataset.file.filename == str(path) and path.read_bytes() != new_content:
            path.write_bytes(new_content)
        return read(dataset, *arguments, **options)

    h5py.Dataset.__getitem__ = read_and_change
    faults.fork_worker()
    project.build("frames*", workers=1)


def test_a_source_that_changes_while_it_is_read(project):
    paths = [add(project, "a"), add(project, "b", seed=1), add(project, "c")]
    later = paths[1].read_bytes()
    add(project, "b")
    project.build("*episodes")
    assert faults.in_victim(_build_while_a_source_changes, project, paths[1], later) == 0
    faults.assert_holds(project, paths[::2])
    assert "changed or vanished" in project.open().rejected()["reason"][0].as_py()
    faults.assert_no_orphans(project)
    assert project.build()["frames"].stored == 1
    faults.assert_holds(project, paths)


SEGFAULT = """
import ctypes, h5py
read = h5py.Dataset.__getitem__
def read_or_crash(dataset, *arguments, **options):
    return ctypes.string_at(0) if "/deadly/" in dataset.file.filename else read(dataset, *arguments, **options)
h5py.Dataset.__getitem__ = read_or_crash
"""


def _build_with_a_deadly_file(project):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Workers that replace the dead one start afresh, and meet the same end.
    (project.root / "sitecustomize.py").write_text(SEGFAULT)
    os.environ["PYTHONPATH"] = str(project.root)
    exec(SEGFAULT, {})
    faults.fork_worker()
    project.build("frames*", workers=1)


def test_a_worker_that_dies_inside_hdf5(project):
    paths = [add(project, name) for name in ("a", "deadly")]
    project.build("*episodes")
    assert faults.in_victim(_build_with_a_deadly_file, project) == 0
    faults.assert_holds(project, paths[:1])
    assert "crashed" in project.open().rejected()["reason"][0].as_py()
    assert project.build()["frames"].stored == 1
    faults.gc(project)
    faults.assert_no_orphans(project)
    faults.assert_holds(project, paths)


@pytest.mark.skipif(sys.platform != "linux", reason="names descriptors through /proc")
def test_a_commit_appears_only_after_what_it_names_is_on_disk(story, tmp_path, monkeypatch):
    project = clone(story("later").start, tmp_path)
    old, log = set(project.files()), []
    fsync = os.fsync

    def logged_fsync(descriptor):
        log.append(("synced", Path(f"/proc/self/fd/{descriptor}").readlink()))
        fsync(descriptor)

    def logged(publish, source, target):
        table = Path(target).parent.parent
        named = {path for part in ("bucket-0", "manifest", "index") for path in table.glob(f"{part}/*")} - old
        log.append(("renamed", Path(target), {Path(source), *named, *(path.parent for path in named)}))
        publish(source, target)

    monkeypatch.setattr(os, "fsync", logged_fsync)
    for name in ("replace", "link"):
        monkeypatch.setattr(os, name, partial(logged, getattr(os, name)))
    project.build(prune=True)

    renames = [(at, *event[1:]) for at, event in enumerate(log) if event[0] == "renamed"]
    commits = [(at, target, needed) for at, target, needed in renames if target.is_relative_to(project.warehouse)]
    written = {path for path in set(project.files()) - old if path.parent.name in ("snapshot", "tag", "schema")}
    assert written <= {target for _, target, _ in commits}
    for at, target, needed in commits:
        assert needed <= {event[1] for event in log[:at] if event[0] == "synced"}, target
        assert log[at + 1] == ("synced", target.parent)
    assert commits[-1][1] == faults.folder(project, "releases") / "tag" / "tag-v3"
