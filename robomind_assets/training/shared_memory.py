"""Batch memory that is used again once the last view of a batch is gone.

Fresh memory costs a page fault every 4 KB, which can be as slow as decoding the pictures that go into it. A buffer
that a DataLoader worker lends to the main process ends in a byte that says so, and the borrower clears it.
"""

import math
import os
import weakref
from collections import deque
from typing import Any

import numpy as np
import torch

from robomind_assets.model.layout import Array

MOST_BUFFERS = 64
MOST_SPARE = 12

_buffers: deque[torch.Tensor] = deque(maxlen=MOST_BUFFERS)
_spare: deque[bytearray] = deque(maxlen=MOST_SPARE)


def recycled(shape: tuple[int, ...], dtype: Any) -> Array:
    """`np.empty` for arrays that stay in this process."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    for _ in range(len(_spare)):
        if len(buffer := _spare.pop()) == size:  # The last used is the likeliest to be in the CPU's cache.
            break
        _spare.appendleft(buffer)
    else:
        buffer = bytearray(size)
    values: Array = np.ndarray(shape, dtype, buffer)
    weakref.finalize(values, _spare.append, buffer).atexit = False
    return values


class SharedBuffers:
    """The buffers of one batch."""

    def __init__(self) -> None:
        self._by_address: dict[int, torch.Tensor] = {}

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        buffer = next((buffer for buffer in _buffers if len(buffer) == size + 1 and not buffer[-1]), None)
        if buffer is None:
            # As default_collate does; `share_memory_` would copy.
            storage = torch.UntypedStorage._new_shared(size + 1)  # type: ignore[no-untyped-call]
            _buffers.append(buffer := torch.empty(0, dtype=torch.uint8).set_(storage))
        buffer[-1] = 1
        self._by_address[buffer.data_ptr()] = buffer
        return np.ndarray(shape, dtype, buffer.numpy())

    def lend(self, values: Array) -> object:
        """Something that arrives in the main process as a tensor of these values."""
        buffer = self._by_address.get(values.ctypes.data)
        return torch.from_numpy(values) if buffer is None else _Loan(buffer, values)


class _Loan:
    def __init__(self, buffer: torch.Tensor, values: Array) -> None:
        self._arguments = buffer, values.shape, values.dtype.str, values.strides

    def __reduce__(self) -> tuple[Any, ...]:
        return _borrow, self._arguments


def _borrow(buffer: torch.Tensor, shape: tuple[int, ...], dtype: str, strides: tuple[int, ...]) -> torch.Tensor:
    values: Array = np.ndarray(shape, dtype, buffer.numpy(), strides=strides)
    # The tensor's storage keeps `values` alive for as long as any view of it is.
    weakref.finalize(values, _give_back, buffer, os.getpid()).atexit = False
    return torch.from_numpy(values)


def _give_back(buffer: torch.Tensor, borrower: int) -> None:
    if os.getpid() == borrower:  # A forked child may drop its copy while the parent still reads.
        buffer[-1] = 0
