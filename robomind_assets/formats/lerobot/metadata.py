"""What `meta/` says of tasks and episodes. The episodes' part is a hint: it may be wrong, partial or absent."""

import json
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from robomind_assets.formats.lerobot.files import CORRECT, DAMAGED, Folder
from robomind_assets.model.errors import BadEpisode, UnreadableEpisode

TASK_FILES = ("meta/tasks.parquet", "meta/tasks.jsonl")
ROUTING = ("episode_index", "length", "tasks", "chunk_index", "file_index", "from_timestamp")


def read_tasks(folder: Folder, name: str | None) -> dict[int, str]:
    """The text of each `task_index`."""
    if name is None:
        return {}
    try:
        with folder.reading(name, CORRECT if name.endswith(".jsonl") else DAMAGED):
            rows = _json_lines(folder, name) if name.endswith(".jsonl") else folder.parquet(name).read().to_pylist()
            return {int(row["task_index"]): str(row.get("task") or row.get("__index_level_0__") or "") for row in rows}
    except (KeyError, TypeError) as error:
        raise BadEpisode(f"{folder / name} has a row without a task_index. Correct the file.") from error


@lru_cache(maxsize=16)
def tasks_at(folder: Folder, name: str | None, stamp: str) -> dict[int, str]:
    """Read once in each worker, for all of a dataset's episodes."""
    return read_tasks(folder, name)


def read_episodes(folder: Folder, names: Iterable[str]) -> dict[int, dict[str, Any]]:
    rows = {}
    for name in names:
        try:
            with folder.reading(name):
                for row in _episode_rows(folder, name):
                    with suppress(KeyError, TypeError):
                        rows[int(row["episode_index"])] = row
        except UnreadableEpisode:
            raise
        except BadEpisode:
            continue  # An interrupted recording leaves it without a footer. The data files say the rest.
    return rows


def _episode_rows(folder: Folder, name: str) -> Iterator[dict[str, Any]]:
    if name == "meta/episodes.jsonl":
        yield from _json_lines(folder, name)
    elif name.startswith("meta/episodes/") and name.endswith(".parquet"):
        file = folder.parquet(name)
        names = [name for name in file.schema_arrow.names if name.rpartition("/")[2] in ROUTING]
        yield from file.read([name for name in names if not name.startswith("stats/")]).to_pylist()


def _json_lines(folder: Folder, name: str) -> Iterator[dict[str, Any]]:
    return (json.loads(line) for line in folder.read(name).removeprefix(BOM_UTF8).splitlines() if line.strip())
