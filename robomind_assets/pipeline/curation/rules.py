"""Applying the curation rules of `robomind.toml` to episodes. Rules change labels and selection, never frames."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from robomind_assets.dataset import filters
from robomind_assets.dataset.own_columns import with_own_columns
from robomind_assets.lake.schemas import schema_of
from robomind_assets.model.records import ReleasedEpisode
from robomind_assets.settings.curation import Curation


def curate(episodes: Iterable[ReleasedEpisode], rules: Curation) -> tuple[list[ReleasedEpisode], list[str]]:
    """The episodes under the rules, and the rules that matched nothing. Filters see labels as relabelled."""
    rows = {episode.episode_key: episode for episode in episodes}
    unmatched: list[str] = []

    def noted(rule: str, keys: list[str]) -> list[str]:
        if not keys:
            unmatched.append(rule)
        return keys

    def named(setting: str, pattern: str) -> list[str]:
        return noted(f"{setting} {pattern!r}", matching_keys(pattern, rows))

    def exclude(rule: str, keys: list[str]) -> None:
        rows.update({key: replace(rows[key], excluded=rule) for key in keys if rows[key].excluded is None})

    for pattern, instruction in rules.instruction.items():
        rows |= {
            key: replace(rows[key], instruction=instruction, other_instructions=[])
            for key in named("instruction", pattern)
        }
    for pattern, split in rules.split.items():
        rows |= {key: replace(rows[key], split=split) for key in named("split", pattern)}
    if rules.trim_idle:
        idle = [
            key for key, row in rows.items() if any(finding["kind"].startswith("idle_") for finding in row.findings)
        ]
        rows |= {key: _without_idle(rows[key]) for key in noted("trim_idle", idle)}
    for pattern, (start, stop) in rules.trim.items():
        rows |= {key: _trimmed(rows[key], start, stop) for key in named("trim", pattern)}
    for key, row in rows.items():
        if row.start_frame >= row.stop_frame:
            rows[key] = replace(row, start_frame=0, stop_frame=row.frame_count, excluded="trimmed to nothing")

    for pattern in rules.exclude:
        exclude(f"exclude {pattern!r}", named("exclude", pattern))
    for kind in rules.exclude_findings:
        rule = f"exclude_findings {kind!r}"
        exclude(
            rule,
            noted(rule, [key for key, row in rows.items() if any(finding["kind"] == kind for finding in row.findings)]),
        )
    if rules.exclude_where:
        table = with_own_columns(pa.Table.from_pylist([vars(row) for row in rows.values()], schema_of(ReleasedEpisode)))
        for condition in rules.exclude_where:
            rule, keys = f"exclude_where {condition!r}", list(rows)
            exclude(rule, noted(rule, [keys[i] for i in np.flatnonzero(filters.matching(table, condition))]))
    return list(rows.values()), unmatched


def matching_keys(pattern: str, rows: Collection[str]) -> list[str]:
    """A key stands for itself alone, whatever characters it holds."""
    if pattern in rows or "*" not in pattern:
        return [pattern] if pattern in rows else []
    return list(filter(re.compile(".*".join(map(re.escape, pattern.split("*")))).fullmatch, rows))


def _without_idle(row: ReleasedEpisode) -> ReleasedEpisode:
    start = max((finding["end_frame"] + 1 for finding in row.findings if finding["kind"] == "idle_head"), default=0)
    stop = min(
        (finding["start_frame"] for finding in row.findings if finding["kind"] == "idle_tail"), default=row.frame_count
    )
    return _trimmed(row, start, stop)


def _trimmed(row: ReleasedEpisode, start: int, stop: int) -> ReleasedEpisode:
    return replace(row, start_frame=start, stop_frame=min(stop, row.frame_count))
