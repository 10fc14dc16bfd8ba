"""A user's signal-only column on a million frames, beside the same backfill through pypaimon's own update call.

    python -m benchmarks.columns [--episodes 2000] [--frames 500]

Both read the state, compute a speed for each frame, add the column and commit, in copies of one warehouse.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pypaimon import CatalogFactory
from pypaimon.schema.data_types import AtomicType
from pypaimon.schema.schema_change import SchemaChange

from benchmarks.timing import ROBOMIND, print_table, run
from robomind_assets import demo
from tests.factories import AGILEX, Project

CODE = """
import numpy as np
import robomind_assets as rm

@rm.column(inputs=["observation.state"], version="1")
def speed(episode):
    return np.linalg.norm(np.gradient(episode["observation.state"], axis=0), axis=1)
"""


def write_sources(project: Project, episodes: int, frames: int) -> None:
    random = np.random.default_rng(0)
    names = [f"{arm}/joint_position_{side}" for arm in ("master", "puppet") for side in ("left", "right")]
    for number in range(episodes):
        signals = {name: random.normal(0, 0.01, (frames, 7)).cumsum(axis=0) for name in names}
        path = project.data / AGILEX / "pick/success_episodes/train" / str(number) / "data/trajectory.hdf5"
        demo.write_episode(path, signals, {})


def with_pypaimon(warehouse: Path) -> np.ndarray:
    catalog, name = CatalogFactory.create({"warehouse": str(warehouse)}), f"{AGILEX}.frames"
    catalog.alter_table(name, [SchemaChange.add_column("speed", AtomicType("FLOAT"))])
    table = catalog.get_table(name)
    reading = table.new_read_builder().with_projection(["episode_index", "observation_state", "_ROW_ID"])
    rows = reading.new_read().to_arrow(reading.new_scan().plan().splits()).sort_by("_ROW_ID")
    state = rows["observation_state"].combine_chunks().flatten().to_numpy().reshape(len(rows), -1)
    episodes = np.split(state, np.flatnonzero(np.diff(rows["episode_index"].to_numpy())) + 1)
    speed = np.concatenate([np.linalg.norm(np.gradient(episode, axis=0), axis=1) for episode in episodes])
    writing = table.new_batch_write_builder()
    update = writing.new_update().with_update_type(["speed"])
    writing.new_commit().commit(
        update.update_by_arrow_with_row_id(pa.table({"_ROW_ID": rows["_ROW_ID"], "speed": speed}))
    )
    return speed[np.argsort(rows["episode_index"].to_numpy(), kind="stable")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=2000)
    parser.add_argument("--frames", type=int, default=500)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder))
        write_sources(project, arguments.episodes, arguments.frames)
        project.configure("cameras = []")
        project.build()
        peer, whole = (shutil.copytree(project.warehouse, project.root / name) for name in ("peer", "whole"))
        (project.root / "lab_columns.py").write_text(CODE)
        project.configure('cameras = []\ncolumns = "lab_columns:speed"')

        started = time.perf_counter()
        project.build("speed")
        ours, started = time.perf_counter() - started, time.perf_counter()
        expected = with_pypaimon(peer)
        theirs = time.perf_counter() - started
        command = run(*ROBOMIND, "build", "--config", project.config, "--data", project.data, "--warehouse", whole)

        project.warehouse = whole
        stored = project.open().sql("SELECT speed FROM frames ORDER BY episode_index, frame_index")["speed"]
        if not np.array_equal(stored.to_numpy(), expected):
            raise SystemExit("The two columns differ.")
        print(f"{len(expected):,} frames; the two columns are equal.")
        print_table(
            ["Backfill", "Seconds", "pypaimon's time over this"],
            (
                [label, f"{seconds:.2f}", f"{theirs / seconds:.1f}x"]
                for label, seconds in (
                    ("pypaimon's update_by_arrow_with_row_id", theirs),
                    ("ours: the column's asset", ours),
                    ("ours: the whole `robomind build`, with start-up, statistics and the release", command.seconds),
                )
            ),
        )


if __name__ == "__main__":
    main()
