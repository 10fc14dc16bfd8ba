"""Whole builds of an `h5_agilex_3rgb` folder, beside pypaimon's own pipeline and a plain copy."""

import argparse
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.timing import ROBOMIND, print_table, run, set_page_cache, size, spread

PEER = "pypaimon.benchmark.act.robomind_agilex"
PEER_STAGE = f"""
import sys, time, {PEER} as peer
started = time.perf_counter(); peer.ingest_local(*sys.argv[1:]); print(time.perf_counter() - started)"""
OUR_SECONDS = """
import sys
from robomind_assets import settings
from robomind_assets.defs.in_process import materialize
chosen = settings.load(data=sys.argv[1], warehouse=sys.argv[2], link=True)
seconds = materialize(chosen, "h5_agilex_3rgb", ["*episode_quality"]).seconds
print(seconds["frames"], seconds["episode_quality"])"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    source = arguments.folder.absolute()
    seconds, notes = defaultdict(list), {}
    with tempfile.TemporaryDirectory() as scratch:
        out, cache = Path(scratch, "out"), Path(scratch, "cache")
        build = (*ROBOMIND, "build", "--data", source, "--warehouse", out)
        commands = {
            "pypaimon's pipeline (no fsync)": (sys.executable, "-m", PEER, "--input", source, "--warehouse", out),
            "`robomind build`": build,
            "`cp -r` and `sync`": ("sh", "-c", 'cp -r "$0" "$1" && sync', source, out),
            "`robomind build --link`": (*build, "--link"),
            "pypaimon's ingestion alone": (sys.executable, "-c", PEER_STAGE, source, out),
            "our linked `frames` stage alone": (sys.executable, "-c", OUR_SECONDS, source, out),
        }
        for _ in range(arguments.rounds):
            for name, command in commands.items():
                set_page_cache(source)
                run(sys.executable, "-c", f"import {PEER}, robomind_assets.defs.in_process")  # Code is always warm.
                cost = run(*command, ROBOMIND_CACHE=cache)
                printed = cost.output.split()
                if name.startswith("our"):
                    seconds["the quality checks alone"].append(float(printed.pop()))
                seconds[name].append(float(printed[-1]) if name.endswith("alone") else cost.seconds)
                notes[name] = (f"{size(out) / size(source):.1%}", f"{cost.peak_megabytes:.0f}")
                shutil.rmtree(out)
                shutil.rmtree(cache, ignore_errors=True)
                os.sync()

    def ratios(name: str) -> list[float]:
        peer = "pypaimon's ingestion alone" if name.endswith("alone") else next(iter(commands))
        return [theirs / ours for theirs, ours in zip(seconds[peer], seconds[name], strict=True)]

    header = ("", "Seconds", "Times pypaimon", "Written, of the source", "Largest process, MB")
    print_table(header, ((name, spread(seconds[name]), spread(ratios(name)), *notes[name]) for name in commands))
    print(f"\nThe quality checks alone: {spread(seconds['the quality checks alone'])} s")


if __name__ == "__main__":
    main()
