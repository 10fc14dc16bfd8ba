"""A release as a `FrameStore`: arrays are gathered from the mapped cache, pictures read where they are stored."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow.compute as pc

from robomind_assets import storage
from robomind_assets.dataset.columns import Columns
from robomind_assets.dataset.instructions import InstructionDraw
from robomind_assets.dataset.options import one_of
from robomind_assets.dataset.segments import Segments
from robomind_assets.dataset.store import Allocate, Destinations, Pixels, Read
from robomind_assets.lake.columns import Size, size_name
from robomind_assets.lake.read import index
from robomind_assets.lake.read.release import Release
from robomind_assets.media import pictures
from robomind_assets.media.clips import NO_PICTURE, Clip, ClipReader
from robomind_assets.media.pool import PicturePool
from robomind_assets.model.layout import ACTION, STATE, Array, Fit, Signal, fitted
from robomind_assets.model.records import Step

if TYPE_CHECKING:
    from robomind_assets.dataset.encoded import EncodedPictures

CACHED_CLIPS = 1024


class ReleaseStore:
    """Rows number the release's stored frames, in episode order. It pickles to a few names.

    Pictures come at `image_size`, or else at their camera's entry in `sizes`, or else at its usual size.
    Without a `fit` they are stretched to an `image_size`, and padded to any other.
    """

    def __init__(
        self,
        release: Release,
        options: storage.Options = None,
        image_size: Size | None = None,
        encoded: bool = False,
        mask_missing: bool = False,
        fit: Fit | None = None,
        sizes: Mapping[str, Size] | None = None,
        instruction_seed: int | None = None,
    ) -> None:
        self._arguments = release, options, image_size, encoded, mask_missing, fit, sizes, instruction_seed
        self._instruction_seed = instruction_seed
        self.release, self._image_size, self.encoded, self.mask_missing = release, image_size, encoded, mask_missing
        self.fit: Fit = fit or ("stretch" if image_size else "pad")
        one_of("fit", self.fit, ("stretch", "pad", "crop"))
        self._sizes, self._rendition = sizes or {}, fitted(image_size, self.fit) if image_size else None
        self._reader = ClipReader(options, release.relinked)
        self._clip = lru_cache(CACHED_CLIPS)(release.clip)
        self._decoded_bytes: dict[object, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ReleaseStore, self._arguments

    @cached_property
    def columns(self) -> Columns:
        return Columns(self.release)

    @cached_property
    def segments(self) -> Segments:
        return Segments.of_table(self.release.episodes)

    @cached_property
    def _draw(self) -> InstructionDraw | None:
        return (
            None if self._instruction_seed is None else InstructionDraw(self.release.episodes, self._instruction_seed)
        )

    def size(self, key: str) -> Size:
        return self._image_size or self._sizes.get(key) or self.columns.cameras[key].size

    def prepare(self, keys: Iterable[str]) -> None:
        """Build and map the cache for these columns now, so that no worker has to."""
        keys = list(keys)
        if ACTION in keys and len(self.segments.held):
            keys.append(STATE)
        for column in self.release.cached(column for key in keys for column in self._indexed(key)):
            if isinstance(column, index.Pictures):
                self.release.pictures(column.key, column.rendition)
        for key in set(keys) - self.columns.cameras.keys():
            self.values(key, np.zeros(0, np.int64))

    def _indexed(self, key: str) -> Iterator[index.Column]:
        if key in self.columns.canonical:
            yield index.Canonical(key, len(self.columns.canonical[key]))
        elif key in self.columns.signals:
            yield index.SourceSignal(self.columns.signals[key])
        elif key in self.columns.cameras:
            rendered = self._has_rendition & (self.columns.cameras[key].kind == "colour")
            if rendered.any():
                yield index.Pictures(self.release.warehouse, key, self._rendition)
            if not rendered.all():
                yield index.Pictures(self.release.warehouse, key, None)

    def read(self, rows: Mapping[str, Array], allocate: Allocate, into: Destinations | None = None) -> Read:
        """The cameras of `into` are decoded there, and are not returned."""
        read: Read = {}
        frames: list[tuple[Clip, int]] = []
        outs: list[Array] = []
        repeats: list[tuple[Array, Array]] = []
        repeated: list[tuple[Clip, int]] = []
        for key, wanted in rows.items():
            if key not in self.columns.cameras:
                read[key] = self.values(key, wanted)
                continue
            located = self._pictures(key, wanted.ravel())
            missing = [self.mask_missing and not clip.has_picture(frame) for clip, frame in located]
            if self.mask_missing:
                read[f"{key}_is_missing"] = np.array(missing, bool).reshape(wanted.shape)
            if self.encoded and key not in self._read_from_video:
                read[key] = self._fetch(located, missing, wanted.shape, self.size(key))
                continue
            one = pictures.empty(self.columns.cameras[key], 0, size=self.size(key))
            if into and key in into:
                places = [out for sample in into[key] for out in sample.reshape(-1, *one.shape[1:])]
            else:
                batch = allocate((*wanted.shape, *one.shape[1:]), one.dtype)
                read[key], places = Pixels(batch), list(batch.reshape(-1, *one.shape[1:]))
            first: dict[int, Array] = {}
            for row, frame, absent, out in zip(wanted.ravel().tolist(), located, missing, places, strict=True):
                if absent:
                    out[...] = 0
                elif row in first:
                    repeats.append((out, first[row]))
                    repeated.append(frame)
                else:
                    first[row] = out
                    frames.append(frame)
                    outs.append(out)
        self._reader.skip(repeated)
        self._reader.decode_into(frames, outs, self.fit)
        for out, decoded in repeats:
            out[...] = decoded
        return read

    @cached_property
    def is_remote(self) -> bool:
        """Whether any picture is in an object store."""
        linked = pc.match_substring(self.release.episodes["linked_path"], "://")
        return storage.is_remote(self.release.warehouse) or bool(pc.any(linked).as_py())

    @property
    def reads_ahead(self) -> bool:
        """Whether `expect` is of any use now."""
        return self.is_remote or PicturePool.current() is not None

    def reads_video(self, key: str) -> Array:
        """Whether each episode's pictures of this camera come from video."""
        layouts, which = self.release.layouts
        is_video = np.array([bool((camera := layout.camera(key)) and camera.is_video) for layout in layouts])
        return np.asarray(is_video[which] & ~(self._has_rendition & (self.columns.cameras[key].kind == "colour")))

    def pooled_bytes(self, key: str, row: int) -> int:
        """What a picture takes in a `PicturePool`. One that is no video is there as stored, if at all."""
        ((clip, frame),) = self._pictures(key, np.array([row]))
        if not clip.camera.is_video:
            return max(0, clip.spans.item(frame, 1))
        if (kind := (clip.camera, clip.track.codec, clip.track.parameters)) not in self._decoded_bytes:
            self._decoded_bytes[kind] = self._reader.decoded_bytes(clip)
        return min(self._decoded_bytes[kind], pictures.empty(clip.camera, size=self.size(key)).nbytes)

    def expect(self, rows: Mapping[str, Array]) -> None:
        """These rows will be read next."""
        by_camera = (
            self._pictures(key, numbers.ravel()) for key, numbers in rows.items() if key in self.columns.cameras
        )
        self._reader.expect([frame for frames in by_camera for frame in frames])

    def _locate(self, rows: Array) -> tuple[Array, Array]:
        """The episode position and frame of each row."""
        positions = self.release.starts.searchsorted(rows, "right") - 1
        return positions, rows - self.release.starts[positions]

    @cached_property
    def _has_rendition(self) -> Array:
        sizes, has = self.release.episodes["renditions"], np.zeros(len(self.release.episodes), bool)
        if self._rendition:
            same = pc.equal(pc.list_flatten(sizes), size_name(self._rendition))
            has[pc.list_parent_indices(sizes).filter(same).to_numpy()] = True
        return has

    @cached_property
    def _read_from_video(self) -> set[str]:
        """These cameras are decoded here even for `encoded` samples, since a packet is of no use on its own."""
        layouts, which = self.release.layouts
        originals = set(which[~self._has_rendition].tolist())
        return {
            camera.key
            for number, layout in enumerate(layouts)
            for camera in layout.cameras
            if camera.is_video and (number in originals or camera.kind == "depth")
        }

    def _pictures(self, key: str, rows: Array) -> list[tuple[Clip, int]]:
        """The clip and frame of each row: of the rendition where that has the picture, else of the original."""
        positions, frames = self._locate(rows)
        rendered = self._has_rendition[positions] & (self.columns.cameras[key].kind == "colour")
        if rendered.any():
            rendered &= self.release.pictures(key, self._rendition).spans[rows, 1] != NO_PICTURE
        return [
            (self._clip(position, key, self._rendition if resized else None), frame)
            for position, frame, resized in zip(positions.tolist(), frames.tolist(), rendered.tolist(), strict=True)
        ]

    def _fetch(
        self, located: list[tuple[Clip, int]], missing: list[bool], shape: tuple[int, ...], size: Size
    ) -> EncodedPictures:
        from robomind_assets.dataset.encoded import Encoded, EncodedPictures

        distinct = list(dict.fromkeys(picture for picture, absent in zip(located, missing, strict=True) if not absent))
        self._reader.skip((Counter(located) - Counter(distinct)).elements() if len(distinct) < len(located) else ())
        data = dict(zip(distinct, self._reader.fetch(distinct), strict=True))
        each = [Encoded(data.get((clip, frame)), clip.camera, clip.origin(frame)) for clip, frame in located]
        return EncodedPictures(each, shape, size, self.fit)

    def values(self, key: str, rows: Array) -> Array:
        """Any column but a camera."""
        if key in self.columns.canonical:
            return self.segments.canonical(key, rows, self.release.canonical)
        if key in self.columns.signals:
            signal = self.columns.signals[key]
            return self.release.signal(signal).take(self._locate(rows)[0] if signal.per_episode else rows, axis=0)
        if key == "task":
            begins, texts = self.release.tasks
            tasks = np.asarray(texts[begins.searchsorted(rows, "right") - 1])
            return self._draw(tasks, *self._locate(rows)) if self._draw else tasks
        positions, frames = self._locate(rows)
        if key == "frame_index":
            return frames
        if key == "timestamp":
            return self._timestamps(rows, positions, frames)
        if key == "episode_key":
            return np.asarray(self.release.episodes[key].take(positions.ravel()).to_numpy().reshape(rows.shape))
        if key == "subtask":
            steps = self.release.episodes["steps"].take(positions.ravel()).to_pylist()
            return np.array(list(map(subtask_at, steps, frames.ravel(), strict=True)), object).reshape(rows.shape)
        return np.asarray(self._by_episode[key][positions])

    @cached_property
    def _by_episode(self) -> dict[str, Any]:
        return {key: self.release.episodes[key].to_numpy() for key in ("episode_index", "fps")}

    def _timestamps(self, rows: Array, positions: Array, frames: Array) -> Array:
        """Seconds since the episode began: by its clock where it has one, else by its rate."""
        seconds = frames / self._by_episode["fps"][positions]
        layouts, which = self.release.layouts
        for number, layout in enumerate(layouts):
            if layout.clock and (signal := layout.signal(layout.clock.signal)):
                ticks = self.release.signal(Signal(name=signal.name, dtype="float64", shape=signal.shape)).ravel()
                timed = (ticks[rows] - ticks[rows - frames]) * layout.clock.seconds_per_tick
                seconds = np.where(which[positions] == number, timed, seconds)
        return np.asarray(seconds, np.float32)


def subtask_at(steps: list[Step], frame: int) -> str:
    """The step that covers a frame, or "". Of overlapping steps the later one wins; a reversed one covers nothing."""
    covering = (step for step in reversed(steps) if step["start_frame"] <= frame <= step["end_frame"])
    step = max(covering, key=lambda candidate: candidate["start_frame"], default=None)
    return step["description"] if step else ""
