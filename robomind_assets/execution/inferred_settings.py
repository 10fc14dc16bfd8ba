"""The settings of a dataset that version 0.1 built, worked out from what they left in its tables."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

from robomind_assets import formats, storage
from robomind_assets.formats.base import Description
from robomind_assets.lake.database import Database
from robomind_assets.lake.write import ledger
from robomind_assets.model import splits
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Layout, digest
from robomind_assets.model.records import EpisodeRow, RawFile, ReleaseRow
from robomind_assets.settings import DatasetSettings
from robomind_assets.settings.robot import NEXT_STATE


def infer_settings(db: Database, data: str | None) -> DatasetSettings:
    """Quality thresholds and storage options leave no trace, and so are at their defaults."""
    files = {raw.episode_key: raw for raw in db.rows(RawFile)}
    rows = [row for row in db.rows(EpisodeRow) if row.accepted and row.episode_key in files]
    table: dict[str, Any] = {}
    if releases := db.rows(ReleaseRow):
        table["curation"] = json.loads(releases[-1].rules or "{}")
    if rows:
        usual = Counter(row.layout for row in rows).most_common(1)[0][0]
        row = next(row for row in rows if row.layout == usual)
        raw = files[row.episode_key]
        if not read_with_defaults(row) and raw.format == "hdf5":
            table |= _hdf5_streams(row)
            table |= _ignored_datasets(raw, row.streams, table, data)
        elif not read_with_defaults(row):
            table |= _ignored_features(raw, row.streams, data)
        table |= _corrections(raw, row, table) | _validation_fraction(rows, files) | _renditions(db, row)
    return DatasetSettings.model_validate(table)


def read_with_defaults(row: EpisodeRow) -> bool:
    """Whether an episode from before settings were stored was described with no robot keys set."""
    return row.reader_version == digest("describe@1", None, {})


def _hdf5_streams(row: EpisodeRow) -> dict[str, Any]:
    layout = row.streams
    table: dict[str, Any] = {
        "robot": layout.robot,
        "cameras": [camera.source for camera in layout.colour_cameras],
        "depth": [camera.source for camera in layout.cameras if camera.kind == "depth"],
        "align": "resample" if layout.alignment else "exact",
    }
    table |= {"timestamps": layout.clock.signal} if layout.clock else {}
    return table | _recipe(layout)


def _ignored_datasets(raw: RawFile, layout: Layout, table: dict[str, Any], data: str | None) -> dict[str, Any]:
    """What one file holds beside what was stored of it. If it is gone, there is nothing left to ignore."""
    with suppress(BadEpisode):
        located = replace(raw, path=_located(raw.path, raw.episode_key, data))
        found = formats.source(raw.format).describe(located, DatasetSettings.model_validate(table)).layout
        kept = {signal.name for signal in (*layout.signals, *layout.arrays)}
        return {"ignore": sorted({signal.name for signal in (*found.signals, *found.arrays)} - kept)}
    return {}


def _ignored_features(raw: RawFile, layout: Layout, data: str | None) -> dict[str, Any]:
    declared: set[str] = set()
    with suppress(OSError, ValueError, KeyError):
        info = _located(f"{raw.path}/meta/info.json", f"{raw.path.rpartition('/')[2]}/meta/info.json", data)
        declared = set(json.loads(storage.read_bytes(info))["features"])
    kept = {*(signal.name for signal in layout.signals), *(camera.key for camera in layout.cameras)}
    return {"ignore": sorted({*declared, *layout.skipped} - kept - {"episode_index", "frame_index"})}


def _located(path: str, ending: str, data: str | None) -> str:
    """The sources may have moved to the data folder since."""
    if not data or storage.exists(path):
        return path
    return next((file for file in storage.list_files(data) if file.endswith(f"/{ending}")), path)


def _recipe(layout: Layout) -> dict[str, Any]:
    recipe = layout.recipe
    action = [NEXT_STATE] if recipe.next_state else recipe.action
    table = {"state": recipe.state, "action": action} | recipe.model_dump(include={"state_names", "action_names"})
    return {key: value for key, value in table.items() if value}


def _corrections(raw: RawFile, row: EpisodeRow, table: dict[str, Any]) -> dict[str, Any]:
    """Whatever the episode has that the settings so far would not give it."""
    layout, described = row.streams, Description(Layout.parse(row.source_layout), 0, row.source_fps)
    interpret, found = formats.source(raw.format).interpret, {}
    try:
        if interpret(described, DatasetSettings.model_validate(table)).layout.recipe != layout.recipe:
            found = _recipe(layout)
    except BadEpisode:
        found = _recipe(layout)
    plain = interpret(described, DatasetSettings.model_validate(table | found))
    orders = [camera.colour_order for camera in layout.colour_cameras]
    if orders != [camera.colour_order for camera in plain.layout.colour_cameras]:
        found["colour_order"] = orders[0]
    return found | ({} if plain.fps == row.fps else {"fps": row.fps})


def _validation_fraction(rows: list[EpisodeRow], files: dict[str, RawFile]) -> dict[str, float]:
    """The roundest fraction that puts every episode without a split of its own where it is."""
    labellers = {raw.format: formats.source(raw.format).labeller(DatasetSettings()) for raw in files.values()}
    positions: dict[str, list[float]] = {"train": [1.0], "val": []}
    for row in rows:
        if labellers[(raw := files[row.episode_key]).format](raw).split is None:
            positions[row.split].append(splits.position(row.episode_key))
    if not positions["val"]:
        return {}
    low, high = max(positions["val"]), min(positions["train"])
    middle = (low + high) / 2
    rounded = (round(middle, digits) for digits in range(1, 17))
    return {"validation_fraction": next((fraction for fraction in rounded if low < fraction < high), middle)}


def _renditions(db: Database, row: EpisodeRow) -> dict[str, Any]:
    """A rendition's version holds its size, and a digest of its quality and colour order."""
    entry = ledger.read(db).get(row.episode_key)
    made = [version.partition(" ") for version in (entry.rendition_versions if entry else [])]
    for quality in range(100, 0, -1):
        method = digest("jpeg@1", quality, [camera.colour_order for camera in row.streams.cameras])
        if sizes := [size for size, _, made_by in made if made_by == method]:
            return {"renditions": sizes, "rendition_quality": quality}
    return {}
