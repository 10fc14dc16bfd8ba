"""Running LeRobot's own trainer on a release. This holds our only use of LeRobot beyond what it documents."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

from robomind_assets.errors import RobomindError
from robomind_assets.training.lerobot.meta import write_json
from robomind_assets.training.lerobot.view import ORIGIN_FILE, View

SET_HERE = ("dataset.repo_id", "dataset.root", "dataset.revision", "dataset.streaming")


def train(view: View, arguments: Sequence[str]) -> None:
    """Train in this process, so that launchers such as `accelerate launch` and `torchrun` work as they are."""
    defaults = default_arguments(arguments)
    from robomind_assets.training.lerobot.backend import root_of

    root = root_of(view)
    from lerobot.scripts import lerobot_train

    mark_as_last = lerobot_train.update_last_checkpoint

    def record_release(checkpoint: Path) -> Any:
        write_json(checkpoint / "pretrained_model" / ORIGIN_FILE, view.origin)
        return mark_as_last(checkpoint)

    dataset = [f"--dataset.repo_id=robomind/{view.release.dataset}", f"--dataset.root={root}"]
    with (
        patch.object(sys, "argv", ["lerobot-train", *dataset, *defaults, *arguments]),
        patch.object(lerobot_train, "update_last_checkpoint", record_release),
    ):
        try:
            lerobot_train.main()
        except (FileExistsError, ImportError) as error:
            raise RobomindError(str(error)) from error


def default_arguments(arguments: Sequence[str]) -> list[str]:
    """Left to itself, LeRobot uploads the model and the run's metrics. Here it does so only when told to."""
    given = _options(arguments)
    if taken := [name for name in SET_HERE if name in given]:
        raise RobomindError(f"Leave out --{taken[0]}: the dataset is the release. Choose it before the `--`.")
    model = "reward_model" if any(name.startswith("reward_model.") for name in given) else "policy"
    defaults = {f"{model}.push_to_hub": "false"}
    if not given.keys() & {f"{model}.type", f"{model}.path", "config_path"}:
        defaults["policy.type"] = "act"
    if not any(name.startswith("trackio.") for name in given):
        defaults["trackio.enable"] = "false"
    if "trackio.space_id" not in given:
        defaults["trackio.push_to_hub"] = "false"
    return [f"--{name}={value}" for name, value in defaults.items() if name not in given]


def resumed_origin(arguments: Sequence[str]) -> dict[str, Any] | None:
    """What the checkpoint that these arguments resume was trained on, if it says."""
    given = _options(arguments)
    if given.get("resume", "").lower() != "true" or "config_path" not in given:
        return None
    config = Path(given["config_path"])
    file = (config.parent if config.is_file() else config) / ORIGIN_FILE
    return json.loads(file.read_bytes()) if file.exists() else None


def _options(arguments: Sequence[str]) -> dict[str, str]:
    """Both `--name=value` and `--name value`."""
    pairs = zip(arguments, [*arguments[1:], ""], strict=False)
    parts = ((each[2:].partition("="), following) for each, following in pairs if each.startswith("--"))
    return {name: value if equals else following for (name, equals, value), following in parts}
