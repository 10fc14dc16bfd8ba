"""Describing and labelling episodes. Only new and changed files are opened; labels are applied anew each time."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count

from robomind_assets import sources
from robomind_assets.errors import BadEpisode, RobomindError, UnreadableEpisode
from robomind_assets.layout import Layout, digest
from robomind_assets.records import EpisodeRow, RawFile
from robomind_assets.settings import DatasetSettings
from robomind_assets.sources.base import Description, Labels
from robomind_assets.stages.engines import WorkerDied, in_batches, per_episode
from robomind_assets.stages.run import Run

BATCH = 32
CRASHED = "Reading the file crashed or hung its worker, twice. Download it again, or try with more memory."
# Settings that `interpret` applies to a described episode. The others change what is read from the file.
CORRECTIONS = {"state", "action", "state_names", "action_names", "colour_order", "fps"}


@dataclass(frozen=True)
class Described:
    accepted: int
    opened: int
    rejected: dict[str, str]


def describe_episodes(run: Run) -> Described:
    raw_files = run.db.rows(RawFile)
    before = {row.episode_key: row for row in run.db.rows(EpisodeRow)}
    rows = {raw.episode_key: before.get(raw.episode_key) or EpisodeRow(raw.episode_key) for raw in raw_files}
    stale = [raw for raw in raw_files if _needs_opening(raw, rows[raw.episode_key], run.dataset)]
    for row in _open(run, stale):
        rows[row.episode_key] = replace(row, episode_index=rows[row.episode_key].episode_index)

    finish = _Finisher(run.dataset)
    finished = _hold_to_contract([finish(raw, rows[raw.episode_key]) for raw in raw_files], before)
    rejected = {row.episode_key: row.rejection for row in finished if row.rejection}
    if len(rejected) == len(finished) > 0:
        key, reason = next(iter(rejected.items()))
        raise RobomindError(f"None of the {len(finished)} episodes of {run.db.dataset} can be used. {key}: {reason}")

    indexes = count(
        1 + max((row.episode_index for row in before.values() if row.episode_index is not None), default=-1)
    )
    finished = [
        replace(row, episode_index=next(indexes)) if row.accepted and row.episode_index is None else row
        for row in finished
    ]
    finished += (
        EpisodeRow(key, row.episode_index, pruned=True)
        for key, row in before.items()
        if key not in rows and row.episode_index is not None
    )
    if finished:
        run.db.replace(
            EpisodeRow, sorted(finished, key=lambda row: (row.episode_index is None, row.episode_index or 0))
        )
    return Described(len(rows) - len(rejected), len(stale), rejected)


def _reader_version(settings: DatasetSettings, described: bool) -> str:
    """A file that was refused gets another chance after any change of settings."""
    overrides = {
        key: value for key, value in settings.robot_overrides.items() if not (described and key in CORRECTIONS)
    }
    return digest("describe@1", settings.robot, overrides)


def _needs_opening(raw: RawFile, row: EpisodeRow, settings: DatasetSettings) -> bool:
    if row.fingerprint != raw.fingerprint:
        return True
    return raw.present and row.reader_version != _reader_version(settings, bool(row.source_layout))


def _open(run: Run, stale: list[RawFile]) -> Iterator[EpisodeRow]:
    batches = in_batches(stale, BATCH, 2 * run.engine.workers)
    with run.progress.task("Reading episodes", len(stale)) as advance:
        for batch, rows in per_episode(run.engine, partial(_describe_batch, run.dataset), batches):
            advance(len(batch))
            if isinstance(rows, WorkerDied):
                rows = [EpisodeRow(batch[0].episode_key, rejection=CRASHED, fingerprint=batch[0].fingerprint)]
            yield from rows


def _describe_batch(settings: DatasetSettings, batch: Sequence[RawFile]) -> list[EpisodeRow]:
    return [_describe(settings, raw) for raw in batch]


def _describe(settings: DatasetSettings, raw: RawFile) -> EpisodeRow:
    row = EpisodeRow(raw.episode_key, fingerprint=raw.fingerprint)
    try:
        found = sources.source(raw.format).describe(raw, settings)
    except BadEpisode as error:
        version = "" if isinstance(error, UnreadableEpisode) else _reader_version(settings, described=False)
        return replace(row, rejection=str(error), reader_version=version)
    return replace(
        row,
        reader_version=_reader_version(settings, described=True),
        frame_count=found.frame_count,
        source_layout=found.layout.text,
        source_instruction=found.instruction,
        source_fps=found.fps,
    )


class _Finisher:
    """Lays labels and settings over described episodes."""

    def __init__(self, settings: DatasetSettings) -> None:
        self._settings = settings
        self._labeller: Callable[[str], Callable[[RawFile], Labels]] = cache(
            lambda format: sources.source(format).labeller(settings)
        )
        self._interpret = cache(self._interpret_layout)

    def __call__(self, raw: RawFile, row: EpisodeRow) -> EpisodeRow:
        if not row.source_layout:
            return row
        try:
            found = self._interpret(raw.format, row.source_layout, row.source_fps)
            # An episode whose source is gone keeps its labels: its sidecars may have gone with it.
            labelled = self._label(raw, row) if raw.present or not row.layout else row
        except BadEpisode as error:
            return replace(row, rejection=str(error))
        return replace(labelled, layout=found.layout.text, fps=found.fps or 0.0, rejection=None)

    def _interpret_layout(self, format: str, layout: str, fps: float | None) -> Description:
        return sources.source(format).interpret(Description(Layout.parse(layout), 0, fps), self._settings)

    def _label(self, raw: RawFile, row: EpisodeRow) -> EpisodeRow:
        labels = self._labeller(raw.format)(raw)
        return replace(
            row,
            task=labels.task,
            instruction=row.source_instruction or labels.instruction,
            description=labels.description,
            split=labels.split or split_by_hash(raw.episode_key, self._settings.validation_fraction),
            success=labels.success,
            failure_reason=labels.failure_reason,
            steps=labels.steps,
        )


def split_by_hash(episode_key: str, validation_fraction: float) -> str:
    """Depends on the key alone, so that adding episodes never moves one."""
    position = int.from_bytes(hashlib.sha256(episode_key.encode()).digest()[:8]) / 2**64
    return "val" if position < validation_fraction else "train"


def _hold_to_contract(rows: list[EpisodeRow], before: dict[str, EpisodeRow]) -> list[EpisodeRow]:
    """A dataset has one state and one action: those of the episodes that it already has, or else of most."""

    def features(row: EpisodeRow) -> tuple[tuple[str, tuple[str, ...]], ...]:
        return tuple(row.streams.recipe.features.items())

    accepted = [row for row in rows if row.accepted]
    settled = [row for row in accepted if row.episode_key in before and before[row.episode_key].accepted]
    if not accepted:
        return rows
    contract = Counter(map(features, settled or accepted)).most_common(1)[0][0]

    def held(row: EpisodeRow) -> EpisodeRow:
        if not row.accepted or features(row) == contract:
            return row
        own, usual = dict(features(row)), dict(contract)
        key = next(key for key in (*usual, *own) if own.get(key) != usual.get(key))
        return replace(
            row,
            rejection=f"Its {key} has the {len(own.get(key, ()))} components {list(own.get(key, ()))}, and the "
            f"dataset's has the {len(usual.get(key, ()))} components {list(usual.get(key, ()))}. "
            "Give it a dataset of its own.",
        )

    return [held(row) for row in rows]
