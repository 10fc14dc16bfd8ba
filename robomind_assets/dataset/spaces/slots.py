"""The fixed places that unlike robots share: the left arm and gripper, the right ones, both hands, and the rest."""

from dataclasses import replace
from itertools import count

import numpy as np

from robomind_assets.dataset.normalizer import Normalizer
from robomind_assets.dataset.spaces.action_space import ActionSpace, Part
from robomind_assets.dataset.spaces.rotations import COMPONENTS
from robomind_assets.model.errors import RobomindError

SIDES = ("left", "right")
JOINTS = 7
HAND_WIDTHS = (12, 6, 0)
WIDEST = 1024


def pose_names(side: str, rotation: str) -> list[str]:
    return [f"{side}_{name}" for name in ("x", "y", "z", *COMPONENTS[rotation])]


def slot_names(width: int, rotation: str | None) -> list[str]:
    """`rotation` is None in joint space. The names depend on nothing else, so any two mixtures agree."""
    names = []
    for side in SIDES:
        names += pose_names(side, rotation) if rotation else [f"{side}_joint_{number}" for number in range(JOINTS)]
        names.append(f"{side}_gripper")
    fingers = next(fingers for fingers in HAND_WIDTHS if 2 * fingers <= max(0, width - len(names)))
    names += [f"{side}_hand_{number}" for side in SIDES for number in range(fingers)]
    return names + [f"other_{number}" for number in range(width - len(names))]


def in_slots(space: ActionSpace, width: int) -> ActionSpace:
    """The same space with every component in its slot. Empty slots are 0, before normalising and after."""
    rotation = space.rotation if any(part.kind == "pose" for part in space.parts) else None
    wanted = [{key: _slots_of(part, key, space.rotation) for key in space.names} for part in space.parts]
    needed = {name for by_key in wanted for names in by_key.values() for name in names}

    def fits(width: int) -> bool:
        return len(names := slot_names(width, rotation)) == width and needed <= set(names)

    if not needed <= set(slot_names(WIDEST, rotation)):
        raise RobomindError(
            f"{space.dataset} has an arm of more than {JOINTS} joints or a hand of more than {HAND_WIDTHS[0]}, which "
            "no slots hold. Leave the further components out of `arms` in robomind.toml: they then go to `other`."
        )
    if not fits(width):
        enough = next(filter(fits, count(width)))
        raise RobomindError(f"{space.dataset} does not fit into width={width}. Give a width of {enough}.")
    names = slot_names(width, rotation)
    parts = [
        replace(part, model={key: list(map(names.index, own)) for key, own in by_key.items()})
        for part, by_key in zip(space.parts, wanted, strict=True)
    ]

    def moved(by_key: dict[str, list[float]], empty: float) -> dict[str, list[float]]:
        arrays = {key: np.full((*np.shape(values)[:-1], width), empty) for key, values in by_key.items()}
        for key, array in arrays.items():
            for before, after in zip(space.parts, parts, strict=True):
                array[..., after.model[key]] = np.array(by_key[key])[..., before.model[key]]
        return {key: array.tolist() for key, array in arrays.items()}

    normalizer = space.normalizer and Normalizer(moved(space.normalizer.mean, 0.0), moved(space.normalizer.scale, 1.0))
    return replace(space, parts=parts, names=dict.fromkeys(space.names, names), normalizer=normalizer)


def _slots_of(part: Part, key: str, rotation: str) -> list[str]:
    size = len(part.model[key])
    if part.kind == "pose":
        return pose_names(part.side, rotation)
    if part.kind == "gripper" and size == 1:
        return [f"{part.side}_gripper"]
    stem = {"joints": f"{part.side}_joint", "gripper": f"{part.side}_hand", "other": "other"}[part.kind]
    return [f"{stem}_{number}" for number in range(size)]
