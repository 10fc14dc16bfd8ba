"""Finding out what one HDF5 file holds, and whether it is an episode that can be trained on."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Literal, cast

import h5py

from robomind_assets.formats.base import MAX_FRAMES, MAX_SIGNAL_BYTES, Description, identifying_signals, signals_digest
from robomind_assets.formats.hdf5 import clock, pictures, robots, written
from robomind_assets.formats.hdf5.file import File, open_file, reading
from robomind_assets.formats.hdf5.links import Tree
from robomind_assets.formats.hdf5.paths import RobomindPath
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Array, Camera, Clock, ColourOrder, Layout, Recipe, Signal, key_safe
from robomind_assets.model.recording import FULL_RATE
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings
from robomind_assets.settings.robot import Robot

RESAMPLED = "frame i of T takes sample floor(i * N / T) of a stream of N"
EMBEDDING, EMBEDDING_SHAPE = "language_distilbert", (1, 1, 768)


def describe(raw: RawFile, settings: DatasetSettings) -> Description:
    with open_file(raw.path, settings.storage_options) as file, reading():
        tree = file.tree()
        name = _identify(raw, tree, settings)
        robot = robots.configured(name, settings)
        datasets, unreadable = _readable(file, tree, robot)
        numeric = {path: signal for path, dataset in datasets.items() if (signal := _signal(path, dataset))}
        recipe = robots.recipe(robot, numeric)
        cameras = _cameras(file, datasets, robot, named_by_group=name == robots.ROBOTWIN)
        unused = datasets.keys() - {camera.source for camera in cameras}
        # Pictures that are reached through a linked group also lie under their own path.
        pictured = [datasets[camera.source] for camera in cameras if camera.source in tree.aliases]
        numeric = {
            path: signal
            for path, signal in numeric.items()
            if path in unused and not robots.matches(path, robot.ignore) and datasets[path] not in pictured
        }
        if ignored := [path for path in recipe.signals if path not in numeric]:
            raise BadEpisode(
                f"{ignored[0]} is part of the state or action, but `ignore`, `cameras` or `depth` matches it too. "
                "Correct robomind.toml."
            )
        streams = {path for path in numeric if path in recipe.signals or robots.matches(path, robot.streams)}
        length = _frame_count(
            {path: len(datasets[path]) for path in datasets if path in streams or path not in unused}, cameras, robot
        )
        count = _recorded_frames(datasets, recipe, cameras, robot, length)
        rows = slice(None if robot.align == "resample" else count)
        recipe.apply({path: aligned(datasets[path][rows], count) for path in recipe.signals})
        if EMBEDDING in datasets and (EMBEDDING not in numeric or datasets[EMBEDDING].shape != EMBEDDING_SHAPE):
            raise BadEpisode(f"{EMBEDDING} should hold numbers of shape {EMBEDDING_SHAPE}. Rewrite or delete it.")

        per_frame = streams | {path for path in numeric if len(datasets[path]) == length and path != EMBEDDING}
        # What training does not need is left out if it was never written. Variable-length depth has gaps as such.
        depth = {camera.source for camera in cameras if camera.kind == "depth" and datasets[camera.source].dtype != "O"}
        unwritten = {
            path
            for path in (numeric.keys() | depth) - set(recipe.signals)
            if not written.stored_rows(datasets[path])[rows if path in per_frame | depth else slice(None)].all()
        }
        numeric = {path: signal for path, signal in numeric.items() if path not in unwritten}
        arrays = [signal for path, signal in numeric.items() if path not in per_frame]
        if robot.align == "resample":
            arrays += [signal.but(name=FULL_RATE + path) for path, signal in numeric.items() if path in streams]
        timed = robot.timestamps or ""
        is_timed = timed in per_frame and timed in numeric and numeric[timed].width == 1
        if settings.timestamps and not is_timed:
            raise BadEpisode(
                f"{timed}, which `timestamps` names, is missing or does not hold one number per frame."
                f"{robots.suggestion(timed, numeric)} Correct robomind.toml."
            )
        ticks = datasets[timed][rows].ravel() if is_timed else None
        instruction = _instruction(file, name, robot, settings)
        left_out = {path for path in unused - numeric.keys() if datasets[path].size} | unwritten | unreadable
        layout = Layout(
            robot=name,
            signals=tuple(signal for path, signal in numeric.items() if path in per_frame),
            arrays=tuple(arrays),
            cameras=tuple(camera for camera in cameras if camera.source not in unwritten),
            clock=None if ticks is None else Clock(signal=timed, seconds_per_tick=clock.seconds_per_tick(ticks)),
            alignment=RESAMPLED if robot.align == "resample" else None,
            skipped=tuple(sorted(left_out - {robot.instruction} if instruction else left_out)),
        )
        fps = None if ticks is None else clock.rate(ticks)
        values = {signal.name: aligned(datasets[signal.name][rows], count) for signal in identifying_signals(layout)}
        return Description(layout, count, fps, instruction, signals_digest(count, values))


def _identify(raw: RawFile, tree: Tree, settings: DatasetSettings) -> str:
    place = RobomindPath.of(raw.path)
    signals = {path: signal for path, dataset in tree.datasets.items() if (signal := _signal(path, dataset))}
    try:
        return robots.identify(signals, place.embodiment.lower() if place else "", settings)
    except BadEpisode:
        if tree.broken:
            raise next(iter(tree.broken.values())) from None
        raise


def _readable(file: File, tree: Tree, robot: Robot) -> tuple[dict[str, h5py.Dataset], set[str]]:
    """The datasets to choose from, and the paths that cannot be read. One that training needs is an error."""
    needed = (*robot.state, *robot.action, *robot.cameras)
    named = (*needed, *robot.depth, *robot.streams, robot.timestamps or "")
    datasets, errors = {}, dict(tree.broken)
    for path, dataset in tree.datasets.items():
        if path not in tree.aliases or robots.matches(path, named):
            try:
                written.require_readable(path, dataset, file.remote)
                datasets[path] = dataset
            except BadEpisode as error:
                errors[path] = error
    for path, problem in errors.items():
        # A broken link may stand for a group above what is needed.
        parts = path.count("/") + 1
        if robots.matches(path, (*needed, *("/".join(pattern.split("/")[:parts]) for pattern in needed))):
            raise problem
    return datasets, set(errors)


def _recorded_frames(
    datasets: Mapping[str, h5py.Dataset], recipe: Recipe, cameras: list[Camera], robot: Robot, length: int
) -> int:
    signals = {path: datasets[path] for path in recipe.signals}
    colour = {camera.source: datasets[camera.source] for camera in cameras if camera.kind == "colour"}
    if robot.align == "exact":
        return written.recorded_frames(signals, colour, length)
    for path, dataset in (signals | colour).items():
        if not (stored := written.stored_rows(dataset)).all():
            raise written.never_written(path, stored)
    return length


def _instruction(file: File, name: str, robot: Robot, settings: DatasetSettings) -> str | None:
    try:
        return file.text(robot.instruction) if robot.instruction else None
    except BadEpisode:
        # Only some forks of ALOHA's recorder write text there; others use the name for an embedding.
        if name == "aloha" and not settings.instruction:
            return None
        raise


def positions(length: int, frame_count: int) -> list[int]:
    """The sample of a stream that each frame takes."""
    return [frame * length // frame_count for frame in range(frame_count)]


def aligned(values: Array, frame_count: int) -> Array:
    return values if len(values) == frame_count else values[positions(len(values), frame_count)]


def _signal(path: str, dataset: h5py.Dataset) -> Signal | None:
    dtype, shape = dataset.dtype, dataset.shape
    if (
        dtype.kind in "biuf"
        and dtype.itemsize <= 8
        and shape
        and 0 < math.prod(shape) * dtype.itemsize <= MAX_SIGNAL_BYTES
    ):
        return Signal(name=path, dtype=dtype.name, shape=shape[1:])
    return None


def _cameras(file: File, datasets: Mapping[str, h5py.Dataset], robot: Robot, named_by_group: bool) -> list[Camera]:
    cameras = []
    kinds: dict[Literal["colour", "depth"], tuple[str, ...]] = {"colour": robot.cameras, "depth": robot.depth}
    for kind, patterns in kinds.items():
        paths = [
            path
            for path, dataset in datasets.items()
            if robots.matches(path, patterns) and dataset.ndim and dataset.size
        ]
        if kind == "colour":
            paths = [path for path in paths if not robots.matches(path, robot.depth)]
        leaves = Counter(path.rpartition("/")[2] for path in paths)
        for path in paths:
            if len(datasets[path]) > MAX_FRAMES:
                raise BadEpisode(f"{path} is past the limit of {MAX_FRAMES:,} frames. Split the recording.")
            if kind == "colour" and not (stored := written.stored_rows(datasets[path]))[0]:
                raise written.never_written(path, stored)
            leaf = path.rpartition("/")[2]
            name = key_safe(leaf if leaves[leaf] == 1 else path)
            if named_by_group and path.count("/") == 2:
                name = path.split("/")[1]
            order = _colour_order(file, robot, leaf) if kind == "colour" else "standard"
            cameras.append(pictures.describe(file, path, datasets[path], name, kind, order))
    if robot.cameras and not any(camera.kind == "colour" for camera in cameras):
        raise BadEpisode(
            f"There are no pictures at {', '.join(robot.cameras)}. Set `cameras` in robomind.toml to the right paths "
            "(`cameras = []` for none), or remove the file if its recording is incomplete."
        )
    return cameras


def _colour_order(file: File, robot: Robot, camera: str) -> ColourOrder:
    """What the file says of one camera; "standard" stands for nothing said, which `interpret` fills in."""
    said = file.text(f"{robot.colour_order_group}/{camera}") if robot.colour_order_group else None
    return cast(ColourOrder, said.lower()) if said and said.lower() in ("rgb", "bgr") else "standard"


def _frame_count(lengths: Mapping[str, int], cameras: list[Camera], robot: Robot) -> int:
    if robot.align == "resample":
        count = min([lengths[camera.source] for camera in cameras if camera.kind == "colour"] or lengths.values())
    else:
        unusable = {camera.source for camera in cameras if not camera.usable}
        count = Counter(lengths.values()).most_common(1)[0][0]
        if odd := next((path for path, length in lengths.items() if length != count and path not in unusable), None):
            raise BadEpisode(
                f"Streams differ in length: {odd} has {lengths[odd]} frames and the others {count}. "
                'If they cover the same time at different rates, set align = "resample" in robomind.toml; '
                "otherwise trim them to one length, or remove the file."
            )
    if count > MAX_FRAMES:
        raise BadEpisode(f"{count:,} frames are past the limit of {MAX_FRAMES:,}. Split the recording.")
    return count
