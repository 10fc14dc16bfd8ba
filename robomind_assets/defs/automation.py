"""The schedule that builds every dataset, and the sensors that watch the data."""

import time
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

import dagster as dg

from robomind_assets.defs import dead_runs
from robomind_assets.defs.graph import Graph
from robomind_assets.execution.changes import Inputs, dataset_inputs
from robomind_assets.model.errors import RobomindError

UNFINISHED = [dg.DagsterRunStatus[name] for name in ("QUEUED", "NOT_STARTED", "STARTING", "STARTED")]
TICK_SECONDS = 60
# The sensor's runs say which dataset they build, and from what version of its inputs.
WATCHED, INPUTS = "robomind/watched", "robomind/inputs"
MOST_DOUBLINGS = 8


def nightly_build(graph: Graph, job: Any) -> dg.ScheduleDefinition:
    @dg.schedule("0 2 * * *", job=job, **_named(graph, "nightly_build"))
    def schedule(context: dg.ScheduleEvaluationContext) -> list[dg.RunRequest]:
        """Builds every dataset each night, in a run of its own."""
        return [dg.RunRequest(run_key=name, partition_key=name) for name in _inputs(graph, context)]

    return schedule


def register_datasets(graph: Graph) -> dg.SensorDefinition:
    running = dg.DefaultSensorStatus.RUNNING

    @dg.sensor(minimum_interval_seconds=TICK_SECONDS, default_status=running, **_named(graph, "register_datasets"))
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Makes new datasets and mixtures partitions, and cancels killed runs. It builds nothing, so it starts on."""
        dead_runs.cancel(context.instance)
        try:
            additions = _additions(graph, context, _inputs(graph, context))
            additions += _additions(
                graph, context, getattr(context.resources, graph.name("robomind")).settings().mixtures, "mixture"
            )
        except RobomindError as error:
            return dg.SensorResult(skip_reason=str(error))
        return dg.SensorResult(dynamic_partitions_requests=additions)

    return sensor


def build_changed_datasets(graph: Graph, job: Any) -> dg.SensorDefinition:
    @dg.sensor(job=job, minimum_interval_seconds=TICK_SECONDS, **_named(graph, "build_changed_datasets"))
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Builds a dataset when it is new, when its sources, sidecars or settings change, and until that succeeds."""
        dead_runs.cancel(context.instance)
        try:
            inputs = _inputs(graph, context)
        except RobomindError as error:
            return dg.SensorResult(skip_reason=str(error))
        idle = (name for name in inputs if not _is_building(context.instance, job.name, name))
        versions = {name: inputs[name].version() for name in idle}
        return dg.SensorResult(
            run_requests=[
                dg.RunRequest(partition_key=name, tags={WATCHED: name, INPUTS: version})
                for name, version in versions.items()
                if _is_due(context.instance, job.name, name, version)
            ],
            dynamic_partitions_requests=_additions(graph, context, inputs),
        )

    return sensor


def _named(graph: Graph, name: str) -> dict[str, Any]:
    return {"name": graph.name(name), "required_resource_keys": {graph.name("robomind")}}


def _inputs(graph: Graph, context: dg.SensorEvaluationContext | dg.ScheduleEvaluationContext) -> dict[str, Inputs]:
    return dataset_inputs(getattr(context.resources, graph.name("robomind")).settings())


def _is_building(instance: dg.DagsterInstance, job: str, dataset: str) -> bool:
    running = dg.RunsFilter(job_name=job, statuses=UNFINISHED, tags={"dagster/partition": dataset})
    return instance.get_runs_count(running) > 0


def _is_due(instance: dg.DagsterInstance, job: str, dataset: str, version: str) -> bool:
    """A build that does not succeed is tried again at once, and then after 2, 4, 8 and at most 256 minutes."""
    latest = instance.get_run_records(dg.RunsFilter(job_name=job, tags={WATCHED: dataset}), MOST_DOUBLINGS + 1)
    tries = list(takewhile(lambda record: record.dagster_run.tags.get(INPUTS) == version, latest))
    if tries and tries[0].dagster_run.is_success:
        return False
    return len(tries) < 2 or time.time() > tries[0].update_timestamp.timestamp() + TICK_SECONDS * 2 ** (len(tries) - 1)


def _additions(
    graph: Graph, context: dg.SensorEvaluationContext, names: Iterable[str], partition: str = "dataset"
) -> list[dg.AddDynamicPartitionsRequest]:
    datasets = graph.partitions(partition)
    new = sorted(set(names) - set(context.instance.get_dynamic_partitions(str(datasets.name))))
    return [datasets.build_add_request(new)] if new else []
