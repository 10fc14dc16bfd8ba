"""Time and driver memory as a dataset grows, in episodes or in releases.

    python -m benchmarks.scale CORPUS --episodes 2500 10000
    python -m benchmarks.scale CORPUS --builds 100 300

CORPUS holds one dataset of small, distinct HDF5 episodes. Each step runs in a process of its own. Imports are not
timed: start-up costs the same at every size, and would only flatter the ratios.
"""

import argparse
import importlib
import multiprocessing
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from benchmarks.timing import print_table
from robomind_assets import formats
from robomind_assets.execution.engines.local import LocalEngine
from robomind_assets.lake.read import cache
from robomind_assets.maintenance.gc import command as maintenance
from robomind_assets.maintenance.verify import command as verification
from robomind_assets.pipeline import frames
from tests.factories import Project

Costs = dict[str, tuple[float, float]]


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measure(step: Callable[[], object], prepare: Callable[[], object] | None = None) -> tuple[float, float]:
    """Seconds, and the megabytes by which the driver's peak exceeds what it held before the step."""
    context = multiprocessing.get_context("fork")
    results, sender = context.Pipe(duplex=False)

    def child() -> None:
        (prepare or LocalEngine(2).fork_workers)()
        Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
        before, started = megabytes("VmRSS"), time.perf_counter()
        step()
        sender.send((time.perf_counter() - started, megabytes("VmHWM") - before))
        os._exit(0)  # Its workers leave with it.

    process = context.Process(target=child)
    process.start()
    process.join()
    if not results.poll():
        raise SystemExit("A step failed.")
    return results.recv()


def usual(measured: Callable[[], tuple[float, float]]) -> tuple[float, float]:
    """The median of three."""
    return sorted(measured() for _ in range(3))[1]


def link(project: Project, corpus: Path, files: Iterable[Path]) -> None:
    for file in files:
        target = project.data / file.relative_to(corpus)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.symlink_to(file)


def build_each(project: Project, corpus: Path, files: Iterable[Path]) -> None:
    for file in files:
        link(project, corpus, [file])
        assert project.build()["frames"].stored == 1


def later_steps(project: Project, corpus: Path, one_more: Path, verify: bool) -> Costs:
    def first_sample() -> object:
        return project.open().windows(offsets={"action": range(4)})[0]

    def first_open() -> tuple[float, float]:
        shutil.rmtree(cache.root(), ignore_errors=True)
        return measure(first_sample, load_torch)

    def gc(orphan: bool) -> tuple[float, float]:
        # On linked files, so that every round collects the garbage of the whole history.
        copy = shutil.copytree(project.warehouse, project.root / "copy", copy_function=os.link)
        if orphan:  # No release holds it, so every one is searched.
            (copy / f"{project.dataset}.db/frames/bucket-0/data-{uuid.uuid4()}-0.blob").touch()
        cost = measure(partial(maintenance.collect_garbage, project.settings(warehouse=copy), project.dataset))
        shutil.rmtree(copy)
        return cost

    load_torch = partial(importlib.import_module, "robomind_assets.training.windows")
    costs = {
        "unchanged re-run": usual(partial(measure, project.build)),
        "one added episode": measure(partial(build_each, project, corpus, [one_more])),
        "first open, to a sample": usual(first_open),
        "repeated open": usual(partial(measure, first_sample, load_torch)),
        "gc": usual(partial(gc, False)),
        "gc after a killed build": usual(partial(gc, True)),
    }
    if verify:
        costs["verify"] = measure(partial(verification.verify, project.settings(), project.dataset))
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    sizes = parser.add_mutually_exclusive_group(required=True)
    sizes.add_argument("--episodes", type=int, nargs=2, help="build this many at once, into a new warehouse each")
    sizes.add_argument("--builds", type=int, nargs=2, help="add one episode at a time, with a release for each")
    parser.add_argument("--own-files", action="store_true", help="a file group per episode, as full-size ones have")
    parser.add_argument("--verify", action="store_true", help="time `verify` too")
    arguments = parser.parse_args()
    corpus, (small, large) = arguments.corpus.absolute(), arguments.episodes or arguments.builds
    files = sorted(corpus.rglob("*.hdf5"))
    if not 1 < small <= large / 2 <= len(files) / 2:
        parser.error(f"Give two sizes from 2 to {len(files)}, the second at least twice the first.")
    if arguments.own_files:
        frames.GROUP_ROWS = 1

    columns: list[Costs] = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ROBOMIND_CACHE"] = f"{scratch}/cache"
        (dataset,) = formats.dataset_names(Project(Path(scratch), corpus).settings(), ())
        project = Project(Path(scratch), dataset=dataset)
        for done, size in ((0, small), (small, large)):
            new = files[done : size - 1]
            if arguments.episodes:
                shutil.rmtree(project.warehouse, ignore_errors=True)
                link(project, corpus, new)
                costs = {"build": measure(project.build)}
            else:
                seconds, peak = measure(partial(build_each, project, corpus, new))
                costs = {"mean build on the way": (seconds / len(new), peak)}
            columns.append(costs | later_steps(project, corpus, files[size - 1], arguments.verify))

    unit = "episodes" if arguments.episodes else "builds"
    print_table(
        ["Step", f"{small:,} {unit}", f"{large:,} {unit}", f"Time ratio (linear: {large / small:.1f})"],
        (
            [step, *(f"{seconds:.2f} s, {peak:.0f} MB" for seconds, peak in (few, many)), f"{many[0] / few[0]:.1f}"]
            for (step, few), many in zip(columns[0].items(), columns[1].values(), strict=True)
        ),
    )


if __name__ == "__main__":
    main()
