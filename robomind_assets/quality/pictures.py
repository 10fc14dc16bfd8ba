"""Measuring one episode's colour pictures. Stored lengths and checksums say where to look; few are decoded."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from robomind_assets.media.clips import NO_PICTURE, Clip, ClipReader, UndecodablePicture
from robomind_assets.quality.measurements import MOST_SPANS, Span, repeats, runs, span
from robomind_assets.settings.quality import Quality

THRESHOLDS = {"decode_all", "black_level"}

SHRINK = 8
UNSEEN, SOUND, BLACK, UNDECODABLE = range(4)
FAULTS = {BLACK: "black_picture", UNDECODABLE: "undecodable_picture"}
# Pictures under this part of the camera's usual length have lost much of their detail.
SHORT = 0.6
# Inside a fault, frames are skipped while their lengths stay within ALIKE of each other.
STRIDE, ALIKE = 16, 1.1


def measure_pictures(reader: ClipReader, clips: Sequence[Clip], limits: Quality) -> dict[str, Any]:
    """The picture columns of a `Measurement`. Raises DamagedPicture if the stored bytes cannot be had."""
    contents = b"".join(clip.spans[:, 1:].tobytes() for clip in clips)
    return {
        "picture_spans": [each for clip in clips for each in _Survey(reader, clip, limits).spans()],
        "pictures_digest": hashlib.sha256(contents).hexdigest()[:32] if clips else "",
    }


class _Survey:
    """What is known so far of each frame of one clip."""

    def __init__(self, reader: ClipReader, clip: Clip, limits: Quality) -> None:
        self._reader, self._clip, self._limits = reader, clip, limits
        self._size = -(-clip.camera.height // SHRINK), -(-clip.camera.width // SHRINK)
        self._lengths, self._checksums = clip.spans[:, 1], clip.spans[:, 2]
        self._verdicts = np.where(self._lengths == NO_PICTURE, UNDECODABLE, UNSEEN)
        self._brightness = np.zeros(len(clip))

    def spans(self) -> Iterator[Span]:
        same = (self._checksums[1:] == self._checksums[:-1]) & (self._lengths[1:] == self._lengths[:-1])
        frozen, key = repeats(same), self._clip.camera.key
        if self._limits.decode_all:
            for frame in range(len(self._clip)):
                self._verdict(frame)
        else:
            self._sample([start for start, _ in frozen])
        for verdict, kind in FAULTS.items():
            for start, end in runs(self._verdicts == verdict):
                yield span(kind, key, start, end, self._brightness[start : end + 1].max())
        yield from (span("frozen_picture", key, start, end) for start, end in frozen if self._verdict(start) == SOUND)

    def _sample(self, suspects: list[int]) -> None:
        lengths = self._lengths
        shortest_first = np.argsort(lengths, kind="stable")
        usual = lengths[shortest_first[len(lengths) // 2]]
        suspects += [start + int(lengths[start : end + 1].argmin()) for start, end in runs(lengths < SHORT * usual)]
        if lengths[shortest_first[0]] == lengths[shortest_first[-1]]:
            # Uncompressed pictures all have one length, which tells nothing.
            suspects += range(0, len(lengths), -(-len(lengths) // MOST_SPANS))
        for frame in (*suspects, shortest_first[-1], len(lengths) // 2):
            self._follow(frame)
        for _ in range(MOST_SPANS):
            unexplained = shortest_first[self._verdicts[shortest_first] <= SOUND]
            if not len(unexplained) or self._follow(unexplained[0]) == SOUND:
                break

    def _follow(self, frame: int) -> int:
        """Look at a frame and, if it is at fault, outwards from it until the fault ends."""
        verdict = self._verdict(frame)
        for direction in (-1, 1) if verdict != SOUND else ():
            here, stride = frame, STRIDE
            while 0 <= here + direction < len(self._clip):
                there = min(max(here + direction * stride, 0), len(self._clip) - 1)
                between = slice(min(here, there), max(here, there) + 1)
                lengths = self._lengths[between]
                if (stride == 1 or lengths.max() <= ALIKE * lengths.min()) and self._verdict(there) == verdict:
                    self._verdicts[between], here = verdict, there
                elif stride == 1:
                    break
                else:
                    stride //= 2
        return verdict

    def _verdict(self, frame: int) -> int:
        if self._verdicts[frame] == UNSEEN:
            try:
                brightness = self._reader.decode(self._clip, [int(frame)], self._size).mean()
                verdict = BLACK if brightness < self._limits.black_level else SOUND
            except UndecodablePicture:
                brightness, verdict = 0, UNDECODABLE
            copies = (self._checksums == self._checksums[frame]) & (self._lengths == self._lengths[frame])
            self._verdicts[copies], self._brightness[copies] = verdict, brightness
        return int(self._verdicts[frame])
