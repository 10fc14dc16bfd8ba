"""A DataLoader that takes whole batches from its dataset, and shuffles, shards and resumes by arithmetic."""

import inspect
import logging
import multiprocessing
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Literal

from torch import Generator
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from robomind_assets.dataset.options import flag, positive_number, whole_number
from robomind_assets.dataset.runs import Runs
from robomind_assets.model.errors import RobomindError, unknown
from robomind_assets.training.order import NOT_RESUMABLE_WHEN_PREPARED, EpochSampler, Order
from robomind_assets.training.runs import POOL_MEGABYTES, SAMPLES_AHEAD, Mixing, OpenRuns

log = logging.getLogger("robomind_assets")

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

    def runs(self) -> Iterator[Runs]:
        """Ways to group the samples whose video is decoded together, from the longest runs to the shortest."""
        return iter(())

    def loader(
        self,
        batch_size: int = 1,
        shuffle: bool | Literal["runs"] = False,
        *,
        seed: int | None = None,
        pool_megabytes: float = POOL_MEGABYTES,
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
    ) -> Loader:
        """A `DataLoader` that decodes straight into each batch. Each pass is the next epoch, and it can resume.

        Args:
            batch_size: Samples in a batch, on each rank.
            shuffle: Draw a new order for every epoch. True is uniform. "runs" reads video several times faster: each
                worker decodes short runs of frames once, and mixes their samples in a pool.
            seed: With the epoch, it decides the order. By default 0. In runs, so do `num_workers` and `batch_size`.
            pool_megabytes: The most that each worker keeps for `shuffle="runs"`. More mixes more runs at a time.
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
            multiprocessing_context: "fork", "spawn" or "forkserver". By default "fork" on Linux, unless the program
                has set "spawn" as its start method.
            generator: Seeds the workers, but not the order.
            options: Any further option of `DataLoader`, but for its samplers.
        """
        options |= {name: value for name, value in locals().items() if name in PASSED_ON}
        if isinstance(shuffle, str) and shuffle != "runs":
            raise RobomindError(f'shuffle is {shuffle!r}. It must be True, False or "runs".')
        in_runs = isinstance(shuffle, str)
        if in_runs and num_workers > 1 and not in_order:
            raise RobomindError('shuffle="runs" gives each worker its own batches, in turn. Leave out in_order=False.')
        if (in_runs or flag("shuffle", shuffle)) and seed is None and generator is not None:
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
        pool_bytes = int(positive_number("pool_megabytes", pool_megabytes) * 1e6)
        return Loader(self, order, pool_bytes if in_runs else None, **options)


class Loader(DataLoader[Any]):
    """Each pass is the next epoch. After `load_state_dict`, the next pass finishes the epoch that was under way."""

    sampler: EpochSampler

    def __init__(self, samples: Samples, order: Order, pool_bytes: int | None = None, **options: Any) -> None:
        """With `pool_bytes`, it shuffles in runs."""
        _check_options(options)
        if options.get("num_workers") and options.get("multiprocessing_context") is None:
            options["multiprocessing_context"] = _start_method()
        self._pool_bytes, self._open_runs = pool_bytes, None
        if pool_bytes is not None and (mixing := Mixing.within(pool_bytes, order.batch_size, samples.runs())):
            order = replace(order, mixing=mixing, pools=max(1, options.get("num_workers", 0)))
            self._open_runs = OpenRuns(mixing.runs, pool_bytes)
        sampler = EpochSampler(order)
        batches = _Batches(samples, sampler, options.pop("collate_fn", None), self._open_runs)
        super().__init__(
            batches, order.batch_size, sampler=sampler, drop_last=order.drop_last, collate_fn=_as_it_is, **options
        )

    @property
    def _index_sampler(self) -> _Turns:
        """What torch takes batches and the length from. `batch_sampler` has those of all ranks, for Accelerate."""
        # Only workers read ahead: the main process may fork, which is unsafe while requests are under way.
        return _Turns(self.sampler, self.num_workers if self.in_order else 0)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self.sampler.batches_taken:
            self.set_epoch(self.sampler.epoch + 1)
        self.sampler.read_by_another_loader = False
        if self._open_runs:
            self._open_runs.close()  # An epoch that was left early leaves runs open.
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

    def state_dict(self) -> dict[str, Any]:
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
        position = {"epoch": order.epoch, "batches_done": order.first_batch + taken}
        return self._shape() | position | ({"pools": order.pools} if order.mixing and position["batches_done"] else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.sampler.read_by_another_loader:
            raise RobomindError(NOT_RESUMABLE_WHEN_PREPARED)
        for name, value in self._shape().items():
            if state[name] != value:
                raise RobomindError(
                    f"The saved loader had {name}={state[name]} and this one has {value}. "
                    "Resume with the same release and options, or start a new epoch with set_epoch."
                )
        self.sampler.move_to(state["epoch"], state["batches_done"], state.get("pools"))
        if state.get("pools") not in (None, max(1, self.num_workers)):
            log.warning("This epoch was begun with another num_workers. It keeps its order, and is read more slowly.")
        self.sampler.restored = True

    def _shape(self) -> dict[str, Any]:
        order, names = self.sampler.order, ("samples", "batch_size", "shuffle", "seed", "drop_last")
        shape = {name: getattr(order, name) for name in names} | {"world_size": order.shard()[1]}
        if self._pool_bytes is None:
            return shape
        # These follow from the cameras, their size and their offsets, which a uniform order does not depend on.
        runs, span = (len(order.mixing.runs.bounds) - 1, order.mixing.span) if order.mixing else (order.samples, 0)
        return shape | {"shuffle": "runs", "pool_megabytes": self._pool_bytes / 1e6, "runs": runs, "run_span": span}


def _start_method() -> str | None:
    """Under Python's default, forkserver, each epoch's workers import torch and the user's script again."""
    return "fork" if sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) != "spawn" else None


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
    """A batch's indices, with the same worker's next batches. Torch deals batches out in turn."""

    def __init__(self, indices: list[int], following: list[list[int]]) -> None:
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
        order = self.sampler.order
        if not self.workers:
            return iter(order)
        return self._with_following(iter(order), -(-SAMPLES_AHEAD // order.batch_size) if order.mixing else 1)

    def _with_following(self, batches: Iterator[list[int]], turns: int) -> Iterator[_Turn]:
        ahead = deque(islice(batches, turns * self.workers))
        while ahead:
            ahead.extend(islice(batches, 1))
            yield _Turn(ahead.popleft(), list(islice(ahead, self.workers - 1, None, self.workers)))


@dataclass(frozen=True)
class _Batches(Dataset[Any]):
    samples: Samples
    sampler: EpochSampler
    collate: Callable[[list[Any]], Any] | None
    open_runs: OpenRuns | None

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        return self.samples[index]

    def __getitems__(self, indices: Sequence[int]) -> Any:
        following = indices.following if isinstance(indices, _Turn) else None
        if self.open_runs:
            with self.open_runs.reading(indices, following or (), self.samples.expect):
                return self._read(indices)
        if following is not None:
            self.samples.expect(list(chain(indices, *following)))
        return self._read(indices)

    def _read(self, indices: Sequence[int]) -> Any:
        if self.collate:
            return self.collate(self.samples.__getitems__(indices))
        return self.samples.batch(indices, lend=get_worker_info() is not None)

    def set_epoch(self, epoch: int) -> None:
        """Accelerate calls this when it cannot reach the sampler, as after `skip_first_batches` on several ranks."""
        self.sampler.set_epoch(epoch)


def _as_it_is(batch: Any) -> Any:
    return batch
