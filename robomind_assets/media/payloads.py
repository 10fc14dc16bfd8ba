"""What a picture's bytes are, told without decoding them."""

import math
import struct
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg
import zstandard
from isal.isal_zlib import crc32

from robomind_assets.model.layout import Array, Camera

type Bytes = bytes | memoryview

MAX_PIXELS = 64_000_000
JPEG_START, JPEG_SCAN, JPEG_END = b"\xff\xd8\xff", b"\xff\xda", b"\xff\xd9"
PNG_START, PNG_END = b"\x89PNG\r\n\x1a\n", b"IEND\xaeB`\x82"
TIFF_STARTS = (b"II*\0", b"MM\0*")
# A packed picture is a Zstandard stream that opens with a skippable frame of height, width, channels and sample size.
PACKED_START = struct.pack("<II", 0x184D2A50, 16)
PACKED_HEADER = struct.Struct("<8sIIII")
# The channels and sample size that mark `pack_depth`, and what it adds so that small negative differences fit a byte.
BYTE_PLANES, PLANE_BIAS = (2, 1), 128
# Uncompressed frames carry no header. These are the sizes that RoboMIND's publisher tells apart by length.
RAW_SIZES = ((480, 640), (720, 1280))


class Header(NamedTuple):
    encoding: str
    height: int
    width: int


def checksum(data: Bytes) -> int:
    return crc32(data)


def encoding_of(data: Bytes, camera: Camera) -> str:
    """video, jpeg, png, tiff, packed, raw or unknown. A stream may mix pictures, so each payload speaks for itself."""
    if camera.is_video:
        return "video"
    # Raw pixels can begin like a JPEG by chance; they will not also end like one.
    if (jpeg := data[:3] == JPEG_START) and data[-2:] == JPEG_END:
        return "jpeg"
    start = bytes(data[:8])
    if camera.encoding != "raw" and start.startswith(TIFF_STARTS):
        return "tiff"
    if start == PNG_START:
        return "png"
    if start == PACKED_START:
        return "packed"
    if _raw_layout_of(len(data), camera):
        return "raw"
    return "jpeg" if jpeg else "unknown"


def header(data: Bytes, kind: str) -> Header:
    """The encoding and size of a stream's first picture."""
    found = Header("unknown", 0, 0)
    if data[:8] == PNG_START and len(data) >= 24:
        width, height = struct.unpack_from(">II", data, 16)
        found = Header("png", height, width)
    elif data[:3] == JPEG_START:
        try:
            found = Header("jpeg", *jpeg_size(data))
        except ValueError:
            found = Header("unknown", 0, 0)
    if found.encoding == "unknown" and (raw := raw_layout(len(data), kind)):
        found = Header("raw", *raw[0][:2])
    return found if 0 < found.height * found.width <= MAX_PIXELS else Header("unknown", 0, 0)


def jpeg_size(data: Bytes) -> tuple[int, int]:
    try:
        height, width, _, _ = simplejpeg.decode_jpeg_header(data, strict=False)
    except KeyError as error:  # simplejpeg has no name for the colour space that a broken header gives.
        raise ValueError("the JPEG header is damaged") from error
    return height, width


def whole_length(data: Bytes) -> int | None:
    """The length of a JPEG or PNG without any padding after it; None if it is cut short or is neither."""
    if data[:3] == JPEG_START:
        if data[-2:] == JPEG_END:
            return len(data)
        whole = bytes(data).rstrip(b"\0")
        end = whole.rfind(JPEG_END)
        # An embedded thumbnail has an end marker too, but it comes before the picture's own scan.
        return end + len(JPEG_END) if end > whole.rfind(JPEG_SCAN) > 0 else None
    if data[:8] == PNG_START:
        end = len(data) - len(PNG_END) if data[-len(PNG_END) :] == PNG_END else bytes(data).rfind(PNG_END)
        return end + len(PNG_END) if end > 0 else None
    return None


def raw_layout(length: int, kind: str, size: tuple[int, int] = (0, 0)) -> tuple[tuple[int, ...], str] | None:
    """The shape and dtype of uncompressed pixels of this length, trying the camera's own size first."""
    for height, width in (size, *RAW_SIZES) if length else ():
        if kind == "colour" and length == height * width * 3:
            return (height, width, 3), "uint8"
        if kind == "depth" and length in (height * width, height * width * 2):
            return (height, width), "uint8" if length == height * width else "<u2"
    return None


def _raw_layout_of(length: int, camera: Camera) -> tuple[tuple[int, ...], str] | None:
    if camera.pixel_dtype is None:
        return raw_layout(length, camera.kind, camera.size)
    row_bytes = camera.width * np.dtype(camera.pixel_dtype).itemsize
    return ((camera.height, row_bytes), "uint8") if length == camera.height * row_bytes else None


def raw_pixels(data: Bytes, camera: Camera) -> Array:
    """Depth with a `pixel_dtype` comes as rows of bytes, which `pack` keeps exactly."""
    layout = _raw_layout_of(len(data), camera)
    if layout is None:
        raise ValueError(f"{len(data)} bytes are no picture of {camera.height}x{camera.width}")
    pixels, shape = np.frombuffer(data, layout[1]), layout[0]
    return pixels.reshape(3, *shape[:2]).transpose(1, 2, 0) if camera.channels_first else pixels.reshape(shape)


def pack(pixels: Array) -> bytes:
    """Compress pixels losslessly: each row less the one above, through Zstandard. It decodes far faster than PNG."""
    differences = pixels.copy()
    differences[1:] -= pixels[:-1]
    channels = pixels.shape[2] if pixels.ndim == 3 else 0
    shape = PACKED_HEADER.pack(PACKED_START, *pixels.shape[:2], channels, pixels.itemsize)
    return shape + zstandard.compress(differences.data, 1)


def pack_depth(pixels: Array) -> bytes:
    """As `pack`, but 16-bit differences are split into a plane of low bytes and one of high bytes, nearly all zero.

    That is a fifth smaller, and Zstandard takes a third less time over it.
    """
    if pixels.dtype != np.uint16:
        return pack(pixels)
    differences = pixels + PLANE_BIAS
    differences[1:] -= pixels[:-1]
    planes = np.stack([differences.astype(np.uint8), (differences >> 8).astype(np.uint8)])
    return PACKED_HEADER.pack(PACKED_START, *pixels.shape, *BYTE_PLANES) + zstandard.compress(planes.data, 1)


def unpack(data: Bytes) -> Array:
    """The inverse of `pack` and `pack_depth`. Raises ValueError for any other bytes."""
    try:
        _, height, width, channels, itemsize = PACKED_HEADER.unpack_from(data)
        stream = data[PACKED_HEADER.size :]
        in_planes = (channels, itemsize) == BYTE_PLANES
        possible = 0 < height * width <= MAX_PIXELS and (in_planes or (channels in (0, 3) and itemsize in (1, 2)))
        if not possible or zstandard.frame_content_size(stream) != height * width * (channels or 1) * itemsize:
            raise ValueError("the header of the packed pixels is damaged")
        differences = np.frombuffer(zstandard.decompress(stream), f"<u{itemsize}")
    except (struct.error, zstandard.ZstdError) as error:
        raise ValueError(f"the packed pixels are damaged: {error}") from error
    if in_planes:
        joined = cv2.merge(list(differences.reshape(2, height, width))).view("<u2").reshape(height, width)
        joined -= PLANE_BIAS
        return _summed_down(joined)
    pixels = _summed_down(differences.reshape(height, -1))
    return pixels.reshape((height, width, channels) if channels else (height, width))


def _summed_down(rows: Array) -> Array:
    """`np.cumsum` over axis 0, several times as fast: within every band of rows at once, then band by band."""
    sums, band = np.empty_like(rows), math.isqrt(len(rows))
    sums[::band] = rows[::band]
    for row in range(1, band):
        np.add(sums[row - 1 : -1 : band], rows[row::band], out=sums[row::band])
    for start in range(band, len(rows), band):
        sums[start : start + band] += sums[start - 1]
    return sums
