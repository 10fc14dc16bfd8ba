"""LeRobot v3 and v2 datasets, in a folder, an object store or the Hub. Neither LeRobot nor torch is needed."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from robomind_assets import storage
from robomind_assets.errors import BadEpisode, RobomindError
from robomind_assets.imports import require
from robomind_assets.layout import ACTION, STATE, Layout, Recipe, Signal
from robomind_assets.records import RawFile
from robomind_assets.settings import DatasetSettings
from robomind_assets.settings.robot import NEXT_STATE
from robomind_assets.sources.base import Description, Found, Labels, Listing, dataset_name
from robomind_assets.sources.lerobot.episode import describe, read
from robomind_assets.sources.lerobot.files import Folder
from robomind_assets.sources.lerobot.info import INFO, RATE, is_ignored, read_info
from robomind_assets.sources.lerobot.listing import Place, list_episodes
from robomind_assets.sources.recipes import named_recipe

__all__ = ["check", "describe", "find", "interpret", "labeller", "read"]

HUB = re.compile(r"hf://(?:datasets/)?(?P<repo>[^/@]+/(?P<name>[^/@]+))(?:@(?P<revision>.+))?")


def find(listing: Listing) -> Iterator[Found]:
    def found(folder: str, raw_files: Callable[[DatasetSettings], Iterator[RawFile]]) -> Found:
        name = listing.dataset or dataset_name(folder)
        return Found(name, partial(raw_files, listing.datasets.get(name) or DatasetSettings()))

    if listing.root.startswith("hf://"):
        if not (hub := HUB.fullmatch(listing.root)):
            raise RobomindError(f"{listing.root} names no dataset. Write hf://OWNER/NAME or hf://OWNER/NAME@REVISION.")
        yield found(hub["name"], partial(_from_hub, hub))
    roots = sorted(file.removesuffix(f"/{INFO}") for file in listing.files if file.endswith(f"/{INFO}"))
    files = sorted(listing.files) if roots else []
    for root in roots:
        within = files[bisect_left(files, f"{root}/") : bisect_left(files, f"{root}0")]  # "0" follows "/"
        yield found(root.rpartition("/")[2], partial(_from_folder, root, root.rpartition("/")[2], within))


def _from_folder(root: str, name: str, files: Sequence[str], settings: DatasetSettings) -> Iterator[RawFile]:
    relative = [file.removeprefix(f"{root}/") for file in files]
    return list_episodes(Folder(root, settings.storage_options), name, relative, settings)


def _from_hub(address: re.Match[str], settings: DatasetSettings) -> Iterator[RawFile]:
    """The Hub's own cache keeps the files, and fetches only those that a new revision changes."""
    hub = require("huggingface_hub", "hub")
    access = {key: value for key, value in settings.storage_options.items() if key in ("token", "endpoint")}
    try:
        root = hub.snapshot_download(address["repo"], repo_type="dataset", revision=address["revision"], **access)
    except (OSError, ValueError) as error:
        raise RobomindError(
            f"{address[0]} cannot be fetched: {str(error).strip()} Check its name; for a private one, set HF_TOKEN."
        ) from error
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
        signals = {name: signal for name, each in info.features.items() if (signal := each.signal(name))}
        recipe = _recipe(signals, settings)
        if stored and not stored.contract and recipe.features != stored.recipe.features:
            raise RobomindError(
                f"{root} does not fit the dataset: its components are {recipe.features}, and those of the stored "
                f"episodes {stored.recipe.features}. Nothing was written. Give it a dataset of its own."
            )


def interpret(found: Description, settings: DatasetSettings) -> Description:
    layout = found.layout
    cameras = tuple(
        each.but(colour_order=settings.colour_order) if each.kind == "colour" else each for each in layout.cameras
    )
    recipe = _recipe({signal.name: signal for signal in layout.signals}, settings)
    if "fps" in settings.robot_overrides:
        # LeRobot makes its timestamps from the declared rate, so they are as wrong as it is.
        scale = (found.fps or settings.fps) / settings.fps
        layout = layout.but(clock=layout.clock and layout.clock.but(seconds_per_tick=scale))
        found = replace(found, fps=settings.fps)
    return replace(found, layout=layout.but(cameras=cameras, recipe=recipe))


def _recipe(signals: Mapping[str, Signal], settings: DatasetSettings) -> Recipe:
    numbers = {name: signal for name, signal in signals.items() if signal.dtype != "str"}

    def take(setting: str, chosen: tuple[str, ...], usual: str) -> list[Signal]:
        chosen = chosen or ((usual,) if usual in numbers else ())
        if missing := [name for name in chosen if name not in numbers]:
            raise BadEpisode(f"`{setting}` in robomind.toml names {missing[0]}. Choose from: {', '.join(numbers)}.")
        return [numbers[name] for name in chosen]

    next_state = settings.action == (NEXT_STATE,)
    state = take("state", settings.state, STATE)
    if next_state and not state:
        raise BadEpisode(f'`action = "{NEXT_STATE}"` needs a state. Set `state` to some of: {", ".join(numbers)}.')
    action = None if next_state else take("action", settings.action, ACTION)
    return named_recipe(state, action, settings.state_names, settings.action_names, _component_names)


def _component_names(signal: Signal) -> Sequence[str]:
    return signal.names or [f"{signal.name.rpartition('.')[2]}_{i}" for i in range(signal.width)]


def labeller(settings: DatasetSettings) -> Callable[[RawFile], Labels]:
    def label(raw: RawFile) -> Labels:
        place = Place.model_validate_json(raw.detail)
        return Labels(task=place.tasks[0][1] if place.tasks else "", split=place.split)

    return label
