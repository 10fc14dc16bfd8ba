"""What the benchmark scripts share: a page cache in a known state, timed commands and a table.

The inputs are read into the page cache before each timed step. With PAGE_CACHE=cold they are dropped from it instead.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

ROBOMIND = (sys.executable, "-m", "robomind_assets")
if (PAGE_CACHE := os.environ.get("PAGE_CACHE", "warm")) not in ("warm", "cold"):
    raise SystemExit(f"PAGE_CACHE is {PAGE_CACHE!r}. Set it to warm or cold.")
COLD = PAGE_CACHE == "cold"


class Cost(NamedTuple):
    seconds: float
    peak_megabytes: float
    output: str


def set_page_cache(folder: Path) -> None:
    """Only for this folder's files. Pages that a process has mapped stay, and so may those in a host's own cache."""
    buffer = bytearray(2**24)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb", buffering=0) as file:
            if COLD:
                os.fsync(file.fileno())  # The kernel drops only pages that are written.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                while file.readinto(buffer):
                    pass


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def run(*command: object, **environment: object) -> Cost:
    """Run a command to its end. The peak is that of its largest process."""
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    started = time.perf_counter()
    process = subprocess.Popen(
        [str(word) for word in command], env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    output = process.stdout.read() if process.stdout else ""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{command} failed:\n{output}")
    return Cost(time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6, output)


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f}-{max(values):.1f})"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
