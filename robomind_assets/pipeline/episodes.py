"""The dataset's episodes: each source's description, with labels and settings laid over it.

No file is opened here. Where a source has turned bad or is gone, the description of the stored copy stays in force.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from typing import Any

from robomind_assets import formats
from robomind_assets.execution.context import BuildContext, StoredEpisode, behind
from robomind_assets.formats.base import Description, Labels
from robomind_assets.lake.write import ledger
from robomind_assets.model import splits
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Layout, digest
from robomind_assets.model.records import EpisodeRow, LedgerRow, RawFile
from robomind_assets.pipeline.sources import describing
from robomind_assets.pipeline.sources.named_streams import refuse_unknown_names
from robomind_assets.pipeline.sources.stored_copy import describes, episodes_with_frames
from robomind_assets.settings import DatasetSettings

# The fields that `RawFile` and `EpisodeRow` share: what a source said of itself when it was opened.
DESCRIPTION = ("fingerprint", "frame_count", "source_layout", "source_instruction", "source_fps", "signals_digest")
MADE_FROM = "robomind.made-from"
GONE = "Its source changed after it was linked, and is now gone. Restore it, or remove the episode with --prune."

type Features = tuple[tuple[str, tuple[str, ...]], ...]


@dataclass(frozen=True)
class Described:
    """`kept` are the episodes whose source is refused and whose stored copy stays in use, with the cause."""

    accepted: int
    rejected: dict[str, str]
    kept: dict[str, str]


def describe_episodes(build: BuildContext, retry_unreadable: bool = True) -> Described:
    files = [raw for raw in build.db.rows(RawFile) if raw.duplicate_of is None]
    if any(
        not raw.name
        or (raw.present and raw.reader_version and not describing.is_described(raw, build.dataset_settings))
        for raw in files
    ):
        raise behind("raw_files")
    refuse_unknown_names(build.db.dataset, files, build.dataset_settings)
    before = {row.episode_key: row for row in build.db.rows(EpisodeRow)}
    entries = ledger.read(build.db)
    stored = episodes_with_frames(before.values(), entries)
    builder = _RowBuilder(build.dataset_settings, retry_unreadable)
    options = {
        raw.episode_key: builder.options(raw, before.get(raw.episode_key), stored.get(raw.episode_key)) for raw in files
    }
    contract = _contract(options, before)
    rows = [_chosen([_held_to(contract, row) for row in option]) for option in options.values()]

    indexes = count(
        1 + max((row.episode_index for row in before.values() if row.episode_index is not None), default=-1)
    )
    rows = [
        replace(row, episode_index=next(indexes)) if row.accepted and row.episode_index is None else row for row in rows
    ]
    pruned = [
        EpisodeRow(
            key,
            row.episode_index,
            split=row.split,
            split_by_hash=row.split_by_hash,
            pruned=True,
            signals_digest=row.signals_digest,
        )
        for key, row in before.items()
        if key not in options and row.episode_index is not None
    ]
    ordered = sorted([*rows, *pruned], key=lambda row: (row.episode_index is None, row.episode_index or 0))
    if ordered and (ordered != list(before.values()) or not is_up_to_date(build)):
        build.db.replace(EpisodeRow, ordered, {MADE_FROM: _inputs(build)})
    rejected = {row.episode_key: row.rejection for row in rows if row.rejection}
    kept = {row.episode_key: row.source_fault for row in rows if row.source_fault}
    return Described(len(rows) - len(rejected), rejected, kept)


def is_up_to_date(build: BuildContext) -> bool:
    """Whether the table was made from the present `raw_files` and settings."""
    snapshot = build.db.snapshot(EpisodeRow.table)
    return snapshot is not None and (snapshot.properties or {}).get(MADE_FROM) == _inputs(build)


def _inputs(build: BuildContext) -> str:
    files, settings = build.db.snapshot(RawFile.table), build.dataset_settings
    return digest(
        files and files.delta_manifest_list, settings.robot, settings.robot_overrides, settings.validation_fraction
    )


def attempt(row: EpisodeRow) -> str:
    """Names one try at storing an episode, so that a source that failed is not read again until something changes."""
    return digest(row.fingerprint, row.streams.storage_version, row.streams.recipe.version)


def _description(row: RawFile | EpisodeRow) -> dict[str, Any]:
    return {name: getattr(row, name) for name in DESCRIPTION}


class _RowBuilder:
    def __init__(self, settings: DatasetSettings, retry_unreadable: bool) -> None:
        self._settings, self._retry_unreadable = settings, retry_unreadable
        self._labeller: Callable[[str], Callable[[RawFile], Labels]] = cache(
            lambda format: formats.source(format).labeller(settings)
        )
        self._first_reader = describing.reader_version(settings, described=True, method="describe@1")
        self._interpret = cache(self._interpret_layout)

    def options(self, raw: RawFile, before: EpisodeRow | None, stored: StoredEpisode | None) -> list[EpisodeRow]:
        """The row as the source describes it and then, if that differs, as the stored copy does."""
        base = replace(before or EpisodeRow(raw.episode_key), pruned=False, source_fault=None, stored_description="")
        offered = replace(base, **_description(raw), rejection=raw.rejection)
        if stored is None or (describes(offered, stored.ledger) and not raw.rejection):
            return [self._finished(raw, offered)]
        kept = _description(stored.row)
        offered = self._finished(raw, replace(offered, stored_description=json.dumps(kept)))
        if offered.accepted:
            offered = replace(offered, rejection=self._refusal(offered, stored.ledger) if raw.present else GONE)
        if not self._is_sound(stored, raw):
            return [offered]
        fallback = self._finished(raw, replace(base, **kept, rejection=None))
        return [offered, fallback] if raw.present else [fallback]

    def _refusal(self, offered: EpisodeRow, entry: LedgerRow) -> str | None:
        """Why `frames` could not store this replacement, if it has tried."""
        binding = entry.refused == attempt(offered) if entry.refused else not self._retry_unreadable
        return entry.refusal if binding else None

    def _is_sound(self, stored: StoredEpisode, raw: RawFile) -> bool:
        """Whether the stored copy can stay in use in place of its source."""
        same_file = stored.ledger.fingerprint == raw.fingerprint
        # If version 0.1 took a file that is now refused under the same settings, it misread it.
        misread = same_file and raw.rejection and raw.reader_version and stored.row.reader_version == self._first_reader
        # Linked pictures are only as good as the file that they point into.
        return not (stored.ledger.damaged or misread) and (same_file or not stored.ledger.linked_path)

    def _finished(self, raw: RawFile, row: EpisodeRow) -> EpisodeRow:
        if row.rejection or not row.source_layout:
            return row
        try:
            found = self._interpret(raw.format, row.source_layout, row.source_fps)
        except BadEpisode as error:
            return replace(row, rejection=str(error))
        return replace(self._labelled(raw, row), layout=found.layout.text, fps=found.fps or 0.0)

    def _interpret_layout(self, format: str, layout: str, fps: float | None) -> Description:
        return formats.source(format).interpret(Description(Layout.parse(layout), 0, fps), self._settings)

    def _labelled(self, raw: RawFile, row: EpisodeRow) -> EpisodeRow:
        labels = self._labeller(raw.format)(raw)
        labels = replace(labels, **json.loads(raw.packed_labels)) if raw.packed_labels else labels
        moved = row.episode_index is not None and raw.name != re.sub(r"~\d+$", "", raw.episode_key)
        by_hash = labels.split is None if not moved or row.split_by_hash is None else row.split_by_hash
        hashed = splits.by_hash(raw.episode_key, self._settings.validation_fraction)
        # Sidecars may have gone with the source, or may know it only by its old name.
        old = row if moved or not raw.present else EpisodeRow(raw.episode_key)
        return replace(
            row,
            task=labels.task,
            instruction=row.source_instruction or labels.instruction or old.instruction,
            description=labels.description or old.description,
            split=hashed if by_hash else row.split if moved else str(labels.split),
            split_by_hash=by_hash,
            success=labels.success,
            failure_reason=labels.failure_reason,
            steps=labels.steps or old.steps,
        )


def _features(row: EpisodeRow) -> Features:
    return tuple(row.streams.recipe.features.items())


def _contract(options: Mapping[str, list[EpisodeRow]], before: Mapping[str, EpisodeRow]) -> Features:
    """A dataset has one state and one action: those of the episodes that it already has, or else of most."""
    accepted = [row for rows in options.values() for row in [option for option in rows if option.accepted][:1]]
    settled = [row for row in accepted if row.episode_key in before and before[row.episode_key].accepted]
    return Counter(map(_features, settled or accepted)).most_common(1)[0][0] if accepted else ()


def _held_to(contract: Features, row: EpisodeRow) -> EpisodeRow:
    if not row.accepted or _features(row) == contract:
        return row
    own, usual = dict(_features(row)), dict(contract)
    key = next(key for key in (*usual, *own) if own.get(key) != usual.get(key))
    return replace(
        row,
        rejection=f"Its {key} has the {len(own.get(key, ()))} components {list(own.get(key, ()))}, and the "
        f"dataset's has the {len(usual.get(key, ()))} components {list(usual.get(key, ()))}. "
        "Give it a dataset of its own.",
    )


def _chosen(options: list[EpisodeRow]) -> EpisodeRow:
    offered, kept = options[0], options[-1]
    return replace(kept, source_fault=offered.rejection) if kept.accepted and not offered.accepted else offered
