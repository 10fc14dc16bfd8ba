"""Opening an HDF5 file so that whatever goes wrong with it becomes the rejection of one episode."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import h5py
import numpy as np
import pyarrow as pa

from robomind_assets import storage
from robomind_assets.errors import BadEpisode
from robomind_assets.sources.base import refuse_unreadable
from robomind_assets.storage import transfers

MAX_LINKS = 10_000
# h5py raises these for a damaged structure, depending on where it meets it.
HDF5_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError, MemoryError)


@dataclass(frozen=True)
class File:
    h5: h5py.File
    raw: pa.NativeFile

    def datasets(self) -> dict[str, h5py.Dataset]:
        names: list[str] = []

        def note(name: str) -> bool | None:
            names.append(name)
            return len(names) > MAX_LINKS or None

        if self.h5.visit_links(note):
            raise BadEpisode(f"The file has more than {MAX_LINKS:,} datasets. Write one episode to a file.")
        found = ((name, self.h5.get(name)) for name in names if isinstance(name, str))
        return {name: each for name, each in found if isinstance(each, h5py.Dataset) and each.shape is not None}

    def text(self, path: str) -> str | None:
        """One string, held by a dataset or by an attribute of the group above."""
        group, _, name = path.rpartition("/")
        node = self.h5.get(path)
        if isinstance(node, h5py.Dataset):
            value = node[()] if node.size == 1 and h5py.check_string_dtype(node.dtype) else node
        else:
            value = self.h5[group or "/"].attrs.get(name) if (group or "/") in self.h5 else None
        if isinstance(value, np.ndarray) and value.size == 1:
            value = value.item()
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
            h5 = stack.enter_context(h5py.File(raw if storage.is_remote(path) else path, "r", locking=False))
        yield File(h5, raw)


@contextmanager
def reading() -> Iterator[None]:
    """Blame the source for errors inside. Writes to the warehouse must stay outside: a full disk is no bad episode."""
    try:
        yield
    except HDF5_ERRORS as error:
        refuse_unreadable("The file", error)
        cause = "cut short" if "truncated" in str(error) else "not valid HDF5"
        raise BadEpisode(f"The file is {cause}: {error}. Download or unpack it again.") from error


def _refuse_placeholders(raw: pa.NativeFile) -> None:
    start = raw.read_at(64, 0) if raw.size() else b""
    if not start:
        raise BadEpisode("The file is empty. Download or unpack it again.")
    if start.startswith(b"version https://git-lfs"):
        raise BadEpisode("The file is a Git LFS pointer, not HDF5. Run `git lfs pull`.")
