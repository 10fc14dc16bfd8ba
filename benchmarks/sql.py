"""An SQL aggregate over a million frames, beside the same one on a table that pypaimon reads.

    python -m benchmarks.sql [--frames 1000000] [--folder KEPT]

Each time is that of a new process, from opening the dataset to the result, without Python's imports.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

import robomind_assets as rm
from benchmarks.timing import print_table, run
from robomind_assets import demo

EPISODE_FRAMES, TASKS = 1000, 10
TIMED = """
import json, sys, time
import polars as pl, robomind_assets as rm, robomind_assets.dataset.sql
from pypaimon import CatalogFactory
query = "SELECT task, count(*) AS n, max(action[1]) AS top FROM frames JOIN episodes USING (episode_index) GROUP BY 1"
rm.open
started = time.perf_counter()
{}
print(json.dumps([time.perf_counter() - started, sorted(tuple(row.values()) for row in result.to_pylist())]))"""
OURS = "result = rm.open(sys.argv[1]).sql(query)"
PEER = """
catalog = CatalogFactory.create({"warehouse": sys.argv[1]})
def read(table, *columns):
    builder = catalog.get_table(f"arm.{table}").new_read_builder().with_projection(list(columns))
    return pl.DataFrame(builder.new_read().to_arrow(builder.new_scan().plan().splits()))
frames, episodes = read("frames", "episode_index", "action"), read("release_episodes", "episode_index", "task")
result = pl.SQLContext({"frames": frames, "episodes": episodes}).execute(query).collect().to_arrow()"""


def build(folder: Path, frames: int) -> None:
    random = np.random.default_rng(0)
    for number in range(max(1, frames // EPISODE_FRAMES)):
        path = folder / "data" / "arm" / f"task_{number % TASKS}" / f"episode_{number}.hdf5"
        path.parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(path, "w") as file:
            file["action"] = action = demo.motion(random, EPISODE_FRAMES, 14).astype(np.float32)
            file["observations/qpos"] = demo.following(random, action).astype(np.float32)
    config = folder / "robomind.toml"
    config.write_text(
        '[datasets.arm]\npath = "data/arm"\nstate = "observations/qpos"\naction = "action"\ncameras = []\n'
    )
    rm.build(warehouse=folder / "warehouse", config=config)


def measure(folder: Path) -> None:
    shutil.rmtree(cache := folder / "cache", ignore_errors=True)
    readers = {"data.sql, empty cache": OURS, "data.sql": OURS, "pypaimon, then Polars": PEER}
    results = {
        name: json.loads(
            run(sys.executable, "-c", TIMED.format(code), folder / "warehouse", ROBOMIND_CACHE=cache).output
        )
        for name, code in readers.items()
    }
    answers = [rows for _, rows in results.values()]
    if answers.count(answers[0]) != len(answers):
        raise SystemExit(f"The answers differ: {answers}")
    frames = sum(count for _, count, _ in answers[0])
    print_table((f"{frames:,} frames", "Seconds"), [(name, f"{seconds:.2f}") for name, (seconds, _) in results.items()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=1_000_000)
    parser.add_argument("--folder", type=Path, help="Keep the dataset here, and use it again.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        root = (options.folder or Path(temporary)).absolute()
        if not (root / "warehouse").exists():
            build(root, options.frames)
        measure(root)
