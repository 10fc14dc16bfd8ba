"""Checks of the options that users pass, so that a mistyped value is an error and never another option."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from functools import wraps
from numbers import Integral, Real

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


def positive_number(option: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < np.inf:
        raise RobomindError(f"{option} is {value!r}. It must be a number above 0.")
    return float(value)


def normalization(value: object) -> str | None:
    """The method that `normalize` asks for."""
    if not isinstance(value, str):
        return "mean" if flag("normalize", value) else None
    if value not in ("mean", "quantile"):
        raise RobomindError(f'normalize is {value!r}. It must be True or False, or "mean" or "quantile".')
    return value


def naming_unknown_options[**P, T](remedy: str = "") -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Answer a mistyped keyword with the nearest real one."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        parameters = inspect.signature(function, annotation_format=Format.STRING).parameters
        known = [name for name in parameters if name != "self"]

        @wraps(function)
        def checked(*arguments: P.args, **options: P.kwargs) -> T:
            for name in options.keys() - known:
                raise unknown("option", name, known, remedy)
            return function(*arguments, **options)

        return checked

    return decorate
