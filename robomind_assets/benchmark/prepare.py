"""Resolving one experiment, so that the runs have nothing left to decide."""

from typing import Any

import numpy as np

from robomind_assets import reading, storage
from robomind_assets.benchmark import hdf5
from robomind_assets.benchmark.experiment import Experiment, SourceEpisode, Sources, Window
from robomind_assets.dataset.segments import Segments
from robomind_assets.execution.progress import Progress
from robomind_assets.formats.hdf5.file import open_file
from robomind_assets.lake.read.release import Release
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import ACTION, Array
from robomind_assets.model.records import RawFile
from robomind_assets.settings.benchmark import Benchmark
from robomind_assets.training.windows import Windows


def prepare(
    warehouse: str, name: str | None, release: str | None, config: Benchmark, progress: Progress | None = None
) -> Experiment:
    data = reading.open(warehouse, name, release)
    sources = sources_of(data.source)
    normalizer = data.normalizer()
    if (longest := _longest(sources, "train")) < config.horizon:
        raise RobomindError(
            f"The longest train episode of {data.name} has {longest} frames, fewer than the benchmark's horizon of "
            f"{config.horizon}. Shorten it, as in `--set horizon={max(1, longest // 2)}`."
        )
    _refuse_changed_files(data, sources)
    _check_statistics(data, sources, progress or Progress())
    windows = {"train": _sequence(data, "train", config, config.batches)}
    if _longest(sources, "val") >= config.horizon:
        windows["val"] = _sequence(data, "val", config, config.validation_batches)
    return Experiment(
        config=config,
        warehouse=data.source.warehouse,
        dataset=data.name,
        release=data.release,
        snapshots=snapshots_of(data.source),
        sources=sources,
        normalizer=normalizer,
        windows=windows,
    )


def sources_of(release: Release) -> Sources:
    files = {raw.episode_key: raw for raw in release.records(RawFile)}
    layouts, which = release.layouts
    episodes = {}
    for row, layout in zip(release.rows(), which.tolist(), strict=True):
        if not row.default:
            continue
        raw = files[row.episode_key]
        if raw.format != "hdf5":
            raise RobomindError(
                f"{release.dataset} has no HDF5 source to compare with: {raw.path} is in the {raw.format} format. "
                "Benchmark a dataset that was built from HDF5 files."
            )
        if row.compact_settings:
            raise RobomindError(
                f"{release.dataset} {release.name} is compact, so its pictures differ from those of the HDF5 files and "
                "the back ends cannot agree. Benchmark a release that is copied or linked."
            )
        episodes[row.episode_index] = SourceEpisode(
            key=row.episode_key,
            path=raw.path,
            fingerprint=raw.fingerprint,
            split=row.split,
            layout=layout,
            frame_count=row.frame_count,
            kept=(row.start_frame, row.stop_frame),
            held=tuple(Segments.of([row]).held.tolist()),
        )
    cameras = {camera["key"]: (camera["height"], camera["width"]) for camera in release.record.cameras}
    if not cameras:
        raise RobomindError(f"{release.dataset} has no colour camera, and ACT needs one. Benchmark another dataset.")
    return Sources(episodes=episodes, layouts=layouts, cameras=cameras)


def snapshots_of(release: Release) -> dict[str, int]:
    return {snapshot["table"]: snapshot["snapshot_id"] for snapshot in release.record.snapshots}


def fingerprints_on_disk(sources: Sources) -> dict[str, str]:
    files = storage.infos([episode.path for episode in sources.episodes.values()])
    return {
        episode.key: storage.fingerprint(file) for episode, file in zip(sources.episodes.values(), files, strict=True)
    }


def act_windows(data: reading.Dataset, split: str | None, horizon: int, **options: Any) -> Windows:
    """One observation and the actions from there on."""
    return data.windows(split, offsets={ACTION: range(horizon)}, **options)


def anchors_of(data: reading.Dataset, split: str | None, horizon: int, positions: Array | None = None) -> Array:
    """The (episode index, frame) of these of `act_windows`, or of all, found without decoding a picture."""
    windows = act_windows(data, split, horizon, cameras=[], where={"default": True})
    found = windows.batch((np.arange(len(windows)) if positions is None else positions).tolist())
    return np.column_stack([found["episode_index"].numpy(), found["frame_index"].numpy()])


def _refuse_changed_files(data: reading.Dataset, sources: Sources) -> None:
    now = fingerprints_on_disk(sources)
    for episode in sources.episodes.values():
        if now[episode.key] != episode.fingerprint:
            raise RobomindError(
                f"{episode.path} has changed, moved or gone since {data.name} {data.release} was built, so the back "
                "ends would not read the same data. Restore the file, or run `robomind build` for a new release."
            )


def _check_statistics(data: reading.Dataset, sources: Sources, progress: Progress) -> None:
    """The release's mean and deviation must be those of the train files' kept frames."""
    claimed = {key: row for key, row in data.statistics().items() if key in data.component_names}
    train = [episode for episode in sources.episodes.values() if episode.split == "train"]
    # Sums of distances from the claimed mean lose no precision, however many frames there are.
    sums = {key: np.zeros((2, len(statistics["mean"]))) for key, statistics in claimed.items()}
    with progress.task("Checking the statistics", len(train)) as advance:
        for episode in train:
            with hdf5.naming(episode), open_file(episode.path, None) as file:
                features = hdf5.canonical(file, episode, sources.layouts[episode.layout])
            for key, values in features.items():
                distances = values[slice(*episode.kept)] - claimed[key]["mean"]
                sums[key] += distances.sum(axis=0), np.square(distances).sum(axis=0)
            advance(1)
    count = sum(episode.kept[1] - episode.kept[0] for episode in train)
    for key, stated in claimed.items():
        shift, variance = sums[key] / count
        deviation = np.sqrt(np.maximum(variance - shift**2, 0))
        for name, found in {"count": count, "mean": stated["mean"] + shift, "std": deviation}.items():
            if not np.allclose(found, stated[name], rtol=1e-9, atol=1e-10):
                raise RobomindError(
                    f"The {name} of {key} in {data.name} {data.release} is not that of its HDF5 files. "
                    "Run `robomind verify`; if a file was edited in place, touch it and run `robomind build`."
                )


def _longest(sources: Sources, split: str) -> int:
    return max(
        (episode.kept[1] - episode.kept[0] for episode in sources.episodes.values() if episode.split == split),
        default=0,
    )


def _sequence(data: reading.Dataset, split: str, config: Benchmark, batches: int) -> list[Window]:
    """Windows drawn from all the split's episodes. They repeat only once each has been used."""
    available, wanted = len(act_windows(data, split, config.horizon)), batches * config.batch_size
    if split == "train" and available < config.batch_size:
        # Our reader decodes a repeated frame once, which would flatter it.
        raise RobomindError(
            f"{data.name} has {available} train windows, too few for a batch of {config.batch_size}. "
            "Lower the benchmark's batch_size or horizon, as in `--set batch_size=1`."
        )
    drawn = np.random.default_rng(config.seed).choice(available, min(available, wanted), replace=False)
    positions = np.resize(drawn, wanted)
    anchors = anchors_of(data, split, config.horizon, positions)
    return [Window(*pair) for pair in np.column_stack([positions, anchors]).tolist()]
