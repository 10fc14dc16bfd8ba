"""One pass through an archive, in a worker: each new episode is described, and its pictures are written for good."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace

from robomind_assets.execution.engines import extend_deadline
from robomind_assets.formats import hdf5
from robomind_assets.formats.archive import labels
from robomind_assets.formats.archive.members import Packed, as_file, member_path, spooled
from robomind_assets.lake.paimon import Table
from robomind_assets.lake.write import staging
from robomind_assets.lake.write.unpacked import Notes, Unpacked
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Frozen, Layout
from robomind_assets.model.records import RawFile
from robomind_assets.pipeline.sources import describing
from robomind_assets.settings import DatasetSettings
from robomind_assets.storage import archives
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


@dataclass
class Unpacker:
    """`stored` holds each stored episode's content digest and own instruction, by the digest of its signals."""

    frames: Table
    dataset: str
    datasets: Mapping[str, DatasetSettings]
    stored: Mapping[str, set[tuple[str, str | None]]]
    _found: list[Unpacked] = field(default_factory=list)

    def __call__(self, task: Task) -> tuple[Contents, list[RawFile]]:
        """The archive's contents, and the description of each episode that is not settled."""
        archive, notes, self._found = task.packed.archive, Notes(self.frames), []
        if task.before.fingerprint == archive.fingerprint:
            files = [self.file_of(task.packed, entry) for entry in task.before.entries]
            waiting = [self._waiting(task, raw) for raw in files if raw and not is_settled(task.settled, raw)]
            if all(waiting):
                return task.before, [each.raw for each in waiting if each]
        entries, texts, fault = [], [], None
        # Pictures are synced while the next member is inflated.
        with ThreadPoolExecutor(1) as saver:
            saved: list[Future[None]] = []
            try:
                with closing(archives.members(archive, self._settings.storage_options)) as members:
                    for member in members:
                        extend_deadline()
                        if task.packed.claim(member.name, self.datasets):
                            entry, unpacked = self._take(task, member)
                            entries.append(entry)
                            saved += [saver.submit(notes.save, unpacked)] if unpacked else []
                        elif text := self._sidecar(task, member):
                            texts.append(text)
            except (archives.Incomplete, archives.Damaged) as error:
                fault = error
            for each in saved:
                each.result()
        if isinstance(fault, archives.Damaged):
            for unpacked in self._found:
                notes.discard(unpacked)
            earlier = ((entry, self.file_of(task.packed, entry)) for entry in task.before.entries)
            kept = tuple(entry for entry, raw in earlier if raw and is_settled(task.settled, raw))
            return task.before.but(fingerprint=archive.fingerprint, entries=kept, fault=str(fault)), []
        contents = Contents(fingerprint=archive.fingerprint, entries=tuple(entries), sidecars=tuple(texts))
        return contents.but(fault=fault and str(fault)), [each.raw for each in self._found]

    def file_of(self, packed: Packed, entry: Entry) -> RawFile | None:
        """None for a member of another dataset."""
        dataset, key = packed.claim(entry.name, self.datasets) or (None, "")
        raw = replace(
            as_file(packed.archive, entry.name, entry.size, entry.mtime_ns, key), fingerprint=entry.fingerprint
        )
        return raw if dataset == self.dataset else None

    @property
    def _settings(self) -> DatasetSettings:
        return self.datasets[self.dataset]

    def _waiting(self, task: Task, raw: RawFile) -> Unpacked | None:
        """What an earlier build took from this very archive, and did not get to commit."""
        found = Notes(self.frames).load(raw)
        if found is None or found.archive_fingerprint != task.packed.archive.fingerprint:
            return None
        is_whole = found.episode or found.raw.rejection or self._is_stored(found.raw)
        return found if is_whole and describing.is_described(found.raw, self._settings) else None

    def _is_stored(self, raw: RawFile) -> bool:
        return (raw.content_digest, raw.source_instruction) in self.stored.get(raw.signals_digest, ())

    def _take(self, task: Task, member: Member) -> tuple[Entry, Unpacked | None]:
        """The member's entry, and what is to be saved of it."""
        archive, plain = task.packed.archive, f"{member.size}:{member.mtime_ns}"
        same = (old for old in task.before.entries if old.name == member.name and old.fingerprint.startswith(plain))
        entry = next(same, Entry(name=member.name, size=member.size, mtime_ns=member.mtime_ns, fingerprint=plain))
        if (raw := self.file_of(task.packed, entry)) is None:
            return entry, None
        # No checksum covered what an incomplete download gave, so it is compared with what the archive holds now.
        unchecked = task.before.fault and task.before.fingerprint != archive.fingerprint and entry.checksum is not None
        if not unchecked and is_settled(task.settled, raw):
            return entry, None
        if waiting := self._waiting(task, raw):
            self._note(waiting)
            return entry.but(checksum=waiting.checksum), None
        try:
            with spooled(archive, member, raw) as checksum:
                if entry.checksum not in (None, checksum):
                    raw = replace(raw, fingerprint=f"{plain}:{checksum}")
                entry = entry.but(fingerprint=raw.fingerprint, checksum=checksum)
                if is_settled(task.settled, raw):
                    return entry, None
                unpacked = self._unpack(
                    Unpacked(describing.describe(self._settings, raw), archive.fingerprint, checksum)
                )
        except archives.DamagedMember as error:
            unpacked = Unpacked(describing.rejected(raw, error, self._settings), archive.fingerprint, 0)
        self._note(unpacked)
        return entry, unpacked

    def _note(self, unpacked: Unpacked) -> None:
        """Without its signals, so that memory does not grow with the archive."""
        episode = unpacked.episode and replace(unpacked.episode, signals={}, arrays={})
        self._found.append(replace(unpacked, episode=episode))

    def _unpack(self, unpacked: Unpacked) -> Unpacked:
        raw = unpacked.raw
        if raw.rejection:
            return unpacked
        layout = Layout.parse(raw.source_layout)
        try:
            if raw.signals_digest in self.stored:
                with hdf5.read(raw, layout, raw.frame_count, self._settings) as episode:
                    digest = staging.content_digest(layout, episode, staging.survey(layout, episode), link=False)
                if self._is_stored(raw := replace(raw, content_digest=digest)):
                    return replace(unpacked, raw=raw)
            with hdf5.read(raw, layout, raw.frame_count, self._settings) as episode:
                episode, digest = staging.copy_ahead(self.frames, layout, episode)
        except BadEpisode as error:
            return replace(unpacked, raw=describing.rejected(raw, error, self._settings))
        return replace(unpacked, raw=replace(raw, content_digest=digest), episode=episode)

    def _sidecar(self, task: Task, member: Member) -> tuple[str, str] | None:
        path = member_path(task.packed.archive, member.name)
        if path is None or not labels.is_sidecar(path) or member.size > MAX_SIDECAR_BYTES:
            return None
        content = bytearray()
        archives.copy(task.packed.archive, member, content.extend)
        return path, labels.decoded(bytes(content), f"{member.name} in {task.packed.archive.path}")


def is_settled(settled: Mapping[str, str | None], raw: RawFile) -> bool:
    return raw.path in settled and settled[raw.path] in (None, raw.fingerprint)
