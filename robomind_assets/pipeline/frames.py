"""Storing episodes' frames: staged in parallel, committed in steps by one coordinator."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from robomind_assets import formats
from robomind_assets.execution.context import BuildContext, StoredEpisode, is_current
from robomind_assets.execution.engines import WorkerDied, per_episode
from robomind_assets.lake import columns
from robomind_assets.lake.frames import Frames
from robomind_assets.lake.write import staging
from robomind_assets.lake.write.ledger import Committer
from robomind_assets.lake.write.unpacked import Notes, Unpacked
from robomind_assets.model.compaction import Compaction
from robomind_assets.model.errors import BadEpisode, UnreadableEpisode
from robomind_assets.model.layout import Episode, Layout
from robomind_assets.model.records import EpisodeRow, LedgerRow, RawFile
from robomind_assets.pipeline.compaction.episode import Compactor, NotEncodable
from robomind_assets.pipeline.compaction.stored import compact_stored
from robomind_assets.pipeline.derived.relink import relink
from robomind_assets.pipeline.episodes import attempt, describe_episodes
from robomind_assets.pipeline.sources.describing import CRASHED
from robomind_assets.pipeline.sources.refusals import cannot_copy
from robomind_assets.pipeline.sources.stored_copy import (
    StoredCopy,
    Survey,
    episodes_with_frames,
    stored_copies,
)
from robomind_assets.settings import DatasetSettings

# Small episodes share files, so that a table of many has few to sync, list and open.
GROUP_BYTES = 256 * 2**20
GROUP_ROWS = 8192
STAYS_COMPACT = (
    "It stays compact as it is, since only its source has the exact pictures. To change it, restore the source or "
    "give the folder that it is now in with --data."
)


@dataclass(frozen=True)
class Ingested:
    stored: int
    linked: int
    removed: int
    relinked: int
    rejected: dict[str, str]
    link: bool
    compact: bool
    compacted: int
    compacted_without_source: int
    left_as_stored: dict[str, str]


@dataclass(frozen=True)
class Job:
    """An episode to store. `entry` is what the ledger has for it, and `copy` the frames that this may replace.

    `plan` says how to compact it. With `recode`, the stored frames are compact, and are wanted in another form.
    """

    raw: RawFile
    row: EpisodeRow
    entry: LedgerRow | None = None
    copy: StoredCopy | None = None
    plan: Compaction | None = None
    recode: bool = False

    @property
    def stored_layout(self) -> Layout:
        return self.plan.stored_layout(self.row.streams) if self.plan else self.row.streams

    @property
    def is_repeat(self) -> bool:
        """Whether the source is the one that was stored, and is read again to repair or copy the frames."""
        return self.entry is not None and self.entry.stored and is_current(self.entry, self.row)

    def new_entry(self, link: bool) -> LedgerRow:
        return LedgerRow(self.row.episode_key, self.row.fingerprint, self.row.streams.storage_version, link=link)

    def rejected(self, error: BadEpisode, link: bool) -> LedgerRow:
        """Frames that are stored stay. A source that could not be read this time is tried again at the next build."""
        lasting = not isinstance(error, UnreadableEpisode)
        if self.entry and self.entry.stored:
            return replace(self.entry, refusal=str(error), refused=attempt(self.row) if lasting else "")
        entry = replace(self.new_entry(link), rejection=str(error))
        return entry if lasting else replace(entry, storage_version="")


@dataclass
class Staged:
    groups: list[staging.StagedGroup] = field(default_factory=list)
    without_new_frames: list[LedgerRow] = field(default_factory=list)


def store_frames(build: BuildContext) -> Ingested:
    rows = {row.episode_key: row for row in build.db.rows(EpisodeRow)}
    raw_files = {raw.episode_key: raw for raw in build.db.rows(RawFile)}
    frames = Frames.create(build.db, build.dataset_settings.vector_format)
    link, compact, stored, linked = build.in_force.row.link, build.in_force.row.compact, 0, 0
    with build.committer() as committer:
        removed = _remove_outdated(committer, rows)
        jobs = _jobs(build, committer, rows, raw_files)
        layouts = dict.fromkeys((job.stored_layout, link and not job.raw.archive) for job in jobs)
        frames = frames.with_columns(
            build.db, (column for layout in layouts for column in columns.of_layout(*layout, frames.vectors))
        )
        verb = "Compacting" if compact else "Linking" if link else "Copying"
        with build.progress.task(f"{verb} frames", len(jobs)) as advance:
            work = partial(_stage, frames, build.dataset_settings, link, build.asked_to_copy or compact)
            for batch, staged in per_episode(build.engine, work, _batches(jobs, build.engine.workers)):
                if isinstance(staged, WorkerDied):
                    staged = Staged([], [batch[0].rejected(UnreadableEpisode(CRASHED), link)])
                for message, entries in staged.groups:
                    committer.append(message, entries)
                    stored += len(entries)
                    linked += sum(bool(entry.linked_path) for entry in entries)
                committer.record(staged.without_new_frames)
                committer.commit_if_due()
                advance(len(batch))
    after = [committer.rows[job.row.episode_key] for job in jobs]
    if packed := [raw for raw in raw_files.values() if raw.archive]:
        unused = (raw for raw in packed if not (raw.rejection or raw.duplicate_of))
        fingerprints = {key: entry.fingerprint for key, entry in committer.rows.items() if entry.stored}
        Notes(frames.table).keep_only([raw for raw in unused if fingerprints.get(raw.episode_key) != raw.fingerprint])
    if any(job.entry and job.entry.stored for job in jobs):
        # Where a replacement failed, the stored copy's description comes back into force.
        describe_episodes(build, retry_unreadable=False)
    if build.asked_to_copy and (uncopied := [entry for entry in after if entry.linked_path]):
        raise cannot_copy(len(uncopied), uncopied[0].episode_key, str(uncopied[0].refusal))
    rejected = {key: entry.rejection for key, entry in committer.rows.items() if entry.rejection}
    relinked = relink(build, raw_files)
    compacted, unread = compact_stored(build)
    without_source = sum(not raw_files[key].present for key in compacted)
    left = _left_as_stored(build, unread)
    return Ingested(stored, linked, removed, relinked, rejected, link, compact, len(compacted), without_source, left)


def _left_as_stored(build: BuildContext, unread: dict[str, str]) -> dict[str, str]:
    """Why episodes are not in the form asked for. Whoever compacts may delete the sources, so no link may stay."""
    episodes = build.stored_episodes()
    linked = {
        episode.episode_key: unread.get(episode.episode_key) or episode.ledger.refusal or "Its source is gone."
        for episode in episodes
        if build.in_force.row.compact and episode.ledger.linked_path
    }
    if linked and build.compact_asked:
        raise cannot_copy(len(linked), *next(iter(linked.items())))
    outdated = {episode.episode_key: STAYS_COMPACT for episode in episodes if build.wants_recoded(episode)}
    return outdated | unread | linked


def _remove_outdated(committer: Committer, rows: dict[str, EpisodeRow]) -> int:
    """Drop the frames of pruned episodes, and the rejections of sources that have changed since."""
    outdated = [
        key
        for key, entry in committer.rows.items()
        if key not in rows or rows[key].pruned or not (entry.stored or rows[key].accepted)
    ]
    removed = sum(committer.rows[key].stored for key in outdated)
    for key in outdated:
        committer.remove(key)
    return removed


def _jobs(
    build: BuildContext, committer: Committer, rows: dict[str, EpisodeRow], raw_files: dict[str, RawFile]
) -> list[Job]:
    jobs = []
    for key, row in rows.items():
        raw, entry = raw_files.get(key), committer.rows.get(key)
        if raw is None or not row.accepted:
            continue
        # Pictures cannot be linked to in an archive. A compact dataset copies the video that it need not encode.
        plan = Compaction.plan(build.compact_settings, row.streams)
        copy_links = build.asked_to_copy or raw.archive or (build.compact_settings and plan is None)
        again = entry and raw.present and (entry.damaged or (copy_links and entry.linked_path))
        recode = bool(entry and entry.stored and build.wants_recoded(StoredEpisode(row, entry)))
        has_source = raw.present and raw.fingerprint == row.fingerprint and not raw.rejection
        if again or (recode and has_source) or entry is None or not is_current(entry, row):
            # Read the file that was described: if it has changed since, the source refuses it.
            described = replace(raw, fingerprint=row.fingerprint, frame_count=row.frame_count)
            jobs.append(Job(described, row, entry, plan=plan, recode=recode))
    replaced = episodes_with_frames((job.row for job in jobs), committer.rows)
    copies = stored_copies(build.db, replaced.values())
    return [replace(job, copy=copies.get(job.row.episode_key)) for job in jobs]


def _batches(jobs: list[Job], workers: int) -> Iterator[list[Job]]:
    alike = defaultdict(list)
    # An episode from an archive has its blob files already, and so is a group of its own.
    yield from ([job] for job in jobs if job.raw.archive)
    for job in (job for job in jobs if not job.raw.archive):
        forms = tuple((camera.linkable, camera.is_video) for camera in job.stored_layout.cameras)
        alike[job.row.streams.storage_version, forms].append(job)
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


def _stage(frames: Frames, settings: DatasetSettings, link: bool, copy_links: bool, batch: Sequence[Job]) -> Staged:
    staged = Staged()
    if batch[0].raw.archive:
        link, copy_links = False, True

    def on_error(job: Job, error: Exception) -> Job | None:
        if isinstance(error, NotEncodable) and job.plan:
            return replace(job, plan=job.plan.without(error.camera_key))
        if not isinstance(error, BadEpisode):
            raise error
        staged.without_new_frames.append(job.rejected(error, link))
        return None

    jobs = [job for job in batch if not _is_unchanged(job, settings, copy_links, staged)]
    staged.groups = staging.write_groups(frames, link, jobs, partial(_write, frames, settings, link), on_error)
    return staged


def _write(frames: Frames, settings: DatasetSettings, link: bool, writer: staging.GroupWriter, job: Job) -> LedgerRow:
    row, layout = job.row, job.row.streams

    def add(stored: Layout, episode: Episode) -> str:
        if job.copy:
            layout.recipe.apply(episode.signals)  # Frames are given up only for others that can be trained on.
        return writer.add(row.episode_index or 0, stored, row.frame_count, episode)

    entry = replace(job.new_entry(link), frame_count=row.frame_count)
    if job.raw.archive:
        unpacked, episode = _unpacked(frames, job)
        add(unpacked.stored_layout(layout), episode)
        digest = unpacked.raw.content_digest
        entry = replace(entry, compaction=unpacked.compaction, originals=unpacked.originals)
    else:
        with formats.source(job.raw.format).read(job.raw, layout, row.frame_count, settings) as episode:
            if job.plan:
                compactor = Compactor(job.plan, layout, episode.pictures, row.frame_count)
                add(compactor.layout, replace(episode, pictures=compactor.streams()))
                digest, entry = (
                    compactor.source_digest(episode),
                    compactor.recorded(entry, settings.quality.black_level),
                )
            else:
                digest = add(layout, episode)
    # A repair takes only a source with the very content that was stored: the source may be what is damaged.
    if job.is_repeat and job.copy and job.copy.episode.ledger.digest != digest and not _holds_copy(job, settings):
        raise BadEpisode("The source no longer holds what was stored.")
    linked = link and any(camera.linkable for camera in layout.cameras)
    return replace(entry, digest=digest, linked_path=job.raw.path if linked else None)


def _unpacked(frames: Frames, job: Job) -> tuple[Unpacked, Episode]:
    unpacked = Notes(frames.table).load(job.raw)
    if unpacked is None or unpacked.episode is None or unpacked.raw.source_layout != job.row.source_layout:
        raise UnreadableEpisode(f"What was taken from {job.raw.archive} has been removed since. Build again.")
    if unpacked.compaction and not unpacked.is_compacted_with(job.plan.settings if job.plan else None):
        raise UnreadableEpisode(f"{job.raw.archive} was read under other compact settings than these. Build again.")
    return unpacked, unpacked.episode


def _is_unchanged(job: Job, settings: DatasetSettings, copy_links: bool, staged: Staged) -> bool:
    """A file that was only touched, copied or downloaded again is read once more, but not stored twice."""
    if job.copy is None or job.recode:
        return False
    if (entry := job.copy.episode.ledger).damaged or (copy_links and entry.linked_path):
        return False
    alike = (entry.storage_version, entry.frame_count) == (job.row.streams.storage_version, job.row.frame_count)
    if same := alike and (job.raw.content_digest == entry.digest or _holds_copy(job, settings)):
        staged.without_new_frames.append(replace(entry, fingerprint=job.row.fingerprint, refusal=None, refused=""))
    return same


def _holds_copy(job: Job, settings: DatasetSettings) -> bool:
    survey = Survey.of(job.raw, job.row.streams, settings)
    return bool(survey and job.copy and job.copy.equals(survey))
