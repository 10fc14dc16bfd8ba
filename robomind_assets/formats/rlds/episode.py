"""One record as a recording."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from robomind_assets import storage
from robomind_assets.formats.arrays import listing
from robomind_assets.formats.arrays.pictures import refuse_unread_camera
from robomind_assets.formats.hdf5.robots import matches
from robomind_assets.formats.rlds import records
from robomind_assets.formats.rlds.features import FEATURES, STEPS, Feature, parse
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Array
from robomind_assets.model.recording import Recording, Samples
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings

# The first of these that a dataset has is its state. The second is DROID's.
STATES = (
    ("observation/state",),
    ("observation/joint_position", "observation/gripper_position"),
    ("observation/proprio",),
    ("observation/robot_state",),
)
INSTRUCTIONS = ("language_instruction", "observation/natural_language_instruction", "natural_language_instruction")


@contextmanager
def open_episode(raw: RawFile, settings: DatasetSettings) -> Iterator[Recording]:
    detail, options = listing.detail(raw), settings.storage_options
    features = parse(storage.read_bytes(f"{raw.path}/{FEATURES}", options))
    record = records.read(raw.path + detail.files[0], int(detail.part), options)
    signals: dict[str, Samples] = {}
    arrays: dict[str, Samples] = {}
    cameras: dict[str, Samples] = {}
    depth: dict[str, Samples] = {}
    sources, texts, skipped = {}, {}, []
    for key, feature in features.items():
        name, is_step = key.removeprefix(STEPS), key.startswith(STEPS)
        if feature.kind == "pictures":
            if is_step and not matches(name.removeprefix("observation/"), settings.ignore):
                refuse_unread_camera(name, "a video, a list or pixels of no fixed size", settings)
            skipped.append(name)
            continue
        if feature.kind != "other" and key not in record:
            raise BadEpisode(f"The record lacks {key}, which {FEATURES} lists. Download the dataset again.")
        if feature.kind == "text":
            texts[name] = next((text.decode() for text in record[key].bytes_list.value if text.strip()), "")
        elif feature.kind == "other" or not (is_step or feature.kind == "tensor"):
            skipped.append(name)
        elif feature.kind == "tensor" and not _holds_pixels(name, feature):
            (signals if is_step else arrays)[name] = _values(key, feature, record[key])
        elif not is_step or (feature.kind == "image" and feature.dtype == "float32"):
            # TFDS writes the bytes of a float picture as the four channels of a PNG.
            skipped.append(name)
        else:
            short, stored = name.removeprefix("observation/"), record[key]
            samples = list(stored.bytes_list.value) if feature.kind == "image" else _values(key, feature, stored)
            if _is_placeholder(name, samples, record):
                skipped.append(name)
                continue
            (depth if "depth" in name.lower() or feature.dtype != "uint8" else cameras)[short] = samples
            sources[short] = name
    if settings.instruction and settings.instruction not in texts:
        raise BadEpisode(f"There is no text at {settings.instruction}. Set `instruction` to one of {sorted(texts)}.")
    said = next((name for name in (settings.instruction, *INSTRUCTIONS) if name and texts.get(name)), None)
    yield Recording(
        signals=signals,
        cameras=cameras,
        depth=depth,
        state=next((names for names in STATES if signals.keys() >= set(names)), ()),
        action=("action",) if "action" in signals else (),
        instruction=said and texts[said],
        # DROID says only in this path that an episode failed.
        success="/failure/" not in texts.get("episode_metadata/file_path", ""),
        robot="rlds",
        arrays=arrays,
        sources=sources,
        skipped=[*skipped, *(name for name in texts if name not in (said, *INSTRUCTIONS))],
    )


def _holds_pixels(name: str, feature: Feature) -> bool:
    is_colour = len(feature.shape) == 3 and feature.dtype == "uint8"
    return is_colour or (len(feature.shape) > 1 and "depth" in name.lower())


def _is_placeholder(name: str, samples: list[bytes] | Array, record: Any) -> bool:
    """The flag alone does not tell: BridgeData has it false for its real cameras too."""
    flag = record.get(f"episode_metadata/has_{name.rpartition('/')[2]}")
    return flag is not None and not any(flag.int64_list.value) and len(set(map(bytes, samples))) <= 1


def _values(key: str, feature: Feature, stored: Any) -> Array:
    dtype, size = np.dtype(feature.dtype), math.prod(feature.shape)
    if feature.encoding == "none":
        flat = np.array(stored.float_list.value if dtype.kind == "f" else stored.int64_list.value).astype(dtype)
    else:
        parts = stored.bytes_list.value
        if feature.encoding == "zlib":
            parts = [zlib.decompressobj().decompress(part, size * dtype.itemsize) for part in parts]
        flat = np.frombuffer(b"".join(parts), dtype)
    if size and len(flat) % size:
        raise BadEpisode(f"{key} has {len(flat)} values, which {FEATURES} gives the shape {feature.shape}. Correct it.")
    return flat.reshape(len(flat) // (size or 1), *feature.shape)
