"""Which frames windows are anchored at: arithmetic over runs of frames, with nothing kept per frame."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from robomind_assets.dataset.options import one_of, whole_number
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import Array

type Tail = Literal["drop", "pad", "error"]


class Located(NamedTuple):
    """Anchor rows, each with the first and last row that its window may reach."""

    rows: Array
    first: Array
    last: Array


@dataclass(frozen=True)
class Anchors:
    """Every `stride`-th row of each run, counted from the run's start. Runs are rows `starts[i]` to `stops[i]`."""

    starts: Array
    stops: Array
    first_anchors: Array
    ends: Array
    stride: int

    @classmethod
    def over(cls, starts: Array, stops: Array, reach: tuple[int, int], stride: int, tail: Tail) -> Anchors:
        """`reach` is the smallest and the largest offset of any column."""
        one_of("tail", tail, ("drop", "pad", "error"))
        stride = whole_number("stride", stride, 1)
        lengths = stops - starts
        back, ahead = (0, 0) if tail == "pad" else (max(0, -reach[0]), max(0, reach[1]))
        skipped = -(-back // stride)
        counts = np.maximum(0, (lengths - 1 - ahead) // stride + 1 - skipped)
        if not counts.any():
            raise RobomindError(
                f"A window spans {back + ahead + 1} frames at stride {stride}, which is longer than every episode: "
                f'the longest has {lengths.max()}. Shorten the offsets, or pass tail="pad".'
            )
        if tail == "error" and (incomplete := int((-(-lengths // stride) - counts).sum())):
            raise RobomindError(f'{incomplete} windows run past their episode. Pass tail="drop" or tail="pad".')
        return cls(starts, stops, starts + skipped * stride, np.concatenate([[0], np.cumsum(counts)]), stride)

    def __len__(self) -> int:
        return int(self.ends[-1])

    def locate(self, indices: object) -> Located:
        wanted = in_range(indices, len(self))
        runs = self.ends.searchsorted(wanted, "right") - 1
        rows = self.first_anchors[runs] + (wanted - self.ends[runs]) * self.stride
        return Located(rows, self.starts[runs], self.stops[runs] - 1)


def in_range(indices: object, length: int) -> Array:
    """Indices as an array, with negative ones counted from the end."""
    wanted = np.asarray(indices)
    if wanted.size and wanted.dtype.kind not in "iu":
        raise TypeError(f"Indices must be whole numbers, not {wanted.dtype}")
    wanted = wanted.astype(np.int64, copy=False)
    if (outside := (wanted < -length) | (wanted >= length)).any():
        raise IndexError(f"Index {wanted[outside][0]} is out of range for {length} samples")
    return np.asarray(wanted % length)
