"""Which files are bags, and which of them make up one recording."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

from robomind_assets import formats, storage
from robomind_assets.formats.arrays.listing import (
    Detail,
    dataset_and_key,
    fingerprint,
    raw_file,
    settings_of,
)
from robomind_assets.formats.base import Found, Listing
from robomind_assets.formats.hdf5.paths import printable, task_and_split
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings

ROS2_SUFFIXES = (".db3", ".mcap", ".db3.zstd", ".mcap.zstd")
SUFFIXES = (".bag", ".bag.active", *ROS2_SUFFIXES)
# ROS 2 writes this when it closes a bag.
METADATA = "metadata.yaml"
# Unlike a file's signals, those of a bag are read only if the settings use them.
DECIDING_KEYS = ("state", "action", "streams", "joints", "timestamps")


def find(listing: Listing) -> Iterator[Found]:
    paths = [printable(path) for path in listing.files if path.lower().endswith(SUFFIXES)]
    closed = {path.rpartition("/")[0] for path in listing.files if paths and path.endswith(f"/{METADATA}")}
    bags: dict[str, list[str]] = defaultdict(list)
    for path in sorted(paths, key=formats.natural_order):
        folder, _, name = path.rpartition("/")
        # ROS 2 makes a folder for a recording, and numbers its files after it.
        is_numbered = re.fullmatch(rf"{re.escape(folder.rpartition('/')[2])}_\d+\..*", name)
        is_first_of_folder = is_numbered and (name.rpartition("_")[2].startswith("0.") or folder in bags)
        if name.endswith(ROS2_SUFFIXES) and path != listing.root and (folder in closed or is_first_of_folder):
            bags[folder].append(f"/{name}")
        else:
            bags[path].append("")
    keys: dict[str, dict[str, tuple[str, list[str]]]] = defaultdict(dict)
    for path, files in bags.items():
        dataset, key = dataset_and_key(path, listing)
        keys[dataset][path] = (key, [*files, f"/{METADATA}"] if path in closed else files)
    for dataset, found in keys.items():
        yield Found(dataset, partial(_raw_files, found, settings_of(listing, dataset)))


def _raw_files(bags: Mapping[str, tuple[str, list[str]]], settings: DatasetSettings) -> Iterator[RawFile]:
    everything = [path + name for path, (_, files) in bags.items() for name in files]
    infos = dict(zip(everything, storage.infos(everything, settings.storage_options), strict=True))
    deciding = [getattr(settings, key) for key in DECIDING_KEYS]
    for path, (key, files) in bags.items():
        own, (task, split) = [infos[path + name] for name in files], task_and_split(path)
        detail = Detail(files=tuple(files), task=task, split=split)
        yield raw_file(key, "ros", path, sum(file.size or 0 for file in own), fingerprint(own, deciding), detail)
