"""Copies that were trimmed or encoded again.

A new episode's footage is compared with that of a few candidates, and the ledger keeps its matches. Candidates are
the episodes with the nearest embeddings and, since heavy compression moves an embedding further than another take
does, those whose largest movements are most alike.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from robomind_assets.execution.context import BuildContext, StoredEpisode, behind
from robomind_assets.lake.frames import Frames, Group
from robomind_assets.model.layout import Array, digest
from robomind_assets.model.records import EMBEDDING, NEAR_DUPLICATE, DerivedState, Finding, ReleasedEpisode
from robomind_assets.pipeline.derived.backfill import Backfilled, backfill
from robomind_assets.pipeline.derived.results import Result
from robomind_assets.pipeline.derived.stage import Derived, derive
from robomind_assets.pipeline.embeddings import PEAKS, THUMBNAILS, embedding_of
from robomind_assets.quality import footage
from robomind_assets.quality.measurements import WEIGHTS

METHOD = "changes between frames@1"
# By each of the two measures.
CANDIDATES = 16
EPISODES_AT_ONCE = 64


class Match(NamedTuple):
    """It holds for as long as the other episode has the frames that `other_digest` names."""

    other_key: str
    other_digest: str
    start: int
    other_start: int
    length: int
    correlation: float


@dataclass(frozen=True)
class _Compared(StoredEpisode):
    candidates: list[tuple[Group[StoredEpisode], StoredEpisode]]


def embed_and_compare(build: BuildContext) -> Derived:
    if (embedding := embedding_of(build)) is None:
        return derive(build, [])
    derived = derive(build, [embedding])
    embedded = _embedded(build)
    if not all(map(_is_compared, embedded)):
        frames = Frames.open(build.db)
        compared = list(_with_candidates(build, frames.groups(embedded)))
        backfill(build, "Looking for copies", _compare_group, frames.groups(compared))
    return derived


def require_up_to_date(build: BuildContext) -> None:
    if (embedding := embedding_of(build)) and not (
        all(map(embedding.state, build.stored_episodes())) and all(map(_is_compared, _embedded(build)))
    ):
        raise behind("embeddings")


def findings(
    episodes: Sequence[StoredEpisode], curated: Mapping[str, ReleasedEpisode]
) -> Iterator[tuple[str, Finding]]:
    """Of two copies, the longer one that training would see goes unmarked. Excluding the marked ones leaves it."""
    digests = {episode.episode_key: episode.ledger.digest for episode in episodes}

    def rank(key: str) -> tuple[bool, int, int]:
        row = curated[key]
        return row.excluded is not None or not row.success, -row.frame_count, row.episode_index

    copies: dict[str, list[tuple[str, int, int, Match]]] = defaultdict(list)
    for episode in episodes:
        state = episode.ledger.state_of(NEAR_DUPLICATE)
        for match in (Match(*values) for values in json.loads(state["result"] if state else "[]")):
            if digests.get(match.other_key) == match.other_digest:
                sides = (episode.episode_key, match.start), (match.other_key, match.other_start)
                (original, original_start), (copy, start) = sorted(sides, key=lambda side: rank(side[0]))
                copies[copy].append((original, original_start, start, match))
    for key, originals in copies.items():
        original, original_start, start, match = min(originals, key=lambda found: rank(found[0]))
        last, row = match.length - 1, curated[key]
        if rank(key)[0] and row.frame_count > curated[original].frame_count:
            continue
        message = (
            f"Frames {start} to {start + last} show the same footage as frames {original_start} to "
            f"{original_start + last} of {original}"
        )
        if row.split != curated[original].split:
            message += f", which is in {curated[original].split} while this episode is in {row.split}"
        yield (
            key,
            Finding(
                kind=NEAR_DUPLICATE,
                stream=None,
                start_frame=start,
                end_frame=start + last,
                value=match.correlation,
                severity=round(WEIGHTS[NEAR_DUPLICATE] * (1 + match.length / row.frame_count) / 2, 3),
                message=f"{message}.",
            ),
        )


def _embedded(build: BuildContext) -> list[StoredEpisode]:
    return [episode for episode in build.stored_episodes() if Result.of(episode.ledger, EMBEDDING).signal]


def _version(episode: StoredEpisode) -> str:
    return digest(METHOD, (state := episode.ledger.state_of(EMBEDDING)) and state["version"])


def _is_compared(episode: StoredEpisode) -> bool:
    return (state := episode.ledger.state_of(NEAR_DUPLICATE)) is not None and state["version"] == _version(episode)


def _with_candidates(build: BuildContext, groups: list[Group[StoredEpisode]]) -> Iterator[_Compared]:
    read = {
        group.first_row_id: rows
        for group, rows in build.map_groups("Reading embeddings", _embeddings, groups, light=True)
    }
    embeddings, peaks = map(np.concatenate, zip(*(read[group.first_row_id] for group in groups), strict=True))
    # Tasks are sent their candidates' files, without the other episodes in them.
    bare = {group.first_row_id: replace(group, episodes=[]) for group in groups}
    located = [(bare[group.first_row_id], episode) for group in groups for episode in group.episodes]
    new = [number for number, (_, episode) in enumerate(located) if not _is_compared(episode)]
    count = min(CANDIDATES + 1, len(located))
    for start in range(0, len(new), EPISODES_AT_ONCE):
        numbers = new[start : start + EPISODES_AT_ONCE]
        measures = embeddings[numbers] @ embeddings.T, footage.likeness_of_peaks(peaks[numbers], peaks)
        nearest = np.hstack([np.argpartition(-scores, count - 1, axis=1)[:, :count] for scores in measures])
        for number, others in zip(numbers, nearest.tolist(), strict=True):
            episode = located[number][1]
            yield _Compared(episode.row, episode.ledger, [located[other] for other in sorted(set(others) - {number})])


def _embeddings(group: Group[StoredEpisode]) -> tuple[Array, Array]:
    """With the episodes' peaks."""
    signals = ((episode, Result.of(episode.ledger, EMBEDDING).signal) for episode in group.episodes)
    read = [group.signals(episode, [signal, PEAKS]) for episode, signal in signals if signal]
    return np.stack([values[EMBEDDING][0] for values in read]), np.stack([values[PEAKS.name][0] for values in read])


def _compare_group(group: Group[_Compared]) -> Backfilled:
    own = {episode.episode_key: _changes(group, episode) for episode in group.episodes}
    matches: dict[str, list[Match]] = {key: [] for key in own}
    # Each of the candidates' groups is read once, and freed before the next.
    pairs = defaultdict(list)
    for episode in group.episodes:
        for holder, other in episode.candidates:
            pairs[holder.first_row_id].append((episode.episode_key, holder, other))
    for sharing in pairs.values():
        for key, holder, other in sharing:
            overlap = footage.best_overlap(own[key], _changes(holder, other))
            if overlap and overlap.correlation >= footage.MIN_CORRELATION:
                found = overlap._replace(correlation=round(overlap.correlation, 3))
                matches[key].append(Match(other.episode_key, other.ledger.digest, *found))
        holder.forget()

    def state(episode: StoredEpisode) -> DerivedState:
        result = json.dumps(sorted(matches[episode.episode_key]))
        return DerivedState(name=NEAR_DUPLICATE, version=_version(episode), result=result, failure=None, retry=False)

    return Backfilled([episode.ledger.with_state(state(episode)) for episode in group.episodes], [])


def _changes(group: Group[StoredEpisode] | Group[_Compared], episode: StoredEpisode) -> Array:
    return footage.changes(group.signals(episode, [THUMBNAILS])[THUMBNAILS.name])
