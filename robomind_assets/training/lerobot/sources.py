"""What `robomind train` trains on, a release or a mixture, as the datasets that LeRobot's trainer asks for."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from lerobot.datasets import LeRobotDatasetMetadata
from lerobot.datasets.factory import make_dataset, resolve_delta_timestamps
from lerobot.transforms import ImageTransforms
from lerobot.utils.constants import IMAGENET_STATS

from robomind_assets.dataset.columns import in_split
from robomind_assets.dataset.lerobot.meta import Meta
from robomind_assets.dataset.lerobot.statistics import action_statistics
from robomind_assets.dataset.lerobot.view import AXES, View
from robomind_assets.dataset.normalizer import Normalizer
from robomind_assets.dataset.runs import Runs
from robomind_assets.dataset.spaces.action_space import ActionSpace
from robomind_assets.dataset.spaces.describe import joints_by_position, space_by_position
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import ACTION, STATE, Array
from robomind_assets.training.lerobot.backend import cached_root, root_of
from robomind_assets.training.loader import Samples
from robomind_assets.training.member import SLOT_KEYS
from robomind_assets.training.mixture import Mixture

if TYPE_CHECKING:
    from robomind_assets.reading import PublishedMixture

# LeRobot's normalisation modes that put two statistics at -1 and 1.
RANGES = {"MIN_MAX": ("min", "max"), "QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90")}
LEROBOT_EPSILON = 1e-8
# With these, each of LeRobot's modes leaves a value as it is.
IDENTITY = {"mean": 0, "std": 1, "min": -1, "max": 1, "q01": -1, "q99": 1, "q10": -1, "q90": 1, "q50": 0}


class Source(Protocol):
    """`config` is LeRobot's. `action_spaces` are known once the datasets are made."""

    origin: dict[str, Any]
    action_spaces: list[ActionSpace]

    def root(self) -> Path: ...

    def datasets(self, config: Any) -> tuple[Any, Any]:
        """For training and, if the run validates, for that."""


class ReleaseSource:
    """LeRobot's own processors normalise its values, and make its actions relative."""

    def __init__(self, view: View, choose_grippers: bool) -> None:
        """With `choose_grippers`, the policy is told which components stay absolute."""
        self._view, self._choose_grippers = view, choose_grippers
        self.origin = view.origin
        self.action_spaces: list[ActionSpace] = []

    def root(self) -> Path:
        return root_of(self._view)

    def datasets(self, config: Any) -> tuple[Any, Any]:
        train, policy = make_dataset(config), config.trainable_config
        if ACTION in self._view.columns:
            is_relative = self._is_relative(policy)
            if is_relative.any():
                measured = action_statistics(self._view, is_relative, np.array(policy.action_delta_indices or [0]))
                train.meta.stats[ACTION] = measured | {"count": np.array([measured["count"]])}
            self.action_spaces = [
                self._space(is_relative, train.meta.stats, getattr(policy, "normalization_mapping", {}))
            ]
        if not config.eval_steps:
            return train, None
        in_split(self._view.release, "val")
        held_out, plain = copy(config), replace(config.dataset.image_transforms, enable=False)
        root = str(root_of(self._view.of_split("val")))
        held_out.dataset = replace(
            config.dataset, root=root, episodes=None, exclude_episodes=None, image_transforms=plain
        )
        return train, make_dataset(held_out)

    def _is_relative(self, policy: Any) -> Array:
        """LeRobot spares the components whose names hold one of some words, by default only "gripper"."""
        names = np.array(self._view.store.columns.canonical[ACTION])
        if not getattr(policy, "use_relative_actions", False):
            return np.zeros(len(names), bool)

        def as_lerobot() -> Array:
            words = [word.lower() for word in policy.relative_exclude_joints if word]
            return np.array([not any(word in name.lower() for word in words) for name in names])

        if self._choose_grippers and self._view.store.columns.usual_layout.arms:
            joints = joints_by_position(self._view.timeline)
            policy.relative_exclude_joints = names[~joints].tolist()
            if (as_lerobot() != joints).any():
                raise RobomindError(
                    f"LeRobot would take {names[as_lerobot() != joints][0]} for a gripper, since a gripper's name is "
                    "part of it. Set `action_names` in robomind.toml."
                )
        return as_lerobot()

    def _space(self, is_relative: Array, statistics: Mapping[str, Any], modes: Mapping[str, Any]) -> ActionSpace:
        """Of the policy's own inputs and outputs, between LeRobot's processors."""
        names = {key: list(self._view.meta.features[key]["names"]) for key in self._view.store.columns.canonical}
        middles, scales = {}, {}
        for key in names:
            mode = modes.get("STATE" if key == STATE else "ACTION", "IDENTITY")
            mode = getattr(mode, "value", mode)
            own = {name: np.ravel(values) for name, values in statistics[key].items()}
            middle, scale = own["mean"], own["std"] + LEROBOT_EPSILON
            if mode in RANGES:
                low, high = (own[name] for name in RANGES[mode])
                middle, scale = (low + high) / 2, np.maximum(high - low, LEROBOT_EPSILON) / 2
            elif mode != "MEAN_STD":
                middle, scale = np.zeros_like(middle), np.ones_like(scale)
            middles[key], scales[key] = middle.tolist(), scale.tolist()
        space = space_by_position(self._view.timeline, is_relative, names)
        return replace(space, normalizer=Normalizer(middles, scales))


class MixtureSource:
    """Its samples come finished, each robot's by its own statistics, so LeRobot's processors change no number."""

    def __init__(self, mixture: PublishedMixture, where: str | None) -> None:
        self._mixture, self._where = mixture, where
        self.origin = {
            "warehouse": mixture.warehouse,
            "mixture": mixture.name,
            "release": mixture.release,
            "digest": mixture.record.digest,
            "members": mixture.members,
            "fps": mixture.action_spaces[0].fps,
            "where": where,
        }
        self.action_spaces: list[ActionSpace] = []

    def root(self, split: str = "train") -> Path:
        return cached_root((self.origin, split), lambda root: self._write_meta(root, split))

    def datasets(self, config: Any) -> tuple[Any, Any]:
        if getattr(config.trainable_config, "use_relative_actions", False):
            raise RobomindError(
                f'Leave out use_relative_actions: set actions = "relative" under [mixtures.{self._mixture.name}].'
            )
        if config.dataset.episodes or config.dataset.exclude_episodes:
            raise RobomindError(
                "A mixture's episodes have no numbers. Choose among them with --where, before the `--`."
            )
        augment = config.dataset.image_transforms
        transforms = ImageTransforms(augment) if augment.enable and augment.backend == "dataloader" else None
        train = self._frames(config, "train", transforms)
        self.action_spaces = train.mixed.action_spaces
        return train, self._frames(config, "val", None) if config.eval_steps else None

    def _frames(self, config: Any, split: str, transforms: Any) -> MixtureFrames:
        meta = LeRobotDatasetMetadata(config.dataset.repo_id, root=self.root(split))
        seconds = resolve_delta_timestamps(config.trainable_config, meta, config.rename_map) or {}
        offsets = {key: [round(time * meta.fps) for time in times] for key, times in seconds.items()}
        # As in LeRobot, video with a window of one frame has no time axis.
        of_cameras = [offsets.pop(key, [0]) for key in meta.camera_keys]
        if of_cameras and of_cameras[0] != [0]:
            offsets["observation.images.*"] = of_cameras[0]
        mixed = self._mixture.windows(split, offsets=offsets, tail="pad", where=self._where, transforms=transforms)
        return MixtureFrames(mixed, meta)

    def _write_meta(self, root: Path, split: str) -> None:
        mixed = self._mixture.windows(split, offsets={}, tail="pad", where=self._where)
        features: dict[str, dict[str, Any]] = {
            key: {"dtype": "float32", "shape": (len(names),), "names": names}
            for key, names in mixed.component_names.items()
        }
        statistics = {
            key: {name: np.full(feature["shape"], float(value)) for name, value in IDENTITY.items()}
            for key, feature in features.items()
        }
        for key in (key for key in SLOT_KEYS.values() if key in mixed.filled_cameras):
            features[key] = {"dtype": "video", "shape": (*self._mixture.settings.image_size, 3), "names": AXES}
            statistics[key] = {name: np.array(values) for name, values in IMAGENET_STATS.items()}
            statistics[key] |= {"min": np.zeros((3, 1, 1)), "max": np.ones((3, 1, 1))}
        tasks = list(dict.fromkeys(task for release in self._mixture.sources for task in release.tasks[1]))
        rate, lengths = float(mixed.datasets[0].rates[0]), np.diff(mixed.episode_bounds)
        Meta(int(rate) if rate.is_integer() else rate, features, lengths, tasks, statistics).write(root, {})


class MixtureFrames(Samples):
    """As much of a `LeRobotDataset` as the trainer uses."""

    episodes = absolute_to_relative_idx = image_transforms = None

    def __init__(self, mixed: Mixture, meta: Any) -> None:
        self.mixed, self.meta = mixed, meta
        self.num_frames, self.num_episodes = len(mixed), meta.total_episodes

    def __len__(self) -> int:
        return len(self.mixed)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return self.mixed.__getitems__(indices)

    def expect(self, indices: Sequence[int]) -> None:
        self.mixed.expect(indices)

    def runs(self) -> Iterator[Runs]:
        return self.mixed.runs()
