"""LeRobot v3 and v2 datasets, in a folder, an object store or the Hub. Neither LeRobot nor torch is needed."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from robomind_assets import storage
from robomind_assets.dataset.lerobot.info import INFO, RATE
from robomind_assets.formats.arms import with_arms_and_slots
from robomind_assets.formats.base import Description, Found, Labels, Listing, dataset_name
from robomind_assets.formats.lerobot import hub
from robomind_assets.formats.lerobot.episode import describe, read
from robomind_assets.formats.lerobot.features import choose_recipe, refuse_unreadable_features
from robomind_assets.formats.lerobot.files import Folder
from robomind_assets.formats.lerobot.info import is_ignored, read_info
from robomind_assets.formats.lerobot.listing import EpisodeFiles, list_episodes
from robomind_assets.formats.locations import hub_repository
from robomind_assets.model.errors import BadEpisode, RobomindError
from robomind_assets.model.layout import Layout
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings
from robomind_assets.settings.robot import Robot

__all__ = ["check", "describe", "find", "interpret", "labeller", "read"]

ROW_NUMBERS = ("index", "task_index")


def find(listing: Listing) -> Iterator[Found]:
    def found(folder: str, raw_files: Callable[[DatasetSettings], Iterator[RawFile]], files: Sequence[str]) -> Found:
        name = listing.dataset or dataset_name(folder)
        return Found(name, partial(raw_files, listing.datasets.get(name) or DatasetSettings()), watched=files)

    if listing.files == [listing.root] and (address := hub_repository(listing.root)):
        yield found(address["name"], partial(_from_hub, address), [])
    roots = sorted(file.removesuffix(f"/{INFO}") for file in listing.files if file.endswith(f"/{INFO}"))
    files = sorted(listing.files) if roots else []
    for root in hub.without_old_snapshots(roots, files):
        within = files[bisect_left(files, f"{root}/") : bisect_left(files, f"{root}0")]  # "0" follows "/"
        yield found(hub.folder_name(root), partial(_from_folder, root, hub.folder_name(root), within), within)


def _from_folder(root: str, name: str, files: Sequence[str], settings: DatasetSettings) -> Iterator[RawFile]:
    relative = [file.removeprefix(f"{root}/") for file in files]
    return list_episodes(Folder(root, settings.storage_options), name, relative, settings)


def _from_hub(address: re.Match[str], settings: DatasetSettings) -> Iterator[RawFile]:
    root = hub.download(address, settings)
    return _from_folder(root, address["name"], list(storage.list_files(root)), settings)


def check(files: Sequence[RawFile], stored: Layout | None, settings: DatasetSettings) -> None:
    """The append contract: every source has the rate and features of the stored episodes, or else of the first."""
    first = ("the stored episodes", dict(stored.contract)) if stored and stored.contract else None
    for root in dict.fromkeys(raw.path for raw in files):
        info = read_info(Folder(root, settings.storage_options), settings)
        first = first or (root, info.contract)
        for name in first[1] | info.contract:
            own, usual = info.contract.get(name, "missing"), first[1].get(name, "missing")
            if own != usual and not is_ignored(name, settings):
                remedy = "" if name == RATE else f", or set `ignore = [{name!r}]` in robomind.toml"
                raise RobomindError(
                    f"{root} does not fit the dataset: {name} is {own} there, and {usual} in {first[0]}. "
                    f"Nothing was written. Give it a dataset of its own{remedy}."
                )
        signals = {name: signal for name, feature in info.features.items() if (signal := feature.signal(name))}
        # Only the rows can say how wide a feature without a shape is, so its names are counted once they are read.
        unnamed = {} if all(info.features[name].shape for name in signals) else {"state_names": (), "action_names": ()}
        try:
            refuse_unreadable_features(info.features, settings)
            recipe = choose_recipe(signals, settings.model_copy(update=unnamed))
        except BadEpisode as error:
            raise RobomindError(f"{root}: {error}") from None
        if stored and not stored.contract and recipe.features != stored.recipe.features:
            raise RobomindError(
                f"{root} does not fit the dataset: its components are {recipe.features}, and those of the stored "
                f"episodes {stored.recipe.features}. Nothing was written. Give it a dataset of its own."
            )


def interpret(found: Description, settings: DatasetSettings) -> Description:
    layout = found.layout
    cameras = tuple(
        camera.but(colour_order=settings.colour_order) if camera.kind == "colour" else camera
        for camera in layout.cameras
    )
    recipe = choose_recipe({signal.name: signal for signal in layout.signals}, settings)
    if "fps" in settings.robot_overrides:
        # LeRobot makes its timestamps from the declared rate, so they are as wrong as it is.
        scale = (found.fps or settings.fps) / settings.fps
        layout = layout.but(clock=layout.clock and layout.clock.but(seconds_per_tick=scale))
        found = replace(found, fps=settings.fps)
    return replace(found, layout=with_arms_and_slots(layout.but(cameras=cameras, recipe=recipe), Robot(), settings))


def labeller(settings: DatasetSettings) -> Callable[[RawFile], Labels]:
    def label(raw: RawFile) -> Labels:
        place = EpisodeFiles.model_validate_json(raw.detail)
        return Labels(task=raw.source_instruction or (place.tasks[0][1] if place.tasks else ""), split=place.split)

    return label
