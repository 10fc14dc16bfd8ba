"""Names for pypaimon's classes, since it ships no type information."""

from typing import Any, TypeAlias

Table: TypeAlias = Any
Snapshot: TypeAlias = Any
DataFile: TypeAlias = Any
CommitMessage: TypeAlias = Any
