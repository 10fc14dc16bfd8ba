"""The graph, and each way into it."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dagster as dg
import pytest
from dagster._core.execution.backfill import PartitionBackfill

import robomind_assets as rm
from robomind_assets import settings
from robomind_assets.defs import metadata, partitions
from robomind_assets.defs.assets.benchmark_report import BenchmarkConfig
from robomind_assets.defs.in_process import materialize as materialize_here
from robomind_assets.defs.instance import open_instance
from robomind_assets.defs.resources import Robomind
from robomind_assets.settings.benchmark import Benchmark
from robomind_assets.storage.lock import writer_lock
from tests import oracle
from tests.factories import AGILEX, CHECKOUT, Project, robomind
from tests.test_building import assert_holds

pytestmark = pytest.mark.recorded


def resources(project):
    return {"robomind": Robomind(data=str(project.data), warehouse=str(project.warehouse), workers=2)}


def materialize(project, selection="*release", **options):
    return dg.materialize_to_memory(
        rm.definitions().assets,
        resources=resources(project),
        partition_key=project.dataset,
        selection=selection,
        **options,
    )


def test_the_graph():
    graph = rm.definitions().resolve_asset_graph()
    assert {
        node.key.to_user_string(): {key.to_user_string() for key in node.parent_keys} for node in graph.asset_nodes
    } == {
        "raw_files": set(),
        "episodes": {"raw_files"},
        "frames": {"episodes"},
        "canonical_actions": {"frames"},
        "embeddings": {"frames"},
        "episode_quality": {"frames", "embeddings"},
        "renditions": {"frames"},
        "train_statistics": {"canonical_actions", "episode_quality"},
        "release": {"train_statistics", "renditions"},
        "benchmark_report": {"release"},
        "dataset_report": {"release"},
        "lerobot_export": {"release"},
    }


def test_the_definitions_merge_into_another_project_and_load_no_torch():
    program = (
        "import sys, dagster as dg, robomind_assets as rm\n"
        "@dg.asset(deps=['release'])\n"
        "def model(): ...\n"
        "own = dg.Definitions([model], executor=dg.multiprocess_executor)\n"
        "dg.Definitions.validate_loadable(dg.Definitions.merge(own, rm.definitions(data='x')))\n"
        "assert not {'torch', 'lerobot', 'ray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True)


def through_dagsters_command(project):
    command = ["asset", "materialize", "-f", "definitions.py", "--select", "*release", "--partition", AGILEX]
    places = {"ROBOMIND_DATA": str(project.data), "ROBOMIND_WAREHOUSE": str(project.warehouse)}
    subprocess.run([sys.executable, "-m", "dagster", *command], cwd=CHECKOUT, env=os.environ | places, check=True)


ENTRANCES = {
    "materialize_to_memory": materialize,
    "dagster": through_dagsters_command,
    "robomind": lambda project: robomind("build", "--data", project.data, "--warehouse", project.warehouse),
    "python": lambda project: rm.build(project.data, project.warehouse),
}


def assert_agrees_with_corpus(project):
    expected = json.loads((project.data / "expected.json").read_text())
    valid = sorted(key for key, each in expected.items() if each["verdict"] == "valid")
    assert_holds(project, [project.data / key for key in valid])
    assert set(project.open().rejected()["episode_key"].to_pylist()) == expected.keys() - valid
    for row in project.open().episodes().to_pylist():
        facts = expected[row["episode_key"]]
        assert (row["frame_count"], row["split"], row["success"]) == (facts["frames"], facts["split"], facts["success"])
        assert row["instruction"]


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_the_damaged_corpus_builds_from_every_entrance(corpus, tmp_path, entrance):
    project = Project(tmp_path, corpus("damaged"))
    ENTRANCES[entrance](project)
    assert_agrees_with_corpus(project)


def test_assets_report_metadata_versions_and_rejections(project):
    project.add("a")
    bad = project.add("b_[x]")
    bad.write_bytes(b"")
    runs = [materialize(project), materialize(project)]
    project.add("c")
    runs.append(materialize(project))

    shown = {key: value.value for key, value in runs[0].asset_materializations_for_node("frames")[0].metadata.items()}
    assert (shown["dagster/row_count"], shown["snapshot_id"]) == (12, 1)
    assert shown["preview"].startswith("![](data:image/jpeg;base64,/9j/")
    assert "observation_images_camera_front" in [column.name for column in shown["dagster/column_schema"].columns]
    lineage = runs[0].asset_materializations_for_node("canonical_actions")[0].metadata["dagster/column_lineage"].value
    assert [each.column_name for each in lineage.deps_by_column["action"]] == [
        n.replace("/", "_") for n in oracle.AGILEX_ACTION
    ]
    (failed,) = (each for each in runs[0].get_asset_check_evaluations() if each.asset_key.path == ["episodes"])
    assert not failed.passed
    assert r"b\_\[x\]/data/trajectory.hdf5 | The file is empty" in failed.metadata["rejected episodes"].value

    def versions(run):
        events = (each.materialization for each in run.get_asset_materialization_events())
        return {each.asset_key.path[0]: each.tags["dagster/data_version"] for each in events}

    first, unchanged, grown = map(versions, runs)
    assert first == unchanged
    assert all(first[name] != grown[name] for name in first)


def test_statistics_refresh_alone(project):
    path = project.add("a")
    project.add("b")
    project.build()
    project.configure('curation = { exclude = "*/b/*" }')
    project.config.rename(project.data / "robomind.toml")
    frames = project.files("frames/*/*")
    materialize(project, "train_statistics")
    assert project.files("frames/*/*") == frames
    assert project.db.snapshot("train_statistics").id == 2
    with pytest.raises(dg.Failure, match="`episode_quality` is behind"):
        materialize(project, "release")
    materialize(project, "episode_quality")
    materialize(project, "release")
    oracle.assert_statistics(project.open().statistics()["action"], [oracle.action(path)])


def test_a_users_error_is_a_failure_with_its_message(project):
    project.data.mkdir()
    with pytest.raises(dg.Failure, match="No episodes under"):
        materialize(project)
    project.dataset = "../outside"
    with pytest.raises(dg.DagsterUnknownPartitionError):
        materialize(project)


def shown(run, asset):
    (materialization,) = run.asset_materializations_for_node(asset)
    return {key: value.value for key, value in materialization.metadata.items()}


def materialized(run):
    return {event.asset_key.to_user_string() for event in run.get_asset_materialization_events()}


def test_every_asset_has_a_code_version_and_every_check_a_description():
    assets = rm.definitions().assets
    assert all(spec.code_version and spec.description for asset in assets for spec in asset.specs)
    descriptions = [check.description for asset in assets for check in asset.check_specs]
    assert descriptions
    assert all(descriptions)


def test_materialize_all_builds_a_release_and_its_report_and_nothing_slow(project, monkeypatch):
    path = project.add("a")
    monkeypatch.setitem(sys.modules, "lerobot", None)
    run = materialize(project, "*")
    assert run.success
    assert {"release", "dataset_report"} <= materialized(run)
    assert not materialized(run) & {"benchmark_report", "lerobot_export"}
    assert not (project.warehouse / "lerobot_export").exists()
    first_component = shown(run, "train_statistics")["action"].splitlines()[2].split(" | ")
    assert float(first_component[1]) == pytest.approx(oracle.action(path)[:, 0].mean(), rel=1e-3)

    folder = shown(materialize(project, "*lerobot_export"), "lerobot_export")["path"]
    assert Path(folder, "meta", "info.json").exists()


@pytest.mark.filterwarnings("ignore:Function `AssetSelection.sources`:DeprecationWarning")
@pytest.mark.parametrize("selection", ["*", "*lab/lerobot_export"])
def test_a_backfill_waits_only_for_what_its_runs_materialize(project, selection):
    project.add("a", size=(32, 32))
    lab = rm.definitions(key_prefix="lab", data=project.data, warehouse=project.warehouse, workers=1)
    graph = lab.resolve_asset_graph()
    selected = list(dg.AssetSelection.from_string(selection).resolve(graph))
    with dg.DagsterInstance.ephemeral() as instance:
        instance.add_dynamic_partitions(f"lab_{partitions.NAME}", [AGILEX])
        instance.add_backfill(
            PartitionBackfill.from_asset_partitions(
                "all", graph, [AGILEX], selected, time.time(), {}, instance, False, None, None, None
            )
        )
        options = {"resources": lab.resources, "instance": instance, "tags": {"dagster/backfill": "all"}}
        run = dg.materialize_to_memory(lab.assets, partition_key=AGILEX, selection=selected, **options)
        # Dagster's daemon fails a backfill that has any other target.
        targets = instance.get_backfill("all").get_asset_backfill_data(graph).target_subset.asset_keys
    assert {key.to_user_string() for key in targets} == materialized(run)
    assert ("lab/lerobot_export" in materialized(run)) == (selection != "*")


def test_two_warehouses_share_a_project_with_own_assets_under_their_prefixes(project):
    project.add("a")
    locked = {}

    def is_locked(build):
        try:
            with writer_lock(build.db.folder, 0, print):
                return False
        except rm.RobomindError:
            return True

    @rm.dataset_asset(deps=["frames"], before=["release"], code_version="7")
    def before_release(context, robomind):
        locked["before"] = robomind.stage(context, is_locked)

    @rm.dataset_asset(deps=["release"])
    def after_release(context, robomind):
        locked["after"] = robomind.stage(context, is_locked, lock=False)

    own = [before_release, after_release]
    lab = rm.definitions(key_prefix="lab", assets=own, data=project.data, warehouse=project.warehouse, workers=2)
    merged = dg.Definitions.merge(lab, rm.definitions(key_prefix=["field", "north"], warehouse=project.root / "other"))
    dg.Definitions.validate_loadable(merged)
    job = merged.resolve_job_def("lab_build_release")
    assert dg.AssetKey(["lab", "before_release"]) in job.asset_layer.selected_asset_keys
    run = dg.materialize_to_memory(
        merged.assets, resources=merged.resources, partition_key=AGILEX, selection="*lab/after_release"
    )
    assert project.open().release == "v1"
    assert not (project.root / "other").exists()
    assert locked == {"before": True, "after": False}
    lineage = shown(run, "lab__frames")["dagster/column_lineage"]
    assert lineage.deps_by_column["episode_index"][0].asset_key.path == ["lab", "episodes"]


def test_assets_that_only_the_stored_settings_call_for_are_in_the_graph(project, monkeypatch):
    project.add("a")
    (project.root / "stored_columns.py").write_text(
        "import robomind_assets as rm\n"
        "@rm.column(inputs=['action'], version='1')\n"
        "def first_joint(episode): return episode['action'][:, 0]"
    )
    monkeypatch.syspath_prepend(project.root)
    project.configure('columns = ["stored_columns:first_joint"]')
    project.build("raw_files")
    assert dg.AssetKey("first_joint") in rm.definitions(warehouse=project.warehouse).resolve_all_asset_keys()
    with pytest.raises(rm.RobomindError, match="first_joint to be run"):
        materialize_here(settings.load(warehouse=project.warehouse), AGILEX, ["*first_joint"])


def test_a_mistake_in_own_assets_is_named():
    with pytest.raises(rm.RobomindError, match="Did you mean 'release'"):
        rm.definitions(assets=[rm.dataset_asset(name="mine", deps=["relase"])(print)])
    with pytest.raises(rm.RobomindError, match="Two assets are named frames"):
        rm.definitions(assets=[rm.dataset_asset(name="frames")(print)])


def test_a_second_run_waits_for_the_lock_however_long(project):
    project.add("a")
    (project.data / "robomind.toml").write_text("wait_seconds = 0")
    with dg.instance_for_test() as instance, ThreadPoolExecutor(1) as thread:

        def is_waiting():
            logs = (entry for run in instance.get_run_ids() for entry in instance.all_logs(run))
            return any("Another run is writing" in entry.user_message for entry in logs)

        with project.run():
            second = thread.submit(materialize, project, "raw_files", instance=instance)
            while not (second.done() or is_waiting()):
                time.sleep(0.1)
            assert not second.done()
        assert second.result().success


def test_the_history_names_a_command_by_its_job_and_holds_none_that_gave_up_on_the_lock(project):
    project.add("a")
    with project.run(), pytest.raises(rm.RobomindError, match="still writing"):
        project.build(wait_seconds=0)
    rm.build(project.data, project.warehouse, workers=2)
    with open_instance(str(project.warehouse)) as instance:
        (run,) = instance.get_runs()
        assert (run.job_name, run.is_success, run.tags["dagster/partition"]) == ("build_release", True, AGILEX)
        assert instance.get_materialized_partitions(dg.AssetKey("release")) == {AGILEX}
        assert instance.get_dynamic_partitions(partitions.NAME) == [AGILEX]


def test_progress_is_logged_under_its_own_step(project, monkeypatch):
    project.add("a")
    monkeypatch.setattr("robomind_assets.execution.progress.LOG_SECONDS", -1)
    with dg.DagsterInstance.ephemeral() as instance:
        run = materialize(project, "*canonical_actions", instance=instance)
        steps = {log.step_key for log in instance.all_logs(run.run_id) if "1 of 1 episodes" in log.user_message}
    assert {"raw_files", "frames", "canonical_actions"} <= steps


def test_a_mistyped_partition_leaves_nothing_behind(project):
    project.add("a")
    project.dataset = "h5_agilex"
    with pytest.raises(dg.Failure, match=f"Did you mean '{AGILEX}'"):
        materialize(project)
    assert not project.warehouse.exists()


def test_the_benchmark_takes_its_config_over_the_datasets(project, monkeypatch):
    assert BenchmarkConfig.model_fields.keys() == Benchmark.model_fields.keys()
    project.add("a")
    (project.data / "robomind.toml").write_text(f"[datasets.{AGILEX}.benchmark]\nsteps = 9\nhorizon = 4")

    def refuse(build, config):
        raise rm.RobomindError(f"{config.steps} {config.horizon} {config.model_image_size}")

    monkeypatch.setattr("robomind_assets.defs.assets.benchmark_report.benchmark_release", refuse)
    config = {"ops": {"benchmark_report": {"config": {"horizon": 7, "model_image_size": [48, 64]}}}}
    with pytest.raises(dg.Failure, match=r"9 7 \(48, 64\)"):
        materialize(project, "benchmark_report", run_config=config)


def test_users_text_stays_text_in_markdown():
    assert metadata.table(["a"], [["![x](http://y) |\n<b>"]]).value.endswith(r"| \!\[x\](http\://y) \| \<b\> |")
