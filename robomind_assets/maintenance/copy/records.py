"""The small tables of a copy. They make it a dataset whose sources are gone, which can be curated and built again."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from robomind_assets import storage
from robomind_assets.dataset.own_columns import own_values
from robomind_assets.execution import stored_settings
from robomind_assets.lake.columns import parse_size_name
from robomind_assets.lake.database import Database
from robomind_assets.lake.history import History
from robomind_assets.lake.read.release import Release
from robomind_assets.model.records import (
    EMBEDDING,
    RENDITION,
    EpisodeRow,
    LedgerRow,
    Measurement,
    QualityRow,
    RawFile,
    ReleasedEpisode,
    SettingsRow,
    StoredLabels,
)
from robomind_assets.pipeline.curation.label_sheet import LabelRow, LabelSheet, file_digest
from robomind_assets.settings import Settings

# These are about the original's files.
LEFT_BEHIND = ("path", "link", "compact", "labels")


def ledger_entries(release: Release, episodes: Sequence[ReleasedEpisode]) -> dict[str, LedgerRow]:
    """What the copy's ledger will say of each episode, but for its first row."""
    sizes = {episode.episode_key: [RENDITION + size for size in episode.renditions] for episode in episodes}
    return {
        entry.episode_key: replace(
            entry,
            first_row_id=-1,
            link=False,
            linked_path=None,
            refusal=None,
            refused="",
            derived=[
                state
                for state in entry.derived
                if not state["name"].startswith(RENDITION) or state["name"] in sizes[entry.episode_key]
            ],
        )
        for entry in _tagged(release, LedgerRow, episodes)
    }


def copy_records(release: Release, episodes: Sequence[ReleasedEpisode], target: Database) -> None:
    keys, rows = {episode.episode_key for episode in episodes}, _tagged(release, EpisodeRow, episodes)
    sheet = _write_sheet(target, episodes, {row.episode_key: row for row in rows})
    # A copy of exact pictures is never compacted unasked, whatever the original has become since.
    compact = all(episode.compact_settings for episode in episodes)
    target.replace(SettingsRow, [SettingsRow(_settings(release, episodes, sheet), None, False, [], False, compact)])
    target.replace(EpisodeRow, rows)
    target.replace(Measurement, [row for row in release.database.rows(Measurement) if row.episode_key in keys])
    findings = History(release.database, QualityRow.table).tag(release.name)
    if findings:
        target.replace(QualityRow, _tagged(release, QualityRow, episodes), findings.properties)
    target.replace(RawFile, [replace(raw, present=False) for raw in _tagged(release, RawFile, episodes)])


def _tagged[R: (RawFile, EpisodeRow, LedgerRow, QualityRow)](
    release: Release, record: type[R], episodes: Sequence[ReleasedEpisode]
) -> list[R]:
    keys = {episode.episode_key for episode in episodes}
    return [record(**row) for row in release.table(record).to_pylist() if row["episode_key"] in keys]


def _settings(release: Release, episodes: Sequence[ReleasedEpisode], sheet: str | None) -> str:
    """The release's settings, with the rules, renditions and derived columns of the copied episodes.

    Stored settings never cause code to be imported, so functions can stay named.
    """
    db = release.database
    if History(db, SettingsRow.table).tag(release.name):
        (stored,) = release.records(SettingsRow)
    else:  # Earlier versions did not tag the settings, and the present ones are the nearest.
        stored = stored_settings.stored_row(db) or stored_settings.resolve(Settings(), db).row
    table = {key: value for key, value in json.loads(stored.settings).items() if key not in LEFT_BEHIND}
    table["curation"] = json.loads(release.record.rules or "{}")
    sizes = dict.fromkeys(size for episode in episodes for size in episode.renditions)
    table["renditions"] = list(map(parse_size_name, sizes))
    derived = {state["name"] for entry in _tagged(release, LedgerRow, episodes) for state in entry.derived}
    for key in table.keys() & {"columns", "checks"}:
        table[key] = [reference for reference in table[key] if reference.partition(":")[2] in derived]
    if EMBEDDING not in derived:
        table.pop("similarity", None)
    return json.dumps(table | ({"labels": sheet} if sheet else {}))


def _write_sheet(target: Database, episodes: Sequence[ReleasedEpisode], recorded: dict[str, EpisodeRow]) -> str | None:
    """A sheet of the copied episodes' corrections, so that a build of the copy keeps them. Returns its path."""
    rows = [row for episode in episodes if len(row := _corrections(episode, recorded[episode.episode_key])) > 1]
    if not rows:
        return None
    writer = csv.DictWriter(text := io.StringIO(), list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows(rows)
    path, data = f"{target.warehouse}/{target.dataset}.labels.csv", text.getvalue().encode()
    stored = [
        LabelRow(line=line, names=(row.pop("episode_key"),), values={k: v for k, v in row.items() if v is not None})
        for line, row in enumerate(rows, 2)
    ]
    sheet = LabelSheet(path=path, columns=tuple(writer.fieldnames)[1:], rows=tuple(stored), written=file_digest(data))
    target.replace(StoredLabels, [StoredLabels(sheet.model_dump_json())])
    storage.write_bytes(path, data)
    return path


def _corrections(episode: ReleasedEpisode, recorded: EpisodeRow) -> dict[str, Any]:
    labels = ("success", "failure_reason", "instruction", "split")
    derived = {signal.name for signal in episode.streams.signals if signal.derived}
    return (
        {"episode_key": episode.episode_key}
        | {name: value for name in labels if (value := getattr(episode, name)) != getattr(recorded, name)}
        | {f"instruction_{number}": text for number, text in enumerate(episode.other_instructions, 2)}
        | {name: value for name, value in own_values(episode).items() if name not in derived}
    )
