"""One episode's pictures and signals, as a folder that the page loads when the episode is opened.

Nothing here depends on labels or curation, so a new release reuses the folders of the last. Pictures are kept in
sheets, with a row for each stop of the scrubber and the cameras side by side: a few files, however many frames.
"""

import base64
import shutil
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from robomind_assets.lake.read.release import Release
from robomind_assets.media import pictures
from robomind_assets.media.clips import Clip, ClipReader, DamagedPicture, UndecodablePicture
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import Array, Camera, digest
from robomind_assets.model.records import ReleasedEpisode
from robomind_assets.reports.dataset import sampling
from robomind_assets.reports.dataset.folder import as_script
from robomind_assets.reports.dataset.sampling import Detail
from robomind_assets.storage import disk

# Raise this when the files change, or a report would pair old recordings with new scripts.
VERSION = 1
SHEET_PIXELS = 4_000_000
SHEET_HEIGHT = 8192
WIDEST_VIEW = 1280
THUMBNAIL_HEIGHT = 120
BLANK = 40
# Each picture's edge is repeated around it, or JPEG would tint it with its neighbour's colours.
MARGIN = 8
UNREACHABLE = "unreachable"
THUMBNAIL = "thumbnail.jpg"
# Ends the name of a folder some of whose pictures were out of reach.
INCOMPLETE = "-incomplete"


@dataclass(frozen=True)
class Plan:
    """Which frames to write, and at what detail, for the episode at one position of a release."""

    position: int
    episode: ReleasedEpisode
    detail: Detail
    stops: list[int]
    name: str

    @classmethod
    def of(cls, position: int, episode: ReleasedEpisode, detail: Detail) -> Plan:
        stops = sampling.stops(episode.frame_count, episode.findings, detail, episode.steps)
        return cls(position, episode, detail, stops, _name(episode, detail, stops))


def _name(episode: ReleasedEpisode, detail: Detail, stops: Sequence[int] = ()) -> str:
    return digest(VERSION, episode.digest, episode.layout, vars(detail), () if detail == sampling.FULL else stops)


def make_plans(
    release: Release, ranked: Sequence[ReleasedEpisode], full: Collection[str], made: Collection[str]
) -> list[Plan]:
    """A plan for each episode. One that was once asked for at full rate stays so."""
    positions = {key: position for position, key in enumerate(release.episodes["episode_key"].to_pylist())}
    plans = []
    for rank, episode in enumerate(ranked):
        whole = episode.episode_key in full or _name(episode, sampling.FULL) in made
        plans.append(
            Plan.of(positions[episode.episode_key], episode, sampling.FULL if whole else sampling.detail_at(rank))
        )
    return plans


@dataclass(frozen=True, eq=False)
class Job:
    """A plan with all that a worker needs to carry it out. A clip that cannot be located is the reason instead."""

    plan: Plan
    signals: dict[str, Array]
    clips: list[Clip | str]


def make_jobs(release: Release, plans: Sequence[Plan]) -> Iterator[Job]:
    unlocated: dict[str, str] = {}

    def locate(position: int, camera: Camera) -> Clip | str:
        try:
            return unlocated.get(camera.key) or release.clip(position, camera.key)
        except (OSError, RobomindError) as error:
            return unlocated.setdefault(camera.key, f"{error} Run `robomind verify`.")

    for plan in plans:
        layout, frames = plan.episode.streams, slice(*release.starts[plan.position : plan.position + 2])
        signals = {key: release.canonical(key)[frames] for key in layout.recipe.features}
        yield Job(plan, signals, [locate(plan.position, camera) for camera in layout.colour_cameras])


def record(job: Job, reader: ClipReader, parent: Path) -> str:
    """Write the folder and return its name: the plan's, unless pictures were out of reach and must be tried again."""

    def publish(partial: Path, _: Path) -> None:
        shutil.rmtree(parent / name, ignore_errors=True)
        partial.rename(parent / name)

    with disk.written_whole(parent / job.plan.name, publish) as partial:
        partial.mkdir()
        name = job.plan.name + ("" if _write_folder(job, reader, partial) else INCOMPLETE)
    return name


def _write_folder(job: Job, reader: ClipReader, partial: Path) -> bool:
    """Returns whether every picture could be reached."""
    plan = job.plan
    sheets = _write_pictures(job, reader, partial) if job.clips else {"cameras": []}
    names = plan.episode.streams.recipe.features
    features = {
        key: {
            "names": names[key],
            "outline": _as_base64(sampling.outline(values, plan.detail.points)),
            "readings": _as_base64(values[plan.stops]),
        }
        for key, values in job.signals.items()
    }
    data = sheets | {"stops": plan.stops, "features": features, "full": plan.detail == sampling.FULL}
    (partial / "data.js").write_text(as_script(data))
    return not any(UNREACHABLE in camera["gaps"].values() for camera in sheets["cameras"])


def _as_base64(values: Array) -> str:
    return base64.b64encode(values.astype("<f4").tobytes()).decode()


class _View:
    """One camera at the page's size. It notes the frames that it has no picture for, and why."""

    def __init__(self, reader: ClipReader, camera: Camera, clip: Clip | str, height: int) -> None:
        scale = min(1, height / max(1, camera.height), WIDEST_VIEW / max(1, camera.width))
        self.height, self.width = (max(1, round(side * scale)) for side in camera.size)
        self.reader, self.camera, self.clip = reader, camera, clip
        self.gaps: dict[int, str] = {}
        self.reason = clip if isinstance(clip, str) else ""

    def read(self, frames: Sequence[int]) -> Array:
        if isinstance(self.clip, str):
            self.gaps |= dict.fromkeys(frames, UNREACHABLE)
            return np.full((len(frames), self.height, self.width, 3), BLANK, np.uint8)
        try:
            return self.reader.decode(self.clip, frames, (self.height, self.width))
        except DamagedPicture as error:
            if len(frames) > 1:
                return np.concatenate([self.read([frame]) for frame in frames])
            if self.clip.has_picture(frames[0]):
                self.gaps[frames[0]] = "undecodable" if isinstance(error, UndecodablePicture) else UNREACHABLE
                self.reason = self.reason or str(error)
            else:
                self.gaps[frames[0]] = "absent"
            return np.full((1, self.height, self.width, 3), BLANK, np.uint8)


def _write_pictures(job: Job, reader: ClipReader, folder: Path) -> dict[str, Any]:
    """Write the sheets and the thumbnail, and return what the page needs to find a picture in them."""
    stops, cameras = job.plan.stops, job.plan.episode.streams.colour_cameras
    views = [
        _View(reader, camera, clip, job.plan.detail.height) for camera, clip in zip(cameras, job.clips, strict=True)
    ]
    quality = job.plan.detail.quality
    *lefts, width = accumulate((view.width + 2 * MARGIN for view in views), initial=0)
    height = max(view.height for view in views) + 2 * MARGIN
    rows = max(1, min(SHEET_PIXELS // (width * height), SHEET_HEIGHT // height))
    for number, first in enumerate(range(0, len(stops), rows)):
        frames = stops[first : first + rows]
        sheet = np.full((len(frames), height, width, 3), BLANK, np.uint8)
        for view, left in zip(views, lefts, strict=True):
            for row, picture in zip(sheet, view.read(frames), strict=True):
                framed = cv2.copyMakeBorder(picture, MARGIN, MARGIN, MARGIN, MARGIN, cv2.BORDER_REPLICATE)
                row[: len(framed), left : left + framed.shape[1]] = framed
        (folder / f"{number}.jpg").write_bytes(pictures.encode_jpeg(sheet.reshape(-1, width, 3), quality))
    small = _View(reader, cameras[0], job.clips[0], THUMBNAIL_HEIGHT)
    (folder / THUMBNAIL).write_bytes(pictures.encode_jpeg(small.read([stops[len(stops) // 2]])[0], quality))
    described = [
        {"name": view.camera.name, "key": view.camera.key, "left": left, "width": view.width, "height": view.height}
        | {"gaps": view.gaps, "reason": view.reason}
        for view, left in zip(views, lefts, strict=True)
    ]
    return {"cameras": described, "rowsPerSheet": rows, "rowHeight": height, "margin": MARGIN}
