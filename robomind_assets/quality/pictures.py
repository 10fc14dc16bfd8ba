"""Measuring one episode's colour pictures. Stored lengths and checksums say where to look; few are decoded."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import cv2
import numpy as np

from robomind_assets.media.clips import NO_PICTURE, Clip, ClipReader, UndecodablePicture
from robomind_assets.model.layout import Array
from robomind_assets.model.records import Span
from robomind_assets.quality.measurements import MAX_SPANS, make_span, pictures_digest, repeats, runs
from robomind_assets.quality.originals import Originals
from robomind_assets.settings.quality import Quality

THRESHOLDS = {"decode_all", "black_level"}

SHRINK = 8
UNSEEN, GOOD, BLACK, UNDECODABLE = range(4)
FAULTS = {BLACK: "black_picture", UNDECODABLE: "undecodable_picture"}
# Pictures under this part of the camera's usual length have lost much of their detail.
SHORT_SHARE = 0.6
# Among black pictures, up to STRIDE are skipped at a time if their lengths differ by a tenth and a header at most.
STRIDE, SIMILAR_RATIO, HEADER_BYTES = 16, 1.1, 32
# A packet of differences that is this part of a keyframe's length holds a whole new picture.
NEW_PICTURE_SHARE = 0.3
# Packets do not keep one length for this many frames by chance.
MIN_EQUAL_PACKETS = 8
# In levels out of 255: how far coding moves a pixel of one picture from the same keyframe, and from another.
ROUNDING, CODING_NOISE = 1, 16


def measure_pictures(
    reader: ClipReader, clips: Sequence[Clip], limits: Quality, originals: Originals | None = None
) -> dict[str, Any]:
    """The picture columns of a `Measurement`. Raises DamagedPicture if the stored bytes cannot be had."""
    spans: list[Span] = []
    for clip in clips:
        if originals and clip.camera.original:
            spans += _spans_of_originals(reader, clip, limits, originals)
        else:
            spans += (_VideoCheck if clip.camera.is_video else _PictureCheck)(reader, clip, limits).spans()
    digest = originals.digest if originals else pictures_digest([clip.spans for clip in clips])
    return {"picture_spans": spans, "pictures_digest": digest}


def _spans_of_originals(reader: ClipReader, clip: Clip, limits: Quality, originals: Originals) -> Iterator[Span]:
    """Only a new `black_level` needs the video, which keeps a picture's brightness."""
    key = clip.camera.key
    if originals.black_level == limits.black_level:
        for black in (stretch for stretch in originals.black if stretch.camera == key):
            yield make_span(FAULTS[BLACK], key, black.start, black.end, black.brightness)
    else:
        yield from (span for span in _VideoCheck(reader, clip, limits).spans() if span["kind"] == FAULTS[BLACK])
    for frozen in originals.frozen:
        if frozen.camera == key and frozen.brightness >= limits.black_level:
            yield make_span("frozen_picture", key, frozen.start, frozen.end)


class _PictureCheck:
    """Finds the faults of one clip, and remembers the frames that it has decoded."""

    def __init__(self, reader: ClipReader, clip: Clip, limits: Quality) -> None:
        self._reader, self._clip, self._limits = reader, clip, limits
        self._size = -(-clip.camera.height // SHRINK), -(-clip.camera.width // SHRINK)
        self._lengths = clip.spans[:, 1]
        self._verdicts = np.where(self._lengths == NO_PICTURE, UNDECODABLE, UNSEEN)
        self._brightness = np.zeros(len(clip))
        self._seen: dict[Hashable, tuple[int, float]] = {}

    def spans(self) -> Iterator[Span]:
        key = self._clip.camera.key
        for frame in range(len(self._clip)) if self._limits.decode_all else ():
            self._verdict(frame)
        frozen = repeats(self._same_as_next())
        if not self._limits.decode_all:
            self._sample([start for start, _ in frozen])
        for verdict, kind in FAULTS.items():
            for start, end in runs(self._verdicts == verdict):
                yield make_span(kind, key, start, end, self._brightness[start : end + 1].max())
        yield from (
            make_span("frozen_picture", key, start, end) for start, end in frozen if self._verdict(start) == GOOD
        )

    def _same_as_next(self) -> Array:
        contents = self._clip.spans[:, 1:]
        return np.asarray((contents[1:] == contents[:-1]).all(axis=1))

    def _content(self, frame: int) -> Hashable:
        """Equal for frames that are known to look the same."""
        return self._clip.spans[frame, 1:].tobytes()

    def _spot_checks(self) -> list[int]:
        """Frames that are worth a look although they are not short."""
        count = len(self._clip)
        if self._lengths.min() == self._lengths.max():
            # Uncompressed pictures all have one length, so they are sampled evenly.
            return list(range(0, count, -(-count // MAX_SPANS)))
        return [int(self._lengths.argmax())]

    def _sample(self, suspects: list[int]) -> None:
        lengths = self._lengths
        shortest_first = np.argsort(lengths, kind="stable")
        usual = lengths[shortest_first[len(lengths) // 2]]
        suspects += [
            start + int(lengths[start : end + 1].argmin()) for start, end in runs(lengths < SHORT_SHARE * usual)
        ]
        for frame in suspects + self._spot_checks():
            self._trace_fault(frame)
        for _ in range(MAX_SPANS):
            unexplained = shortest_first[self._verdicts[shortest_first] <= GOOD]
            if not len(unexplained) or self._trace_fault(int(unexplained[0])) == GOOD:
                break

    def _trace_fault(self, frame: int) -> int:
        """Look at a frame and, if it is at fault, outwards from it until the fault ends."""
        verdict = self._verdict(frame)
        for direction in (-1, 1) if verdict != GOOD else ():
            here, stride = frame, STRIDE if verdict == BLACK else 1
            while 0 <= here + direction < len(self._clip):
                there = min(max(here + direction * stride, 0), len(self._clip) - 1)
                between = slice(min(here, there), max(here, there) + 1)
                alike = self._lengths[between].max() <= SIMILAR_RATIO * self._lengths[between].min() + HEADER_BYTES
                if (stride == 1 or alike) and self._verdict(there) == verdict:
                    self._verdicts[between], here = verdict, there
                elif stride == 1:
                    break
                else:
                    stride //= 2
        return verdict

    def _verdict(self, frame: int) -> int:
        if self._verdicts[frame] == UNSEEN:
            if (content := self._content(frame)) not in self._seen:
                picture = self._picture(frame)
                brightness = 0.0 if picture is None else sum(cv2.mean(picture)) / 3
                verdict = UNDECODABLE if picture is None else BLACK if brightness < self._limits.black_level else GOOD
                self._seen[content] = verdict, brightness
            self._verdicts[frame], self._brightness[frame] = self._seen[content]
        return int(self._verdicts[frame])

    def _picture(self, frame: int) -> Array | None:
        try:
            return np.asarray(self._reader.decode(self._clip, [frame], self._size)[0])
        except UndecodablePicture:
            return None


class _VideoCheck(_PictureCheck):
    """Only a keyframe's length says how detailed a picture is, so each frame takes its last keyframe's."""

    def __init__(self, reader: ClipReader, clip: Clip, limits: Quality) -> None:
        super().__init__(reader, clip, limits)
        keys = np.sort(clip.track.ordinals[clip.track.is_key.astype(bool)])
        keys = keys[(keys >= 0) & (keys < len(clip))]
        self._keys = keys if len(keys) else np.zeros(1, int)
        keys_so_far = self._keys.searchsorted(np.arange(len(clip)), "right")
        last_keys = self._keys.take(keys_so_far - 1, mode="clip")
        self._lengths = self._lengths[last_keys]
        self._same = np.zeros(len(clip) - 1, bool)
        self._last: tuple[int, Array | None] = -1, None

    def _content(self, frame: int) -> Hashable:
        return frame

    def _spot_checks(self) -> list[int]:
        """Darkness between keyframes shows as packets of one length, and then a large one that ends it."""
        packets = self._clip.spans[:, 1].copy()
        packets[self._keys] = 0
        largest = int(packets.argmax())
        frames = [largest - 1] if largest and packets[largest] > NEW_PICTURE_SHARE * self._lengths.max() else []
        return frames + [
            start for start, _ in runs((packets[1:] == packets[:-1]) & (packets[1:] > 0), MIN_EQUAL_PACKETS)
        ]

    def _same_as_next(self) -> Array:
        """Keyframes coded from one picture have one length and decode alike. The frames around them are compared."""
        bounds, lengths = [0, *self._keys.tolist(), len(self._clip) - 1], self._lengths[self._keys]
        for first, last in runs(lengths[1:] == lengths[:-1]):
            before, start, end, after = bounds[first], bounds[first + 1], bounds[last + 2], bounds[last + 3]
            if end - start < MIN_EQUAL_PACKETS or _differ(held := self._picture(start), self._picture(end), 0):
                continue
            differing = [f for f in range(before, start) if _differ(self._picture(f), held, CODING_NOISE)]
            changed = (f for f in range(end + 1, after + 1) if _differ(self._picture(f), held, CODING_NOISE))
            self._same[max(differing, default=before - 1) + 1 : next(changed, after + 1) - 1] = True
        return self._same

    def _picture(self, frame: int) -> Array | None:
        """Frames that happen to be decoded in a row are compared too: all of them, under `decode_all`."""
        picture = super()._picture(frame)
        if self._last[0] == frame - 1 and not _differ(picture, self._last[1], ROUNDING):
            self._same[frame - 1] = True
        self._last = frame, picture
        return picture


def _differ(one: Array | None, other: Array | None, levels: int) -> bool:
    return one is None or other is None or cv2.norm(one, other, cv2.NORM_INF) > levels
