"""Deriving columns for stored frames: one task per file group, read from one snapshot, committed in steps."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from robomind_assets.execution.context import BuildContext, Rows
from robomind_assets.lake.paimon import CommitMessage
from robomind_assets.model.records import LedgerRow


class Backfilled(NamedTuple):
    """One group's staged updates, and its episodes' ledger rows as they will be once those are committed."""

    entries: list[LedgerRow]
    messages: list[CommitMessage]


def backfill[G: Rows](
    build: BuildContext,
    label: str,
    function: Callable[[G], Backfilled],
    groups: Sequence[G],
    light: bool = False,
    gpu: bool = False,
) -> None:
    if not groups:
        return
    with build.committer() as committer:
        for _, result in build.map_groups(label, function, groups, light, gpu):
            committer.record(result.entries, result.messages)
            committer.commit_if_due()
