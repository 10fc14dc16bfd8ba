"""A table's snapshots, tags and schemas as plain files, since pypaimon cannot open a table with a torn one."""

import json
import re
from collections.abc import Callable
from itertools import compress

from pyarrow.fs import FileSelector

from robomind_assets import storage
from robomind_assets.lake import paimon
from robomind_assets.lake.database import FORMAT_OPTION, Database
from robomind_assets.lake.paimon import Snapshot
from robomind_assets.model.records import RECORDS


class History:
    """Files are named as Paimon names them: `snapshot-7`, `tag-v2`, `schema-0`. One that is torn reads as None."""

    def __init__(self, db: Database, table: str) -> None:
        self.table, self.folder, self._catalog = table, f"{db.folder}/{table}", db.catalog
        self.record = next((record for record in RECORDS if record.table == table), None)

    def numbers(self, kind: str) -> list[int]:
        """Of the snapshots or the schemas, oldest first."""
        return sorted(int(name) for name in self._names(kind) if re.fullmatch(r"[0-9]+", name))

    def tag_names(self) -> list[str]:
        return self._names("tag")

    def being_dropped(self) -> list[str]:
        """The releases that have a `drop_marker`."""
        names = storage.children(f"{self.folder}/tag")
        return [name.removeprefix("dropping-") for name in names if name.startswith("dropping-")]

    def drop_marker(self, release: str) -> str:
        """An empty file, since a full disk has room for one and none for a commit."""
        return f"{self.folder}/tag/dropping-{release}"

    def path(self, kind: str, name: object) -> str:
        return f"{self.folder}/{kind}/{kind}-{name}"

    def snapshot(self, number: int) -> Snapshot | None:
        return _parsed(self.path("snapshot", number), paimon.parse_snapshot)

    def tag(self, name: str) -> Snapshot | None:
        return _parsed(self.path("tag", name), paimon.parse_snapshot)

    def schema_options(self, number: int) -> dict[str, str] | None:
        options: dict[str, str] | None = _parsed(self.path("schema", number), lambda text: json.loads(text)["options"])
        return options

    def hint(self, name: str) -> int | None:
        return _parsed(f"{self.folder}/snapshot/{name}", int)

    def set_hint(self, name: str, number: int) -> None:
        if self.hint(name) != number:
            self._catalog.overwrite_file(f"{self.folder}/snapshot/{name}", str(number))

    def copy(self, source: str, target: str) -> None:
        """A tag is a copy of its snapshot, so either restores the other."""
        self._catalog.overwrite_file(target, storage.read_bytes(source).decode())

    def delete(self, path: str) -> None:
        self._catalog.delete_file(path)

    def _names(self, kind: str) -> list[str]:
        names = storage.children(f"{self.folder}/{kind}")
        return [name.removeprefix(f"{kind}-") for name in names if name.startswith(f"{kind}-")]


def our_tables(db: Database) -> list[History]:
    """The tables that this program wrote. Users may keep tables of their own in a dataset's database."""
    filesystem, path = storage.filesystem(db.folder)
    entries = filesystem.get_file_info(FileSelector(path, allow_not_found=True))
    found = [History(db, name) for name in sorted(entry.base_name for entry in entries if not entry.is_file)]
    return list(compress(found, storage.overlapped(_is_ours, found, db.folder)))


def _is_ours(history: History) -> bool:
    options = history.schema_options(0)
    return history.table == "frames" or bool(history.record) if options is None else FORMAT_OPTION in options


def _parsed[T](path: str, parse: Callable[[str], T]) -> T | None:
    try:
        content = storage.read_bytes(path)
    except FileNotFoundError:
        return None
    try:
        return parse(content.decode())
    except ValueError, KeyError, TypeError, AttributeError:
        return None
