"""The state and the action: the signals that the settings name, or else those that the format chose."""

import re

from robomind_assets.formats.recipes import named_recipe
from robomind_assets.model.errors import BadEpisode, UnknownLayout
from robomind_assets.model.layout import Layout, Recipe, Signal, Slice
from robomind_assets.model.recording import AFTER_DROPOUT, FRAME_TIME, SKEW
from robomind_assets.settings import DatasetSettings
from robomind_assets.settings.robot import NEXT_STATE


def choose_recipe(layout: Layout, settings: DatasetSettings) -> Recipe:
    """The recipe of a described layout holds the format's own choice."""
    signals = {signal.name: signal for signal in layout.signals if signal.name not in (FRAME_TIME, SKEW, AFTER_DROPOUT)}
    choices, own = ", ".join(signals), layout.recipe
    state = settings.state or own.state
    action = settings.action or ((NEXT_STATE,) if own.next_state else own.action)
    if lacking := [f"`{key}`" for key, names in (("state", state), ("action", action)) if not names]:
        also = "" if action else f' `action = "{NEXT_STATE}"` takes the next frame\'s state.'
        raise UnknownLayout(f"Set {' and '.join(lacking)} in robomind.toml to one or more of: {choices}.{also}")

    named: dict[str, Signal] = {}
    for key, parts in (("action", () if action == (NEXT_STATE,) else action), ("state", state)):
        names = list(dict.fromkeys(Slice.parse(part).signal for part in parts))
        if missing := [name for name in names if name not in signals]:
            raise BadEpisode(
                f"{missing[0]}, which the {key} is made from, is missing or holds no number per frame. "
                f"Set `{key}` in robomind.toml to one or more of: {choices}."
            )
        named |= {signal.name: signal for signal in _named_apart([signals[name] for name in names])}
    return named_recipe(
        named,
        state,
        None if action == (NEXT_STATE,) else action,
        settings.state_names,
        settings.action_names,
        lambda signal: signal.names or (),
    )


def _named_apart(signals: list[Signal]) -> list[Signal]:
    """Two arms may call their joints alike. The words in which their signals' names differ then go in front."""
    names = [
        signal.names or tuple(f"{re.split(r'[/.]', signal.name)[-1]}_{i}" for i in range(signal.width))
        for signal in signals
    ]
    if len({name for own in names for name in own}) < sum(map(len, names)):
        words = [re.split(r"[/_.]", signal.name) for signal in signals]
        prefixes = [[word for word in own if not all(word in other for other in words)] for own in words]
        names = [tuple("_".join([*prefix, name]) for name in own) for prefix, own in zip(prefixes, names, strict=True)]
    return [signal.but(names=own) for signal, own in zip(signals, names, strict=True)]
