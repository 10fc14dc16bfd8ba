"""Comparing a source file with an episode's stored frames, whatever the file is now called."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from robomind_assets import formats
from robomind_assets.execution.context import StoredEpisode
from robomind_assets.lake.database import Database
from robomind_assets.lake.frames import Frames, Group
from robomind_assets.lake.parquet import DamagedFile
from robomind_assets.lake.write import staging
from robomind_assets.media.clips import Clip, ClipReader, DamagedPicture
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Array, Camera, Episode, Layout
from robomind_assets.model.records import EpisodeRow, LedgerRow, RawFile
from robomind_assets.settings import DatasetSettings

THUMBNAIL = (16, 16)
# Encoding a video again moves a thumbnail's pixels by about 1 of 255. Another rendering of a scene moves them by tens.
LARGEST_MEAN_DIFFERENCE = 4


@dataclass(frozen=True)
class Survey:
    """A source file, read once: its signals, and where each picture lies with its checksum."""

    raw: RawFile
    layout: Layout
    episode: Episode
    spans: list[Array]

    @classmethod
    def of(cls, raw: RawFile, layout: Layout, settings: DatasetSettings) -> Survey | None:
        """None if the file cannot be read under this layout."""
        with suppress(BadEpisode), formats.source(raw.format).read(raw, layout, raw.frame_count, settings) as episode:
            spans = staging.survey(layout, episode)
            return cls(raw, layout, episode, spans)
        return None

    def digest(self, link: bool = False, **signals: Array) -> str:
        episode = replace(self.episode, signals={**self.episode.signals, **signals})
        return staging.content_digest(self.layout, episode, self.spans, link)


@dataclass(frozen=True)
class StoredCopy:
    """One stored episode, with the files that hold it. It pickles, so that workers can compare sources with it."""

    episode: StoredEpisode
    group: Group[StoredEpisode]

    def equals(self, survey: Survey) -> bool:
        """Whether the source holds exactly these frames. Its row numbers may have shifted as others were deleted."""
        entry, numbering = self.episode.ledger, formats.source(survey.raw.format).ROW_NUMBERS
        if survey.digest(entry.link) == entry.digest:
            return True
        shifting = [signal for signal in self.episode.streams.signals if signal.name in numbering]
        with suppress(DamagedFile):
            return survey.digest(entry.link, **self.group.signals(self.episode, shifting)) == entry.digest
        return False

    def looks_like(self, survey: Survey, settings: DatasetSettings) -> bool:
        """Whether the source's videos show the same pictures, as when a tool has encoded them again."""
        cameras = self.episode.row.streams.cameras
        if not cameras or not all(camera.is_video for camera in cameras):
            return False
        reader, frames = ClipReader(settings.storage_options), [self.episode.frame_count // 2]

        def difference(camera: Camera, spans: Array) -> float:
            stream = survey.episode.pictures[camera.key]
            source = Clip(survey.raw.episode_key, camera, stream.file, spans, True, stream.track)
            old, new = (
                reader.decode(clip, frames, THUMBNAIL) for clip in (self.group.clip(self.episode, camera), source)
            )
            return float(np.abs(old.astype(np.int32) - new).mean())

        colour = [
            (camera, spans) for camera, spans in zip(cameras, survey.spans, strict=True) if camera.kind == "colour"
        ]
        with suppress(DamagedFile, DamagedPicture):
            return all(difference(*pair) <= LARGEST_MEAN_DIFFERENCE for pair in colour)
        return False


def stored_copies(db: Database, episodes: Iterable[StoredEpisode]) -> dict[str, StoredCopy]:
    episodes = list(episodes)
    groups = Frames.open(db).groups(episodes) if episodes else []
    return {
        episode.episode_key: StoredCopy(episode, Group(group.frames, group.snapshot_id, group.files, []))
        for group in groups
        for episode in group.episodes
    }


def episodes_with_frames(rows: Iterable[EpisodeRow], entries: Mapping[str, LedgerRow]) -> dict[str, StoredEpisode]:
    """Every episode that has frames, with the description under which they were stored, even if it is superseded."""
    found = {}
    for row in rows:
        if (entry := entries.get(row.episode_key)) is None or not entry.stored or row.pruned:
            continue
        if not describes(row, entry) and row.stored_description:
            row = replace(row, **json.loads(row.stored_description))
            row = replace(row, layout=row.source_layout)
        # Recovery can take the ledger back to an earlier file with the same streams.
        row = replace(row, fingerprint=entry.fingerprint)
        if describes(row, entry):
            found[row.episode_key] = StoredEpisode(row if row.layout else replace(row, layout=row.source_layout), entry)
    return found


def describes(row: EpisodeRow, entry: LedgerRow) -> bool:
    return (
        bool(row.source_layout)
        and (row.fingerprint, row.frame_count) == (entry.fingerprint, entry.frame_count)
        and Layout.parse(row.source_layout).storage_version == entry.storage_version
    )
