"""The HDF5 back end, as fast as we can make h5py: open handles, cached signals and low-level reads.

It has every trick of the Paimon reader that does not depend on the store: the same decoder, writing straight into
reused batch memory, which workers lend to the main process without a copy.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import h5py
import numpy as np
import torch
from cachetools import LRUCache

from robomind_assets.benchmark.experiment import SourceEpisode, Sources
from robomind_assets.dataset.normalizer import Normalizer
from robomind_assets.formats.hdf5.describe import aligned
from robomind_assets.formats.hdf5.file import File, open_file, reading
from robomind_assets.media import payloads, pictures
from robomind_assets.media.clips import MAX_OPEN_FILES
from robomind_assets.model.errors import BadEpisode, RobomindError
from robomind_assets.model.layout import ACTION, STATE, Array, Camera, Layout
from robomind_assets.training.loader import Samples
from robomind_assets.training.shared_memory import SharedBuffers, recycled

METADATA_CACHE_BYTES = 2**18


class _Pictures:
    """One camera's dataset. Its dataspaces and type are made once; `dataset[i]` would make them at every read."""

    def __init__(self, dataset: h5py.Dataset, camera: Camera, frame_count: int, resampled: bool) -> None:
        self.camera, self._frame_count, self._length = camera, frame_count, len(dataset) if resampled else frame_count
        self._id, self._shape, self._dtype = dataset.id, (1, *dataset.shape[1:]), dataset.dtype
        self._file_space, self._row_space = dataset.id.get_space(), h5py.h5s.create_simple(self._shape)
        self._type = h5py.h5t.py_create(dataset.dtype)

    def payload(self, frame: int) -> payloads.Bytes:
        # A new row each time: h5py leaks the variable-length element that it overwrites.
        row, sample = np.empty(self._shape, self._dtype), frame * self._length // self._frame_count
        self._file_space.select_hyperslab((sample, *[0] * (row.ndim - 1)), row.shape)
        self._id.read(self._row_space, self._file_space, row, self._type)
        data = np.frombuffer(row[0] if row.dtype == object else row, np.uint8).data
        return data if row.ndim > 2 else data[: payloads.whole_length(data)]

    def decode_into(self, frame: int, out: Array) -> None:
        data = self.payload(frame)
        try:
            pictures.decode_into(data, self.camera, out)
        except ValueError as error:
            raise BadEpisode(
                f"{self.camera.source} frame {frame} does not decode ({error}). Repair it or exclude the episode."
            ) from error


class _Handle:
    def __init__(self, episode: SourceEpisode, cameras: Sequence[Camera], resampled: bool) -> None:
        self.closing = ExitStack()
        self.file = self.closing.enter_context(open_file(episode.path, None))
        # Variable-length pictures pass through the metadata cache, where shuffled reads never find them again.
        cache = self.file.h5.id.get_mdc_config()
        cache.set_initial_size = True
        cache.initial_size = cache.min_size = cache.max_size = METADATA_CACHE_BYTES
        self.file.h5.id.set_mdc_config(cache)
        self.cameras = {
            camera.key: _Pictures(self.file.dataset(camera.source), camera, episode.frame_count, resampled)
            for camera in cameras
        }


class _Handles(LRUCache[int, _Handle]):
    def popitem(self) -> tuple[int, _Handle]:
        index, handle = super().popitem()
        handle.closing.close()
        return index, handle


class Hdf5Windows(Samples):
    """The windows anchored at these (episode index, frame) pairs, with the keys of `data.windows(...)`."""

    def __init__(self, sources: Sources, anchors: Array, horizon: int, normalizer: Normalizer | None = None) -> None:
        self._sources, self._anchors, self._horizon, self._normalizer = sources, anchors, horizon, normalizer
        self._features: dict[int, dict[str, Array]] = {}
        self._handles, self._owner = _Handles(MAX_OPEN_FILES), os.getpid()

    def __len__(self) -> int:
        return len(self._anchors)

    def batch(self, indices: Sequence[int], lend: bool = False) -> dict[str, Any]:
        anchors, buffers = self._anchors[list(indices)], SharedBuffers()
        allocate, to_tensor = (buffers.allocate, buffers.lend) if lend else (recycled, torch.from_numpy)
        pixels = {key: allocate((len(anchors), *size, 3), np.uint8) for key, size in self._sources.cameras.items()}
        states, actions = [], []
        for sample, (index, frame) in enumerate(anchors.tolist()):
            with naming(self._sources.episodes[index]):
                streams, features = self._handle(index).cameras, self._cached(index)
                for key, batch in pixels.items():
                    streams[key].decode_into(frame, batch[sample])
            states.append(features[STATE][frame])
            actions.append(features[ACTION][frame : frame + self._horizon])
        columns = {key: np.moveaxis(batch, -1, 1) for key, batch in pixels.items()} | {
            STATE: np.stack(states),
            ACTION: np.stack(actions),
            f"{ACTION}_is_pad": np.zeros((len(anchors), self._horizon), bool),
            "episode_index": anchors[:, 0].copy(),
            "frame_index": anchors[:, 1].copy(),
        }
        return {key: to_tensor(values) for key, values in columns.items()}

    def payloads(self, position: int) -> list[bytes]:
        """One window's pictures, still encoded."""
        index, frame = self._anchors[position].tolist()
        return [bytes(self._handle(index).cameras[key].payload(frame)) for key in self._sources.cameras]

    def _handle(self, index: int) -> _Handle:
        if self._owner != os.getpid():  # Forked workers would share each file's position.
            self._handles.clear()
            self._owner = os.getpid()
        if index not in self._handles:
            episode = self._sources.episodes[index]
            layout = self._sources.layouts[episode.layout]
            self._handles[index] = _Handle(episode, layout.colour_cameras, resampled=layout.alignment is not None)
        return self._handles[index]

    def _cached(self, index: int) -> dict[str, Array]:
        if index not in self._features:
            episode = self._sources.episodes[index]
            features = canonical(self._handle(index).file, episode, self._sources.layouts[episode.layout])
            if self._normalizer:
                features = {key: self._normalizer.normalize(key, values) for key, values in features.items()}
            self._features[index] = features
        return self._features[index]


def canonical(file: File, episode: SourceEpisode, layout: Layout) -> dict[str, Array]:
    """The float32 state and action of every frame of a file."""
    rows = slice(None if layout.alignment else episode.frame_count)
    made = layout.recipe.apply(
        {name: aligned(file.dataset(name)[rows], episode.frame_count) for name in layout.recipe.signals}
    )
    for frame in episode.held:
        made[ACTION][frame] = made[STATE][frame]
    return made


@contextmanager
def naming(episode: SourceEpisode) -> Iterator[None]:
    """A file that fails ends the benchmark, since the back ends could no longer agree."""
    try:
        with reading():
            yield
    except BadEpisode as error:
        raise RobomindError(f"{episode.path}: {error}") from error
