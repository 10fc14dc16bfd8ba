"""A format of the user's own: the `rm.Format` that `format = "module:Class"` names."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from robomind_assets import storage, user_code
from robomind_assets.formats import arrays
from robomind_assets.formats.arrays import check, interpret, labeller
from robomind_assets.formats.arrays.listing import Detail, detail, fingerprint, raw_file, settings_of
from robomind_assets.formats.base import Found, Listing, refuse_unreadable
from robomind_assets.model.errors import RobomindError, UnreadableEpisode
from robomind_assets.model.recording import Entry, Format, Recording
from robomind_assets.model.records import RawFile
from robomind_assets.settings import DatasetSettings

__all__ = ["check", "describe", "find", "interpret", "labeller", "read"]

ROW_NUMBERS = ()


def find(listing: Listing) -> Iterator[Found]:
    settings = settings_of(listing, listing.dataset)
    if listing.dataset and settings.source_format == "own":
        yield Found(listing.dataset, partial(_raw_files, listing.root, listing.files, settings), watched=listing.files)


def _format(settings: DatasetSettings) -> Format:
    reference = settings.format or ""
    if settings.code_folder is None:
        raise RobomindError(
            f"The format {reference} is code, which is run only from settings that you chose. "
            "Pass their file as --config, or build from its folder."
        )
    found = getattr(user_code.import_module(reference, settings.code_folder), reference.partition(":")[2], None)
    if not (isinstance(found, type) and issubclass(found, Format)):
        raise RobomindError(
            f"{reference} is no subclass of rm.Format. Correct the class, or `format` in robomind.toml."
        )
    with user_code.blamed(f"{reference} cannot be created."):
        return found()


def _raw_files(root: str, files: Sequence[str], settings: DatasetSettings) -> Iterator[RawFile]:
    format, folder = _format(settings), root.rpartition("/")[2]
    with user_code.blamed(f"{settings.format} failed to list the episodes of {root}."):
        entries = [entry if isinstance(entry, Entry) else Entry(str(entry)) for entry in format.episodes(root)]
    if twice := [name for name, count in Counter(entry.name for entry in entries).items() if count > 1]:
        raise RobomindError(f"{settings.format} lists {twice[0]!r} twice. Give each episode a name of its own.")
    if odd := [entry.split for entry in entries if entry.split not in (None, "train", "val")]:
        raise RobomindError(f'{settings.format} gives the split {odd[0]!r}. Give "train", "val" or None.')
    version = (settings.format, format.version)
    everything = storage.infos(sorted(files), settings.storage_options)
    share, of_all = sum(file.size or 0 for file in everything) // max(len(entries), 1), fingerprint(everything, version)
    for entry in entries:
        names = tuple(f"/{name}" for name in entry.files)
        own = storage.infos([root + name for name in names], settings.storage_options) if names else []
        size, stamp = (sum(file.size or 0 for file in own), fingerprint(own, version)) if own else (share, of_all)
        labels = Detail(part=entry.name, files=names, task=entry.task or folder, split=entry.split)
        yield raw_file(f"{folder}/{entry.name}", "own", root, size, stamp, labels)


@contextmanager
def _open(raw: RawFile, settings: DatasetSettings) -> Iterator[Recording]:
    format = _format(settings)
    try:
        recording = format.read(raw.path, detail(raw).part)
    except Exception as error:
        refuse_unreadable("The episode", error)
        # The fault may be in the code, and correcting that need not change the source.
        raise UnreadableEpisode(f"{settings.format} failed to read it.\n{user_code.own_traceback(error)}") from None
    if not isinstance(recording, Recording):
        raise RobomindError(f"{settings.format} returned {type(recording).__name__} from `read`, not an rm.Recording.")
    yield recording


describe, read = partial(arrays.describe, _open), partial(arrays.read, _open)
