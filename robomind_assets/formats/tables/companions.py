"""The tables that pypaimon's importers write beside the frames: the rate, and each episode's labels."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from robomind_assets import storage
from robomind_assets.formats.arrays.listing import HELD_OUT
from robomind_assets.formats.hdf5.paths import SPLITS
from robomind_assets.lake.paimon.foreign import ForeignTable

LABEL_COLUMNS = ("episode_index", "split", "success", "instruction", "tasks")


@dataclass(frozen=True)
class Companions:
    """`episodes` are rows by `episode_index`. Both are empty for a table that stands alone."""

    info: Mapping[str, Any]
    episodes: Mapping[Any, Mapping[str, Any]]

    @classmethod
    def of(cls, path: str) -> Companions:
        """LeRobot's importer writes NAME and NAME__episodes; RoboMIND's writes NAME__frame and NAME__episode."""
        stem = path.removesuffix("__frame")
        rows = _rows(f"{stem}__info", ("key", "value", "fps"))
        info = {row["key"]: json.loads(row["value"]) for row in rows if "value" in row} or (rows[-1] if rows else {})
        episodes = _rows(f"{stem}__episodes" if stem == path else f"{stem}__episode", LABEL_COLUMNS)
        return cls(info, {row.get("episode_index"): row for row in episodes})

    def instruction(self, episode: int | str) -> str | None:
        row = self.episodes.get(episode, {})
        return row.get("instruction") or next(iter(row.get("tasks") or ()), None)

    def success(self, episode: int | str) -> bool:
        return self.episodes.get(episode, {}).get("success") is not False

    def split(self, episode: int | str) -> str | None:
        """LeRobot calls every episode of a dataset that was never split "train"."""
        spans: Mapping[str, str] = self.info.get("splits") or {}
        if len(spans) > 1 and isinstance(episode, int):
            name = next((name for name, span in spans.items() if episode in range(*map(int, span.split(":")))), None)
            return name and ("train" if name == "train" else "val")
        return None if spans else (SPLITS | HELD_OUT).get(self.episodes.get(episode, {}).get("split", ""))

    def names(self, column: str) -> list[str] | None:
        names = self.info.get("features", {}).get(column, {}).get("names")
        names = next(iter(names.values()), None) if isinstance(names, dict) else names
        return names if isinstance(names, list) and all(isinstance(name, str) for name in names) else None


def _rows(path: str, wanted: tuple[str, ...]) -> list[dict[str, Any]]:
    if not storage.exists(f"{path}/schema/schema-0"):
        return []
    table = ForeignTable(path)
    columns = [name for name in table.schema.names if name in wanted]
    return list(table.read(None, columns).to_pylist()) if columns and table.latest() else []
