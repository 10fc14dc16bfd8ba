"""Whether compact pictures in runs do harm: ACT trained on them, and on the originals in uniform order.

Two arms reach for small coloured blocks on a cluttered table. The state does not say where the blocks are, so the
actions can only be told from the picture, and a control with black pictures shows what is left without it.
Every model is judged on the original pictures of the validation episodes.

To fit a CPU, the pictures are small and two convolutions stand in for ACT's ResNet. The model sees every stored pixel,
so no resizing hides the codec's errors. There is one pool, cut to hold as few runs as the default does of three
640x480 cameras.
"""

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy
from torch import nn

import robomind_assets as rm
from benchmarks.timing import print_table
from robomind_assets import demo
from robomind_assets.media.pool import RECORD_BYTES
from robomind_assets.model.layout import ACTION, STATE, Array
from robomind_assets.training.runs import POOL_MEGABYTES

DATASET, CAMERA = "h5_agilex_3rgb", "observation.images.camera_front"
SIDE, FRAMES, HORIZON, WIDTH, JOINTS, KEYPOINTS = 64, 56, 8, 64, 14, 8
BLOCKS = (220, 40, 40), (40, 200, 60)
CLUTTER = (60, 80, 220), (220, 200, 60), (170, 70, 190)
POOL_SHARE = (1.5 * SIDE**2 + RECORD_BYTES) / (3 * (1.5 * 640 * 480 + RECORD_BYTES))


class Condition(NamedTuple):
    warehouse: str
    shuffle: Any
    blind: bool = False


BASELINE, COMPACT, CONTROL = "Originals, uniform", "Compact, runs", "Control: black pictures"
CONDITIONS = {
    BASELINE: Condition("copied", True),
    COMPACT: Condition("compact", "runs"),
    "Compact, uniform": Condition("compact", True),
    CONTROL: Condition("copied", True, blind=True),
}


def write_episode(path: Path, random: np.random.Generator, joints_by_position: Array) -> None:
    """Positions are (arm, xy), from 0 to 1. Each hand moves to its block along a slightly bent path."""
    starts, blocks = random.uniform(0.1, 0.9, (2, 2, 2))
    progress = np.linspace(0, 1, FRAMES + 1)[:, None, None]
    hands = starts + (blocks - starts) * (1 - np.exp(-1.5 * progress))
    hands += np.sin(np.pi * progress) * random.normal(0, 0.01, (2, 2))
    table = cv2.resize(random.integers(70, 150, (6, 6, 3), np.uint8), (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)

    def draw(picture: Array, position: Array, radius: int, colour: tuple[int, ...]) -> None:
        centre = (position * SIDE * 16).astype(int).tolist()
        cv2.circle(picture, centre, radius * 16, colour, -1, cv2.LINE_AA, 4)

    for position, colour in zip([*random.random((len(CLUTTER), 2)), *blocks], CLUTTER + BLOCKS, strict=True):
        draw(table, position, 4, colour)
    jpegs = []
    for positions in hands[:-1]:
        picture = table.copy()
        for position, grey in zip(positions, (240, 10), strict=True):
            draw(picture, position, 2, (grey,) * 3)
        noisy = (picture + random.normal(0, 2, picture.shape)).clip(0, 255).astype(np.uint8)
        jpegs.append(cv2.imencode(".jpg", noisy)[1].tobytes())
    signals = {}
    for side, joints in zip(("left", "right"), (hands @ joints_by_position).swapaxes(0, 1), strict=True):
        signals |= {f"puppet/joint_position_{side}": joints[:-1], f"master/joint_position_{side}": joints[1:]}
    demo.write_episode(path, signals, {"observations/rgb_images/camera_front": jpegs})


def write_corpus(folder: Path, episodes: int) -> None:
    random = np.random.default_rng(0)
    joints_by_position = random.normal(size=(2, JOINTS // 2))
    for number in range(episodes):
        split = "val" if number % 6 == 5 else "train"
        path = folder / DATASET / f"reach/success_episodes/{split}/{number}/data/trajectory.hdf5"
        write_episode(path, random, joints_by_position)


class Backbone(nn.Module):
    """Two convolutions and a spatial softmax, which learns where things are in far fewer steps than a ResNet."""

    def __init__(self) -> None:
        super().__init__()
        self.scores = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, KEYPOINTS, 3, padding=1))
        self.grid = torch.cartesian_prod(*[torch.linspace(-2, 2, SIDE // 4)] * 2)

    def forward(self, pictures: torch.Tensor) -> dict[str, torch.Tensor]:
        keypoints = (4 * self.scores(pictures)).flatten(2).softmax(-1) @ self.grid
        return {"feature_map": keypoints.reshape(len(pictures), -1, 1, 1)}


def small_act() -> Any:
    config = ACTConfig(
        input_features={
            STATE: PolicyFeature(FeatureType.STATE, (JOINTS,)),
            CAMERA: PolicyFeature(FeatureType.VISUAL, (3, SIDE, SIDE)),
        },
        output_features={ACTION: PolicyFeature(FeatureType.ACTION, (JOINTS,))},
        chunk_size=HORIZON,
        n_action_steps=HORIZON,
        pretrained_backbone_weights=None,
        dim_model=WIDTH,
        dim_feedforward=2 * WIDTH,
        n_heads=4,
        n_encoder_layers=1,
        n_vae_encoder_layers=1,
        dropout=0.0,
        device="cpu",
    )
    policy = ACTPolicy(config)
    policy.model.backbone, policy.model.encoder_img_feat_input_proj = Backbone(), nn.Conv2d(2 * KEYPOINTS, WIDTH, 1)
    return policy


def windows_of(warehouse: Path, split: str) -> Any:
    return rm.open(warehouse).windows(split, offsets={ACTION: range(HORIZON)}, actions="relative", normalize=True)


def as_input(batch: dict[str, Any], blind: bool) -> dict[str, Any]:
    pictures = batch[CAMERA] * (not blind) / 64 - 2
    return {key: batch[key] for key in (STATE, ACTION, f"{ACTION}_is_pad")} | {CAMERA: pictures}


def shared_runs(batch: dict[str, Any]) -> int:
    """How many samples come from the same 8 frames as an earlier one of the batch."""
    runs = batch["episode_index"] * FRAMES + batch["frame_index"] // 8
    return len(runs) - len(runs.unique())


def train(folder: Path, condition: Condition, seed: int, arguments: argparse.Namespace) -> tuple[float, list[int]]:
    """The validation loss at the end, and `shared_runs` of each batch."""
    torch.manual_seed(seed)
    policy, shared = small_act(), []
    optimizer = torch.optim.AdamW(policy.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, arguments.steps, pct_start=0.1)
    loader = windows_of(folder / condition.warehouse, "train").loader(
        arguments.batch_size, condition.shuffle, seed=seed, drop_last=True, pool_megabytes=POOL_MEGABYTES * POOL_SHARE
    )
    batches: Iterator[Any] = itertools.chain.from_iterable(itertools.repeat(loader))
    for batch in itertools.islice(batches, arguments.steps):
        shared.append(shared_runs(batch))
        optimizer.zero_grad()
        policy(as_input(batch, condition.blind))[0].backward()
        nn.utils.clip_grad_norm_(policy.parameters(), 10)
        optimizer.step()
        schedule.step()
    errors = [
        (policy.predict_action_chunk(as_input(batch, condition.blind)) - batch[ACTION]).abs()
        for batch in windows_of(folder / "copied", "val").loader(256)
    ]
    return float(torch.cat(errors).mean()), shared


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=480)
    parser.add_argument("--steps", type=int, default=1400)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--seeds", type=int, default=3, help="the control gets one")
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=[BASELINE, COMPACT, CONTROL])
    parser.add_argument("--work", type=Path, help="keeps the warehouses for another run")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.work or Path(scratch)) / f"{arguments.episodes}-episodes"
        if not (folder / "data").exists():
            write_corpus(folder / "data", arguments.episodes)
        for name in dict.fromkeys(["copied", *(CONDITIONS[label].warehouse for label in arguments.conditions)]):
            rm.build(folder / "data", folder / name, compact=name == "compact")
            if name == "compact":
                decibels = statistics.median(episode.compact_psnr for episode in rm.open(folder / name).source.rows())
                print(f"Compact pictures have a PSNR of {decibels:.1f} dB.")
        samples = len(windows_of(folder / "copied", "train"))
        print(f"{arguments.steps:,} batches of {arguments.batch_size} from {samples:,} samples.\n")

        def row(label: str) -> list[str]:
            seeds = range(1 if label == CONTROL else arguments.seeds)
            losses, shared = zip(*(train(folder, CONDITIONS[label], seed, arguments) for seed in seeds), strict=True)
            by_seed, mean = ", ".join(f"{loss:.4f}" for loss in losses), f"{statistics.mean(losses):.4f}"
            return [
                label,
                by_seed,
                mean,
                f"{np.mean(np.array(shared) > 0):.1%}",
                f"{np.mean(shared) / arguments.batch_size:.1%}",
            ]

        header = [
            "Trained on",
            "Validation L1, by seed",
            "Mean",
            "Batches with two frames of a run",
            "Samples that repeat a run",
        ]
        print_table(header, map(row, arguments.conditions))


if __name__ == "__main__":
    main()
