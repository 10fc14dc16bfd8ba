"""Source formats. Each is one module that follows `base.Source`; this one finds datasets among them."""

import importlib
import re
import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import cast

from robomind_assets import storage
from robomind_assets.formats.base import Found, Listing, Source
from robomind_assets.formats.locations import hub_repository, place
from robomind_assets.model.errors import RobomindError, unknown
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings, Settings
from robomind_assets.storage import patterns

# A format sees only the files that those before it have not taken.
FORMATS = ("clocked", "demos", "hdf5", "archive", "lerobot", "ros", "rlds", "tables", "own")
# These are datasets wherever they lie. Beside them, a bag or the like may as well be a log or a calibration.
ALWAYS_FOUND = ("hdf5", "archive", "lerobot")
MOST_NAMES_SHOWN = 10
SEARCH_KEPT_SECONDS = 60
LOOKED_FOR = (
    "RoboMIND (<robot>/<task>/success_episodes/.../data/*.hdf5), ALOHA (episode_<N>.hdf5), RoboTwin "
    "(data/episode<N>.hdf5), LeRobot (meta/info.json), HDF5 files with data/demo_<N>, bags (*.bag, *.db3, *.mcap) "
    "and RLDS (*.tfrecord-*)"
)

type Note = Callable[[str], None]


class NoSources(RobomindError):
    """The data folder holds no episode of the dataset."""


def source(format: str) -> Source:
    return cast(Source, importlib.import_module(f"{__name__}.{format}"))


def dataset_names(settings: Settings, only: Sequence[str] = (), note: Note | None = None) -> list[str]:
    """The datasets under the data root and in the settings, or those of them that are named. None is an error.

    If all are asked for, `note` is told what else the data root holds.
    """
    listings = [_unplaced(settings, folder) for folder in _data_folder(settings)]
    names = {found.dataset for found in _find(listings, None if only else note)}
    names |= {name for name, dataset in settings.datasets.items() if dataset.path}
    if not names:
        raise _nothing_found(listings)
    for name in only:
        if name not in names:
            raise unknown("dataset", name, sorted(names))
    return list(dict.fromkeys(only)) or sorted(names)


def raw_files(settings: Settings, dataset: str, folders: Sequence[str] | None = None) -> list[RawFile]:
    """The sources of one dataset, in natural order, under the given folders or else those of the settings.

    Each has the key that its path gives it, which two may share.
    """
    own = settings.dataset(dataset)
    if folders is None:
        folders = own.path or _data_folder(settings)
    shared = _shared_search.get()
    found = (shared and shared.found(dataset, own, folders)) or _search(settings, dataset, folders)
    named = (replace(raw, name=raw.episode_key) for part in found for raw in part.raw_files())
    return sorted({place(raw): raw for raw in named}.values(), key=lambda raw: natural_order(raw.name))


def _search(settings: Settings, dataset: str, folders: Sequence[str]) -> list[Found]:
    own = settings.dataset(dataset)
    listings = [
        Listing(patterns.root(folder), files_at(folder, own.storage_options), settings.datasets, dataset)
        if folder in own.path
        else _unplaced(settings, folder)
        for folder in dict.fromkeys(folders)
    ]
    found = _find(listings)
    if not found:
        raise _nothing_found(listings)
    if dataset not in (names := {part.dataset for part in found}):
        raise NoSources(*unknown("dataset", dataset, sorted(names)).args)
    return [part for part in found if part.dataset == dataset]


class SharedSearch:
    """One search of a data folder for all the datasets of a command. A search for each would take quadratic time.

    A long build searches again from time to time, since files come and go meanwhile. A build that prunes always does.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._searches: dict[str, tuple[float, list[Found]]] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Have `raw_files` use it."""
        token = _shared_search.set(None if self._settings.prune else self)
        try:
            yield
        finally:
            _shared_search.reset(token)

    def found(self, dataset: str, own: DatasetSettings, folders: Sequence[str]) -> list[Found]:
        """Nothing if a search for this dataset alone could find other files."""
        given = self._settings.dataset(dataset)
        stated = [settings.model_dump(exclude_unset=True, exclude={"renditions"}) for settings in (own, given)]
        if own.path or len(folders) != 1 or stated[0] != stated[1]:
            return []
        (folder,), started = folders, time.monotonic()
        if folder not in self._searches or self._searches[folder][0] < started:
            found = _find([_unplaced(self._settings, folder)])
            lifetime = max(SEARCH_KEPT_SECONDS, 10 * (time.monotonic() - started))
            self._searches[folder] = time.monotonic() + lifetime, found
        return [part for part in self._searches[folder][1] if part.dataset == dataset]


_shared_search: ContextVar[SharedSearch | None] = ContextVar("shared_search", default=None)


class Finder:
    """Finds the sources of many datasets, and walks no folder twice."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._files: dict[str, list[str]] = {}
        self._found: dict[str, list[Found]] = {}

    def under(self, folder: str) -> list[Found]:
        """What a data folder holds, apart from the datasets that have a `path`."""
        if folder not in self._found:
            self._found[folder] = _find([_unplaced(self._settings, folder, self._walk(folder, None))])
        return self._found[folder]

    def placed(self, folder: str, dataset: str) -> list[Found]:
        """What one folder of a dataset's `path` holds."""
        files = self._walk(folder, self._settings.dataset(dataset).storage_options)
        return _find([Listing(patterns.root(folder), files, self._settings.datasets, dataset)])

    def _walk(self, folder: str, options: storage.Options) -> list[str]:
        if folder not in self._files:
            above = next((files for root, files in self._files.items() if f"{folder}/".startswith(f"{root}/")), [])
            self._files[folder] = [file for file in above if file.startswith(f"{folder}/")] or files_at(folder, options)
        return self._files[folder]


def natural_order(key: str) -> tuple[str, str]:
    """Sorts episode_2 before episode_10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), key), key


def _data_folder(settings: Settings) -> list[str]:
    return [settings.data] if settings.data else []


def _unplaced(settings: Settings, folder: str, files: list[str] | None = None) -> Listing:
    """The files under a data folder that no dataset's `path` claims."""
    root = patterns.root(folder)
    claimed = [placed for dataset in settings.datasets.values() for placed in dataset.path]
    # Exports in a warehouse under the data folder are no sources.
    if settings.warehouse.startswith(f"{root}/"):
        claimed.append(settings.warehouse)
    files = files_at(folder, None) if files is None else files
    return Listing(root, patterns.outside(claimed, files), settings.datasets)


def files_at(location: str, options: storage.Options) -> list[str]:
    """Every file at or under a location, or under what it matches."""
    if hub_repository(location):
        return [location]  # The LeRobot format fetches it.
    try:
        if not (chosen := patterns.expand(location, options)):
            raise _not_there(location, options)
        files: list[str] = []
        for path, found in zip(chosen, storage.infos(chosen, options), strict=True):
            files += [path] if found.is_file else storage.list_files(path, options)
        return files
    except OSError as error:
        raise RobomindError(f"{location} cannot be listed: {error}. Check the path and its permissions.") from error


def _not_there(location: str, options: storage.Options) -> RobomindError:
    root = patterns.root(location)
    if root != location and (names := storage.children(root or "/", options)):
        shown = ", ".join(names[:MOST_NAMES_SHOWN]) + (", ..." if len(names) > MOST_NAMES_SHOWN else "")
        return RobomindError(f"The pattern {location} matches nothing. {root} holds: {shown}.")
    remedy = "and that the credentials may list it" if storage.is_remote(root) else "or mount its disk"
    return RobomindError(f"The data folder {root} does not exist. Check --data, {remedy}.")


def _find(listings: list[Listing], note: Note | None = None) -> list[Found]:
    """Other formats than `ALWAYS_FOUND` count beside those only as datasets of their own that the settings name."""
    certain, others, untaken = [], [], list[str]()
    for listing in listings:
        chosen = {name: settings.source_format for name, settings in listing.datasets.items()}
        if (only := chosen.get(listing.dataset or "")) and only not in FORMATS:
            raise unknown("format", only, FORMATS[:-1], 'A format of your own is written "module:Class".')
        for format in [only] if only else FORMATS:
            taken: set[str] = set()
            for found in source(format).find(listing):
                if chosen.get(found.dataset) not in (None, format):
                    continue
                taken.update(found.taken)
                if format in ALWAYS_FOUND or chosen.get(found.dataset):
                    certain.append(found)
                else:
                    others.append((found, found.dataset in listing.datasets))
            if taken:
                listing = replace(listing, files=[file for file in listing.files if file not in taken])
        untaken += listing.files
    names = {found.dataset for found in certain}
    dropped = {found.dataset for found, is_named in others if found.dataset in names or (names and not is_named)}
    wanted = certain + [found for found, _ in others if found.dataset not in dropped]
    if note and wanted:
        from robomind_assets.formats import passed_over  # It imports h5py, as each format does on first use.

        for line in passed_over.notes(untaken, dropped, names):
            note(line)
    return wanted


def _nothing_found(listings: list[Listing]) -> NoSources:
    if not listings:
        return NoSources("No data folder is set. Pass --data, set ROBOMIND_DATA, or set `data` in robomind.toml.")
    message = f"No episodes under {', '.join(listing.root for listing in listings)}. Looked for {LOOKED_FOR}."
    seen = defaultdict(list)
    for file in sorted(file for listing in listings for file in listing.files):
        seen["parts" if ".tar.gz.part-" in file else file.rpartition(".")[2].lower()].append(file)
    if seen["parts"]:
        message += f" No episode was found at the start of {seen['parts'][0]}. Download its first parts in full."
    elif packed := seen["gz"] + seen["tgz"] + seen["tar"] + seen["zip"]:
        message += f" Only archives of HDF5 episodes are read in place. If {packed[0]} holds another format, unpack it."
    elif others := seen["hdf5"] + seen["h5"]:
        message += f" For HDF5 files in another layout, run: robomind inspect {shlex.quote(others[0])}"
    return NoSources(message)
