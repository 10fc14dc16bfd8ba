"""Finding out what one HDF5 file holds, and whether it is an episode that can be trained on."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Literal, cast

import h5py

from robomind_assets.errors import BadEpisode
from robomind_assets.layout import Array, Camera, Clock, ColourOrder, Layout, Signal
from robomind_assets.records import RawFile
from robomind_assets.settings import DatasetSettings
from robomind_assets.settings.robot import Robot
from robomind_assets.sources.base import MAX_FRAMES, Description
from robomind_assets.sources.hdf5 import clock, pictures, robots
from robomind_assets.sources.hdf5.file import File, open_file, reading
from robomind_assets.sources.hdf5.paths import Place

FULL_RATE = "full_rate/"
RESAMPLED = "frame i of T takes sample floor(i * N / T) of a stream of N"
MAX_SIGNAL_BYTES = 64 * 2**20
EMBEDDING, EMBEDDING_SHAPE = "language_distilbert", (1, 1, 768)


def describe(raw: RawFile, settings: DatasetSettings) -> Description:
    place = Place.of(raw.path)
    with open_file(raw.path, settings.storage_options) as file, reading():
        datasets = file.datasets()
        numeric = {path: signal for path, dataset in datasets.items() if (signal := _signal(path, dataset))}
        name = robots.identify(numeric, place.embodiment.lower() if place else "", settings)
        robot = robots.configured(name, settings)
        recipe = robots.recipe(robot, numeric)
        cameras = _cameras(file, datasets, robot)
        unused = datasets.keys() - {camera.source for camera in cameras}
        numeric = {
            path: each for path, each in numeric.items() if path in unused and not robots.matches(path, robot.ignore)
        }
        streams = {path for path in numeric if path in recipe.signals or robots.matches(path, robot.streams)}
        count = _frame_count(
            {path: len(datasets[path]) for path in datasets if path in streams or path not in unused}, cameras, robot
        )
        recipe.apply({path: aligned(datasets[path][()], count) for path in recipe.signals})
        if EMBEDDING in datasets and (EMBEDDING not in numeric or datasets[EMBEDDING].shape != EMBEDDING_SHAPE):
            raise BadEpisode(f"{EMBEDDING} should hold numbers of shape {EMBEDDING_SHAPE}. Rewrite or delete it.")

        per_frame = streams | {path for path in numeric if len(datasets[path]) == count and path != EMBEDDING}
        arrays = [each for path, each in numeric.items() if path not in per_frame]
        if robot.align == "resample":
            arrays += [each.but(name=FULL_RATE + path) for path, each in numeric.items() if path in streams]
        timed = robot.timestamps or ""
        ticks = datasets[timed][()].ravel() if timed in per_frame and numeric[timed].width == 1 else None
        layout = Layout(
            robot=name,
            signals=tuple(each for path, each in numeric.items() if path in per_frame),
            arrays=tuple(arrays),
            cameras=tuple(cameras),
            clock=None if ticks is None else Clock(signal=timed, seconds_per_tick=clock.seconds_per_tick(ticks)),
            alignment=RESAMPLED if robot.align == "resample" else None,
            skipped=tuple(
                sorted(path for path in unused - numeric.keys() if datasets[path].size and path != robot.instruction)
            ),
        )
        instruction = file.text(robot.instruction) if robot.instruction else None
        return Description(layout, count, None if ticks is None else clock.rate(ticks), instruction)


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


def _cameras(file: File, datasets: Mapping[str, h5py.Dataset], robot: Robot) -> list[Camera]:
    cameras = []
    kinds: dict[Literal["colour", "depth"], tuple[str, ...]] = {"colour": robot.cameras, "depth": robot.depth}
    for kind, patterns in kinds.items():
        paths = [path for path, each in datasets.items() if robots.matches(path, patterns) and each.ndim and each.size]
        if kind == "colour":
            paths = [path for path in paths if not robots.matches(path, robot.depth)]
        leaves = Counter(path.rpartition("/")[2] for path in paths)
        for path in paths:
            if len(datasets[path]) > MAX_FRAMES:
                raise BadEpisode(f"{path} is past the limit of {MAX_FRAMES:,} frames. Split the recording.")
            leaf = path.rpartition("/")[2]
            name = (leaf if leaves[leaf] == 1 else path.replace("/", "_")).replace(".", "_")
            order = _colour_order(file, robot, leaf) if kind == "colour" else "standard"
            cameras.append(pictures.describe(file, path, datasets[path], name, kind, order))
    if robot.cameras and not any(camera.kind == "colour" for camera in cameras):
        raise BadEpisode(
            f"There are no pictures at {', '.join(robot.cameras)}. Download the file again, "
            "or set `cameras` in robomind.toml (`cameras = []` for none)."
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
                'Download the file again, or set align = "resample" in robomind.toml.'
            )
    if count > MAX_FRAMES:
        raise BadEpisode(f"{count:,} frames are past the limit of {MAX_FRAMES:,}. Split the recording.")
    return count
