"""A camera whose pictures are frames of an MP4. Their packets are stored as they are."""

from collections.abc import Iterator
from dataclasses import dataclass

from cachetools import LRUCache, cached

from robomind_assets import storage
from robomind_assets.formats.arrays.errors import blaming_source
from robomind_assets.media import cutting, mp4
from robomind_assets.model.layout import Array, Payload, PictureStream


@dataclass(frozen=True)
class VideoFrames:
    """`frames` are ordinals in the MP4 that lies at `offset` in a file that never changes."""

    file: str
    offset: int
    length: int
    frames: Array
    options: storage.Options

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: object) -> Array:
        raise TypeError("the frames of a video are read as a stream")

    @cached(LRUCache(16), key=lambda self: (self.file, self.offset, self.length))
    def index(self) -> mp4.Mp4:
        with storage.open_file(self.file, self.options) as file:

            def read_at(length: int, offset: int) -> bytes:
                return bytes(file.read_at(length, self.offset + offset))

            length = file.size() - self.offset if self.length < 0 else self.length
            return cutting.without_idle_colour_tags(mp4.index(read_at, length), read_at)

    def stream(self) -> PictureStream:
        with storage.open_file(self.file, self.options) as file:
            track, spans = cutting.cut(
                self.index(), self.frames, lambda length, offset: file.read_at(length, self.offset + offset)
            )
        return PictureStream(self.file, self._payloads(spans), track.to_bytes())

    def _payloads(self, spans: Array) -> Iterator[Payload]:
        with blaming_source(), storage.open_file(self.file, self.options) as file:
            for offset, length in spans.tolist():
                if len(data := file.read_at(length, self.offset + offset)) < length:
                    raise ValueError(f"{self.file} is cut short")
                yield Payload(data)
