"""Taking an episode's values from the cache when its files have not changed, so that a small change costs few reads.

A data file is never rewritten, and its name is unique. So the files that hold a column, and an episode's rows in
them, name its values in any release. That name is the episode's origin.
"""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from robomind_assets.lake.read import cache, index
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.layout import Array, digest
from robomind_assets.model.records import ReleasedEpisode
from robomind_assets.storage import disk

if TYPE_CHECKING:
    from robomind_assets.lake.frames import Group

# Other warehouses may have a dataset of the same name, so the newest release in the cache is not always of use.
MOST_RELEASES_SEARCHED = 4
ORIGINS = np.dtype([("origin", "S16"), ("frames", np.int64)])


class Located(NamedTuple):
    group: Group[ReleasedEpisode]
    episode: ReleasedEpisode


def origins(column: index.Column, episodes: Sequence[Located]) -> list[bytes]:
    """Empty for an episode that does not have the column."""
    names: dict[tuple[str, ...], list[str | None]] = {}
    found = []
    for group, episode in episodes:
        if (kind := (episode.layout, *episode.renditions)) not in names:
            names[kind] = list(map(group.frames.names.find, column.stored_in(group.frames, episode)))
        held = " ".join(f"{name}:{file.file_name}" for name in names[kind] if (file := group.newest_file(name)))
        rows = group.rows(episode)
        found.append(digest(episode.episode_key, held, rows.start, rows.stop).encode() if names[kind] else b"")
    return found


def origins_file(dataset: str, column: index.Column) -> str:
    return f"{digest(dataset, column.files[0])}-origins.npy"


def write_origins(path: Path, own: Sequence[bytes], starts: Array) -> None:
    with path.open("wb") as file:
        np.save(file, np.rec.fromarrays([own, np.diff(starts)], ORIGINS))


def in_other_releases(dataset: str, column: index.Column) -> Iterator[tuple[bytes, Callable[[], Any]]]:
    """The origins that the cache has this column for, each with a call that gives what `column.read` would."""
    for listed in cache.newest(origins_file(dataset, column), MOST_RELEASES_SEARCHED):
        with suppress(OSError, ValueError, EOFError):  # Any file of the cache can go at any time.
            table = np.load(listed)
            starts = np.concatenate([[0], np.cumsum(table["frames"])])
            read = column.reading([listed.with_name(name) for name in column.files], starts)
            yield from ((origin, partial(read, position)) for position, origin in enumerate(table["origin"].tolist()))


def arrays(column: index.Column, episodes: Sequence[Located], key: str, name: str) -> list[Array]:
    """A column of numbers for episodes that all have it, through one cached file that each call brings up to date.

    The file has a checksum, since what a build publishes must not depend on the cache being sound.
    """
    path = cache.root() / "releases" / key / f"{digest(name, column.files[0])}.npz"
    wanted, known = origins(column, episodes), {}
    with suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile), np.load(path) as file:
        known = dict(zip(file["origins"].tolist(), np.split(file["values"], file["ends"]), strict=False))
    if all(origin in known for origin in wanted):
        return [known[origin] for origin in wanted]
    values = [
        known[origin] if origin in known else column.read(*at) for origin, at in zip(wanted, episodes, strict=True)
    ]
    with suppress(OSError, RobomindError):  # A cache that is full only costs the next build its time.
        cache.folder("releases", key)
        with disk.written_whole(path, locked=False) as temporary, temporary.open("wb") as out:
            np.savez(out, origins=wanted, ends=np.cumsum(list(map(len, values))), values=np.concatenate(values))
    return values
