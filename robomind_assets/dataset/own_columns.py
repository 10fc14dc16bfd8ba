"""Users' own columns with one value per episode, from a sheet or a function.

`release_episodes` holds them as one JSON object in `own_columns`, so that its schema never depends on the settings.
Filters, SQL and `episodes()` see each as a column.
"""

import json
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import pyarrow as pa

from robomind_assets.model.records import ReleasedEpisode

FIELD = "own_columns"
RESERVED_NAMES = {*(field.name for field in fields(ReleasedEpisode)), "fps_assumed"}


def own_values(episode: ReleasedEpisode) -> dict[str, Any]:
    return dict(json.loads(episode.own_columns or "{}"))


def with_own_values(episode: ReleasedEpisode, values: Mapping[str, Any]) -> ReleasedEpisode:
    """Values are JSON types, and each column keeps to one. None stands for no value."""
    if not values:
        return episode
    return replace(episode, own_columns=json.dumps(own_values(episode) | dict(values), ensure_ascii=False))


def with_own_columns(episodes: pa.Table) -> pa.Table:
    """An episode table with a column for each name in `own_columns`, in place of that."""
    rows = json.loads(f"[{','.join(text or '{}' for text in episodes[FIELD].to_pylist())}]")
    episodes = episodes.drop_columns(FIELD)
    for name in dict.fromkeys(name for row in rows for name in row):
        episodes = episodes.append_column(name, pa.array([row.get(name) for row in rows]))
    return episodes
