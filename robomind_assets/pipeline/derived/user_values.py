"""Checking what a user's function returned. A fault is a `ValueError` that says what the function should return."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from robomind_assets.model import declarations
from robomind_assets.model.declarations import Declaration
from robomind_assets.model.layout import Array, Signal
from robomind_assets.model.records import Finding

USUAL_DTYPES = {"f": "float32", "i": "int64", "u": "int64", "b": "bool", "U": "str"}


def as_rows(returned: Any, declaration: Declaration, frame_count: int) -> Array:
    """A row for each frame, or the episode's one row."""
    values = np.asarray(returned.detach().cpu() if hasattr(returned, "detach") else returned)
    if values.dtype.kind not in USUAL_DTYPES:
        raise ValueError(f"it is {str(returned)[:60]}. Return numbers, booleans or text, in rows of one length")
    if declaration.per == "episode":
        values = values[None]
    elif not values.ndim or len(values) != frame_count:
        raise ValueError(
            f"its shape is {values.shape}, for {frame_count} frames. Return a row for each frame, "
            'or declare per="episode"'
        )
    if not values.size:
        raise ValueError("it is empty")
    return values


def dtype_for(rows: Array, declaration: Declaration) -> str:
    return declaration.dtype or USUAL_DTYPES[rows.dtype.kind]


def conformed(rows: Array, signal: Signal) -> Array:
    """In the column's type. Only the precision of floats may be lost."""
    if rows.shape[1:] != signal.shape:
        raise ValueError(f"its values have shape {rows.shape[1:]}, where other episodes' have {signal.shape}")
    is_text, is_float = signal.dtype == "str", signal.dtype.startswith("float")
    if (rows.dtype.kind == "U") != is_text:
        raise ValueError(f"its values are {USUAL_DTYPES[rows.dtype.kind]}, and the column's are {signal.dtype}")
    with np.errstate(over="ignore", invalid="ignore"):
        cast = rows.astype(signal.dtype)
    if is_float and not np.isfinite(cast).all():
        place = tuple(np.argwhere(~np.isfinite(cast))[0])
        frame = "" if signal.per_episode else f" at frame {place[0]}"
        raise ValueError(f"it holds {rows[place]}{frame}, and training needs a finite {signal.dtype}")
    if not is_float and not np.array_equal(cast, rows):
        raise ValueError(f'its values do not fit the column\'s type, {signal.dtype}. Declare dtype="float32"')
    return cast


def as_findings(returned: Any, kind: str, frame_count: int) -> list[Finding]:
    several = isinstance(returned, Iterable) and not isinstance(returned, str)
    return [_finding(item, kind, frame_count) for item in (returned if several else [returned]) if item is not None]


def _finding(item: object, kind: str, frame_count: int) -> Finding:
    if isinstance(item, str):
        item = declarations.Finding(item)
    if not isinstance(item, declarations.Finding):
        raise ValueError(f"it is {str(item)[:60]}. Return a message or an rm.Finding for a fault, and else None")
    start, end = int(item.start_frame), frame_count - 1 if item.end_frame is None else int(item.end_frame)
    if not 0 <= start <= end < frame_count:
        raise ValueError(f"a finding is at frames {start} to {end}, and the episode has 0 to {frame_count - 1}")
    if not (0 <= item.severity <= 1 and math.isfinite(item.value)):
        raise ValueError("a finding's severity must be from 0 to 1, and its value finite")
    return Finding(
        kind=kind,
        stream=None,
        start_frame=start,
        end_frame=end,
        value=float(item.value),
        severity=float(item.severity),
        message=str(item.message),
    )
