"""Aligning streams that have clocks of their own. Times are integer nanoseconds.

The frames are the samples of one stream, or a fixed rate. A frame for which some stream has no sample within its
tolerance is left out, and the frame after it is marked.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from robomind_assets.formats.base import MAX_FRAMES
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Array
from robomind_assets.model.recording import AFTER_DROPOUT, FRAME_TIME, SKEW
from robomind_assets.settings import DatasetSettings

METHODS = ("nearest", "previous", "interpolate")
SECOND = 10**9
# The default tolerance of a stream that is slower than the frames, in its own periods.
OWN_PERIODS = 1.5
# Losing more of the frames than this points to wrong settings rather than to a dropout.
MOST_LOST = 0.5
# A measured rate this near to a whole number is that number, so that a dataset's episodes share one rate.
RATE_PRECISION = 0.02


@dataclass(frozen=True)
class Aligned:
    """`samples` says which picture each frame takes, `times` are the streams' own, and `method` is in words."""

    signals: dict[str, Array]
    samples: dict[str, Array]
    times: Mapping[str, Array]
    fps: float
    method: str


@dataclass(frozen=True)
class _Match:
    """For each frame: the sample that it takes, that sample's time less the frame's, and whether that is near enough.

    An interpolated value lies `weight` of the way from sample `before` to sample `after`.
    """

    sample: Array
    skew: Array
    found: Array
    before: Array
    after: Array
    weight: Array


def align(
    times: Mapping[str, Array],
    signals: Mapping[str, Array],
    preferred: Sequence[str],
    sources: Mapping[str, str],
    settings: DatasetSettings,
) -> Aligned:
    """Streams of `times` that are no `signals` are pictures. The first of `preferred` gives the frames by default.

    The settings may call a camera by its name, or as in `sources`.
    """
    method = settings.align if settings.align in METHODS else "nearest"
    align_to = next((name for name, source in sources.items() if source == settings.align_to), settings.align_to)
    frames, reference = _frame_times(times, signals, preferred, align_to)
    period = _period(frames)
    values, samples, skews, found = {}, {}, {}, {}
    for name, own in times.items():
        columns = signals[name].reshape(len(own), -1) if name in signals else np.empty((len(own), 0), int)
        how = "nearest" if method == "interpolate" and columns.dtype.kind != "f" else method
        taken = np.empty((len(frames), columns.shape[1]), columns.dtype)
        found[name], skews[name] = np.ones(len(frames), bool), np.zeros(len(frames), np.int64)
        for which, rows in _sampled_together(name, columns):
            tolerance = _tolerance((name, sources.get(name, name)), own[rows], period, settings)
            match = _match(own, rows, frames, how, tolerance)
            for column in which:
                taken[:, column] = _values(columns[:, column], match, how)
            found[name] &= match.found
            skews[name] = np.where(np.abs(match.skew) > np.abs(skews[name]), match.skew, skews[name])
        if name in signals:
            values[name] = taken.reshape(len(frames), *signals[name].shape[1:])
        else:
            samples[name] = match.sample
    kept = np.flatnonzero(np.logical_and.reduce(list(found.values())))
    if len(kept) < max(2, (1 - MOST_LOST) * len(frames)):
        raise _too_few(found, times, frames)
    rows_kept = slice(kept[0], kept[-1] + 1) if kept[-1] + 1 - kept[0] == len(kept) else kept
    aligned = {name: values.pop(name)[rows_kept] for name in list(values)}
    aligned[FRAME_TIME] = frames[kept]
    aligned[SKEW] = np.stack([skew[kept] for skew in skews.values()], axis=1)
    aligned[AFTER_DROPOUT] = np.diff(kept, prepend=kept[0]) > 1
    within = "" if settings.tolerance is None else f", within {settings.tolerance} s"
    return Aligned(
        signals=aligned,
        samples={name: taken[kept] for name, taken in samples.items()},
        times=times,
        fps=settings.align_to if isinstance(settings.align_to, float) else rate(frames),
        method=f"by time to {reference}: {method}{within}",
    )


def rate(times: Array) -> float:
    """Samples per second, unmoved by dropouts and by stamps that come in bursts. The times are distinct and rise."""
    steps = np.diff(times)
    measured = float(SECOND / steps[steps <= OWN_PERIODS * _period(times)].mean())
    return float(round(measured) if abs(round(measured) - measured) < RATE_PRECISION * measured else f"{measured:.3g}")


def _period(times: Array) -> float:
    """The upper quartile of the steps, since samples that are stamped in bursts have many steps far below it."""
    steps = np.diff(np.unique(times))
    return float(np.quantile(steps, 0.75, method="lower")) if len(steps) else 0.0


def _frame_times(
    times: Mapping[str, Array], signals: Mapping[str, Array], preferred: Sequence[str], align_to: str | float | None
) -> tuple[Array, str]:
    if isinstance(align_to, float):
        reference = f"{align_to:g} Hz"
        start, stop = max(int(own.min()) for own in times.values()), max(int(own.max()) for own in times.values())
        count = min(int((stop - start) * align_to / SECOND) + 1, MAX_FRAMES + 1)
        frames = start + (np.arange(count) * (SECOND / align_to)).round().astype(np.int64)
    else:
        reference = align_to or next(name for name in preferred if name in times)
        if reference not in times:
            raise BadEpisode(
                f"`align_to` in robomind.toml names {reference}. Give a rate, or one of: {', '.join(times)}."
            )
        frames = times[reference]
        if reference in signals:
            _, rows = next(_sampled_together(reference, signals[reference].reshape(len(frames), -1)))
            frames = frames[rows]
        frames = np.unique(frames)
    if len(frames) > MAX_FRAMES:
        raise BadEpisode(
            f"Aligned to {reference}, it is past the limit of {MAX_FRAMES:,} frames. "
            "Set `align_to` in robomind.toml to a lower rate, or split the recording."
        )
    if len(frames) < 2:
        raise BadEpisode(f"Aligned to {reference}, it has only one frame, as when a recording is aborted. Remove it.")
    return frames, reference


def _sampled_together(name: str, columns: Array) -> Iterator[tuple[Array, Array]]:
    """Each set of columns with the rows in which it has values, widest first. A message may hold only some joints."""
    if columns.dtype.kind != "f" or not np.isnan(columns.min()):
        yield np.arange(columns.shape[1]), np.arange(len(columns))
        return
    missing = np.isnan(columns)
    alike: dict[bytes, list[int]] = {}
    for column in range(columns.shape[1]):
        alike.setdefault(np.packbits(missing[:, column]).tobytes(), []).append(column)
    for which in sorted(alike.values(), key=len, reverse=True):
        if missing[:, which[0]].all():
            raise BadEpisode(f"Component {which[0]} of {name} is NaN throughout. Leave it out in robomind.toml.")
        yield np.array(which), np.flatnonzero(~missing[:, which[0]])


def _tolerance(names: Sequence[str], own: Array, frame_period: float, settings: DatasetSettings) -> float:
    given = settings.tolerance
    if isinstance(given, dict):
        keys = (key for key in given if any(fnmatchcase(name, key.strip("/")) for name in names))
        given = given.get(next(keys, ""))
    return max(frame_period, OWN_PERIODS * _period(own)) if given is None else given * SECOND


def _match(times: Array, rows: Array, frames: Array, method: str, tolerance: float) -> _Match:
    """Of samples with one time, the last to be recorded counts. Of two that are equally near, the earlier does."""
    rows = rows[np.argsort(times[rows], kind="stable")]
    rows = rows[np.append(np.diff(times[rows]) > 0, True)]
    rising = times[rows]
    before = rows[(rising.searchsorted(frames, "right") - 1).clip(0)]
    after = rows[rising.searchsorted(frames, "left").clip(max=len(rows) - 1)]
    since, until = frames - times[before], times[after] - frames
    sample = before if method == "previous" else np.where(np.abs(since) <= np.abs(until), before, after)
    skew = times[sample] - frames
    found = np.abs(skew) <= tolerance
    if method != "nearest":
        found &= (since >= 0) & (since <= tolerance)
    if method == "interpolate":
        found &= (until >= 0) & (until <= tolerance)
    return _Match(sample, skew, found, before, after, np.where(found, since / np.maximum(since + until, 1), 0))


def _values(samples: Array, match: _Match, method: str) -> Array:
    if method != "interpolate":
        return np.asarray(samples[match.sample])
    before, after = samples[match.before], samples[match.after]
    return np.asarray(before + (after - before) * match.weight)


def _too_few(found: Mapping[str, Array], times: Mapping[str, Array], frames: Array) -> BadEpisode:
    name = min(found, key=lambda name: found[name].sum())
    first, last, end = (
        (int(time) - int(frames[0])) / SECOND for time in (times[name].min(), times[name].max(), frames[-1])
    )
    return BadEpisode(
        f"{name} has a sample near only {found[name].sum():,} of {len(frames):,} frames. It runs from {first:.2f} to "
        f"{last:.2f} s, and the frames from 0 to {end:.2f} s. If it is sent only when it changes, raise its "
        "`tolerance` in robomind.toml; otherwise leave it out, or remove the recording."
    )
