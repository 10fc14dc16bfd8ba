"""Running LeRobot's own trainer on a release. This holds our only use of LeRobot beyond what it documents."""

import difflib
import json
import logging
import re
import shlex
import sys
import traceback
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch
from urllib.error import URLError

from robomind_assets.dataset.lerobot.meta import write_json
from robomind_assets.dataset.lerobot.view import ORIGIN_FILE, View
from robomind_assets.imports import require
from robomind_assets.model.errors import RobomindError

SET_HERE = ("dataset.repo_id", "dataset.root", "dataset.revision", "dataset.streaming")
LAST_CONFIG = "checkpoints/last/pretrained_model/train_config.json"


def train(view: View, arguments: Sequence[str]) -> None:
    """Train in this process, so that launchers such as `accelerate launch` and `torchrun` work as they are."""
    defaults = default_arguments(arguments)
    from robomind_assets.training.lerobot.backend import root_of

    dataset = [f"--dataset.repo_id=robomind/{view.release.dataset}", f"--dataset.root={root_of(view)}"]
    from lerobot.scripts import lerobot_train

    mark_as_last = lerobot_train.update_last_checkpoint

    def record_release(checkpoint: Path) -> Any:
        write_json(checkpoint / "pretrained_model" / ORIGIN_FILE, view.origin)
        return mark_as_last(checkpoint)

    with patch.object(lerobot_train, "update_last_checkpoint", record_release):
        run_lerobot([*dataset, *defaults, *arguments])


def run_lerobot(arguments: Sequence[str]) -> None:
    """`lerobot-train`, with one message for each mistake in place of a traceback or a thousand lines of usage."""
    script = require("lerobot.scripts.lerobot_train", "lerobot")
    logging.getLogger().addFilter(_is_not_the_settings)
    with (
        patch.object(sys, "argv", ["lerobot-train", *arguments]),
        patch.object(ArgumentParser, "error", _refuse_arguments),
    ):
        try:
            script.main()
        except ImportError as error:
            raise RobomindError(str(error)) from error
        except (ValueError, FileExistsError) as error:
            if "validate" not in (frame.name for frame in traceback.extract_tb(error.__traceback__)):
                raise
            raise RobomindError(str(error)) from error
        except URLError as error:
            raise RobomindError(
                f"LeRobot could not download weights ({error.reason}). To train without them, add "
                "--policy.pretrained_backbone_weights=null after the `--`."
            ) from error
        except SystemExit as stopped:
            # LeRobot has said which settings it refuses, but not why.
            cause = stopped.__context__
            while cause and (cause.__cause__ or cause.__context__):
                cause = cause.__cause__ or cause.__context__
            if cause is stopped.__context__:
                raise
            raise RobomindError(str(cause)) from None


def _is_not_the_settings(record: logging.LogRecord) -> bool:
    """LeRobot logs hundreds of lines of them, which every checkpoint's train_config.json holds too."""
    return not (record.funcName == "train" and str(record.msg).startswith("{"))


def _refuse_arguments(parser: ArgumentParser, message: str) -> NoReturn:
    known = re.findall(r"--[\w.]+", parser.format_usage())
    mistyped = [name for name in re.findall(r"--[\w.]+", message) if name not in known]
    nearest = [match for name in mistyped for match in difflib.get_close_matches(name, known, n=1)]
    suggestion = f"Did you mean {' '.join(nearest)}?" if nearest else "`robomind train -- --help` lists its options."
    raise RobomindError(f"lerobot-train: {message}. {suggestion}")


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
    if given.get("resume", "").lower() != "true":
        return None
    config = Path(given.get("config_path") or given.get("output_dir") or "OUTPUT_DIR")
    if "config_path" not in given or (config / LAST_CONFIG).exists():
        raise RobomindError(f"To resume, name the checkpoint: --config_path={shlex.quote(str(config / LAST_CONFIG))}")
    file = (config.parent if config.is_file() else config) / ORIGIN_FILE
    return json.loads(file.read_bytes()) if file.exists() else None


def _options(arguments: Sequence[str]) -> dict[str, str]:
    """Both `--name=value` and `--name value`."""
    pairs = zip(arguments, [*arguments[1:], ""], strict=False)
    parts = ((each[2:].partition("="), following) for each, following in pairs if each.startswith("--"))
    return {name: value if equals else following for (name, equals, value), following in parts}
