"""One camera's video of one episode: the frame of each row, and the packets that it takes to show them."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from robomind_assets.formats.lerobot.alignment import Unaligned, align, usual_step
from robomind_assets.formats.lerobot.files import Folder, video_at
from robomind_assets.formats.lerobot.footage import VideoSegment
from robomind_assets.media import cutting
from robomind_assets.media.track import AS_CODED
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Array, Payload, PictureStream

READ_BYTES = 4 * 2**20
# These are part of `Layout.storage_version`: an episode is stored again when one comes, goes or is reworded.
BY_TIMESTAMP = "video matched to rows by timestamp"
SHORTENED = "last rows left out, since the video is a frame short"
AS_DISPLAYED = "video rotated or coloured as its MP4 says"


class EpisodeVideo:
    """`frames` has the video's frame for each row, but for last rows that have none."""

    def __init__(self, folder: Folder, footage: VideoSegment, stamp: str, timestamps: Array, fps: float) -> None:
        self._folder, self._footage, self._rows = folder, footage, len(timestamps)
        self.video = video_at(folder, footage.file, stamp)
        self._own = footage.frames(self.video, len(timestamps))
        self.frames = self._own.start + self._align(timestamps, fps)
        with folder.reading(footage.file):
            used = self.video.spans(self.frames[0], self.frames[-1] + 1 - self.frames[0])
            if used.sum(axis=1).max() > self.video.file_bytes:
                raise ValueError("it is cut short")

    def _align(self, timestamps: Array, fps: float) -> Array:
        seconds = self.video.seconds[self._own.start : self._own.stop]
        step = usual_step(seconds if len(seconds) > 1 else self.video.seconds, fps)
        # As in LeRobot, timestamps count from `from_timestamp`, and in a file of the episode's own from its zero.
        if len(seconds) and (
            self._footage.seconds is not None or self._own.start or timestamps[0] < seconds[0] - step / 2
        ):
            seconds = seconds - seconds[0]
        try:
            return align(seconds, timestamps, fps, step)
        except Unaligned as error:
            raise BadEpisode(
                f"{self._folder / self._footage.file} holds {len(seconds)} frames at {1 / step:.4g} Hz for the "
                f"episode's {len(timestamps)} rows at {fps:g} Hz, and {error}. So its pictures cannot be matched to "
                "its rows. Correct its `timestamp` or `from_timestamp`, or `ignore` the camera. If the recorder "
                "dropped frames, record the episode again."
            ) from None

    def notes(self) -> Iterator[str]:
        """How the pictures differ from one frame per row, counted by the episodes' lengths and shown as coded."""
        counted_from = self._footage.before if self._footage.total == len(self.video) else self._own.start
        if self.frames[0] != counted_from or not cutting.is_one_run(self.video, self.frames):
            yield BY_TIMESTAMP
        if len(self.frames) < self._rows:
            yield SHORTENED
        if self.video.track.display != AS_CODED:
            yield AS_DISPLAYED

    def read(self, frame_count: int) -> PictureStream:
        name = self._footage.file
        with self._folder.reading(name), self._folder.open(name) as file:
            track, spans = cutting.cut(self.video, self.frames[:frame_count], file.read_at)
        return PictureStream(self._folder / name, _payloads(self._folder, name, spans), track.to_bytes())


def _payloads(folder: Folder, name: str, spans: Array) -> Iterator[Payload]:
    cuts = np.flatnonzero(np.diff(spans[:, 0] // READ_BYTES)) + 1
    with folder.reading(name), folder.open(name) as file:
        for start, stop in pairwise([0, *cuts, len(spans)]):
            low, high = int(spans[start:stop, 0].min()), int(spans[start:stop].sum(axis=1).max())
            data = memoryview(file.read_at(high - low, low))
            for offset, length in spans[start:stop].tolist():
                yield Payload(data[offset - low : offset - low + length], offset)
