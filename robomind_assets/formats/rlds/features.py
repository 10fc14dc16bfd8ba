"""`features.json`, which gives the type and shape of what a record holds flattened."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from robomind_assets.model.errors import BadEpisode

FEATURES = "features.json"
STEPS = "steps/"


@dataclass(frozen=True)
class Feature:
    """A `shape` is that of one step. "other" is what has no fixed size, such as a list in each step.

    "pictures" are among those: a video or a list of images in each step, or pixels whose size varies.
    """

    kind: Literal["tensor", "image", "text", "other", "pictures"]
    dtype: str = ""
    shape: tuple[int, ...] = ()
    encoding: str = "none"


@lru_cache(maxsize=16)
def parse(text: bytes) -> dict[str, Feature]:
    try:
        features = dict(_flattened("", json.loads(text)))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadEpisode(f"{FEATURES} cannot be understood ({error!r}). Download it again.") from error
    if not any(name.startswith(STEPS) for name in features):
        raise BadEpisode(f"{FEATURES} has no `steps`, so this is not RLDS. Remove the folder from the data.")
    return features


def _flattened(name: str, node: Mapping[str, Any]) -> Iterator[tuple[str, Feature]]:
    if "featuresDict" in node:
        for key, child in node["featuresDict"]["features"].items():
            yield from _flattened(f"{name}/{key}" if name else key, child)
    elif "sequence" in node and f"{name}/" == STEPS:
        yield from _flattened(name, node["sequence"]["feature"])
    elif "text" in node or node.get("tensor", {}).get("dtype") == "string":
        yield name, Feature("text")
    elif "image" in node or "tensor" in node:
        spec = node.get("image") or node["tensor"]
        shape = tuple(map(int, spec.get("shape", {}).get("dimensions", ())))
        if "image" in node:
            yield name, Feature("image", spec["dtype"], shape)
        else:
            feature = Feature("tensor", spec["dtype"], shape, spec.get("encoding", "none"))
            is_colour = len(shape) == 3 and feature.dtype == "uint8"
            yield name, Feature("pictures" if is_colour else "other") if -1 in shape else feature
    elif "video" in node or "image" in node.get("sequence", {}).get("feature", {}):
        yield name, Feature("pictures")
    else:
        yield name, Feature("other")
