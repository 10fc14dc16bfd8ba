"""Completing the rows of `raw_files` that version 0.1 wrote, without opening a source."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from robomind_assets.execution.context import BuildContext, StoredEpisode
from robomind_assets.execution.inferred_settings import read_with_defaults
from robomind_assets.formats.base import identifying_signals, signals_digest
from robomind_assets.lake.frames import Frames, Group
from robomind_assets.lake.parquet import DamagedFile
from robomind_assets.model.records import EpisodeRow, RawFile
from robomind_assets.pipeline.sources import describing


def upgraded(
    build: BuildContext, files: list[RawFile], rows: Mapping[str, EpisodeRow], stored: Mapping[str, StoredEpisode]
) -> list[RawFile]:
    """A source may have moved since, so the digest that finds it again is taken from the stored signals."""
    old = {raw.episode_key: _completed(build, raw, rows.get(raw.episode_key)) for raw in files if not raw.name}
    episodes = [
        stored[key] for key, raw in old.items() if key in stored and stored[key].row.fingerprint == raw.fingerprint
    ]
    groups = Frames.open(build.db).groups(episodes) if episodes else []
    for _, digests in build.map_groups("Indexing episodes", _signals_digests, groups, light=True):
        old |= {key: replace(old[key], signals_digest=digest) for key, digest in digests.items()}
    return [old.get(raw.episode_key, raw) for raw in files]


def _completed(build: BuildContext, raw: RawFile, row: EpisodeRow | None) -> RawFile:
    """The file's description was kept in its episode's row."""
    if row is None or row.fingerprint != raw.fingerprint or not row.source_layout:
        return replace(raw, name=raw.episode_key)
    # Inferred robot keys may not be quite the original ones, so the file must not be read again under them.
    as_it_is = build.in_force.row.inferred and not read_with_defaults(row)
    version = describing.reader_version(build.dataset_settings, described=True) if as_it_is else row.reader_version
    described = {
        name: getattr(row, name) for name in ("frame_count", "source_layout", "source_instruction", "source_fps")
    }
    return replace(raw, name=raw.episode_key, reader_version=version, **described)


def _signals_digests(group: Group[StoredEpisode]) -> dict[str, str]:
    digests = {}
    with suppress(DamagedFile):  # It is then known by its place alone, until its source is read again.
        for episode in group.episodes:
            signals = group.signals(episode, identifying_signals(episode.streams))
            digests[episode.episode_key] = signals_digest(episode.frame_count, signals)
    return digests
