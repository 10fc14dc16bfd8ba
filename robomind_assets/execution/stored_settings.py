"""A dataset's settings are kept with it, so that where a command is run from never changes a release."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from robomind_assets import settings as configuration
from robomind_assets.execution.inferred_settings import infer_settings
from robomind_assets.formats.locations import overlapping
from robomind_assets.lake import paths
from robomind_assets.lake.database import Database
from robomind_assets.lake.paimon import TornTable
from robomind_assets.lake.write import ledger, recovery
from robomind_assets.model.records import EpisodeRow, SettingsRow
from robomind_assets.settings import DatasetSettings, Settings

LONGEST_VALUE_SHOWN = 60


@dataclass(frozen=True)
class SettingsInForce:
    """One dataset's settings, and the row that records them.

    `recalled` says that the command was given no settings for the dataset, and that these are the stored ones.
    """

    dataset: DatasetSettings
    row: SettingsRow
    recalled: bool


def stored_row(db: Database) -> SettingsRow | None:
    return next(iter(db.rows(SettingsRow)), None)


def resolve(settings: Settings, db: Database) -> SettingsInForce:
    """The table in the command's settings file, else that in the file last used, else the stored copy of it."""
    try:
        return _resolve(settings, db)
    except TornTable:
        # A build needs its settings before it takes the lock, and so before its own repair.
        with recovery.writing(db, settings.wait_seconds, logging.getLogger(__name__).warning):
            return _resolve(settings, db)


def _resolve(settings: Settings, db: Database) -> SettingsInForce:
    stored, file = stored_row(db), settings.file
    own = settings.datasets.get(db.dataset)
    if own is None and stored and file and stored.file and _same_file(file, stored.file):
        own = DatasetSettings()  # The table was deleted from the file that it came from.
    inferred = False
    if own is not None:
        dataset = own
    elif stored:
        file, inferred, dataset = stored.file, stored.inferred, _recall(stored, db.dataset)
    else:
        inferred = bool(db.rows(EpisodeRow))
        file, dataset = None, infer_settings(db, settings.data) if inferred else DatasetSettings()
    dataset = settings.with_mixture_renditions(db.dataset, dataset)
    if (compact := compact_asked(settings, dataset)) is None:
        compact = bool(stored and stored.compact)
    link = next(each for each in (settings.link, dataset.link, _last_mode(db, stored)) if each is not None)
    text = dataset.model_dump_json(exclude_unset=True)
    row = SettingsRow(text, file, link and not compact, stored.folders if stored else [], inferred, compact)
    return SettingsInForce(dataset, row, recalled=own is None and (inferred or stored is not None))


def compact_asked(settings: Settings, dataset: DatasetSettings) -> bool | None:
    """What the command, or else the dataset's table, says of compacting. Asking for links rules it out."""
    said = (False if table.link else table.compact for table in (settings, dataset))
    return next((answer for answer in said if answer is not None), None)


def of_every_dataset(settings: Settings) -> dict[str, SettingsInForce]:
    """Of the datasets that have settings stored, by name."""
    databases = (Database(settings.warehouse, name) for name in paths.dataset_names(settings.warehouse))
    return {db.dataset: resolve(settings, db) for db in databases if stored_row(db)}


def for_discovery(settings: Settings) -> Settings:
    """With the stored settings that say which files under the data folder make up which dataset."""
    if not settings.data:
        return settings
    recalled = {}
    for name in paths.dataset_names(settings.warehouse):
        if name not in settings.datasets:
            dataset = resolve(settings, Database(settings.warehouse, name)).dataset
            recalled[name] = dataset.model_copy(update={"path": tuple(overlapping(dataset.path, settings.data))})
    return settings.with_datasets(recalled)


def remember(db: Database, in_force: SettingsInForce, folders: Sequence[str] | None = None) -> list[str]:
    """Store the settings, with the folders that the sources are in if given. Returns what changed, in words."""
    before = stored_row(db)
    kept = before.folders if before else []
    db.replace(SettingsRow, [replace(in_force.row, folders=list(kept if folders is None else folders))])
    return list(_changes(before, in_force.row)) if before else []


def _recall(stored: SettingsRow, dataset: str) -> DatasetSettings:
    """The file may have been edited since. On another machine its path may name an unrelated file, or none."""
    written = configuration.load_datasets(Path(stored.file)) if stored.file and Path(stored.file).is_file() else {}
    return written.get(dataset) or DatasetSettings.model_validate_json(stored.settings)


def _same_file(one: str, other: str) -> bool:
    return Path(one).resolve() == Path(other).resolve()


def _last_mode(db: Database, stored: SettingsRow | None) -> bool:
    """Forgetting --link must not copy terabytes. With no stored settings, the latest episode tells the mode."""
    if stored:
        return stored.link
    latest = max(ledger.read(db).values(), key=lambda entry: entry.first_row_id, default=None)
    return bool(latest and latest.link)


def _changes(before: SettingsRow, after: SettingsRow) -> Iterator[str]:
    old, new = (
        dict(_flattened(json.loads(row.settings) | {"link": row.link, "compact": row.compact}))
        for row in (before, after)
    )
    for key in old | new:
        if old.get(key) != new.get(key):
            yield f"{key}: {_shortened(old.get(key, 'unset'))} -> {_shortened(new.get(key, 'unset'))}"


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif key == "renditions":
            yield key, json.dumps([" ".join([f"{height}x{width}", *fit]) for height, width, *fit in value])
        else:
            yield prefix + key, json.dumps(value, ensure_ascii=False)


def _shortened(value: str) -> str:
    return value if len(value) <= LONGEST_VALUE_SHOWN else f"{value[:LONGEST_VALUE_SHOWN]}..."
