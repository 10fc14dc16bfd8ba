"""Laying a dataset's `labels` sheet over its episodes. It changes labels only, so it needs no source."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NamedTuple

import pyarrow as pa

from robomind_assets import storage
from robomind_assets.dataset.own_columns import with_own_values
from robomind_assets.execution.context import BuildContext
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import digest
from robomind_assets.model.records import EpisodeRow, ReleasedEpisode, StoredLabels
from robomind_assets.pipeline.curation.label_sheet import (
    OTHER_INSTRUCTION,
    LabelRow,
    LabelSheet,
    file_digest,
    parse_labels,
)
from robomind_assets.pipeline.curation.rules import matching_keys


class Cell(NamedTuple):
    value: Any
    line: int


def sheet_in_force(build: BuildContext) -> LabelSheet:
    """The sheet as it is now. Stored settings may be used where it never was, and then its stored copy stands in."""
    if (path := build.dataset_settings.labels) is None:
        return LabelSheet()
    if stored := stand_in(build):
        return stored
    try:
        data = storage.read_bytes(path, build.dataset_settings.storage_options)
    except OSError as error:
        cause = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error})"
        raise RobomindError(
            f"The labels sheet {path} {cause}. Restore it, or correct `labels` in {build.in_force.row.file}. "
            "Removing that line drops the sheet's corrections."
        ) from error
    return _as_copied(build, data, path) or parse_labels(data, path)


def _as_copied(build: BuildContext, data: bytes, path: str) -> LabelSheet | None:
    """The rows that a copy's unedited sheet was written from. In CSV, part of a text column may pass for numbers."""
    written = file_digest(data)
    # A long sheet is slow to load, so its text is searched first.
    sheets = (LabelSheet.model_validate_json(row.sheet) for row in build.db.rows(StoredLabels) if written in row.sheet)
    return next((sheet.but(path=path) for sheet in sheets if sheet.written == written), None)


def stand_in(build: BuildContext) -> LabelSheet | None:
    """The stored copy of the sheet, if the command was given no settings and the sheet is out of reach."""
    path = build.dataset_settings.labels
    if not (path and build.in_force.recalled) or storage.exists(path, build.dataset_settings.storage_options):
        return None
    copies = (LabelSheet.model_validate_json(row.sheet) for row in build.db.rows(StoredLabels))
    return next((sheet for sheet in copies if sheet.path == path), None)


def remember(build: BuildContext) -> None:
    if (sheet := sheet_in_force(build)).path or build.db.rows(StoredLabels):
        build.db.replace(StoredLabels, [StoredLabels(sheet.model_dump_json())] if sheet.path else [])


def version_of(sheet: LabelSheet) -> str:
    """Moving the sheet, or adding blank lines, does not change it."""
    return digest(sheet.columns, [(row.names, row.values) for row in sheet.rows])


def check_sheet(build: BuildContext) -> LabelSheet:
    """The sheet, once it is known to read, and to agree with itself on the episodes that the dataset has so far."""
    sheet = sheet_in_force(build)
    if stand_in(build):
        build.progress.note(f"The labels sheet {sheet.path} is missing, so the copy stored with the dataset is used.")
    rows = build.db.rows(EpisodeRow) if sheet.rows else []
    cells_by_episode(sheet, {row.episode_key: row.episode_index or 0 for row in rows if row.accepted})
    return sheet


def empty_columns(sheet: LabelSheet) -> dict[str, pa.Array]:
    """The sheet's own columns with their types and no rows, to try filters on."""
    return {name: pa.array([row.values.get(name) for row in sheet.rows])[:0] for name in sheet.own_columns}


def relabel(episodes: Iterable[ReleasedEpisode], sheet: LabelSheet) -> tuple[list[ReleasedEpisode], list[str]]:
    """The episodes under the sheet, and its rows that matched nothing."""
    episodes = list(episodes)
    if not sheet.path:
        return episodes, []
    cells, unmatched = cells_by_episode(sheet, {episode.episode_key: episode.episode_index for episode in episodes})
    return [_relabelled(episode, cells.get(episode.episode_key, {}), sheet) for episode in episodes], unmatched


def cells_by_episode(sheet: LabelSheet, indexes: Mapping[str, int]) -> tuple[dict[str, dict[str, Cell]], list[str]]:
    """Each named episode's cells by column, and the rows that matched nothing. Rows that disagree are an error."""
    keys = {index: key for key, index in indexes.items()}
    cells: dict[str, dict[str, Cell]] = defaultdict(dict)
    unmatched = []
    for row in sheet.rows:
        if not (named := _named(row, indexes, keys, sheet.path)):
            names = ", ".join(map(repr, row.names)) or "no episode is named"
            unmatched.append(f"{PurePath(sheet.path).name}, line {row.line} ({names})")
        for key in named:
            for column, value in row.values.items():
                if (first := cells[key].setdefault(column, Cell(value, row.line))).value != value:
                    raise RobomindError(
                        f"{sheet.path}, lines {first.line} and {row.line} disagree on {column} of {key}: "
                        f"{first.value!r} and {value!r}. Clear one of the cells, or narrow the pattern."
                    )
    return cells, unmatched


def _named(row: LabelRow, indexes: Mapping[str, int], keys: Mapping[int, str], path: str) -> list[str]:
    def matches(name: int | str) -> list[str]:
        if isinstance(name, int):
            return [keys[name]] if name in keys else []
        return matching_keys(name, indexes) or matching_keys(name.replace("\\", "/"), indexes)

    found = list(map(matches, row.names))
    if not (found and all(found)):
        return []
    if not (common := set(found[0]).intersection(*found[1:])):
        raise RobomindError(
            f"{path}, line {row.line}: {' and '.join(map(repr, row.names))} are different episodes. Correct one."
        )
    return [key for key in found[0] if key in common]


def _relabelled(episode: ReleasedEpisode, cells: Mapping[str, Cell], sheet: LabelSheet) -> ReleasedEpisode:
    values = {column: cells[column].value for column in sheet.columns if column in cells}
    others = [text for column, text in values.items() if OTHER_INSTRUCTION.fullmatch(column)]
    instruction = values.get("instruction") or episode.instruction or next(iter(others), None)
    success = values.get("success", episode.success)
    corrected = replace(
        episode,
        instruction=instruction,
        other_instructions=[text for text in dict.fromkeys(others) if text != instruction],
        split=values.get("split", episode.split),
        success=success,
        failure_reason=values.get("failure_reason", None if success else episode.failure_reason),
    )
    return with_own_values(corrected, {name: values.get(name) for name in sheet.own_columns})
