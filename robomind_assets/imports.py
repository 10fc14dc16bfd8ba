"""Importing what is optional, or heavy."""

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from robomind_assets.model.errors import RobomindError


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise RobomindError(f"This needs {error.name}, which is not installed. {how_to_install(extra)}") from error


def how_to_install(extra: str) -> str:
    return f"Run uv pip install '.[{extra}]' in a clone. The README says how to install elsewhere."


@contextmanager
def quick_imports() -> Iterator[None]:
    """For processes of our own. Modules are never garbage, yet the collector would scan them again and again."""
    gc.disable()
    # Importing never gives up the interpreter, and a thread at work would wait 5 ms for it after each system call.
    usual = sys.getswitchinterval()
    sys.setswitchinterval(2e-4)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)
        gc.freeze()
        gc.enable()
