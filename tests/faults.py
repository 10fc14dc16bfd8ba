"""Ways to harm a warehouse or a build, and to tell through stock pypaimon whether any harm is left."""

import multiprocessing
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
from pypaimon import CatalogFactory

from robomind_assets.execution.engines.local import LocalEngine
from robomind_assets.maintenance.gc import command as maintenance
from robomind_assets.maintenance.verify import command as verification
from tests import oracle
from tests.factories import Project

SMALL = {"frames": 6, "size": (16, 16), "cameras": ("camera_front",), "depth": False}
PICTURE = "observation_images_camera_front"


def add(project, name, **options):
    return project.add(name, **SMALL | options)


def gc(project, *drop, dry_run=False, **options):
    return maintenance.collect_garbage(project.settings(**options), project.dataset, drop, dry_run)


def verify(project, only=None):
    return verification.verify(project.settings(), project.dataset, only)


def clone(project, root):
    """The same data and settings, with a warehouse of its own."""
    root.mkdir(exist_ok=True)
    copy = Project(root, project.data)
    shutil.copy(project.config, copy.config)
    if project.warehouse.exists():
        shutil.copytree(project.warehouse, copy.warehouse)
    return copy


def folder(project, table):
    return Path(project.db.folder, table)


def releases(project):
    return sorted((tag.name[4:] for tag in folder(project, "releases").glob("tag/tag-*")), key=lambda v: int(v[1:]))


def flip(path, within):
    """Flip one bit in the middle of these bytes of a file, and leave its size and time as they were."""
    status, content = path.stat(), bytearray(path.read_bytes())
    content[content.index(within) + len(within) // 2] ^= 4
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def jpegs(path):
    return oracle.payloads(path, "observations/rgb_images/camera_front")


def stock_reader(project, table, release=None):
    handle = CatalogFactory.create({"warehouse": str(project.warehouse)}).get_table(f"{project.dataset}.{table}")
    return (handle.copy({"scan.tag-name": release}) if release else handle).new_read_builder()


def read(project, table, release=None):
    builder = stock_reader(project, table, release)
    rows = builder.new_read().to_arrow(builder.new_scan().plan().splits())
    return rows.sort_by([("episode_index", "ascending"), ("frame_index", "ascending")]) if table == "frames" else rows


def data_files(project, release=None):
    splits = stock_reader(project, "frames", release).new_scan().plan().splits()
    return {Path(file.file_path) for split in splits for file in split.files}


def content(project, release):
    """What a release holds, apart from where it lies."""
    statistics = read(project, "train_statistics", release).drop_columns("version").to_pylist()
    return {
        "frames": read(project, "frames", release).to_pydict(),
        "episodes": read(project, "release_episodes", release).drop_columns("first_row_id").to_pylist(),
        "rejected": read(project, "rejected", release).to_pylist(),
        "statistics": [
            {name: value if name == "feature" else np.round(value, 9).tolist() for name, value in row.items()}
            for row in statistics
        ],
    }


def assert_holds(project, paths, release=None):
    """The release is these files, in this order."""
    data = project.open(release)
    assert data.episodes()["episode_key"].to_pylist() == [project.key(path) for path in paths]
    frames = read(project, "frames", data.release)
    pictures = [frames[name] for name in (PICTURE, f"{PICTURE}_link") if name in frames.column_names]
    assert pa.compute.coalesce(*pictures).to_pylist() == [jpeg for path in paths for jpeg in jpegs(path)]
    actions = [oracle.action(path) for path in paths]
    assert np.array_equal(frames["action"].to_pylist(), np.concatenate(actions))
    oracle.assert_statistics(data.statistics()["action"], actions)


def assert_no_orphans(project):
    needed = set().union(*(data_files(project, name) for name in [None, *releases(project)]))
    assert set(folder(project, "frames").glob("bucket-0/*")) == needed
    assert not project.files("*.tmp")


def in_victim(function, *arguments):
    """Run a function in a process that may die, forked from one that has done the imports. Gives its exit code."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "robomind_assets.formats.hdf5", "pandas", "pyarrow.dataset"])
    victim = context.Process(target=_victim, args=(dict(os.environ), function, arguments))
    victim.start()
    victim.join(300)
    victim.kill()
    return victim.exitcode


def _victim(environment, function, arguments):
    os.environ.update(environment)
    os.setsid()
    function(*arguments)
    sys.stderr.flush()
    os._exit(0)  # Its workers leave with it.


def fork_worker():
    LocalEngine(1).fork_workers()
