"""The one reader: from anchor rows to a batch, whatever the frames are stored in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch

from robomind_assets.dataset.anchors import Located
from robomind_assets.dataset.spaces.reader import SpaceReader
from robomind_assets.dataset.store import Allocate, FrameStore, Pixels
from robomind_assets.model.layout import Array
from robomind_assets.training.shared_memory import SharedBuffers, recycled

# Reads a batch's columns, with its pictures in memory from the given allocator.
type ReadColumns = Callable[[Allocate], dict[str, Any]]


@dataclass(frozen=True)
class Assembler:
    """A column with offsets gains a time axis and a `<column>_is_pad` mask; the others are read at the anchor.

    With a `space`, the state and the action come from that instead of the store.
    """

    store: FrameStore
    columns: Sequence[str]
    offsets: Mapping[str, Array] = field(default_factory=dict)
    float_pictures: bool = False
    space: SpaceReader | None = None

    def batch(self, anchors: Located, lend: bool = False) -> dict[str, Any]:
        return as_batch(partial(self.read, anchors), self.float_pictures, lend)

    def samples(self, anchors: Located) -> list[dict[str, Any]]:
        return as_samples(partial(self.read, anchors), self.float_pictures)

    def rows(self, anchors: Located) -> tuple[dict[str, Array], dict[str, Array]]:
        """The rows of each column, and the masks of those that stand in for rows past an edge."""
        rows, pads = dict.fromkeys(self.columns, anchors.rows), {}
        for key, offsets in self.offsets.items():
            wanted = anchors.rows[:, None] + offsets
            rows[key] = wanted.clip(anchors.first[:, None], anchors.last[:, None])
            pads[f"{key}_is_pad"] = rows[key] != wanted
        return rows, pads

    def read(self, anchors: Located, allocate: Allocate, **options: Any) -> dict[str, Any]:
        """Options go to the store."""
        rows, pads = self.rows(anchors)
        in_space = self.space.read(rows, anchors.rows) if self.space else {}
        stored = self.store.read({key: own for key, own in rows.items() if key not in in_space}, allocate, **options)
        return {**in_space, **stored, **pads}


def as_batch(read: ReadColumns, float_pictures: bool, lend: bool) -> dict[str, Any]:
    """One batch, with pictures decoded straight into it. With `lend` it must go to another process, untouched."""
    buffers = SharedBuffers()
    to_tensor = buffers.lend if lend else torch.from_numpy
    columns = _channels_first(read, buffers.allocate if lend else recycled, float_pictures, contiguous=False)
    return {key: to_tensor(values) if _is_numeric(values) else _plain(values) for key, values in columns.items()}


def as_samples(read: ReadColumns, float_pictures: bool) -> list[dict[str, Any]]:
    """The same frames as separate samples, none of which overlaps another in memory.

    Their pictures are contiguous: torch takes nearly as long to stack channels-last ones as we do to decode them.
    """
    columns = _channels_first(read, recycled, float_pictures, contiguous=True)
    split = [_split(values) for values in columns.values()]
    return [dict(zip(columns, sample, strict=True)) for sample in zip(*split, strict=True)]


def _channels_first(read: ReadColumns, allocate: Allocate, float_pictures: bool, contiguous: bool) -> dict[str, Any]:
    columns = read(recycled if float_pictures else allocate)
    for key, values in columns.items():
        if isinstance(values, Pixels):
            pixels = values.values
            if planar := contiguous and pixels.shape[-1] > 1:
                pixels = _planes(pixels, allocate)
            if float_pictures and pixels.dtype == np.uint8:
                pixels = np.divide(pixels, np.float32(255), out=allocate(pixels.shape, np.float32))
            columns[key] = pixels if planar else pixels.swapaxes(-1, -3).swapaxes(-1, -2)
    return columns


def _planes(pixels: Array, allocate: Allocate) -> Array:
    """A channels-first copy."""
    *leading, height, width, channels = pixels.shape
    planes = allocate((*leading, channels, height, width), pixels.dtype)
    for picture in np.ndindex(*leading):
        cv2.split(pixels[picture], list(planes[picture]))
    return planes


def _is_numeric(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in "biuf"


def _split(values: Any) -> list[Any]:
    if _is_numeric(values):
        return [torch.from_numpy(values[i, ...]) for i in range(len(values))]
    return list(values.tolist() if isinstance(values, np.ndarray) else values.split())


def _plain(values: Any) -> Any:
    return values.tolist() if isinstance(values, np.ndarray) else values
