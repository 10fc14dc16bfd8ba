"""Running LeRobot's own trainer on a release or a mixture. It goes beyond what LeRobot documents, as `sources` does."""

import difflib
import json
import logging
import re
import shlex
import sys
import traceback
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn
from unittest.mock import patch
from urllib.error import URLError

import numpy as np

from robomind_assets.dataset.lerobot.meta import write_json
from robomind_assets.dataset.lerobot.view import ORIGIN_FILE, View
from robomind_assets.dataset.spaces import action_space
from robomind_assets.dataset.spaces.action_space import save_spaces
from robomind_assets.imports import require
from robomind_assets.model.errors import RobomindError
from robomind_assets.training.lerobot.patch import patch_lerobot

if TYPE_CHECKING:
    from robomind_assets.reading import PublishedMixture

SET_HERE = ("dataset.repo_id", "dataset.root", "dataset.revision", "dataset.streaming")
NUMBERED = {"dataset.episodes": "IN", "dataset.exclude_episodes": "NOT IN"}
LAST_CONFIG = "checkpoints/last/pretrained_model/train_config.json"


def train(data: View | tuple[PublishedMixture, str | None], arguments: Sequence[str], runs: bool = False) -> None:
    """Train on a release, or on a mixture with its filter. With `runs`, video is shuffled in runs.

    It runs in this process, so that launchers such as `accelerate launch` and `torchrun` work as they are.
    """
    defaults, given = default_arguments(arguments), _options(arguments)
    # No `quick_imports`: Triton reports frozen objects as leaks when the process ends.
    import robomind_assets.training.lerobot.backend  # noqa: F401 (it says how to install LeRobot)

    script = require("lerobot.scripts.lerobot_train", "lerobot")
    from robomind_assets.training.lerobot.in_runs import in_runs
    from robomind_assets.training.lerobot.masked_loss import MaskedLoss
    from robomind_assets.training.lerobot.sources import MixtureSource, ReleaseSource, Source

    is_told = "policy.relative_exclude_joints" in given or given.get("resume", "").lower() == "true"
    source: Source = ReleaseSource(data, not is_told) if isinstance(data, View) else MixtureSource(*data)
    name = source.origin.get("dataset") or source.origin["mixture"]
    mark_as_last, preprocess, make_loaders = (
        script.update_last_checkpoint,
        script._preprocess_dataset_batch,
        script.make_dataloaders,
    )
    check_settings, loss = script.TrainPipelineConfig.validate, MaskedLoss()
    begun = resumed_origin(arguments) or {}
    samplers: list[Any] = []
    runs = runs or begun.get("shuffle") == "runs"

    def allow_own_split(config: Any) -> None:
        """LeRobot refuses `eval_steps` without a share of the train episodes to hold out."""
        steps, config.eval_steps = config.eval_steps, 0
        check_settings(config)
        config.eval_steps = steps
        if config.dataset.eval_split:
            raise RobomindError(
                "Set --dataset.eval_split=0: it holds out episodes that are in the statistics. --eval_steps alone "
                "validates on the release's val split, which `validation_fraction` in robomind.toml can make."
            )

    def record_origin(checkpoint: Path) -> Any:
        order = {"shuffle": "runs", "pools": getattr(samplers[0], "pools", None)} if runs else {}
        write_json(checkpoint / "pretrained_model" / ORIGIN_FILE, source.origin | order)
        save_spaces(checkpoint / "pretrained_model" / action_space.FILE_NAME, source.action_spaces)
        return mark_as_last(checkpoint)

    def note_mask(batch: dict[str, Any], *others: Any) -> Any:
        loss.expect(batch.get("action_mask"))
        return preprocess(batch, *others)

    def adapt_loaders(config: Any, *others: Any) -> tuple[Any, Any]:
        training, validation = make_loaders(config, *others)
        training = in_runs(training, begun.get("pools")) if runs else training
        samplers.append(training.sampler)
        return training, _thinned(validation, config.max_eval_samples)

    with (
        patch.object(script.TrainPipelineConfig, "validate", allow_own_split),
        patch.object(script, "make_train_eval_datasets", source.datasets),
        patch.object(script, "make_dataloaders", adapt_loaders),
        patch.object(script, "_preprocess_dataset_batch", note_mask),
        patch.object(script, "update_last_checkpoint", record_origin),
        nullcontext() if isinstance(data, View) else loss.installed(),
    ):
        run_lerobot([f"--dataset.repo_id=robomind/{name}", f"--dataset.root={source.root()}", *defaults, *arguments])


def _thinned(loader: Any, most: int) -> Any:
    """LeRobot applies `max_eval_samples` to its own storage format only. These are evenly spaced."""
    if loader is not None and 0 < most < len(loader.dataset):
        loader.batch_sampler.sampler = np.linspace(0, len(loader.dataset) - 1, most).round().astype(int).tolist()
    return loader


def run_lerobot(arguments: Sequence[str]) -> None:
    """`lerobot-train`, with one message for each mistake in place of a traceback or a thousand lines of usage."""
    script = require("lerobot.scripts.lerobot_train", "lerobot")
    patch_lerobot()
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
    for name, test in NUMBERED.items():
        if name in given:
            raise RobomindError(
                f"Leave out --{name}: LeRobot numbers the episodes anew, so these would be others than the report "
                f'shows. Write --where "episode_index {test} ({given[name].strip("[]")})" before the `--`.'
            )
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
    parts = ((word[2:].partition("="), following) for word, following in pairs if word.startswith("--"))
    return {name: value if equals else following for (name, equals, value), following in parts}
