"""Finding a dataset's sources, opening those that are new or changed, and telling which episode each one holds.

Everything that can refuse a build is checked here, before the first table is written.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow.fs as pafs

from robomind_assets import formats, storage
from robomind_assets.execution import stored_settings
from robomind_assets.execution.context import BuildContext
from robomind_assets.formats.locations import hub_repository, is_found_under, is_under, overlapping, place
from robomind_assets.lake.write import ledger
from robomind_assets.model.records import EpisodeRow, RawFile
from robomind_assets.pipeline.curation.rules import matching_keys
from robomind_assets.pipeline.sources import archives, describing, refusals
from robomind_assets.pipeline.sources.recognition import known_episodes, recognise
from robomind_assets.pipeline.sources.stored_copy import episodes_with_frames
from robomind_assets.pipeline.sources.upgrade import upgraded
from robomind_assets.storage import patterns
from robomind_assets.storage.archives import NAME as ARCHIVE

# The fields of `RawFile` that a listing gives, with no file opened.
LISTED = ("name", "path", "size_bytes", "detail", "present", "archive", "packed_labels")
OVERWRITTEN = "Its pictures were linked, and its source now holds other episodes. Restore the source, or use --prune."


@dataclass(frozen=True)
class Listed:
    """`duplicates` maps each second copy of a recording, by its name, to the key of its episode."""

    files: int
    size_bytes: int
    opened: int
    moved: int
    missing: int
    pruned: int
    duplicates: dict[str, str]
    settings_changed: list[str]

    @property
    def rows(self) -> int:
        return self.files + self.missing


def list_raw_files(build: BuildContext) -> Listed:
    """Record what is there now. A stored episode whose source is gone keeps its row, unless the user prunes."""
    rows = {row.episode_key: row for row in build.db.rows(EpisodeRow)}
    entries = ledger.read(build.db)
    stored = episodes_with_frames(rows.values(), entries)
    with_frames = {key for key, entry in entries.items() if entry.stored}
    before = upgraded(build, build.db.rows(RawFile), rows, stored)
    folders = _folders(build)
    named = _list(build, folders, before)
    refusals.check_settings(build, named, rows)
    named = archives.expand(build, named, before, stored)
    # A source may name episodes whose files are gone. Those already stored count as gone, and the others as rejected.
    stored_places = {place(raw) for raw in before if raw.episode_key in with_frames}
    listed = [raw for raw in named if raw.present or place(raw) not in stored_places]
    unlisted = _present_elsewhere(build, before, named, folders)
    files, opened = _described(build, [*listed, *unlisted], before)
    files, unlisted = files[: len(listed)], files[len(listed) :]

    known = {raw.episode_key: raw for raw in [*before, *unlisted] if raw.duplicate_of is None}
    files = recognise(build, files, known_episodes(known, rows, stored))
    keys, elsewhere = {raw.episode_key for raw in files}, {raw.episode_key for raw in unlisted}
    kept = [raw for key, raw in known.items() if key not in keys and key in elsewhere]
    # Of a source that is gone and was never stored, there is nothing to keep.
    unseen = with_frames - keys - elsewhere
    gone = _gone([raw for key, raw in known.items() if key in unseen], named)
    pruned = _to_prune(build, gone, named, folders)
    gone = [raw for raw in gone if raw.episode_key not in pruned]
    after = sorted([*files, *kept, *gone], key=lambda raw: formats.natural_order(raw.episode_key))

    changed = []
    if after or before:
        refusals.check_sources(build, before, files, after, stored)
        changed = stored_settings.remember(
            build.db, build.in_force, _in_use([*build.in_force.row.folders, *folders], after, build)
        )
        build.db.replace(RawFile, after)
    return Listed(
        files=len(files) + len(kept),
        size_bytes=sum(raw.size_bytes for raw in [*files, *kept]),
        opened=opened,
        moved=sum(place(known[raw.episode_key]) != place(raw) for raw in files if raw.episode_key in known),
        missing=len(gone),
        pruned=len(pruned),
        duplicates={raw.name: raw.duplicate_of for raw in files if raw.duplicate_of},
        settings_changed=changed,
    )


def _folders(build: BuildContext) -> list[str]:
    """The dataset's `path`, else the data folder, else the folders that it was last built from."""
    placed, data = list(build.dataset_settings.path), build.settings.data
    if data and not (placed and not build.in_force.recalled):
        return [data, *overlapping(placed, data)]
    return placed or build.in_force.row.folders


def _list(build: BuildContext, folders: list[str], before: Sequence[RawFile]) -> list[RawFile]:
    """Copied sources may all be deleted, and the dataset still curated. But an unmounted disk must prune nothing."""
    may_be_gone = bool(before) and build.settings.prune is not True

    def is_gone(folder: str) -> bool:
        had_sources = not hub_repository(folder) and any(is_found_under(raw, [folder]) for raw in before)
        return had_sources and not patterns.expand(folder, build.dataset_settings.storage_options)

    try:
        there = [folder for folder in folders if not (may_be_gone and is_gone(folder))]
        return formats.raw_files(
            build.settings.with_datasets({build.db.dataset: build.dataset_settings}), build.db.dataset, there
        )
    except formats.NoSources:
        if may_be_gone:
            return []
        raise


def _present_elsewhere(
    build: BuildContext, before: list[RawFile], listed: list[RawFile], folders: list[str]
) -> list[RawFile]:
    """A build of one task's folder does not list the other tasks, whose sources are still there."""
    if build.dataset_settings.path and not build.in_force.recalled:
        return []
    paths = {raw.path for raw in listed}
    outside = [
        raw
        for raw in before
        if raw.present and raw.duplicate_of is None and raw.path not in paths and not is_found_under(raw, folders)
        if not raw.archive or describing.is_described(raw, build.dataset_settings)
    ]
    files = list({raw.archive or raw.path for raw in outside})
    found = storage.infos(files, build.dataset_settings.storage_options)
    there = {path for path, file in zip(files, found, strict=True) if file.type != pafs.FileType.NotFound}
    return [raw for raw in outside if (raw.archive or raw.path) in there]


def _described(build: BuildContext, files: list[RawFile], before: list[RawFile]) -> tuple[list[RawFile], int]:
    """The files in their order, and how many had to be opened."""
    earlier, described, unopened = {place(raw): raw for raw in before if raw.fingerprint}, {}, []
    for raw in files:
        old = earlier.get(place(raw))
        if raw is not old and (raw.rejection or raw.source_layout):
            described[place(raw)] = raw  # The listing has described or rejected it, as it does an archive's members.
        elif old and old.fingerprint == raw.fingerprint and describing.is_described(old, build.dataset_settings):
            listing = {name: getattr(raw, name) for name in LISTED}
            described[place(raw)] = replace(old, **listing, duplicate_of=None)
        else:
            unopened.append(replace(raw, content_digest=""))
    build.engine.expect_sources([raw.archive or raw.path for raw in files if raw.present])
    described |= {place(raw): raw for raw in describing.describe_files(build, unopened)}
    return [described[place(raw)] for raw in files], len(unopened)


def _gone(unseen: list[RawFile], named: list[RawFile]) -> list[RawFile]:
    """One whose path now holds other episodes loses its fingerprint, and with it its place and any linked pictures."""
    paths, awaited = {raw.path for raw in named}, {place(raw) for raw in named if not raw.present}
    return [
        replace(raw, present=False, fingerprint="", rejection=OVERWRITTEN)
        if raw.path in paths and place(raw) not in awaited
        else replace(raw, present=False)
        for raw in unseen
    ]


def _to_prune(build: BuildContext, gone: list[RawFile], named: list[RawFile], folders: list[str]) -> set[str]:
    """Only under the folders of this build. With none given, a pattern reaches any episode."""
    prune = build.settings.prune
    if not prune:
        return set()
    anywhere = prune is not True and not build.settings.data
    scope = [build.settings.data] if build.settings.data in folders else folders
    within = {raw.episode_key: raw for raw in gone if anywhere or is_found_under(raw, scope)}
    if prune is True:
        # An archive or a file of many episodes that cannot be listed in full may well hold them still.
        unlisted = {raw.path for raw in named if raw.rejection and not raw.archive}
        return {key for key, raw in within.items() if _container(raw) not in unlisted}
    matched = {pattern: matching_keys(pattern, within) for pattern in prune}
    for pattern in (pattern for pattern, keys in matched.items() if not keys):
        build.progress.note(
            f"--prune {pattern!r} matches no episode whose source is gone from the folders of this build."
        )
    return {key for keys in matched.values() for key in keys}


def _container(raw: RawFile) -> str:
    part = ARCHIVE.fullmatch(raw.archive or "")
    return part["whole"] if part else raw.path


def _in_use(folders: list[str], files: list[RawFile], build: BuildContext) -> list[str]:
    """The outermost of the folders that the dataset's sources are, or were last, in."""
    distinct = list(dict.fromkeys(folder for folder in folders if folder not in build.dataset_settings.path))
    used = [folder for folder in distinct if any(is_found_under(raw, [folder]) for raw in files)]
    return [folder for folder in used if not is_under(folder, (other for other in used if other != folder))]
