"""Whether the loader keeps a GPU busy: samples a second that reach it, and that LeRobot's ACT trains on.

Give a folder that holds h5_agilex_3rgb. ACT has its default size and runs in bfloat16. The limit is the same training
on a batch that stays on the GPU. All is timed by the clock.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy

import robomind_assets as rm
from benchmarks.lerobot_export import DATASET
from benchmarks.timing import ROBOMIND, print_table, run
from robomind_assets.benchmark.prepare import act_windows
from robomind_assets.model.layout import ACTION, STATE

HORIZON, SMALL = 100, (224, 224)
Batch = dict[str, Any]


class Feed(NamedTuple):
    label: str
    warehouse: str = "copied"
    shuffle: Any = True
    pin_memory: bool = True
    encoded: bool = False


FEEDS = (
    Feed("JPEG, not pinned", pin_memory=False),
    Feed("JPEG"),
    Feed("JPEG, `encoded=True`", encoded=True),
    Feed('Compact, `shuffle="runs"`', "compact", "runs"),
)


def training_step(batch: Batch, device: torch.device) -> Callable[[Batch], None]:
    cameras = [key for key in batch if key.startswith("observation.images.") and batch[key].ndim == 4]
    config = ACTConfig(
        input_features={STATE: PolicyFeature(FeatureType.STATE, batch[STATE].shape[1:])}
        | {key: PolicyFeature(FeatureType.VISUAL, batch[key].shape[1:]) for key in cameras},
        output_features={ACTION: PolicyFeature(FeatureType.ACTION, batch[ACTION].shape[2:])},
        chunk_size=HORIZON,
        pretrained_backbone_weights=None,
        device=device.type,
    )
    policy = ACTPolicy(config).to(device)
    optimizer = torch.optim.AdamW(policy.parameters(), config.optimizer_lr, fused=True)

    def step(batch: Batch) -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = policy(batch | {key: batch[key] / 255 for key in cameras})[0]
        loss.backward()
        optimizer.step()

    return step


def rate(batches: Iterator[Batch], use: Callable[[Batch], object], untimed: int, seconds: float) -> float:
    """Samples a second. The untimed batches use up what the workers have read ahead."""

    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    for _ in range(untimed):
        use(next(batches))
    done, began = 0, now()
    while not done or time.perf_counter() < began + seconds:
        use(batch := next(batches))
        done += len(batch[STATE])
    return done / (now() - began)


def measure(folder: Path, size: tuple[int, int] | None, batch_size: int, arguments: argparse.Namespace) -> None:
    def batches(feed: Feed, workers: int) -> Iterator[Batch]:
        windows = act_windows(rm.open(folder / feed.warehouse), None, HORIZON, image_size=size, encoded=feed.encoded)
        options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": feed.pin_memory}
        loader = windows.loader(batch_size, feed.shuffle, drop_last=True, **options)
        return (rm.decode(batch, arguments.device) for batch in chain.from_iterable(repeat(loader)))

    resident = next(batches(FEEDS[0], 0))
    step = training_step(resident, arguments.device)
    limit = rate(repeat(resident), step, 10, arguments.seconds)

    def cell(feed: Feed, workers: int) -> str:
        fed = batches(feed, workers)
        delivered, trained = (rate(fed, use, 2 * workers + 2, arguments.seconds) for use in (len, step))
        return f"{delivered:,.0f}; {trained / limit:.0%}"

    pictures = "full size" if size is None else "x".join(map(str, size))
    print(f"\nBatches of {batch_size}, {pictures}: ACT takes {limit:,.0f} samples a second.\n")
    print_table(
        ["Samples a second; ACT's share of its limit", *(f"{workers} workers" for workers in arguments.workers)],
        ([feed.label, *(cell(feed, workers) for workers in arguments.workers)] for feed in FEEDS),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[64])
    parser.add_argument("--seconds", type=float, default=3, help="of each measurement")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, config = Path(scratch), Path(scratch, "robomind.toml")
        os.environ["ROBOMIND_CACHE"] = f"{scratch}/cache"
        for name, line in (("copied", 'renditions = ["224x224"]'), ("compact", "compact_depth = false")):
            config.write_text(f"[datasets.{DATASET}]\n{line}\n")
            where = ("--data", arguments.source, "--warehouse", folder / name, "--config", config)
            run(*ROBOMIND, "build", DATASET, *where, "--compact" if name == "compact" else "--copy")
        for size in (None, SMALL):
            for batch_size in arguments.batch_sizes:
                measure(folder, size, batch_size, arguments)


if __name__ == "__main__":
    main()
