"""Several datasets as one, each with its share of the samples."""

import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from robomind_assets.dataset.anchors import in_range
from robomind_assets.dataset.options import whole_number
from robomind_assets.dataset.runs import Runs
from robomind_assets.dataset.spaces.action_space import ActionSpace, choose_space, save_spaces
from robomind_assets.dataset.spaces.timeline import refuse_unlike_rates
from robomind_assets.dataset.store import Allocate, Pixels
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import Array
from robomind_assets.training.assembler import as_batch, as_samples
from robomind_assets.training.loader import Samples
from robomind_assets.training.member import Member
from robomind_assets.training.windows import Windows


class Mixture(Samples):
    """Samples of several datasets, each with its `dataset_index` and normalised by its own statistics.

    An epoch holds every sample at least once: datasets that are small for their weight are repeated.

    Args:
        datasets: What `windows()` returned, with the same options and at one rate.
        weights: Each dataset's share of the samples.
        power: Weighs each dataset by its number of samples to this power. With neither, the datasets are joined.
        width: Makes unlike robots alike. The state and the action get this many named slots, with `action_mask` and
            `observation.state_mask`. The cameras become `base`, `left_wrist` and `right_wrist`, with `_is_missing`.
    """

    def __init__(
        self,
        datasets: Sequence[Windows],
        weights: Sequence[float] | None = None,
        *,
        power: float | None = None,
        width: int | None = None,
    ) -> None:
        datasets = list(datasets)
        if not all(isinstance(windows, Windows) for windows in datasets):
            raise RobomindError("rm.mix takes a list of windows, as in rm.mix([one.windows(), other.windows()]).")
        sizes = np.array([len(windows) for windows in datasets])
        if power is not None and (weights is not None or not 0 <= power <= 1):
            raise RobomindError("Give either weights, or a power from 0 (equal shares) to 1 (by size).")
        shares = sizes ** float(1 if power is None else power) if weights is None else np.array(weights, float)
        if not len(sizes) or shares.shape != sizes.shape or not all(0 < share < math.inf for share in shares):
            raise RobomindError(f"Give one positive weight to each of at least one dataset, not {weights!r}.")
        self._members = Member.alike(datasets, None if width is None else whole_number("width", width, 1))
        _check_rates(datasets)
        self._is_plain = not any(windows.transforms or windows.adapter for windows in datasets)
        # Without slots, samples that are encoded or changed by the user come from each dataset as they are.
        self._is_joint = width is not None or (self._is_plain and not any(w.timeline.store.encoded for w in datasets))
        wanted = np.round(shares * (sizes / shares).max()).astype(np.int64)
        slots = np.maximum(sizes, wanted)
        self._starts = np.concatenate([[0], np.cumsum(slots)])

    def __repr__(self) -> str:
        shares = zip(self.action_spaces, self.shares, strict=True)
        return f"<{len(self):,} samples: {', '.join(f'{share:.0%} {space.dataset}' for space, share in shares)}>"

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def datasets(self) -> list[Windows]:
        return [member.windows for member in self._members]

    @property
    def shares(self) -> list[float]:
        """Each dataset's share of an epoch."""
        return list(map(float, np.diff(self._starts) / len(self)))

    @property
    def action_spaces(self) -> list[ActionSpace]:
        """By `dataset_index`."""
        return [member.space for member in self._members]

    @property
    def component_names(self) -> dict[str, list[str]]:
        """The name of each number, or slot, in `observation.state` and `action`."""
        return self._members[0].space.names

    @property
    def filled_cameras(self) -> set[str]:
        """The cameras that at least one dataset has."""
        return {key for member in self._members for key in member.cameras}

    @property
    def episode_bounds(self) -> Array:
        """The index of the first sample of each unbroken run of frames, and then the number of samples."""
        spans = zip(self.datasets, self._starts, np.diff(self._starts), strict=False)
        return np.unique(np.concatenate([start - (-w.episode_bounds * size // len(w)) for w, start, size in spans]))

    def statistics(self, per_step: bool = False) -> list[dict[str, Any]]:
        """Each dataset's `Windows.statistics`, with its own components."""
        return [windows.statistics(per_step) for windows in self.datasets]

    def restore(self, action: Any, state: Any = None, dataset: Any = None) -> Array:
        """A model's output as one robot's own commands. `dataset` is its name, or the sample's `dataset_index`."""
        if dataset is not None and not isinstance(dataset, str):
            if len(numbers := set(torch.as_tensor(dataset).flatten().tolist())) != 1:
                raise RobomindError("Robots differ in their commands. Restore the samples of one dataset at a time.")
            (dataset,) = numbers
        return choose_space(self.action_spaces, dataset).restore(action, self.datasets[0].anchor_state(state))

    def save_action_spaces(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON file that `rm.ActionSpace.load(path, dataset)` reads."""
        save_spaces(path, self.action_spaces)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if not len(indices):
            return []
        samples: list[Any] = [None] * len(indices)
        if self._is_joint:
            samples = as_samples(partial(self._read, indices), self.datasets[0].assembler.float_pictures)
        for number, member, places, own in self._shares(indices):
            if self._is_joint:
                finished = [member.finish(samples[place]) for place in places]
            else:
                finished = [
                    sample | {"dataset_index": torch.tensor(number)} if isinstance(sample, dict) else sample
                    for sample in member.windows.__getitems__(own.tolist())
                ]
            for place, sample in zip(places, finished, strict=True):
                samples[place] = sample
        return samples

    def batch(self, indices: Sequence[int], lend: bool = False) -> Any:
        if not (self._is_joint and self._is_plain):
            return super().batch(indices)
        return as_batch(partial(self._read, indices), self.datasets[0].assembler.float_pictures, lend)

    def expect(self, indices: Sequence[int]) -> None:
        for _, member, _, own in self._shares(indices):
            member.expect(own)

    def runs(self) -> Iterator[Runs]:
        counts = np.diff(self._starts).tolist()
        for parts in zip(*(member.windows.runs(member.assembler.columns) for member in self._members), strict=True):
            yield Runs.joined([runs.repeated_to(count) for runs, count in zip(parts, counts, strict=True)])

    def _read(self, indices: Sequence[int], allocate: Allocate) -> dict[str, Any]:
        """Each dataset decodes its pictures straight into their places in the batch."""
        count, shapes = len(indices), self._members[0].pictures
        pictures = {key: allocate((count, *shape), dtype) for key, (shape, dtype) in shapes.items()}
        columns: dict[str, Array] = {"dataset_index": np.empty(count, np.int64)}
        for number, member, places, own in self._shares(indices):
            columns["dataset_index"][places] = number
            into = {key: [batch[place] for place in places.tolist()] for key, batch in pictures.items()}
            for key, values in member.read(own, into).items():
                if key not in columns:
                    dtype = object if values.dtype.kind == "U" else values.dtype
                    columns[key] = np.empty((count, *values.shape[1:]), dtype)
                columns[key][places] = values
        return columns | {key: Pixels(batch) for key, batch in pictures.items()}

    def _shares(self, indices: Sequence[int]) -> Iterator[tuple[int, Member, Array, Array]]:
        """Each dataset that has any of these samples, with their places among these, and its own indices of them."""
        wanted = in_range(indices, len(self))
        owners = np.searchsorted(self._starts, wanted, side="right") - 1
        for number in np.unique(owners).tolist():
            places, (start, stop) = np.flatnonzero(owners == number), self._starts[number : number + 2]
            member = self._members[number]
            # Repeats are spread evenly over the dataset, not heaped on its first episodes.
            yield number, member, places, (wanted[places] - start) * len(member.windows) // (stop - start)


def _check_rates(datasets: Sequence[Windows]) -> None:
    if len({windows.action_space.dataset for windows in datasets}) > 1:
        for windows in datasets:
            windows.refuse_assumed_rate("mixed with other datasets")
    rates = [(windows.action_space.dataset, windows.rates.tolist()) for windows in datasets]
    refuse_unlike_rates(rates, "Give every dataset the same fps=.")
