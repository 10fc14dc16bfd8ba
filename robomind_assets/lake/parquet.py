"""Reading our tables' Parquet files."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from robomind_assets import storage
from robomind_assets.media.clips import REPAIR
from robomind_assets.model.errors import RobomindError
from robomind_assets.storage.outages import raise_if_outage


class DamagedFile(RobomindError):
    """A data file is missing or altered."""

    def __str__(self) -> str:
        return f"{self.args[0]} {REPAIR}"


@contextmanager
def naming_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, pa.ArrowException) as error:
        raise_if_outage(error)
        raise DamagedFile(f"{path} does not read back ({str(error).strip()}).") from error


def read_parquet(path: str, names: list[str] | None = None) -> pa.Table:
    """Unlike pypaimon's reader, this checks each page's CRC, and keeps nothing of the file in memory afterwards.

    It also takes a tenth of the time for a small file.
    """
    with naming_damage(path), storage.open_file(path) as opened:
        file = pq.ParquetFile(opened, page_checksum_verification=True, pre_buffer=storage.is_remote(path))
        return file.read(names, use_threads=False)
