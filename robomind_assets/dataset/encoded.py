"""Pictures that leave the loader still encoded, to be decoded where the model is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from robomind_assets.imports import require
from robomind_assets.media import payloads, pictures
from robomind_assets.media.clips import UndecodablePicture
from robomind_assets.model.layout import Camera, Fit


class Encoded(NamedTuple):
    """One stored picture. Any other decoder shows `data` with red and blue swapped if the camera's order is "rgb"."""

    data: bytes | None
    camera: Camera
    origin: str


@dataclass(frozen=True)
class EncodedPictures:
    """Pictures in row-major order of `shape`, such as (batch,) or (batch, time), to be decoded at `size`."""

    pictures: list[Encoded]
    shape: tuple[int, ...]
    size: tuple[int, int]
    fit: Fit = "stretch"

    def split(self) -> list[EncodedPictures]:
        each = len(self.pictures) // max(self.shape[0], 1)
        parts = (self.pictures[i * each : (i + 1) * each] for i in range(self.shape[0]))
        return [replace(self, pictures=part, shape=self.shape[1:]) for part in parts]


def _collate(samples: Sequence[EncodedPictures], **_: object) -> EncodedPictures:
    joined = [picture for sample in samples for picture in sample.pictures]
    return replace(samples[0], pictures=joined, shape=(len(samples), *samples[0].shape))


default_collate_fn_map[EncodedPictures] = _collate


def decode(batch: Mapping[str, Any], device: torch.device | str = "cpu") -> dict[str, Any]:
    """The batch on `device`, with its encoded pictures decoded to true RGB. A CUDA device decodes JPEGs itself."""
    target = torch.device(device)
    moved = {key: value.to(target) if isinstance(value, torch.Tensor) else value for key, value in batch.items()}
    return moved | {key: _decode(value, target) for key, value in batch.items() if isinstance(value, EncodedPictures)}


def _decode(encoded: EncodedPictures, device: torch.device) -> torch.Tensor:
    jpegs = [picture for picture in encoded.pictures if _is_colour_jpeg(picture)]
    try:
        decoded = iter(_decode_jpegs(jpegs, encoded, device))
        frames = [
            next(decoded) if _is_colour_jpeg(picture) else _decode_here(picture, encoded)
            for picture in encoded.pictures
        ]
    except RuntimeError:
        # TorchCodec does not say which picture it refused; our own decoder does.
        for jpeg in jpegs:
            _decode_here(jpeg, encoded)
        raise
    return torch.stack([frame.to(device) for frame in frames]).view(*encoded.shape, -1, *encoded.size)


def _is_colour_jpeg(picture: Encoded) -> bool:
    camera = picture.camera
    return camera.kind == "colour" and picture.data is not None and payloads.encoding_of(picture.data, camera) == "jpeg"


def _decode_jpegs(jpegs: list[Encoded], batch: EncodedPictures, device: torch.device) -> list[torch.Tensor]:
    decoders = require("torchcodec.decoders", "torch")
    data = [torch.frombuffer(bytearray(jpeg.data or b""), dtype=torch.uint8) for jpeg in jpegs]
    if data and device.type == "cuda":
        # The decoder has a stream of its own, and may be given memory that kernels queued on ours still read.
        torch.cuda.current_stream(device).synchronize()
    decoded = decoders.decode_jpeg(data, device=device if device.type == "cuda" else "cpu") if data else []
    swapped = (jpeg.camera.colour_order == "rgb" for jpeg in jpegs)
    return [_fitted(frame.flip(0) if swap else frame, batch) for frame, swap in zip(decoded, swapped, strict=True)]


def _fitted(frame: torch.Tensor, batch: EncodedPictures) -> torch.Tensor:
    scaled = pictures.scaled_size((frame.shape[1], frame.shape[2]), batch.size, batch.fit)
    whole = _resized(frame, scaled)
    if batch.fit != "pad" or scaled == batch.size:
        return whole[:, *pictures.centred(batch.size, scaled)]
    padded = whole.new_zeros(len(whole), *batch.size)
    padded[:, *pictures.centred(scaled, batch.size)] = whole
    return padded


def _resized(frame: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    if frame.shape[1:] == size:
        return frame
    smooth: torch.Tensor = torch.nn.functional.interpolate(frame[None].float(), size, mode="bilinear", antialias=True)
    return smooth[0].round().to(torch.uint8)


def _decode_here(picture: Encoded, batch: EncodedPictures) -> torch.Tensor:
    out = pictures.empty(picture.camera, size=batch.size)
    try:
        if picture.data is None:
            out[...] = 0
        else:
            pictures.decode_into(picture.data, picture.camera, out, batch.fit)
    except ValueError as error:
        raise UndecodablePicture.because(picture.origin, error) from error
    return torch.from_numpy(out).permute(2, 0, 1)
