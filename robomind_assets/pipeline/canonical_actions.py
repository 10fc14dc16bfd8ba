"""The float32 state and action, derived by each episode's recipe."""

from dataclasses import dataclass
from typing import Any

from robomind_assets.execution.context import BuildContext, StoredEpisode
from robomind_assets.lake import columns
from robomind_assets.lake.columns import Column
from robomind_assets.model.layout import ACTION, STATE, Layout
from robomind_assets.model.records import CANONICAL_ACTIONS
from robomind_assets.pipeline.derived.derivation import Derivation, Output, Workspace
from robomind_assets.pipeline.derived.stage import Derived, derive


@dataclass(frozen=True)
class CanonicalActions(Derivation):
    def version(self, episode: StoredEpisode) -> str:
        return episode.streams.recipe.version

    def outputs(self, layout: Layout, vectors: bool) -> dict[Column, list[Column]]:
        signals = {signal.name: columns.signal(signal, vectors) for signal in layout.signals}
        used = {key: layout.recipe.signals_of(key) for key in (STATE, ACTION)}
        return {columns.canonical(key): [signals[name] for name in names] for key, names in used.items() if names}

    def definition(self, layout: Layout) -> dict[str, Any]:
        return layout.recipe.model_dump(mode="json")

    def compute(self, episode: StoredEpisode, workspace: Workspace) -> Output:
        recipe = episode.streams.recipe
        used = [signal for signal in episode.streams.signals if signal.name in recipe.signals]
        made = recipe.apply(workspace.group.signals(episode, used))
        return Output({(column := columns.canonical(key)): columns.to_arrow(made[key], column.type) for key in made})


ACTIONS = CanonicalActions(CANONICAL_ACTIONS, light=True)


def derive_canonical_actions(build: BuildContext) -> Derived:
    return derive(build, [ACTIONS])
