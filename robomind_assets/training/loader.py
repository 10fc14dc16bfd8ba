"""A DataLoader that takes whole batches from its dataset, and shuffles, shards and resumes by arithmetic."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from robomind_assets.errors import RobomindError


class Samples(Dataset[Any]):
    """A map-style dataset that reads many samples at once."""

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def batch(self, indices: Sequence[int], lend: bool = False) -> Any:
        """What `default_collate` makes of these samples. `lend` is for `Loader`'s workers."""
        return default_collate(self.__getitems__(indices))

    def expect(self, indices: Sequence[int]) -> None:
        """These samples will be read next, so an object store may be asked for them now."""

    def loader(
        self,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> "Loader":
        """Rank and world size default to those of `torch.distributed`. Other options go to `DataLoader`."""
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if rank is None:
            rank = torch.distributed.get_rank() if distributed else 0
        if world_size is None:
            world_size = torch.distributed.get_world_size() if distributed else 1
        if batch_size < 1 or not 0 <= rank < world_size:
            raise RobomindError(
                f"batch_size={batch_size}, rank={rank} and world_size={world_size} cannot all be right."
            )
        return Loader(self, Order(len(self), batch_size, shuffle, seed, drop_last, rank, world_size), **options)


@dataclass
class Order:
    """One rank's batches of one epoch. Every rank gets as many, by repeating or dropping the last few samples."""

    samples: int
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    rank: int
    world_size: int
    epoch: int = 0
    first_batch: int = 0
    workers: int = 0

    @property
    def _per_rank(self) -> int:
        return self.samples // self.world_size if self.drop_last else -(-self.samples // self.world_size)

    def __len__(self) -> int:
        return self._per_rank // self.batch_size if self.drop_last else -(-self._per_rank // self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        order = (
            np.random.default_rng([self.seed, self.epoch]).permutation(self.samples)
            if self.shuffle
            else np.arange(self.samples)
        )
        own = order[np.arange(self.rank, self._per_rank * self.world_size, self.world_size) % self.samples]
        own = own[: len(self) * self.batch_size]

        def indices(batch: int) -> Any:
            return own[batch * self.batch_size : (batch + 1) * self.batch_size].tolist()

        for batch in range(self.first_batch, len(self)):
            yield _Turn(indices(batch), indices(batch + self.workers)) if self.workers else indices(batch)


class _Turn(list[int]):
    """A batch's indices, with those of the same worker's next batch. Torch deals batches out in turn."""

    def __init__(self, indices: list[int], following: list[int]) -> None:
        super().__init__(indices)
        self.following = following


class Loader(DataLoader[Any]):
    """Each pass is the next epoch. After `load_state_dict`, the next pass finishes the epoch that was under way."""

    def __init__(self, samples: Samples, order: Order, **options: Any) -> None:
        super().__init__(_Batches(samples), batch_sampler=order, collate_fn=_as_it_is, **options)
        self._order, self._epoch, self._done, self._begun = order, 0, 0, False
        # Only workers read ahead: the main process may fork, which is unsafe while requests are under way.
        order.workers = self.num_workers if self.in_order else 0

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._begun:
            self.set_epoch(self._epoch + 1)
        self._order.epoch, self._order.first_batch, self._begun = self._epoch, self._done, True
        return self._counted(super().__iter__())

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        # Workers read ahead of the loop, so progress is what has been handed over, not what has been asked for.
        for batch in batches:
            self._done += 1
            yield batch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A position restored within that same epoch is kept."""
        if epoch != self._epoch or self._begun:
            self._epoch, self._done, self._begun = epoch, 0, False

    def state_dict(self) -> dict[str, int]:
        finished = self._done >= len(self._order)
        position = {"epoch": self._epoch + finished, "batches_done": 0 if finished else self._done}
        return self._shape() | position

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        for name, value in self._shape().items():
            if state[name] != value:
                raise RobomindError(
                    f"The saved loader had {name}={state[name]} and this one has {value}. "
                    "Resume with the same release and options, or start a new epoch with set_epoch."
                )
        self._epoch, self._done, self._begun = state["epoch"], state["batches_done"], False

    def _shape(self) -> dict[str, int]:
        names = ("samples", "batch_size", "shuffle", "seed", "drop_last", "world_size")
        return {name: getattr(self._order, name) for name in names}


@dataclass(frozen=True)
class _Batches(Dataset[Any]):
    samples: Samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        return self.samples[index]

    def __getitems__(self, indices: Sequence[int]) -> Any:
        if isinstance(indices, _Turn):
            self.samples.expect([*indices, *indices.following])
        return self.samples.batch(indices, lend=get_worker_info() is not None)


def _as_it_is(batch: Any) -> Any:
    return batch
