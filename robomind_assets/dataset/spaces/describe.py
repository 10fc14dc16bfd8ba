"""A release's action space, from what its layout says of the robot's arms."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from robomind_assets.dataset.options import one_of
from robomind_assets.dataset.spaces.action_space import ActionSpace, Part
from robomind_assets.dataset.spaces.rotations import COMPONENTS
from robomind_assets.dataset.spaces.slots import pose_names
from robomind_assets.dataset.spaces.timeline import Timeline
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import ACTION, STATE, Arm, Array


@dataclass(frozen=True)
class SpaceOptions:
    """The options of `Dataset.windows` that choose an action space."""

    space: Literal["joints", "pose"] = "joints"
    actions: Literal["absolute", "relative", "delta"] = "absolute"
    rotation: str = "6d"
    grippers: Literal["recorded", "unit"] = "recorded"

    def __post_init__(self) -> None:
        one_of("space", self.space, ("joints", "pose"))
        one_of("actions", self.actions, ("absolute", "relative", "delta"))
        one_of("rotation", self.rotation, tuple(COMPONENTS))
        one_of("grippers", self.grippers, ("recorded", "unit"))
        if self.space == "joints" and self.rotation != "6d":
            raise RobomindError(f'rotation="{self.rotation}" applies to poses. Add space="pose", or leave it out.')


def unknown_arms(dataset: str) -> RobomindError:
    return RobomindError(
        f"This release of {dataset} does not say which components are an arm's joints, gripper or pose. For a built-in "
        f"robot, run `robomind build` again. For another, first name them under [datasets.{dataset}.arms.right] in "
        'robomind.toml, as in joints = "joint_{0..5}" and gripper = "gripper".'
    )


def describe_space(timeline: Timeline, options: SpaceOptions) -> ActionSpace:
    """Without a normalizer."""
    dataset, layout = timeline.store.release.dataset, timeline.store.columns.usual_layout
    names = {key: list(own) for key, own in layout.recipe.features.items()}
    if options != SpaceOptions() and not layout.arms:
        raise unknown_arms(dataset)
    if (options.actions != "absolute" or options.space == "pose") and len(names) < 2:
        raise RobomindError(f"{dataset} needs both a state and an action for this. Set them in robomind.toml.")
    parts = []
    for arm in layout.arms:
        table = f"[datasets.{dataset}.arms.{arm.side}]"
        parts.append(_pose(arm, table) if options.space == "pose" else _joints(timeline, arm, options, table))
        if arm.gripper:
            if options.grippers == "unit" and not arm.gripper_range:
                raise RobomindError(
                    f"It is not known which way the {arm.side} gripper of {dataset} closes. Set "
                    f'`gripper_range = [OPEN, CLOSED]` under {table} and build again, or leave out grippers="unit".'
                )
            at = _positions(names, arm.gripper)
            span = list(arm.gripper_range or ()) if options.grippers == "unit" else []
            parts.append(Part("gripper", arm.side, at, at, span=span))
    named = {name for arm in layout.arms for name in (*arm.joints, *arm.gripper)}
    others = {key: [at for at, name in enumerate(own) if name not in named] for key, own in names.items()}
    rates = np.unique(timeline.store.release.episodes["fps"].to_numpy())
    fps = timeline.fps or (float(rates[0]) if len(rates) == 1 else None)
    space = ActionSpace(dataset, fps, options.actions, options.rotation, parts, names, names)
    if options.space == "pose":
        return _end_to_end(space)
    return replace(space, parts=[*parts, Part("other", "", others, others)]) if any(others.values()) else space


def joints_by_position(timeline: Timeline) -> Array:
    """Which components of the action are joints, for trainers that subtract the state's component at that position."""
    space = describe_space(timeline, SpaceOptions(actions="relative"))
    joints = [part.robot for part in space.parts if part.is_arm]
    if any(at[STATE] != at[ACTION] for at in joints):
        raise RobomindError(
            f"The trainer subtracts the state by position, and {space.dataset} has its joints elsewhere in the "
            "state than in the action. Order `state` and `action` alike in robomind.toml, or use absolute actions."
        )
    return np.isin(np.arange(len(space.names[ACTION])), [position for at in joints for position in at[ACTION]])


def space_by_position(timeline: Timeline, is_relative: Array, names: dict[str, list[str]] | None = None) -> ActionSpace:
    """What LeRobot, openpi and GR00T make of an action: the state is subtracted by position, and no angle wraps."""
    names = names or {key: list(own) for key, own in timeline.store.columns.canonical.items()}
    relative = np.flatnonzero(is_relative).tolist()
    if relative and relative[-1] >= len(names.get(STATE, ())):
        raise RobomindError(
            "The state is narrower than the action, so the trainer cannot subtract it. Use absolute actions."
        )
    joints = dict.fromkeys(names, relative)
    others = {key: [at for at in range(len(own)) if at not in relative] for key, own in names.items()}
    parts = [Part("joints", "", joints, joints), Part("other", "", others, others)]
    actions: Literal["relative", "absolute"] = "relative" if relative else "absolute"
    return ActionSpace(timeline.store.release.dataset, timeline.fps, actions, "6d", parts, names, names)


def _positions(names: dict[str, list[str]], wanted: tuple[str, ...]) -> dict[str, list[int]]:
    return {key: [own.index(name) for name in wanted if name in own] for key, own in names.items()}


def _joints(timeline: Timeline, arm: Arm, options: SpaceOptions, table: str) -> Part:
    at = _positions({key: list(own) for key, own in timeline.store.columns.canonical.items()}, arm.joints)
    part = Part("joints", arm.side, at, at)
    if options.actions == "absolute":
        return part
    if not at[STATE] or len(at[STATE]) != len(at[ACTION]):
        raise RobomindError(
            f"{options.actions.capitalize()} actions need the same joints in the state and the action, and {table} has "
            f'{len(at[STATE])} and {len(at[ACTION])}. Correct its `joints`, or use space="pose".'
        )
    # A joint wraps if either the state or the action was seen to.
    state, action = (timeline.components(key) for key in (STATE, ACTION))
    wraps = [
        (action.turn[commanded], action.lowest[commanded])
        if action.turn[commanded]
        else (state.turn[i], state.lowest[i])
        for i, commanded in zip(at[STATE], at[ACTION], strict=True)
    ]
    return replace(part, turn=[turn for turn, _ in wraps], lowest=[lowest for _, lowest in wraps])


def _pose(arm: Arm, table: str) -> Part:
    if not arm.pose:
        raise RobomindError(
            f'No end-effector pose is known for the {arm.side} arm. Use space="joints", or set `pose` and `rotation` '
            f"under {table} in robomind.toml and build again."
        )
    return Part("pose", arm.side, {}, {}, rotation=arm.rotation)


def _end_to_end(space: ActionSpace) -> ActionSpace:
    """In pose space the robot's vectors, like the model's, are each arm's pose and then its gripper."""
    robot: dict[str, list[str]] = {STATE: [], ACTION: []}
    model: dict[str, list[str]] = {STATE: [], ACTION: []}

    def appended(names: dict[str, list[str]], part: Part, rotation: str) -> dict[str, list[int]]:
        positions = {}
        for key, own in names.items():
            is_pose = part.kind == "pose"
            added = pose_names(part.side, rotation) if is_pose else [space.names[key][at] for at in part.robot[key]]
            positions[key] = list(range(len(own), len(own) + len(added)))
            own += added
        return positions

    parts = [
        replace(part, robot=appended(robot, part, part.rotation), model=appended(model, part, space.rotation))
        for part in space.parts
    ]
    return replace(space, parts=parts, robot_names=robot, names=model)
