"""What an episode's signals are to the checks: joints or grippers, left or right. Only their names can tell."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from robomind_assets.layout import ACTION, STATE, Array, Layout, Signal

GRIPPER = re.compile(r"grip|hand|finger|thumb|claw|jaw|end_effector_(left|right)_position", re.IGNORECASE)
POSE = re.compile(r"end_effector|eef|tcp|pose", re.IGNORECASE)
# Parts that may rest for a whole episode, but whose motion means that the robot is not idle.
BODY = re.compile(r"(?<![a-z])(base|chassis|head|torso|lift)(?![a-z])", re.IGNORECASE)
TOUCH = re.compile(r"tactile|force|wrench", re.IGNORECASE)
WATCHED_WIDTHS = range(3, 65)


class Component(NamedTuple):
    feature: str
    name: str
    signal: str
    side: str
    gripper: bool

    def __str__(self) -> str:
        return f"{self.name} of the {'state' if self.feature == STATE else 'action'}"


class Watched(NamedTuple):
    """A signal that has to move when its arm does. `arm` holds that arm's joints among the components."""

    signal: Signal
    arm: list[int]
    trained_on: bool
    position: bool


@dataclass(frozen=True, eq=False)
class Anatomy:
    """`components` are the state's and then the action's, unless the action is just the next state."""

    layout: Layout
    components: list[Component]
    joints: Array
    grippers: Array
    pools: list[Array]
    pairs: Array
    watched: list[Watched]
    body: list[Signal]

    @property
    def signals(self) -> list[Signal]:
        """Those that the checks read."""
        names = {*self.layout.recipe.signals, self.layout.clock and self.layout.clock.signal}
        names |= {each.name for each in (*self.body, *(each.signal for each in self.watched))}
        return [each for each in self.layout.signals if each.name in names]

    def scale(self, travel: Array) -> Array:
        """What counts as a long way for each component. One that hardly moves is held to its busier peers' travel."""
        scale = travel.copy()
        for pool in self.pools:
            scale[pool] = np.maximum(travel[pool], np.sort(travel[pool])[3 * (len(pool) - 1) // 4])
        return scale


@lru_cache(maxsize=256)
def anatomy(layout_text: str, gripper_patterns: tuple[str, ...]) -> Anatomy:
    layout = Layout.parse(layout_text)
    components = _components(layout, gripper_patterns)
    gripper = np.array([each.gripper for each in components], bool)
    pools: dict[tuple[str, bool], list[int]] = {}
    for index, each in enumerate(components):
        pools.setdefault((each.feature, each.gripper), []).append(index)
    numeric = [each for each in layout.signals if each.dtype.startswith("float") or each.name in layout.recipe.signals]
    return Anatomy(
        layout=layout,
        components=components,
        joints=np.flatnonzero(~gripper),
        grippers=np.flatnonzero(gripper),
        pools=[np.array(pool) for pool in pools.values()],
        pairs=np.array([pair for pair in _pairs(components) if not gripper[list(pair)].any()], int).reshape(-1, 2),
        watched=[watched for each in numeric if (watched := _watched(each, components))],
        body=[each for each in numeric if BODY.search(each.name) and 0 < each.width < WATCHED_WIDTHS.stop],
    )


def _components(layout: Layout, patterns: tuple[str, ...]) -> list[Component]:
    recipe, widths = layout.recipe, {each.name: each.width for each in layout.signals}
    components = []
    for feature, names in recipe.features.items():
        if feature == ACTION and recipe.next_state:
            continue
        sources = (name for name in (recipe.state if feature == STATE else recipe.action) for _ in range(widths[name]))
        for name, source in zip(names, sources, strict=True):
            gripper = any(fnmatchcase(name, each) for each in patterns) if patterns else bool(GRIPPER.search(name))
            components.append(Component(feature, name, source, _side(name) or _side(source), gripper))
    return components


def _pairs(components: list[Component]) -> list[tuple[int, int]]:
    """Each state component with the action that would command it: by name, or else by position."""
    state, action = ({c.name: i for i, c in enumerate(components) if c.feature == key} for key in (STATE, ACTION))
    named = [(index, action[name]) for name, index in state.items() if name in action]
    return named or (list(zip(state.values(), action.values(), strict=True)) if len(state) == len(action) else [])


def _watched(signal: Signal, components: list[Component]) -> Watched | None:
    own = [each for each in components if each.signal == signal.name]
    may_rest = all(each.gripper for each in own) if own else GRIPPER.search(signal.name) or TOUCH.search(signal.name)
    if may_rest or BODY.search(signal.name) or signal.width not in WATCHED_WIDTHS:
        return None
    side = _side(signal.name)
    arm = [i for i, each in enumerate(components) if not each.gripper and (not side or each.side in ("", side))]
    return Watched(signal, arm, bool(own), bool(own or POSE.search(signal.name)))


def _side(name: str) -> str:
    return next((side for side in ("left", "right") if side in name.lower()), "")
