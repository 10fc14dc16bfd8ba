"""ROS 1 bags, ROS 2 bags and MCAP files, each one episode. Only opening one needs the `ros` extra."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

from robomind_assets.formats import arrays
from robomind_assets.formats.arrays import interpret, labeller
from robomind_assets.formats.base import Survey
from robomind_assets.formats.ros.listing import find
from robomind_assets.imports import require
from robomind_assets.model.layout import Layout
from robomind_assets.model.recording import Recording
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings

__all__ = ["check", "describe", "find", "interpret", "labeller", "read", "survey"]

ROW_NUMBERS = ()


def check(files: Sequence[RawFile], stored: Layout | None, settings: DatasetSettings) -> None:
    require("rosbags", "ros")


def survey(raw: RawFile, dataset: str, settings: DatasetSettings) -> Survey:
    from robomind_assets.formats.ros import starter

    return starter.survey(raw, dataset, settings)


def _open(raw: RawFile, settings: DatasetSettings) -> AbstractContextManager[Recording]:
    require("rosbags", "ros")
    from robomind_assets.formats.ros.bag import open_bag

    return open_bag(raw, settings)


describe, read = partial(arrays.describe, _open), partial(arrays.read, _open)
