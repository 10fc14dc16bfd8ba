"""Finished samples of three robots, against a plain rendition, an `adapter` and LeRobot; and the time for statistics.

A sample has three padded 224x224 cameras and 50 relative, normalised actions. Every robot gets the pictures of the
AgileX corpus that you name. Each contender reads shuffled batches in this one process, and is timed in CPU seconds.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

import robomind_assets as rm
from benchmarks.timing import ROBOMIND, print_table, run, spread
from robomind_assets import demo

AGILEX = "h5_agilex_3rgb"
CAMERAS = ("camera_front", "camera_left_wrist", "camera_right_wrist")
ARMS = [f"{arm}/joint_position_{side}" for arm in ("master", "puppet") for side in ("left", "right")]
SIGNALS = {
    AGILEX: dict.fromkeys(ARMS, 7),
    "h5_franka_3rgb": {"puppet/joint_position": 8},
    "h5_ur_1rgb": {"puppet/joint_position": 7},
}
SLOTS = 'camera_slots = { base = "camera_front", left_wrist = "camera_left_wrist", right_wrist = "camera_right_wrist" }'
SETTINGS = "".join(f"[datasets.{name}]\nfps = 30\n{SLOTS}\n" for name in SIGNALS)
MIXTURE = f'[mixtures.three]\ndatasets = {list(SIGNALS)}\nactions = "relative"\nnormalize = "quantile"\n'
SIZE, HORIZON, BATCH = (224, 224), 50, 64
CHUNK = {"action": range(HORIZON)}
IS_JOINT = np.arange(14) % 7 != 6


def write(root: Path, robot: str, number: int, frames: int, cameras: dict[str, list[bytes]]) -> None:
    random = np.random.default_rng(number)
    signals = {name: demo.motion(random, frames, width) for name, width in SIGNALS[robot].items()}
    demo.write_episode(root / robot / f"task/success_episodes/train/{number}/data/trajectory.hdf5", signals, cameras)


def build(root: Path, settings: str) -> Path:
    (root / "robomind.toml").write_text(settings)
    run(
        *ROBOMIND,
        "build",
        "--link",
        "--data",
        root / "data",
        "--warehouse",
        root / "warehouse",
        "--config",
        root / "robomind.toml",
    )
    return root / "warehouse"


def by_hand(data: rm.Dataset) -> Any:
    """What a project would write for one robot without action spaces."""
    low, high = (torch.tensor(data.statistics()["action"][name]).float() for name in ("q01", "q99"))

    def adapter(sample: dict[str, Any]) -> dict[str, Any]:
        for key in (key for key in sample if ".images." in key):
            small = torch.nn.functional.interpolate(sample[key][None], (168, 224), mode="bilinear", antialias=True)
            sample[key] = torch.nn.functional.pad(small[0], (0, 0, 28, 28))
        relative = sample["action"] - sample["observation.state"] * torch.from_numpy(IS_JOINT)
        return sample | {"action": torch.nn.functional.pad(2 * (relative - low) / (high - low) - 1, (0, 18))}

    return data.windows(offsets=CHUNK, adapter=adapter)


def with_lerobot(export: Path) -> Callable[[], Iterator[Any]]:
    from lerobot.configs import FeatureType, NormalizationMode
    from lerobot.datasets import LeRobotDataset
    from lerobot.processor import NormalizerProcessorStep, PolicyProcessorPipeline, RelativeActionsProcessorStep
    from lerobot.utils.feature_utils import dataset_to_policy_features

    seconds = {"action": [step / 30 for step in range(HORIZON)]}
    dataset = LeRobotDataset("benchmark/export", root=export, delta_timestamps=seconds, return_uint8=True)
    features = {key: own for key, own in dataset_to_policy_features(dataset.features).items() if ".images." not in key}
    modes = dict.fromkeys([FeatureType.STATE, FeatureType.ACTION], NormalizationMode.QUANTILES)
    relative = RelativeActionsProcessorStep(True, ["gripper"], dataset.features["action"]["names"])
    process = PolicyProcessorPipeline([relative, NormalizerProcessorStep(features, modes, dataset.meta.stats)])
    return lambda: map(process, torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, drop_last=True))


def rate(batches: Iterator[Any], most: int) -> float:
    next(batches)
    started = time.process_time()
    return sum(len(batch["action"]) for batch in islice(batches, most)) / (time.process_time() - started)


def compare_samples(corpus: Path, root: Path, episodes: int, frames: int) -> None:
    for number, path in enumerate(sorted(corpus.rglob("trajectory.hdf5"))[:episodes]):
        with h5py.File(path) as file:
            names = [f"observations/rgb_images/{camera}" for camera in CAMERAS]
            cameras = {name: [picture.tobytes() for picture in file[name][:frames]] for name in names}
        for robot in SIGNALS:
            write(root / "data", robot, number, len(cameras[names[0]]), cameras)
    warehouse = build(root, SETTINGS + MIXTURE)
    run(
        *ROBOMIND,
        "export",
        AGILEX,
        "--warehouse",
        warehouse,
        "--image-size=224x224",
        "--fit=pad",
        "--to",
        root / "export",
    )
    data = rm.open(warehouse, AGILEX)

    def ours(samples: Any) -> Callable[[], Iterator[Any]]:
        return samples.loader(BATCH, shuffle=True, drop_last=True).__iter__  # type: ignore[no-any-return]

    contenders = {
        "mixture of three robots": (ours(rm.open(warehouse, "three").windows()), 24),
        "plain windows from the rendition": (ours(data.windows(offsets=CHUNK, image_size=SIZE, fit="pad")), 24),
        "an adapter on full-size windows": (ours(by_hand(data)), 2),
        "LeRobot with its processors": (with_lerobot(root / "export"), 3),
    }
    rounds = [{name: rate(batches(), most) for name, (batches, most) in contenders.items()} for _ in range(5)]
    first = next(iter(contenders))
    rows = [
        [
            name,
            spread([one[name] for one in rounds]),
            f"{statistics.median(one[first] / one[name] for one in rounds):.2f}x",
        ]
        for name in contenders
    ]
    print_table(["Reader", "Samples per CPU second", "The mixture against it"], rows)


def time_statistics(root: Path, frames: int) -> None:
    length = min(frames, 10_000)
    for number in range(frames // length):
        write(root / "data", AGILEX, number, length, {})
    data = rm.open(build(root, f"[datasets.{AGILEX}]\nfps = 30\ncameras = []\n"), AGILEX)
    data.windows(offsets=CHUNK)  # The index is written once for any use of the release.
    started = time.perf_counter()
    count = data.windows(offsets=CHUNK, actions="relative", normalize="quantile").statistics()["action"]["count"]
    print(f"Statistics of {frames:,} frames ({count:,} relative actions): {time.perf_counter() - started:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, nargs="?", help="640x480 AgileX episodes. Without it, times statistics.")
    parser.add_argument("--episodes", type=int, default=3)
    parser.add_argument("--frames", type=int, help="Default: 300 of each episode, or a million for statistics.")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(ROBOMIND_CACHE=f"{scratch}/cache", HF_HOME=f"{scratch}/hub", HF_HUB_OFFLINE="1")
        if arguments.corpus:
            compare_samples(arguments.corpus, Path(scratch), arguments.episodes, arguments.frames or 300)
        else:
            time_statistics(Path(scratch), arguments.frames or 1_000_000)


if __name__ == "__main__":
    main()
