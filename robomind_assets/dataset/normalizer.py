"""Normalisation by a release's train statistics, and its inverse for deployment."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from robomind_assets.model.errors import unknown

# A joint that barely moves in training must not have its noise blown up to unit size.
STD_FLOOR = 1e-2


@dataclass(frozen=True)
class Normalizer:
    """Takes NumPy arrays, and torch tensors on any device. `Normalizer(**vars(it))` survives JSON.

    `mean` is what becomes 0, and `scale` what becomes 1. Each has a number per component, or a list of those per step.
    """

    mean: dict[str, list[Any]]
    scale: dict[str, list[Any]]

    @classmethod
    def from_statistics(cls, statistics: Mapping[str, Mapping[str, Any]]) -> Normalizer:
        return cls(
            {key: own["mean"].tolist() for key, own in statistics.items()},
            {key: np.maximum(own["std"], STD_FLOOR).tolist() for key, own in statistics.items()},
        )

    def normalize[Values](self, key: str, values: Values) -> Values:
        mean, scale = self._like(key, values)
        normalized = (values - mean) / scale
        # A model in half precision takes its inputs in that type.
        return normalized.to(values.dtype) if _is_float_tensor(values) else normalized  # type: ignore[no-any-return, attr-defined]

    def denormalize[Values](self, key: str, values: Values) -> Values:
        """In float32 at least: bfloat16 would round a joint near 2.5 radians to steps of a degree."""
        mean, scale = self._like(key, values)
        return values * scale + mean  # type: ignore[no-any-return]

    def _like(self, key: str, values: Any) -> tuple[Any, Any]:
        if key not in self.mean:
            raise unknown("feature", key, self.mean)
        both = [self.mean[key], self.scale[key]]
        if hasattr(values, "new_tensor"):
            import torch

            mean, scale = values.new_tensor(both, dtype=torch.promote_types(values.dtype, torch.float32))
        else:
            mean, scale = np.array(both, np.float32)
        return mean, scale


def _is_float_tensor(values: Any) -> bool:
    return hasattr(values, "new_tensor") and bool(values.is_floating_point())
