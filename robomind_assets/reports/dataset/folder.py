"""The folder of a report. Its parts are named after their contents, so what is there already needs no rewriting."""

import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from robomind_assets import storage
from robomind_assets.model.errors import RobomindError
from robomind_assets.storage import disk

MARKER = ".robomind-report"
PAGE = "index.html"
RECORDINGS = "episodes"
NOTES = "notes"


def default_folder(warehouse: str, dataset: str) -> Path:
    """In the warehouse if it can hold files, else here. Not in the cache: sandboxed browsers cannot read that."""
    writable = not storage.is_remote(warehouse) and os.access(warehouse, os.W_OK)
    return (Path(warehouse, "reports") if writable else Path("robomind-reports").absolute()) / dataset


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Lock a folder that is new, empty or a report already. Of two writers, one waits."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not (folder / MARKER).exists():
            raise RobomindError(f"{folder} holds files that are no report. Name a new or empty folder with --out.")
        (folder / MARKER).touch()
        with FileLock(folder / ".lock"):
            for part in (RECORDINGS, NOTES):
                (folder / part).mkdir(exist_ok=True)
            yield
    except OSError as error:
        raise RobomindError(f"The report cannot be written to {folder}: {error}. Name another with --out.") from error


def write_whole(path: Path, text: str) -> None:
    """A browser that has the page open never meets half a file."""
    with disk.written_whole(path) as partial:
        partial.write_text(text, encoding="utf-8")


def as_script(data: object) -> str:
    """Pages at file:// cannot fetch, but they can load a script that hands them data."""
    return f"deliver({json.dumps(data, separators=(',', ':'))});\n"


def keep_only(folder: Path, names: Collection[str]) -> None:
    for path in folder.iterdir():
        if path.name in names:
            continue
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
