"""The loader's rate from a local warehouse, and from a copy on S3 behind a proxy that delays every request.

A build with nothing new is then timed on both.

It starts SeaweedFS (`weed`) on this machine. A real store takes no CPU from the loader, so the server and the proxy
get half of the cores, and the loader gets the other half in both cases. With --share-cores all of them get every core.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import robomind_assets as rm
from benchmarks import timing
from tests.s3_proxy import Proxy
from tests.s3_server import server, upload


def serve(port: int, delay_seconds: float, parent: Connection) -> None:
    parent.send(Proxy(port, delay_seconds).endpoint)
    parent.poll(None)


def measure(windows: Any, shuffle: Any, arguments: argparse.Namespace, workers: int, seed: int) -> tuple[float, float]:
    """Samples per second once the loader has started, and milliseconds of its own CPU time per sample."""
    cpu = sum(os.times()[:4])
    batches = iter(windows.loader(arguments.batch_size, shuffle, seed=seed, drop_last=True, num_workers=workers))
    # Batches that were read ahead while the workers started would count as free.
    skipped = sum(1 for _ in itertools.islice(batches, 2 * workers + 1))
    started = time.perf_counter()
    timed = sum(1 for _ in itertools.islice(batches, arguments.batches))
    seconds = time.perf_counter() - started
    del batches
    cpu = sum(os.times()[:4]) - cpu
    return timed * arguments.batch_size / seconds, 1000 * cpu / ((skipped + timed) * arguments.batch_size)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--delay-ms", type=float, default=20)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--batches", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--share-cores", action="store_true")


@contextmanager
def copy_on_s3(warehouse: Path, arguments: argparse.Namespace) -> Iterator[str]:
    """Yields the copy's URI. This process stays on its half of the cores."""
    cores = sorted(os.sched_getaffinity(0))
    half = 0 if arguments.share_cores else len(cores) // 2
    os.sched_setaffinity(0, cores[:half] or cores)
    os.environ.update(server().environment)
    bucket = upload(warehouse, server().new_bucket())
    ours, theirs = multiprocessing.Pipe()
    settings = server().port, arguments.delay_ms / 1000, theirs
    multiprocessing.get_context("spawn").Process(target=serve, args=settings, daemon=True).start()
    os.environ["AWS_ENDPOINT_URL"] = ours.recv()
    os.sched_setaffinity(0, cores[half:])
    with ours:  # The proxy ends when this closes.
        yield bucket


def compare(warehouse: Path, bucket: str, shuffle: Any, arguments: argparse.Namespace) -> None:
    """Prints a table."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
    places = [rm.open(each).windows(split="train", offsets={"action": range(32)}) for each in (warehouse, bucket)]
    timing.set_page_cache(warehouse)
    rows = []
    for workers in arguments.workers:
        rounds = [
            [measure(each, shuffle, arguments, workers, seed) for each in places] for seed in range(arguments.rounds)
        ]
        (local, local_cpu), (remote, remote_cpu) = (zip(*each, strict=True) for each in zip(*rounds, strict=True))
        share = f"{statistics.median(remote) / statistics.median(local):.2f}"
        rows.append([workers, timing.spread(local), timing.spread(remote), share])
        rows[-1] += map(timing.spread, (local_cpu, remote_cpu))
    header = ["Workers", "Local samples/s", f"S3 + {arguments.delay_ms:g} ms samples/s", "S3 / local"]
    timing.print_table([*header, "Loader CPU ms/sample, local", "Loader CPU ms/sample, S3"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds one dataset")
    add_arguments(parser)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        warehouse = Path(folder, "warehouse")
        os.environ["ROBOMIND_CACHE"] = f"{folder}/cache"
        build = *timing.ROBOMIND, "build", "--data", arguments.data, "--warehouse"
        timing.run(*build, warehouse)
        with copy_on_s3(warehouse, arguments) as bucket:
            compare(warehouse, bucket, True, arguments)
            rounds = range(arguments.rounds)
            seconds = [[timing.run(*build, each).seconds for _ in rounds] for each in (warehouse, bucket)]
        timing.print_table(["Seconds", "Local", "S3"], [["A build with nothing new", *map(timing.spread, seconds)]])


if __name__ == "__main__":
    main()
