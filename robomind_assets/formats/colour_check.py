"""One frame of a source episode in both colour orders, since only a look at the pixels tells which is right."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from robomind_assets import formats
from robomind_assets.formats.base import Description
from robomind_assets.lake.read import cache
from robomind_assets.media import pictures, video
from robomind_assets.model.errors import BadEpisode, RobomindError
from robomind_assets.model.layout import Array, Camera, ColourOrder, PictureStream, digest
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings

HEIGHT, CAPTION_HEIGHT, LEAST_WIDTH = 240, 24, 240
# Late enough for a camera's exposure to have settled, and early enough to read little of the episode.
LATEST_FRAME = 30


@dataclass(frozen=True)
class ColourCheck:
    """The upper row of `picture` is what training would get. The lower row is what `other_order` would give."""

    picture: Path
    other_order: ColourOrder


def check_colours(raw: RawFile, found: Description, settings: DatasetSettings, to: Path | None) -> ColourCheck | None:
    """Write the picture to a file, or else to the cache. None if the episode has no colour camera."""
    if not (cameras := found.layout.colour_cameras):
        return None
    frame, other = min(found.frame_count // 2, LATEST_FRAME), cameras[0].opposite_order

    def write(path: Path) -> None:
        with formats.source(raw.format).read(raw, found.layout, found.frame_count, settings) as episode:
            pairs = [_both_ways(camera, episode.pictures[camera.key], frame, other) for camera in cameras]
        captions = ("as it is read now", f'colour_order = "{other}"')
        rows = [_captioned(np.hstack(row), text) for row, text in zip(zip(*pairs, strict=True), captions, strict=True)]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pictures.encode_jpeg(np.vstack(rows), 85))

    try:
        if to is None:
            to = cache.file(digest(raw.path, raw.episode_key, raw.fingerprint, found.layout.text), "colours.jpg", write)
        else:
            write(to)
    except OSError as error:
        raise RobomindError(f"The picture cannot be written: {error}. Pass another folder as --pictures.") from error
    return ColourCheck(to, other)


def _both_ways(camera: Camera, stream: PictureStream, frame: int, other: ColourOrder) -> list[Array]:
    track = video.Track.parse(stream.track) if camera.is_video else None
    last = max(video.frames_needed(track, [frame]), default=frame) if track else frame
    payloads = [b"" if payload is None else bytes(payload.data) for payload in islice(stream.payloads, last + 1)]
    views = []
    for version in (camera, camera.but(colour_order=other)):
        views.append(pictures.empty(camera, size=(HEIGHT, max(1, HEIGHT * camera.width // camera.height))))
        try:
            if track:
                source = video.Video(stream.file, version, track, lambda position: payloads[track.ordinals[position]])
                video.Decoders().decode_into(source, frame, views[-1])
            else:
                pictures.decode_into(payloads[frame], version, views[-1])
        except ValueError as error:
            raise BadEpisode(f"Frame {frame} of {camera.source} does not decode ({error}).") from error
    return views


def _captioned(row: Array, text: str) -> Array:
    margins = ((CAPTION_HEIGHT, 0), (0, max(0, LEAST_WIDTH - row.shape[1])), (0, 0))
    padded = np.pad(row, margins, constant_values=255)
    return cv2.putText(padded, text, (4, CAPTION_HEIGHT - 7), cv2.FONT_HERSHEY_SIMPLEX, 0.55, (0, 0, 0), 1, cv2.LINE_AA)
