"""One tick of the sensor that watches a data root: python -m benchmarks.sensor [--episodes 100000]

The root has RoboMIND's folders, with empty files: the sensor opens none of them. The peer only walks the same folders.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import dagster as dg

import robomind_assets as rm
from benchmarks.timing import print_table, run

DATASETS, EPISODES_PER_TASK = 8, 250


def write_root(root: Path, episodes: int) -> None:
    for number in range(episodes):
        task = number // EPISODES_PER_TASK
        folder = root / f"h5_robot_{task % DATASETS}/task_{task}/success_episodes/train/{number}/data"
        folder.mkdir(parents=True)
        (folder / "trajectory.hdf5").touch()
    (root / "RoboMIND_v1_2_instr.csv").write_text("task,instruction\n")


def timed(work: Callable[[], object]) -> tuple[str, str]:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return f"{time.perf_counter() - wall:.1f}", f"{time.process_time() - cpu:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, dg.DagsterInstance.ephemeral() as instance:
        write_root(root := Path(scratch, "data"), arguments.episodes)
        definitions = rm.definitions(data=root, warehouse=Path(scratch, "warehouse"))
        given = {"resources": definitions.resources, "repository_def": definitions.get_repository_def()}

        def tick() -> None:
            with dg.build_sensor_context(instance=instance, **given) as context:
                requests = definitions.resolve_sensor_def("build_changed_datasets").evaluate_tick(context).run_requests
            if len(requests) != len(list(root.glob("h5_*"))):
                raise SystemExit("The sensor missed a dataset.")

        walk = run("find", root, "-size", "+1G").seconds
        rows = [("`find`, with each file's size", f"{walk:.1f}", ""), *(("A sensor tick", *timed(tick)) for _ in "12")]
        print_table((f"{arguments.episodes:,} episodes", "Seconds", "CPU seconds"), rows)


if __name__ == "__main__":
    main()
