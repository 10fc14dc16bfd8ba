"""The errors that users see: one message each, naming the cause and the remedy."""

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

MOST_NAMES_LISTED = 40


class RobomindError(Exception):
    """A problem that the user can fix. The command line prints it without a traceback."""


class BadEpisode(RobomindError):
    """One episode cannot be used. It is rejected, and the others go on."""


class UnknownLayout(BadEpisode):
    """The file may be sound, and settings could say how to read it."""


class UnreadableEpisode(BadEpisode):
    """The episode could not be read this time. It is tried again at every build, changed or not."""


def first_problem(error: ValidationError) -> str:
    """Where a document first fails its model, and how."""
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc'])) or 'the file'}: {first['msg']}"


def unknown(kind: str, name: object, known: Iterable[object], remedy: str = "") -> RobomindError:
    """The error for a name that does not exist: it offers the nearest one and lists the real ones."""
    names = [str(choice) for choice in known]
    nearest = difflib.get_close_matches(str(name), names, n=1)
    suggestion = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listed = ", ".join(names[:MOST_NAMES_LISTED]) + (", ..." if len(names) > MOST_NAMES_LISTED else "")
    return RobomindError(f"Unknown {kind} {name!r}.{suggestion} Available: {listed or 'none'}. {remedy}".rstrip())
