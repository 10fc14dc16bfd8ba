"""`robomind train --shuffle runs`: the trainer's own samples and position, in the order of `shuffle="runs"`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from robomind_assets.model.layout import Array
from robomind_assets.training.loader import PASSED_ON, Samples
from robomind_assets.training.order import Order
from robomind_assets.training.runs import POOL_MEGABYTES, Mixing, OpenRuns


def in_runs(loader: Any, first_pools: int | None = None) -> Any:
    """LeRobot's training loader, reading in runs. `first_pools` are those of an epoch that is being resumed."""
    dataset, sampler, pool_bytes = loader.dataset, loader.sampler, POOL_MEGABYTES * 10**6
    frames: Samples = dataset if isinstance(dataset, Samples) else dataset.reader.frames
    # Some policies drop the first or last frames of each episode.
    kept = None if len(sampler) == len(dataset) else np.sort(sampler.indices)
    choices = (runs if kept is None else runs.among(kept) for runs in frames.runs())
    if not (mixing := Mixing.within(pool_bytes, loader.batch_size, choices)):
        return loader
    pools = max(1, loader.num_workers)
    order = Order(len(sampler), loader.batch_size, True, sampler.seed, False, None, None, mixing=mixing, pools=pools)
    options = {name: getattr(loader, name) for name in PASSED_ON - {"dataset", "sampler", "batch_sampler"}}
    pooled = _Pooled(dataset, frames, kept, OpenRuns(mixing.runs, pool_bytes))
    return DataLoader(pooled, loader.batch_size, sampler=_Sampler(sampler, order, first_pools or pools), **options)


@dataclass
class _Sampler:
    """LeRobot's sampler keeps the epoch, and the place in it that a resumed run starts from."""

    position: Any
    order: Order
    first_pools: int
    pools: int | None = None

    def __len__(self) -> int:
        return self.order.samples

    def set_epoch(self, epoch: int) -> None:
        self.position.set_epoch(epoch)

    def state_dict(self) -> Any:
        return self.position.state_dict()

    def __iter__(self) -> Iterator[int]:
        state = self.position.state_dict()
        self.position.load_state_dict({"epoch": state["epoch"] + 1, "start_index": 0})
        self.pools = self.first_pools if state["start_index"] else self.order.pools
        order = replace(self.order, epoch=state["epoch"], pools=self.pools)
        return map(int, order.of_all_ranks()[state["start_index"] :])


@dataclass(frozen=True)
class _Pooled(Dataset[Any]):
    """Its indices are places in `kept`."""

    dataset: Any
    frames: Samples
    kept: Array | None
    open_runs: OpenRuns

    def __len__(self) -> int:
        return len(self.dataset if self.kept is None else self.kept)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[self._own([index])[0]]

    def __getitems__(self, indices: Sequence[int]) -> Any:
        with self.open_runs.reading(indices, (), lambda coming: self.frames.expect(self._own(coming))):
            return self.dataset.__getitems__(self._own(indices))

    def _own(self, indices: Sequence[int]) -> list[int]:
        return list(indices if self.kept is None else self.kept[indices].tolist())
