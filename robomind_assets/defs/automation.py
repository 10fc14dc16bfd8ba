"""The build job, the schedule that fans it out, and the sensors that watch the data root."""

import json
from collections.abc import Iterator

import dagster as dg

from robomind_assets import formats
from robomind_assets.defs import partitions
from robomind_assets.defs.resources import Robomind
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import digest
from robomind_assets.settings import Settings

UNFINISHED = [dg.DagsterRunStatus[name] for name in ("QUEUED", "NOT_STARTED", "STARTING", "STARTED")]

# Stages have their own workers. A process per step would add seconds to each and let other runs in between.
build_release = dg.define_asset_job(
    "build_release",
    dg.AssetSelection.assets("release").upstream(),
    description="From source files to a release, doing only what is new.",
    executor_def=dg.in_process_executor,
)


@dg.schedule(job=build_release, cron_schedule="0 2 * * *")
def nightly_build(context: dg.ScheduleEvaluationContext, robomind: Robomind) -> Iterator[dg.RunRequest]:
    """Builds every dataset each night, in a run of its own."""
    names = formats.dataset_names(robomind.settings())
    return (dg.RunRequest(run_key=name, partition_key=name) for name in names)


@dg.sensor(minimum_interval_seconds=60, default_status=dg.DefaultSensorStatus.RUNNING)
def register_datasets(context: dg.SensorEvaluationContext, robomind: Robomind) -> dg.SensorResult:
    """Makes each new dataset a partition. It builds nothing, so it is on from the start."""
    try:
        names = formats.dataset_names(robomind.settings())
    except RobomindError as error:
        return dg.SensorResult(skip_reason=str(error))
    return dg.SensorResult(dynamic_partitions_requests=_additions(context, names))


@dg.sensor(job=build_release, minimum_interval_seconds=60)
def build_changed_datasets(context: dg.SensorEvaluationContext, robomind: Robomind) -> dg.SensorResult:
    """Builds a dataset when it is new, or when its files or its settings change."""
    try:
        settings = robomind.settings()
        names = formats.dataset_names(settings)
    except RobomindError as error:
        return dg.SensorResult(skip_reason=str(error))
    seen: dict[str, str] = json.loads(context.cursor or "{}")
    states = {name: _state(settings, name) for name in names if not _is_building(context, name)}
    changed = [name for name, state in states.items() if state != seen.get(name)]
    return dg.SensorResult(
        run_requests=[dg.RunRequest(partition_key=name) for name in changed],
        dynamic_partitions_requests=_additions(context, names),
        cursor=json.dumps(seen | states),
    )


def _state(settings: Settings, name: str) -> str:
    try:
        files: object = [(raw.path, raw.fingerprint) for raw in formats.raw_files(settings, name)]
    except RobomindError as error:
        files = str(error)  # The run will fail with this, where the user sees it; other datasets go on.
    return digest(files, settings.dataset(name).model_dump())


def _is_building(context: dg.SensorEvaluationContext, name: str) -> bool:
    running = dg.RunsFilter(job_name=build_release.name, statuses=UNFINISHED, tags={"dagster/partition": name})
    return context.instance.get_runs_count(running) > 0


def _additions(context: dg.SensorEvaluationContext, names: list[str]) -> list[dg.AddDynamicPartitionsRequest]:
    new = sorted(set(names) - set(context.instance.get_dynamic_partitions(partitions.NAME)))
    return [partitions.datasets.build_add_request(new)] if new else []
