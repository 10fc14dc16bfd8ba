"""Filters on the episode table, as `where=` and the curation rules write them."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from robomind_assets.errors import RobomindError, unknown
from robomind_assets.layout import Array

# An SQL condition, values by column, a function of one row, or a `pyarrow.compute.Expression`.
Where: TypeAlias = str | Mapping[str, Any] | Callable[[dict[str, Any]], object] | Any


def matching(episodes: pa.Table, where: Where) -> Array:
    """Whether each episode meets the condition. As in SQL, null is not a match."""
    if isinstance(where, Mapping):
        mask = np.ones(len(episodes), bool)
        for column, wanted in where.items():
            if column not in episodes.column_names:
                raise unknown("episode column", column, episodes.column_names)
            values = list(wanted) if isinstance(wanted, list | tuple | set | range | np.ndarray) else [wanted]
            mask &= np.array([each in values for each in episodes[column].to_pylist()], bool)
        return mask
    if callable(where):
        return np.array([bool(where(row)) for row in episodes.to_pylist()], bool)

    import polars as pl

    numbered = episodes.append_column("_position", pa.array(np.arange(len(episodes))))
    try:
        if isinstance(where, str):
            condition = pl.sql_expr(where)
            for column in set(condition.meta.root_names()).difference(episodes.column_names):
                raise unknown(
                    "episode column", column, episodes.column_names, "If it is text, put it in single quotes."
                )
            kept = pl.DataFrame(numbered).filter(condition)
        else:
            kept = numbered.filter(where)
    except (pl.exceptions.PolarsError, pa.ArrowException) as error:
        raise RobomindError(
            f"The filter {str(where)!r} fails: {str(error).splitlines()[0]}. Write a condition such as "
            f"task = 'pour' AND frame_count > 30, on these columns: {', '.join(episodes.column_names)}."
        ) from None
    return np.isin(np.arange(len(episodes)), kept["_position"].to_numpy())


def refuse_unknown_values(episodes: pa.Table, where: Where) -> None:
    """For a filter that leaves nothing: name the text that no episode has, and the nearest that one does."""
    for column, wanted in where.items() if isinstance(where, Mapping) else ():
        if isinstance(wanted, str) and wanted not in (values := episodes[column].drop_null().to_pylist()):
            raise unknown(column, wanted, dict.fromkeys(map(str, values)))
