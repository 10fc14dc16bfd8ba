"""Reading stored pictures: one positioned read and one checksum each, from the warehouse or from a linked source."""

import os
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import starmap
from typing import Any, NamedTuple

import pyarrow as pa

from robomind_assets import storage
from robomind_assets.media import payloads, pictures, video
from robomind_assets.media.pool import PicturePool
from robomind_assets.media.track import Track
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import Array, Camera, Fit, FittedSize, fit_of
from robomind_assets.storage import disk

MAX_OPEN_FILES = 128
CONCURRENT_REQUESTS = 64
# One request takes neighbouring payloads along, with what lies between them.
MAX_GAP_BYTES, MAX_REQUEST_BYTES = 2**18, 2**23
NO_PICTURE = -1
REPAIR = "Run `robomind verify`, then `robomind build` to repair it from the source."


class DamagedPicture(RobomindError):
    """A stored picture is missing, altered or does not decode."""


class UndecodablePicture(DamagedPicture):
    """The bytes are those that were stored, but they are no valid picture."""

    @classmethod
    def because(cls, origin: str, error: Exception) -> UndecodablePicture:
        return cls(f"{origin}: the picture does not decode ({error}). Repair the source or exclude the episode.")


@dataclass(eq=False)  # Freezing it would triple what one costs to make.
class Clip:
    """One camera of one episode. `spans` has a row per frame: offset, length (or NO_PICTURE) and CRC-32.

    The spans of video hold packets, and `stored_track` says how they decode.
    """

    episode_key: str
    camera: Camera
    file: str
    spans: Array
    linked: bool = False
    stored_track: bytes = b""

    @cached_property
    def track(self) -> Track:
        try:
            return Track.parse(self.stored_track)
        except ValueError as error:
            raise self.damaged(0, f"{error}. {REPAIR}") from error

    @cached_property
    def identity(self) -> tuple[str, str, str]:
        """The same for every `Clip` of these pictures."""
        return self.file, self.episode_key, self.camera.key

    def __len__(self) -> int:
        return len(self.spans)

    def has_picture(self, frame: int) -> bool:
        return bool(self.spans[frame, 1] != NO_PICTURE)

    def origin(self, frame: int) -> str:
        return f"Episode {self.episode_key}, camera {self.camera.name}, frame {frame}"

    def damaged(self, frame: int, cause: str) -> DamagedPicture:
        return DamagedPicture(f"{self.origin(frame)}: {cause}")


# Gives an offset in a file, and the bytes from there on.
type Request = Future[tuple[int, bytes]]


class _Run(NamedTuple):
    """Frames of a clip that go into the pool together when the first is read. `requests` are by frame."""

    frames: list[int]
    requests: Mapping[int, Request]


class ClipReader:
    """Reads and decodes frames of clips. Its files and decoders are few, and none crosses a fork or a pickle."""

    _requests: ThreadPoolExecutor | None
    _expected: dict[tuple[Hashable, int], Request]

    def __init__(self, options: storage.Options = None, relink: Callable[[Clip], Clip] | None = None) -> None:
        """`relink` says where else to look for a linked clip that fails. The checksums decide whether it is there."""
        self._options, self._relink = options, relink
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return ClipReader, (self._options, self._relink)

    def fetch(self, frames: Sequence[tuple[Clip, int]]) -> Iterator[bytes]:
        """The stored bytes of each frame, in order. Object stores are asked for many at once."""
        self._leave_parent()
        if not _any_remote(frames):
            return starmap(self._read, frames)
        if pool := PicturePool.current():
            return (self._pooled_bytes(pool, clip, frame) for clip, frame in frames)
        requests = self._request_all(frames)
        return self._results(deque((clip, frame, requests[clip][frame]) for clip, frame in frames))

    def expect(self, frames: Sequence[tuple[Clip, int]]) -> None:
        """Ask an object store now for what decoding these frames will need, and forget what else was expected.

        With a pool in use nothing is forgotten. Each frame is kept there for as many reads as it is listed.
        """
        self._leave_parent()
        present = [(clip, frame) for clip, frame in frames if clip.has_picture(frame)]
        if pool := PicturePool.current():
            self._expect_runs(pool, present)
            return
        requests = self._request_all(
            (clip, needed)
            for clip, own in _by_clip(present).items()
            if storage.is_remote(clip.file)
            for needed in _frames_needed(clip, own)
        )
        self._expected = {(clip.identity, frame): own[frame] for clip, own in requests.items() for frame in own}

    def skip(self, frames: Iterable[tuple[Clip, int]]) -> None:
        """These expected reads will not happen."""
        if pool := PicturePool.current():
            for clip, frame in frames:
                pool.count_read((self, clip.identity, frame))

    def decoded_bytes(self, clip: Clip) -> int:
        """The size of a video's frames before they are converted."""
        self._leave_parent()
        try:
            return video.decoded_bytes(self._video(clip, {}))
        except ValueError as error:
            raise UndecodablePicture.because(clip.origin(0), error) from error

    def decode_into(self, frames: Sequence[tuple[Clip, int]], outs: Iterable[Array], fit: Fit = "stretch") -> None:
        """Decode each frame into its own (height, width, channels) array, resizing to fit."""
        pool = PicturePool.current()
        stills: list[tuple[Clip, int]] = []
        still_outs = []
        videos: dict[Clip, list[tuple[int, Array]]] = {}
        for (clip, frame), out in zip(frames, outs, strict=True):
            if not clip.camera.is_video:
                stills.append((clip, frame))
                still_outs.append(out)
            elif not (pool and self._from_pool(pool, clip, frame, out, fit)):
                videos.setdefault(clip, []).append((range(len(clip))[frame], out))
        # Decoding overlaps the wait for an object store. A disk is read first, which keeps the CPU's caches warm.
        fetched = self.fetch(stills) if _any_remote(stills) else list(self.fetch(stills))
        for (clip, frame), data, out in zip(stills, fetched, still_outs, strict=True):
            try:
                pictures.decode_into(data, clip.camera, out, fit)
            except ValueError as error:
                raise UndecodablePicture.because(clip.origin(frame), error) from error
        if videos:
            self._decode_videos(videos, fit)

    def decode(self, clip: Clip, frames: Iterable[int], size: FittedSize | None = None) -> Array:
        """Frames of one clip as a (frames, height, width, channels) array."""
        wanted = [(clip, frame) for frame in frames]
        out = pictures.empty(clip.camera, len(wanted), size=size[:2] if size else None)
        self.decode_into(wanted, out, fit_of(size) if size else "stretch")
        return out

    def _decode_videos(self, wanted: dict[Clip, list[tuple[int, Array]]], fit: Fit) -> None:
        # An object store is asked for a batch's packets at once. A lone frame may need none but its own.
        ahead = [
            (clip, frame)
            for clip, frames in wanted.items()
            if storage.is_remote(clip.file) and (self._expected or len(wanted) + len(frames) > 2)
            for frame in video.frames_needed(clip.track, (frame for frame, _ in frames))
        ]
        requests = self._request_all(ahead)
        for clip, frames in wanted.items():
            source = self._video(clip, requests.get(clip, {}))
            for frame, out in sorted(frames, key=lambda pair: pair[0]):
                try:
                    self._decoders.decode_into(source, frame, out, fit)
                except ValueError as error:
                    raise UndecodablePicture.because(clip.origin(frame), error) from error

    def _video(self, clip: Clip, requests: Mapping[int, Request]) -> video.Video:
        def read(frame: int) -> bytes:
            return self._result(clip, frame, requests.get(frame))

        if clip.track.selection:
            read = lru_cache(1)(read)  # A payload may hold the next packet too.
        identity = clip.file, int(clip.spans[0, 0]), len(clip)
        return video.Video(identity, clip.camera, clip.track, lambda position: read(clip.track.ordinals.item(position)))

    def _expect_runs(self, pool: PicturePool, frames: Sequence[tuple[Clip, int]]) -> None:
        for clip, own in _by_clip(frames).items():
            is_remote = storage.is_remote(clip.file)
            if not (is_remote or clip.camera.is_video):
                continue
            new = sorted(frame for frame in own if pool.expect((self, clip.identity, frame)))
            run = _Run(new, self._request(clip, _frames_needed(clip, new), together=True) if is_remote else {})
            for frame in new:
                pool.put((self, clip.identity, frame), run, clip.spans.item(frame, 1))

    def _from_pool(self, pool: PicturePool, clip: Clip, frame: int, out: Array, fit: Fit) -> bool:
        """False if the pool has had to let the frame go."""
        key = self, clip.identity, frame
        if isinstance(held := pool.get(key), _Run):
            self._decode_run(pool, clip, held, out, fit)
            held = pool.get(key)
        if held is None:
            return False
        pool.count_read(key)
        if not isinstance(held, video.Decoded):
            out[...] = held
            return True
        try:
            held.convert(held.frame, out, fit)
        except ValueError as error:
            raise UndecodablePicture.because(clip.origin(frame), error) from error
        return True

    def _decode_run(self, pool: PicturePool, clip: Clip, run: _Run, like: Array, fit: Fit) -> None:
        frames = [frame for frame in run.frames if pool.get((self, clip.identity, frame)) is run]
        decoded: list[video.Decoded | Array] = []
        try:
            decoded += pool.decoders.decode_run(self._video(clip, run.requests), frames, like, fit)
        except ValueError as error:
            failed = frames[min(len(decoded), len(frames) - 1)]
            raise UndecodablePicture.because(clip.origin(failed), error) from error
        for frame, picture in zip(frames, decoded, strict=True):
            pool.put((self, clip.identity, frame), picture, picture.nbytes)

    def _pooled_bytes(self, pool: PicturePool, clip: Clip, frame: int) -> bytes:
        key = self, clip.identity, frame
        if isinstance(run := pool.get(key), _Run):
            for own in run.frames:
                data = self._result(clip, own, run.requests[own])
                pool.put((self, clip.identity, own), data, len(data))
        held: bytes | None = pool.get(key)
        pool.count_read(key)
        return held or self._read(clip, frame)

    def _request_all(self, frames: Iterable[tuple[Clip, int]]) -> dict[Clip, dict[int, Request]]:
        return {clip: self._request(clip, own, clip.camera.is_video) for clip, own in _by_clip(frames).items()}

    def _request(self, clip: Clip, frames: Sequence[int], together: bool) -> dict[int, Request]:
        """A request for each frame that has none yet. With `together`, frames that lie near each other share one."""
        self._requests = self._requests or ThreadPoolExecutor(CONCURRENT_REQUESTS)
        requests = {frame: made for frame in frames if (made := self._expected.pop((clip.identity, frame), None))}
        new = [frame for frame in dict.fromkeys(frames) if frame not in requests]
        for stretch in _stretches(clip, new) if together else ([frame] for frame in new):
            requests |= dict.fromkeys(stretch, self._requests.submit(self._read_stretch, clip, stretch[0], stretch[-1]))
        return requests

    def _results(self, requests: deque[tuple[Clip, int, Request]]) -> Iterator[bytes]:
        try:
            while requests:
                yield self._result(*requests.popleft())
        finally:
            for _, _, request in requests:
                request.cancel()

    def _result(self, clip: Clip, frame: int, request: Request | None) -> bytes:
        """A frame that fails is read on its own, which tells what is wrong with it."""
        if request and not request.cancelled():
            (start, whole), (offset, length, checksum) = request.result(), clip.spans[frame].tolist()
            data = whole[offset - start : offset - start + length]
            if len(data) == length and payloads.checksum(data) == checksum:
                return data
        return self._read(clip, frame)

    def _read_stretch(self, clip: Clip, first: int, last: int) -> tuple[int, bytes]:
        """Checksums are left to the reader: each gives up the interpreter's lock, which costs two thread switches."""
        start = clip.spans.item(first, 0)
        if first == last:
            return start, self._read(clip, first)
        length = clip.spans.item(last, 0) + clip.spans.item(last, 1) - start
        with suppress(OSError, pa.ArrowInvalid):
            return start, self._read_range(clip, start, length)
        with suppress(OSError, pa.ArrowInvalid):
            if clip.linked and self._relink:
                return start, self._read_range(self._relink(clip), start, length)
        return start, b""

    def _leave_parent(self) -> None:
        if self._pid != os.getpid():
            self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        # An evicted file closes when the last read that holds it ends.
        self._open = lru_cache(MAX_OPEN_FILES)(disk.OpenFile)
        self._requests = None
        self._expected = {}
        self._decoders = video.Decoders()

    def _read(self, clip: Clip, frame: int) -> bytes:
        try:
            return self._read_checked(clip, frame)
        except DamagedPicture:
            if not (clip.linked and self._relink) or (moved := self._relink(clip)).file == clip.file:
                raise
        return self._read_checked(moved, frame)

    def _read_checked(self, clip: Clip, frame: int) -> bytes:
        offset, length, checksum = clip.spans[frame].tolist()
        if length == NO_PICTURE:
            raise clip.damaged(frame, "no picture was recorded.")
        try:
            data = self._read_range(clip, offset, length)
        except (OSError, pa.ArrowInvalid) as error:
            raise clip.damaged(frame, f"{clip.file} cannot be read ({error}). {_remedy(clip)}") from error
        if len(data) != length or payloads.checksum(data) != checksum:
            self._open.cache_clear()  # The file may be put right before the next read.
            raise clip.damaged(frame, f"{clip.file} has changed since it was stored. {_remedy(clip)}")
        return data

    def _read_range(self, clip: Clip, offset: int, length: int) -> bytes:
        if storage.is_remote(clip.file):
            return storage.read_range(clip.file, offset, length, self._options if clip.linked else None)
        return self._open(clip.file).read_at(length, offset)


def _by_clip(frames: Iterable[tuple[Clip, int]]) -> dict[Clip, list[int]]:
    by_clip: dict[Clip, list[int]] = {}
    for clip, frame in frames:
        by_clip.setdefault(clip, []).append(frame)
    return by_clip


def _frames_needed(clip: Clip, frames: list[int]) -> list[int]:
    return video.frames_needed(clip.track, frames) if clip.camera.is_video else frames


def _stretches(clip: Clip, frames: list[int]) -> list[list[int]]:
    """The frames in the order of their file, cut wherever another request is better than reading on."""
    stretches: list[list[int]] = []
    start = stop = 0
    for (offset, length), frame in sorted(zip(clip.spans[frames, :2].tolist(), frames, strict=True)):
        if not stretches or offset - stop > MAX_GAP_BYTES or offset + length - start > MAX_REQUEST_BYTES:
            stretches.append([])
            start = offset
        stretches[-1].append(frame)
        stop = offset + length
    return stretches


def _any_remote(frames: Sequence[tuple[Clip, int]]) -> bool:
    return any(map(storage.is_remote, {clip.file for clip, _ in frames}))


def _remedy(clip: Clip) -> str:
    if clip.linked:
        return "This dataset links to its source files: restore the file, or run `robomind build --data NEW_FOLDER`."
    return REPAIR
