"""What looks like data in a data folder and is not built, so that none is left out without a word."""

import shlex
from collections.abc import Iterator, Sequence, Set

from robomind_assets.formats.hdf5.paths import SUFFIXES
from robomind_assets.settings import heading
from robomind_assets.storage import archives


def notes(untaken_files: Sequence[str], dropped: Set[str], built: Set[str]) -> Iterator[str]:
    """A line for each kind of case. The `dropped` datasets have files of a format that is not always built."""
    if packed := sorted(archives.files_by_archive(untaken_files)):
        yield (
            f"Not built: {_first_of(packed)}. Only archives of HDF5 episodes are read in place, "
            "so unpack one that holds another format."
        )
    if files := sorted(file for file in untaken_files if file.lower().endswith(SUFFIXES)):
        yield f"Not built: {_first_of(files)}, in no known layout. Run: robomind inspect {shlex.quote(files[0])}"
    if names := sorted(dropped - built):
        yield (
            f"Not built: {_first_of(names)}, whose files may be logs rather than episodes. "
            f"To build it, put the line {heading(names[0])} in robomind.toml."
        )
    if names := sorted(dropped & built):
        yield (
            f"Not built: the files of a second format in {_first_of(names)}. "
            "If they are episodes, move them to a folder of their own."
        )


def _first_of(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
