"""What a release says of its compact pictures: the settings, and the error that was measured."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from robomind_assets.model.compaction import CompactSettings
from robomind_assets.model.records import ReleasedEpisode


@dataclass(frozen=True)
class CompactSummary:
    """The episodes that were compacted under one set of settings. PSNR is in dB, and is taken for each episode.

    `with_exact_camera` counts those with a camera that was stored as it is, since it could not be encoded.
    """

    settings: dict[str, Any]
    episodes: int
    median_psnr: float | None
    lowest_psnr: float | None
    with_exact_camera: int

    def __str__(self) -> str:
        parts = [f"{self.episodes:,} episode{'s' * (self.episodes != 1)} as {CompactSettings(**self.settings)}"]
        if self.median_psnr and self.lowest_psnr:
            parts.append(f"PSNR {self.median_psnr:.1f} dB, lowest {self.lowest_psnr:.1f}")
        if self.with_exact_camera:
            parts.append(
                f"{self.with_exact_camera:,} with a camera kept exact, as a picture is missing, damaged or too large"
            )
        return "; ".join(parts)


def summarise(episodes: Iterable[ReleasedEpisode]) -> list[CompactSummary]:
    alike = defaultdict(list)
    for episode in episodes:
        if episode.compact_settings:
            alike[episode.compact_settings].append(episode)
    return [_summary(CompactSettings.model_validate_json(text), members) for text, members in alike.items()]


def _summary(settings: CompactSettings, episodes: list[ReleasedEpisode]) -> CompactSummary:
    measured = [episode.compact_psnr for episode in episodes if episode.compact_psnr is not None]
    return CompactSummary(
        settings=settings.model_dump(),
        episodes=len(episodes),
        median_psnr=round(statistics.median(measured), 2) if measured else None,
        lowest_psnr=min(measured, default=None),
        with_exact_camera=sum(
            any(not camera.is_video for camera in episode.streams.colour_cameras) for episode in episodes
        ),
    )
