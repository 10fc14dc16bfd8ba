"""From split `.tar.gz` archives of an `h5_agilex_3rgb` folder to a release, beside `tar xz` and pypaimon's pipeline."""

import argparse
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.ingest import PEER
from benchmarks.timing import ROBOMIND, print_table, run, set_page_cache, spread

PACK = 'tar -c -C "$0" "$1" | gzip -1 | split -b 200m - "$2/$1.tar.gz.part-"'
UNPACK = 'mkdir -p "$1" && for first in "$0"/*.part-aa; do cat "${first%aa}"* | tar -xz -C "$1"; done'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    source, seconds, peaks = arguments.folder.absolute(), defaultdict(list), {}
    with tempfile.TemporaryDirectory() as scratch:
        downloads, out = Path(scratch, "downloads", source.name), Path(scratch, "out")
        downloads.mkdir(parents=True)
        for task in sorted(path.name for path in source.iterdir() if path.is_dir()):
            run("sh", "-c", PACK, source, task, downloads)
        tree = out / source.name
        commands = {
            "`tar xz`": ("sh", "-c", UNPACK, downloads, tree),
            "then pypaimon's pipeline": (sys.executable, "-m", PEER, "--input", tree, "--warehouse", out / "theirs"),
            "`robomind build`": (*ROBOMIND, "build", "--data", downloads, "--warehouse", out / "ours"),
        }
        for _ in range(arguments.rounds):
            for name, command in commands.items():
                os.sync()
                set_page_cache(downloads)
                cost = run(*command, ROBOMIND_CACHE=out / "cache")
                seconds[name].append(cost.seconds)
                peaks[name] = f"{cost.peak_megabytes:.0f}"
            shutil.rmtree(out)
    print_table(
        ("", "Seconds", "Largest process, MB"), ((name, spread(seconds[name]), peaks[name]) for name in commands)
    )
    rounds = list(zip(*seconds.values(), strict=True))
    print(f"\nTimes `tar xz`: {spread([tar / ours for tar, _, ours in rounds])}")
    print(f"Times `tar xz` and the pipeline: {spread([(tar + peer) / ours for tar, peer, ours in rounds])}")


if __name__ == "__main__":
    main()
