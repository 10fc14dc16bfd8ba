"""RoboTwin's folders: `<task>/<setting>/data/episode<N>.hdf5`, beside `instructions/episode<N>.json`."""

import re
from collections.abc import Callable

from pydantic import BaseModel, ValidationError

from robomind_assets.formats.base import Labels
from robomind_assets.formats.hdf5.robots import ROBOTWIN
from robomind_assets.model.errors import RobomindError, first_problem
from robomind_assets.model.layout import Layout
from robomind_assets.model.records import RawFile

ROBOTWIN_FILE = re.compile(r"(?P<folder>.*/(?P<task>[^/]+)/(?P<setting>[^/]+))/data/(?P<episode>episode\d+)\.hdf5")
# Such as demo_clean and aloha-agilex_randomized_500. Any other folder is taken for the task's.
SETTING = re.compile(r"clean|randomized")


class _Instructions(BaseModel):
    """The `unseen` ones are for evaluation."""

    seen: list[str] = []


def is_episode(raw: RawFile) -> bool:
    return bool(ROBOTWIN_FILE.fullmatch(raw.path) and raw.source_layout) and (
        Layout.parse(raw.source_layout).robot == ROBOTWIN
    )


def labels(path: str, read_text: Callable[[str], str | None]) -> Labels:
    (place,) = ROBOTWIN_FILE.finditer(path)
    sidecar = f"{place['folder']}/instructions/{place['episode']}.json"
    try:
        seen = _Instructions.model_validate_json(read_text(sidecar) or "{}").seen
    except ValidationError as error:
        raise RobomindError(f"{sidecar}: {first_problem(error)}. Correct it, or remove it.") from None
    task = place["task" if SETTING.search(place["setting"]) else "setting"]
    return Labels(task=task, instruction=next(iter(seen), None))
