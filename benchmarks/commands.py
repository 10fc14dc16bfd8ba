"""Every command, start-up included, and every public call, on each data root that you name.

    python -m benchmarks.commands SMALL LARGE [--cpu] [--skip train]

Each root holds one dataset of HDF5 episodes in RoboMIND's folders, and is only read. They must have 32 frames or
more, and pictures of 32 pixels a side or more. Exports take the first two. `similar` needs a model, and is timed by
`benchmarks.similar`.
"""

import argparse
import ctypes
import json
import os
import re
import resource
import shutil
import sys
import tarfile
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from isal import igzip

from benchmarks.columns import CODE as COLUMN
from benchmarks.timing import ROBOMIND, print_table, run, set_page_cache, size
from robomind_assets import formats, settings

PYTHON = (sys.executable, "-c")
OPEN = "import sys, robomind_assets as rm; data = rm.open(*sys.argv[1:]); data.episode(0)['action']"
BUILD = "import sys, robomind_assets as rm; rm.build(*sys.argv[1:])"
QUERY = "SELECT task, count(*) FROM frames JOIN episodes USING (episode_index) GROUP BY task"
EXPORTED = ("--split", "all", "--where", "episode_index < 2", "--image-size", "224x224")
TRIAL = ("--steps=3", "--batch_size=2", "--num_workers=1", "--policy.pretrained_backbone_weights=null")
MIXTURE = "mixed"
PR_SET_CHILD_SUBREAPER = 36


@dataclass
class Table:
    """One input's column. Commands run in `scratch`, on the data, warehouse and settings there."""

    scratch: Path
    cpu: bool
    skip: str | None
    cells: dict[str, str] = field(default_factory=dict)

    def time(self, label: str, *command: object) -> None:
        if not (self.skip and re.search(self.skip, label)):
            used = children_cpu_seconds()
            seconds = self.run(*command)[0]
            self.record(label, seconds, children_cpu_seconds() - used)

    def robomind(self, arguments: str, note: str = "", *more: object) -> None:
        self.time(f"`robomind {arguments}`{note}", *ROBOMIND, *arguments.split(), *more)

    def run(self, *command: object) -> tuple[float, str]:
        for folder in ("data", "warehouse"):
            set_page_cache(self.scratch / folder)
        own = {"ROBOMIND_DATA": "data", "ROBOMIND_WAREHOUSE": "warehouse", "ROBOMIND_CACHE": "cache", "HF_HOME": "hub"}
        environment = {name: self.scratch / folder for name, folder in own.items()}
        checkout = Path(__file__).parents[1]
        cost = run("env", "-C", self.scratch, *command, **environment, HF_HUB_OFFLINE=1, PYTHONPATH=checkout)
        return cost.seconds, cost.output

    def record(self, label: str, seconds: float, cpu_seconds: float) -> None:
        value = cpu_seconds if self.cpu else seconds
        self.cells[label] = f"{value:.2f}" if value < 1 else f"{value:.1f}"
        print(f"{self.cells[label]:>6} {label}", file=sys.stderr, flush=True)


def children_cpu_seconds() -> float:
    """With the workers that outlived their command, which `main` makes children of this process."""
    with suppress(ChildProcessError):
        while True:
            os.wait()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def pack(dataset: Path, downloads: Path) -> None:
    downloads.mkdir(parents=True)
    for task in filter(Path.is_dir, dataset.iterdir()):
        with (
            igzip.open(downloads / f"{task.name}.tar.gz", "wb", compresslevel=1) as file,
            tarfile.open(fileobj=file, mode="w|", dereference=True, bufsize=2**20, copybufsize=2**20) as archive,
        ):
            archive.add(task, task.name)


def time_builds(table: Table, name: str) -> None:
    scratch, data = table.scratch, table.scratch / "data"
    stated = f"[datasets.{name}]\nfps = 30\n"

    def configure(text: str) -> None:
        (scratch / "robomind.toml").write_text(text)

    def elsewhere(label: str, *command: object) -> None:
        table.time(label, *command)
        shutil.rmtree(scratch / "other", ignore_errors=True)

    configure(stated)
    table.robomind("--help")
    table.robomind("demo", "", "demo", "--warehouse", "demo/warehouse")
    table.robomind("inspect")
    elsewhere("`robomind build --link`", *ROBOMIND, "build", "--link", "--warehouse", "other")
    pack(data / name, scratch / "downloads" / name)
    set_page_cache(scratch / "downloads")
    elsewhere("`robomind build`, from archives", *ROBOMIND, "build", "--data", "downloads", "--warehouse", "other")
    shutil.rmtree(scratch / "downloads")
    table.robomind("build --compact", "", "--warehouse", "compact")
    elsewhere("`rm.build()`", *PYTHON, BUILD, data, "other")
    definitions = Path(__file__).parents[1] / "definitions.py"
    materialize = ("asset", "materialize", "-f", definitions, "--select", "*release", "--partition", name)
    dagster = ("env", f"ROBOMIND_WAREHOUSE={scratch}/other", sys.executable, "-m", "dagster")
    elsewhere("`dagster asset materialize`", *dagster, *materialize)

    last = max(data.rglob("*.hdf5"))
    last.rename(scratch / "held-back")
    table.robomind("build", ", of all episodes but one")
    table.robomind("build", ", nothing new")
    table.time("a first open, to an episode's actions", *PYTHON, OPEN, "warehouse", name)
    table.time("a later open", *PYTHON, OPEN, "warehouse", name)
    (scratch / "held-back").rename(last)
    table.robomind("build", ", one more episode")
    table.time("the first open after that", *PYTHON, OPEN, "warehouse", name)
    (scratch / "labels.csv").write_text("episode,instruction,score\n0,pick it up,4\n1,,2\n")
    configure(stated := f'{stated}labels = "labels.csv"\n')
    table.robomind("build", ", a labels sheet")
    (scratch / "lab_columns.py").write_text(COLUMN)
    configure(stated := f'{stated}columns = "lab_columns:speed"\n')
    table.robomind("build", ", a column of your own")
    configure(f'{stated}[mixtures.{MIXTURE}]\ndatasets = ["{name}"]\nhorizon = 16\nactions = "relative"\n')
    table.robomind("build", ", a mixture and its rendition")


def time_readers(table: Table, name: str) -> None:
    table.robomind("status")
    table.robomind("sql", "", name, QUERY)
    table.robomind("report", "", name)
    table.robomind("verify")
    table.robomind("gc")
    table.robomind("copy", "", name, "--to", "other")
    shutil.rmtree(table.scratch / "other", ignore_errors=True)
    for trainer in ("lerobot", "openpi", "groot"):
        table.robomind(f"export --for {trainer}", "", name, *EXPORTED, "--to", trainer)
    table.robomind("export", ", of compact video", name, "--warehouse", "compact", "--to", "packets")
    table.robomind("train", ", three steps", name, "--image-size", "224x224", "--", *TRIAL, "--output_dir=trained")
    shutil.rmtree(table.scratch / "cache" / "releases")
    printed = table.run(sys.executable, "-m", "benchmarks.calls", "warehouse", name, MIXTURE, "compact")[1]
    for label, cost in json.loads(printed.splitlines()[-1]).items():
        table.record(label, *cost)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("roots", type=Path, nargs="+")
    parser.add_argument("--cpu", action="store_true", help="give CPU seconds, which a busy machine changes less")
    parser.add_argument("--skip", metavar="REGEX", help="leave out commands that no later one needs, by their labels")
    arguments, columns = parser.parse_args(), []
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for root in map(Path.absolute, arguments.roots):
        (name,) = formats.dataset_names(settings.load(data=root))
        with tempfile.TemporaryDirectory() as scratch:
            table = Table(Path(scratch), arguments.cpu, arguments.skip)
            data = shutil.copytree(root, table.scratch / "data", copy_function=os.symlink)
            table.cells["Episodes; MB"] = f"{len(list(data.rglob('*.hdf5'))):,}; {size(data) / 1e6:,.0f}"
            time_builds(table, name)
            time_readers(table, name)
        columns.append(table.cells)
    print_table(
        ["CPU seconds" if arguments.cpu else "Seconds", *(root.name for root in arguments.roots)],
        ([label, *(cells[label] for cells in columns)] for label in columns[0]),
    )


if __name__ == "__main__":
    main()
