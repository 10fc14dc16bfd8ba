"""Arrow schemas of the record tables, derived from the classes in `records`."""

import typing
from dataclasses import MISSING, fields
from types import NoneType, UnionType
from typing import Annotated, Any

import pyarrow as pa

from robomind_assets.model.records import Record

SCALARS = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_schemas: dict[type[Record], pa.Schema] = {}


def schema_of(record: type[Record]) -> pa.Schema:
    if record not in _schemas:
        hints = typing.get_type_hints(record, include_extras=True)
        _schemas[record] = pa.schema(
            _field(field.name, hints[field.name]) for field in fields(typing.cast(Any, record))
        )
    return _schemas[record]


def records_in[R: Record](table: pa.Table, record: type[R]) -> list[R]:
    """The rows of a table that has the record's schema."""
    return [record(**row) for row in table.to_pylist()]


def defaults_of(record: type[Record]) -> dict[str, Any]:
    own = fields(typing.cast(Any, record))
    made = {
        declared.name: declared.default if declared.default_factory is MISSING else declared.default_factory()
        for declared in own
    }
    return {name: value for name, value in made.items() if value is not MISSING}


def conformed(stored: pa.Table, record: type[Record]) -> pa.Table:
    """Stored rows in the record's present schema. A field that was added after they were written has its default."""
    schema, defaults, columns = schema_of(record), defaults_of(record), []
    for field in schema:
        known = field.name in stored.column_names
        column = stored[field.name].cast(field.type) if known else pa.nulls(len(stored), field.type)
        if column.null_count and defaults.get(field.name) is not None:
            column = column.fill_null(pa.scalar(defaults[field.name], field.type))
        columns.append(column)
    return pa.table(columns, schema=schema)


def _field(name: str, hint: Any) -> pa.Field:
    if typing.get_origin(hint) is Annotated:
        hint, comment = typing.get_args(hint)
        return pa.field(name, _type(hint), metadata={"description": comment})
    return pa.field(name, _type(hint))


def _type(hint: Any) -> pa.DataType:
    if isinstance(hint, UnionType):
        (hint,) = set(typing.get_args(hint)) - {NoneType}
    if typing.get_origin(hint) is list:
        return pa.list_(_type(typing.get_args(hint)[0]))
    if typing.is_typeddict(hint):
        return pa.struct((name, _type(member)) for name, member in typing.get_type_hints(hint).items())
    return SCALARS[hint]
