"""The files of one LeRobot dataset, and whom to blame when one cannot be read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache

import pyarrow as pa
import pyarrow.parquet as pq

from robomind_assets import storage
from robomind_assets.formats.base import refuse_unreadable
from robomind_assets.media import cutting, mp4
from robomind_assets.model.errors import BadEpisode

BUFFER_BYTES = 2**20
DAMAGED = (
    "The file is damaged or incomplete. If it is a copy, fetch it again (in a Git clone, run `git lfs pull`). "
    "If its recording was killed, it cannot be repaired."
)
CORRECT = "Correct the file; in a Git clone, run `git lfs pull`."


@dataclass(frozen=True)
class Folder:
    """A dataset's root. Files are named by their path within it."""

    root: str
    options: storage.Options = field(default=None, compare=False, repr=False)

    def __truediv__(self, name: str) -> str:
        if name.startswith("/") or ".." in name.split("/"):
            raise BadEpisode(f"{name} lies outside {self.root}. Correct the dataset's paths.")
        return f"{self.root}/{name}"

    def open(self, name: str) -> pa.NativeFile:
        return storage.open_file(self / name, self.options)

    def read(self, name: str) -> bytes:
        return storage.read_bytes(self / name, self.options)

    def parquet(self, name: str) -> pq.ParquetFile:
        """Read a page at a time, however large its row groups are."""
        return pq.ParquetFile(self.open(name), buffer_size=BUFFER_BYTES, pre_buffer=False)

    @contextmanager
    def reading(self, name: str, remedy: str = DAMAGED) -> Iterator[None]:
        """Blame a file for errors inside. Writes to the warehouse must stay outside: a full disk is no bad episode."""
        try:
            yield
        except mp4.UnsupportedMp4 as error:
            raise BadEpisode(f"{self / name} cannot be used: {error}") from error
        except (OSError, ValueError, pa.ArrowException) as error:
            refuse_unreadable(self / name, error)
            cause = str(error).strip().rstrip(".")
            raise BadEpisode(f"{self / name} cannot be used: {cause}. {remedy}") from error


@lru_cache(maxsize=16)
def video_at(folder: Folder, name: str, stamp: str) -> mp4.Mp4:
    """Read once in each worker, for all of a file's episodes."""
    with folder.reading(name), folder.open(name) as file:
        return cutting.without_idle_colour_tags(mp4.index(file.read_at, file.size()), file.read_at)
