"""Which HDF5 files hold many demos, and which demos each holds, with their splits and outcomes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import h5py
import numpy as np

from robomind_assets import storage
from robomind_assets.formats.arrays.listing import (
    Detail,
    dataset_and_key,
    fingerprint,
    raw_file,
    settings_of,
)
from robomind_assets.formats.base import MAX_FRAMES, Found, Listing, dataset_name
from robomind_assets.formats.demos.demo import json_attribute
from robomind_assets.formats.hdf5.file import File, open_file, reading
from robomind_assets.formats.hdf5.paths import (
    ALOHA_FILE,
    SPLITS,
    SUFFIXES,
    RobomindPath,
    claim,
    printable,
    task_and_split,
)
from robomind_assets.formats.hdf5.robotwin import ROBOTWIN_FILE
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings

DEMO = re.compile(r"demo_\d+\w*")
# robomimic keeps each task's files in folders that say who gave the demos.
DEMONSTRATORS = ("ph", "mh", "mg", "paired")
FILES_SAMPLED = 4
# Changes when the same demo would be read differently, so that the next build reads it again.
METHOD = "demos@2"


def find(listing: Listing) -> Iterator[Found]:
    """Opens a few files of each dataset that would be read as one episode a file, and of each other folder."""
    groups: dict[tuple[bool, str], list[str]] = defaultdict(list)
    for path in listing.files:
        if "/success_episodes/" not in path and path.lower().endswith(SUFFIXES) and not RobomindPath.of(path):
            claimed = claim(path, listing)
            groups[bool(claimed), claimed[0] if claimed else path.rpartition("/")[0]].append(printable(path))
    keys: dict[str, dict[str, str]] = defaultdict(dict)
    for (is_claimed, _), paths in groups.items():
        settings = settings_of(listing, _dataset_and_key(paths[0], listing)[0])
        if settings.format == "demos" or _hold_demos(paths, is_claimed, settings):
            for path in paths:
                dataset, key = _dataset_and_key(path, listing)
                keys[dataset][path] = key
    for dataset, files in keys.items():
        yield Found(
            dataset, partial(_raw_files, files, settings_of(listing, dataset)), watched=list(files), taken=files
        )


def _dataset_and_key(path: str, listing: Listing) -> tuple[str, str]:
    dataset, key = dataset_and_key(path, listing)
    if dataset in DEMONSTRATORS and not listing.dataset:
        task = path.removesuffix(f"/{key}").rpartition("/")[2]
        return dataset_name(f"{task}_{dataset}"), f"{task}/{key}"
    return dataset, key


def _hold_demos(paths: Sequence[str], is_claimed: bool, settings: DatasetSettings) -> bool:
    """Files that another format would read must all do so, and are not opened if it knows their names."""
    if settings.format or settings.robot or any(path.startswith("data/") for path in settings.state):
        return False
    if all(ALOHA_FILE.fullmatch(path.rpartition("/")[2]) or ROBOTWIN_FILE.fullmatch(path) for path in paths):
        return False
    sampled = dict.fromkeys(paths[round(at)] for at in np.linspace(0, len(paths) - 1, FILES_SAMPLED))
    some = False
    for path in sampled:
        try:
            with open_file(path, settings.storage_options) as file, reading():
                holds = bool(_demo_names(file))
        except BadEpisode:
            continue
        if holds != is_claimed:
            return holds
        some |= holds
    return some


def _demo_names(file: File) -> list[str]:
    data = file.h5.get("data")
    return [name for name in data if DEMO.fullmatch(str(name))] if isinstance(data, h5py.Group) else []


def _raw_files(keys: Mapping[str, str], settings: DatasetSettings) -> Iterator[RawFile]:
    for (path, key), info in zip(keys.items(), storage.infos(list(keys), settings.storage_options), strict=True):
        size, version = info.size or 0, fingerprint([info], settings.clocks, METHOD)
        try:
            with open_file(path, settings.storage_options) as file, reading():
                demos = _details(file, path)
        except BadEpisode as error:
            yield raw_file(key, "demos", path, size, version, Detail(problem=str(error)))
            continue
        for detail in demos:
            yield raw_file(f"{key}/{detail.part}", "demos", path, size // len(demos), version, detail)


def _details(file: File, path: str) -> list[Detail]:
    if not (names := _demo_names(file)):
        raise BadEpisode("The file has no group data/demo_<N>, unlike those beside it. Move it to another folder.")
    data = file.h5["data"]
    is_libero = "problem_info" in data.attrs
    stem = path.rpartition("/")[2].rpartition(".")[0].removesuffix("_demo")
    task = stem if is_libero else str(json_attribute(data, "env_args").get("env_name") or stem)
    splits, usual = _splits(file), task_and_split(path)[1]
    outcomes = {name: _outcome(data.get(name)) for name in names}
    # Rewards that are zero in every demo are placeholders.
    rewarded = any(reward for _, reward in outcomes.values())
    return [
        Detail(
            part=name,
            task=task,
            split=splits.get(name, usual),
            success=(not rewarded or reward is not False) if flag is None else flag,
        )
        for name, (flag, reward) in outcomes.items()
    ]


def _splits(file: File) -> dict[str, str]:
    splits: dict[str, str] = {}
    for mask, split in SPLITS.items():
        names = file.h5.get(f"mask/{mask}")
        if isinstance(names, h5py.Dataset) and 0 < names.size <= MAX_FRAMES:
            splits |= dict.fromkeys(names.asstr()[()].ravel().tolist(), split)
    return splits


def _outcome(demo: h5py.HLObject | None) -> tuple[bool | None, bool | None]:
    """The demo's own flag and, if it has none, whether it earned a sparse reward. None where it does not say."""
    if not isinstance(demo, h5py.Group):
        return None, None
    if "success" in demo.attrs:
        return bool(np.any(demo.attrs["success"])), None
    rewards = demo.get("rewards")
    if not isinstance(rewards, h5py.Dataset) or rewards.dtype.kind not in "biuf" or not 0 < rewards.size <= MAX_FRAMES:
        return None, None
    values = np.asarray(rewards[()])
    return None, bool(values.any()) if ((values == 0) | (values == 1)).all() else None
