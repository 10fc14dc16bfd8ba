"""Publishing the selection as a release, unless the latest release already is it."""

from dataclasses import dataclass

from robomind_assets.lake import publishing
from robomind_assets.records import EpisodeRow, ReleaseRow, StatisticsRow
from robomind_assets.stages import episode_quality, episodes, renditions, stored_settings
from robomind_assets.stages.run import Run, behind
from robomind_assets.stages.selection import Selection, select


@dataclass(frozen=True)
class Published:
    release: ReleaseRow
    new: bool
    selection: Selection


def publish_release(run: Run) -> Published:
    if run.db.snapshot(EpisodeRow.table) and not episodes.is_up_to_date(run):
        raise behind("episodes")
    selection = select(run)
    if not episode_quality.is_up_to_date(run):
        raise behind("episode_quality")
    if not renditions.is_up_to_date(run):
        raise behind("renditions")
    version = selection.statistics_version
    if {row.version for row in run.db.rows(StatisticsRow)} != (
        {version} if any(each.streams.recipe.features for each in selection.train[:1]) else set()
    ):
        raise behind("train_statistics")
    stored_settings.remember(run.db, run.in_force)
    rules = run.dataset.curation.model_dump_json(exclude_defaults=True)
    release, new = publishing.publish(run.db, selection.episodes, selection.rejected, selection.cameras, version, rules)
    return Published(release, new, selection)
