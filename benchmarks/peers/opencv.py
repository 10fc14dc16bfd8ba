"""The dataset that a careful engineer writes for HDF5: h5py with open files and cached signals, and OpenCV."""

from typing import Any

import cv2
import h5py
import numpy as np
import torch
from torch.utils.data import Dataset

from robomind_assets.benchmark.experiment import Sources
from robomind_assets.benchmark.hdf5 import canonical
from robomind_assets.formats.hdf5.file import open_file
from robomind_assets.model.layout import ACTION, STATE, Array


class OpenCvWindows(Dataset[Any]):
    """Resizing is bilinear, the quickest that is fit for training."""

    def __init__(self, sources: Sources, anchors: Array, horizon: int, size: tuple[int, int] | None) -> None:
        self._episodes, self._anchors, self._horizon, self._size = sources.episodes, anchors, horizon, size
        self._files = {index: h5py.File(each.path, "r", locking=False) for index, each in sources.episodes.items()}
        self._features, self._cameras = {}, {}
        for index, file in self._files.items():
            layout = sources.layouts[sources.episodes[index].layout]
            with open_file(sources.episodes[index].path, None) as opened:
                self._features[index] = canonical(opened, sources.episodes[index], layout)
            self._cameras[index] = [
                (each, file[each.source]) for each in layout.colour_cameras if each.key in sources.cameras
            ]

    def __getitem__(self, position: int) -> dict[str, Any]:
        index, frame = self._anchors[position].tolist()
        features = self._features[index]
        sample = {STATE: features[STATE][frame], ACTION: features[ACTION][frame : frame + self._horizon]}
        for camera, stream in self._cameras[index]:
            data = np.frombuffer(stream[frame * len(stream) // self._episodes[index].frame_count], np.uint8)
            pixels: Any = cv2.imdecode(data, cv2.IMREAD_COLOR)
            pixels = cv2.resize(pixels, self._size[::-1]) if self._size else pixels
            sample[camera.key] = pixels if camera.colour_order == "rgb" else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
        return {key: torch.from_numpy(values) for key, values in sample.items()}

    def close(self) -> None:
        for file in self._files.values():
            file.close()
