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
        kept = pl.DataFrame(numbered).filter(pl.sql_expr(where)) if isinstance(where, str) else numbered.filter(where)
    except (pl.exceptions.PolarsError, pa.ArrowException) as error:
        raise RobomindError(
            f"The filter {str(where)!r} fails: {str(error).splitlines()[0]}. Put text in single quotes. "
            f"The columns are {', '.join(episodes.column_names)}."
        ) from None
    return np.isin(np.arange(len(episodes)), kept["_position"].to_numpy())
