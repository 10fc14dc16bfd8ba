"""What differs between two releases of one dataset."""

from collections.abc import Callable
from dataclasses import dataclass

from robomind_assets.lake import paths
from robomind_assets.lake.read.release import Release
from robomind_assets.model.records import ReleasedEpisode

LABELS = ("task", "instruction", "other_instructions", "description", "split", "success", "steps", "fps", "own_columns")


@dataclass(frozen=True)
class Difference:
    """Episode keys. `replaced` have other frames; `reinterpreted` have another action recipe or colour order.

    `rederived` have other derived columns, or other versions of them. `recoded` have been compacted, made exact
    again, or compacted under other settings.
    """

    added: list[str]
    removed: list[str]
    replaced: list[str]
    reinterpreted: list[str]
    rederived: list[str]
    relabelled: list[str]
    excluded: list[str]
    restored: list[str]
    trimmed: list[str]
    resized: list[str]
    relinked: list[str]
    rechecked: list[str]
    rejected: list[str]
    recoded: list[str]


def between(old: Release, new: Release) -> Difference:
    before, after = ({row.episode_key: row for row in release.rows()} for release in (old, new))
    both = [(before[key], row) for key, row in after.items() if key in before]

    def changed(*fields: str) -> list[str]:
        return where(lambda was, now: any(getattr(was, name) != getattr(now, name) for name in fields))

    def where(test: Callable[[ReleasedEpisode, ReleasedEpisode], bool]) -> list[str]:
        return [now.episode_key for was, now in both if test(was, now)]

    refused = set(old.rejected["episode_key"].to_pylist())
    return Difference(
        added=[key for key in after if key not in before],
        removed=[key for key in before if key not in after],
        replaced=changed("digest"),
        reinterpreted=where(lambda was, now: _frames(was) == _frames(now) and _recorded(was) != _recorded(now)),
        rederived=where(lambda was, now: was.streams.derived_signals != now.streams.derived_signals),
        relabelled=changed(*LABELS),
        excluded=where(lambda was, now: was.excluded is None and now.excluded is not None),
        restored=where(lambda was, now: was.excluded is not None and now.excluded is None),
        trimmed=where(lambda was, now: _cut(was) != _cut(now)),
        resized=changed("renditions"),
        relinked=changed("linked_path"),
        rechecked=changed("findings"),
        rejected=[key for key in new.rejected["episode_key"].to_pylist() if key not in refused],
        recoded=changed("compact_settings"),
    )


def since_previous(release: Release) -> tuple[str, Difference] | None:
    """The release before this one, if there is one that reads, and what has changed since."""
    names = paths.release_names(release.warehouse, release.dataset)
    if not (earlier := names[: names.index(release.name)]):
        return None
    try:
        old = Release(release.warehouse, release.dataset, earlier[-1])
        _ = old.episodes, old.rejected
    except Exception:  # The new release may be there to repair it. Naming the damage is for `verify`.
        return None
    return old.name, between(old, release)


def _frames(row: ReleasedEpisode) -> tuple[str, str]:
    return row.digest, row.compact_settings


def _recorded(row: ReleasedEpisode) -> str:
    return row.streams.without_derived.text


def _cut(row: ReleasedEpisode) -> tuple[int, int]:
    return row.start_frame, row.frame_count - row.stop_frame
