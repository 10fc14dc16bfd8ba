"""How a dataset stands: its releases, its size and the health of its latest release."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import pyarrow.fs as pafs

from robomind_assets import storage
from robomind_assets.dataset.compact_summary import CompactSummary, summarise
from robomind_assets.dataset.mixture_release import MixtureRelease
from robomind_assets.lake import paths
from robomind_assets.lake.read import differences
from robomind_assets.lake.read.release import Release
from robomind_assets.model.records import MixtureRow, ReleasedEpisode, ReleaseRow


@dataclass(frozen=True)
class ReleaseSummary:
    name: str
    created_at: str
    episodes: int
    frames: int
    rejected: int


@dataclass(frozen=True)
class Status:
    """Counts are of episodes in the latest release. `findings` leaves out the episodes that curation excludes.

    `assumed_fps` is the rate given to episodes for which neither the files nor the settings state one.
    `hours` are of the frames to train on in every split, by task, the longest first.
    """

    dataset: str
    size_bytes: int
    releases: list[ReleaseSummary] = field(default_factory=list)
    splits: dict[str, int] = field(default_factory=dict)
    linked: int = 0
    failed: int = 0
    excluded: int = 0
    lacking_cameras: int = 0
    findings: dict[str, int] = field(default_factory=dict)
    rejected: dict[str, str] = field(default_factory=dict)
    compared: tuple[str, str] | None = None
    difference: differences.Difference | None = None
    assumed_fps: float | None = None
    hours: dict[str, float] = field(default_factory=dict)
    compact: list[CompactSummary] = field(default_factory=list)


@dataclass(frozen=True)
class MixtureStatus:
    """`members` are the rows of the latest release's `summary()`."""

    mixture: str
    releases: list[str]
    members: list[dict[str, Any]]


def mixture_status(warehouse: str, name: str) -> MixtureStatus:
    from robomind_assets.lake.database import Database

    if all(row.dropped for row in Database(warehouse, name).rows(MixtureRow)):
        return MixtureStatus(name, [], [])
    latest = MixtureRelease(warehouse, name)
    return MixtureStatus(name, latest.releases(), latest.summary().to_pylist())


def status(warehouse: str, dataset: str, compare: tuple[str, str] | None = None) -> Status:
    """Unless told which releases to compare, this compares the last two."""
    fs, folder = storage.filesystem(paths.dataset_folder(warehouse, dataset))
    size = sum(file.size for file in fs.get_file_info(pafs.FileSelector(folder, recursive=True)) if file.is_file)
    names = paths.release_names(warehouse, dataset)
    if not names:
        return Status(dataset, size)
    latest = Release(warehouse, dataset, names[-1])
    records = (record for record in latest.records(ReleaseRow) if record.name in names)
    episodes = latest.rows()
    kept = [episode for episode in episodes if episode.excluded is None]
    kinds = Counter(kind for episode in kept for kind in {finding["kind"] for finding in episode.findings})
    compare = compare or ((names[-2], names[-1]) if len(names) > 1 else None)
    return Status(
        dataset=dataset,
        size_bytes=size,
        releases=[
            ReleaseSummary(
                record.name, record.created_at, record.episode_count, record.frame_count, record.rejected_count
            )
            for record in records
        ],
        splits=dict(sorted(Counter(episode.split for episode in episodes if episode.default).items())),
        linked=sum(episode.linked_path is not None for episode in episodes),
        failed=sum(not episode.success for episode in kept),
        excluded=len(episodes) - len(kept),
        lacking_cameras=sum(episode.success and not episode.default for episode in kept),
        findings=dict(sorted(kinds.items(), key=lambda item: (-item[1], item[0]))),
        rejected={row["episode_key"]: row["reason"] for row in latest.rejected.to_pylist()},
        compared=compare,
        difference=differences.between(*(Release(warehouse, dataset, name) for name in compare)) if compare else None,
        assumed_fps=next((episode.fps for episode in episodes if episode.streams.fps_assumed), None),
        hours=_hours_by_task([episode for episode in episodes if episode.default]),
        compact=summarise(episodes),
    )


def _hours_by_task(episodes: list[ReleasedEpisode]) -> dict[str, float]:
    hours: dict[str, float] = defaultdict(float)
    for episode in episodes:
        hours[episode.task] += (episode.stop_frame - episode.start_frame) / episode.fps / 3600
    return dict(sorted(hours.items(), key=lambda item: (-item[1], item[0])))
