"""From the signals that a source chose to a recipe, with a name for every component."""

from collections.abc import Callable, Sequence

from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Recipe, Signal


def named_recipe(
    state: Sequence[Signal],
    action: Sequence[Signal] | None,
    state_names: tuple[str, ...],
    action_names: tuple[str, ...],
    usual_names: Callable[[Signal], Sequence[str]],
) -> Recipe:
    """An `action` of None is the next frame's state. Names that are given replace the usual ones."""

    def names(feature: str, given: tuple[str, ...], signals: Sequence[Signal]) -> tuple[str, ...]:
        usual = tuple(name for signal in signals for name in usual_names(signal))
        if given and len(given) != len(usual):
            raise BadEpisode(
                f"There are {len(given)} {feature}_names for {len(usual)} components. Correct robomind.toml."
            )
        return given or usual

    state_names, next_state = names("state", state_names, state), action is None
    if action is None:
        action, action_names = state, action_names or state_names
    return Recipe(
        state=tuple(signal.name for signal in state),
        action=tuple(signal.name for signal in action),
        next_state=next_state,
        state_names=state_names,
        action_names=names("action", action_names, action),
    )
