"""What every section of `robomind.toml` has in common."""

import difflib
import re
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

ONE_OR_MORE = BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)
type Strings = Annotated[tuple[str, ...], ONE_OR_MORE]


def parse_size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"\s*(\d+)\s*[xX\u00d7]\s*(\d+)\s*", value)):
        raise ValueError('write a size as "HEIGHTxWIDTH", such as "224x224"')
    return int(match[1]), int(match[2])


type Side = Annotated[int, Field(ge=1, le=8192)]
type Size = Annotated[tuple[Side, Side], BeforeValidator(parse_size)]


def one_of(kind: str, name: str, known: Collection[str]) -> str:
    if name not in known:
        nearest = difflib.get_close_matches(name.lower(), known, n=1)
        remedy = f"did you mean {nearest[0]!r}?" if nearest else f"the {kind}s are {', '.join(known)}"
        raise ValueError(f"unknown {kind} {name!r}; {remedy}")
    return name


class UnknownKey(ValueError):
    def __init__(self, message: str, key: str) -> None:
        super().__init__(message)
        self.key = key


class Section(BaseModel):
    """A table of settings that refuses a key it does not know, naming the nearest right one."""

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: Any) -> Any:
        for key in table if isinstance(table, dict) else ():
            try:
                one_of("key", key, cls.model_fields)
            except ValueError as error:
                raise UnknownKey(str(error), key) from None
        return table
