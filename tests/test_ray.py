"""The Ray engine, on a cluster of two nodes on this machine, and on the Ray that a build starts for itself."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import robomind_assets as rm
from robomind_assets.execution.engines import WorkerDied
from robomind_assets.execution.engines.local import LocalEngine
from robomind_assets.lake.frames import Frames
from robomind_assets.model.errors import RobomindError
from robomind_assets.pipeline import frames as frames_stage
from tests import faults, oracle
from tests.equality import assert_same_dataset, frames
from tests.factories import AGILEX, CHECKOUT, Project
from tests.inputs import codes, read_code
from tests.s3_server import free_ports, upload
from tests.test_user_columns import PROGRESS, write_code

ray = pytest.importorskip("ray")
psutil = pytest.importorskip("psutil")
pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the cluster is made of Linux processes"),
    # Ray leaves its log files and processes to the collector.
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"),
]


class Cluster:
    """A head with one CPU, and worker nodes that come and go."""

    def __init__(self):
        from ray.cluster_utils import Cluster

        # A forked process drops its exit handlers, and crashes if a node that only they held goes with them.
        self._cluster = Cluster(shutdown_at_exit=False)
        self._add(include_dashboard=False, _system_config={"health_check_period_ms": 500})
        self.address = self._cluster.address

    def stop(self):
        self._cluster.shutdown()
        del self._cluster
        gc.collect()  # Here, and not in a later test's forked worker.

    @contextmanager
    def worker_node(self, gpus=0, **environment):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, str(value))
            node = self._add(gpus)
        try:
            yield node
        finally:
            self._cluster.remove_node(node, allow_graceful=False)

    def _add(self, gpus=0, **options):
        return self._cluster.add_node(num_cpus=1, num_gpus=gpus, node_ip_address="127.0.0.1", **options)


@pytest.fixture(scope="module")
def cluster():
    from robomind_assets.execution.engines.ray_cluster import confined, connect

    with confined(), tempfile.TemporaryDirectory() as logs, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", logs)
        patch.setenv("PYTHONPATH", str(CHECKOUT))
        started = Cluster()
        try:
            connect(started.address, 1)  # Now, so that the driver is on the head.
            yield started
        finally:
            ray.shutdown()
            started.stop()


@pytest.fixture
def on_ray(cluster):
    return {"engine": "ray", "ray_address": cluster.address, "workers": None}


def test_ray_and_local_builds_are_equal_with_shared_files_and_deleted_rows(project, on_ray, tmp_path):
    paths = [project.add(f"episode_{number}", frames=4 + number, depth=False) for number in range(12)]
    project.add("empty").write_bytes(b"")
    local = tmp_path / "local"

    def build_both(**options):
        project.build(warehouse=local, workers=1, **options)
        built = project.build(**on_ray | options)
        assert_same_dataset(local, project.warehouse, AGILEX)
        return built

    build_both()
    with project.run() as run:
        assert [len(group.episodes) for group in Frames.open(run.db).groups(run.stored_episodes())] == [12]

    # Every backfill now aims many episodes at one file, from which some rows are gone.
    paths.pop(3).unlink()
    project.add("episode_7", seed=1, depth=False)
    project.configure('renditions = ["16x24"]\naction = ["puppet/joint_effort_left", "puppet/joint_effort_right"]')
    built = build_both(prune=True)
    assert (built["frames"].removed, built["frames"].stored) == (1, 1)
    assert built["canonical_actions"].updated == built["renditions"].updated == 11
    efforts = [oracle.joined(path, ["puppet/joint_effort_left", "puppet/joint_effort_right"]) for path in paths]
    oracle.assert_statistics(project.open().statistics()["action"], efforts)
    assert not list(project.warehouse.rglob(".ray-probe*"))


RECORDINGS = f"""
[mixtures.all]
datasets = ["{AGILEX}", "bags", "lift", "droid"]
horizon = 2
width = 48
fps = 10
image_size = "64x112"
normalize = false
[datasets.{AGILEX}]
fps = 30
[datasets.bags]
camera_slots = {{ base = "front" }}
arms.right.joints = ["elbow", "wrist"]
[datasets.lift]
camera_slots = {{ base = "agentview" }}
arms.right.joints = ["robot0_eef_pos_*", "x", "y", "z"]
[datasets.droid]
fps = 10
camera_slots = {{ base = "wrist" }}
arms.right.joints = ["joint_position_*", "action_*"]
"""


@pytest.mark.slow
def test_archives_bags_demos_and_rlds_build_on_ray_from_a_uri_and_mix(project, on_ray, tmp_path):
    for module in ("rosbags", "google_crc32c", "tfrecord", "torch"):
        pytest.importorskip(module)
    from tests import bags, test_demos, test_rlds

    tree = Project(tmp_path, tmp_path / "tree")
    episodes = [faults.add(tree, name, task=name) for name in "ab"]
    for task, kind in (("a", "gztar"), ("b", "zip")):
        shutil.make_archive(project.data / AGILEX / task, kind, tree.data / AGILEX, task)
    for seed, kind in enumerate(("bag", "mcap")):
        bags.ordinary(kind, seed, frames=6).write(project.data / "bags" / f"take_{seed}")
    test_demos.robomimic(project.data / "lift/demos.hdf5", [2, 3])
    (project.data / "droid").mkdir()
    test_rlds.write(project.data / "droid", "train.tfrecord-00000", [4, 5])
    project.config.write_text(RECORDINGS)

    built = rm.build(f"local://{project.data}", project.warehouse, ["all"], config=project.config, **on_ray)
    assert [(dataset.episodes, dataset.rejected) for dataset in built] == [(2, {})] * 4 + [(8, {})]
    assert faults.read(project, "frames")[faults.PICTURE].to_pylist() == [
        picture for path in episodes for picture in faults.jpegs(path)
    ]
    # The pictures of the other three are bar codes, and one component of each state holds the same number.
    mixed, shown = rm.open(project.warehouse, "all").windows(), defaultdict(set)
    for sample in (mixed[index] for index in range(len(mixed))):
        if position := int(sample["dataset_index"]):
            code = read_code(np.asarray(sample["observation.images.base"]))
            state = np.asarray(sample["observation.state"])[np.asarray(sample["observation.state_mask"])]
            assert np.isclose(state, code / 3 if position == 3 else code).any()
            shown[position].add(code)
    # An episode's last step starts no chunk, and the demos are at twice the mixture's rate.
    assert shown == {
        1: {*range(5), *range(256, 261)},
        2: {*codes(2, 8)[:-2:2], *codes(3, 6)[:-2:2]},
        3: {*codes(4, 3), *codes(5, 3)},
    }


def test_ray_compacts_new_and_stored_episodes_as_a_local_build_does(project, on_ray, tmp_path):
    for name, compact, assets in (("a", None, ["*frames"]), ("b", True, [])):
        project.add(name)
        project.build(*assets, warehouse=tmp_path / "local", workers=1, compact=compact)
        built = project.build(*assets, **on_ray, compact=compact)["frames"]
    assert (built.stored, built.compacted) == (1, 1)
    assert_same_dataset(tmp_path / "local", project.warehouse, AGILEX)


@pytest.mark.slow
def test_a_users_column_runs_on_ray_and_gets_the_gpu_that_it_asks_for(project, cluster, on_ray):
    project.add("a")
    on_gpu = """
    @rm.column(inputs=["progress"], version="1", per="episode", gpu=True)
    def device(episode):
        return f"GPU {os.environ['CUDA_VISIBLE_DEVICES']} saw {len(episode['progress'])} frames"
    """
    write_code(project.root, PROGRESS, on_gpu)
    project.configure('columns = ["my_lab.columns:progress", "my_lab.columns:device"]')
    with cluster.worker_node(gpus=1):  # Ray takes the number on trust.
        project.build(**on_ray)
    assert project.open().episodes()["device"].to_pylist() == ["GPU 0 saw 12 frames"]


def test_dagster_builds_and_exports_on_ray(project, cluster, monkeypatch):
    import dagster as dg

    from robomind_assets.defs.resources import Robomind

    paths = [project.add(name) for name in "ab"]
    monkeypatch.setattr(LocalEngine, "map", pytest.fail)
    resource = Robomind(data=str(project.data), warehouse=str(project.warehouse), ray_address=cluster.address)
    for selection in ("*release", "lerobot_export"):
        dg.materialize_to_memory(
            rm.definitions().assets, resources={"robomind": resource}, partition_key=AGILEX, selection=selection
        )
    exported = pq.read_table(project.warehouse / "lerobot_export" / AGILEX / "data")
    assert np.array_equal(exported["action"].to_pylist(), np.concatenate([oracle.action(path) for path in paths]))


def stage_then_take_the_node_down(marker, *arguments):
    """On the worker node, the files are staged and the result never arrives."""
    staged = frames_stage._stage(*arguments)
    if "DOOMED" in os.environ:
        marker.touch()
        raylet = psutil.Process().parent()
        assert raylet.name() == "raylet"
        raylet.kill()
        os.kill(os.getpid(), signal.SIGKILL)
    while not marker.exists():
        time.sleep(0.05)
    return staged


@pytest.mark.slow
def test_a_node_killed_in_mid_run_costs_and_duplicates_nothing(project, cluster, on_ray, tmp_path, monkeypatch, capsys):
    for number in range(6):
        project.add(f"episode_{number}")
    project.build(warehouse=tmp_path / "local", workers=1)
    monkeypatch.setattr(frames_stage, "GROUP_ROWS", 12)
    monkeypatch.setattr(frames_stage, "_stage", partial(stage_then_take_the_node_down, tmp_path / "killed"))
    with cluster.worker_node(DOOMED=1) as node:
        built = project.build(**on_ray, commit_seconds=0)
        assert "raylet" in dict(node.dead_processes())
    assert (built["frames"].stored, built["frames"].rejected) == (6, {})
    assert capsys.readouterr().out == ""
    assert len(project.files("*.blob")) > 6 * 4, "the lost task had staged its files"
    assert frames(project.warehouse, AGILEX).num_rows == 72
    assert_same_dataset(tmp_path / "local", project.warehouse, AGILEX)


def misbehave(task):
    kind, marker = task
    if kind == "always dies" or (kind == "dies once" and not marker.exists()):
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if kind == "refuses":
        raise RobomindError("No, and here is why.")
    return kind


@pytest.mark.slow
def test_only_a_task_that_kills_two_workers_is_blamed(project, on_ray, tmp_path):
    tasks = [(kind, tmp_path / kind) for kind in ("always dies", "dies once", "works")]
    with project.run(**on_ray) as run:
        assert sorted((kind, str(result)) for (kind, _), result in run.engine.map(misbehave, tasks)) == [
            ("always dies", str(WorkerDied())),
            ("dies once", "dies once"),
            ("works", "works"),
        ]
        with pytest.raises(RobomindError) as refusal:
            list(run.engine.map(misbehave, [("refuses", None)]))
    assert str(refusal.value) == "No, and here is why."


def test_no_more_tasks_are_in_flight_than_there_are_workers(project, on_ray, tmp_path):
    (started := tmp_path / "started").mkdir()
    with project.run(**on_ray | {"workers": 2}) as run:
        for finished, _ in enumerate(run.engine.map(Path.touch, [started / str(each) for each in range(8)])):
            time.sleep(0.1)
            assert len(list(started.iterdir())) <= finished + 2


@pytest.mark.parametrize(("place", "message"), [("warehouse", "warehouse folder"), ("data", "source")])
def test_what_a_node_cannot_see_is_an_error_before_any_work(project, on_ray, monkeypatch, place, message):
    project.add("a")
    monkeypatch.chdir(project.root)
    # A path that leads somewhere else in every other process, as one on a local disk does on every other machine.
    with pytest.raises(RobomindError, match=f"The Ray node .* cannot see the {message} /proc/self/cwd/{place}"):
        project.build(**on_ray, **{place: f"/proc/self/cwd/{place}"})
    assert project.db.table("episodes") is None


def test_a_node_without_the_package_is_an_error_before_any_work(project, cluster, on_ray, tmp_path):
    project.add("a")
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['robomind_assets'] = None")
    with cluster.worker_node(PYTHONPATH=tmp_path), pytest.raises(RobomindError, match=r"robomind_assets.*every node"):
        project.build(**on_ray)
    assert project.db.table("episodes") is None


@pytest.mark.parametrize("address", ["127.0.0.1:{closed}", "no-port"])
def test_an_address_without_a_cluster_is_one_message(address):
    from robomind_assets.execution.engines import ray_cluster

    with pytest.raises(RobomindError, match=r"Ray at .* cannot be used.*ray status"):
        ray_cluster._join(ray, address.format(closed=free_ports(1)[0]))


def test_a_ray_of_our_own_is_quiet_local_and_shared_by_all_datasets(project, s3, tmp_path):
    project.add("a")
    Project(tmp_path, dataset="h5_agilex_copy").add("b")
    project.config.write_text('[datasets.h5_agilex_copy]\nrobot = "h5_agilex_3rgb"')
    (home := tmp_path / "home").mkdir()
    options = [f"--data={upload(project.data, s3)}", "--engine=ray", "--workers=1"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    addresses, heads, homes = set(), set(), set()
    with tempfile.TemporaryDirectory() as logs:
        environment |= {"HOME": str(home), "RAY_TMPDIR": logs}
        command = [sys.executable, "-m", "robomind_assets", "build", *options]
        with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=-1, stderr=-1, text=True) as build:
            while build.poll() is None:
                with suppress(psutil.Error):
                    for process in (driver := psutil.Process(build.pid), *driver.children(recursive=True)):
                        addresses |= {end.ip for each in process.net_connections() for end in each[3:5] if end}
                        if process.name() == "gcs_server" and (variables := process.environ()):
                            heads.add(process)
                            homes.add((Path(variables["HOME"]) / "ray_bootstrap_config.yaml").exists())
                time.sleep(1)
            output, errors = build.communicate()
    assert build.returncode == 0, errors
    assert [line for line in errors.splitlines() if not line.startswith("h5_agilex_")] == []
    assert [line.partition(" (")[0] for line in output.splitlines() if not line.startswith(" ")] == [
        "h5_agilex_3rgb: published v1",
        "h5_agilex_copy: published v1",
    ]
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    assert homes == {True}
    (head,) = heads
    assert not head.is_running()
    assert not list(home.iterdir())
