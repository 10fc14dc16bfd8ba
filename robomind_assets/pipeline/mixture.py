"""Publishing a mixture: the latest release of each of its datasets, pinned, with the statistics of its samples."""

import json
from dataclasses import asdict, dataclass
from datetime import UTC, datetime

import numpy as np

from robomind_assets.dataset.anchors import Anchors
from robomind_assets.dataset.columns import in_split
from robomind_assets.dataset.options import normalization
from robomind_assets.dataset.release_store import ReleaseStore
from robomind_assets.dataset.spaces.describe import SpaceOptions, describe_space, unknown_arms
from robomind_assets.dataset.spaces.reader import SpaceReader
from robomind_assets.dataset.spaces.slots import in_slots
from robomind_assets.dataset.spaces.timeline import Timeline, refuse_unlike_rates
from robomind_assets.execution.context import BuildContext
from robomind_assets.lake import paths
from robomind_assets.lake.columns import size_name
from robomind_assets.lake.database import Database
from robomind_assets.lake.read.release import Release
from robomind_assets.lake.write import pins, recovery
from robomind_assets.model.errors import RobomindError, unknown
from robomind_assets.model.layout import ACTION, STATE, digest
from robomind_assets.model.records import MixtureMember, MixtureRow
from robomind_assets.settings.mixture import MixtureSettings


@dataclass(frozen=True)
class PublishedMixture:
    release: MixtureRow
    new: bool


def publish_mixture(build: BuildContext) -> PublishedMixture:
    """It takes the mixture's lock itself, so that a mistake in the settings leaves nothing behind."""
    name, warehouse = build.db.dataset, build.settings.warehouse
    if name not in build.settings.mixtures:
        raise unknown("mixture", name, build.settings.mixtures, "Mixtures are [mixtures.NAME] tables in robomind.toml.")
    if name in paths.dataset_names(warehouse):
        raise RobomindError(f"A dataset is named {name} too. Rename the mixture in robomind.toml.")
    settings = build.settings.mixtures[name]
    releases = [Release(warehouse, dataset) for dataset in settings.datasets]
    text = settings.model_dump_json()
    content = digest(text, [(release.dataset, release.name, release.record.digest) for release in releases])

    def current() -> MixtureRow | None:
        return next((row for row in build.db.rows(MixtureRow)[-1:] if row.digest == content and not row.dropped), None)

    if latest := current():
        return PublishedMixture(latest, False)
    members, rates, problems = [], {}, []
    with build.progress.task("Measuring", len(releases), "datasets") as advance:
        for release in releases:
            try:
                member, rates[release.dataset] = _member(release, settings)
                members.append(member)
            except RobomindError as error:
                problems.append(str(error))
            advance(1)
    if problems:
        raise RobomindError("\n".join(problems))
    refuse_unlike_rates(list(rates.items()), f"Set `fps` under [mixtures.{name}].")
    with recovery.writing(build.db, build.settings.wait_seconds, build.progress.note):
        if latest := current():
            return PublishedMixture(latest, False)
        earlier = build.db.rows(MixtureRow)
        created = datetime.now(UTC).isoformat(timespec="seconds")
        row = MixtureRow(f"v{len(earlier) + 1}", created, content, text, members)
        # Pins come first, so that no published mixture is without them.
        for release in releases:
            db = Database(warehouse, release.dataset)
            with recovery.writing(db, build.settings.wait_seconds, build.progress.note):
                pins.pin(db, release.name, pins.mixture_holder(name, row.name))
        build.db.replace(MixtureRow, [*earlier, row])
    return PublishedMixture(row, True)


def _member(release: Release, settings: MixtureSettings) -> tuple[MixtureMember, list[float]]:
    """With the rates of its samples. It refuses what `windows()` and `rm.mix` would."""
    store, episodes = ReleaseStore(release), release.episodes
    if not store.columns.usual_layout.arms:
        raise unknown_arms(release.dataset)
    if len(store.columns.canonical) < 2:
        raise RobomindError(
            f"{release.dataset} needs both a state and an action to be mixed. Set them in robomind.toml."
        )
    cameras = list(store.columns.in_slots(store.columns.default_cameras).values())
    if store.columns.default_cameras and not cameras:
        raise store.columns.no_slots()
    if cameras and not any(size_name(settings.rendition) in own for own in episodes["renditions"].to_pylist()):
        raise RobomindError(
            f"{release.dataset} {release.name} lacks the rendition {size_name(settings.rendition)}. Build it with the "
            "robomind.toml that holds this mixture first."
        )
    timeline = Timeline(store, settings.fps)
    options = SpaceOptions(settings.space, settings.actions, settings.rotation, settings.grippers)
    reader = SpaceReader(timeline, describe_space(timeline, options))
    usable = episodes["success"].to_numpy() & episodes["excluded"].is_null().to_numpy()
    timeline.refuse_assumed_rate(usable, "mixed")
    usable = np.all([usable, reader.supplied(), *map(store.columns.supplied, cameras)], axis=0)
    train, segments = usable & in_split(release, "train"), timeline.segments
    reader.require_poses(release.episodes["default"].to_numpy() & in_split(release, "train"))
    chosen = train[segments.positions]
    if (longest := (segments.stops - segments.starts)[chosen].max(initial=0)) < settings.horizon:
        raise RobomindError(
            f"{release.dataset} has no sample for a chunk of {settings.horizon} actions: the longest train episode "
            f"that it can supply has {longest} steps. Lower the mixture's `horizon`, or take it out of `datasets`."
        )
    statistics = {STATE: reader.statistics(STATE), ACTION: reader.statistics(ACTION, np.arange(settings.horizon))}
    if method := normalization(settings.normalize):
        reader = reader.normalized(method, statistics)
    anchors = Anchors.over(segments.starts[chosen], segments.stops[chosen], (0, settings.horizon - 1), 1, "drop")
    member = MixtureMember(
        dataset=release.dataset,
        release=release.name,
        digest=release.record.digest,
        cameras=cameras,
        episodes=int(train.sum()),
        samples=len(anchors),
        action_space=json.dumps(asdict(in_slots(reader.space, settings.width))),
        statistics=json.dumps(release.results),
    )
    return member, np.unique(settings.fps or episodes["fps"].to_numpy()[usable]).tolist()
