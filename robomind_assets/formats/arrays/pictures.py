"""A recording's pictures, which are encoded bytes or arrays of pixels, as cameras and payloads."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from robomind_assets.formats.arrays.errors import blaming_source
from robomind_assets.formats.arrays.video import VideoFrames
from robomind_assets.formats.hdf5.depth import millimetres_per_unit
from robomind_assets.formats.hdf5.pictures import DEPTH_FRAMES_SAMPLED, KEY_PREFIXES, USUAL_DEPTH_TYPES
from robomind_assets.formats.hdf5.robots import matches
from robomind_assets.media import payloads
from robomind_assets.media.pictures import stored_pixels
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Array, Camera, Payload, PictureStream, key_safe
from robomind_assets.model.recording import Samples
from robomind_assets.settings import DatasetSettings

BLOCK_BYTES = 2**25


def describe(name: str, source: str, kind: Literal["colour", "depth"], samples: Samples, swapped: bool) -> Camera:
    key = f"{KEY_PREFIXES[kind]}.{key_safe(name)}"
    camera = Camera(key=key, source=source, kind=kind, height=0, width=0, encoding="raw")
    if isinstance(samples, VideoFrames):
        video = samples.index()
        if kind == "depth" or not 0 <= samples.frames.min() <= samples.frames.max() < len(video):
            cause = "is depth in a video, which is not read" if kind == "depth" else "names frames that its video lacks"
            raise BadEpisode(f"{source} {cause}. `ignore` it in robomind.toml.")
        return camera.but(height=video.height, width=video.width, encoding="video")
    if math.prod(getattr(samples, "shape", ())[1:]) > 4 * payloads.MAX_PIXELS:
        raise BadEpisode(f"A picture of {source} is past the limit of {payloads.MAX_PIXELS:,} pixels. Resize it.")
    first = _picture(samples[0], camera, 0)
    if isinstance(first, np.ndarray):
        unusual = kind == "depth" and first.dtype not in USUAL_DEPTH_TYPES
        camera = camera.but(height=len(first), width=first.shape[1], pixel_dtype=first.dtype.str if unusual else None)
    elif (header := payloads.header(first, kind)).encoding in ("jpeg", "png"):
        camera = camera.but(**header._asdict(), colour_order="rgb" if swapped else "standard")
    else:
        raise _no_picture(camera, 0)
    if kind == "colour":
        return camera
    spread = range(0, len(samples), -(-len(samples) // DEPTH_FRAMES_SAMPLED))
    some = (_picture(samples[index], camera, index) for index in spread)
    unit = millimetres_per_unit(
        picture if isinstance(picture, np.ndarray) else stored_pixels(picture, camera) for picture in some
    )
    return camera.but(millimetres_per_unit=unit)


def refuse_unread_camera(source: str, form: str, settings: DatasetSettings) -> None:
    """Pictures that cannot be read are left out only if the settings leave them out."""
    if matches(source, settings.robot_overrides.get("cameras", ("*",))) and not matches(source, settings.ignore):
        raise BadEpisode(
            f"{source} holds pictures as {form}, which is not read. Convert them to JPEG, PNG or uint8 pixels, or "
            f'leave them out with `ignore = "{source}"` in robomind.toml.'
        )


def stream(path: str, camera: Camera, samples: Samples, indexes: Array) -> PictureStream:
    if isinstance(samples, VideoFrames):
        return replace(samples, frames=samples.frames[indexes]).stream()
    return PictureStream(path, _payloads(camera, samples, indexes))


def _payloads(camera: Camera, samples: Samples, indexes: Array) -> Iterator[Payload]:
    with blaming_source():
        for index, sample in zip(indexes, _samples_at(samples, indexes), strict=True):
            picture = _picture(sample, camera, index)
            if not isinstance(picture, np.ndarray):
                yield Payload(picture)
            elif picture.shape[:2] == camera.size:
                yield Payload(picture.tobytes())
            else:
                raise BadEpisode(f"{camera.source} changes its size at picture {index}. Split the recording there.")


def _samples_at(samples: Samples, indexes: Array) -> Iterator[Any]:
    """A chunked array is read in blocks, since each read unpacks a whole chunk."""
    shape = getattr(samples, "shape", ())
    if len(shape) < 2:
        yield from (samples[index] for index in map(int, indexes))
        return
    step, start, block = max(1, BLOCK_BYTES // math.prod(shape[1:])), -1, np.empty(0)
    for index in map(int, indexes):
        if start != index - index % step:
            start = index - index % step
            block = np.asarray(samples[start : start + step])
        yield block[index - start]


def _picture(sample: Any, camera: Camera, index: int) -> Array | payloads.Bytes:
    """Rows of interleaved pixels, or a whole JPEG or PNG without any padding."""
    if not isinstance(sample, bytes | memoryview):
        sample = np.asarray(sample)
        if sample.ndim > 1:
            return _pixels(sample, camera)
        sample = np.ascontiguousarray(sample).data.cast("B")
    if (length := payloads.whole_length(sample)) is None:
        raise _no_picture(camera, index)
    whole: payloads.Bytes = sample[:length]
    return whole


def _pixels(pixels: Array, camera: Camera) -> Array:
    channels = (1, 3, 4) if camera.kind == "colour" else (1,)
    rows = pixels[..., None] if pixels.ndim == 2 else pixels
    if rows.ndim == 3 and rows.shape[2] not in channels and len(rows) in channels:
        rows = rows.transpose(1, 2, 0)
    if rows.ndim == 3 and rows.shape[2] in channels and rows.size:
        if camera.kind == "depth" and rows.dtype.kind in "iuf":
            return rows[..., 0]
        if rows.dtype == np.uint8:
            return rows.repeat(3, axis=2) if rows.shape[2] == 1 else rows[..., :3]
    wanted = "uint8 of (height, width, 3)" if camera.kind == "colour" else "numbers of (height, width)"
    raise BadEpisode(
        f"A picture of {camera.source} is {pixels.dtype} of shape {pixels.shape}, not {wanted}. "
        "Convert the pictures, or `ignore` them in robomind.toml."
    )


def _no_picture(camera: Camera, index: int) -> BadEpisode:
    return BadEpisode(
        f"Picture {index} of {camera.source} is cut short, or is neither JPEG nor PNG. "
        "Repair it, or `ignore` the camera in robomind.toml."
    )
