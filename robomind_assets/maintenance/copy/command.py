"""Copying a release: its frames first, in steps that a second run goes on from, and then its records."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from robomind_assets import storage
from robomind_assets.dataset import filters
from robomind_assets.dataset.parts import choose_part
from robomind_assets.dataset.reader import ReleaseReader
from robomind_assets.execution.context import BuildContext, open_build
from robomind_assets.execution.progress import Progress
from robomind_assets.lake import paths
from robomind_assets.lake.frames import Frames
from robomind_assets.lake.read.release import Release
from robomind_assets.lake.write import copying, ledger, publishing
from robomind_assets.maintenance.copy import records
from robomind_assets.media.clips import ClipReader
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.records import LedgerRow, RawFile, RejectedEpisode, ReleasedEpisode, StatisticsRow
from robomind_assets.pipeline import train_statistics
from robomind_assets.pipeline.curation.statistics_version import version_of_statistics
from robomind_assets.settings import Settings


@dataclass(frozen=True)
class Copied:
    """`release` is the one that was copied. In its new warehouse it is v1."""

    dataset: str
    release: str
    warehouse: str
    episodes: int
    frames: int


def copy_release(
    settings: Settings,
    release: Release,
    to: str | os.PathLike[str],
    where: filters.Where | None = None,
    fraction: float | None = None,
    progress: Progress | None = None,
) -> Copied:
    """With `where` or `fraction`, the copy holds those episodes only, and statistics of its own."""
    episodes, whole = release.rows(), where is None and fraction is None
    if not whole:
        chosen = choose_part(ReleaseReader(release).episodes(), where, fraction)
        episodes = [episode for episode, wanted in zip(episodes, chosen, strict=True) if wanted]
    rejected = release.records(RejectedEpisode) if whole else []
    warehouse = storage.absolute(to)
    reader = ClipReader(settings.dataset(release.dataset).storage_options, release.relinked)
    _refuse_published(warehouse, release.dataset)
    with open_build(settings.model_copy(update={"warehouse": warehouse}), release.dataset, progress) as build:
        _refuse_published(warehouse, release.dataset)  # Another copy may have held the lock.
        if any(raw.present for raw in build.db.rows(RawFile)):
            raise RobomindError(f"{warehouse} holds an unfinished build of {release.dataset}. Copy to another folder.")
        _copy_frames(build, release, episodes, reader)
        entries = ledger.read(build.db)
        episodes = [
            replace(episode, first_row_id=entries[episode.episode_key].first_row_id, linked_path=None)
            for episode in episodes
        ]
        records.copy_records(release, episodes, build.db)
        version = _store_statistics(build, episodes)
        copy, _ = publishing.publish(
            build.db, episodes, rejected, release.record.cameras, version, release.record.rules
        )
    return Copied(release.dataset, release.name, warehouse, copy.episode_count, copy.frame_count)


def _refuse_published(warehouse: str, dataset: str) -> None:
    if paths.release_names(warehouse, dataset):
        raise RobomindError(
            f"{warehouse} already holds {dataset}, which a copy never replaces. Copy to another folder."
        )


def _copy_frames(build: BuildContext, release: Release, episodes: list[ReleasedEpisode], reader: ClipReader) -> None:
    wanted = records.ledger_entries(release, episodes)
    frames = Frames.create(build.db, "vortex" if Frames.open(release.database, release.name).vectors else None)
    with build.committer() as committer:
        for key in _outdated(committer.rows, wanted):
            committer.remove(key)
        groups = release.groups([episode for episode in episodes if episode.episode_key not in committer.rows])
        frames = frames.with_columns(build.db, (column for group in groups for column in copying.columns_needed(group)))
        for group, message in build.map_groups("Copying frames", partial(copying.copy_group, frames, reader), groups):
            committer.append(message, [wanted[episode.episode_key] for episode in group.episodes])
            committer.commit_if_due()


def _outdated(stored: Mapping[str, LedgerRow], wanted: Mapping[str, LedgerRow]) -> list[str]:
    """What an interrupted copy of another release, or of another part, left behind."""
    return [key for key, entry in stored.items() if replace(entry, first_row_id=-1) != wanted.get(key)]


def _store_statistics(build: BuildContext, episodes: Sequence[ReleasedEpisode]) -> str:
    train = [episode for episode in episodes if episode.default and episode.split == "train"]
    version = version_of_statistics(train)
    (rows,) = train_statistics.compute(build, [(version, Frames.open(build.db).groups(train))])
    build.db.replace(StatisticsRow, rows)
    return version
