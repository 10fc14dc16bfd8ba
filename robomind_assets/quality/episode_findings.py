"""Judging everything but motion: pictures, clocks, idle ends, lengths, copies and instructions."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from robomind_assets.quality.measurements import Measured
from robomind_assets.records import Finding, ReleasedEpisode
from robomind_assets.settings.quality import Quality

# Fewer episodes than this have no usual length.
LEAST_PEERS = 8
# Median absolute deviations; six are about four standard deviations.
DEVIATIONS = 6


def span_findings(episode: Measured, limits: Quality) -> Iterator[Finding]:
    """The findings that need no other episode."""
    idle = episode.spans("idle_head", "idle_tail")
    for at in episode.measurement.signal_spans + episode.measurement.picture_spans:
        kind, value, seconds = at["kind"], at["value"], episode.seconds(at)
        camera = next((each.name for each in episode.row.streams.cameras if each.key == at["stream"]), "")
        frames = at["end_frame"] - at["start_frame"] + 1
        counted = f"{frames:,} frame{'s' * (frames > 1)}"
        if kind == "timestamp_gap":
            message = f"The clock moves on by {value:.3g} s from one frame to the next."
        elif kind == "timestamp_reversal":
            message = f"The clock steps back by {value:.3g} s."
        elif kind == "black_picture":
            message = f"{camera} is black for {counted}, with a brightness of {value:.1f} out of 255."
        elif kind == "undecodable_picture":
            value, message = frames, f"{camera} has no picture that decodes for {counted}."
        elif kind == "frozen_picture" and seconds >= limits.frozen_seconds:
            # A simulator draws the same picture for as long as nothing moves.
            resting = sum(
                max(min(each["end_frame"], at["end_frame"]) + 1 - max(each["start_frame"], at["start_frame"]), 0)
                for each in idle
            )
            if seconds * (1 - resting / frames) < limits.frozen_seconds:
                continue
            value, message = seconds, f"{camera} shows the same picture for {seconds:.1f} s."
        elif at in idle and seconds >= limits.idle_seconds:
            end = "first" if kind == "idle_head" else "last"
            value, message = seconds, f"The robot stands still for the {end} {seconds:.1f} s."
        else:
            continue
        yield episode.finding(kind, at["stream"] or None, value, message, at)


def length_findings(episodes: Sequence[Measured], limits: Quality) -> Iterator[tuple[str, Finding]]:
    """Episodes are compared with their task's, or with the whole dataset's if the task has too few."""
    timed, tasks = [each for each in episodes if each.seconds()], defaultdict(list)
    if len(timed) < LEAST_PEERS:
        return
    for each in timed:
        tasks[each.row.task].append(each)
    overall = _usual_length(timed, limits)
    for peers in tasks.values():
        whose, (usual, ratio) = (
            ("task", _usual_length(peers, limits)) if len(peers) >= LEAST_PEERS else ("dataset", overall)
        )
        for each in peers:
            if not usual / ratio <= (seconds := each.seconds()) <= usual * ratio:
                message = f"The episode lasts {seconds:.1f} s, where the {whose}'s median is {usual:.1f} s."
                yield each.row.episode_key, each.finding("outlying_length", None, seconds, message)


def _usual_length(episodes: list[Measured], limits: Quality) -> tuple[float, float]:
    """The median length, and the factor by which one must differ from it."""
    usual = median(each.seconds() for each in episodes)
    spread = median(abs(math.log(each.seconds() / usual)) for each in episodes)
    return usual, max(limits.length_ratio, math.exp(DEVIATIONS * spread))


def label_findings(
    episodes: Sequence[Measured], curated: Mapping[str, ReleasedEpisode]
) -> Iterator[tuple[str, Finding]]:
    """The findings that depend on the user's rules, which give instructions, move episodes and exclude them."""
    copies = defaultdict(list)
    for each in episodes:
        if not (curated[each.row.episode_key].instruction or "").strip():
            yield each.row.episode_key, each.finding("missing_instruction", None, 0, "The episode has no instruction.")
        # Pictures alone decide only where there is nothing else: one may be reused under many motions.
        has_motion = bool(each.row.streams.recipe.features)
        if content := each.measurement.motion_digest if has_motion else each.measurement.pictures_digest:
            copies[content].append(each)
    for same in copies.values():
        if len(same) > 1:
            yield from _copies(same, curated)


def _copies(same: list[Measured], curated: Mapping[str, ReleasedEpisode]) -> Iterator[tuple[str, Finding]]:
    """The first copy that training would see goes unmarked, so that excluding the marked ones leaves it."""

    def unused(episode: Measured) -> bool:
        return curated[episode.row.episode_key].excluded is not None or not episode.row.success

    kept = min(same, key=unused)
    original = curated[kept.row.episode_key]
    for each in same[same.index(kept) + 1 :]:
        key, measured = each.row.episode_key, each.measurement
        whole = measured.pictures_digest == kept.measurement.pictures_digest
        what = (
            f"All {each.row.frame_count:,} frames" if whole else "The state and action, though not the picture files,"
        )
        message = f"{what} are the same as in {original.episode_key}"
        yield key, each.finding("duplicate", None, len(same), f"{message}.", weight=1 if whole else 0.6)
        if curated[key].split != original.split and not unused(each):
            leak = f"{message}, which is in {original.split} while this episode is in {curated[key].split}."
            yield key, each.finding("split_leak", None, len(same), leak)
