"""What openpi and GR00T need beyond a LeRobot v2.1 dataset: their own files, and the lines that use them."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from robomind_assets.dataset.lerobot.meta import write_json
from robomind_assets.dataset.lerobot.statistics import action_statistics, measure
from robomind_assets.dataset.lerobot.view import View
from robomind_assets.dataset.options import one_of, whole_number
from robomind_assets.dataset.spaces.describe import SpaceOptions, describe_space, joints_by_position
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import ACTION, STATE, Array

HORIZONS = {"openpi": 50, "groot": 16}
OPENPI_CAMERAS = {"base": "image", "left_wrist": "left_wrist_image", "right_wrist": "right_wrist_image"}
GROOT_TASK = "human.task_description"


@dataclass(frozen=True)
class Trainer:
    """Its statistics are of chunks of `horizon` actions, which are relative or absolute. The data stay absolute."""

    name: str
    horizon: int
    actions: str

    @classmethod
    def chosen(cls, name: str, horizon: int | None, actions: str | None) -> Trainer | None:
        """None for LeRobot's own trainer, which needs nothing more."""
        if one_of("trainer", name, ("lerobot", *HORIZONS)) == "lerobot":
            if horizon is not None or actions is not None:
                raise RobomindError("--horizon and --actions apply to the statistics for openpi or groot. Add --for.")
            return None
        steps = HORIZONS[name] if horizon is None else whole_number("horizon", horizon, 1)
        return cls(name, steps, one_of("actions", actions or "relative", ("relative", "absolute")))

    def names(self, view: View) -> dict[str, str]:
        """The features that this trainer knows by other names."""
        if self.name == "groot":
            return {}
        slots = view.store.columns.in_slots(view.columns)
        return {STATE: "state", ACTION: "actions"} | {key: OPENPI_CAMERAS[slot] for slot, key in slots.items()}

    def write(self, view: View, meta: Path, statistics: dict[str, dict[str, Array]]) -> None:
        """`statistics` are the train split's, by feature."""
        offsets, is_relative = np.arange(self.horizon), self._is_relative(view)
        if self.name == "openpi":
            # openpi takes its own statistics over every frame's chunk, padded at the episode's end.
            chunks = action_statistics(view, is_relative, offsets, pad=True)
            both = {"state": statistics[STATE], "actions": chunks}
            listed = {key: _only(own, "mean", "std", "q01", "q99") for key, own in both.items()}
            write_json(meta / "norm_stats.json", {"norm_stats": listed})
            return
        spans = _groot_spans(view)
        videos = {name: {"original_key": key} for name, key in _groot_videos(view).items()}
        write_json(
            meta / "modality.json",
            spans | {"video": videos, "annotation": {GROOT_TASK: {"original_key": "task_index"}}},
        )
        # GR00T computes all its statistics again if any float feature lacks them.
        numbers = {key: own for key, own in statistics.items() if key not in view.meta.camera_keys}
        others = tuple(key for key in view.meta.features if key != "timestamp")
        numbers |= measure(view, range(view.meta.total_frames), 1, skip=others)
        names = ("mean", "std", "min", "max", "q01", "q99")
        write_json(meta / "stats.json", {key: _only(own, *names) for key, own in numbers.items()})
        if is_relative.any():
            steps = _only(action_statistics(view, is_relative, offsets, per_step=True), *names)
            relative = {
                part: {name: values[:, span["start"] : span["end"]] for name, values in steps.items()}
                for part, span in spans["action"].items()
                if is_relative[span["start"]]
            }
            write_json(meta / "relative_stats.json", relative)

    def usage(self, view: View, folder: Path) -> str:
        """It raises for a view that this trainer cannot take."""
        if not ({STATE, ACTION} <= view.columns.keys() and view.of_split("train").has_episodes):
            raise RobomindError(f"{self.name} needs a state, an action and train episodes. Export --for lerobot.")
        return "\n".join((self._openpi_usage if self.name == "openpi" else self._groot_usage)(view, folder))

    def _is_relative(self, view: View) -> Array:
        if self.actions == "relative":
            return joints_by_position(view.timeline)
        return np.zeros(len(view.store.columns.canonical[ACTION]), bool)

    def _openpi_usage(self, view: View, folder: Path) -> Iterator[str]:
        keys = ", ".join(self.names(view).get(key, key) for key in view.columns)
        home = shlex.quote(str(folder.parent))
        yield f"With HF_LEROBOT_HOME={home} and action_horizon={self.horizon}, in your data config:"
        yield f"    repo_id={folder.name!r},"
        yield f"    assets=AssetsConfig(assets_dir={str(folder)!r}, asset_id='meta'),"
        yield "    base_config=DataConfig(prompt_from_task=True),"
        yield f"Repack these features for your robot's input transform: {keys}, prompt."
        if self.actions == "relative":
            runs = [len(list(run)) * (1 if is_joint else -1) for is_joint, run in groupby(self._is_relative(view))]
            yield "The statistics are of relative actions, so add to its data transforms:"
            yield f"    mask = transforms.make_bool_mask({', '.join(map(str, runs))})"
            yield "    .push(inputs=[transforms.DeltaActions(mask)], outputs=[transforms.AbsoluteActions(mask)])"

    def _groot_usage(self, view: View, folder: Path) -> Iterator[str]:
        spans, is_relative = _groot_spans(view), self._is_relative(view)
        kinds = ["RELATIVE" if is_relative[span["start"]] else "ABSOLUTE" for span in spans["action"].values()]
        path = shlex.quote(str(folder))
        yield f"Fine-tune with --dataset-path {path} --embodiment-tag NEW_EMBODIMENT, and this modality config:"
        yield f"    'video': ModalityConfig(delta_indices=[0], modality_keys={list(_groot_videos(view))}),"
        yield f"    'state': ModalityConfig(delta_indices=[0], modality_keys={list(spans['state'])}),"
        yield f"    'action': ModalityConfig(delta_indices=list(range({self.horizon})),"
        yield f"        modality_keys={list(spans['action'])},"
        yield "        action_configs=[ActionConfig(rep=ActionRepresentation[rep], type=ActionType.NON_EEF,"
        yield f"            format=ActionFormat.DEFAULT) for rep in {kinds}]),"
        yield f"    'language': ModalityConfig(delta_indices=[0], modality_keys=['annotation.{GROOT_TASK}']),"


def _only(statistics: dict[str, Any], *names: str) -> dict[str, Array]:
    return {name: statistics[name] for name in names}


def _groot_videos(view: View) -> dict[str, str]:
    cameras = view.store.columns.cameras
    colour = [key for key in view.meta.camera_keys if cameras[view.columns[key]].kind == "colour"]
    return {re.sub(r"\W", "_", cameras[view.columns[key]].name): key for key in colour}


def _groot_spans(view: View) -> dict[str, dict[str, dict[str, int]]]:
    """The state's and the action's components by arm and gripper. A part that lies in several runs gets numbers."""
    spans: dict[str, dict[str, dict[str, int]]] = {"state": {}, "action": {}}
    for part in describe_space(view.timeline, SpaceOptions()).parts:
        name = {"joints": f"{part.side}_arm", "gripper": f"{part.side}_gripper"}.get(part.kind, "other")
        for modality, key in (("state", STATE), ("action", ACTION)):
            positions = np.array(sorted(part.robot[key]))
            runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1) if len(positions) else []
            for number, run in enumerate(runs):
                spans[modality][f"{name}_{number}" if number else name] = {
                    "start": int(run[0]),
                    "end": int(run[-1]) + 1,
                }
    return spans
