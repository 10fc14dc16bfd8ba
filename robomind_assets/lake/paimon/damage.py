"""pypaimon's errors for a table's damaged metadata, as ours, which name the place and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager
from json import JSONDecodeError

from robomind_assets.model.errors import RobomindError
from robomind_assets.storage.outages import raise_if_outage

RESTORE = "Restore it from a backup. `robomind verify` names the releases that need it."


class DamagedTable(RobomindError):
    """A file that a table needs is missing or altered."""


class TornTable(DamagedTable):
    """A snapshot, schema or tag is cut short, which `recovery.repair` is for."""

    def __str__(self) -> str:
        return f"{self.args[0]}, as after a copy that was cut short. Run `robomind gc` to repair it."


@contextmanager
def naming_torn(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:
        cause: BaseException = error
        while cause.__cause__:  # pypaimon wraps the decoder's error for a schema three times.
            cause = cause.__cause__
        if not isinstance(cause, JSONDecodeError | UnicodeDecodeError):
            raise
        raise TornTable(f"{what} is torn") from None


@contextmanager
def naming_damaged_manifests(table_path: str) -> Iterator[None]:
    try:
        yield
    except RobomindError, PermissionError, MemoryError:
        raise
    except Exception as error:  # A damaged manifest fails in any way that its decoder can.
        raise_if_outage(error)
        raise DamagedTable(f"{table_path}/manifest does not read back ({error}). {RESTORE}") from error
