"""`shuffle="runs"` on compact and imported video: its rate beside the peers', its memory, and its rate from S3.

Give a folder that holds h5_agilex_3rgb, or a folder of MP4s of one size, which are first written as such JPEG episodes.
We read all the episodes, which must overflow the pool. The peers get only the first, since LeRobot converts slowly.
Runs are timed over whole epochs, so that every decoded frame is paid for. For S3, see benchmarks/object_store.py.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

import robomind_assets as rm
from benchmarks import object_store, timing
from benchmarks.compact import write_corpus
from benchmarks.lerobot_export import DATASET
from benchmarks.peers import stores
from benchmarks.peers.compare_readers import batch_rate, first_files
from benchmarks.peers.readers import Field, Reader
from robomind_assets import settings
from robomind_assets.benchmark.prepare import act_windows
from robomind_assets.building import build_dataset

HORIZON = 32
DECODING, OPENCV, LEROBOT = "JPEG decoding alone", "h5py and OpenCV", "LeRobot, MP4"


def loader_of(warehouse: Path, shuffle: Any, batch_size: int, seed: int = 0) -> Any:
    return act_windows(rm.open(warehouse), None, HORIZON).loader(batch_size, shuffle, seed=seed)


def epoch_rate(loader: Any, seed: int) -> float:
    loader.set_epoch(seed)
    began = time.process_time()
    return sum(len(batch["frame_index"]) for batch in loader) / (time.process_time() - began)


def peak_megabytes(warehouse: Path, shuffle: Any, batch_size: int) -> float:
    """Of a fresh process that reads as a worker does: a whole epoch in runs, or else a few batches."""
    for number, _ in enumerate(loader_of(warehouse, shuffle, batch_size)):
        if shuffle is True and number == 10:
            break
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def print_rates(corpus: Path, compact: Path, work: Path, arguments: argparse.Namespace) -> None:
    options, size = settings.load(data=corpus), arguments.batch_size
    field = Field(options, DATASET, first_files(options, DATASET, 1), work, HORIZON, size, build_dataset, print)
    lerobot = field.lerobot()
    assert lerobot.store
    imported = stores.converted(work / "imported", partial(rm.build, lerobot.store.folder), print).folder

    def timed(reader: Reader) -> Callable[[int], float]:
        return lambda seed: size * batch_rate(reader, seed, arguments.seconds)

    def uniform(warehouse: Path) -> Reader:
        return Reader(lambda seed: (batch for _ in range(99) for batch in loader_of(warehouse, True, size, seed)), None)

    contenders = {
        DECODING: timed(field.decoding()),
        OPENCV: timed(field.opencv()),
        LEROBOT: timed(lerobot),
        "Compact, runs": partial(epoch_rate, loader_of(compact, "runs", size)),
        "Compact, uniform": timed(uniform(compact)),
        "LeRobot's video imported, runs": partial(epoch_rate, loader_of(imported, "runs", size)),
        "LeRobot's video imported, uniform": timed(uniform(imported)),
    }
    rates: dict[str, list[float]] = {label: [] for label in contenders}
    for number in range(arguments.rounds):
        timing.set_page_cache(compact)
        timing.set_page_cache(imported)
        for label in list(contenders)[:: -1 if number % 2 else 1]:
            rates[label].append(contenders[label](number))
    medians, peers = {label: statistics.median(own) for label, own in rates.items()}, (DECODING, OPENCV, LEROBOT)
    timing.print_table(
        ["Reader", "Samples per CPU second", *(f"Against {peer}" for peer in peers)],
        [
            [label, timing.spread(own), *(f"{medians[label] / medians[peer]:.2f}x" for peer in peers)]
            for label, own in rates.items()
        ],
    )


def print_memory(compact: Path, batch_size: int) -> None:
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        uniform, runs = processes.map(partial(peak_megabytes, compact, batch_size=batch_size), (True, "runs"))
    timing.print_table(
        ["Peak MB, uniform", "Peak MB, runs", "More"], [[f"{value:.0f}" for value in (uniform, runs, runs - uniform)]]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help=f"a folder that holds {DATASET}, or MP4s")
    parser.add_argument("--pictures", type=int, default=9000, help="how many to make of MP4s, by repeating them")
    parser.add_argument("--seconds", type=float, default=1, help="of reading in uniform order, in each round")
    parser.add_argument("--parts", nargs="+", choices=(parts := ("rates", "memory", "s3")), default=parts)
    parser.add_argument("--work", type=Path, help="keeps the converted stores for another run on the same source")
    object_store.add_arguments(parser)
    parser.set_defaults(workers=[1], batches=100)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # Idle threads spin, and would be billed as CPU time.
    with tempfile.TemporaryDirectory() as scratch:
        corpus, work = arguments.source.absolute(), (arguments.work or Path(scratch)).absolute()
        os.environ.update(ROBOMIND_CACHE=f"{work}/cache", HF_HOME=f"{work}/hub", HF_HUB_OFFLINE="1")
        if not (corpus / DATASET).is_dir():
            if not (videos := sorted(corpus.rglob("*.mp4"))):
                parser.error(f"{corpus} holds neither {DATASET} nor MP4s")
            write = partial(write_corpus, videos, wanted_pictures=arguments.pictures)
            corpus = stores.converted(work / "corpus", write, print).folder

        def build(warehouse: Path) -> None:
            (config := work / "robomind.toml").write_text(f"[datasets.{DATASET}]\ncompact_depth = false\n")
            rm.build(corpus, warehouse, [DATASET], config=config, compact=True)

        compact = stores.converted(work / "compact", build, print).folder
        for part in arguments.parts:
            print()
            if part == "rates":
                print_rates(corpus, compact, work, arguments)
            elif part == "memory":
                print_memory(compact, arguments.batch_size)
            else:
                with object_store.copy_on_s3(compact, arguments) as bucket:
                    object_store.compare(compact, bucket, "runs", arguments)


if __name__ == "__main__":
    main()
