"""What the quality checks add to a build: python -m benchmarks.quality CORPUS [--rounds 3] [--decode-all]"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from robomind_assets import formats, settings
from robomind_assets.defs.in_process import materialize
from robomind_assets.settings import DatasetSettings
from robomind_assets.settings.quality import Quality


def build(corpus: Path, warehouse: str, link: bool, decode_all: bool) -> dict[str, float]:
    """Seconds spent in the checks and in all the other stages of one build of the corpus's first dataset."""
    chosen = settings.load(data=corpus, warehouse=warehouse, link=link)
    name = formats.dataset_names(chosen, [])[0]
    chosen = chosen.model_copy(update={"datasets": {name: DatasetSettings(quality=Quality(decode_all=decode_all))}})
    first = materialize(chosen, name)
    checks = first.seconds.pop("episode_quality")
    others, episodes = sum(first.seconds.values()), first.results["frames"].stored
    again = materialize(chosen, name).seconds["episode_quality"]
    return {"others": others, "checks": checks, "share": checks / others, "each": checks / episodes, "again": again}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--decode-all", action="store_true", help="also time one linked build with decode_all")
    parser.add_argument("--scratch", type=Path, help="where to put the warehouses")
    arguments = parser.parse_args()
    modes = {"copy": (False, False), "link": (True, False), "link, decode_all": (True, True)}
    results = defaultdict(list)
    # The first build starts the workers and warms the page cache, and does not count.
    for turn, mode in enumerate(
        ["link"] + ["copy", "link"] * arguments.rounds + ["link, decode_all"] * arguments.decode_all
    ):
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as warehouse:
            result = build(arguments.corpus, warehouse, *modes[mode])
        if turn:
            results[mode].append(result)
    print("| Mode | Other stages (s) | Checks (s) | Added | Per episode (ms) | Unchanged re-run (s) |")
    print("|---|---|---|---|---|---|")
    for mode, rounds in results.items():
        others, checks, share, each, again = (median(one[key] for one in rounds) for key in rounds[0])
        print(f"| {mode} | {others:.2f} | {checks:.2f} | {share:.0%} | {1000 * each:.1f} | {again:.3f} |")


if __name__ == "__main__":
    main()
