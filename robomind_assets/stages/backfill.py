"""Deriving columns for stored frames: one task per file group, read from one snapshot, committed in steps."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from robomind_assets.lake.internals import CommitMessage
from robomind_assets.records import LedgerRow
from robomind_assets.stages.run import G, Run


class Backfilled(NamedTuple):
    """One group's staged updates, and its episodes' ledger rows as they will be once those are committed."""

    entries: list[LedgerRow]
    messages: list[CommitMessage]


def backfill(
    run: Run, label: str, function: Callable[[G], Backfilled], groups: Sequence[G], light: bool = False
) -> None:
    if not groups:
        return
    with run.committer() as committer:
        for _, result in run.map_groups(label, function, groups, light):
            committer.record(result.entries, result.messages)
            committer.commit_if_due()
