"""Which values of a dataset were really written. HDF5 answers with zeros for the others, and reports nothing."""

import importlib
import math
from collections.abc import Mapping
from pathlib import Path

import h5py
import numpy as np

from robomind_assets.formats.hdf5.links import follow
from robomind_assets.model.errors import BadEpisode, UnreadableEpisode
from robomind_assets.model.layout import Array

MAX_VIRTUAL_DEPTH = 8


def require_readable(path: str, dataset: h5py.Dataset, remote: bool, depth: int = 0) -> None:
    """Load the dataset's compression filters, and raise if one is unknown or its values lie in an absent file."""
    creation = dataset.id.get_create_plist()
    for code, _, _, name in map(creation.get_filter, range(creation.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            importlib.import_module("hdf5plugin")  # Importing it registers its filters.
        if not h5py.h5z.filter_avail(code):
            raise UnreadableEpisode(
                f"{path} is compressed with HDF5 filter {code} {name.decode(errors='replace')!r}, which is not "
                "installed. Set HDF5_PLUGIN_PATH to the folder that holds its plugin."
            )
    for name, offset, size in dataset.external or ():
        # HDF5 looks for a relative name in the current folder, and reads zeros past the end of a short file.
        file = Path(name)
        if (
            remote
            or not (file.is_absolute() and file.is_file())
            or file.stat().st_size < offset + min(size, dataset.nbytes)
        ):
            raise UnreadableEpisode(
                f"{path} keeps its values in the raw file {name}, which is not found whole at an absolute local path. "
                "Copy the values into the HDF5 file."
            )
    if creation.get_layout() == h5py.h5d.VIRTUAL:
        _require_sources(path, dataset, remote, depth)


def _require_sources(path: str, dataset: h5py.Dataset, remote: bool, depth: int) -> None:
    mappings = dataset.virtual_sources()
    for mapping in mappings:
        origin = f"{path} is a virtual dataset of {mapping.dset_name} in {mapping.file_name}"
        if mapping.file_name == ".":
            _require_source(origin, dataset.file, mapping, remote, depth)
            continue
        if remote:
            raise BadEpisode(
                f"{origin}, which is read only on a disk. Build from a local, unpacked copy of both files."
            )
        named, folder = Path(mapping.file_name), Path(dataset.file.filename).parent
        places = (folder / named, folder / named.name) if named.is_absolute() else (folder / named,)
        if not (found := next((place for place in places if h5py.is_hdf5(place)), None)):
            raise UnreadableEpisode(f"{origin}, which is missing. Put that file at {places[-1]}.")
        with h5py.File(found, "r", locking=False) as source_file:
            _require_source(origin, source_file, mapping, remote, depth)
    if sum(mapping.vspace.get_select_npoints() for mapping in mappings) < dataset.size:
        raise BadEpisode(f"{path} is a virtual dataset, and part of it has no source. Map all of it, or shorten it.")


def _require_source(origin: str, h5: h5py.File, mapping: h5py.VDSmap, remote: bool, depth: int) -> None:
    source = follow(h5, mapping.dset_name, remote)
    if isinstance(source, h5py.Dataset) and source.size and depth < MAX_VIRTUAL_DEPTH:
        require_readable(f"{origin}, which", source, remote, depth + 1)
        first, last = 0, len(source) - 1 if source.ndim else 0
        if mapping.src_space.get_select_type() == h5py.h5s.SEL_HYPERSLABS:
            first, last = (corner[0] for corner in mapping.src_space.get_select_bounds())
        stored = stored_rows(source)
        if last < len(stored) and stored[first : last + 1].all() and source.size >= mapping.vspace.get_select_npoints():
            return
    raise UnreadableEpisode(f"{origin}, which is missing or was not written in full. Restore it.")


def stored_rows(dataset: h5py.Dataset) -> Array:
    """For each row, whether the file has room set aside for all of it."""
    length, layout = len(dataset) if dataset.ndim else 1, dataset.id.get_create_plist().get_layout()
    if layout != h5py.h5d.CHUNKED:
        return np.full(length, layout != h5py.h5d.CONTIGUOUS or dataset.id.get_storage_size() > 0)
    down, *across = (-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True))
    if dataset.id.get_num_chunks() == down * math.prod(across):
        return np.ones(length, bool)
    starts: list[int] = []
    dataset.id.chunk_iter(lambda chunk: starts.append(chunk.chunk_offset[0]))
    whole = np.bincount(np.array(starts, np.int64) // dataset.chunks[0], minlength=down) == math.prod(across)
    return np.asarray(whole[np.arange(length) // dataset.chunks[0]])


def never_written(path: str, stored: Array) -> BadEpisode:
    return BadEpisode(
        f"{int((~stored).sum())} of the {len(stored)} rows of {path} were never written, the first being row "
        f"{int(stored.argmin())}. Remove the file, or leave that dataset out in robomind.toml."
    )


def recorded_frames(signals: Mapping[str, h5py.Dataset], cameras: Mapping[str, h5py.Dataset], count: int) -> int:
    """How many of `count` rows were recorded, if the recorder made room for more and all its streams stop together."""
    stored = {path: stored_rows(dataset) for path, dataset in {**signals, **cameras}.items()}
    unwritten = next((path for path, rows in stored.items() if not rows.all()), None)
    signal_ends = [_end(_is_filled(dataset, dataset[()])) for dataset in signals.values()]
    if not unwritten and (max(signal_ends) == count or not cameras):
        return count
    camera_ends = [_picture_end(dataset, stored[path]) for path, dataset in cameras.items()]
    gaps = [int(rows.argmin()) for rows in stored.values() if not rows.all()]
    stop = min([max(signal_ends), *camera_ends, *gaps])
    # The last frame may have reached only some of the streams.
    together = max(signal_ends + camera_ends) <= stop + 1
    stop -= stop - 1 in signal_ends
    if together and stop > 0 and (unwritten or min(camera_ends) < count):
        return stop
    if unwritten:
        raise never_written(unwritten, stored[unwritten])
    return count


def _end(filled: Array) -> int:
    return int(np.flatnonzero(filled)[-1]) + 1 if filled.any() else 0


def _picture_end(dataset: h5py.Dataset, stored: Array) -> int:
    rows = (int(row) for row in np.flatnonzero(stored)[::-1])
    return next((row + 1 for row in rows if _is_filled(dataset, dataset[row : row + 1])[0]), 0)


def _is_filled(dataset: h5py.Dataset, rows: Array) -> Array:
    """For each row, whether it differs from one that was never written."""
    if rows.dtype == object:
        return np.array([len(row) > 0 for row in rows])
    fill = np.array(dataset.fillvalue, rows.dtype)
    differs = ~np.isnan(rows) if rows.dtype.kind == "f" and np.isnan(fill) else rows != fill
    return np.asarray(differs.reshape(len(rows), -1).any(axis=1))
