"""A DataLoader that takes whole batches from its dataset, and shuffles, shards and resumes by arithmetic."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, tee
from typing import Any

from torch import Generator
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from robomind_assets.dataset.options import flag, whole_number
from robomind_assets.model.errors import RobomindError, unknown
from robomind_assets.training.order import NOT_RESUMABLE_WHEN_PREPARED, EpochSampler, Order

PASSED_ON = inspect.signature(DataLoader).parameters.keys() - {"batch_size", "shuffle", "drop_last"}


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
        seed: int | None = None,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        num_workers: int = 0,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory: bool = False,
        in_order: bool = True,
        timeout: float = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        **options: Any,
    ) -> "Loader":
        """A `DataLoader` that decodes straight into each batch. Each pass is the next epoch, and it can resume.

        Args:
            batch_size: Samples in a batch, on each rank.
            shuffle: Draw a new order for every epoch.
            seed: With the epoch, it decides the order. By default 0.
            drop_last: Drop the samples that do not fill a batch on every rank, instead of repeating a few.
            rank: This process's share of each epoch. By default that of `torch.distributed`.
            world_size: The number of shares, likewise.
            num_workers: Processes that read batches. With 0, this one does.
            prefetch_factor: Batches that each worker reads ahead.
            persistent_workers: Keep the workers between epochs.
            pin_memory: Copy batches to page-locked memory, for a faster transfer to a GPU.
            in_order: With False, batches may overtake each other, and a position within an epoch cannot be saved.
            timeout: Seconds to wait for a worker's batch, or 0 for no limit.
            collate_fn: Makes a batch from a list of samples. It costs one more copy of the pictures.
            worker_init_fn: Called in each worker with its number.
            multiprocessing_context: "fork", "spawn" or "forkserver".
            generator: Seeds the workers, but not the order.
            options: Any further option of `DataLoader`, but for its samplers.
        """
        options |= {name: value for name, value in locals().items() if name in PASSED_ON}
        if flag("shuffle", shuffle) and seed is None and generator is not None:
            raise RobomindError(
                "generator seeds the workers, but not the order, which every rank must agree on. "
                "Pass seed= as well, with the same number on every rank."
            )
        order = Order(
            len(self),
            whole_number("batch_size", batch_size, 1),
            bool(shuffle),
            whole_number("seed", 0 if seed is None else seed, 0),
            flag("drop_last", drop_last),
            rank,
            world_size,
        )
        order.shard()  # A rank that cannot be right is refused here, and not at the first batch.
        return Loader(self, order, **options)


class Loader(DataLoader[Any]):
    """Each pass is the next epoch. After `load_state_dict`, the next pass finishes the epoch that was under way."""

    sampler: EpochSampler

    def __init__(self, samples: Samples, order: Order, **options: Any) -> None:
        _check_options(options)
        sampler = EpochSampler(order)
        batches = _Batches(samples, sampler, options.pop("collate_fn", None))
        super().__init__(
            batches, order.batch_size, sampler=sampler, drop_last=order.drop_last, collate_fn=_as_it_is, **options
        )

    @property
    def _index_sampler(self) -> "_Turns":
        """What torch takes batches and the length from. `batch_sampler` has those of all ranks, for Accelerate."""
        # Only workers read ahead: the main process may fork, which is unsafe while requests are under way.
        return _Turns(self.sampler, self.num_workers if self.in_order else 0)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self.sampler.batches_taken:
            self.set_epoch(self.sampler.epoch + 1)
        self.sampler.read_by_another_loader = False
        return self._counted(super().__iter__(), self.sampler.order)

    def _counted(self, batches: Iterator[Any], order: Order) -> Iterator[Any]:
        if order != self.sampler.order:  # Lightning sets the epoch after it has made the iterator.
            batches = super().__iter__()
        # Workers read ahead of the loop, so progress is what has been handed over, not what has been asked for.
        for batch in batches:
            self.sampler.batches_taken += 1
            yield batch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A position restored within that same epoch is kept."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        if self.sampler.read_by_another_loader:
            raise RobomindError(NOT_RESUMABLE_WHEN_PREPARED)
        order, taken = self.sampler.order, self.sampler.batches_taken
        if order.first_batch + taken >= len(order):
            return self._shape() | {"epoch": order.epoch + 1, "batches_done": 0}
        if taken and self.num_workers > 1 and not self.in_order:
            raise RobomindError(
                "With in_order=False batches overtake each other, so a position within an epoch cannot be saved. "
                "Save between epochs, or leave out in_order."
            )
        return self._shape() | {"epoch": order.epoch, "batches_done": order.first_batch + taken}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if self.sampler.read_by_another_loader:
            raise RobomindError(NOT_RESUMABLE_WHEN_PREPARED)
        for name, value in self._shape().items():
            if state[name] != value:
                raise RobomindError(
                    f"The saved loader had {name}={state[name]} and this one has {value}. "
                    "Resume with the same release and options, or start a new epoch with set_epoch."
                )
        self.sampler.move_to(state["epoch"], state["batches_done"])
        self.sampler.restored = True

    def _shape(self) -> dict[str, int]:
        order, names = self.sampler.order, ("samples", "batch_size", "shuffle", "seed", "drop_last")
        return {name: getattr(order, name) for name in names} | {"world_size": order.shard()[1]}


def _check_options(options: Mapping[str, Any]) -> None:
    known = inspect.signature(DataLoader).parameters
    for name, value in options.items():
        if name in ("sampler", "batch_sampler"):
            raise RobomindError(
                f"loader() chooses the order itself, and takes no {name}. For another order, or for Lightning's "
                "predict, use torch.utils.data.DataLoader(windows, ...)."
            )
        if name not in known:
            raise unknown("option", name, [*known, "seed", "rank", "world_size"])
        if isinstance(known[name].default, bool):
            flag(name, value)


class _Turn(list[int]):
    """A batch's indices, with those of the same worker's next batch. Torch deals batches out in turn."""

    def __init__(self, indices: list[int], following: list[int]) -> None:
        super().__init__(indices)
        self.following = following


@dataclass(frozen=True)
class _Turns:
    """This rank's batches, of whichever epoch the sampler is at. Persistent workers keep one for every epoch."""

    sampler: EpochSampler
    workers: int

    def __len__(self) -> int:
        return len(self.sampler.order)

    def __iter__(self) -> Iterator[list[int]]:
        if not self.workers:
            return iter(self.sampler.order)
        batches, ahead = tee(self.sampler.order)
        following = islice(ahead, self.workers, None)
        return (_Turn(indices, next(following, [])) for indices in batches)


@dataclass(frozen=True)
class _Batches(Dataset[Any]):
    samples: Samples
    sampler: EpochSampler
    collate: Callable[[list[Any]], Any] | None

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        return self.samples[index]

    def __getitems__(self, indices: Sequence[int]) -> Any:
        if isinstance(indices, _Turn):
            self.samples.expect([*indices, *indices.following])
        if self.collate:
            return self.collate(self.samples.__getitems__(indices))
        return self.samples.batch(indices, lend=get_worker_info() is not None)

    def set_epoch(self, epoch: int) -> None:
        """Accelerate calls this when it cannot reach the sampler, as after `skip_first_batches` on several ranks."""
        self.sampler.set_epoch(epoch)


def _as_it_is(batch: Any) -> Any:
    return batch
