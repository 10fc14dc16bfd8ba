"""Writing the page about a release. It only reads the warehouse, so it needs no lock and no right to write there."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from robomind_assets import storage
from robomind_assets.execution import engines
from robomind_assets.execution.context import BuildContext
from robomind_assets.execution.engines.local import LocalEngine
from robomind_assets.execution.progress import Progress
from robomind_assets.lake.history import History
from robomind_assets.lake.read.release import Release
from robomind_assets.media.clips import ClipReader
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.records import QualityRow, ReleasedEpisode
from robomind_assets.pipeline.episode_quality import stored_lag
from robomind_assets.reports.dataset import recordings, sampling
from robomind_assets.reports.dataset.folder import RECORDINGS, default_folder, keep_only, locked_folder
from robomind_assets.reports.dataset.page import write_page
from robomind_assets.reports.dataset.recordings import Job
from robomind_assets.settings import Settings

PICTURES_PER_TASK = 400


@dataclass(frozen=True)
class Reported:
    """`recorded` counts the episodes that were read this time, `unreachable` those whose pictures could not all be."""

    dataset: str
    release: str
    page: Path
    url: str
    episodes: int
    with_findings: int
    recorded: int
    unreachable: int
    full_rate: list[int]


def report_latest(build: BuildContext) -> Reported:
    return write_report(build.settings, Release(build.settings.warehouse, build.db.dataset), progress=build.progress)


def write_report(
    settings: Settings,
    release: Release,
    out: str | os.PathLike[str] | None = None,
    full_rate: Iterable[str | int] = (),
    progress: Progress | None = None,
) -> Reported:
    """Write or refresh a report. `full_rate` names episodes, by key or index, to show with every frame."""
    folder = _folder(release, out)
    ranked = sampling.worst_first(release.rows())
    asked = _named(release, ranked, full_rate)
    reader = ClipReader(settings.dataset(release.dataset).storage_options, release.relinked)
    lag = stored_lag(History(release.database, QualityRow.table).tag(release.name))
    with locked_folder(folder):
        made = {path.name: path.name for path in (folder / RECORDINGS).iterdir()}
        plans = recordings.make_plans(release, ranked, {episode.episode_key for episode in asked}, made)
        missing = list({plan.name: plan for plan in plans if plan.name not in made}.values())
        # Always this machine's workers: the folder is on its disk.
        workers, record = LocalEngine(settings.workers), partial(_record, reader, folder / RECORDINGS)
        with (progress or Progress()).task("Drawing episodes", len(missing)) as advance:
            for jobs, names in engines.results(workers, record, _batches(recordings.make_jobs(release, missing))):
                made |= {job.plan.name: name for job, name in zip(jobs, names, strict=True)}
                advance(len(jobs))
        used = [made[plan.name] for plan in plans]
        page = write_page(release, ranked, used, folder, lag)
        keep_only(folder / RECORDINGS, set(used))
    return Reported(
        dataset=release.dataset,
        release=release.name,
        page=page,
        url=page.as_uri() + (f"#episode={asked[0].episode_index}" if asked else ""),
        episodes=len(ranked),
        with_findings=sum(bool(episode.findings) and episode.excluded is None for episode in ranked),
        recorded=len(missing),
        unreachable=sum(made[plan.name] != plan.name for plan in plans),
        full_rate=sorted(plan.episode.episode_index for plan in plans if plan.detail == sampling.FULL),
    )


def _folder(release: Release, out: str | os.PathLike[str] | None) -> Path:
    if out is None:
        return default_folder(release.warehouse, release.dataset)
    if storage.is_remote(location := storage.absolute(out)):
        raise RobomindError(f"A report cannot be written to {location}. Name a folder on this machine, and copy it.")
    return Path(location)


def _named(release: Release, episodes: Sequence[ReleasedEpisode], wanted: Iterable[str | int]) -> list[ReleasedEpisode]:
    known = {str(episode.episode_index): episode for episode in episodes}
    known |= {episode.episode_key: episode for episode in episodes}
    try:
        return [known[str(name)] for name in wanted]
    except KeyError as error:
        raise RobomindError(
            f"{release.dataset} {release.name} has no episode {error}. Give an episode's index or its whole key, such "
            f"as {episodes[0].episode_index} or {episodes[0].episode_key!r}."
        ) from None


def _batches(jobs: Iterable[Job]) -> Iterator[list[Job]]:
    batch, pictures = [], 0
    for job in jobs:
        batch.append(job)
        pictures += len(job.plan.stops) * max(1, len(job.clips))
        if pictures >= PICTURES_PER_TASK:
            yield batch
            batch, pictures = [], 0
    if batch:
        yield batch


def _record(reader: ClipReader, folder: Path, jobs: Sequence[Job]) -> list[str]:
    return [recordings.record(job, reader, folder) for job in jobs]
