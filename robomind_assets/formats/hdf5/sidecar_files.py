"""Which files `sidecars.Labeller` would read for some episodes, found without reading them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from robomind_assets import storage
from robomind_assets.formats.hdf5.paths import RobomindPath
from robomind_assets.formats.hdf5.sidecars import ANNOTATIONS, DESCRIPTION, INSTRUCTIONS
from robomind_assets.storage.outages import AccessDenied


def sidecar_files(episodes: Iterable[str], options: storage.Options) -> Iterator[str]:
    """A task's description is named whether or not it exists."""
    places = ((path, RobomindPath.of(path)) for path in episodes)
    tasks = {(path.removesuffix("/" + "/".join(place.parts[1:])), place.task) for path, place in places if place}
    yield from (f"{embodiment}/{task}/{DESCRIPTION}" for embodiment, task in tasks)
    for folder in {folder for embodiment, _ in tasks for folder in _at_and_above(embodiment)}:
        with suppress(OSError, AccessDenied):  # Folders above the data may be closed to us.
            for name in storage.children(folder, options):
                if INSTRUCTIONS.fullmatch(name):
                    yield f"{folder}/{name}"
                elif name.lower() == ANNOTATIONS:
                    yield from storage.list_files(f"{folder}/{name}", options)


def _at_and_above(folder: str) -> Iterator[str]:
    while folder and not folder.endswith("/"):
        yield folder
        folder = folder.rpartition("/")[0]
