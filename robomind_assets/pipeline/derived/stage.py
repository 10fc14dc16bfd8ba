"""The one stage that derives columns, for the episodes that are new or whose version has changed."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import pyarrow as pa

from robomind_assets import storage
from robomind_assets.execution.context import BuildContext, StoredEpisode
from robomind_assets.lake.columns import Column
from robomind_assets.lake.frames import Frames, Group
from robomind_assets.lake.write.updates import Updater
from robomind_assets.media.clips import ClipReader
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Layout, digest
from robomind_assets.model.records import DerivedState
from robomind_assets.pipeline.derived.backfill import Backfilled, backfill
from robomind_assets.pipeline.derived.derivation import Derivation, Output, Postponed, Workspace


@dataclass(frozen=True)
class Derived:
    """`updated` counts episodes, and `made_from` gives the inputs of each column of `frames` that was written."""

    updated: int
    frames: int
    version: str
    made_from: dict[str, list[str]]
    definitions: dict[str, list[dict[str, Any]]]
    rejected: dict[str, str]
    failed: list[str]


def derive(build: BuildContext, derivations: Sequence[Derivation]) -> Derived:
    updated = {key for derivation in derivations for key in _bring_up_to_date(build, derivation)}
    _prepared.cache_clear()
    episodes = build.stored_episodes()
    layouts = layouts_of(episodes)
    states = {episode.episode_key: [derivation.state(episode) for derivation in derivations] for episode in episodes}
    failures = {key: state for key, own in states.items() for state in own if state and state["failure"]}
    return Derived(
        updated=len(updated),
        frames=sum(episode.frame_count for episode in episodes if derivations and episode.episode_key not in failures),
        version=digest([episode.ledger.digest for episode in episodes], states),
        made_from=_made_from(Frames.open(build.db), derivations, layouts) if episodes else {},
        definitions={derivation.name: _definitions(derivation, layouts) for derivation in derivations},
        rejected={key: str(state["failure"]) for key, state in failures.items() if not state["retry"]},
        failed=[key for key, state in failures.items() if state["retry"]],
    )


def _bring_up_to_date(build: BuildContext, derivation: Derivation) -> list[str]:
    episodes = build.stored_episodes()
    if not (stale := list(filter(derivation.is_stale, episodes))):
        return []
    frames = Frames.open(build.db)
    outputs = [column for layout in layouts_of(stale) for column in derivation.outputs(layout, frames.vectors)]
    # A blob file covers its whole group, so one stale episode has its neighbours made again too.
    with_neighbours = any(column.role == "picture" for column in outputs)
    groups = frames.with_columns(build.db, outputs).groups(episodes if with_neighbours else stale)
    groups = [group for group in groups if any(map(derivation.is_stale, group.episodes))]
    work = partial(_derive_group, derivation, build.dataset_settings.storage_options)
    backfill(build, f"Deriving {derivation.name}", work, groups, derivation.light, derivation.gpu)
    return [episode.episode_key for episode in stale]


def _derive_group(derivation: Derivation, options: storage.Options, group: Group[StoredEpisode]) -> Backfilled:
    updater, states, progressed = Updater(group), [], False
    with workspace_for(derivation, options, group) as workspace:
        for episode in group.episodes:
            output, state = _attempt(derivation, episode, workspace)
            updater.add_episode(episode, {group.frames.names[column]: rows for column, rows in output.columns.items()})
            states.append((episode, state))
            progressed |= state["failure"] is None and derivation.is_stale(episode)
        if not progressed:  # Nothing is written, so what the neighbours have stays.
            states = [(episode, state) for episode, state in states if derivation.is_stale(episode)]
        entries = [episode.ledger.with_state(state) for episode, state in states]
        return Backfilled(entries, updater.stage() if progressed else [])


def _attempt(derivation: Derivation, episode: StoredEpisode, workspace: Workspace) -> tuple[Output, DerivedState]:
    name, version = derivation.name, derivation.version(episode)
    try:
        output, failure, retry = derivation.compute(episode, workspace), None, False
    except (BadEpisode, Postponed) as error:
        columns = derivation.outputs(episode.streams, workspace.group.frames.vectors)
        output = Output({column: pa.nulls(episode.frame_count, column.type) for column in columns})
        failure, retry = str(error), isinstance(error, Postponed)
    return output, DerivedState(name=name, version=version, result=output.result, failure=failure, retry=retry)


@contextmanager
def workspace_for(derivation: Derivation, options: storage.Options, group: Group[StoredEpisode]) -> Iterator[Workspace]:
    # Pictures wait on disk until the updater copies them, so that memory does not grow with an episode's length.
    with tempfile.NamedTemporaryFile(buffering=0) as spool:
        yield Workspace(group, ClipReader(options), spool, _prepared(derivation))


@lru_cache(maxsize=1)
def _prepared(derivation: Derivation) -> object:
    """Only the latest is kept, so that a model's memory is freed when its worker moves on."""
    return derivation.set_up()


def layouts_of(episodes: Sequence[StoredEpisode]) -> list[Layout]:
    return list(map(Layout.parse, dict.fromkeys(episode.layout for episode in episodes)))


def _definitions(derivation: Derivation, layouts: Sequence[Layout]) -> list[dict[str, Any]]:
    return list({digest(found): found for found in map(derivation.definition, layouts)}.values())


def _made_from(frames: Frames, derivations: Sequence[Derivation], layouts: Sequence[Layout]) -> dict[str, list[str]]:
    def named(columns: Sequence[Column]) -> list[str]:
        return list(filter(None, map(frames.names.find, columns)))

    made_from: dict[str, list[str]] = {}
    for derivation in derivations:
        for layout in layouts:
            for output, inputs in derivation.outputs(layout, frames.vectors).items():
                for name in named([output]):
                    made_from[name] = list(dict.fromkeys([*made_from.get(name, []), *named(inputs)]))
    return made_from
