"""Picture datasets in their three forms: variable-length payloads, padded payloads and raw pixels."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Literal

import h5py
import numpy as np

from robomind_assets.formats.hdf5 import depth, heap
from robomind_assets.formats.hdf5.file import File, reading
from robomind_assets.media import payloads
from robomind_assets.media.pictures import stored_pixels
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Array, Camera, ColourOrder, Payload

KEY_PREFIXES = {"colour": "observation.images", "depth": "observation.depth"}
USUAL_DEPTH_TYPES = (np.dtype(np.uint8), np.dtype("<u2"))
DEPTH_FRAMES_SAMPLED = 16


def describe(
    file: File, path: str, dataset: h5py.Dataset, name: str, kind: Literal["colour", "depth"], order: ColourOrder
) -> Camera:
    if _row_size(dataset) > heap.LARGEST_COLLECTION:
        raise BadEpisode(f"A frame of {path} is past the limit of {heap.LARGEST_COLLECTION >> 20} MiB. Resize it.")
    runs = _runs(file, dataset)
    camera = Camera(
        key=f"{KEY_PREFIXES[kind]}.{name}",
        source=path,
        kind=kind,
        height=0,
        width=0,
        encoding="unknown",
        colour_order=order if kind == "colour" else "standard",
        linkable=runs is not None,
    )
    first = _row(file, dataset, runs, 0) if dataset.ndim <= 2 or kind == "depth" else b""
    if dataset.ndim > 2:
        camera = _with_pixel_format(camera, dataset.shape[1:], dataset.dtype)
    else:
        camera = _with_payload_format(camera, first, _element(dataset))
    if kind == "colour" and not camera.usable:
        holds = f"{path} frame 0 is not a JPEG, a PNG or 8-bit colour pixels"
        if dataset.ndim > 2:
            holds = f"{path} holds {dataset.dtype} of shape {dataset.shape}, not uint8 of (T, H, W, 3) or (T, 3, H, W)"
        raise BadEpisode(f"{holds}. Convert the pictures, or set `cameras` in robomind.toml to leave it out.")
    if kind == "depth" and camera.usable:
        step = -(-len(dataset) // DEPTH_FRAMES_SAMPLED)
        rows = chain([first], (_row(file, dataset, runs, frame) for frame in range(step, len(dataset), step)))
        return camera.but(millimetres_per_unit=depth.millimetres_per_unit(_some_depth(camera, rows)))
    return camera


def _with_pixel_format(camera: Camera, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Camera:
    channels = 3 if camera.kind == "colour" else 1
    channels_first = len(shape) == 3 and shape[0] == channels != shape[2]
    height, width, *rest = (*shape[1:], shape[0]) if channels_first else shape
    camera = camera.but(height=height, width=width)
    if camera.kind == "colour":
        is_colour = dtype == np.uint8 and rest == [3]
        return camera.but(encoding="raw", channels_first=channels_first) if is_colour else camera
    if dtype.kind not in "iuf" or rest not in ([], [1]):
        return camera
    return camera.but(encoding="raw", pixel_dtype=None if dtype in USUAL_DEPTH_TYPES else dtype.str)


def _with_payload_format(camera: Camera, first: payloads.Bytes, element: np.dtype[np.generic] | None) -> Camera:
    header = payloads.header(first, camera.kind)
    if (
        camera.kind == "depth"
        and element is not None
        and element.itemsize > 1
        and header.encoding in ("raw", "unknown")
    ):
        # Flattened pixels, whose number tells the size.
        size = next((size for size in payloads.RAW_SIZES if math.prod(size) * element.itemsize == len(first)), None)
        return _with_pixel_format(camera, size, element) if size else camera
    return camera.but(**header._asdict())


def _some_depth(camera: Camera, rows: Iterable[payloads.Bytes]) -> Iterator[Array]:
    for data in rows:
        try:
            yield stored_pixels(data if camera.encoding == "raw" else data[: payloads.whole_length(data)], camera)
        except ValueError:
            continue  # `read` reports a picture that is cut short.


def read(file: File, camera: Camera, frames: Sequence[int], lenient: bool) -> Iterator[Payload | None]:
    """The whole pictures at these rising positions. With `lenient`, bytes that are no picture are kept as they are."""
    with reading():
        dataset = file.dataset(camera.source)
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
                    "Repair the frame, or remove the file."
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


def _row(file: File, dataset: h5py.Dataset, runs: list[tuple[int, int]] | None, frame: int) -> payloads.Bytes:
    if runs is None:
        block = dataset[frame : frame + 1]
        return bytes(block[0] if _element(dataset) is not None else block.tobytes())
    run, within = divmod(frame, runs[0][1])
    return next(_rows(file, dataset, [(runs[run][0] + within * _row_size(dataset), 1)])).data


def _read_exactly(file: File, length: int, offset: int) -> bytes:
    data: bytes = file.raw.read_at(length, offset)
    if len(data) != length:
        raise ValueError(f"truncated at byte {offset}")
    return data
