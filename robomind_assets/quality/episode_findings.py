"""Findings on everything but motion: pictures, clocks, idle ends, lengths, copies and instructions."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from robomind_assets.model.records import Finding, ReleasedEpisode, Span
from robomind_assets.quality.measurements import MeasuredEpisode
from robomind_assets.settings.quality import Quality

# Fewer episodes than this have no usual length.
MIN_PEERS = 8
# Median absolute deviations; six are about four standard deviations.
DEVIATIONS = 6


def span_findings(episode: MeasuredEpisode, limits: Quality) -> Iterator[Finding]:
    """The findings that need no other episode."""
    idle_ends = episode.spans("idle_head", "idle_tail")
    for span in episode.measurement.signal_spans + episode.measurement.picture_spans:
        kind, value, seconds = span["kind"], span["value"], episode.seconds(span)
        camera = next((camera.name for camera in episode.row.streams.cameras if camera.key == span["stream"]), "")
        frames = span["end_frame"] - span["start_frame"] + 1
        counted = f"{frames:,} frame{'s' * (frames > 1)}"
        if kind == "timestamp_gap":
            message = f"The clock moves on by {value:.3g} s from one frame to the next."
        elif kind == "timestamp_reversal":
            message = f"The clock steps back by {value:.3g} s."
        elif kind == "timestamp_stuck" and seconds > limits.stuck_seconds + value:
            value, message = seconds, f"The clock does not advance for {counted}."
        elif kind == "black_picture":
            message = f"{camera} is black for {counted}, with a brightness of {value:.1f} out of 255."
        elif kind == "undecodable_picture":
            value, message = frames, f"{camera} has no picture that decodes for {counted}."
        elif kind == "frozen_picture" and seconds >= limits.frozen_seconds:
            # A simulator draws the same picture for as long as nothing moves.
            resting = sum(_shared_frames(span, idle) for idle in idle_ends)
            if seconds * (1 - resting / frames) < limits.frozen_seconds:
                continue
            value, message = seconds, f"{camera} shows the same picture for {seconds:.1f} s."
        elif span in idle_ends and seconds >= limits.idle_seconds:
            end = "first" if kind == "idle_head" else "last"
            value, message = seconds, f"The robot stands still for the {end} {seconds:.1f} s."
        else:
            continue
        yield episode.finding(kind, span["stream"] or None, value, message, span)


def _shared_frames(one: Span, other: Span) -> int:
    return max(min(one["end_frame"], other["end_frame"]) + 1 - max(one["start_frame"], other["start_frame"]), 0)


def length_findings(episodes: Sequence[MeasuredEpisode], limits: Quality) -> Iterator[tuple[str, Finding]]:
    """Episodes are compared with their task's, or with the whole dataset's if the task has too few."""
    timed, tasks = [episode for episode in episodes if episode.seconds()], defaultdict(list)
    if len(timed) < MIN_PEERS:
        return
    for episode in timed:
        tasks[episode.row.task].append(episode)
    overall = _usual_length(timed, limits)
    for peers in tasks.values():
        group, (usual, ratio) = (
            ("task", _usual_length(peers, limits)) if len(peers) >= MIN_PEERS else ("dataset", overall)
        )
        for episode in peers:
            if not usual / ratio <= (seconds := episode.seconds()) <= usual * ratio:
                message = f"The episode lasts {seconds:.1f} s, where the {group}'s median is {usual:.1f} s."
                yield episode.key, episode.finding("outlying_length", None, seconds, message)


def _usual_length(episodes: list[MeasuredEpisode], limits: Quality) -> tuple[float, float]:
    """The median length, and the factor by which one must differ from it."""
    usual = median(episode.seconds() for episode in episodes)
    spread = median(abs(math.log(episode.seconds() / usual)) for episode in episodes)
    return usual, max(limits.length_ratio, math.exp(DEVIATIONS * spread))


def label_findings(
    episodes: Sequence[MeasuredEpisode], curated: Mapping[str, ReleasedEpisode]
) -> Iterator[tuple[str, Finding]]:
    """The findings that depend on the user's rules, which give instructions, move episodes and exclude them."""
    by_content = defaultdict(list)
    for episode in episodes:
        if not (curated[episode.key].instruction or "").strip():
            yield episode.key, episode.finding("missing_instruction", None, 0, "The episode has no instruction.")
        # Pictures alone decide only where there is nothing else: one may be reused under many motions.
        has_motion = bool(episode.row.streams.recipe.features)
        if content := episode.measurement.motion_digest if has_motion else episode.measurement.pictures_digest:
            by_content[content].append(episode)
    for copies in by_content.values():
        if len(copies) > 1:
            yield from _duplicates(copies, curated)


def _duplicates(copies: list[MeasuredEpisode], curated: Mapping[str, ReleasedEpisode]) -> Iterator[tuple[str, Finding]]:
    """The first copy that training would see goes unmarked, so that excluding the marked ones leaves it."""

    def unused(episode: MeasuredEpisode) -> bool:
        return curated[episode.key].excluded is not None or not curated[episode.key].success

    original = min(copies, key=unused)
    original_split = curated[original.key].split
    for copy in copies[copies.index(original) + 1 :]:
        same_pictures = copy.measurement.pictures_digest == original.measurement.pictures_digest
        what = "The state and action, though not the picture files,"
        if same_pictures:
            what = f"All {copy.row.frame_count:,} frames"
        message = f"{what} are the same as in {original.key}"
        yield copy.key, copy.finding("duplicate", None, len(copies), f"{message}.", weight=1 if same_pictures else 0.6)
        if (split := curated[copy.key].split) != original_split and not unused(copy):
            leak = f"{message}, which is in {original_split} while this episode is in {split}."
            yield copy.key, copy.finding("split_leak", None, len(copies), leak)
