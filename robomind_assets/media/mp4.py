"""Where an MP4's frames lie, read from its sample tables alone. A demuxer would read the whole file to say as much."""

import struct
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from cachetools import LRUCache

from robomind_assets.layout import Array, Camera
from robomind_assets.media.clips import UndecodablePicture
from robomind_assets.media.video import Decoders, Track, Video

ReadAt: TypeAlias = Callable[[int, int], bytes]  # (length, offset), like `pyarrow.NativeFile.read_at`

# By sample entry: the codec, and the box that holds its parameters.
CODECS = {
    b"av01": ("av1", b"av1C"),
    b"avc1": ("h264", b"avcC"),
    b"avc3": ("h264", b"avcC"),
    b"hev1": ("hevc", b"hvcC"),
    b"hvc1": ("hevc", b"hvcC"),
    b"mp4v": ("mpeg4", b"esds"),
    b"vp09": ("vp9", b""),
}
MPEG4_START = b"\0\0\1\xb0"
MAX_SAMPLES = 20_000_000
MAX_BORROWED_BYTES = 64 * 2**20
CACHED_SAMPLES = 2_000_000


@dataclass(frozen=True, eq=False)
class Mp4:
    """`offsets` and `lengths` are by packet, `seconds` by frame. Frames that an edit list hides have ordinals < 0."""

    file_bytes: int
    height: int
    width: int
    track: Track
    offsets: Array
    lengths: Array
    seconds: Array

    def __len__(self) -> int:
        return len(self.seconds)

    def frame_at(self, seconds: float) -> int:
        """The nearest frame; one past the last for a time beyond it."""
        after = int(self.seconds.searchsorted(seconds))
        step = self.seconds[-1] - self.seconds[-2] if len(self) > 1 else 0
        later = self.seconds[after] if after < len(self) else self.seconds[-1] + step
        return after - 1 if after and seconds - self.seconds[after - 1] < later - seconds else after

    def spans(self, first: int, count: int) -> Array:
        """The offset and length of each frame's packet."""
        positions = self.track.positions(np.arange(first, first + count))
        return np.column_stack([self.offsets[positions], self.lengths[positions]])

    def cut(self, first: int, count: int, read_at: ReadAt) -> Track:
        """The track of some frames, numbered from zero, which decodes without the rest of the file."""
        whole = self.track
        start, stop = whole.needed(first).start, whole.positions(np.arange(first, first + count)).max() + 1
        ordinals = whole.ordinals[start:stop] - first
        others = np.flatnonzero((ordinals < 0) | (ordinals >= count)) + start
        if self.lengths[others].sum() > MAX_BORROWED_BYTES:
            raise ValueError(f"frame {first} is more than {MAX_BORROWED_BYTES >> 20} MiB past a keyframe")
        borrowed = {int(each - start): read_at(int(self.lengths[each]), int(self.offsets[each])) for each in others}
        return Track(whole.codec, whole.parameters, ordinals, whole.is_key[start:stop], borrowed)


def index(read_at: ReadAt, length: int) -> Mp4:
    """Index the first video track of a file of this length. Raises ValueError if it has none that can be read."""
    try:
        movie = _movie(read_at, length)
        if _child(movie, b"mvex"):
            raise ValueError("it is a fragmented MP4")
        for name, track in _boxes(movie):
            if name == b"trak" and bytes(_child(track, b"mdia", b"hdlr")[8:12]) == b"vide":
                return _index_track(track, _timescale(_child(movie, b"mvhd")), length)
    except (struct.error, IndexError, ZeroDivisionError) as error:
        raise ValueError("its sample tables are damaged") from error
    raise ValueError("it has no video track")


def _movie(read_at: ReadAt, length: int) -> memoryview:
    offset = 0
    while offset + 8 <= length:
        name, header, size = _header(read_at(min(16, length - offset), offset), 0, length - offset)
        if name == b"moov" and offset + size <= length:
            return memoryview(read_at(size - header, offset + header))
        offset += size
    raise ValueError("it is no MP4, or was cut short before its index")


def _header(data: bytes | memoryview, offset: int, rest: int) -> tuple[bytes, int, int]:
    size, name = struct.unpack_from(">I4s", data, offset)
    if size == 1:
        return name, 16, max(16, struct.unpack_from(">Q", data, offset + 8)[0])
    return name, 8, max(8, size or rest)


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    offset = 0
    while offset + 8 <= len(data):
        name, header, size = _header(data, offset, len(data) - offset)
        yield name, data[offset + header : offset + size]
        offset += size


def _child(data: memoryview, *path: bytes) -> memoryview:
    """Empty if there is no such box."""
    for wanted in path:
        data = next((content for name, content in _boxes(data) if name == wanted), data[:0])
    return data


def _timescale(header: memoryview) -> int:
    return int(struct.unpack_from(">I", header, 20 if header[0] else 12)[0])


def _entries(box: memoryview, columns: int, dtype: str = ">u4", start: int = 8) -> Array:
    (count,) = struct.unpack_from(">I", box, start - 4)
    return np.frombuffer(box, dtype, count * columns, start).reshape(count, columns).T.astype(np.int64)


def _runs(counts: Array, values: Array, total: int) -> Array:
    if counts.sum() != total:
        raise ValueError("its sample tables disagree")
    return np.repeat(values, counts)


def _index_track(track: memoryview, movie_timescale: int, file_bytes: int) -> Mp4:
    tables = dict(_boxes(_child(track, b"mdia", b"minf", b"stbl")))
    if not (tables.keys() >= {b"stsd", b"stsz", b"stsc", b"stts"} and tables.keys() & {b"stco", b"co64"}):
        raise ValueError("its sample tables are missing")
    offsets, lengths = _places(tables)
    counts, steps = _entries(tables[b"stts"], 2)
    durations = _runs(counts, steps, len(lengths))
    times = np.cumsum(durations) - durations
    if b"ctts" in tables:
        counts, shifts = _entries(tables[b"ctts"], 2, ">i4")
        times += _runs(counts, shifts, len(lengths))
    delay, shown_from = _edit(_child(track, b"edts", b"elst"))
    order = np.argsort(times, kind="stable")
    shown = times[order][times[order] >= shown_from] - shown_from
    if not len(shown):
        raise ValueError("it has no frames")
    ordinals = np.empty(len(order), np.int32)
    ordinals[order] = np.arange(len(shown) - len(order), len(shown))
    is_key = np.full(len(order), b"stss" not in tables)
    if b"stss" in tables:
        is_key[_entries(tables[b"stss"], 1)[0] - 1] = True
    codec, parameters, height, width = _describe(tables[b"stsd"])
    seconds = shown * (1 / _timescale(_child(track, b"mdia", b"mdhd"))) + delay / movie_timescale
    return Mp4(file_bytes, height, width, Track(codec, parameters, ordinals, is_key), offsets, lengths, seconds)


def _places(tables: dict[bytes, memoryview]) -> tuple[Array, Array]:
    """Samples lie end to end in chunks, which have an offset each."""
    every_length, count = struct.unpack_from(">II", tables[b"stsz"], 4)
    if not 0 < count <= MAX_SAMPLES:
        raise ValueError(f"it has {count:,} frames, and 1 to {MAX_SAMPLES:,} can be read")
    lengths = np.full(count, every_length) if every_length else _entries(tables[b"stsz"], 1, start=12)[0]
    (chunks,) = _entries(tables[b"stco"], 1) if b"stco" in tables else _entries(tables[b"co64"], 1, ">u8")
    first_chunks, samples, _ = _entries(tables[b"stsc"], 3)
    per_chunk = _runs(np.diff(first_chunks, append=len(chunks) + 1), samples, len(chunks))
    before = np.cumsum(lengths) - lengths
    return before + _runs(per_chunk, chunks - before[np.cumsum(per_chunk) - per_chunk], count), lengths


def _edit(edits: memoryview) -> tuple[int, int]:
    """How long nothing is shown, in the movie's ticks, and the first time that is shown, in the track's."""
    delay = 0
    for duration, start, _ in struct.iter_unpack(">Qqi" if edits[0] else ">Iii", edits[8:]) if edits else ():
        if start >= 0:
            return delay, start
        delay += duration
    return delay, 0


def _describe(descriptions: memoryview) -> tuple[str, bytes, int, int]:
    name, entry = next(_boxes(descriptions[8:]), (b"", descriptions))
    if name not in CODECS:
        raise ValueError(f"its codec {name.decode('latin-1')!r} is none of AV1, H.264, HEVC, VP9 and MPEG-4")
    codec, box = CODECS[name]
    parameters = bytes(_child(entry[78:], box))
    if codec == "mpeg4":
        parameters = parameters[max(parameters.find(MPEG4_START), 0) :]
    width, height = struct.unpack_from(">HH", entry, 24)
    return codec, parameters, height, width


class Mp4Reader:
    """Decodes frames of MP4s that lie inside other files. Its caches are bounded, and pickle as empty."""

    def __init__(self) -> None:
        self._decoders = Decoders()
        self._indexes: LRUCache[Hashable, Mp4] = LRUCache(
            CACHED_SAMPLES, lambda each: min(len(each) + 100, CACHED_SAMPLES)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Mp4Reader, ()

    def decode_into(
        self, place: tuple[str, int, int], read_at: ReadAt, camera: Camera, frames: Iterable[int], outs: Iterable[Array]
    ) -> None:
        """Decode frames, by ordinal, of the MP4 at (file, offset, length). `read_at` reads that file."""
        file, start, length = place
        origin = f"The video at byte {start} of {file}"
        try:
            if place not in self._indexes:
                self._indexes[place] = index(lambda size, offset: read_at(size, start + offset), length)
            mp4 = self._indexes[place]
            video = Video(
                place, camera, mp4.track, lambda at: read_at(int(mp4.lengths[at]), start + int(mp4.offsets[at]))
            )
            for frame, out in sorted(zip(frames, outs, strict=True), key=lambda each: each[0]):
                if not 0 <= frame < len(mp4):
                    raise ValueError(f"frame {frame} is not among its {len(mp4)}")
                self._decoders.decode_into(video, frame, out)
        except ValueError as error:
            raise UndecodablePicture.because(origin, error) from error
