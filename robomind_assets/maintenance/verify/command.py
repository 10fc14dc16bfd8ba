"""`robomind verify`: every release is read back from the tables, and what is damaged is marked for the next build."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

from robomind_assets.execution.context import BuildContext, warehouse_errors
from robomind_assets.execution.engines.local import LocalEngine
from robomind_assets.execution.progress import Progress
from robomind_assets.lake import paths
from robomind_assets.lake.database import Database
from robomind_assets.lake.history import History
from robomind_assets.lake.write import ledger, publishing
from robomind_assets.maintenance.verify.releases import BAD_TAG, Problem, ReleaseChecker, current_rows
from robomind_assets.model.errors import unknown
from robomind_assets.model.records import LedgerRow, ReleaseRow
from robomind_assets.settings import Settings


@dataclass(frozen=True)
class Verified:
    ok: bool
    dataset: str
    releases: list[str]
    pictures: int
    picture_bytes: int
    problems: list[Problem]
    remedies: list[str]


def verify(settings: Settings, dataset: str, only: str | None = None, progress: Progress | None = None) -> Verified:
    """Reading takes no lock and writes nothing. It is taken afterwards, if there is something to mark."""
    db = Database(settings.warehouse, dataset)
    names = _release_names(db)
    if only and only not in names:
        raise unknown("release", only, names)
    with closing(LocalEngine(settings.workers)) as engine:
        checker = ReleaseChecker(BuildContext(settings, db, engine, progress or Progress()))
        checked = [only] if only else names
        with checker.build.progress.task("Checking", len(checked), "releases") as advance:
            for name in checked:
                checker.check_tables(name)
                advance(1)
        checker.check_statistics()
        checker.check_episodes()
    # A release that `gc` dropped meanwhile is not damaged.
    remaining = set(_release_names(db))
    checked = [name for name in checked if name in remaining]
    problems = checker.problems(checked)
    remedies = list(_remedies(checker, problems, checked, names[-1] if names else ""))
    return Verified(not problems, dataset, checked, checker.pictures, checker.picture_bytes, problems, remedies)


def _release_names(db: Database) -> list[str]:
    """Those that readers see, and those on record that they should see. The newest on record may be unfinished."""
    names = set(paths.release_names(db.warehouse, db.dataset))
    rows = current_rows(db, ReleaseRow)
    names |= {row.name for row in rows[:-1]}
    names -= set(History(db, ReleaseRow.table).being_dropped())
    return sorted(names - {row.name for row in rows if row.dropped}, key=lambda name: int(name[1:]))


def _remedies(checker: ReleaseChecker, problems: list[Problem], checked: list[str], latest: str) -> Iterator[str]:
    current = [problem for problem in problems if latest in problem.releases]
    try:
        marked = _mark(checker, current, checked) if latest in checked else 0
    except Exception as error:
        marked = 0
        if current:
            yield f"Nothing could be marked for repair: {error}"
    if marked:
        yield "Run `robomind build`: it makes what is damaged again, from the sources that are there, as a new release."
    elif any(problem.cause.endswith(BAD_TAG) for problem in current):
        yield "Run `robomind build`: it restores torn tags, or else publishes the release anew."
    affected = {name for problem in problems for name in problem.releases}
    if damaged := [name for name in checked if name in affected]:
        drop = " ".join(f"--drop-release {name}" for name in damaged)
        yield (
            f"A release is never rewritten, so {', '.join(damaged)} will stay damaged. Restore the files named above "
            f"from a backup or, once a newer release is whole, run `robomind gc {checker.db.dataset} {drop}`."
        )


def _mark(checker: ReleaseChecker, problems: list[Problem], checked: list[str]) -> int:
    """Ask the next build to make again what is damaged, and take back such a request if it is whole again."""
    db = checker.db
    # The newest release that holds some rows has the files that the current table has.
    copies = sorted(checker.copies(), key=lambda copy: int(copy.releases[-1][1:]))
    damaged = {copy.episode.first_row_id: bool(copy.fault) for copy in copies}
    tables = {problem.table for problem in problems}
    remade = [record for record in publishing.REMADE if record.table in tables]

    def changes() -> list[LedgerRow]:
        rows = ledger.read(db).values()
        return [
            replace(row, damaged=now)
            for row in rows
            if (now := damaged.get(row.first_row_id, row.damaged)) != row.damaged
        ]

    if remade or any(problem.episode_key for problem in problems) or changes():
        with warehouse_errors(db.warehouse), checker.build.writing():
            with ledger.Committer(db, 0) as committer:
                committer.record(changes())
            for record in remade:
                db.replace(record, [], {"robomind.damaged": checked[-1]})
    return len(remade) + sum(row.damaged for row in ledger.read(db).values())
