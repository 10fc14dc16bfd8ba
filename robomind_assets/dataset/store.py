"""What the assembler asks of whatever holds the frames. Nothing here loads torch, so exports read the same way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from robomind_assets.model.layout import Array

if TYPE_CHECKING:
    from robomind_assets.dataset.encoded import EncodedPictures


class Allocate(Protocol):
    def __call__(self, shape: tuple[int, ...], dtype: Any) -> Array: ...


@dataclass(frozen=True)
class Pixels:
    """Decoded pictures as (..., height, width, channels), which the assembler turns channels-first."""

    values: Array


type Read = dict[str, Array | Pixels | EncodedPictures]
# By camera, an array to decode into for each sample.
type Destinations = Mapping[str, Sequence[Array]]


class FrameStore(Protocol):
    """Frames addressed by row number."""

    def read(self, rows: Mapping[str, Array], allocate: Allocate) -> Read:
        """Each column at its rows, which may repeat, as a new array whose leading axes are those of the rows."""
