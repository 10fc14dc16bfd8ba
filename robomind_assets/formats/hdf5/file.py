"""Opening an HDF5 file so that whatever goes wrong with it becomes the rejection of one episode."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import h5py
import numpy as np
import pyarrow as pa

from robomind_assets import storage
from robomind_assets.formats.base import MAX_FRAMES, refuse_unreadable
from robomind_assets.formats.hdf5 import links, written
from robomind_assets.model.errors import BadEpisode, UnreadableEpisode
from robomind_assets.storage import transfers

COPY_AGAIN = "Download or unpack it again; if the original is the same, remove it."
# h5py raises these for a damaged structure, depending on where it meets it.
HDF5_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError, MemoryError)


@dataclass(frozen=True)
class File:
    h5: h5py.File
    raw: pa.NativeFile
    remote: bool

    def tree(self, root: str = "/") -> links.Tree:
        return links.walk(self.h5, self.remote, root)

    def dataset(self, path: str) -> h5py.Dataset:
        """A dataset whose values can be read."""
        node = links.follow(self.h5, path, self.remote)
        if not isinstance(node, h5py.Dataset):
            raise UnreadableEpisode(f"{path} has vanished from the file. Build again once the file is complete.")
        written.require_readable(path, node, self.remote)
        return node

    def text(self, path: str) -> str | None:
        """One string, held by a dataset, perhaps once for each frame, or by an attribute of the group above."""
        group, _, name = path.rpartition("/")
        node = links.follow(self.h5, path, self.remote)
        if isinstance(node, h5py.Dataset):
            is_text = node.size and node.size <= MAX_FRAMES and h5py.check_string_dtype(node.dtype)
            value = self.dataset(path)[()] if is_text else node
        else:
            above = links.follow(self.h5, group, self.remote)
            value = None if above is None else above.attrs.get(name)
        if isinstance(value, np.ndarray) and value.dtype.kind in "OSU" and len(set(map(str, value.flat))) == 1:
            value = value.item(0)
        if not (value is None or isinstance(value, str | bytes)):
            raise BadEpisode(f"{path} should hold one string. Rewrite or delete it.")
        try:
            text = value.encode(errors="surrogateescape") if isinstance(value, str) else value or b""
            return text.decode().strip() or None
        except UnicodeDecodeError as error:
            raise BadEpisode(f"{path} is not UTF-8 text. Rewrite or delete it.") from error


@contextmanager
def open_file(path: str, options: storage.Options, whole: bool = False) -> Iterator[File]:
    with ExitStack() as stack:
        with reading():
            raw = stack.enter_context(transfers.open_source(path, options, whole))
            _refuse_placeholders(raw)
            h5 = stack.enter_context(h5py.File(path if transfers.is_on_disk(path) else raw, "r", locking=False))
        yield File(h5, raw, not transfers.is_on_disk(path))


@contextmanager
def reading() -> Iterator[None]:
    """Blame the source for errors inside. Writes to the warehouse must stay outside: a full disk is no bad episode."""
    try:
        yield
    except HDF5_ERRORS as error:
        refuse_unreadable("The file", error)
        if isinstance(error, MemoryError):
            raise UnreadableEpisode("Reading the file ran out of memory. Build with fewer --workers.") from error
        if "already open for write" in str(error):
            raise BadEpisode(
                "The file is open for writing. Wait for its recorder or, if that was killed, run `h5clear -s` on it."
            ) from error
        cause = "cut short" if "truncated" in str(error) else "not valid HDF5"
        raise BadEpisode(f"The file is {cause}: {error}. {COPY_AGAIN}") from error


def _refuse_placeholders(raw: pa.NativeFile) -> None:
    start = raw.read_at(64, 0) if raw.size() else b""
    if not start:
        raise BadEpisode(f"The file is empty. {COPY_AGAIN}")
    if start.startswith(b"version https://git-lfs"):
        raise BadEpisode("The file is a Git LFS pointer, not HDF5. Run `git lfs pull`.")
