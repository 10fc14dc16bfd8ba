"""Turning whatever goes wrong while a source is read into the rejection of one episode."""

from collections.abc import Iterator
from contextlib import contextmanager

from robomind_assets.formats.base import refuse_unreadable
from robomind_assets.model.errors import BadEpisode, RobomindError, UnreadableEpisode

COPY_AGAIN = "Copy it again; if the original is the same, remove it."


@contextmanager
def blaming_source() -> Iterator[None]:
    """Readers of other projects, and of users, raise errors of any type for a damaged file."""
    try:
        yield
    except RobomindError:
        raise
    except MemoryError as error:
        raise UnreadableEpisode("Reading the source ran out of memory. Build with fewer --workers.") from error
    except Exception as error:
        refuse_unreadable("The source", error)
        cause = f"{type(error).__name__}: {str(error)[:300].rstrip('.')}"
        raise BadEpisode(f"The source is damaged ({cause}). {COPY_AGAIN}") from error
