"""What a timing depends on beside the experiment."""

import os
import platform
import re
import subprocess
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import h5py
import loky
import torch

PACKAGES = (
    "robomind-assets",
    "h5py",
    "lerobot",
    "numpy",
    "opencv-python-headless",
    "pyarrow",
    "pypaimon",
    "simplejpeg",
    "torch",
    "torchvision",
)
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def describe() -> dict[str, str]:
    return {
        "cpu": _processor(),
        "cpu_count": str(loky.cpu_count()),
        "system": platform.platform(),
        "python": platform.python_version(),
        "revision": revision(),
        "torch_threads": str(torch.get_num_threads()),
        **{name: os.environ.get(name, "unset") for name in THREAD_VARIABLES},
        **{name: distribution.version for name in PACKAGES for distribution in distributions(name=name)},
        "libhdf5": h5py.version.hdf5_version,
    }


@cache
def revision(checkout: Path = Path(__file__).parents[2]) -> str:
    """The commit of this source. An installed copy has none, even in a virtual environment inside some repository."""
    if not (checkout / ".git").exists():
        return "UNKNOWN"
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except OSError, subprocess.CalledProcessError:
        return "UNKNOWN"


def _processor() -> str:
    """On Linux, `platform` knows only the architecture."""
    facts = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else None
    return named[1] if named else platform.processor() or platform.machine()
