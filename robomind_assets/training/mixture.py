"""Several datasets as one, each with its share of the samples."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from robomind_assets.dataset.anchors import in_range
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import Array
from robomind_assets.training.loader import Samples
from robomind_assets.training.windows import Windows


class Mixture(Samples):
    """An epoch holds every sample at least once: datasets that are small for their weight are repeated.

    Samples gain `dataset_index`. Without weights, the datasets are simply joined.
    """

    def __init__(self, datasets: Sequence[Windows], weights: Sequence[float] | None = None) -> None:
        self._datasets = list(datasets)
        sizes = np.array([len(each) for each in self._datasets])
        shares = sizes if weights is None else np.array(weights, float)
        if not len(sizes) or shares.shape != sizes.shape or not all(0 < share < math.inf for share in shares):
            raise RobomindError(f"Give one positive weight to each of at least one dataset, not {weights!r}.")
        first = self._datasets[0].features
        for number, other in enumerate(each.features for each in self._datasets):
            if key := next((key for key in first | other if first.get(key) != other.get(key)), None):
                raise RobomindError(
                    f"Datasets 0 and {number} differ in {key}: {first.get(key, 'absent')} against "
                    f"{other.get(key, 'absent')}. Give them the same columns, offsets and image_size."
                )
        slots = np.maximum(sizes, np.round(shares * (sizes / shares).max()).astype(np.int64))
        self._starts = np.concatenate([[0], np.cumsum(slots)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        samples: list[Any] = [None] * len(indices)
        for number, (dataset, places, own) in enumerate(self._shares(indices)):
            for place, sample in zip(places, dataset.__getitems__(own), strict=True):
                samples[place] = (
                    sample | {"dataset_index": torch.tensor(number)} if isinstance(sample, dict) else sample
                )
        return samples

    def expect(self, indices: Sequence[int]) -> None:
        for dataset, _, own in self._shares(indices):
            dataset.expect(own)

    def _shares(self, indices: Sequence[int]) -> Iterator[tuple[Windows, Array, list[int]]]:
        """Each dataset, with the places of its samples among these, and its own indices of them."""
        wanted = in_range(indices, len(self))
        owners = np.searchsorted(self._starts, wanted, side="right") - 1
        for number, dataset in enumerate(self._datasets):
            places, (start, stop) = np.flatnonzero(owners == number), self._starts[number : number + 2]
            # Repeats are spread evenly over the dataset, not heaped on its first episodes.
            yield dataset, places, ((wanted[places] - start) * len(dataset) // (stop - start)).tolist()
