"""From one robot's own state and commands to a model's inputs and targets, and back. It is plain data."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from robomind_assets.dataset.normalizer import Normalizer
from robomind_assets.dataset.spaces import rotations
from robomind_assets.dataset.spaces.rotations import Array
from robomind_assets.model.errors import RobomindError, unknown

# As in `model.layout`, which needs pydantic.
STATE, ACTION = "observation.state", "action"
FILE_NAME = "robomind_actions.json"
FILE_FORMAT = 1


@dataclass(frozen=True)
class Part:
    """Some components of the state and the action. `robot` and `model` give their positions in each, by feature.

    A pose's `rotation` is the form that the robot has. A joint with a `turn` above 0 wraps, from `lowest` on.
    A gripper with a `span`, its values when open and closed, is put on a scale from 0 to 1.
    """

    kind: Literal["joints", "pose", "gripper", "other"]
    side: str
    robot: dict[str, list[int]]
    model: dict[str, list[int]]
    rotation: str = ""
    turn: list[float] = field(default_factory=list)
    lowest: list[float] = field(default_factory=list)
    span: list[float] = field(default_factory=list)

    @property
    def is_arm(self) -> bool:
        """Only arms are made relative."""
        return self.kind in ("joints", "pose")

    def difference(self, values: Array, reference: Array) -> Array:
        if self.kind == "pose":
            return rotations.compose(rotations.inverse(reference), values)
        return shortest(values - reference, self.turn)

    def accumulate(self, steps: Array, start: Array) -> Array:
        """Undo differences from the step before. Time is the last axis but one."""
        if self.kind != "pose":
            return np.asarray(start + steps.cumsum(axis=-2))
        poses = [start]
        for step in range(steps.shape[-2]):
            poses.append(rotations.compose(poses[-1], steps[..., step : step + 1, :]))
        return np.concatenate(poses[1:], axis=-2)


@dataclass(frozen=True)
class ActionSpace:
    """How one dataset's state and action were shown to a model.

    `robot_names` name the components of the robot's own state and command, and `names` those of the model's.
    `fps` is the rate of the model's steps, or None if the episodes had several.
    """

    dataset: str
    fps: float | None
    actions: Literal["absolute", "relative", "delta"]
    rotation: str
    parts: list[Part]
    robot_names: dict[str, list[str]]
    names: dict[str, list[str]]
    normalizer: Normalizer | None = None

    def encode_state(self, state: Any) -> Array:
        """The robot's state, shaped (..., components), as the model takes it."""
        return self._normalized(STATE, self.join(STATE, self.split(STATE, self._checked(STATE, state, True))))

    def encode_action(self, action: Any, state: Any = None) -> Array:
        """The robot's commands as the model's targets. `state` is the robot's own at the anchor.

        `action` has one more axis than `state`, for time, or is a single step.
        """
        action = self._checked(ACTION, action, True)
        if self.actions == "absolute":
            return self._normalized(ACTION, self.join(ACTION, self.split(ACTION, action)))
        state = self._checked(STATE, state, True)
        chunk = _as_chunk(action, state)
        values, references = self.split(ACTION, chunk), self.split(STATE, state[..., None, :])
        if self.actions == "delta":
            references = [
                np.concatenate([start, steps[..., :-1, :]], axis=-2) if part.is_arm else start
                for part, start, steps in zip(self.parts, references, values, strict=True)
            ]
        return self._normalized(ACTION, self.join(ACTION, values, references).reshape(*action.shape[:-1], -1))

    def restore(self, action: Any, state: Any = None) -> Array:
        """A model's output as the robot's own commands, in float32. Arrays and tensors are taken.

        `state` is the anchor's as the model got it. Absolute actions need none.
        """
        action = self._checked(ACTION, action, False)
        chunk = self._denormalized(ACTION, action)
        if self.actions != "absolute":
            state = self._denormalized(STATE, self._checked(STATE, state, False))
            chunk, state = _as_chunk(chunk, state), state[..., None, :]
        commands = np.zeros((*chunk.shape[:-1], len(self.robot_names[ACTION])), np.float32)
        for part in self.parts:
            values = self._of_model(part, ACTION, chunk)
            if part.is_arm and self.actions != "absolute":
                start = self._of_model(part, STATE, state)
                if self.actions == "delta":
                    values = part.accumulate(values, start)
                else:
                    values = rotations.compose(start, values) if part.kind == "pose" else start + values
                values = within_turn(values, part.turn, part.lowest)
            if part.kind == "pose":
                values = rotations.from_pose(values, part.rotation)
            elif part.span:
                values = part.span[0] + values * (part.span[1] - part.span[0])
            commands[..., part.robot[ACTION]] = values
        return commands.reshape(*action.shape[:-1], -1)

    def mask(self, key: str) -> Array:
        """Which of the model's components this robot has."""
        return np.isin(np.arange(len(self.names[key])), [at for part in self.parts for at in part.model[key]])

    def split(self, key: str, values: Array) -> list[Array]:
        """The robot's values of each part, with rotations as quaternions and grippers on their scale."""
        parts = []
        for part in self.parts:
            own = values[..., _run(part.robot[key])]
            if part.kind == "pose":
                own = rotations.to_pose(own, part.rotation)
            elif part.span:
                own = (own - part.span[0]) / (part.span[1] - part.span[0])
            parts.append(own)
        return parts

    def join(self, key: str, values: Sequence[Array], references: Sequence[Array] | None = None) -> Array:
        """The model's values before normalising, from what `split` gave. Arms are made relative to `references`."""
        joined = np.zeros_like(values[0], np.float32, shape=(*values[0].shape[:-1], len(self.names[key])))
        for number, (part, own) in enumerate(zip(self.parts, values, strict=True)):
            if references and part.is_arm:
                own = part.difference(own, references[number])
            joined[..., _run(part.model[key])] = rotations.from_pose(own, self.rotation) if part.kind == "pose" else own
        return joined

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON file that `ActionSpace.load` reads."""
        save_spaces(path, [self])

    @classmethod
    def load(cls, path: str | os.PathLike[str], dataset: str | int | None = None) -> ActionSpace:
        """Read a saved file, or the one in a checkpoint's `pretrained_model` folder.

        A mixture's file holds several, and `dataset` chooses one by its name or its `dataset_index`.
        """
        file = Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)
        try:
            saved = json.loads(file.read_bytes())
            if saved["format"] != FILE_FORMAT:
                raise RobomindError(f"{file} was written by a later robomind_assets. Install that version.")
            spaces = [cls.from_json(space) for space in saved["spaces"]]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise RobomindError(
                f"{file} holds no action space ({error!r}). Name a saved {FILE_NAME}, or a checkpoint's folder such "
                "as RUN/checkpoints/last/pretrained_model."
            ) from error
        return choose_space(spaces, dataset)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> ActionSpace:
        parts = [Part(**part) for part in saved["parts"]]
        normalizer = Normalizer(**saved["normalizer"]) if saved["normalizer"] else None
        return replace(cls(**saved), parts=parts, normalizer=normalizer)

    def _of_model(self, part: Part, key: str, values: Array) -> Array:
        own = values[..., part.model[key]]
        return rotations.to_pose(own, self.rotation) if part.kind == "pose" else own

    def _normalized(self, key: str, values: Array) -> Array:
        return np.ascontiguousarray(self.normalizer.normalize(key, values) if self.normalizer else values)

    def _denormalized(self, key: str, values: Array) -> Array:
        values = values.astype(np.float64)
        return self.normalizer.denormalize(key, values) if self.normalizer else values

    def _checked(self, key: str, values: Any, of_robot: bool) -> Array:
        if values is None:
            raise RobomindError(f"These actions are {self.actions}, so give the anchor's state as well.")
        array = np.asarray(values.detach().cpu().double() if hasattr(values, "detach") else values)
        names = (self.robot_names if of_robot else self.names)[key]
        if array.shape[-1:] != (len(names),):
            owner = "robot" if of_robot else "model"
            raise RobomindError(f"{key} has the shape {array.shape}, and the {owner}'s has {len(names)} components.")
        return array


def save_spaces(path: str | os.PathLike[str], spaces: Sequence[ActionSpace]) -> None:
    saved = {"format": FILE_FORMAT, "spaces": [asdict(space) for space in spaces]}
    Path(path).write_text(json.dumps(saved) + "\n", encoding="utf-8")


def choose_space(spaces: Sequence[ActionSpace], dataset: str | int | None) -> ActionSpace:
    names = [space.dataset for space in spaces]
    found = [space for number, space in enumerate(spaces) if dataset in (None, number, space.dataset)]
    if not found:
        raise unknown("dataset", dataset, names)
    if any(space != found[0] for space in found):
        raise RobomindError(f"Say which dataset's robot this is, by name or by dataset_index: {', '.join(names)}.")
    return found[0]


def shortest(differences: Array, turn: Sequence[float]) -> Array:
    """Differences of angles, the shorter way round in the components that have a turn."""
    if not any(turn):
        return differences
    turns = np.array(turn, differences.dtype)
    whole_turns = np.round(differences / np.where(turns, turns, 1))
    return np.asarray(differences - turns * whole_turns)


def within_turn(angles: Array, turn: Sequence[float], lowest: Sequence[float]) -> Array:
    if not any(turn):
        return angles
    middle = np.add(lowest, np.divide(turn, 2))
    return np.asarray(middle + shortest(angles - middle, turn))


def _as_chunk(action: Array, state: Array) -> Array:
    if action.shape[:-1] == state.shape[:-1]:
        return action[..., None, :]
    if action.shape[:-2] != state.shape[:-1]:
        raise RobomindError(f"Actions of shape {action.shape} need one state for each chunk, not {state.shape}.")
    return action


def _run(positions: list[int]) -> slice | list[int]:
    """A slice where one will do, since it copies nothing."""
    is_run = bool(positions) and positions == list(range(positions[0], positions[-1] + 1))
    return slice(positions[0], positions[-1] + 1) if is_run else positions
