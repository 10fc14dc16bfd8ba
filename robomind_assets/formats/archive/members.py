"""An archive's members as the files that they would be if it were unpacked where it lies."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import IO

from robomind_assets import storage
from robomind_assets.formats.base import Listing, dataset_name
from robomind_assets.formats.hdf5 import paths
from robomind_assets.model.layout import Frozen
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings
from robomind_assets.storage import disk
from robomind_assets.storage.archives import NAME, Archive, Member, copy

FORMAT = "archive"


class Packed(Frozen):
    """The `RawFile.detail` of an archive: its parts, the listing that found it, and its first episode's name."""

    archive: Archive
    root: str
    dataset: str | None
    first: str = ""

    def claim(self, name: str, datasets: Mapping[str, DatasetSettings]) -> tuple[str, str] | None:
        """The dataset and the key of a member that is an episode."""
        path = member_path(self.archive, name)
        if path is None or not path.lower().endswith(paths.SUFFIXES):
            return None
        root = (
            self.root.rpartition("/")[0]
            if NAME.fullmatch(self.root) and self.root.startswith(self.archive.path)
            else self.root
        )
        claimed = paths.claim(path, Listing(root, (), datasets, self.dataset))
        return claimed and (self.dataset or dataset_name(claimed[0]), claimed[1])


def member_path(archive: Archive, name: str) -> str | None:
    """None for what a listing would pass over. A member with no folder is put in one named after the archive."""
    parts = [part for part in PurePosixPath(name).parts if part.strip("/")]
    if not parts or any(map(storage.is_ignored, parts)):  # ".." is among the hidden names.
        return None
    folder, _, file = archive.path.rpartition("/")
    return "/".join([folder, *([file.partition(".")[0]] if len(parts) == 1 else []), *parts])


def as_file(archive: Archive, name: str, size: int, mtime_ns: int, key: str) -> RawFile:
    """Unpacking keeps the size and the time, so the unpacked file will have this fingerprint too."""
    path = str(member_path(archive, name))
    return RawFile(key, "hdf5", path, size, f"{size}:{mtime_ns}", name=key, archive=archive.parts[0])


def spool(archive: Archive, member: Member, temporary: IO[bytes]) -> int:
    """Put a member in place of a temporary file's content, for `transfers.standing_in`. Returns its CRC-32.

    Writing over the last member reuses its pages, which costs far less than a new file does.
    """
    with disk.naming_temporary_folder():
        temporary.seek(0)
        checksum = copy(archive, member, temporary.write)
        temporary.truncate()
    return checksum
