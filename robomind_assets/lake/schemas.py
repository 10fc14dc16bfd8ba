"""Arrow schemas of the record tables, derived from the classes in `records`."""

import typing
from dataclasses import fields
from types import NoneType, UnionType
from typing import Annotated, Any

import pyarrow as pa

from robomind_assets.records import Record

SCALARS = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


def schema_of(record: type[Record]) -> pa.Schema:
    hints = typing.get_type_hints(record, include_extras=True)
    return pa.schema(_field(each.name, hints[each.name]) for each in fields(typing.cast(Any, record)))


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
        return pa.struct((name, _type(each)) for name, each in typing.get_type_hints(hint).items())
    return SCALARS[hint]
