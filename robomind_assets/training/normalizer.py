"""Normalisation by a release's train statistics, and its inverse for deployment."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from robomind_assets.errors import unknown

# A joint that barely moves in training must not have its noise blown up to unit size.
STD_FLOOR = 1e-2

Values = TypeVar("Values")


@dataclass(frozen=True)
class Normalizer:
    """Takes NumPy arrays, and torch tensors on any device. `Normalizer(**vars(it))` survives JSON."""

    mean: dict[str, list[float]]
    scale: dict[str, list[float]]

    @classmethod
    def from_statistics(cls, statistics: Mapping[str, Mapping[str, Any]]) -> "Normalizer":
        return cls(
            {key: each["mean"].tolist() for key, each in statistics.items()},
            {key: np.maximum(each["std"], STD_FLOOR).tolist() for key, each in statistics.items()},
        )

    def normalize(self, key: str, values: Values) -> Values:
        mean, scale = self._like(key, values)
        return (values - mean) / scale  # type: ignore[no-any-return]

    def denormalize(self, key: str, values: Values) -> Values:
        mean, scale = self._like(key, values)
        return values * scale + mean  # type: ignore[no-any-return]

    def _like(self, key: str, values: Any) -> tuple[Any, Any]:
        if key not in self.mean:
            raise unknown("feature", key, self.mean)
        both = [self.mean[key], self.scale[key]]
        if hasattr(values, "new_tensor"):
            mean, scale = (values if values.is_floating_point() else values.float()).new_tensor(both)
        else:
            mean, scale = np.array(both, np.float32)
        return mean, scale
