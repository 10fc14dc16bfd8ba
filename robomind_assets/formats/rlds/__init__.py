"""RLDS as TensorFlow Datasets stores it: a record for each episode, in TFRecord shards. TensorFlow is not needed."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial

from robomind_assets import storage
from robomind_assets.formats import arrays
from robomind_assets.formats.arrays import interpret, labeller
from robomind_assets.formats.arrays.errors import blaming_source
from robomind_assets.formats.arrays.listing import HELD_OUT, Detail, fingerprint, raw_file, settings_of
from robomind_assets.formats.base import Found, Listing, dataset_name
from robomind_assets.formats.hdf5.paths import SPLITS
from robomind_assets.formats.rlds.features import FEATURES
from robomind_assets.imports import require
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Layout
from robomind_assets.model.recording import Recording
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings

__all__ = ["check", "describe", "find", "interpret", "labeller", "read"]

ROW_NUMBERS = ()
# Changes when the same record would be read differently, so that the next build reads it again.
METHOD = "rlds@2"
SHARD = re.compile(r".+-(?P<split>\w+)\.tfrecord-(?P<number>\d+)-of-\d+")
VERSION = re.compile(r"\d+\.\d+\.\d+")


def find(listing: Listing) -> Iterator[Found]:
    shards: dict[str, list[str]] = defaultdict(list)
    for path in listing.files:
        if ".tfrecord-" in path and SHARD.fullmatch(name := path.rpartition("/")[2]):
            shards[path.removesuffix(f"/{name}")].append(name)
    for folder, names in shards.items():
        *_, above, own = ["", *folder.split("/")]
        title, prefix = (above, f"{above}/{own}") if VERSION.fullmatch(own) else (own, own)
        dataset = listing.dataset or dataset_name(title)
        raw_files = partial(_raw_files, folder, prefix, names, settings_of(listing, dataset))
        yield Found(dataset, raw_files, watched=[f"{folder}/{name}" for name in (FEATURES, *names)])


def _raw_files(folder: str, prefix: str, names: Sequence[str], settings: DatasetSettings) -> Iterator[RawFile]:
    require("google_crc32c", "rlds")
    from robomind_assets.formats.rlds import records

    options = settings.storage_options
    features, *infos = storage.infos([f"{folder}/{name}" for name in (FEATURES, *names)], options)
    for shard, info in zip(filter(None, map(SHARD.fullmatch, names)), infos, strict=True):
        key, split = f"{prefix}/{shard['split']}-{shard['number']}", _split(shard["split"])
        files, version, count = (f"/{shard[0]}", f"/{FEATURES}"), fingerprint([info, features], METHOD), 0
        try:
            with blaming_source():
                for offset, length in records.places(f"{folder}/{shard[0]}", options):
                    detail = Detail(part=str(offset), files=files, split=split)
                    yield raw_file(f"{key}/{count}", "rlds", folder, length, version, detail)
                    count += 1
        except BadEpisode as error:
            yield raw_file(f"{key}/{count}", "rlds", folder, 0, version, Detail(problem=f"{shard[0]}: {error}"))


def _split(name: str) -> str:
    """Any word of the name holds it out, as in `val_unseen`."""
    return "val" if "val" in map((SPLITS | HELD_OUT).get, name.lower().split("_")) else "train"


def check(files: Sequence[RawFile], stored: Layout | None, settings: DatasetSettings) -> None:
    require("google.protobuf", "rlds")


def _open(raw: RawFile, settings: DatasetSettings) -> AbstractContextManager[Recording]:
    require("google_crc32c", "rlds")
    from robomind_assets.formats.rlds.episode import open_episode

    return open_episode(raw, settings)


describe, read = partial(arrays.describe, _open), partial(arrays.read, _open)
