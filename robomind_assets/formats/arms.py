"""Which components are which arm's, and which camera fills which slot: from a robot's row and the user's settings."""

from fnmatch import fnmatchcase

from robomind_assets.dataset.spaces.rotations import COMPONENTS
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import CAMERA_SLOTS, Arm, Layout, Side, Slice
from robomind_assets.settings.robot import ArmSettings, Robot

SIDES: tuple[Side, ...] = ("left", "right")


def with_arms_and_slots(layout: Layout, built_in: Robot, stated: Robot) -> Layout:
    """The user's keys lie over the built-in ones, which hold only if they account for every component."""
    components = list(dict.fromkeys(name for names in layout.recipe.features.values() for name in names))
    usual = {side: arm for side, arm in built_in.arms.items() if not built_in.partial or _named(arm.joints, components)}
    patterns = [pattern for arm in usual.values() for pattern in (*arm.joints, *arm.gripper)]
    is_whole = built_in.partial or all(_named((pattern,), components) for pattern in patterns)
    if not is_whole or len(_named(tuple(patterns), components)) != len(components):
        usual = {}
    for side, arm in stated.arms.items():
        for pattern in (*arm.joints, *arm.gripper):
            if not _named((pattern,), components):
                raise _mistake(side, f"names {pattern}, and the components are {', '.join(components)}")
        usual[side] = usual.get(side, arm).model_copy(update={key: getattr(arm, key) for key in arm.model_fields_set})
    arms = tuple(_arm(side, usual[side], components, layout, side in stated.arms) for side in SIDES if side in usual)
    taken = [name for arm in arms for name in (*arm.joints, *arm.gripper)]
    if twice := next((name for name in taken if taken.count(name) > 1), None):
        raise _mistake(next(iter(stated.arms)), f"leaves {twice} in two places")
    slots = stated.camera_slots or built_in.camera_slots
    return layout.but(arms=arms, camera_slots=tuple((slot, slots[slot]) for slot in CAMERA_SLOTS if slot in slots))


def _named(patterns: tuple[str, ...], components: list[str]) -> tuple[str, ...]:
    found = (name for pattern in patterns for name in components if name == pattern or fnmatchcase(name, pattern))
    return tuple(dict.fromkeys(found))


def _arm(side: Side, settings: ArmSettings, components: list[str], layout: Layout, is_stated: bool) -> Arm:
    """An episode that lacks a pose's signal is sound in all else. Pose space leaves it out."""
    if settings.action_pose and not settings.pose:
        raise _mistake(side, "has an `action_pose`, which needs a `pose` too")
    for text in filter(None, (settings.pose, settings.action_pose)) if is_stated else ():
        if settings.rotation is None:
            raise _mistake(side, f"has a pose, so set `rotation` to one of {', '.join(COMPONENTS)}")
        pose, width = Slice.parse(text), 3 + len(COMPONENTS[settings.rotation])
        if (signal := layout.signal(pose.signal)) and (found := len(pose.positions(signal.width))) != width:
            raise _mistake(side, f"takes {found} numbers from {text}, and a position with that rotation has {width}")
    return Arm(
        side=side,
        joints=_named(settings.joints, components),
        gripper=_named(settings.gripper, components),
        **settings.model_dump(exclude={"joints", "gripper"}, exclude_none=True),
    )


def _mistake(side: Side, problem: str) -> BadEpisode:
    return BadEpisode(f"`arms.{side}` {problem}. Correct robomind.toml.")
