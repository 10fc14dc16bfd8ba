"""One HDF5 file per episode: RoboMIND 1.x and 2.0, the ALOHA family, and layouts described in `robomind.toml`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from robomind_assets import storage
from robomind_assets.formats.arms import with_arms_and_slots
from robomind_assets.formats.base import Description, Labels
from robomind_assets.formats.hdf5 import clock, pictures, robots
from robomind_assets.formats.hdf5.describe import aligned, describe, positions
from robomind_assets.formats.hdf5.file import open_file, reading
from robomind_assets.formats.hdf5.paths import find
from robomind_assets.formats.hdf5.sidecars import Labeller
from robomind_assets.model.errors import UnreadableEpisode
from robomind_assets.model.layout import Episode, Layout, PictureStream
from robomind_assets.model.recording import FULL_RATE
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings
from robomind_assets.settings.robot import Robot

ROW_NUMBERS = ()

__all__ = ["check", "describe", "find", "interpret", "labeller", "read"]


def check(files: Sequence[RawFile], stored: Layout | None, settings: DatasetSettings) -> None:
    robots.check(settings)


def interpret(found: Description, settings: DatasetSettings) -> Description:
    layout = found.layout
    robot = robots.configured(layout.robot, settings)
    overridden = settings.robot_overrides
    cameras = tuple(
        camera.but(colour_order=robot.colour_order)
        if camera.kind == "colour" and ("colour_order" in overridden or camera.colour_order == "standard")
        else camera
        for camera in layout.cameras
    )
    recipe = robots.recipe(robot, {signal.name: signal for signal in layout.signals})
    stated = "fps" in overridden
    if stated and found.fps and layout.clock:
        unit = clock.corrected_unit(layout.clock.seconds_per_tick, found.fps, robot.fps)
        layout = layout.but(clock=layout.clock.but(seconds_per_tick=unit))
    layout = layout.but(cameras=cameras, recipe=recipe, fps_assumed=not (stated or found.fps))
    layout = with_arms_and_slots(layout, robots.built_in().get(layout.robot, Robot()), settings)
    return replace(found, layout=layout, fps=robot.fps if stated else found.fps or robot.fps)


def labeller(settings: DatasetSettings) -> Callable[[RawFile], Labels]:
    return Labeller(settings.storage_options)


@contextmanager
def read(raw: RawFile, layout: Layout, frame_count: int, settings: DatasetSettings) -> Iterator[Episode]:
    _refuse_if_changed(raw, settings)
    try:
        with open_file(raw.path, settings.storage_options, whole=True) as file:
            with reading():
                # Without an alignment, rows past the last frame are room that the recorder never filled.
                rows = slice(None if layout.alignment else frame_count)
                signals = {
                    signal.name: aligned(file.dataset(signal.name)[rows], frame_count) for signal in layout.signals
                }
                arrays = {array.name: file.dataset(array.name.removeprefix(FULL_RATE))[()] for array in layout.arrays}
                frames = {
                    camera.key: positions(len(file.dataset(camera.source)), frame_count)
                    if layout.alignment or not camera.usable
                    else range(frame_count)
                    for camera in layout.cameras
                }
            streams = {
                camera.key: PictureStream(
                    raw.path,
                    pictures.read(file, camera, frames[camera.key], camera.kind == "depth" and bool(layout.alignment)),
                )
                for camera in layout.cameras
            }
            yield Episode(signals, arrays, streams)
    finally:
        _refuse_if_changed(raw, settings)


def _refuse_if_changed(raw: RawFile, settings: DatasetSettings) -> None:
    if raw.archive:
        return  # It is read from a copy that nothing else can reach.
    with reading():
        now = storage.info(raw.path, settings.storage_options)
    if storage.fingerprint(now) != raw.fingerprint:
        raise UnreadableEpisode("The file changed or vanished during the build. Build again once it is complete.")
