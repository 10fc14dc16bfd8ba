"""What opening a release costs, and what each DataLoader worker holds of it. Give it a small and a large warehouse."""

import argparse
import pickle
import sys
import tempfile
from itertools import islice
from pathlib import Path

import robomind_assets as rm
from benchmarks.timing import print_table, run

OPEN = """
import sys, time, torch
started = time.perf_counter()
import robomind_assets as rm
rm.open(sys.argv[1]).windows(offsets={"action": range(32)})[0]
print(time.perf_counter() - started)"""


def anonymous_megabytes(sample: object) -> float:
    """Memory that is this process's own, as opposed to mapped files that all workers share."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) * 1024 / 1e6


def measure(warehouse: Path) -> tuple[object, ...]:
    with tempfile.TemporaryDirectory() as cache:
        first, again = (
            float(run(sys.executable, "-c", OPEN, warehouse, ROBOMIND_CACHE=cache).output) for _ in range(2)
        )
    data = rm.open(warehouse)
    windows = data.windows(offsets={"action": range(32)}, adapter=anonymous_megabytes)
    loader = windows.loader(64, shuffle=True, num_workers=1, multiprocessing_context="spawn")
    worker = max(float(batch.max()) for batch in islice(loader, 300))
    frames = data.source.record.frame_count
    return f"{frames:,}", f"{first:.1f}", f"{again:.2f}", f"{len(pickle.dumps(windows)) / 1000:.1f}", f"{worker:.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("warehouses", type=Path, nargs="+")
    header = ("Frames", "First open to first sample, s", "Later opens, s", "Pickle, KB", "A worker's own memory, MB")
    print_table(header, [measure(each) for each in parser.parse_args().warehouses])
