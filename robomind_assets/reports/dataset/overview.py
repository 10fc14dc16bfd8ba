"""The figures of the page's overview."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from robomind_assets.dataset.segments import Segments
from robomind_assets.lake.read.release import Release
from robomind_assets.model.layout import ACTION, Array
from robomind_assets.model.records import ReleasedEpisode
from robomind_assets.reports.dataset.sampling import severest_first

SPLITS = ("train", "val")
BINS = 32
MAX_VALUES_COUNTED = 4_000_000


@dataclass(frozen=True)
class Histogram:
    """Counts by split, in equal bins from `low` to `high`."""

    name: str
    low: float
    high: float
    counts: dict[str, list[int]]

    @classmethod
    def of(cls, name: str, values: dict[str, Array], bins: int = BINS) -> Histogram:
        values = {split: array.astype(np.float64) for split, array in values.items() if len(array)}
        low, high = min(array.min() for array in values.values()), max(array.max() for array in values.values())
        # A constant falls in the middle bin.
        positions = {
            split: (array - low) / (high - low) if high > low else array * 0 + 0.5 for split, array in values.items()
        }
        counts = {split: np.histogram(array, bins, (0, 1))[0].tolist() for split, array in positions.items()}
        return cls(name, float(low), float(high), counts)

    def heights(self, as_shares: bool) -> dict[str, list[float]]:
        """The tallest is 1. As shares of each split's own total, a small split compares with a large one."""
        shares = {split: np.divide(counts, sum(counts) if as_shares else 1) for split, counts in self.counts.items()}
        tallest = max(array.max() for array in shares.values())
        return {split: (array / tallest).tolist() for split, array in shares.items()}


@dataclass(frozen=True)
class Totals:
    """The counts of some episodes, as `robomind status` has them.

    `train` and `val` count those that training sees by default. `failed` and `flagged` leave out the excluded.
    """

    episodes: int
    train: int
    val: int
    failed: int
    excluded: int
    flagged: int
    frames: int
    seconds: float

    @classmethod
    def of(cls, episodes: Sequence[ReleasedEpisode]) -> Totals:
        used = Counter(episode.split for episode in episodes if episode.default)
        kept = not_excluded(episodes)
        return cls(
            episodes=len(episodes),
            train=used["train"],
            val=used["val"],
            failed=sum(not episode.success for episode in kept),
            excluded=len(episodes) - len(kept),
            flagged=sum(bool(episode.findings) for episode in kept),
            frames=sum(episode.frame_count for episode in episodes),
            seconds=sum(episode.frame_count / episode.fps for episode in episodes if episode.fps),
        )


def not_excluded(episodes: Sequence[ReleasedEpisode]) -> list[ReleasedEpisode]:
    return [episode for episode in episodes if episode.excluded is None]


def tasks(episodes: Sequence[ReleasedEpisode]) -> dict[str, Totals]:
    """The largest first."""
    members = defaultdict(list)
    for episode in episodes:
        members[episode.task].append(episode)
    return {task: Totals.of(members[task]) for task in sorted(members, key=lambda task: (-len(members[task]), task))}


def finding_kinds(episodes: Sequence[ReleasedEpisode]) -> list[tuple[str, int]]:
    """How many episodes have each kind, the commonest first."""
    return Counter(kind for episode in episodes for kind in kinds_of(episode)).most_common()


def kinds_of(episode: ReleasedEpisode) -> list[str]:
    return list(dict.fromkeys(finding["kind"] for finding in severest_first(episode.findings)))


def lengths(episodes: Sequence[ReleasedEpisode]) -> Histogram:
    splits = sorted({episode.split for episode in episodes})
    frames = {
        split: np.array([episode.frame_count for episode in episodes if episode.split == split]) for split in splits
    }
    return Histogram.of("frames", frames, min(BINS, max(8, len(episodes) // 2)))


def actions(release: Release) -> tuple[list[Histogram], bool]:
    """Each component over the frames that training sees, and whether those were so many that a sample stands in."""
    table = release.episodes
    names = release.layout(0).recipe.features.get(ACTION, ())
    default, split_of, start, stop = (
        table[name].to_numpy() for name in ("default", "split", "start_frame", "stop_frame")
    )
    if not (names and default.any()):
        return [], False
    limit, values, sampled = MAX_VALUES_COUNTED // len(names), {}, False
    for split in SPLITS:
        kept = np.where(default & (split_of == split), stop - start, 0)
        ends = np.cumsum(kept)
        sampled |= bool(ends[-1] > limit)
        chosen = (
            np.sort(np.random.default_rng(0).integers(0, ends[-1], limit)) if ends[-1] > limit else np.arange(ends[-1])
        )
        owner = np.searchsorted(ends, chosen, side="right")
        rows = chosen + (release.starts[:-1] + stop - ends)[owner]
        values[split] = Segments.of_table(release.episodes).canonical(ACTION, rows, release.canonical)
    columns = ({split: array[:, component] for split, array in values.items()} for component in range(len(names)))
    return [Histogram.of(name, column) for name, column in zip(names, columns, strict=True)], sampled
