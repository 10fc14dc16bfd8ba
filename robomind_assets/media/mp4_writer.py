"""Writing stored video packets as an MP4, without decoding them. PyAV can mux only what it demuxed or encoded."""

import struct
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import numpy as np

from robomind_assets.media.track import AS_CODED, Track
from robomind_assets.model.layout import Array

# By codec: the sample entry, and the box that holds its parameters.
ENTRIES = {"av1": (b"av01", b"av1C"), "h264": (b"avc1", b"avcC")}
IDENTITY = struct.pack(">9I", 0x10000, 0, 0, 0, 0x10000, 0, 0, 0, 0x40000000)
TICKS = 512


def own_packets(track: Track, rows: range) -> Array | None:
    """The positions of these rows' packets, if they decode with no others and are shown as they are coded."""
    if track.selection or track.display != AS_CODED or track.codec not in ENTRIES:
        return None
    positions = np.flatnonzero((rows.start <= track.ordinals) & (track.ordinals < rows.stop))
    first = positions[0]
    is_closed = track.is_key[first] and track.ordinals[first] == rows.start and np.ptp(positions) + 1 == len(rows)
    return positions if is_closed else None


def write_mp4(
    path: Path, track: Track, positions: Array, packets: Iterable[bytes], size: tuple[int, int], fps: float
) -> None:
    """`packets` are those at `positions`, which `own_packets` gave."""
    rate = Fraction(fps).limit_denominator(1001)
    timescale, step, count = rate.numerator * TICKS, rate.denominator * TICKS, len(positions)
    shifts = track.ordinals[positions] - track.ordinals[positions[0]] - np.arange(count)
    delay, keys = -int(shifts.min()), np.flatnonzero(track.is_key[positions]) + 1
    with path.open("wb") as file:
        start = file.write(_box(b"ftyp", b"isom", bytes(4), b"isomiso2mp41"))
        file.write(bytes(16))
        lengths = [file.write(packet) for packet in packets]
        tables = [
            _box(b"stsd", _numbers(0, 1), _sample_entry(track, size)),
            _box(b"stts", _numbers(0, 1, count, step)),
            _box(b"ctts", _numbers(0, count, *np.c_[np.ones(count), (shifts + delay) * step].ravel())) * bool(delay),
            _box(b"stss", _numbers(0, len(keys), *keys)),
            _box(b"stsc", _numbers(0, 1, 1, count, 1)),
            _box(b"stsz", _numbers(0, 0, count, *lengths)),
            _box(b"stco", _numbers(0, 1, start + 16)),
        ]
        file.write(_movie(tables, size, timescale, count * step, delay * step))
        file.seek(start)
        file.write(struct.pack(">I4sQ", 1, b"mdat", 16 + sum(lengths)))


def _movie(tables: list[bytes], size: tuple[int, int], timescale: int, duration: int, delay: int) -> bytes:
    """Its headers are of version 1, which has 64 bits for times."""
    times = struct.pack(">I2QIQ", 1 << 24, 0, 0, timescale, duration)
    location = _box(b"dinf", _box(b"dref", _numbers(0, 1), _box(b"url ", _numbers(1))))
    media = _box(
        b"mdia",
        _box(b"mdhd", times, struct.pack(">2H", 0x55C4, 0)),  # The language is "und".
        _box(b"hdlr", bytes(8), b"vide", bytes(13)),
        _box(b"minf", _box(b"vmhd", _numbers(1, 0, 0)), location, _box(b"stbl", *tables)),
    )
    track = _box(
        b"trak",
        _box(
            b"tkhd",
            struct.pack(">I2Q2IQ16x", 1 << 24 | 3, 0, 0, 1, 0, duration),
            IDENTITY,
            _numbers(size[1] << 16, size[0] << 16),
        ),
        _box(b"edts", _box(b"elst", struct.pack(">2I2QI", 1 << 24, 1, duration, delay, 0x10000))),
        media,
    )
    return _box(
        b"moov", _box(b"mvhd", times, struct.pack(">IH10x", 0x10000, 0x100), IDENTITY, bytes(24), _numbers(2)), track
    )


def _sample_entry(track: Track, size: tuple[int, int]) -> bytes:
    entry, parameters = ENTRIES[track.codec]
    header = struct.pack(">6xH16x2H2I4xH32xHh", 1, size[1], size[0], 72 << 16, 72 << 16, 1, 24, -1)
    return _box(entry, header, _box(parameters, track.parameters))


def _box(name: bytes, *contents: bytes) -> bytes:
    return struct.pack(">I4s", 8 + sum(map(len, contents)), name) + b"".join(contents)


def _numbers(*values: float) -> bytes:
    return np.array(values).astype(">u4").tobytes()
