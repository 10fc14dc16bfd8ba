"""Checks of the options that users pass, so that a mistyped value is an error and never another option."""

from numbers import Integral

import numpy as np

from robomind_assets.model.errors import RobomindError, unknown


def flag(option: str, value: object) -> bool:
    """Python would take any text, even "false", for true."""
    if value is not None and not (isinstance(value, Integral | np.bool_) and value in (0, 1)):
        raise RobomindError(f"{option} is {value!r}. It must be True or False.")
    return bool(value)


def one_of(option: str, value: str, allowed: tuple[str, ...]) -> str:
    if value not in allowed:
        raise unknown(option, value, allowed)
    return value


def whole_number(option: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise RobomindError(f"{option} is {value!r}. It must be a whole number from {least} up.")
    return int(value)
