"""From the signals that a source chose to a recipe, with a name for every component."""

from collections.abc import Callable, Mapping, Sequence

from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Recipe, Signal, Slice


def named_recipe(
    signals: Mapping[str, Signal],
    state: Sequence[str],
    action: Sequence[str] | None,
    state_names: tuple[str, ...],
    action_names: tuple[str, ...],
    usual_names: Callable[[Signal], Sequence[str]],
) -> Recipe:
    """Of signals or slices of them. An `action` of None is the next frame's state. Given names replace usual ones."""

    def usual_of(text: str) -> Sequence[str]:
        name, start, stop = Slice.parse(text)
        if not start < (signals[name].width if stop is None else stop) <= signals[name].width:
            raise BadEpisode(
                f"{text} is not within the {signals[name].width} components of {name}. Correct robomind.toml."
            )
        return usual_names(signals[name])[start:stop]

    def names(feature: str, given: tuple[str, ...], parts: Sequence[str]) -> tuple[str, ...]:
        usual = tuple(name for part in parts for name in usual_of(part))
        if given and len(given) != len(usual):
            raise BadEpisode(
                f"There are {len(given)} {feature}_names for {len(usual)} components. Correct robomind.toml."
            )
        return given or usual

    state_names, next_state = names("state", state_names, state), action is None
    if action is None:
        action, action_names = state, action_names or state_names
    return Recipe(
        state=tuple(state),
        action=tuple(action),
        next_state=next_state,
        state_names=state_names,
        action_names=names("action", action_names, action),
    )
