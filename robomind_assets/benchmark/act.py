"""The model and the loop that both back ends share: LeRobot's ACT, small, on the CPU and from random weights."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy

from robomind_assets.benchmark.experiment import Experiment
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import ACTION, STATE

Batch = Mapping[str, Any]


class Trainer:
    def __init__(self, experiment: Experiment) -> None:
        config, widths = experiment.config, {key: len(mean) for key, mean in experiment.normalizer.mean.items()}
        self._cameras, self._size = list(experiment.sources.cameras), config.model_image_size
        cameras = {key: PolicyFeature(FeatureType.VISUAL, (3, *self._size)) for key in self._cameras}
        torch.manual_seed(config.seed)
        self._policy = ACTPolicy(
            ACTConfig(
                input_features={STATE: PolicyFeature(FeatureType.STATE, (widths[STATE],)), **cameras},
                output_features={ACTION: PolicyFeature(FeatureType.ACTION, (widths[ACTION],))},
                chunk_size=config.horizon,
                n_action_steps=config.horizon,
                pretrained_backbone_weights=None,
                dim_model=config.model_width,
                dim_feedforward=4 * config.model_width,
                n_heads=4,
                n_encoder_layers=1,
                n_vae_encoder_layers=1,
                device="cpu",
            )
        )
        self._optimizer = torch.optim.AdamW(self._policy.parameters(), config.learning_rate, fused=True)

    def step(self, batch: Batch) -> float:
        self._policy.train()
        self._optimizer.zero_grad()
        loss = self._loss(batch)
        loss.backward()
        self._optimizer.step()
        return float(loss.item())

    def validate(self, batches: Iterable[Batch]) -> float:
        self._policy.eval()
        with torch.no_grad():
            return float(torch.stack([self._loss(batch) for batch in batches]).mean())

    def _loss(self, batch: Batch) -> Any:
        # A ResNet on full-size pictures would take a CPU minutes a step. Every pixel still reaches the small ones.
        shrunk = {
            key: torch.nn.functional.interpolate(batch[key], self._size, mode="bilinear", antialias=True) / 255
            for key in self._cameras
        }
        loss, _ = self._policy({key: batch[key] for key in (STATE, ACTION, f"{ACTION}_is_pad")} | shrunk)
        if not math.isfinite(loss.item()):
            raise RobomindError(f"ACT's loss became {loss.item()}. Lower the benchmark's learning_rate.")
        return loss
