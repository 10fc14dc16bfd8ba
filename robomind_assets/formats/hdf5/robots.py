"""Which robot a file comes from, and the recipe that follows for it."""

import difflib
import tomllib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from typing import Any

from robomind_assets.formats.recipes import named_recipe
from robomind_assets.model.errors import BadEpisode, RobomindError, UnknownLayout, unknown
from robomind_assets.model.layout import Recipe, Signal, Slice
from robomind_assets.settings import DatasetSettings
from robomind_assets.settings.robot import NEXT_STATE, Robot

CUSTOM, ROBOTWIN = "custom", "robotwin"


@cache
def built_in() -> dict[str, Robot]:
    entries = tomllib.loads(files(__package__).joinpath("robots.toml").read_text(encoding="utf-8"))

    def keys(name: str) -> dict[str, Any]:
        own = dict(entries[name])
        return (keys(own.pop("like")) if "like" in own else {}) | own

    return {name: Robot(**keys(name)) for name in entries if not name.startswith("_")}


def configured(name: str, settings: DatasetSettings) -> Robot:
    """A robot with the user's keys laid over it. Built-in names do not outlive the signals that they name."""
    if name != CUSTOM and name not in built_in():
        raise unknown("robot", name, built_in())
    overrides = settings.robot_overrides
    stale: dict[str, Any] = {f"{feature}_names": () for feature in ("state", "action") if feature in overrides}
    return built_in().get(name, Robot()).model_copy(update=stale | overrides)


def identify(signals: Mapping[str, Signal], folder: str, settings: DatasetSettings) -> str:
    """The name of the robot whose layout these signals have. Its folder's name breaks ties between look-alikes."""
    if settings.robot:
        return settings.robot
    # Settings that describe RoboTwin's files in full keep the camera names and the colour order that they give.
    is_described = settings.state and settings.action and settings.cameras
    robots = {name: robot for name, robot in built_in().items() if not (name == ROBOTWIN and is_described)}
    for name in (folder, *robots):
        if name in robots and _fits(robots[name], signals, strictly=name != folder):
            return name
    if folder in robots:
        return folder
    if settings.state and settings.action:
        return CUSTOM
    if not signals:
        raise BadEpisode("The file holds no signals, as when a recording is aborted. Remove it.")
    raise UnknownLayout(
        f"The file holds {', '.join(list(signals)[:4])}, ... and is in no known layout. "
        "Run `robomind inspect` on it for a starter configuration, or remove it if its recording is incomplete."
    )


def _fits(robot: Robot, signals: Mapping[str, Signal], strictly: bool) -> bool:
    try:
        recipe(robot, signals)
    except BadEpisode:
        return False
    return not strictly or all(
        any(fnmatchcase(name, pattern) and signal.width == width for name, signal in signals.items())
        for pattern, width in robot.widths.items()
    )


def recipe(robot: Robot, signals: Mapping[str, Signal]) -> Recipe:
    state = _take(robot, "state", robot.state, signals)
    action = None if robot.action == (NEXT_STATE,) else _take(robot, "action", robot.action, signals)
    return named_recipe(signals, state, action, robot.state_names, robot.action_names, _component_names)


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def suggestion(path: str, known: Iterable[str]) -> str:
    """A sentence to follow another, if a path looks like a misspelling."""
    nearest = difflib.get_close_matches(path, list(known), n=1, cutoff=0.85)
    return f" Did you mean {nearest[0]}?" if nearest and nearest[0] != path else ""


def _take(robot: Robot, feature: str, parts: tuple[str, ...], signals: Mapping[str, Signal]) -> list[str]:
    paths = [Slice.parse(part).signal for part in parts]
    missing = [path for path in paths if path not in signals]
    if missing and not (robot.partial and len(missing) < len(paths)):
        raise BadEpisode(
            f"{missing[0]}, which the {feature} is made from, is missing or holds no number per frame."
            f"{suggestion(missing[0], signals.keys() - set(paths))} Set `{feature}` in robomind.toml to signals that "
            "the file has, or remove the file if its recording is incomplete."
        )
    taken = [signals[path] for path in paths if path in signals]
    for signal in taken:
        expected = next((width for pattern, width in robot.widths.items() if fnmatchcase(signal.name, pattern)), None)
        if expected is not None and (signal.width != expected or len(signal.shape) > 1):
            raise BadEpisode(
                f"{signal.name} has {'x'.join(map(str, signal.shape)) or 1} columns instead of {expected}. "
                "Move the file to its own robot's folder, or correct `robot` or `widths` in robomind.toml."
            )
    return [part for part, path in zip(parts, paths, strict=True) if path in signals]


def _component_names(signal: Signal) -> list[str]:
    return [f"{signal.name.removesuffix('_align/data').rpartition('/')[2]}_{i}" for i in range(signal.width)]


def check(settings: DatasetSettings) -> None:
    configured(settings.robot or CUSTOM, settings)
    if settings.align not in ("exact", "resample") or settings.align_to or settings.tolerance is not None:
        raise RobomindError("Aligning HDF5 streams by time needs their `clocks`. Set those in robomind.toml.")
    if settings.upside_down:
        raise RobomindError("`upside_down` is only for files of many demos, or with `clocks`. Correct robomind.toml.")
    if NEXT_STATE in settings.action and len(settings.action) > 1:
        raise RobomindError(f'`action` is either "{NEXT_STATE}" or a list of signals, not both. Correct robomind.toml.')
