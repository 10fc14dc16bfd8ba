"""Publishing the selection as a release, unless the latest release already is it."""

from dataclasses import dataclass

from robomind_assets.errors import RobomindError
from robomind_assets.lake import publishing
from robomind_assets.records import ReleaseRow, StatisticsRow
from robomind_assets.stages.run import Run
from robomind_assets.stages.selection import Selection, select


@dataclass(frozen=True)
class Published:
    release: ReleaseRow
    new: bool
    selection: Selection


def publish_release(run: Run) -> Published:
    selection = select(run)
    version = selection.statistics_version
    if {row.version for row in run.db.rows(StatisticsRow)} != ({version} if selection.train else set()):
        raise RobomindError("`train_statistics` is behind the episodes. Materialize it first, or run `robomind build`.")
    rules = run.dataset.curation.model_dump_json(exclude_defaults=True)
    release, new = publishing.publish(run.db, selection.episodes, selection.rejected, selection.cameras, version, rules)
    return Published(release, new, selection)
