"""Decoding JPEGs with the harmless flaws that cameras write, while damage stays an error.

libjpeg has one warning, "extraneous bytes", both for a webcam's padding and for the picture data that are left over
after damage, and strict decoding stops at the first warning. So the bytes themselves have to tell the two apart.
"""

import re
from typing import Any

import simplejpeg

from robomind_assets.model.layout import Array

SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
RESTART = re.compile(rb"\xff[\xd0-\xd7]")
EXTRANEOUS = re.compile(r"(\d+) extraneous bytes before marker 0x(d[0-79])")
BASELINE, SCAN, RESTART_INTERVAL, JFIF, END = 0xC0, 0xDA, 0xDD, 0xE0, 0xD9
# Cameras align markers to words. Damage nearly always leaves more bytes over than that.
MOST_ALIGNMENT_BYTES = 4
FEWEST_FOR_A_PATTERN = 12


def decode(data: bytes | memoryview, order: str, **options: Any) -> Array:
    """`simplejpeg.decode_jpeg`. Raises ValueError for damage."""
    try:
        pixels: Array = simplejpeg.decode_jpeg(data, order, strict=True, **options)
    except ValueError as error:
        segments, scan = _split(bytes(data))
        if segments and (tidy := _standard_header(segments) + scan) != data:
            return decode(tidy, order, **options)
        if not _is_padded(str(error), segments, scan):
            raise
        pixels = simplejpeg.decode_jpeg(data, order, strict=False, **options)
    return pixels


def _split(data: bytes) -> tuple[list[bytes], bytes]:
    """The segments up to the first scan's header, without padding between them, and all that follows."""
    segments, position = [], 2
    while found := SEGMENT.search(data, position):
        stray, length = data[position : found.start()], int.from_bytes(data[found.end() : found.end() + 2])
        position = found.end() + length
        if length < 2 or position > len(data) or (len(stray) > MOST_ALIGNMENT_BYTES and len(set(stray)) > 1):
            break
        segments.append(data[found.start() : position])
        if segments[-1][1] == SCAN and length >= 8:
            return segments, data[position:]
    return [], b""


def _standard_header(segments: list[bytes]) -> bytes:
    """Corrects two fields that libjpeg warns of and then ignores: the JFIF version, and a baseline scan's range."""
    header = bytearray(b"\xff\xd8")
    for segment in segments:
        is_jfif = segment[1] == JFIF and segment[4:9] == b"JFIF\0" and len(segment) > 9
        header += segment[:9] + b"\1" + segment[10:] if is_jfif else segment
    if _segment(segments, BASELINE):
        header[-3:] = 0, 63, 0
    return bytes(header)


def _segment(segments: list[bytes], marker: int) -> bytes | None:
    return next((segment for segment in segments if segment[1] == marker), None)


def _is_padded(warning: str, segments: list[bytes], scan: bytes) -> bool:
    """Whether a warning is about padding before the end marker or a restart marker."""
    if not (found := EXTRANEOUS.search(warning)):
        return False
    count, marker = int(found[1]), int(found[2], 16)
    before_markers = scan.split(bytes([0xFF, marker]))[:-1]
    is_filler = any(len(part) >= count and len(set(part[-count:])) == 1 for part in before_markers)
    harmless = count <= MOST_ALIGNMENT_BYTES or is_filler or _pads_every_restart(scan, count)
    return harmless and (marker == END or _has_every_restart(segments, scan))


def _pads_every_restart(scan: bytes, count: int) -> bool:
    """libjpeg adds up the padding of several intervals. Padded ones all end alike, or all at the end of a word."""
    ends = [marker.start() for marker in RESTART.finditer(scan)]
    regular = len({end % 2 for end in ends}) == 1 or len({scan[end - 1] for end in ends}) == 1
    return regular and len(ends) >= FEWEST_FOR_A_PATTERN and count <= MOST_ALIGNMENT_BYTES * len(ends)


def _has_every_restart(segments: list[bytes], scan: bytes) -> bool:
    """A warning at a restart marker hides any later one, such as that of a frame that lost part of its data."""
    frame, interval = _segment(segments, BASELINE), _segment(segments, RESTART_INTERVAL)
    if frame is None or interval is None or not (units_per_restart := int.from_bytes(interval[4:6])):
        return False
    height, width = int.from_bytes(frame[5:7]), int.from_bytes(frame[7:9])
    sampling = frame[11::3] if frame[9] > 1 else b"\x11"
    across, down = 8 * max(factors >> 4 for factors in sampling), 8 * max(factors & 15 for factors in sampling)
    restarts = (-(-width // across) * -(-height // down) - 1) // units_per_restart
    return [marker[1] & 7 for marker in RESTART.findall(scan)] == [number % 8 for number in range(restarts)]
