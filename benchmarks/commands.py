"""Every command and public call, start-up included, on each data root that you name. Each holds one dataset."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import ROBOMIND, print_table, run, size, warm
from robomind_assets import formats, settings
from robomind_assets.training.lerobot.trainer import default_arguments

OPEN = "import sys, robomind_assets as rm; data = rm.open(sys.argv[1]); data.episodes(), data.statistics()"
BATCH = f"{OPEN}; next(iter(data.windows().loader(16, shuffle=True)))"
BUILD = "import sys, robomind_assets as rm; rm.build(*sys.argv[1:])"
SMALL = ("--image-size", "224x224")
TRIAL = ("--steps=3", "--batch_size=2", "--num_workers=1", "--policy.pretrained_backbone_weights=null")


def timings(data: Path, scratch: Path) -> Iterator[tuple[str, str]]:
    (name,) = formats.dataset_names(settings.load(data=data))
    warehouse, python = scratch / "warehouse", (sys.executable, "-c")
    materialize = ("asset", "materialize", "-f", "definitions.py", "--select", "*release", "--partition", name)
    commands = {
        "`robomind --help`": (*ROBOMIND, "--help"),
        "`robomind inspect`": (*ROBOMIND, "inspect", data),
        "`robomind build`": (*ROBOMIND, "build"),
        "`robomind build`, nothing new": (*ROBOMIND, "build"),
        "`robomind build --link`": (*ROBOMIND, "build", "--link", "--warehouse", scratch / "linked"),
        "`rm.build()`": (*python, BUILD, data, scratch / "by-python"),
        "`dagster asset materialize`": (
            "env",
            f"ROBOMIND_WAREHOUSE={scratch}/by-dagster",
            sys.executable,
            "-m",
            "dagster",
            *materialize,
        ),
        "`rm.open()`, the first time": (*python, OPEN, warehouse),
        "`rm.open()`, later": (*python, OPEN, warehouse),
        "a first batch, with torch's import": (*python, BATCH, warehouse),
        "`robomind status`": (*ROBOMIND, "status"),
        "`robomind verify`": (*ROBOMIND, "verify"),
        "`robomind gc`": (*ROBOMIND, "gc"),
        "`robomind report`": (*ROBOMIND, "report"),
        "`robomind export`": (*ROBOMIND, "export", *SMALL, "--to", scratch / "export"),
        "`robomind train`": (*ROBOMIND, "train", *SMALL, "--", *TRIAL, f"--output_dir={scratch}/ours"),
        "`lerobot-train` on that export": (
            *(sys.executable, "-m", "lerobot.scripts.lerobot_train", *default_arguments(TRIAL), *TRIAL),
            *("--dataset.repo_id=local/export", f"--dataset.root={scratch}/export", f"--output_dir={scratch}/theirs"),
        ),
    }
    environment = {"ROBOMIND_DATA": data, "ROBOMIND_WAREHOUSE": warehouse, "ROBOMIND_CACHE": scratch / "cache"}
    environment |= {"HF_HUB_OFFLINE": 1, "HF_HOME": scratch / "hub"}
    yield "MB of sources", f"{size(data) / 1e6:,.0f}"
    for label, command in commands.items():
        warm(data if "build" in label or "materialize" in label else scratch / "warehouse")
        cost = run(*command, **environment)
        yield label, f"{cost.seconds:.2g} s" if cost.seconds < 1 else f"{cost.seconds:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("roots", type=Path, nargs="+")
    roots, columns = parser.parse_args().roots, []
    for root in roots:
        with tempfile.TemporaryDirectory() as scratch:
            columns.append(dict(timings(root.absolute(), Path(scratch))))
    print_table(
        ["", *(root.name for root in roots)], ([label, *(each[label] for each in columns)] for label in columns[0])
    )


if __name__ == "__main__":
    main()
