"""Robot demonstrations as versioned Apache Paimon tables: build releases, and train from them.

Names load on first use, so that training never imports Dagster and building never imports torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from robomind_assets.imports import require
from robomind_assets.model.errors import RobomindError

if TYPE_CHECKING:
    from robomind_assets.building import build
    from robomind_assets.dataset.encoded import decode
    from robomind_assets.dataset.lerobot.meta import Meta as LeRobotMeta
    from robomind_assets.dataset.normalizer import Normalizer
    from robomind_assets.dataset.spaces.action_space import ActionSpace
    from robomind_assets.defs.declaration import dataset_asset
    from robomind_assets.defs.factory import definitions
    from robomind_assets.model.declarations import Finding, check, column
    from robomind_assets.model.recording import Entry, Format, Recording
    from robomind_assets.reading import Dataset, datasets, open
    from robomind_assets.training.lerobot.facade import LeRobotFrames as lerobot
    from robomind_assets.training.lerobot.patch import patch_lerobot
    from robomind_assets.training.mixture import Mixture as mix

__all__ = [
    "ActionSpace",
    "Dataset",
    "Entry",
    "Finding",
    "Format",
    "LeRobotMeta",
    "Normalizer",
    "Recording",
    "RobomindError",
    "build",
    "check",
    "column",
    "dataset_asset",
    "datasets",
    "decode",
    "definitions",
    "lerobot",
    "mix",
    "open",
    "patch_lerobot",
]

_LAZY = {
    "ActionSpace": "dataset.spaces.action_space:ActionSpace",
    "Dataset": "reading:Dataset",
    "Entry": "model.recording:Entry",
    "Finding": "model.declarations:Finding",
    "Format": "model.recording:Format",
    "LeRobotMeta": "dataset.lerobot.meta:Meta",
    "Normalizer": "dataset.normalizer:Normalizer",
    "Recording": "model.recording:Recording",
    "build": "building:build",
    "check": "model.declarations:check",
    "column": "model.declarations:column",
    "dataset_asset": "defs.declaration:dataset_asset",
    "datasets": "reading:datasets",
    "decode": "dataset.encoded:decode",
    "definitions": "defs.factory:definitions",
    "lerobot": "training.lerobot.facade:LeRobotFrames",
    "mix": "training.mixture:Mixture",
    "open": "reading:open",
    "patch_lerobot": "training.lerobot.patch:patch_lerobot",
}
_NEED_TORCH = {"decode", "lerobot", "mix"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _NEED_TORCH:
        require("torch", "torch")
    module, _, attribute = _LAZY[name].partition(":")
    return getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
