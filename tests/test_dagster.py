"""The graph, and each way into it."""

import json
import os
import subprocess
import sys

import dagster as dg
import pytest

import robomind_assets as rm
from robomind_assets.defs import metadata, partitions
from robomind_assets.defs.resources import Robomind
from tests import oracle
from tests.factories import AGILEX, CHECKOUT, Project, robomind
from tests.test_building import assert_holds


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


def test_the_sensors_and_the_schedule_follow_the_data(project):
    project.add("a")
    definitions = rm.definitions(data=project.data, warehouse=project.warehouse)
    with dg.DagsterInstance.ephemeral() as instance:
        given = {
            "instance": instance,
            "resources": resources(project),
            "repository_def": definitions.get_repository_def(),
        }
        cursor = None

        def tick():
            nonlocal cursor
            with dg.build_sensor_context(cursor=cursor, **given) as context:
                result = definitions.resolve_sensor_def("build_changed_datasets").evaluate_tick(context)
            cursor = result.cursor
            return [request.partition_key for request in result.run_requests]

        with dg.build_sensor_context(**given) as context:
            noticed = definitions.resolve_sensor_def("register_datasets").evaluate_tick(context)
        assert [each.partition_keys for each in noticed.dynamic_partitions_requests] == [[AGILEX]]
        assert [tick(), tick()] == [[AGILEX], []]
        Project(project.root, dataset="h5_other").add("a")
        assert tick() == ["h5_other"]
        project.add("a", seed=4)
        assert tick() == [AGILEX]

        with dg.build_schedule_context(**given) as context:
            nightly = definitions.resolve_schedule_def("nightly_build").evaluate_tick(context)
        assert [request.partition_key for request in nightly.run_requests] == [AGILEX, "h5_other"]
        job = definitions.resolve_job_def("build_release")
        assert job.execute_in_process(instance=instance, partition_key=AGILEX).success
        assert AGILEX in instance.get_dynamic_partitions(partitions.NAME)
    assert project.open().release == "v1"


def test_users_text_stays_text_in_markdown():
    assert metadata.table(["a"], [["![x](http://y) |\n<b>"]]).value.endswith(r"| \!\[x\](http\://y) \| \<b\> |")
