"""Drawing among the wordings of an episode's instruction."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from robomind_assets.model.layout import Array


class InstructionDraw:
    """A draw depends on the seed, the episode's index and the frame, and so on no worker, batch or order."""

    def __init__(self, episodes: pa.Table, seed: int) -> None:
        others = episodes["other_instructions"]
        self._counts = pc.list_value_length(others).to_numpy().astype(np.int64)
        self._firsts = np.cumsum(self._counts) - self._counts
        self._others = pc.list_flatten(others).to_numpy()
        self._instructions = episodes["instruction"].to_numpy()
        seeds = np.array([seed % 2**64], np.uint64)
        self._seeds = _mix(_mix(seeds) + episodes["episode_index"].to_numpy().astype(np.uint64))

    def __call__(self, tasks: Array, positions: Array, frames: Array) -> Array:
        """Where an episode's task changes, only the frames under its instruction are reworded."""
        choices = (_mix(self._seeds[positions] + frames.astype(np.uint64)) >> np.uint64(1)).astype(np.int64)
        choices %= self._counts[positions] + 1
        reworded = (choices > 0) & (tasks == self._instructions[positions])
        drawn = tasks.copy()
        drawn[reworded] = self._others[(self._firsts[positions] + choices - 1)[reworded]]
        return drawn


def _mix(values: Array) -> Array:
    """SplitMix64's output function."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> np.uint64(31)))
