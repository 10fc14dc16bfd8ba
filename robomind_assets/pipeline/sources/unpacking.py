"""One pass through an archive, in a worker: each new episode is described, and its pictures are written for good."""

import tempfile
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import IO

from robomind_assets.execution.engines import extend_deadline
from robomind_assets.formats import hdf5
from robomind_assets.formats.archive import labels
from robomind_assets.formats.archive.members import Packed, as_file, member_path, spool
from robomind_assets.formats.base import Description
from robomind_assets.lake.paimon import Table
from robomind_assets.lake.write import staging
from robomind_assets.lake.write.unpacked import Notes, Unpacked
from robomind_assets.model.compaction import Compaction, CompactSettings
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Frozen, Layout
from robomind_assets.model.records import RawFile
from robomind_assets.pipeline.compaction.episode import Compactor, NotEncodable
from robomind_assets.pipeline.sources import describing
from robomind_assets.settings import DatasetSettings
from robomind_assets.storage import archives, transfers
from robomind_assets.storage.archives import Member

MAX_SIDECAR_BYTES = 16 * 2**20


class Entry(Frozen):
    """An episode in an archive. `checksum` is known if it has been read."""

    name: str
    size: int
    mtime_ns: int
    fingerprint: str
    checksum: int | None = None


class Contents(Frozen):
    """What a pass found. With a `fault`, it did not reach the archive's checksum."""

    fingerprint: str = ""
    entries: tuple[Entry, ...] = ()
    sidecars: tuple[tuple[str, str], ...] = ()
    fault: str | None = None


@dataclass(frozen=True)
class Task:
    """`settled` are the fingerprints, by path, of the members that need not be read; None stands for any."""

    packed: Packed
    before: Contents
    settled: Mapping[str, str | None]


@dataclass(frozen=True)
class Unpacker:
    """`stored` holds each stored episode's content digest and own instruction, by the digest of its signals."""

    frames: Table
    dataset: str
    datasets: Mapping[str, DatasetSettings]
    stored: Mapping[str, set[tuple[str, str | None]]]
    compact: CompactSettings | None = None

    def __call__(self, task: Task) -> tuple[Contents, list[RawFile]]:
        """The archive's contents, and the description of each episode that is not settled."""
        archive = task.packed.archive
        if task.before.fingerprint == archive.fingerprint:
            files = [self.file_of(task.packed, entry) for entry in task.before.entries]
            waiting = [self.waiting(task, raw) for raw in files if raw and not is_settled(task.settled, raw)]
            if all(waiting):
                return task.before, [unpacked.raw for unpacked in waiting if unpacked]
        with ExitStack() as stack:
            reading, fault = _Pass(self, task, stack), None
            try:
                reading.run()
            except (archives.Incomplete, archives.Damaged) as error:
                fault = error
            found = reading.results()
        if isinstance(fault, archives.Damaged):
            for unpacked in found:
                Notes(self.frames).discard(unpacked)
            earlier = ((entry, self.file_of(task.packed, entry)) for entry in task.before.entries)
            kept = tuple(entry for entry, raw in earlier if raw and is_settled(task.settled, raw))
            return task.before.but(fingerprint=archive.fingerprint, entries=kept, fault=str(fault)), []
        contents = Contents(
            fingerprint=archive.fingerprint,
            entries=tuple(reading.entries.values()),
            sidecars=tuple(reading.sidecars.items()),
            fault=str(fault) if fault else None,
        )
        return contents, [unpacked.raw for unpacked in found]

    def file_of(self, packed: Packed, entry: Entry) -> RawFile | None:
        """None for a member of another dataset."""
        dataset, key = packed.claim(entry.name, self.datasets) or (None, "")
        raw = replace(
            as_file(packed.archive, entry.name, entry.size, entry.mtime_ns, key), fingerprint=entry.fingerprint
        )
        return raw if dataset == self.dataset else None

    @property
    def settings(self) -> DatasetSettings:
        return self.datasets[self.dataset]

    def waiting(self, task: Task, raw: RawFile) -> Unpacked | None:
        """What an earlier build took from this very archive, and did not get to commit."""
        found = Notes(self.frames).load(raw)
        if found is None or found.archive_fingerprint != task.packed.archive.fingerprint:
            return None
        if found.episode and not found.is_compacted_with(plan.settings if (plan := self._plan(found.raw)) else None):
            return None
        is_whole = found.episode or found.raw.rejection or self._is_stored(found.raw)
        return _without_signals(found) if is_whole and describing.is_described(found.raw, self.settings) else None

    def unpack(self, member: Unpacked) -> Unpacked:
        """Describe a member that a file stands in for and, unless it is rejected or stored, write its pictures."""
        raw = describing.describe(self.settings, member.raw)
        if raw.rejection:
            return replace(member, raw=raw)
        layout = Layout.parse(raw.source_layout)
        try:
            if raw.signals_digest in self.stored:
                with hdf5.read(raw, layout, raw.frame_count, self.settings) as episode:
                    digest = staging.content_digest(layout, episode, staging.survey(layout, episode), link=False)
                if self._is_stored(raw := replace(raw, content_digest=digest)):
                    return replace(member, raw=raw)
            return self._written(replace(member, raw=raw), self._plan(raw))
        except BadEpisode as error:
            return replace(member, raw=describing.rejected(raw, error, self.settings))

    def _written(self, member: Unpacked, plan: Compaction | None) -> Unpacked:
        raw = member.raw
        layout = self._interpreted(raw) if plan else Layout.parse(raw.source_layout)
        with hdf5.read(raw, layout, raw.frame_count, self.settings) as source:
            if plan is None:
                episode, digest = staging.copy_ahead(self.frames, layout, source)
                return replace(member, raw=replace(raw, content_digest=digest), episode=episode)
            compactor = Compactor(plan, layout, source.pictures, raw.frame_count)
            compact = replace(source, pictures=compactor.streams())
            try:
                episode, _ = staging.copy_ahead(self.frames, compactor.layout, compact)
            except NotEncodable as error:
                return self._written(member, plan.without(error.camera_key))
            raw = replace(raw, content_digest=compactor.source_digest(source))
        originals = compactor.originals(self.settings.quality.black_level)
        return replace(member, raw=raw, episode=episode, compaction=plan.text, originals=originals.text)

    def _plan(self, raw: RawFile) -> Compaction | None:
        return Compaction.plan(self.compact, self._interpreted(raw)) if self.compact else None

    def _interpreted(self, raw: RawFile) -> Layout:
        """With the colour order of the settings. If they do not fit the episode, `episodes` will say so."""
        found = Description(Layout.parse(raw.source_layout), raw.frame_count, raw.source_fps)
        with suppress(BadEpisode):
            found = hdf5.interpret(found, self.settings)
        return found.layout

    def _is_stored(self, raw: RawFile) -> bool:
        return (raw.content_digest, raw.source_instruction) in self.stored.get(raw.signals_digest, ())


class _Pass:
    """While one member is inflated, a second thread copies the pictures of the last, and a third syncs them."""

    def __init__(self, unpacker: Unpacker, task: Task, stack: ExitStack) -> None:
        self._unpacker, self._task, self._archive = unpacker, task, task.packed.archive
        self._notes = Notes(unpacker.frames)
        self._earlier = {entry.name: entry for entry in task.before.entries}
        # Left in reverse: the copier hands work to the saver, and reads the temporary files.
        self._spools = deque(stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))  # noqa: SIM115
        self._saver, self._copier = (stack.enter_context(ThreadPoolExecutor(1)) for _ in range(2))
        self._copying: Future[None] | None = None
        self._saving: Future[None] | None = None
        self._found: dict[str, Unpacked] = {}
        # Of two members with one name the later counts, as it does when they are unpacked.
        self.entries: dict[str, Entry] = {}
        self.sidecars: dict[str, str] = {}

    def run(self) -> None:
        with closing(archives.members(self._archive, self._unpacker.settings.storage_options)) as members:
            for member in members:
                extend_deadline()
                path = member_path(self._archive, member.name)
                if path and self._task.packed.claim(member.name, self._unpacker.datasets):
                    self.entries[path] = self._take(member)
                elif path and labels.is_sidecar(path) and member.size <= MAX_SIDECAR_BYTES:
                    archives.copy(self._archive, member, (content := bytearray()).extend)
                    self.sidecars[path] = labels.decoded(bytes(content), f"{member.name} in {self._archive.path}")

    def results(self) -> list[Unpacked]:
        """What was taken, once it is saved."""
        _wait(self._copying)
        _wait(self._saving)
        current = {(path, entry.fingerprint) for path, entry in self.entries.items()}
        return [found for found in self._found.values() if (found.raw.path, found.raw.fingerprint) in current]

    def _take(self, member: Member) -> Entry:
        task, plain = self._task, f"{member.size}:{member.mtime_ns}"
        entry = self._earlier.get(member.name)
        if entry is None or (entry.size, entry.mtime_ns) != (member.size, member.mtime_ns):
            entry = Entry(name=member.name, size=member.size, mtime_ns=member.mtime_ns, fingerprint=plain)
        if (raw := self._unpacker.file_of(task.packed, entry)) is None:
            return entry
        # No checksum covered what an incomplete download gave, so it is compared with what the archive holds now.
        is_other_download = task.before.fault and task.before.fingerprint != self._archive.fingerprint
        if is_settled(task.settled, raw) and not (is_other_download and entry.checksum is not None):
            return entry
        if waiting := self._unpacker.waiting(task, raw):
            self._found[self._notes.name(raw)] = waiting
            return entry.but(checksum=waiting.checksum)
        try:
            checksum = spool(self._archive, member, self._spools[0])
        except archives.DamagedMember as error:
            rejected = describing.rejected(raw, error, self._unpacker.settings)
            self._hand_over(partial(self._save, Unpacked(rejected, self._archive.fingerprint, 0)))
            return entry
        if entry.checksum not in (None, checksum):
            raw = replace(raw, fingerprint=f"{plain}:{checksum}")
        if not is_settled(task.settled, raw):
            self._hand_over(partial(self._copy, raw, checksum, self._spools[0]))
        return entry.but(fingerprint=raw.fingerprint, checksum=checksum)

    def _hand_over(self, work: Callable[[], None]) -> None:
        """Once the copier is free, so is the other temporary file."""
        _wait(self._copying)
        self._copying = self._copier.submit(work)
        self._spools.rotate()

    def _copy(self, raw: RawFile, checksum: int, spooled: IO[bytes]) -> None:
        with transfers.standing_in(raw.path, spooled):
            unpacked = self._unpacker.unpack(Unpacked(raw, self._archive.fingerprint, checksum))
        self._save(unpacked)

    def _save(self, unpacked: Unpacked) -> None:
        self._found[self._notes.name(unpacked.raw)] = _without_signals(unpacked)
        _wait(self._saving)
        self._saving = self._saver.submit(self._notes.save, unpacked)


def _wait(work: Future[None] | None) -> None:
    if work:
        work.result()


def _without_signals(unpacked: Unpacked) -> Unpacked:
    """So that memory does not grow with the archive."""
    return replace(unpacked, episode=unpacked.episode and replace(unpacked.episode, signals={}, arrays={}))


def is_settled(settled: Mapping[str, str | None], raw: RawFile) -> bool:
    return raw.path in settled and settled[raw.path] in (None, raw.fingerprint)
