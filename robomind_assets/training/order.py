"""The order of an epoch's samples, and each rank's share of it. Both follow from the seed and the epoch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import Array
from robomind_assets.training.runs import Mixing

NOT_RESUMABLE_WHEN_PREPARED = (
    "A loader that Accelerate has prepared keeps no position, so state_dict and load_state_dict do not apply. "
    "Resume with the prepared loader's set_epoch, and accelerator.skip_first_batches."
)


@dataclass(frozen=True)
class Order:
    """One rank's batches of one epoch. Every rank gets as many, by repeating or dropping the last few samples.

    A `rank` or `world_size` of None is that of `torch.distributed` at the time of use: Lightning starts the process
    group after it has been given the loader.

    With a `mixing` the samples come in runs, and a rank's batches go in turn to `pools` workers.
    """

    samples: int
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    rank: int | None
    world_size: int | None
    epoch: int = 0
    first_batch: int = 0
    mixing: Mixing | None = None
    pools: int = 1

    def shard(self) -> tuple[int, int]:
        """The rank and the world size."""
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank, world_size = self.rank, self.world_size
        if rank is None:
            rank = torch.distributed.get_rank() if distributed else 0
        if world_size is None:
            world_size = torch.distributed.get_world_size() if distributed else 1
        if not 0 <= rank < world_size:
            raise RobomindError(f"rank={rank} and world_size={world_size} cannot both be right.")
        return rank, world_size

    def of_all_ranks(self) -> Array:
        """For a trainer that deals the batches out to the ranks in turn."""
        if self.mixing:
            pools = self.pools * self.shard()[1]
            return self.mixing.batches(self._random(), np.arange(self.samples), self.batch_size, pools)
        return self._random().permutation(self.samples) if self.shuffle else np.arange(self.samples)

    def _random(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.epoch])

    def _parts(self, total: int, size: int) -> int:
        return total // size if self.drop_last else -(-total // size)

    def __len__(self) -> int:
        return self._parts(self._parts(self.samples, self.shard()[1]), self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        rank, world_size = self.shard()
        count = self._parts(self.samples, world_size)
        if self.mixing:
            share = (rank * count + np.arange(min(count, len(self) * self.batch_size))) % self.samples
            own = self.mixing.batches(self._random(), share, self.batch_size, self.pools)
        else:
            own = self.of_all_ranks()[np.arange(rank, count * world_size, world_size) % self.samples]
        for batch in range(self.first_batch, len(self)):
            yield own[batch * self.batch_size : (batch + 1) * self.batch_size].tolist()


class EpochSampler(DistributedSampler[int]):
    """Holds the epoch and the position in it, since trainers call `set_epoch` on a loader's sampler.

    Lightning leaves a loader with a `DistributedSampler` as it is, and that loader reads one rank's share of `order`.
    Accelerate builds its own loader around the sampler and shards that, so iterating gives the samples of all ranks.
    """

    def __init__(self, order: Order) -> None:
        super().__init__(range(order.samples), 1, 0, order.shuffle, order.seed)  # type: ignore[arg-type]
        self.order, self.batches_taken, self._pools = order, 0, order.pools
        self.restored = self.read_by_another_loader = False

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A position restored within that same epoch is kept."""
        if self.batches_taken or epoch != self.epoch:
            self.move_to(epoch, 0)

    def move_to(self, epoch: int, first_batch: int, pools: int | None = None) -> None:
        """An epoch that was begun with another number of `pools` has to be finished in that order."""
        self.order = replace(self.order, epoch=epoch, first_batch=first_batch, pools=pools or self._pools)
        self.epoch, self.batches_taken = epoch, 0

    def __iter__(self) -> Iterator[int]:
        if (self.order.world_size or 1) > 1:
            raise RobomindError("Accelerate shards the loader that it prepares. Leave out rank and world_size.")
        if self.restored:
            raise RobomindError(NOT_RESUMABLE_WHEN_PREPARED)
        self.read_by_another_loader = True
        return map(int, self.order.of_all_ranks())
