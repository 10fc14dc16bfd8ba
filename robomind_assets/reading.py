"""`rm.open`: one release of one dataset."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from robomind_assets import settings, storage
from robomind_assets.dataset.filters import Where
from robomind_assets.dataset.mixture_release import MixtureRelease
from robomind_assets.dataset.options import naming_unknown_options
from robomind_assets.dataset.reader import ReleaseReader
from robomind_assets.imports import require
from robomind_assets.lake import paths
from robomind_assets.lake.read.release import Release
from robomind_assets.model.layout import ACTION

if TYPE_CHECKING:
    import torch

    from robomind_assets.training.lerobot.facade import LeRobotFrames
    from robomind_assets.training.mixture import Mixture
    from robomind_assets.training.windows import Windows


class Dataset(ReleaseReader):
    """One release of one dataset: its episodes and statistics, and the ways to train from it."""

    @naming_unknown_options("Batching, shuffling and workers are options of `.loader()`.")
    def windows(
        self,
        split: str | None = "train",
        *,
        offsets: Mapping[str, Iterable[int]] | None = None,
        stride: int = 1,
        tail: Literal["drop", "pad", "error"] = "drop",
        columns: Sequence[str] | None = None,
        cameras: Sequence[str] | None = None,
        depth: bool = False,
        where: Where | None = None,
        include_failed: bool = False,
        include_excluded: bool = False,
        image_size: tuple[int, int] | None = None,
        fit: Literal["stretch", "pad", "crop"] | None = None,
        image_dtype: "Literal['uint8', 'float32'] | torch.dtype" = "uint8",
        encoded: bool = False,
        missing: Literal["error", "mask"] = "error",
        fps: float | None = None,
        space: Literal["joints", "pose"] = "joints",
        rotation: Literal["6d", "quaternion", "axis_angle", "euler"] = "6d",
        actions: Literal["absolute", "relative", "delta"] = "absolute",
        grippers: Literal["recorded", "unit"] = "recorded",
        normalize: bool | Literal["mean", "quantile"] = False,
        normalize_per_step: bool = False,
        instruction_seed: int | None = None,
        transforms: Callable[[Any], Any] | Mapping[str, Callable[[Any], Any]] | None = None,
        adapter: Callable[[Any], Any] | None = None,
    ) -> "Windows":
        """A map-style torch dataset of this release, with one sample for each anchor frame.

        Args:
            split: "train", "val", or None for both.
            offsets: Steps from the anchor by column, as in `{"action": range(32)}`. Others are read at the anchor.
            stride: Anchor at every n-th step.
            tail: For a window that leaves its episode: drop it, repeat the edge frame, or refuse.
            columns: In place of the state, the action and the default cameras. `*` stands for anything.
            cameras: In place of the default cameras.
            depth: Add the cameras' depth, in millimetres.
            where: A filter on `episodes()`: SQL, a dict of values, a function of a row, or an Arrow expression.
            include_failed: Take failed episodes too.
            include_excluded: Take those that curation excludes too.
            image_size: (height, width). A stored rendition of this size and fit is read if there is one.
            fit: Distort pictures to their size, centre them on black, or cut out their middle. By default they are
                stretched to an `image_size`, and otherwise padded to their camera's usual size.
            image_dtype: "float32" scales pictures to 0-1.
            encoded: Leave pictures encoded, for `rm.decode`.
            missing: For a frame with no picture: refuse, or give zeros and `<column>_is_missing`.
            fps: Resample to this rate. Signals are interpolated, and pictures are those of the nearest frame.
            space: The state and the action as recorded, or as each arm's end-effector pose and gripper.
            rotation: The form of a pose's rotation.
            actions: As they are, less the anchor's state, or less the step before. Grippers stay absolute.
            grippers: "unit" puts them on a scale from 0 (open) to 1 (closed).
            normalize: By the train split's mean and deviation (True), or with q01 and q99 at -1 and 1.
            normalize_per_step: Normalise each offset of the action by statistics of its own.
            instruction_seed: Draw each sample's `task` among its episode's instructions, from the labels sheet.
            transforms: A function of each sample's colour pictures, or functions by column.
            adapter: A function of the whole sample, applied last.
        """
        options = {name: value for name, value in locals().items() if name != "self"}
        require("torch", "torch")
        from robomind_assets.training.windows import Windows

        return Windows(self, **options)

    @naming_unknown_options()
    def lerobot(
        self,
        split: str | None = "train",
        *,
        cameras: Sequence[str] | None = None,
        depth: bool = False,
        signals: Sequence[str] = (),
        image_size: tuple[int, int] | str | None = None,
        fit: Literal["stretch", "pad", "crop"] | None = None,
        where: str | None = None,
        fraction: float = 1,
        episodes: Iterable[int] | None = None,
        delta_timestamps: Mapping[str, Iterable[float]] | None = None,
        image_transforms: Callable[[Any], Any] | None = None,
        tolerance_s: float = 1e-4,
        return_uint8: bool = False,
        depth_output_unit: Literal["mm", "m"] = "mm",
    ) -> "LeRobotFrames":
        """A torch dataset with `LeRobotDataset`'s items and options. It does not need LeRobot.

        Args:
            split: "train", "val", or None for both.
            cameras: In place of the default cameras.
            depth: Add the cameras' depth.
            signals: Source signals to add, with `.` for `/` in their names. `*` stands for anything.
            image_size: (height, width). A stored rendition of this size and fit is read if there is one.
            fit: How pictures get that size, as in `windows`.
            where: An SQL condition on `episodes()`. The statistics are then those of the train episodes that match.
            fraction: The share of each split's episodes to take, by a hash of their keys.
            episodes: Which to read, as LeRobot numbers them, from 0. For the release's own numbers, use `where`.
            delta_timestamps: Seconds from the frame by feature, each a multiple of 1 / fps.
            image_transforms: A function of each colour picture.
            tolerance_s: How far those seconds may be from a multiple.
            return_uint8: Give colour video as uint8 instead of floats from 0 to 1.
            depth_output_unit: Millimetres or metres.
        """
        options = {name: value for name, value in locals().items() if name not in ("self", "split")}
        require("torch", "torch")
        from robomind_assets.dataset.lerobot.view import Choices, View
        from robomind_assets.training.lerobot.facade import LeRobotFrames

        choices = {name: options.pop(name) for name in vars(Choices()) if name in options}
        return LeRobotFrames(View(self.source, self.storage_options, split, **choices), **options)

    @naming_unknown_options("Its other options go to LeRobotDataset.")
    def lerobot_root(
        self,
        split: str | None = "train",
        *,
        cameras: Sequence[str] | None = None,
        depth: bool = False,
        signals: Sequence[str] = (),
        image_size: tuple[int, int] | str | None = None,
        fit: Literal["stretch", "pad", "crop"] | None = None,
        where: str | None = None,
        fraction: float = 1,
    ) -> Path:
        """A folder that LeRobot's own `LeRobotDataset(name, root=...)` opens as this release. It holds no frames.

        The options are those of `lerobot`.
        """
        choices = {name: value for name, value in locals().items() if name != "self"}
        require("torch", "lerobot")
        from robomind_assets.dataset.lerobot.view import View
        from robomind_assets.training.lerobot.backend import root_of

        return root_of(View(self.source, self.storage_options, **choices))


class PublishedMixture(MixtureRelease):
    """One release of a `[mixtures.NAME]` table."""

    @naming_unknown_options("The mixture's table in robomind.toml sets the rest.")
    def windows(
        self,
        split: str | None = "train",
        *,
        offsets: Mapping[str, Iterable[int]] | None = None,
        stride: int = 1,
        tail: Literal["drop", "pad", "error"] = "drop",
        where: Where | None = None,
        image_dtype: "Literal['uint8', 'float32'] | torch.dtype" = "uint8",
        instruction_seed: int | None = None,
        transforms: Callable[[Any], Any] | None = None,
        adapter: Callable[[Any], Any] | None = None,
    ) -> "Mixture":
        """What `rm.mix` makes of the pinned releases. The options are those of `Dataset.windows`, for every dataset.

        `offsets` default to the mixture's `horizon` of actions, and `observation.images.*` stands for the cameras.
        Relative actions get statistics of their own for other offsets, or with tail="pad".
        """
        options = {name: value for name, value in locals().items() if name != "self"}
        require("torch", "torch")
        from robomind_assets.training.mixture import Mixture

        chosen = self.settings
        options |= chosen.model_dump(exclude={"datasets", "power", "width", "horizon"})
        spans = {ACTION: range(chosen.horizon)} if offsets is None else offsets
        if isinstance(spans, Mapping):  # `Dataset.windows` refuses anything else.
            options["offsets"] = {key: list(own) if isinstance(own, Iterator) else own for key, own in spans.items()}
        datasets = [
            Dataset(source, self.options_by_dataset[source.dataset]).windows(cameras=member["cameras"], **options)
            for source, member in zip(self.sources, self.record.members, strict=True)
        ]
        return Mixture(datasets, chosen.weights, power=chosen.power, width=chosen.width)


def open(
    warehouse: str | os.PathLike[str] | None = None,
    dataset: str | None = None,
    release: str | None = None,
    *,
    storage_options: storage.Options = None,
) -> Dataset | Any:
    """Open the latest release of a dataset or a mixture, or the named one, as a `Dataset` or a `PublishedMixture`.

    A dataset may go unnamed if it is the only one.

    `storage_options` reach linked sources in an object store.
    """
    location = _location(warehouse)
    if dataset and paths.is_mixture(location, dataset):
        return PublishedMixture(location, dataset, release, storage_options)
    return Dataset(Release(location, dataset, release), storage_options)


def datasets(warehouse: str | os.PathLike[str] | None = None) -> list[str]:
    """The names of the datasets that have a release in a warehouse."""
    location = _location(warehouse)
    return sorted(name for name in paths.built_datasets(location) if paths.release_names(location, name))


def _location(warehouse: str | os.PathLike[str] | None) -> str:
    return settings.load().warehouse if warehouse is None else storage.absolute(warehouse)
