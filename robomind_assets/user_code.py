"""Importing and calling users' functions and formats. Callers pass only a folder that `Settings.code_folder` gave."""

import importlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from robomind_assets.media.clips import DamagedPicture
from robomind_assets.model.declarations import DeclaredFunction
from robomind_assets.model.errors import RobomindError, unknown
from robomind_assets.model.layout import digest

PACKAGE = Path(__file__).parent


@dataclass
class _Imported:
    """The modules that this process has imported from the folder of a robomind.toml, with their files' content."""

    folder: str | None = None
    added_to_path: bool = False
    modules: set[str] = field(default_factory=set)
    sources: dict[Path, bytes] = field(default_factory=dict)

    def forget_unless_current(self, folder: str) -> None:
        """Workers and notebooks outlive a build, and must not run a function as it was before an edit."""
        unchanged = all(file.is_file() and file.read_bytes() == source for file, source in self.sources.items())
        if unchanged and folder == self.folder:
            return
        for name in self.modules:
            sys.modules.pop(name, None)
        if self.added_to_path and self.folder in sys.path:
            sys.path.remove(self.folder)
        self.folder, self.added_to_path, self.modules, self.sources = folder, folder not in sys.path, set(), {}

    def remember(self, names: set[str], folder: str) -> None:
        for name in names:
            module, root = vars(sys.modules[name]), Path(folder, name.partition(".")[0])
            # A package with no __init__.py has only its folder.
            place = Path(module.get("__file__") or next(iter(module.get("__path__", ())), ""))
            if root != PACKAGE and root in (place.parent / place.stem, *place.parents):
                self.modules.add(name)
                self.sources |= {place: place.read_bytes()} if place.is_file() else {}


_imported = _Imported()


def import_module(reference: str, folder: str) -> ModuleType:
    """The module of "module:name". It is in `folder`, or else installed."""
    module_name = reference.partition(":")[0]
    _imported.forget_unless_current(folder)
    if folder not in sys.path:
        sys.path.append(folder)  # For what the function imports when it runs. Last, so that it hides no library.
    if module_name not in sys.modules:
        importlib.invalidate_caches()
    # Python takes its compiled copy for current if an edit keeps the file's length and falls in the same second.
    before, usual, sys.dont_write_bytecode = set(sys.modules), sys.dont_write_bytecode, True
    sys.path.insert(0, folder)
    try:
        with blamed(f"{reference} cannot be imported. Its module must be installed, or be in {folder}."):
            return importlib.import_module(module_name)
    finally:
        sys.path.remove(folder)
        sys.dont_write_bytecode = usual
        _imported.remember({new for new in set(sys.modules) - before if sys.modules[new]}, folder)


def load(reference: str, folder: str) -> DeclaredFunction:
    """The function that "module:name" stands for."""
    module, name = import_module(reference, folder), reference.partition(":")[2]
    if not hasattr(module, name):
        declared = [key for key, value in vars(module).items() if isinstance(value, DeclaredFunction)]
        raise unknown(f"function of {module.__name__}", name, declared)
    if not isinstance(function := getattr(module, name), DeclaredFunction):
        raise RobomindError(f"{reference} is not declared. Put @rm.column(...) or @rm.check(...) above it.")
    return function


def source_files(reference: str, folder: str) -> list[str]:
    """The module or package in `folder` that "module:name" begins with. Nothing is imported."""
    root = Path(folder, reference.partition(":")[0].partition(".")[0])
    return [str(file) for file in (root.with_suffix(".py"), *root.rglob("*.py"))]


def source_version() -> str:
    """Of the modules loaded from the folder so far."""
    return digest(sorted(_imported.sources.items()))


@contextmanager
def blamed(what: str) -> Iterator[None]:
    """An error in users' code becomes a message with its traceback, less our frames, that survives a pickle."""
    try:
        yield
    except DamagedPicture:
        raise
    except (Exception, SystemExit) as error:
        raise RobomindError(f"{what}\n{own_traceback(error)}") from None


def own_traceback(error: BaseException) -> str:
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [frame for frame in shown.stack if not _is_plumbing(frame.filename)]
    return "".join(shown.format()).rstrip()


def _is_plumbing(file: str) -> bool:
    return file.startswith("<frozen ") or file == importlib.__file__ or Path(file).is_relative_to(PACKAGE)
