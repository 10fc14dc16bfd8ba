"""Backfilling the float32 state and action from each episode's recipe."""

from dataclasses import dataclass, replace

from robomind_assets.execution.context import BuildContext, StoredEpisode
from robomind_assets.lake import columns
from robomind_assets.lake.frames import Frames, Group
from robomind_assets.lake.write.updates import Updater
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import ACTION, STATE, Layout, Recipe, digest
from robomind_assets.pipeline.derived.backfill import Backfilled, backfill


@dataclass(frozen=True)
class Derived:
    updated: int
    frames: int
    version: str
    recipes: list[Recipe]
    made_from: dict[str, list[str]]
    rejected: dict[str, str]


def derive_canonical_actions(build: BuildContext) -> Derived:
    stale = [each for each in build.stored_episodes() if each.ledger.recipe_version != each.streams.recipe.version]
    frames = Frames.open(build.db)
    backfill(build, "Deriving actions", _derive_group, frames.groups(stale), light=True)
    episodes = build.stored_episodes()
    return Derived(
        updated=len(stale),
        frames=sum(each.frame_count for each in episodes if each.has_canonical),
        version=digest([(each.ledger.digest, each.ledger.recipe_version) for each in episodes]),
        made_from=_made_from(frames, episodes[0].streams) if episodes else {},
        recipes=list({each.streams.recipe.version: each.streams.recipe for each in episodes}.values()),
        rejected={each.episode_key: reason for each in episodes if (reason := each.ledger.recipe_rejection)},
    )


def _made_from(frames: Frames, layout: Layout) -> dict[str, list[str]]:
    """The source columns of each canonical column."""
    names = {each.name: frames.names[columns.signal(each, frames.vectors)] for each in layout.signals}
    used = {STATE: layout.recipe.state, ACTION: layout.recipe.action}
    return {columns.CANONICAL[key]: [names[name] for name in signals] for key, signals in used.items()}


def _derive_group(group: Group[StoredEpisode]) -> Backfilled:
    updater, entries = Updater(group), []
    for episode in group.episodes:
        recipe, rejection = episode.streams.recipe, None
        signals = group.signals(episode, [each for each in episode.streams.signals if each.name in recipe.signals])
        try:
            for key, values in recipe.apply(signals).items():
                column = columns.BASE_SCHEMA.field(columns.CANONICAL[key])
                updater.add_episode(episode, {column.name: columns.to_arrow(values, column.type)})
        except BadEpisode as error:
            rejection = str(error)
        entries.append(replace(episode.ledger, recipe_version=recipe.version, recipe_rejection=rejection))
    return Backfilled(entries, updater.stage())
