"""Reading stored pictures: one positioned read and one checksum each, from the warehouse or from a linked source."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import starmap
from typing import Any

import pyarrow as pa

from robomind_assets import storage
from robomind_assets.media import payloads, pictures, video
from robomind_assets.media.track import Track
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import Array, Camera, Fit, FittedSize, fit_of
from robomind_assets.storage import disk

MAX_OPEN_FILES = 128
CONCURRENT_REQUESTS = 64
NO_PICTURE = -1
REPAIR = "Run `robomind verify`, then `robomind build` to repair it from the source."


class DamagedPicture(RobomindError):
    """A stored picture is missing, altered or does not decode."""


class UndecodablePicture(DamagedPicture):
    """The bytes are those that were stored, but they are no valid picture."""

    @classmethod
    def because(cls, origin: str, error: Exception) -> "UndecodablePicture":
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

    def __len__(self) -> int:
        return len(self.spans)

    def has_picture(self, frame: int) -> bool:
        return bool(self.spans[frame, 1] != NO_PICTURE)

    def origin(self, frame: int) -> str:
        return f"Episode {self.episode_key}, camera {self.camera.name}, frame {frame}"

    def damaged(self, frame: int, cause: str) -> DamagedPicture:
        return DamagedPicture(f"{self.origin(frame)}: {cause}")


class ClipReader:
    """Reads and decodes frames of clips. Its files and decoders are few, and none crosses a fork or a pickle."""

    _requests: ThreadPoolExecutor | None
    _expected: dict[tuple[str, int], Future[bytes]]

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
        return _results(deque(starmap(self._request, frames)))

    def expect(self, frames: Sequence[tuple[Clip, int]]) -> None:
        """Ask an object store now for what decoding these frames will need, and forget what else was expected."""
        self._leave_parent()
        needed = {
            _place(clip, each): (clip, each)
            for clip, frame in frames
            if storage.is_remote(clip.file) and clip.has_picture(frame)
            for each in (video.frames_needed(clip.track, [frame]) if clip.camera.is_video else [frame])
        }
        self._expected = {place: self._request(*each) for place, each in needed.items()}

    def decode_into(self, frames: Sequence[tuple[Clip, int]], outs: Iterable[Array], fit: Fit = "stretch") -> None:
        """Decode each frame into its own (height, width, channels) array, resizing to fit."""
        stills: list[tuple[Clip, int]] = []
        still_outs = []
        videos: dict[Clip, list[tuple[int, Array]]] = {}
        for (clip, frame), out in zip(frames, outs, strict=True):
            if clip.camera.is_video:
                videos.setdefault(clip, []).append((range(len(clip))[frame], out))
            else:
                stills.append((clip, frame))
                still_outs.append(out)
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
        fetched = dict(zip(ahead, self.fetch(ahead), strict=True))
        for clip, frames in wanted.items():

            def payload(position: int, clip: Clip = clip) -> bytes:
                frame = int(clip.track.ordinals[position])
                data = fetched.get((clip, frame)) or self._read(clip, frame)
                if clip.track.selection:
                    fetched[clip, frame] = data  # It may hold the next packet too.
                return data

            source = video.Video((clip.file, int(clip.spans[0, 0]), len(clip)), clip.camera, clip.track, payload)
            for frame, out in sorted(frames, key=lambda each: each[0]):
                try:
                    self._decoders.decode_into(source, frame, out, fit)
                except ValueError as error:
                    raise UndecodablePicture.because(clip.origin(frame), error) from error

    def _request(self, clip: Clip, frame: int) -> Future[bytes]:
        self._requests = self._requests or ThreadPoolExecutor(CONCURRENT_REQUESTS)
        return self._expected.pop(_place(clip, frame), None) or self._requests.submit(self._read, clip, frame)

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
            if storage.is_remote(clip.file):
                data = storage.read_range(clip.file, offset, length, self._options if clip.linked else None)
            else:
                data = self._open(clip.file).read_at(length, offset)
        except (OSError, pa.ArrowInvalid) as error:
            raise clip.damaged(frame, f"{clip.file} cannot be read ({error}). {_remedy(clip)}") from error
        if len(data) != length or payloads.checksum(data) != checksum:
            self._open.cache_clear()  # The file may be put right before the next read.
            raise clip.damaged(frame, f"{clip.file} has changed since it was stored. {_remedy(clip)}")
        return data


def _place(clip: Clip, frame: int) -> tuple[str, int]:
    return clip.file, clip.spans.item(frame, 0)


def _results(requests: deque[Future[bytes]]) -> Iterator[bytes]:
    try:
        while requests:
            yield requests.popleft().result()
    finally:
        for request in requests:
            request.cancel()


def _any_remote(frames: Sequence[tuple[Clip, int]]) -> bool:
    return any(map(storage.is_remote, {clip.file for clip, _ in frames}))


def _remedy(clip: Clip) -> str:
    if clip.linked:
        return "This dataset links to its source files: restore the file, or run `robomind build --data NEW_FOLDER`."
    return REPAIR
