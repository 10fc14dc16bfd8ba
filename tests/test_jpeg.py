"""JPEGs with the flaws that webcams write decode as in OpenCV. Damaged ones are errors."""

import re

import cv2
import numpy as np
import pytest
import simplejpeg

from robomind_assets.media import pictures
from robomind_assets.model.layout import Camera

CAMERA = Camera(key="cam", source="cam", kind="colour", height=120, width=168, encoding="jpeg")
PIXELS = cv2.resize(np.random.default_rng(0).integers(0, 255, (15, 21, 3), np.uint8), (168, 120))
PLAIN = cv2.imencode(".jpg", PIXELS)[1].tobytes()
RESTARTS = cv2.imencode(".jpg", PIXELS, [cv2.IMWRITE_JPEG_RST_INTERVAL, 4])[1].tobytes()
SCAN = PLAIN.index(b"\xff\xda")


def padded_at_restarts(data, padding):
    return re.sub(rb"\xff[\xd0-\xd7]", lambda marker: padding + marker[0], data)


def aligned_at_restarts(data):
    aligned = b""
    for part in re.split(rb"(?=\xff[\xd0-\xd7])", data[:-2]):
        aligned += part + b"\x12\x34\x56"[: -len(aligned + part) % 4]
    return aligned + data[-2:]


HARMLESS = {
    "restarts aligned to words": aligned_at_restarts(RESTARTS),
    "zeros before the end": PLAIN[:-2] + bytes(300) + PLAIN[-2:],
    "a few bytes before the end": PLAIN[:-2] + b"\x12\x34\x56\x78" + PLAIN[-2:],
    "bytes between segments": PLAIN[:SCAN] + b"ab" + PLAIN[SCAN:],
    "JFIF 2": PLAIN[:11] + b"\2" + PLAIN[12:],
    "a scan range of zeros": PLAIN[: SCAN + 11] + bytes(3) + PLAIN[SCAN + 14 :],
    "a few bytes before restarts": padded_at_restarts(RESTARTS, b"\x12\x34\x56"),
    "zeros before restarts": padded_at_restarts(RESTARTS, bytes(16)),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_flaw_changes_no_pixel(name):
    with pytest.raises(ValueError, match=r"extraneous|JFIF|SOS"):
        simplejpeg.decode_jpeg(HARMLESS[name], strict=True)
    expected = cv2.imdecode(np.frombuffer(PLAIN, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
    assert np.array_equal(pictures.decode(HARMLESS[name], CAMERA), expected)
    assert np.array_equal(pictures.decode(HARMLESS[name], CAMERA, (30, 42)), pictures.decode(PLAIN, CAMERA, (30, 42)))


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_flaw_does_not_hide_a_lost_half(name):
    data = HARMLESS[name]
    with pytest.raises(ValueError, match="JPEG"):
        pictures.decode(data[: len(data) // 2] + b"\xff\xd9", CAMERA)


def decodes(decode, data):
    try:
        decode(data)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("sound", [PLAIN, RESTARTS], ids=["plain", "restarts"])
def test_damage_that_gives_the_same_warning_as_padding_is_still_an_error(sound):
    random, noticed, let_through = np.random.default_rng(0), 0, 0
    for place in random.integers(SCAN + 20, len(PLAIN) - 20, 500):
        data = sound[:place] + random.bytes(8) + sound[place + 8 :]
        if not decodes(simplejpeg.decode_jpeg, data):
            noticed += 1
            let_through += decodes(lambda data: pictures.decode(data, CAMERA), data)
    assert noticed > 150
    assert let_through < noticed / 100  # Damage that leaves four bytes or fewer over looks just like padding.
