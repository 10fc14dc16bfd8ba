"""Reading a source's `meta/info.json`, under the dataset's settings."""

import re
from codecs import BOM_UTF8
from fnmatch import fnmatchcase
from functools import lru_cache

from pydantic import ValidationError

from robomind_assets.dataset.lerobot.info import INFO, Info
from robomind_assets.formats.lerobot.files import CORRECT, Folder
from robomind_assets.model.errors import BadEpisode, RobomindError, first_problem
from robomind_assets.settings import DatasetSettings


def is_ignored(name: str, settings: DatasetSettings) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in settings.ignore)


def read_info(folder: Folder, settings: DatasetSettings) -> Info:
    """Without the features that the settings ignore."""
    with folder.reading(INFO, CORRECT):
        text = folder.read(INFO).removeprefix(BOM_UTF8)
    try:
        info = Info.model_validate_json(text)
    except ValidationError as error:
        is_v1 = re.search(rb'"codebase_version":\s*"v1', text)
        remedy = "Convert it to v2 or v3 with LeRobot's scripts." if is_v1 else CORRECT
        raise BadEpisode(
            f"{folder / INFO} describes no LeRobot v2 or v3 dataset: {first_problem(error)}. {remedy}"
        ) from None
    info.features = {name: feature for name, feature in info.features.items() if not is_ignored(name, settings)}
    for name, feature in info.features.items():
        if feature.is_unknown_camera(name):
            raise BadEpisode(
                f"{folder / INFO} gives {name} the unknown dtype {feature.dtype!r}. Change it to 'video' for MP4s or "
                f"to 'image' for pictures in the data files, or set `ignore = [{name!r}]` in robomind.toml."
            )
    if info.storage_format not in (None, "lerobot"):
        raise RobomindError(
            f"{folder.root} is stored as {info.storage_format!r}, not as Parquet and MP4 files. "
            "Import the dataset that it was made from, or move it out of the data folder."
        )
    return info


@lru_cache(maxsize=16)
def info_at(folder: Folder, ignore: tuple[str, ...], version: str) -> Info:
    """Read once in each worker, for all of a dataset's episodes."""
    return read_info(folder, DatasetSettings(ignore=ignore))
