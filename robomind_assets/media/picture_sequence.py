"""One camera of one episode as a sequence of arrays, which are decoded when they are indexed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from robomind_assets.media.clips import NO_PICTURE, Clip, ClipReader, UndecodablePicture
from robomind_assets.model.layout import Array, FittedSize

# Frames read at once, which an object store serves side by side.
CHUNK = 32


@dataclass(frozen=True)
class PictureSequence:
    """`pictures[7]` is (height, width, channels). A slice or a list of frames gives a stack. Colour is uint8 RGB."""

    reader: ClipReader
    clip: Clip
    size: FittedSize | None = None

    def __len__(self) -> int:
        return len(self.clip)

    def __getitem__(self, which: Any) -> Array:
        frames = np.arange(len(self))[which]
        if len(absent := np.extract(~self.present[frames], frames)):
            raise UndecodablePicture(f"{self.clip.origin(absent[0])}: no picture was recorded.")
        decoded = self.reader.decode(self.clip, np.ravel(frames).tolist(), self.size)
        return decoded.reshape(np.shape(frames) + decoded.shape[1:])

    def __iter__(self) -> Iterator[Array]:
        for start in range(0, len(self), CHUNK):
            yield from self[start : start + CHUNK]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    @property
    def present(self) -> Array:
        """Whether a picture was recorded for each frame."""
        return np.asarray(self.clip.spans[:, 1] != NO_PICTURE)

    def resized(self, height: int, width: int) -> PictureSequence:
        """The same pictures at another size. Small JPEGs decode faster than full ones."""
        return replace(self, size=(height, width))

    def decodable(self) -> Iterator[tuple[int, Array]]:
        """Each frame whose picture is there and decodes, with that picture."""
        present = np.flatnonzero(self.present).tolist()
        for start in range(0, len(present), CHUNK):
            yield from self._decodable(present[start : start + CHUNK])

    def _decodable(self, frames: list[int]) -> list[tuple[int, Array]]:
        try:
            return list(zip(frames, self[frames], strict=True))
        except UndecodablePicture:
            return [found for frame in frames if len(frames) > 1 for found in self._decodable([frame])]
