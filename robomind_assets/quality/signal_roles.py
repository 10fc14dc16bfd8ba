"""Which signals and components are joints or grippers, left or right. Only their names can tell."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from robomind_assets.model.layout import ACTION, STATE, Array, Layout, Signal
from robomind_assets.model.recording import AFTER_DROPOUT

GRIPPER = re.compile(r"grip|hand|finger|thumb|claw|jaw|end_effector_(left|right)_position", re.IGNORECASE)
POSE = re.compile(r"end_effector|eef|tcp|pose", re.IGNORECASE)
# Parts that may rest for a whole episode, but whose motion means that the robot is not idle.
BODY = re.compile(r"(?<![a-z])(base|chassis|head|torso|lift)(?![a-z])", re.IGNORECASE)
TOUCH = re.compile(r"tactile|force|wrench", re.IGNORECASE)
ARM_SIGNAL_WIDTHS = range(3, 65)


class Component(NamedTuple):
    feature: str
    name: str
    signal: str
    side: str
    is_gripper: bool

    def __str__(self) -> str:
        return f"{self.name} of the {'state' if self.feature == STATE else 'action'}"


class ArmSignal(NamedTuple):
    """A signal that has to change when its arm moves. `arm_joints` are indices of components."""

    signal: Signal
    arm_joints: list[int]
    trained_on: bool
    is_position: bool


@dataclass(frozen=True, eq=False)
class SignalRoles:
    """`components` are the state's and then the action's, unless the action is just the next state.

    The arrays hold indices of components. A row of `pairs` is a joint of the state and the action that commands it.
    Each of `peer_groups` is the joints, or the grippers, of one feature.
    """

    layout: Layout
    components: list[Component]
    joints: Array
    state_joints: Array
    grippers: Array
    peer_groups: list[Array]
    pairs: Array
    arm_signals: list[ArmSignal]
    body_signals: list[Signal]

    @property
    def signals(self) -> list[Signal]:
        """Those that the checks read."""
        names = {*self.layout.recipe.signals, self.layout.clock and self.layout.clock.signal, AFTER_DROPOUT}
        names |= {signal.name for signal in (*self.body_signals, *(arm.signal for arm in self.arm_signals))}
        return [signal for signal in self.layout.signals if signal.name in names]

    def scale(self, travel: Array) -> Array:
        """Each component's travel, raised to the upper quartile of its peers' so that noise at rest stays small."""
        scale = travel.copy()
        for peers in self.peer_groups:
            travels = travel[peers]
            quartile = np.sort(travels)[3 * (len(peers) - 1) // 4]
            scale[peers] = np.maximum(travels, quartile)
        return scale


@lru_cache(maxsize=256)
def signal_roles(layout_text: str, gripper_patterns: tuple[str, ...]) -> SignalRoles:
    layout = Layout.parse(layout_text)
    components = _components(layout, gripper_patterns)
    is_gripper = np.array([component.is_gripper for component in components], bool)
    is_state = np.array([component.feature == STATE for component in components], bool)
    peer_groups: dict[tuple[str, bool], list[int]] = {}
    for index, component in enumerate(components):
        peer_groups.setdefault((component.feature, component.is_gripper), []).append(index)
    numeric = [s for s in layout.signals if s.dtype.startswith("float") or s.name in layout.recipe.signals]
    return SignalRoles(
        layout=layout,
        components=components,
        joints=np.flatnonzero(~is_gripper),
        state_joints=np.flatnonzero(is_state & ~is_gripper),
        grippers=np.flatnonzero(is_gripper),
        peer_groups=[np.array(peers) for peers in peer_groups.values()],
        pairs=np.array([pair for pair in _pairs(components) if not is_gripper[list(pair)].any()], int).reshape(-1, 2),
        arm_signals=[arm for signal in numeric if (arm := _arm_signal(signal, components))],
        body_signals=[s for s in numeric if BODY.search(s.name) and 0 < s.width < ARM_SIGNAL_WIDTHS.stop],
    )


def _components(layout: Layout, patterns: tuple[str, ...]) -> list[Component]:
    recipe = layout.recipe
    components = []
    for feature, names in recipe.features.items():
        if feature == ACTION and recipe.next_state:
            continue
        for name, (source, _) in zip(names, layout.sources(feature), strict=True):
            is_gripper = any(fnmatchcase(name, glob) for glob in patterns) if patterns else bool(GRIPPER.search(name))
            components.append(Component(feature, name, source, _side(name) or _side(source), is_gripper))
    return components


def _pairs(components: list[Component]) -> list[tuple[int, int]]:
    """Each state component with the action that would command it: by name, or else by position."""
    state, action = ({c.name: i for i, c in enumerate(components) if c.feature == key} for key in (STATE, ACTION))
    named = [(index, action[name]) for name, index in state.items() if name in action]
    return named or (list(zip(state.values(), action.values(), strict=True)) if len(state) == len(action) else [])


def _arm_signal(signal: Signal, components: list[Component]) -> ArmSignal | None:
    own = [component for component in components if component.signal == signal.name]
    may_rest = all(c.is_gripper for c in own) if own else GRIPPER.search(signal.name) or TOUCH.search(signal.name)
    if may_rest or BODY.search(signal.name) or signal.width not in ARM_SIGNAL_WIDTHS:
        return None
    side = _side(signal.name)
    joints = [i for i, c in enumerate(components) if not c.is_gripper and (not side or c.side in ("", side))]
    return ArmSignal(signal, joints, bool(own), bool(own or POSE.search(signal.name)))


def _side(name: str) -> str:
    return next((side for side in ("left", "right") if side in name.lower()), "")
