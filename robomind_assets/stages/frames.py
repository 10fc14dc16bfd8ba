"""Storing episodes' frames: staged in parallel, committed in steps by one coordinator."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial

from robomind_assets import sources
from robomind_assets.errors import BadEpisode, UnreadableEpisode
from robomind_assets.lake import columns, database, staging
from robomind_assets.lake.frames import Frames
from robomind_assets.lake.internals import CommitMessage
from robomind_assets.lake.ledger import Committer
from robomind_assets.layout import Episode
from robomind_assets.records import EpisodeRow, LedgerRow, RawFile
from robomind_assets.settings import DatasetSettings
from robomind_assets.stages.engines import WorkerDied, per_episode
from robomind_assets.stages.episodes import CRASHED
from robomind_assets.stages.relink import relink
from robomind_assets.stages.run import Run, is_current

# Small episodes share files, so that a table of many has few to sync, list and open.
GROUP_BYTES = 256 * 2**20
GROUP_ROWS = 8192


@dataclass(frozen=True)
class Ingested:
    stored: int
    removed: int
    relinked: int
    rejected: dict[str, str]
    link: bool


@dataclass(frozen=True)
class Job:
    """An episode to store. `twin` is its stored copy, if that may turn out to have the same content.

    `damaged` is the copy to repair. Only a source with its very content replaces it: the source may be what is damaged.
    """

    raw: RawFile
    row: EpisodeRow
    twin: LedgerRow | None = None
    damaged: LedgerRow | None = None

    def open(self, settings: DatasetSettings) -> AbstractContextManager[Episode]:
        return sources.source(self.raw.format).read(self.raw, self.row.streams, self.row.frame_count, settings)

    def digest(self, settings: DatasetSettings, link: bool) -> str:
        with self.open(settings) as episode:
            return staging.content_digest(self.row.streams, episode, link)

    def entry(self, link: bool) -> LedgerRow:
        return LedgerRow(self.row.episode_key, self.row.fingerprint, self.row.streams.storage_version, link=link)

    def rejected(self, error: BadEpisode, link: bool) -> LedgerRow:
        if self.damaged:
            return self.damaged
        entry = replace(self.entry(link), rejection=str(error))
        return replace(entry, storage_version="") if isinstance(error, UnreadableEpisode) else entry


@dataclass
class Staged:
    groups: list[tuple[CommitMessage, list[LedgerRow]]] = field(default_factory=list)
    without_new_frames: list[LedgerRow] = field(default_factory=list)


def store_frames(run: Run) -> Ingested:
    rows = {row.episode_key: row for row in run.db.rows(EpisodeRow)}
    raw_files = {raw.episode_key: raw for raw in run.db.rows(RawFile)}
    frames = Frames.create(run.db, run.dataset.vector_format)
    stored = 0
    with run.committer() as committer:
        asked = run.dataset.link if run.settings.link is None else run.settings.link
        link = _usual_mode(committer) if asked is None else asked
        removed = _remove_outdated(committer, rows)
        jobs = list(_jobs(committer, rows, raw_files, copy_links=asked is False))
        layouts = dict.fromkeys(job.row.streams for job in jobs)
        frames = frames.with_columns(
            run.db, (each for layout in layouts for each in columns.of_layout(layout, link, frames.vectors))
        )
        with run.progress.task("Linking frames" if link else "Copying frames", len(jobs)) as advance:
            work = partial(_stage, frames, run.dataset, link)
            for batch, staged in per_episode(run.engine, work, _batches(jobs, run.engine.workers)):
                if isinstance(staged, WorkerDied):
                    staged = Staged([], [batch[0].rejected(UnreadableEpisode(CRASHED), link)])
                for message, entries in staged.groups:
                    committer.append(message, entries)
                    stored += len(entries)
                committer.record(staged.without_new_frames)
                committer.commit_if_due()
                advance(len(batch))
    rejected = {key: entry.rejection for key, entry in committer.rows.items() if entry.rejection}
    return Ingested(stored, removed, relink(run, raw_files), rejected, link)


def _usual_mode(committer: Committer) -> bool:
    """Left unsaid, the mode is that of the latest episode: forgetting --link must not copy terabytes."""
    latest = max(committer.rows.values(), key=lambda entry: entry.first_row_id, default=None)
    return bool(latest and latest.link)


def _remove_outdated(committer: Committer, rows: dict[str, EpisodeRow]) -> int:
    """Drop frames that are pruned, or whose source turned bad. One refused only by today's settings keeps them."""
    outdated = [
        key
        for key, entry in committer.rows.items()
        if key not in rows or (not rows[key].accepted and rows[key].fingerprint != entry.fingerprint)
    ]
    removed = sum(committer.rows[key].stored for key in outdated)
    for key in outdated:
        committer.remove(key)
    return removed


def _jobs(
    committer: Committer, rows: dict[str, EpisodeRow], raw_files: dict[str, RawFile], copy_links: bool
) -> Iterator[Job]:
    for key, row in rows.items():
        raw, entry = raw_files.get(key), committer.rows.get(key)
        if raw is None or not row.accepted:
            continue
        # Read the file that was described: if it has changed since, the source refuses it.
        raw = replace(raw, fingerprint=row.fingerprint)
        if entry and raw.present and (entry.damaged or (copy_links and entry.linked_path)):
            yield Job(raw, row, damaged=entry if entry.damaged and is_current(entry, row) else None)
        elif entry is None or not is_current(entry, row):
            alike = (
                entry
                and entry.stored
                and (entry.storage_version, entry.frame_count) == (row.streams.storage_version, row.frame_count)
            )
            yield Job(raw, row, entry if alike else None)


def _batches(jobs: list[Job], workers: int) -> Iterator[list[Job]]:
    alike = defaultdict(list)
    for job in jobs:
        alike[job.row.streams.storage_version, tuple(each.linkable for each in job.row.streams.cameras)].append(job)
    most_bytes = min(GROUP_BYTES, max(GROUP_BYTES // 16, sum(job.raw.size_bytes for job in jobs) // (2 * workers)))
    for similar in alike.values():
        batch: list[Job] = []
        size = rows = 0
        for job in similar:
            size, rows = size + job.raw.size_bytes, rows + job.row.frame_count
            if batch and (size > most_bytes or rows > GROUP_ROWS):
                yield batch
                batch, size, rows = [], job.raw.size_bytes, job.row.frame_count
            batch.append(job)
        yield batch


def _stage(frames: Frames, settings: DatasetSettings, link: bool, batch: Sequence[Job]) -> Staged:
    """Write a batch as one group. A bad episode spoils the files so far, so those before it are written again."""
    staged = Staged()
    parts = [[job for job in batch if not _is_unchanged(job, settings, link, staged)]]
    try:
        while parts:
            jobs, entries = parts.pop(0), []
            if not jobs:
                continue
            try:
                with staging.new_group(frames, link) as writer:
                    for job in jobs:
                        entries.append(_write(writer, job, settings, link))
                    staged.groups.append((writer.finish(), entries))
            except BadEpisode as error:
                bad = len(entries)
                staged.without_new_frames.append(jobs[bad].rejected(error, link))
                parts += jobs[:bad], jobs[bad + 1 :]
    except BaseException:
        database.discard(frames.table, (message for message, _ in staged.groups))
        raise
    return staged


def _write(writer: staging.GroupWriter, job: Job, settings: DatasetSettings, link: bool) -> LedgerRow:
    row = job.row
    with job.open(settings) as episode:
        digest = writer.add(row.episode_index or 0, row.streams, row.frame_count, episode)
    # The digest of video depends on the mode.
    if (old := job.damaged) and old.digest != (digest if old.link == link else job.digest(settings, old.link)):
        raise BadEpisode("The source no longer holds what was stored.")
    linked = link and any(camera.linkable for camera in row.streams.cameras)
    return replace(
        job.entry(link), frame_count=row.frame_count, digest=digest, linked_path=job.raw.path if linked else None
    )


def _is_unchanged(job: Job, settings: DatasetSettings, link: bool, staged: Staged) -> bool:
    """A file that was only touched, copied or downloaded again is read once more, but not stored twice."""
    if job.twin is None:
        return False
    try:
        same = job.digest(settings, job.twin.link) == job.twin.digest
    except BadEpisode:
        return False
    if same:
        staged.without_new_frames.append(replace(job.twin, fingerprint=job.row.fingerprint))
    return same
