"""What a release made now would hold. Statistics and the release both start from this, so they cannot disagree."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from robomind_assets.execution.context import BuildContext, StoredEpisode
from robomind_assets.lake.columns import size_name
from robomind_assets.lake.write import ledger
from robomind_assets.model.compaction import Compaction
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.records import CameraSize, EpisodeRow, Finding, QualityRow, RejectedEpisode, ReleasedEpisode
from robomind_assets.pipeline import near_duplicates, user_columns
from robomind_assets.pipeline.canonical_actions import ACTIONS
from robomind_assets.pipeline.curation import labels
from robomind_assets.pipeline.curation.rules import curate
from robomind_assets.pipeline.curation.statistics_version import version_of_statistics
from robomind_assets.pipeline.derived import results
from robomind_assets.pipeline.renditions import renditions_of
from robomind_assets.quality.originals import Originals

DAMAGED = "Its stored frames are damaged, and its source is missing or has changed. Restore it, then build again."


@dataclass(frozen=True)
class Selection:
    episodes: list[ReleasedEpisode]
    rejected: list[RejectedEpisode]
    cameras: list[CameraSize]
    unmatched_rules: list[str]

    @property
    def train(self) -> list[ReleasedEpisode]:
        return [episode for episode in self.episodes if episode.default and episode.split == "train"]

    @property
    def statistics_version(self) -> str:
        return version_of_statistics(self.train)


def select(build: BuildContext) -> Selection:
    complete, rejected = _split_complete_and_rejected(build)
    require_derived_columns(build)
    findings = {row.episode_key: row.findings for row in build.db.rows(QualityRow)}
    uncurated = (released(build, episode, findings.get(episode.episode_key, [])) for episode in complete)
    episodes, unmatched = label_and_curate(build, uncurated)
    wanted = [episode for episode in episodes if episode.success and episode.excluded is None]
    cameras = _default_cameras(wanted or episodes)
    keys = {camera["key"] for camera in cameras}
    default = {episode.episode_key for episode in wanted if keys <= {camera.key for camera in episode.streams.cameras}}
    return Selection(
        [replace(episode, default=episode.episode_key in default) for episode in episodes], rejected, cameras, unmatched
    )


def label_and_curate(
    build: BuildContext, episodes: Iterable[ReleasedEpisode]
) -> tuple[list[ReleasedEpisode], list[str]]:
    """The episodes under the labels sheet and then the rules, and the rows and rules that matched nothing."""
    labelled, unmatched_rows = labels.relabel(episodes, labels.sheet_in_force(build))
    curated, unmatched_rules = curate(labelled, build.dataset_settings.curation)
    return curated, unmatched_rows + unmatched_rules


def require_derived_columns(build: BuildContext) -> None:
    """Nothing is judged, measured or published while some episodes have a column and others wait for it."""
    user_columns.require_up_to_date(build)
    near_duplicates.require_up_to_date(build)


def _split_complete_and_rejected(build: BuildContext) -> tuple[list[StoredEpisode], list[RejectedEpisode]]:
    """Every episode is complete or rejected. One that is neither means that a stage has yet to run."""
    entries = ledger.read(build.db)
    stored = {episode.episode_key: episode for episode in build.stored_episodes()}
    complete, rejected = [], []
    for row in build.db.rows(EpisodeRow):
        key, entry = row.episode_key, entries.get(row.episode_key)
        if row.pruned:
            continue
        if row.rejection or (entry and entry.rejection and entry.fingerprint == row.fingerprint):
            rejected.append(RejectedEpisode(key, row.rejection or entries[key].rejection or ""))
        elif entry and entry.damaged:
            rejected.append(RejectedEpisode(key, DAMAGED))
        elif key not in stored or not (actions := ACTIONS.state(stored[key])):
            behind = "canonical_actions" if key in stored else "frames"
            raise RobomindError(f"`{behind}` is behind: it lacks {key}. Materialize it first, or run `robomind build`.")
        elif reason := actions["failure"] or results.rejection(stored[key].ledger, build.dataset_settings):
            rejected.append(RejectedEpisode(key, reason))
        else:
            complete.append(stored[key])
    if not complete:
        example = (
            f"{rejected[0].episode_key}: {rejected[0].reason}" if rejected else "Run `robomind build` on its data."
        )
        raise RobomindError(f"{build.db.dataset} has no episode that can be used. {example}")
    return complete, rejected


def released(build: BuildContext, episode: StoredEpisode, findings: list[Finding]) -> ReleasedEpisode:
    row, entry = episode.row, episode.ledger
    layout, own_values = results.in_release(episode.layout, entry, build.dataset_settings)
    compaction, originals = Compaction.parse(entry.compaction), Originals.parse(entry.originals)
    return ReleasedEpisode(
        episode_key=row.episode_key,
        episode_index=row.episode_index or 0,
        task=row.task,
        instruction=row.instruction,
        description=row.description,
        split=row.split,
        success=row.success,
        failure_reason=row.failure_reason,
        frame_count=row.frame_count,
        start_frame=0,
        stop_frame=row.frame_count,
        fps=row.fps,
        robot=row.streams.robot,
        cameras=[camera.name for camera in row.streams.colour_cameras],
        steps=row.steps,
        findings=findings,
        excluded=None,
        default=False,
        layout=layout,
        own_columns=own_values,
        first_row_id=entry.first_row_id,
        digest=entry.digest,
        linked_path=entry.linked_path,
        renditions=[size_name(made.size) for made in renditions_of(build.dataset_settings) if made.is_made(episode)],
        compact_settings=compaction.settings.model_dump_json() if compaction else "",
        compact_psnr=originals.psnr if originals else None,
    )


def _default_cameras(episodes: list[ReleasedEpisode]) -> list[CameraSize]:
    """The commonest set of colour cameras (the larger, on a tie), each at its commonest size."""
    colour = [episode.streams.colour_cameras for episode in episodes]
    sets = Counter(tuple(sorted(camera.key for camera in cameras)) for cameras in colour)
    sizes = Counter((camera.key, camera.size) for cameras in colour for camera in cameras).most_common()
    usual = {key: size for (key, size), _ in reversed(sizes)}
    keys = max(sets, key=lambda cameras: (sets[cameras], len(cameras)))
    return [CameraSize(key=key, height=usual[key][0], width=usual[key][1]) for key in keys]
