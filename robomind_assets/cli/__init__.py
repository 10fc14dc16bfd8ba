"""The `robomind` command: arguments in, one call, a printed result."""

import importlib
import io
import os
import sys

from robomind_assets.cli.app import app, say
from robomind_assets.execution.engines import SYSTEM_ALLOCATOR
from robomind_assets.model.errors import RobomindError

# Each module adds its commands to `app`, in the order of the help text.
for _commands in (
    "demo",
    "build",
    "ui",
    "status",
    "sql",
    "inspect",
    "report",
    "lerobot",
    "copy",
    "benchmark",
    "maintenance",
):
    importlib.import_module(f"{__name__}.{_commands}")


def main() -> None:
    os.environ.update(SYSTEM_ALLOCATOR)  # For the workers that are forked. Arrow reads it when it is imported.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Keys may hold any script, and the terminal may not.
    try:
        app(prog_name="robomind")
    except (RobomindError, OSError) as error:
        say(f"Error: {error}", err=True)
        sys.exit(1)
