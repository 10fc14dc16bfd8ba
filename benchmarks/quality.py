"""What the quality checks add to a build: python -m benchmarks.quality CORPUS [--rounds 3] [--decode-all]"""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median

from robomind_assets import formats, settings
from robomind_assets.execution.context import BuildContext, open_build
from robomind_assets.pipeline.canonical_actions import derive_canonical_actions
from robomind_assets.pipeline.episode_quality import check_episodes
from robomind_assets.pipeline.episodes import describe_episodes
from robomind_assets.pipeline.frames import store_frames
from robomind_assets.pipeline.raw_files import list_raw_files
from robomind_assets.pipeline.release import publish_release
from robomind_assets.pipeline.train_statistics import refresh_train_statistics
from robomind_assets.settings import DatasetSettings
from robomind_assets.settings.quality import Quality


def timed(run: BuildContext, *stages: Callable[[BuildContext], object]) -> float:
    started = time.perf_counter()
    for stage in stages:
        stage(run)
    return time.perf_counter() - started


def build(corpus: Path, warehouse: str, link: bool, decode_all: bool) -> dict[str, float]:
    """Seconds spent in the checks and in all the other stages of one build of the corpus's first dataset."""
    chosen = settings.load(data=corpus, warehouse=warehouse, link=link)
    name = formats.dataset_names(chosen, [])[0]
    chosen = chosen.model_copy(update={"datasets": {name: DatasetSettings(quality=Quality(decode_all=decode_all))}})
    with open_build(chosen, name) as run:
        others = timed(run, list_raw_files, describe_episodes, store_frames, derive_canonical_actions)
        checks = timed(run, check_episodes)
        others += timed(run, refresh_train_statistics, publish_release)
    with open_build(chosen, name) as run:
        # In a build, earlier stages have read these tables already.
        episodes = len(run.stored_episodes())
        again = timed(run, check_episodes)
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
