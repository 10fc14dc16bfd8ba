"""The sensors and the schedule."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from types import SimpleNamespace

import dagster as dg
import pytest

import robomind_assets as rm
from robomind_assets import storage
from robomind_assets.defs import automation
from robomind_assets.defs.instance import open_instance
from tests.factories import AGILEX, Project

pytestmark = pytest.mark.recorded


class Daemon:
    """Ticks as Dagster's daemon does, and records the runs that are asked for without executing them."""

    def __init__(self, instance, **settings):
        self.instance, self.definitions = instance, rm.definitions(**settings)
        self.given = {
            "instance": instance,
            "resources": self.definitions.resources,
            "repository_def": self.definitions.get_repository_def(),
        }

    def evaluate(self, sensor):
        with dg.build_sensor_context(**self.given) as context:
            return self.definitions.resolve_sensor_def(sensor).evaluate_tick(context)

    def tick(self, outcome="SUCCESS"):
        requests = self.evaluate("build_changed_datasets").run_requests
        for request in requests:
            self.instance.add_run(
                dg.DagsterRun("build_release", tags=request.tags, status=dg.DagsterRunStatus[outcome])
            )
        return [request.partition_key for request in requests]


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral() as opened:
        yield opened


@pytest.fixture
def daemon(project, instance):
    project.add("a")
    return Daemon(instance, data=project.data, warehouse=project.warehouse, workers=2)


def test_the_sensors_and_the_schedule_follow_the_sources(project, daemon):
    noticed = daemon.evaluate("register_datasets")
    assert [request.partition_keys for request in noticed.dynamic_partitions_requests] == [[AGILEX]]
    assert [daemon.tick(), daemon.tick()] == [[AGILEX], []]
    Project(project.root, dataset="h5_other").add("a")
    assert daemon.tick() == ["h5_other"]
    project.add("a", seed=4)
    assert daemon.tick() == [AGILEX]

    with dg.build_schedule_context(**daemon.given) as context:
        nightly = daemon.definitions.resolve_schedule_def("nightly_build").evaluate_tick(context)
    assert [request.partition_key for request in nightly.run_requests] == [AGILEX, "h5_other"]
    job = daemon.definitions.resolve_job_def("build_release")
    assert job.execute_in_process(instance=daemon.instance, partition_key=AGILEX).success
    assert project.open().release == "v1"
    assert daemon.tick() == []


def test_a_sidecar_that_comes_changes_or_goes_starts_a_build(project, daemon):
    daemon.tick()
    for sidecar in (
        project.root / "RoboMIND_v1_2_instr.csv",
        project.data / "language_description_annotation_json" / "steps.json",
        project.data / AGILEX / "pick" / "zh_description.txt",
    ):
        sidecar.parent.mkdir(exist_ok=True)
        for text in ("one", "another"):
            sidecar.write_text(text)
            assert [daemon.tick(), daemon.tick()] == [[AGILEX], []], sidecar
        sidecar.unlink()
        assert daemon.tick() == [AGILEX]
    (project.data / "notes.txt").touch()
    assert daemon.tick() == []


@pytest.mark.parametrize("module", ["rewards", "lab.rewards"])
def test_an_edit_of_a_users_function_starts_a_build_and_the_sensor_does_not_import_it(project, instance, module):
    project.add("a"), project.configure(f'columns = ["{module}:reward"]')
    daemon = Daemon(instance, data=project.data, warehouse=project.warehouse, config=project.config)
    daemon.tick()
    source = project.root / f"{module.replace('.', '/')}.py"
    source.parent.mkdir(exist_ok=True)
    for text in ("raise SystemExit(1)", "raise SystemExit(20)"):
        source.write_text(text)
        assert [daemon.tick(), daemon.tick()] == [[AGILEX], []]


@pytest.mark.parametrize("with_data", [True, False])
def test_the_settings_and_folders_kept_with_a_dataset_are_watched(project, instance, with_data):
    project.add("a")
    project.build("raw_files")
    daemon = Daemon(instance, data=project.data if with_data else None, warehouse=project.warehouse)
    assert [daemon.tick(), daemon.tick()] == [[AGILEX], []]
    project.configure('renditions = ["8x8"]')
    assert [daemon.tick(), daemon.tick()] == [[AGILEX], []]
    project.add("b")
    assert [daemon.tick(), daemon.tick()] == [[AGILEX], []]


def test_a_tick_walks_the_root_once_and_opens_and_downloads_nothing(project, daemon, monkeypatch):
    Project(project.root, dataset="h5_other").add("a")
    for name in ("cubes/meta/info.json", "cubes/data/chunk-000/file-000.parquet", "placed/episode_0.hdf5"):
        (project.data / name).parent.mkdir(parents=True)
        (project.data / name).write_text("Reading this would fail.")
    (project.data / "robomind.toml").write_text(
        'datasets.hub.path = "hf://lab/cups"\ndatasets.own.path = "placed"\ndatasets.unmounted.path = "/nowhere"'
    )
    walks, list_files = Counter(), storage.list_files
    monkeypatch.setattr(
        storage, "list_files", lambda root, *options: walks.update([root]) or list_files(root, *options)
    )
    monkeypatch.setattr("robomind_assets.formats.lerobot.hub.download", pytest.fail)
    assert daemon.tick() == ["cubes", AGILEX, "h5_other", "hub", "own", "unmounted"]
    assert walks == {str(project.data): 1}
    (project.data / "cubes/data/chunk-000/file-001.parquet").touch()
    (project.data / "placed/episode_1.hdf5").touch()
    assert daemon.tick() == ["cubes", "own"]


@pytest.mark.parametrize("outcome", ["CANCELED", "FAILURE"])
def test_a_build_that_does_not_succeed_is_tried_again_ever_more_rarely(project, daemon, monkeypatch, outcome):
    assert [daemon.tick(outcome) for _ in range(3)] == [[AGILEX], [AGILEX], []]
    monkeypatch.setattr(automation, "time", SimpleNamespace(time=lambda: time.time() + 150))
    assert [daemon.tick(outcome) for _ in range(2)] == [[AGILEX], []]
    project.add("b")
    assert [daemon.tick(), daemon.tick()] == [[AGILEX], []]


STUCK_BUILD = """
import sys, time, robomind_assets as rm
from robomind_assets.defs.assets import ingestion
ingestion.list_raw_files = lambda build: (print(flush=True), time.sleep(600))
rm.build(*sys.argv[1:])
"""


@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGINT], ids=["closed terminal", "Ctrl+C"])
def test_a_run_that_is_cut_off_ends_and_its_dataset_is_built_again(project, ending):
    project.add("a")
    handlers = "import signal; signal.signal(1, signal.SIG_DFL); signal.signal(2, signal.default_int_handler)"
    command = [sys.executable, "-c", handlers + STUCK_BUILD, project.data, project.warehouse]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as build, open_instance(str(project.warehouse)) as instance:
        try:
            build.stdout.readline()
            daemon = Daemon(instance, data=project.data, warehouse=project.warehouse)
            assert daemon.tick() == []
            (run,) = instance.get_runs()
            assert run.status == dg.DagsterRunStatus.STARTED
        finally:
            os.kill(build.pid, ending)
        assert build.wait() != 0
        assert daemon.tick() == [AGILEX]
        assert instance.get_run_by_id(run.run_id).is_finished
