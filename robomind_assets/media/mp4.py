"""Where an MP4's frames lie, read from its sample tables alone. A demuxer would read the whole file to say as much."""

import struct
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from cachetools import LRUCache

from robomind_assets.media.clips import UndecodablePicture
from robomind_assets.media.track import UNSPECIFIED, Display, Track
from robomind_assets.media.video import Decoders, Video
from robomind_assets.model.layout import Array, Camera

type ReadAt = Callable[[int, int], bytes]  # (length, offset), like `pyarrow.NativeFile.read_at`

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
CACHED_SAMPLES = 2_000_000
NORMAL_SPEED = 0x10000
# Matrices 0 and 3 are the identity and a reserved value, which cameras write when they mean nothing.
COLOUR_MATRICES = (1, 4, 5, 6, 7, 9)
REMUX = "Rewrite it with `ffmpeg -i IN.mp4 -c copy OUT.mp4`."
REENCODE = "Encode it again with `ffmpeg -i IN.mp4 -c:v libx264 -g 2 OUT.mp4`."


class UnsupportedMp4(ValueError):
    """The file may be sound, but it uses something that is not read. The message ends with a remedy."""


@dataclass(frozen=True, eq=False)
class Mp4:
    """`offsets` and `lengths` are by packet. `seconds` and `ordinals` are by frame, without those an edit list hides.

    `ordinals` are the frames' numbers in `track`. The size is that of the upright picture.
    """

    file_bytes: int
    height: int
    width: int
    track: Track
    offsets: Array
    lengths: Array
    seconds: Array
    ordinals: Array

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
        positions = self.track.positions(self.ordinals[first : first + count])
        return np.column_stack([self.offsets[positions], self.lengths[positions]])


def index(read_at: ReadAt, length: int) -> Mp4:
    """Index the first video track of a file of this length. Raises ValueError if it has none that can be read."""
    try:
        movie = _movie(read_at, length)
        if _child(movie, b"mvex"):
            raise UnsupportedMp4(f"it is a fragmented MP4. {REMUX}")
        for name, track in _boxes(movie):
            if name == b"trak" and bytes(_child(track, b"mdia", b"hdlr")[8:12]) == b"vide":
                return _index_track(track, _child(movie, b"mvhd"), length)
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


def _index_track(track: memoryview, movie_header: memoryview, file_bytes: int) -> Mp4:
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
    order = np.argsort(times, kind="stable")
    timescale = _timescale(_child(track, b"mdia", b"mdhd"))
    edits = list(_edits(_child(track, b"edts", b"elst"), _timescale(movie_header), timescale))
    shown, seconds = _shown(times[order], edits, timescale, last_is_instant=durations[-1] == 0)
    ordinals = np.empty(len(order), np.int32)
    ordinals[order] = np.arange(len(order)) - shown[0]
    is_key = np.full(len(order), b"stss" not in tables)
    if b"stss" in tables:
        is_key[_entries(tables[b"stss"], 1)[0] - 1] = True
    codec, parameters, size, entry = _describe(tables[b"stsd"])
    display = Display(*_orientation(_child(track, b"tkhd"), movie_header), *_colour(entry))
    height, width = size[::-1] if display.transposed else size
    packets = Track(codec, parameters, ordinals, is_key, display=display)
    return Mp4(file_bytes, height, width, packets, offsets, lengths, seconds, shown - shown[0])


def _places(tables: dict[bytes, memoryview]) -> tuple[Array, Array]:
    """Samples lie end to end in chunks, which have an offset each."""
    every_length, count = struct.unpack_from(">II", tables[b"stsz"], 4)
    if not count:
        raise ValueError("it has no frames")
    if count > MAX_SAMPLES:
        raise UnsupportedMp4(f"it has {count:,} frames, past the limit of {MAX_SAMPLES:,}. Split it.")
    lengths = np.full(count, every_length) if every_length else _entries(tables[b"stsz"], 1, start=12)[0]
    (chunks,) = _entries(tables[b"stco"], 1) if b"stco" in tables else _entries(tables[b"co64"], 1, ">u8")
    first_chunks, samples, _ = _entries(tables[b"stsc"], 3)
    per_chunk = _runs(np.diff(first_chunks, append=len(chunks) + 1), samples, len(chunks))
    before = np.cumsum(lengths) - lengths
    return before + _runs(per_chunk, chunks - before[np.cumsum(per_chunk) - per_chunk], count), lengths


def _edits(box: memoryview, movie_timescale: int, timescale: int) -> Iterator[tuple[float, int, float]]:
    """Each part that is shown: at which second, and from and until which of the track's ticks."""
    elapsed = 0
    for duration, start, speed in struct.iter_unpack(">Qqi" if box[0] else ">Iii", box[8:]) if box else ():
        if start >= 0:
            if speed != NORMAL_SPEED:
                raise UnsupportedMp4(f"its edit list changes the speed. {REENCODE}")
            length = round(duration * timescale / movie_timescale) if duration else np.inf
            yield elapsed / movie_timescale, start, start + length
        elapsed += duration


def _shown(
    times: Array, edits: list[tuple[float, int, float]], timescale: int, last_is_instant: bool
) -> tuple[Array, Array]:
    """Which of these sorted times are shown, and at which second."""
    frames, seconds, earliest = [], [], 0
    for second, start, end in edits or [(0, 0, np.inf)]:
        first, stop = times.searchsorted([start, end])
        # A muxer that is not told how long the last frame lasts ends the edit at its start.
        stop += last_is_instant and stop == len(times) - 1 and times[-1] <= end + timescale / 1000
        if first < earliest:
            raise UnsupportedMp4(f"its edit list repeats or reorders frames. {REENCODE}")
        frames.append(np.arange(first, stop))
        seconds.append((times[first:stop] - start) * (1 / timescale) + second)
        earliest = int(stop)
    if not sum(map(len, frames)):
        raise ValueError("it has no frames")
    return np.concatenate(frames), np.concatenate(seconds)


def _orientation(track_header: memoryview, movie_header: memoryview) -> tuple[bool, bool, bool]:
    """The first three fields of a `Display`, from the matrices that take a pixel's (x, y) to the screen."""

    def matrix(header: memoryview, offset: int) -> Array:
        return np.array(struct.unpack_from(">9i", header, offset + 12 * bool(header[0])), float).reshape(3, 3)[:2, :2]

    (x_to_x, x_to_y), (y_to_x, y_to_y) = (matrix(track_header, 40) @ matrix(movie_header, 36)).tolist()
    if (x_to_x or y_to_y) and (x_to_y or y_to_x):
        raise UnsupportedMp4(f"it is rotated by something other than quarter turns. {REENCODE}")
    return bool(x_to_y or y_to_x), x_to_y + y_to_y < 0, x_to_x + y_to_x < 0


def _colour(entry: memoryview) -> tuple[int, bool]:
    """The colour matrix and whether the range is full. QuickTime's `nclc` has no range."""
    for name, box in _boxes(entry):
        if name == b"colr" and (kind := bytes(box[:4])) in (b"nclx", b"nclc"):
            (matrix,) = struct.unpack_from(">H", box, 8)
            return matrix if matrix in COLOUR_MATRICES else UNSPECIFIED, kind == b"nclx" and box[10] >= 0x80
    return UNSPECIFIED, False


def _describe(descriptions: memoryview) -> tuple[str, bytes, tuple[int, int], memoryview]:
    """The codec, its parameters, the coded size, and the boxes of the sample entry."""
    name, entry = next(_boxes(descriptions[8:]), (b"", descriptions))
    if name not in CODECS:
        raise UnsupportedMp4(
            f"its codec {name.decode('latin-1')!r} is none of AV1, H.264, HEVC, VP9 and MPEG-4. {REENCODE}"
        )
    codec, box = CODECS[name]
    parameters = bytes(_child(entry[78:], box))
    if codec == "mpeg4":
        parameters = parameters[max(parameters.find(MPEG4_START), 0) :]
    width, height = struct.unpack_from(">HH", entry, 24)
    return codec, parameters, (height, width), entry[78:]


class Mp4Reader:
    """Decodes frames of MP4s that lie inside other files. Its caches are bounded, and pickle as empty."""

    def __init__(self) -> None:
        self._decoders = Decoders()
        self._indexes: LRUCache[Hashable, Mp4] = LRUCache(
            CACHED_SAMPLES, lambda samples: min(len(samples) + 100, CACHED_SAMPLES)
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
            for frame, out in sorted(zip(frames, outs, strict=True), key=lambda pair: pair[0]):
                if not 0 <= frame < len(mp4):
                    raise ValueError(f"frame {frame} is not among its {len(mp4)}")
                self._decoders.decode_into(video, int(mp4.ordinals[frame]), out)
        except ValueError as error:
            raise UndecodablePicture.because(origin, error) from error
