"""One run of one back end. It expects a process of its own, which `IsolatedRunner` gives it."""

import hashlib
import resource
import sys
import time
import tracemalloc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

from robomind_assets import reading
from robomind_assets.benchmark import environment, prepare
from robomind_assets.benchmark.act import Batch, Trainer
from robomind_assets.benchmark.experiment import Backend, Experiment, Measurements, Result
from robomind_assets.benchmark.hdf5 import Hdf5Windows
from robomind_assets.model.records import RawFile
from robomind_assets.training.loader import Samples

TRACED_BATCHES = 2


@dataclass(frozen=True)
class _Planned(Samples):
    """`data.windows(...)` in the experiment's order."""

    windows: Samples
    positions: Sequence[int]

    def __len__(self) -> int:
        return len(self.positions)

    def batch(self, indices: Sequence[int], lend: bool = False) -> Any:
        return self.windows.batch([self.positions[index] for index in indices], lend)


def open_split(experiment: Experiment, backend: Backend, split: str) -> Samples:
    plan, horizon = np.array(experiment.windows[split]), experiment.config.horizon
    if backend == "hdf5":
        return Hdf5Windows(experiment.sources, plan[:, 1:], horizon, experiment.normalizer)
    return _Planned(prepare.act_windows(_release(experiment), split, horizon, normalize=True), plan[:, 0].tolist())


def measure(experiment: Experiment, backend: Backend) -> Result:
    config, started = experiment.config, time.time()
    torch.set_num_threads(config.threads)
    plan = np.arange(len(experiment.windows["train"])).reshape(-1, config.batch_size).tolist()

    clock = time.perf_counter()
    train = open_split(experiment, backend, "train")
    train.batch(plan[0])
    first_batch_seconds = time.perf_counter() - clock

    # Fingerprinting reads every window, so the timed passes find the page cache warm and check nothing.
    splits = {split: open_split(experiment, backend, split) for split in experiment.windows if split != "train"}
    seen = {
        split: fingerprint(reader.loader(config.batch_size)) for split, reader in ({"train": train} | splits).items()
    }
    fetch_seconds, fetch_cpu_seconds = _drain(map(train.batch, plan))
    loader_seconds, _ = _drain(train.loader(config.batch_size))
    workers_seconds = _through_workers(train, config.batch_size, config.workers)
    peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    tracemalloc.start()
    _drain(map(train.batch, plan[:TRACED_BATCHES]))
    _, allocated = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    trainer = Trainer(experiment)
    steps = (trainer.step(train.batch(indices)) for indices in islice(cycle(plan), config.steps))
    losses = [next(steps)]  # The first step allocates the optimiser's state, so it is not timed.
    clock = time.perf_counter()
    losses += steps
    step_seconds = (time.perf_counter() - clock) / (config.steps - 1)

    return Result(
        backend=backend,
        experiment=experiment,
        environment=environment.describe(),
        **_inputs(experiment, backend),
        windows={split: anchors for split, (anchors, _) in seen.items()},
        tensors={window: hashes for _, tensors in seen.values() for window, hashes in tensors.items()},
        losses=losses,
        validation_loss=trainer.validate(splits["val"].loader(config.batch_size)) if splits else None,
        measurements=Measurements(
            first_batch_seconds=first_batch_seconds,
            fetch_per_second=len(train) / fetch_seconds,
            fetch_per_cpu_second=len(train) / fetch_cpu_seconds,
            loader_per_second=len(train) / loader_seconds,
            workers_per_second=len(train) / workers_seconds,
            step_seconds=step_seconds,
            peak_rss_megabytes=peak_rss / 1e6,
            allocated_megabytes=allocated / 1e6,
        ),
        started=started,
        ended=time.time(),
    )


def fingerprint(batches: Iterable[Batch]) -> tuple[list[tuple[int, int]], dict[str, dict[str, str]]]:
    """The windows in the order delivered, and a hash of each tensor of each."""
    anchors, tensors = [], {}
    for batch in batches:
        columns = {key: values.numpy() for key, values in batch.items() if isinstance(values, torch.Tensor)}
        episodes, frames = columns.pop("episode_index").tolist(), columns.pop("frame_index").tolist()
        for sample, (episode, frame) in enumerate(zip(episodes, frames, strict=True)):
            anchors.append((episode, frame))
            tensors[f"episode {episode}, frame {frame}"] = {
                key: _hash(column[sample]) for key, column in columns.items()
            }
    return anchors, tensors


def _hash(values: Any) -> str:
    hasher = hashlib.sha256(f"{values.dtype}{values.shape}".encode())
    # Pictures lie channels-last in memory, so this order needs no copy.
    hasher.update(np.ascontiguousarray(np.moveaxis(values, 0, -1)))
    return hasher.hexdigest()[:16]


def _release(experiment: Experiment) -> reading.Dataset:
    return reading.open(experiment.warehouse, experiment.dataset, experiment.release)


def _inputs(experiment: Experiment, backend: Backend) -> dict[str, Any]:
    """What the back end's own store says of itself. The files know nothing of snapshots or statistics."""
    if backend == "hdf5":
        fingerprints = prepare.fingerprints_on_disk(experiment.sources)
        return {"fingerprints": fingerprints, "snapshots": experiment.snapshots, "normalizer": experiment.normalizer}
    data, wanted = _release(experiment), experiment.fingerprints
    files = data.source.table(RawFile).to_pylist()
    return {
        "fingerprints": {raw["episode_key"]: raw["fingerprint"] for raw in files if raw["episode_key"] in wanted},
        "snapshots": prepare.snapshots_of(data.source),
        "normalizer": data.normalizer(),
    }


def _drain(batches: Iterable[Batch]) -> tuple[float, float]:
    """The seconds that it takes, by the clock and of this process's CPU time."""
    clock, cpu = time.perf_counter(), time.process_time()
    for _ in batches:
        pass
    return time.perf_counter() - clock, time.process_time() - cpu


def _through_workers(samples: Samples, batch_size: int, workers: int) -> float:
    """The seconds of a second epoch: training pays for starting its workers only once."""
    loader = samples.loader(batch_size, num_workers=workers, persistent_workers=True, multiprocessing_context="fork")
    _drain(loader)
    return _drain(loader)[0]
