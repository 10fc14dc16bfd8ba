"""Publishing the selection as a release, unless the latest release already is it."""

from dataclasses import dataclass

from robomind_assets.execution import stored_settings
from robomind_assets.execution.context import BuildContext, behind
from robomind_assets.lake.write import publishing
from robomind_assets.model.records import EpisodeRow, ReleaseRow, StatisticsRow
from robomind_assets.pipeline import episode_quality, episodes
from robomind_assets.pipeline.curation import labels
from robomind_assets.pipeline.curation.selection import Selection, select
from robomind_assets.pipeline.renditions import renditions_of


@dataclass(frozen=True)
class Published:
    release: ReleaseRow
    new: bool
    selection: Selection


def publish_release(build: BuildContext) -> Published:
    if build.db.snapshot(EpisodeRow.table) and not episodes.is_up_to_date(build):
        raise behind("episodes")
    selection = select(build)
    if not episode_quality.is_up_to_date(build):
        raise behind("episode_quality")
    for rendition in renditions_of(build.dataset_settings):
        if not all(map(rendition.state, build.stored_episodes())):
            raise behind("renditions")
    version = selection.statistics_version
    if {row.version for row in build.db.rows(StatisticsRow)} != (
        {version}
        if any(row.streams.recipe.features or row.streams.measured_signals for row in selection.train)
        else set()
    ):
        raise behind("train_statistics")
    stored_settings.remember(build.db, build.in_force)
    labels.remember(build)
    rules = build.dataset_settings.curation.model_dump_json(exclude_defaults=True)
    release, new = publishing.publish(
        build.db, selection.episodes, selection.rejected, selection.cameras, version, rules
    )
    return Published(release, new, selection)
