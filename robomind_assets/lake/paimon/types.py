"""What we use of pypaimon's metadata objects, which ship without type information."""

from typing import NamedTuple, Protocol


class Snapshot(Protocol):
    """One commit of a table. A tag is a copy of one."""

    id: int
    schema_id: int
    next_row_id: int | None
    properties: dict[str, str] | None
    base_manifest_list: str
    # Has a random name, and so tells this commit from any other of the same id.
    delta_manifest_list: str
    changelog_manifest_list: str | None
    index_manifest: str | None


class DataFile(Protocol):
    """Some columns of one range of rows. A staged file of new rows has None for `first_row_id`."""

    file_name: str
    file_path: str
    file_size: int
    first_row_id: int
    row_count: int
    max_sequence_number: int
    write_cols: list[str]


class CommitMessage(Protocol):
    """Files that are written and not yet committed."""

    new_files: list[DataFile]
    check_from_snapshot: int | None


class Field(NamedTuple):
    """`type` is as Paimon spells it."""

    name: str
    type: str
    description: str | None
