"""Keeping the components that a robot lacks out of a LeRobot policy's loss.

No policy takes such a mask. ACT, Diffusion and others take the error of each number with torch's `l1_loss` or
`mse_loss` before they average, so the mask is applied there.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.nn import functional

log = logging.getLogger("robomind_assets")


class MaskedLoss:
    def __init__(self) -> None:
        self._mask: torch.Tensor | None = None
        self._applied = self._warned = False

    def expect(self, mask: torch.Tensor | None) -> None:
        """The (batch, slots) mask of the batch that the policy gets next."""
        if self._mask is not None and not (self._applied or self._warned):
            log.warning(
                "This policy computes its loss in its own way, so it learns 0 for the slots that a robot lacks."
            )
            self._warned = True
        self._mask = mask

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            patch.object(functional, "l1_loss", self._masked(functional.l1_loss)),
            patch.object(functional, "mse_loss", self._masked(functional.mse_loss)),
        ):
            yield

    def _masked(self, loss: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def masked(*arguments: Any, **options: Any) -> torch.Tensor:
            errors, mask = loss(*arguments, **options), self._mask
            if mask is None or errors.ndim != 3 or len(errors) != len(mask) or errors.shape[2] < mask.shape[1]:
                return errors
            self._applied = True
            # Scaled so that the policy's mean over all slots is the mean over those that are there.
            weights = mask / mask.float().mean(dim=1, keepdim=True)
            # Some policies pad the action further, and cut the errors back afterwards.
            weights = functional.pad(weights, (0, errors.shape[2] - mask.shape[1]))
            return errors * weights[:, None].to(errors)

        return masked
