"""Listing episodes: their dataset, their key, and what is known of them before they are opened."""

from collections.abc import Sequence

import pyarrow.fs as pafs

from robomind_assets import storage
from robomind_assets.formats.base import Listing, dataset_name
from robomind_assets.formats.hdf5.paths import SPLITS
from robomind_assets.model.layout import Frozen, digest
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings

# As the name of a split, though not of a folder.
HELD_OUT = {"test": "val", "eval": "val"}


class Detail(Frozen):
    """A `RawFile.detail`. `part` says which of its path's episodes it is, and `problem` why the path has none.

    `files` are what the fingerprint was taken from, each as the text that follows the path.
    """

    part: str = ""
    files: tuple[str, ...] = ("",)
    task: str | None = None
    split: str | None = None
    success: bool = True
    problem: str | None = None


def detail(raw: RawFile) -> Detail:
    return Detail.model_validate_json(raw.detail)


def raw_file(key: str, format: str, path: str, size_bytes: int, fingerprint: str, detail: Detail) -> RawFile:
    """One with a `problem` is rejected as listed, and so anew at every build: the cause may pass by itself."""
    text = detail.model_dump_json(exclude_defaults=True)
    return RawFile(key, format, path, size_bytes, fingerprint, text, rejection=detail.problem)


def fingerprint(files: Sequence[pafs.FileInfo], *read_with: object) -> str:
    """`read_with` is whatever else decides what is read from the files."""
    return f"{digest([storage.fingerprint(file) for file in files])}:{digest(*read_with)}"


def has_changed(raw: RawFile, options: storage.Options) -> bool:
    paths = [raw.path + name for name in detail(raw).files]
    now = fingerprint(storage.infos(paths, options))
    return bool(paths) and now.partition(":")[0] != raw.fingerprint.partition(":")[0]


def settings_of(listing: Listing, dataset: str | None) -> DatasetSettings:
    return listing.datasets.get(dataset or "") or DatasetSettings()


def dataset_and_key(path: str, listing: Listing) -> tuple[str, str]:
    """The dataset is the nearest folder that the settings describe, or else the folder that holds the path."""
    parts = path.split("/")
    root = min(listing.root.count("/"), len(parts) - 2)
    if listing.dataset:
        return listing.dataset, "/".join(parts[root:])
    own = len(parts) - (3 if parts[-2].lower() in SPLITS and len(parts) > 3 else 2)
    described = {name for name, settings in listing.datasets.items() if settings.state or settings.format}
    level = next((level for level in range(own, root - 1, -1) if dataset_name(parts[level]) in described), own)
    return dataset_name(parts[level]), "/".join(parts[level:])
