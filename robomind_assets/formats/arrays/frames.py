"""From a recording to its layout and frames: which streams are kept, and which sample each frame takes."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from robomind_assets.formats.arrays import alignment, pictures
from robomind_assets.formats.base import MAX_FRAMES, MAX_SIGNAL_BYTES
from robomind_assets.formats.hdf5 import clock
from robomind_assets.formats.hdf5.robots import matches, suggestion
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Array, Camera, Clock, Layout, Recipe, Signal, Slice, unqualified
from robomind_assets.model.recording import FRAME_TIME, FULL_RATE, SKEW, Recording, Samples
from robomind_assets.settings import DatasetSettings
from robomind_assets.settings.robot import NEXT_STATE


@dataclass(frozen=True, kw_only=True)
class Stamped(Recording):
    """The first of `clocks` that is among its signals has each frame's time, unless `timestamps` names another."""

    clocks: Sequence[str]


@dataclass(frozen=True)
class Frames:
    """`pictures` has, by a camera's key, its samples and the one that each frame takes."""

    layout: Layout
    count: int
    fps: float | None
    signals: Mapping[str, Array]
    arrays: Mapping[str, Array]
    pictures: Mapping[str, tuple[Samples, Array]]


def frames_of(recording: Recording, settings: DatasetSettings) -> Frames:
    signals, arrays = _numbers(recording.signals, settings), _numbers(recording.arrays, settings)
    cameras = _cameras(recording, settings)
    if not signals:
        raise BadEpisode("The episode holds no signals, as when a recording is aborted. Remove it.")
    lengths = {name: len(values) for name, values in signals.items()}
    lengths |= {name: len(samples) for name, (_, samples) in cameras.items()}
    streams = (*recording.signals, *recording.arrays, *recording.cameras, *recording.depth)
    skipped = {*recording.skipped, *streams} - lengths.keys() - arrays.keys()
    names = dict(recording.names)
    taken: Mapping[str, Array]
    fps: float | None
    ticks: Clock | None
    if recording.times:
        colour = [name for name, (camera, _) in cameras.items() if camera.kind == "colour"]
        preferred = [*colour, *(Slice.parse(part).signal for part in _names(recording.state)), *signals]
        sources = {name: unqualified(camera.source) for name, (camera, _) in cameras.items()}
        aligned = alignment.align(_times(recording, lengths), signals, preferred, sources, settings)
        count, fps, taken, method = len(aligned.signals[FRAME_TIME]), aligned.fps, aligned.samples, aligned.method
        arrays |= {FULL_RATE + name: values for name, values in signals.items()}
        arrays |= {f"{FULL_RATE}{name}/time_ns": times for name, times in aligned.times.items()}
        signals, names[SKEW] = aligned.signals, tuple(aligned.times)
        ticks = Clock(signal=FRAME_TIME, seconds_per_tick=1e-9)
    else:
        count, fps, method = _common_length(lengths), recording.fps, None
        taken = dict.fromkeys(cameras, np.arange(count))
        if ticks := _clock(recording, signals, settings):
            fps = fps or clock.rate(signals[ticks.signal].ravel())
    if fps is not None and not 0 < fps < math.inf:
        raise BadEpisode(f"The source gives its rate as {fps}. Correct it.")
    action = _names(recording.action)
    layout = Layout(
        robot=recording.robot,
        signals=tuple(_signal(name, values, names.get(name)) for name, values in signals.items()),
        arrays=tuple(_signal(name, values, None) for name, values in arrays.items()),
        cameras=tuple(camera for camera, _ in cameras.values()),
        recipe=Recipe(state=_names(recording.state), action=action, next_state=action == (NEXT_STATE,)),
        clock=ticks,
        alignment=method,
        skipped=tuple(sorted(skipped)),
    )
    chosen = {camera.key: (samples, taken[name]) for name, (camera, samples) in cameras.items()}
    return Frames(layout, count, fps and float(fps), signals, arrays, chosen)


def _clock(recording: Recording, signals: Mapping[str, Array], settings: DatasetSettings) -> Clock | None:
    """The signal that has each frame's time, where the streams need no aligning."""
    usual = recording.clocks if isinstance(recording, Stamped) else ()
    times = [name for name, values in signals.items() if values.size == len(values) and values.dtype.kind != "b"]
    if (name := settings.timestamps or next((name for name in usual if name in times), None)) is None:
        return None
    if name not in times:
        raise BadEpisode(
            f"{name}, which `timestamps` names, is missing or holds no time per frame.{suggestion(name, times)} "
            "Correct robomind.toml."
        )
    ticks = signals[name].ravel()
    unit = clock.seconds_per_tick(ticks)
    if recording.fps and 0 < recording.fps < math.inf and (measured := clock.rate(ticks)):
        unit = clock.corrected_unit(unit, measured, recording.fps)
    return Clock(signal=name, seconds_per_tick=unit)


def _names(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _numbers(streams: Mapping[str, Samples], settings: DatasetSettings) -> dict[str, Array]:
    """Those that are numbers and not ignored. One that is too large is left in its file."""
    kept = {}
    for name in sorted(name for name in streams if not matches(name, settings.ignore)):
        samples = streams[name]
        if not isinstance(samples, np.ndarray) and hasattr(samples, "shape") and hasattr(samples, "dtype"):
            if math.prod(samples.shape) * getattr(samples.dtype, "itemsize", 8) > MAX_SIGNAL_BYTES:
                continue
            samples = samples[...]
        values = np.asarray(samples)
        if values.dtype.kind in "biuf" and values.dtype.itemsize <= 8 and values.ndim and values.size:
            kept[name] = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    return kept


def _signal(name: str, values: Array, names: Sequence[str] | None) -> Signal:
    signal = Signal(name=name, dtype=values.dtype.name, shape=values.shape[1:], names=tuple(names) if names else None)
    if names and len(names) != signal.width:
        raise BadEpisode(f"{name} has {signal.width} components and {len(names)} names. Correct the names.")
    return signal


def _cameras(recording: Recording, settings: DatasetSettings) -> dict[str, tuple[Camera, Samples]]:
    """Each by its name among the recording's streams. The settings may use that name, or the source's."""
    kinds: list[tuple[Literal["colour", "depth"], str, Mapping[str, Samples]]] = [
        ("colour", "cameras", recording.cameras),
        ("depth", "depth", recording.depth),
    ]
    cameras: dict[str, tuple[Camera, Samples]] = {}
    for kind, key, streams in kinds:
        wanted, before = settings.robot_overrides.get(key, ("*",)), len(cameras)
        for name in sorted(streams):
            source = recording.sources.get(name, name)
            known_as = (name, unqualified(source))
            if any(matches(alias, settings.ignore) for alias in known_as):
                continue
            if not any(matches(alias, wanted) for alias in known_as):
                continue
            if name in cameras or name in recording.signals:
                raise BadEpisode(f"Two streams are called {name}. Give each a name of its own.")
            if not len(streams[name]):
                raise BadEpisode(f"{source} has no pictures. `ignore` it in robomind.toml, or remove the episode.")
            camera = pictures.describe(name, source, kind, streams[name], name in recording.swapped)
            cameras[name] = (camera, streams[name])
        if kind == "colour" and settings.cameras and len(cameras) == before:
            raise BadEpisode(
                f"There are no pictures at {', '.join(wanted)}. Set `cameras` in robomind.toml to some of "
                f"{sorted(streams)}, or to [] for none."
            )
    return cameras


def _common_length(lengths: Mapping[str, int]) -> int:
    count = Counter(lengths.values()).most_common(1)[0][0]
    if odd := next((name for name, length in lengths.items() if length != count), None):
        raise BadEpisode(
            f"Streams differ in length: {odd} has {lengths[odd]} frames and the others {count}. "
            "`ignore` it in robomind.toml, or remove the episode."
        )
    if count > MAX_FRAMES:
        raise BadEpisode(f"{count:,} frames are past the limit of {MAX_FRAMES:,}. Split the recording.")
    return count


def _times(recording: Recording, lengths: Mapping[str, int]) -> dict[str, Array]:
    """In nanoseconds."""
    found = {}
    for name, length in lengths.items():
        times = np.asarray(recording.times.get(name, ())).ravel()
        if len(times) != length or times.dtype.kind not in "iuf" or not np.isfinite(times).all():
            raise BadEpisode(
                f"{name} has {length} samples, and not as many finite times. Give it a clock, or `ignore` it."
            )
        if times.dtype.kind == "f":
            times = (times.astype(np.float64) * 1e9).round()
        found[name] = times.astype(np.int64, copy=False)
    return found
