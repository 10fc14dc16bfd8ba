"""The HDF5 heap locator gives h5py's bytes or refuses, whatever the file."""

import io
import struct

import h5py
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from robomind_assets.formats.hdf5 import heap, pictures
from robomind_assets.formats.hdf5.file import open_file
from robomind_assets.media import payloads
from robomind_assets.media.pictures import decode, encode_jpeg
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Camera

ANY_BYTES = Camera(key="k", source="stream", kind="depth", height=0, width=0, encoding="unknown")
lengths = st.lists(st.sampled_from([0, 1, 7, 8, 9, 500, 4064, 4080, 4096, 70_000]), min_size=1, max_size=12)


def write(target, sizes, dtype=np.uint8, order=None, chunks=None, **options):
    random = np.random.default_rng(0)
    values = [random.integers(1, 255, size).astype(dtype) for size in sizes]
    with h5py.File(target, "w", **options) as file:
        stream, other = (
            file.create_dataset(n, (len(sizes),), h5py.vlen_dtype(dtype), chunks=chunks) for n in ("stream", "x")
        )
        for i in order or range(len(sizes)):
            stream[i] = values[-1]  # Overwritten at once, which leaves holes in the heap.
            stream[i] = values[i]
            other[i] = values[0]
        offset = stream.id.get_offset()
    return [each.tobytes() for each in values], offset


@given(
    lengths,
    st.sampled_from([np.uint8, np.uint16]),
    st.sampled_from([None, (1,)]),
    st.sampled_from([{}, {"libver": "latest"}, {"userblock_size": 512}, {"alignment_interval": 4096}]),
    st.randoms(),
)
def test_elements_are_h5pys_and_lie_where_said(tmp_path_factory, sizes, dtype, chunks, options, random):
    path = tmp_path_factory.getbasetemp() / "heap.hdf5"
    expected, _ = write(path, sizes, dtype, random.sample(range(len(sizes)), len(sizes)), chunks, **options)
    with open_file(str(path), None) as file:
        found = list(pictures.read(file, ANY_BYTES, range(len(sizes)), lenient=True))
    assert [bytes(each.data) if each else b"" for each in found] == expected
    raw = path.read_bytes()
    for each in filter(None, found):
        if not (chunks and "userblock_size" in options):
            assert raw[each.offset : each.offset + len(each.data)] == each.data


def sound_file():
    buffer = io.BytesIO()
    expected, offset = write(buffer, [30, 5000, 8, 100, 9000])
    return buffer.getvalue(), expected, offset


SOUND, EXPECTED, REFERENCES = sound_file()
FIELDS = [(REFERENCES, 16 * len(EXPECTED))] + [
    (start, 16) for start in range(len(SOUND)) if SOUND[start : start + 4] == b"GCOL"
]
FIELDS += [(SOUND.index(each) - 16, 16) for each in EXPECTED]
STRUCTURE = [start + i for start, length in FIELDS for i in range(length)]


@settings(max_examples=1500)
@given(st.sampled_from(STRUCTURE), st.integers(0, 255), st.none() | st.integers(0, len(SOUND)))
@example(REFERENCES + 3, 255, None)
def test_a_damaged_heap_is_refused_or_read_right(position, value, cut):
    damaged = bytearray(SOUND)
    damaged[position] = value
    references = bytes(damaged[REFERENCES : REFERENCES + 16 * len(EXPECTED)])
    damaged = bytes(damaged[:cut])

    def read_at(length, offset):
        assert length <= heap.LARGEST_COLLECTION + 64
        return damaged[offset : offset + length]

    try:
        found = [bytes(each.data) for each in heap.elements(read_at, references, 0, 1)]
    except heap.DamagedHeap:
        return
    # A reference turned to length 0 is HDF5's own null, which the caller rejects as no picture.
    assert all(got in (wanted, b"") for got, wanted in zip(found, EXPECTED, strict=True))


def test_a_damaged_heap_rejects_the_episode(tmp_path):
    (tmp_path / "a.hdf5").write_bytes(SOUND.replace(b"GCOL", b"GCOX"))
    with open_file(str(tmp_path / "a.hdf5"), None) as file, pytest.raises(BadEpisode, match="there is no heap"):
        list(pictures.read(file, ANY_BYTES, range(5), lenient=True))


@settings(max_examples=500)
@given(st.sampled_from([b"", payloads.JPEG_START, payloads.PNG_START, payloads.PACKED_START]), st.binary(max_size=64))
@example(payloads.PNG_START, b"\0" * 8 + struct.pack(">II", 2**31, 2**31))
def test_any_bytes_are_told_apart_without_an_error(start, rest):
    header = payloads.header(start + rest, "colour")
    assert header.height * header.width <= payloads.MAX_PIXELS
    length = payloads.whole_length(start + rest)
    assert length is None or (start + rest)[:length].endswith((payloads.JPEG_END, payloads.PNG_END))


@given(st.sampled_from([(3, 5, 3), (1, 1, 3), (4, 2)]), st.integers(0, 99))
def test_packing_loses_nothing(shape, seed):
    pixels = np.random.default_rng(seed).integers(0, 2**16, shape).astype(np.uint8 if len(shape) == 3 else np.uint16)
    unpacked = payloads.unpack(payloads.pack(pixels))
    assert unpacked.dtype == pixels.dtype
    assert np.array_equal(unpacked, pixels)


@pytest.mark.parametrize("size", [(16, 24), (8, 12), (24, 16), (48, 64)], ids=str)
def test_a_picture_of_another_size_than_its_cameras_is_resized(size):
    camera = ANY_BYTES.but(kind="colour", height=16, width=24, encoding="jpeg")
    pixels = np.zeros((*size, 3), np.uint8)
    pixels[: size[0] // 2] = 255
    decoded = decode(encode_jpeg(pixels), camera)
    assert decoded[:6].min() > 235
    assert decoded[10:].max() < 20
