"""The schedule that builds every dataset, and the sensors that watch the data root."""

import json
from collections.abc import Iterator
from typing import Any

import dagster as dg

from robomind_assets import formats, storage
from robomind_assets.defs.graph import Graph
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import digest
from robomind_assets.settings import Settings

UNFINISHED = [dg.DagsterRunStatus[name] for name in ("QUEUED", "NOT_STARTED", "STARTING", "STARTED")]


def nightly_build(graph: Graph, job: Any) -> dg.ScheduleDefinition:
    @dg.schedule("0 2 * * *", job=job, **_named(graph, "nightly_build"))
    def schedule(context: dg.ScheduleEvaluationContext) -> Iterator[dg.RunRequest]:
        """Builds every dataset each night, in a run of its own."""
        names = formats.dataset_names(_settings(graph, context))
        return (dg.RunRequest(run_key=name, partition_key=name) for name in names)

    return schedule


def register_datasets(graph: Graph) -> dg.SensorDefinition:
    running = dg.DefaultSensorStatus.RUNNING

    @dg.sensor(minimum_interval_seconds=60, default_status=running, **_named(graph, "register_datasets"))
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Makes each new dataset a partition. It builds nothing, so it is on from the start."""
        try:
            names = formats.dataset_names(_settings(graph, context))
        except RobomindError as error:
            return dg.SensorResult(skip_reason=str(error))
        return dg.SensorResult(dynamic_partitions_requests=_additions(graph, context, names))

    return sensor


def build_changed_datasets(graph: Graph, job: Any) -> dg.SensorDefinition:
    @dg.sensor(job=job, minimum_interval_seconds=60, **_named(graph, "build_changed_datasets"))
    def sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Builds a dataset when it is new, or when its files, its settings or its labels sheet change."""
        try:
            settings = _settings(graph, context)
            names = formats.dataset_names(settings)
        except RobomindError as error:
            return dg.SensorResult(skip_reason=str(error))
        seen: dict[str, str] = json.loads(context.cursor or "{}")
        states = {name: _state(settings, name) for name in names if not _is_building(context, job, name)}
        changed = [name for name, state in states.items() if state != seen.get(name)]
        return dg.SensorResult(
            run_requests=[dg.RunRequest(partition_key=name) for name in changed],
            dynamic_partitions_requests=_additions(graph, context, names),
            cursor=json.dumps(seen | states),
        )

    return sensor


def _named(graph: Graph, name: str) -> dict[str, Any]:
    return {"name": graph.name(name), "required_resource_keys": {graph.name("robomind")}}


def _settings(graph: Graph, context: dg.SensorEvaluationContext | dg.ScheduleEvaluationContext) -> Settings:
    settings: Settings = getattr(context.resources, graph.name("robomind")).settings()
    return settings


def _state(settings: Settings, name: str) -> str:
    try:
        files: object = [(raw.path, raw.fingerprint) for raw in formats.raw_files(settings, name)]
    except RobomindError as error:
        files = str(error)  # The run will fail with this, where the user sees it; other datasets go on.
    dataset = settings.dataset(name)
    sheet = dataset.labels and storage.info(dataset.labels, dataset.storage_options)
    return digest(files, dataset.model_dump(), sheet and (sheet.size, sheet.mtime_ns))


def _is_building(context: dg.SensorEvaluationContext, job: Any, name: str) -> bool:
    running = dg.RunsFilter(job_name=job.name, statuses=UNFINISHED, tags={"dagster/partition": name})
    return context.instance.get_runs_count(running) > 0


def _additions(
    graph: Graph, context: dg.SensorEvaluationContext, names: list[str]
) -> list[dg.AddDynamicPartitionsRequest]:
    datasets = graph.partitions()
    new = sorted(set(names) - set(context.instance.get_dynamic_partitions(str(datasets.name))))
    return [datasets.build_add_request(new)] if new else []
