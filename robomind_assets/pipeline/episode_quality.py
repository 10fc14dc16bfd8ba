"""Finding what is suspect in each episode: measure those that are new or changed, then judge them all."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from robomind_assets.execution.context import BuildContext, StoredEpisode
from robomind_assets.lake.frames import Frames, Group
from robomind_assets.lake.paimon import Snapshot
from robomind_assets.lake.write.ledger import Steps
from robomind_assets.media.clips import ClipReader, DamagedPicture
from robomind_assets.model.layout import Layout, digest
from robomind_assets.model.records import NEAR_DUPLICATE, Finding, Measurement, QualityRow
from robomind_assets.pipeline import near_duplicates
from robomind_assets.pipeline.curation import labels
from robomind_assets.pipeline.curation.selection import label_and_curate, released, require_derived_columns
from robomind_assets.pipeline.derived import results
from robomind_assets.quality import pictures, signals
from robomind_assets.quality.episode_findings import label_findings, length_findings, span_findings
from robomind_assets.quality.measurements import MeasuredEpisode
from robomind_assets.quality.motion_findings import MotionChecker
from robomind_assets.quality.originals import Originals
from robomind_assets.quality.signal_roles import signal_roles
from robomind_assets.settings import DatasetSettings

# Raise one of these when its code changes, and the next build does that step again.
SIGNALS_METHOD, PICTURES_METHOD, JUDGING_METHOD = "measure@3", "measure@2", "judge@3"
# The findings' snapshot names everything that they were judged from, so that a re-run need not read the measurements.
JUDGED_FROM = "robomind.judged-from"
# The same snapshot holds the lag that the findings allow for, so a release's tag keeps it too.
LAG = "robomind.lag-seconds"


@dataclass(frozen=True)
class Checked:
    rows: list[QualityRow]
    measured: int
    unread: list[str]
    lag_seconds: float | None


class Versions(NamedTuple):
    """Signals and pictures go stale apart, so that a new recipe decodes no picture again."""

    signals: str
    pictures: str

    @classmethod
    def of(cls, measurement: Measurement) -> Versions:
        return cls(measurement.signals_version, measurement.pictures_version)


@dataclass(frozen=True)
class _Stale(StoredEpisode):
    known: Measurement
    wanted: Versions


@dataclass(frozen=True)
class _Rows:
    """All of a group's rows, read as if they were one episode."""

    streams: Layout
    first_row_id: int
    frame_count: int
    episode_key: str = ""


def check_episodes(build: BuildContext) -> Checked:
    require_derived_columns(build)
    episodes = build.stored_episodes()
    wanted = _versions(episodes, build.dataset_settings)
    snapshot = build.db.snapshot(QualityRow.table)
    judged_from = snapshot and (snapshot.properties or {}).get(JUDGED_FROM)
    if judged_from == (inputs := _inputs(episodes, wanted, build)):
        return Checked(build.db.rows(QualityRow), 0, [], stored_lag(snapshot))

    measurements, measured = _measure(build, episodes, wanted)
    reached = {key: Versions.of(measurement) for key, measurement in measurements.items()}
    if unread := [key for key in wanted if reached[key] != wanted[key]]:
        inputs = _inputs(episodes, reached, build)
    if judged_from != inputs:
        rows, lag = _judge(build, episodes, measurements)
        build.db.replace(QualityRow, rows, {JUDGED_FROM: inputs} | ({} if lag is None else {LAG: f"{lag:.3f}"}))
    return Checked(build.db.rows(QualityRow), measured, unread, stored_lag(build.db.snapshot(QualityRow.table)))


def stored_lag(snapshot: Snapshot | None) -> float | None:
    """The seconds by which the dataset's state follows its action, from a snapshot or tag of the findings."""
    text = snapshot and (snapshot.properties or {}).get(LAG)
    return float(text) if text else None


def is_up_to_date(build: BuildContext) -> bool:
    """Whether the findings are those of the present episodes and settings, but for pictures that could not be read."""
    episodes, snapshot = build.stored_episodes(), build.db.snapshot(QualityRow.table)
    judged_from, wanted = (
        snapshot and (snapshot.properties or {}).get(JUDGED_FROM),
        _versions(episodes, build.dataset_settings),
    )
    if judged_from == _inputs(episodes, wanted, build):
        return True
    unread = {row.episode_key for row in build.db.rows(Measurement) if not row.pictures_version}
    reached = {key: versions._replace(pictures="") if key in unread else versions for key, versions in wanted.items()}
    return judged_from == _inputs(episodes, reached, build)


def _versions(episodes: list[StoredEpisode], settings: DatasetSettings) -> dict[str, Versions]:
    of_signals, of_pictures = (settings.quality.model_dump(include=module.THRESHOLDS) for module in (signals, pictures))
    methods = {}
    for text in {episode.row.layout for episode in episodes}:
        layout = Layout.parse(text)
        methods[text] = (
            digest(SIGNALS_METHOD, of_signals, layout.recipe, layout.clock),
            digest(PICTURES_METHOD, of_pictures, [camera.colour_order for camera in layout.colour_cameras]),
        )
    return {
        episode.episode_key: Versions(
            *(f"{episode.ledger.digest[:16]} {method}" for method in methods[episode.row.layout])
        )
        for episode in episodes
    }


def _inputs(episodes: list[StoredEpisode], versions: Mapping[str, Versions], build: BuildContext) -> str:
    rows, settings = (episode.row for episode in episodes), build.dataset_settings
    recorded = [(r.episode_index, r.task, r.instruction, r.description, r.split, r.success, r.fps) for r in rows]
    rules = settings.quality.model_dump(), settings.curation.model_dump()
    names = [*settings.derived_names, *([NEAR_DUPLICATE] if settings.similarity else [])]
    derived = [episode.ledger.state_of(name) for name in names for episode in episodes]
    return digest(JUDGING_METHOD, versions, recorded, rules, derived, labels.version_of(labels.sheet_in_force(build)))


def _measure(
    build: BuildContext, episodes: list[StoredEpisode], wanted: Mapping[str, Versions]
) -> tuple[dict[str, Measurement], int]:
    """Every episode's measurement, and how many are new. Long work is committed in steps."""
    stored = {measurement.episode_key: measurement for measurement in build.db.rows(Measurement)}
    known = {key: stored.get(key) or Measurement(key) for key in wanted}
    stale = [
        _Stale(episode.row, episode.ledger, known[episode.episode_key], wanted[episode.episode_key])
        for episode in episodes
        if Versions.of(known[episode.episode_key]) != wanted[episode.episode_key]
    ]
    groups = Frames.open(build.db).groups(stale) if stale else []
    # A few episodes take less time than starting a worker does.
    light = len(stale) <= 8 and not build.dataset_settings.quality.decode_all
    steps = Steps(build.settings.commit_seconds)

    def commit() -> None:
        build.db.replace(Measurement, list(known.values()))

    for _, measured in build.map_groups(
        "Checking episodes", partial(_measure_group, build.dataset_settings), groups, light
    ):
        known |= {measurement.episode_key: measurement for measurement in measured}
        steps.commit_if_due(commit)
    commit()
    return known, sum(known[episode.episode_key] != episode.known for episode in stale)


def _measure_group(settings: DatasetSettings, group: Group[_Stale]) -> list[Measurement]:
    limits, reader = settings.quality, ClipReader(settings.storage_options)
    roles = {episode.row.layout: signal_roles(episode.row.layout, limits.grippers) for episode in group.episodes}
    needed = list({signal.name: signal for role in roles.values() for signal in role.signals}.values())
    columns = group.signals(_Rows(group.episodes[0].streams, group.first_row_id, group.row_count), needed)
    measurements = []
    for episode in group.episodes:
        known, wanted, rows = episode.known, episode.wanted, group.rows(episode)
        if known.signals_version != wanted.signals:
            own = {name: values[rows] for name, values in columns.items()}
            measured = signals.measure_signals(roles[episode.row.layout], own, limits)
            known = replace(known, signals_version=wanted.signals, **measured)
        if known.pictures_version != wanted.pictures:
            known = replace(known, pictures_version="", picture_spans=[], pictures_digest="")
            # A linked source that is away leaves the version empty, and the next build tries again.
            with suppress(DamagedPicture):
                clips = [group.clip(episode, camera) for camera in episode.streams.colour_cameras]
                measured = pictures.measure_pictures(reader, clips, limits, Originals.parse(episode.ledger.originals))
                known = replace(known, pictures_version=wanted.pictures, **measured)
        measurements.append(known)
    return measurements


def _judge(
    build: BuildContext, episodes: list[StoredEpisode], measurements: Mapping[str, Measurement]
) -> tuple[list[QualityRow], float | None]:
    """Every episode's findings, and the dataset's lag in seconds."""
    limits = build.dataset_settings.quality
    measured = [MeasuredEpisode(episode.row, measurements[episode.episode_key]) for episode in episodes]
    motion = MotionChecker(measured, limits)
    found = {
        episode.row.episode_key: [*motion.findings(episode), *span_findings(episode, limits)] for episode in measured
    }
    for key, finding in length_findings(measured, limits):
        found[key].append(finding)
    for stored in episodes:
        found[stored.episode_key] += results.findings(stored.ledger, build.dataset_settings)

    def reported(key: str) -> list[Finding]:
        kept = (finding for finding in found[key] if finding["kind"] not in limits.ignore)
        return sorted(kept, key=lambda finding: (-finding["severity"], finding["start_frame"]))

    if episodes:
        curated, _ = label_and_curate(
            build, (released(build, episode, reported(episode.episode_key)) for episode in episodes)
        )
        by_key = {row.episode_key: row for row in curated}
        for key, finding in label_findings(measured, by_key):
            found[key].append(finding)
        for key, finding in near_duplicates.findings(episodes, by_key) if build.dataset_settings.similarity else ():
            if all(other["kind"] != "duplicate" for other in found[key]):
                found[key].append(finding)
    return [QualityRow(key, reported(key)) for key in found], motion.lag_seconds
