"""One HDF5 file per episode, whose streams have clocks of their own. The `clocks` setting selects this format."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from robomind_assets import storage
from robomind_assets.formats import arrays
from robomind_assets.formats.arrays import check, interpret, labeller
from robomind_assets.formats.arrays.listing import (
    Detail,
    dataset_and_key,
    fingerprint,
    raw_file,
    settings_of,
)
from robomind_assets.formats.base import Found, Listing
from robomind_assets.formats.hdf5 import streams
from robomind_assets.formats.hdf5.file import open_file
from robomind_assets.formats.hdf5.paths import SUFFIXES, task_and_split
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.recording import Recording
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings

__all__ = ["check", "describe", "find", "interpret", "labeller", "read"]

ROW_NUMBERS = ()


def find(listing: Listing) -> Iterator[Found]:
    if not any(settings.clocks for settings in listing.datasets.values()):
        return
    keys: dict[str, dict[str, str]] = defaultdict(dict)
    for path in (path for path in listing.files if path.lower().endswith(SUFFIXES)):
        dataset, key = dataset_and_key(path, listing)
        keys[dataset][path] = key
    for dataset, files in keys.items():
        if (settings := settings_of(listing, dataset)).clocks:
            yield Found(dataset, partial(_raw_files, files, settings), taken=files)


def _raw_files(keys: Mapping[str, str], settings: DatasetSettings) -> Iterator[RawFile]:
    for (path, key), file in zip(keys.items(), storage.infos(list(keys), settings.storage_options), strict=True):
        task, split = task_and_split(path)
        # A change of clocks may change the values and nothing else.
        version = fingerprint([file], settings.clocks)
        yield raw_file(key, "clocked", path, file.size or 0, version, Detail(task=task, split=split))


@contextmanager
def _open(raw: RawFile, settings: DatasetSettings) -> Iterator[Recording]:
    with open_file(raw.path, settings.storage_options) as file:
        datasets = streams.datasets_under(file, "/", settings.clocks, settings)
        found = streams.recording(file, datasets, settings, None, lambda path: path.rpartition("/")[2], False)
        if not found.times:
            raise BadEpisode("No dataset of the file matches a key of `clocks`. Correct robomind.toml.")
        yield replace(found, instruction=file.text(settings.instruction) if settings.instruction else None)


describe, read = partial(arrays.describe, _open), partial(arrays.read, _open)
