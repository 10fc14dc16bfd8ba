"""Picture datasets in their three forms: variable-length payloads, padded payloads and raw pixels."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import h5py
import numpy as np

from robomind_assets.errors import BadEpisode
from robomind_assets.layout import Camera, ColourOrder, Payload
from robomind_assets.media import payloads
from robomind_assets.sources.hdf5 import heap
from robomind_assets.sources.hdf5.file import File, reading

KEY_PREFIXES = {"colour": "observation.images", "depth": "observation.depth"}


def describe(
    file: File, path: str, dataset: h5py.Dataset, name: str, kind: Literal["colour", "depth"], order: ColourOrder
) -> Camera:
    if dataset.ndim > 2:
        pixels = dataset.dtype == np.uint8 and dataset.shape[3:] == (3,)
        millimetres = dataset.dtype in (np.uint8, np.dtype("<u2")) and dataset.shape[3:] in ((), (1,))
        header = payloads.Header(
            "raw" if (pixels if kind == "colour" else millimetres) else "unknown", *dataset.shape[1:3]
        )
    if _row_size(dataset) > heap.LARGEST_COLLECTION:
        raise BadEpisode(f"A frame of {path} is past the limit of {heap.LARGEST_COLLECTION >> 20} MiB. Resize it.")
    runs = _runs(file, dataset)
    if dataset.ndim <= 2:
        header = payloads.header(next(_rows(file, dataset, runs)).data, kind)
    if header.encoding == "unknown" and kind == "colour":
        raise BadEpisode(f"{path} frame 0 is not a JPEG, a PNG or 8-bit colour pixels. Download the file again.")
    return Camera(
        key=f"{KEY_PREFIXES[kind]}.{name}",
        source=path,
        kind=kind,
        height=header.height,
        width=header.width,
        encoding=header.encoding,
        colour_order=order if kind == "colour" else "standard",
        linkable=runs is not None,
    )


def read(file: File, camera: Camera, frames: Sequence[int], lenient: bool) -> Iterator[Payload | None]:
    """The whole pictures at these rising positions. With `lenient`, bytes that are no picture are kept as they are."""
    with reading():
        dataset = file.h5[camera.source]
        rows = enumerate(_rows(file, dataset, _runs(file, dataset)))
        pixels, position, row = dataset.ndim > 2, -1, Payload(b"")
        for frame in frames:
            while position < frame:
                position, row = next(rows)
            length = len(row.data) if pixels else payloads.whole_length(row.data)
            if length == len(row.data):
                yield row
            elif length is not None:
                yield Payload(row.data[:length], row.offset)
            elif not row.data and camera.kind == "depth":
                yield None
            elif lenient or not camera.usable or payloads.encoding_of(row.data, camera) == "raw":
                yield row
            else:
                raise BadEpisode(
                    f"{camera.source} frame {frame} is cut short or is no picture ({len(row.data)} bytes). "
                    "Download the file again."
                )


def _element(dataset: h5py.Dataset) -> np.dtype[np.generic] | None:
    """The type of a variable-length dataset's items."""
    element = h5py.check_vlen_dtype(dataset.dtype)
    return None if element is None else np.dtype(np.uint8 if element in (bytes, str) else element)


def _row_size(dataset: h5py.Dataset) -> int:
    size = heap.REFERENCE.size if _element(dataset) is not None else dataset.dtype.itemsize
    return int(size * math.prod(dataset.shape[1:]))


def _runs(file: File, dataset: h5py.Dataset) -> list[tuple[int, int]] | None:
    """The offset and row count of each run of whole rows in the file; None where rows are not stored plainly."""
    creation = dataset.id.get_create_plist()
    if creation.get_nfilters() or creation.get_external_count() or dataset.id.fileno != file.h5.id.fileno:
        return None
    if _element(dataset) is not None and (dataset.ndim != 1 or file.h5.id.get_create_plist().get_sizes() != (8, 8)):
        return None
    if creation.get_layout() == h5py.h5d.CONTIGUOUS and dataset.id.get_storage_size():
        return [(dataset.id.get_offset(), len(dataset))]
    # Whether chunk addresses count the user block depends on the HDF5 version.
    if creation.get_layout() != h5py.h5d.CHUNKED or dataset.chunks[1:] != dataset.shape[1:] or file.h5.userblock_size:
        return None
    chunks: dict[int, int] = {}
    dataset.id.chunk_iter(lambda chunk: chunks.update({chunk.chunk_offset[0]: chunk.byte_offset}))
    starts = range(0, len(dataset), dataset.chunks[0])
    if any(start not in chunks for start in starts):
        return None
    return [(chunks[start], min(starts.step, len(dataset) - start)) for start in starts]


def _rows(file: File, dataset: h5py.Dataset, runs: list[tuple[int, int]] | None) -> Iterator[Payload]:
    element, size = _element(dataset), _row_size(dataset)
    if runs is None:
        # A slice keeps the trailing zero bytes of a fixed-length string, which indexing would strip.
        step = max(1, min((dataset.chunks or (1,))[0], 2**25 // max(size, 1))) if element is None else 1
        for start in range(0, len(dataset), step):
            block = dataset[start : start + step]
            for i in range(len(block)):
                yield Payload(bytes(block[i]) if element is not None else block[i : i + 1].tobytes())
    elif element is not None:
        references = b"".join(_read_exactly(file, count * size, offset) for offset, count in runs)
        yield from heap.elements(file.raw.read_at, references, file.h5.userblock_size, element.itemsize)
    else:
        for start, count in runs:
            for offset in range(start, start + count * size, size or 1):
                yield Payload(_read_exactly(file, size, offset), offset)


def _read_exactly(file: File, length: int, offset: int) -> bytes:
    data: bytes = file.raw.read_at(length, offset)
    if len(data) != length:
        raise ValueError(f"truncated at byte {offset}")
    return data
