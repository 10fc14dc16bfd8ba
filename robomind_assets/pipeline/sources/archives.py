"""Replacing each archive in a listing by its episodes. One is read only if it has changed, or an episode is needed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from pydantic import ValidationError

from robomind_assets import formats, storage
from robomind_assets.execution.context import BuildContext, StoredEpisode
from robomind_assets.execution.engines import WorkerDied
from robomind_assets.formats.archive.labels import PackedLabels
from robomind_assets.formats.archive.members import FORMAT, Packed
from robomind_assets.lake.frames import Frames
from robomind_assets.lake.write.unpacked import Notes
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import digest
from robomind_assets.model.records import RawFile
from robomind_assets.pipeline.sources import describing
from robomind_assets.pipeline.sources.unpacking import Contents, Task, Unpacker, is_settled


def expand(
    build: BuildContext, listed: Sequence[RawFile], before: Sequence[RawFile], stored: Mapping[str, StoredEpisode]
) -> list[RawFile]:
    """The listing with members in place of archives. Those that had to be read come with their description.

    An archive with a fault keeps a row of its own, as a rejection. A member gives way to the file unpacked from it.
    """
    files = [raw for raw in listed if raw.format != FORMAT]
    if len(files) == len(listed):
        return files
    settings, table = build.dataset_settings, Frames.create(build.db, build.dataset_settings.vector_format).table
    copied = {
        key: episode
        for key, episode in stored.items()
        if not (episode.ledger.damaged or episode.ledger.linked_path or build.wants_recoded(episode))
    }
    digests = defaultdict(set)
    for episode in copied.values():
        digests[episode.row.signals_digest].add((episode.ledger.digest, episode.row.source_instruction))
    unpacker = Unpacker(
        table,
        build.db.dataset,
        build.settings.datasets | {build.db.dataset: settings},
        dict(digests),
        build.compact_settings,
    )
    settled: dict[str, str | None] = {
        raw.path: raw.fingerprint
        for raw in before
        if describing.is_described(raw, settings) and (raw.rejection or _is_stored(raw, copied))
    }
    settled |= dict.fromkeys(raw.path for raw in files)

    notes, sources = Notes(table), {raw.path: raw for raw in listed if raw.format == FORMAT}
    packed = {path: Packed.model_validate_json(raw.detail) for path, raw in sources.items()}
    contents = {path: _contents(notes, path) for path in sources}
    tasks = [_task(unpacker, packed[path], contents[path], settled) for path in sources]
    # The largest first, so that none is left to run alone at the end.
    unread = sorted(filter(None, tasks), key=lambda task: -sum(task.packed.archive.sizes))
    described: dict[tuple[str, str], RawFile] = {}
    build.engine.expect_sources([part for task in unread for part in task.packed.archive.parts])
    with build.progress.task("Reading archives", len(unread), "archives") as advance:
        for task, result in build.engine.map(unpacker, unread):
            path = task.packed.archive.path
            if isinstance(result, WorkerDied):
                contents[path] = task.before.but(fault=f"{path}: {describing.CRASHED}")
            else:
                contents[path] = result[0]
                described |= {(path, raw.path): raw for raw in result[1]}
                notes.write(_contents_name(path), result[0].model_dump_json().encode())
            advance(1)

    members: dict[str, RawFile] = {}
    for path, found in contents.items():
        for raw in _members(unpacker, packed[path], found):
            if (path, raw.path) in described or (is_settled(settled, raw) and settled[raw.path] is not None):
                raw = replace(described.get((path, raw.path), raw), packed_labels=raw.packed_labels)
                _refuse_clash(members.setdefault(raw.path, raw), raw)
        if fault := found.fault or _foreign_episodes(unpacker, packed[path], found):
            rejected = replace(sources[path], format="hdf5", detail="", rejection=fault)
            files.append(replace(rejected, reader_version=describing.reader_version(settings, described=False)))
    return sorted([*files, *members.values()], key=lambda raw: formats.natural_order(raw.name))


def _is_stored(raw: RawFile, copied: Mapping[str, StoredEpisode]) -> bool:
    episode = copied.get(raw.duplicate_of or raw.episode_key)
    if episode is None:
        return False
    return episode.ledger.digest == raw.content_digest or (
        episode.ledger.fingerprint == raw.fingerprint and episode.row.source_layout == raw.source_layout
    )


def _contents_name(archive: str) -> str:
    return f"{digest(archive)}.json"


def _contents(notes: Notes, archive: str) -> Contents:
    with suppress(FileNotFoundError, ValidationError):
        return Contents.model_validate_json(storage.read_bytes(f"{notes.folder}/{_contents_name(archive)}"))
    return Contents()


def _task(unpacker: Unpacker, packed: Packed, before: Contents, settled: Mapping[str, str | None]) -> Task | None:
    if before.fingerprint == packed.archive.fingerprint:
        files = [raw for entry in before.entries if (raw := unpacker.file_of(packed, entry))]
        if all(is_settled(settled, raw) for raw in files):
            return None
    folder = packed.archive.path.rpartition("/")[0] + "/"
    return Task(packed, before, {path: settled[path] for path in settled if path.startswith(folder)})


def _members(unpacker: Unpacker, packed: Packed, contents: Contents) -> list[RawFile]:
    labels = PackedLabels(dict(contents.sidecars))
    files = (unpacker.file_of(packed, entry) for entry in contents.entries)
    return [replace(raw, packed_labels=labels.of(raw.path)) for raw in files if raw]


def _foreign_episodes(unpacker: Unpacker, packed: Packed, contents: Contents) -> str | None:
    """Only an archive's start is looked at to find its dataset, so no other build would come across these."""
    others = [entry.name for entry in contents.entries if unpacker.file_of(packed, entry) is None]
    if not others:
        return None
    return (
        f"{packed.archive.path} also holds {len(others):,} episodes of another dataset, such as {others[0]}. "
        "Unpack those or, to have them in this one, name the archive in its `path`."
    )


def _refuse_clash(one: RawFile, other: RawFile) -> None:
    if one.fingerprint != other.fingerprint:
        raise RobomindError(
            f"{one.archive} and {other.archive} would unpack different files to {one.path}. "
            "Put each in a folder of its own."
        )
