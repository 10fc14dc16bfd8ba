"""Which features are the state and the action: those that the settings name, or else the usual ones."""

import re
from collections.abc import Mapping, Sequence

from robomind_assets.dataset.lerobot.info import BOOKKEEPING, INFO, Feature
from robomind_assets.formats.lerobot.info import is_ignored
from robomind_assets.formats.recipes import named_recipe
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import ACTION, STATE, Recipe, Signal, Slice
from robomind_assets.settings import DatasetSettings
from robomind_assets.settings.robot import NEXT_STATE

# LeRobot's own name comes first. The last state is that of openpi's DROID datasets.
USUAL: dict[str, list[tuple[str, ...]]] = {
    "state": [
        (STATE,),
        ("state",),
        ("observation/state",),
        ("observation.states",),
        ("joint_position", "gripper_position"),
    ],
    "action": [(ACTION,), ("actions",)],
}
LIKE_A_STATE = re.compile("state|joint|pos|proprio|eef|gripper", re.IGNORECASE)


def refuse_unreadable_features(features: Mapping[str, Feature], settings: DatasetSettings) -> None:
    """A state or an action of an unknown dtype would be left out like any other such feature."""
    for setting, usual in USUAL.items():
        name = next((names[0] for names in usual if names[0] in features), None)
        if name and setting not in settings.model_fields_set and not features[name].signal(name):
            raise BadEpisode(
                f"{INFO} gives {name} the dtype {features[name].dtype!r} and the shape {features[name].shape}. "
                "Give it a number's dtype, such as 'float32', and a fixed shape."
            )


def choose_recipe(signals: Mapping[str, Signal], settings: DatasetSettings) -> Recipe:
    numbers = {name: signal for name, signal in signals.items() if signal.dtype != "str"}
    offered = [name for name in numbers if name not in BOOKKEEPING]
    choices = ", ".join(offered) or "(it has no numeric feature)"

    def take(setting: str) -> list[str] | None:
        """None if the settings do not say and no usual name is there."""
        chosen = getattr(settings, setting)
        if not chosen and setting not in settings.model_fields_set:
            chosen = next((names for names in USUAL[setting] if numbers.keys() >= set(names)), ())
            if not chosen and not is_ignored(USUAL[setting][0][0], settings):
                return None
        if missing := [name for name in chosen if Slice.parse(name).signal not in numbers]:
            raise BadEpisode(f"`{setting}` in robomind.toml names {missing[0]}. Choose from: {choices}.")
        return list(chosen)

    next_state = settings.action == (NEXT_STATE,)
    state, action = take("state"), [] if next_state else take("action")
    if next_state and not state:
        raise BadEpisode(f'`action = "{NEXT_STATE}"` needs a state. Set `state` to some of: {choices}.')
    used = {Slice.parse(part).signal for part in (*(state or ()), *(action or ()))}
    unused = [name for name in offered if name not in used]
    like_a_state = any(LIKE_A_STATE.search(name) and "action" not in name for name in unused)
    unsure = {"state": state is None and like_a_state, "action": action is None and bool(unused)}
    if lacking := [setting for setting, is_unsure in unsure.items() if is_unsure]:
        names = " and ".join(f"`{setting}`" for setting in lacking)
        also = f' `action = "{NEXT_STATE}"` takes the next frame\'s state.' if action is None else ""
        raise BadEpisode(
            f"No feature has a usual name for the {' or the '.join(lacking)}. In robomind.toml, set {names} to one or "
            f"more of: {choices}; or to [] for none.{also}"
        )
    if offered and not (state or action):
        raise BadEpisode(f"A dataset needs a state or an action. Set `state` or `action` to some of: {choices}.")
    return named_recipe(
        numbers,
        state or [],
        None if next_state else action or [],
        settings.state_names,
        settings.action_names,
        _component_names,
    )


def _component_names(signal: Signal) -> Sequence[str]:
    return signal.names or [f"{signal.name.rpartition('.')[2]}_{i}" for i in range(signal.width)]
