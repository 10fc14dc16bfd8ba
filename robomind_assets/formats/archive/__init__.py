"""Archives of HDF5 episodes. Listed, an archive is one source; the build then goes through its members in one pass.

`describe` and `read` give its first episode, which is all that `inspect` needs.
"""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice

from robomind_assets import storage
from robomind_assets.formats import hdf5
from robomind_assets.formats.archive.members import FORMAT, Packed, as_file, member_path, spool
from robomind_assets.formats.base import Description, Found, Labels, Listing, dataset_name
from robomind_assets.formats.hdf5 import check, interpret
from robomind_assets.model.errors import BadEpisode
from robomind_assets.model.layout import Episode, Layout, digest
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings
from robomind_assets.storage import archives, transfers

__all__ = ["check", "describe", "find", "interpret", "labeller", "read"]

ROW_NUMBERS = ()
# An archive with no episode this near its start holds something else, and is left alone.
MOST_MEMBERS_TRIED, MOST_BYTES_TRIED = 1000, 256 * 2**20
CONCURRENT_ARCHIVES = 8

# Each dataset's build, and each tick of the sensor, finds the same archives again.
_first_names: dict[archives.Archive, str] = {}


def find(listing: Listing) -> Iterator[Found]:
    options = listing.datasets.get(listing.dataset or "", DatasetSettings()).storage_options
    files = dict(sorted(archives.files_by_archive(listing.files).items()))
    with ThreadPoolExecutor(CONCURRENT_ARCHIVES) as threads:
        yield from filter(None, threads.map(partial(_found, listing, options), files.values()))


def _found(listing: Listing, options: storage.Options, parts: Mapping[int, str]) -> Found | None:
    (archive,) = archives.find(parts.values(), options)
    packed = Packed(archive=archive, root=listing.root, dataset=listing.dataset)
    folder, name = archive.path.split("/")[-2:]
    try:
        if (first := _first_episode(packed, listing, options)) is None:
            return None
        dataset, packed = first[0], packed.but(first=first[1])
    except archives.Incomplete, archives.Damaged:
        # What it holds is unknown, unless it lies where RoboMIND's download has its episodes.
        if not folder.startswith("h5_"):
            return None
        dataset = listing.dataset or dataset_name(folder)
    raw = RawFile(f"{folder}/{name}", FORMAT, archive.path, sum(archive.sizes), digest(archive.fingerprint))
    return Found(dataset, partial(list, [replace(raw, detail=packed.model_dump_json())]), taken=parts.values())


def _first_episode(packed: Packed, listing: Listing, options: storage.Options) -> tuple[str, str] | None:
    """The dataset and the name of the first member that is an episode."""
    if (name := _first_names.get(packed.archive)) and (claimed := packed.claim(name, listing.datasets)):
        return claimed[0], name
    passed = 0
    with closing(archives.members(packed.archive, options)) as members:
        for member in islice(members, MOST_MEMBERS_TRIED):
            if claimed := packed.claim(member.name, listing.datasets):
                _first_names[packed.archive] = member.name
                return claimed[0], member.name
            if not packed.archive.is_zip and (passed := passed + member.size) > MOST_BYTES_TRIED:
                break
    return None


@contextmanager
def _opened(raw: RawFile, settings: DatasetSettings) -> Iterator[RawFile]:
    packed = Packed.model_validate_json(raw.detail)
    try:
        with closing(archives.members(packed.archive, settings.storage_options)) as members:
            if (member := next((member for member in members if member.name == packed.first), None)) is None:
                raise BadEpisode(f"{raw.path} has changed since it was listed. Try again.")
            file = as_file(packed.archive, member.name, member.size, member.mtime_ns, raw.episode_key)
            with tempfile.TemporaryFile() as temporary, transfers.standing_in(file.path, temporary):
                spool(packed.archive, member, temporary)
                yield file
    except (archives.Incomplete, archives.Damaged, archives.DamagedMember) as error:
        raise BadEpisode(str(error)) from None


def describe(raw: RawFile, settings: DatasetSettings) -> Description:
    with _opened(raw, settings) as file:
        return hdf5.describe(file, settings)


@contextmanager
def read(raw: RawFile, layout: Layout, frame_count: int, settings: DatasetSettings) -> Iterator[Episode]:
    with _opened(raw, settings) as file, hdf5.read(file, layout, frame_count, settings) as episode:
        yield episode


def labeller(settings: DatasetSettings) -> Callable[[RawFile], Labels]:
    label = hdf5.labeller(settings)

    def of_first(raw: RawFile) -> Labels:
        packed = Packed.model_validate_json(raw.detail)
        return label(replace(raw, path=member_path(packed.archive, packed.first) or raw.path))

    return of_first
