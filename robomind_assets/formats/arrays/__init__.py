"""What the formats that merely yield arrays and pictures share: all of `base.Source` but `find`.

Such a format lists its episodes with `listing.raw_file`, and opens one as a `Recording`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

from robomind_assets.formats.arms import with_arms_and_slots
from robomind_assets.formats.arrays import listing, pictures
from robomind_assets.formats.arrays.errors import blaming_source
from robomind_assets.formats.arrays.frames import Frames, frames_of
from robomind_assets.formats.arrays.recipe import choose_recipe
from robomind_assets.formats.base import Description, Labels, identifying_signals, signals_digest
from robomind_assets.formats.hdf5.clock import corrected_unit
from robomind_assets.model.errors import BadEpisode, UnreadableEpisode
from robomind_assets.model.layout import Episode, Layout
from robomind_assets.model.recording import Recording
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings
from robomind_assets.settings.robot import Robot

type Opener = Callable[[RawFile, DatasetSettings], AbstractContextManager[Recording]]

CHANGED = "The source changed or vanished during the build. Build again once it is complete."


def check(files: Sequence[RawFile], stored: Layout | None, settings: DatasetSettings) -> None:
    """Settings are held against each episode as it is opened."""


def describe(open_recording: Opener, raw: RawFile, settings: DatasetSettings) -> Description:
    if problem := listing.detail(raw).problem:
        raise BadEpisode(problem)
    with blaming_source(), open_recording(raw, settings) as recording:
        frames = frames_of(recording, settings)
    choose_recipe(frames.layout, settings).apply(frames.signals)
    fps, instruction = frames.fps, (recording.instruction or "").strip() or None
    return Description(frames.layout, frames.count, fps, instruction, _digest(frames), bool(recording.success))


def interpret(found: Description, settings: DatasetSettings) -> Description:
    layout, given = found.layout, settings.robot_overrides
    cameras = tuple(
        camera.but(colour_order=settings.colour_order)
        if camera.kind == "colour" and "colour_order" in given
        else camera
        for camera in layout.cameras
    )
    layout = layout.but(
        cameras=cameras, recipe=choose_recipe(layout, settings), fps_assumed=not ("fps" in given or found.fps)
    )
    if "fps" in given and found.fps and layout.clock and not layout.alignment:
        unit = corrected_unit(layout.clock.seconds_per_tick, found.fps, settings.fps)
        layout = layout.but(clock=layout.clock.but(seconds_per_tick=unit))
    layout = with_arms_and_slots(layout, Robot(), settings)
    return replace(found, layout=layout, fps=settings.fps if "fps" in given else found.fps or settings.fps)


def labeller(settings: DatasetSettings) -> Callable[[RawFile], Labels]:
    def label(raw: RawFile) -> Labels:
        detail = listing.detail(raw)
        task = detail.task or raw.source_instruction or raw.name.partition("/")[0]
        return Labels(task=task, split=detail.split, success=detail.success and raw.source_success)

    return label


@contextmanager
def read(
    open_recording: Opener, raw: RawFile, layout: Layout, frame_count: int, settings: DatasetSettings
) -> Iterator[Episode]:
    _refuse_if_changed(raw, settings)
    try:
        with ExitStack() as stack:
            # The caller's own errors, such as a full warehouse, must not pass through `blaming_source`.
            with blaming_source():
                frames = frames_of(stack.enter_context(open_recording(raw, settings)), settings)
                found = (frames.layout.storage_version, frames.count, _digest(frames))
                if found != (layout.storage_version, frame_count, raw.signals_digest):
                    raise UnreadableEpisode(CHANGED)
                streams = {
                    camera.key: pictures.stream(raw.path, camera, *frames.pictures[camera.key])
                    for camera in frames.layout.cameras
                }
            yield Episode(frames.signals, frames.arrays, streams)
    finally:
        _refuse_if_changed(raw, settings)


def _digest(frames: Frames) -> str:
    signals = identifying_signals(frames.layout)
    return signals_digest(frames.count, {signal.name: frames.signals[signal.name] for signal in signals})


def _refuse_if_changed(raw: RawFile, settings: DatasetSettings) -> None:
    with blaming_source():
        if listing.has_changed(raw, settings.storage_options):
            raise UnreadableEpisode(CHANGED)
