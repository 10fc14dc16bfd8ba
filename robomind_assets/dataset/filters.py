"""Filters on the episode table, as `where=` and the curation rules write them."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from robomind_assets.dataset.sql_checks import refuse_misleading_sql
from robomind_assets.model.errors import RobomindError, unknown
from robomind_assets.model.layout import Array

if TYPE_CHECKING:
    import polars as pl

# An SQL condition, values by column, a function of one row, or a `pyarrow.compute.Expression`.
type Where = str | Mapping[str, Any] | Callable[[dict[str, Any]], object] | Any


def matching(episodes: pa.Table, where: Where) -> Array:
    """Whether each episode meets the condition. As in SQL, null is not a match."""
    if isinstance(where, Mapping):
        mask = np.ones(len(episodes), bool)
        for column, wanted in where.items():
            if column not in episodes.column_names:
                raise unknown("episode column", column, episodes.column_names)
            values = _values(wanted)
            mask &= np.array([value in values for value in episodes[column].to_pylist()], bool)
        return mask
    if callable(where):
        return np.array([bool(where(row)) for row in episodes.to_pylist()], bool)

    import polars as pl

    numbered = episodes.append_column("_position", pa.array(np.arange(len(episodes))))
    try:
        if isinstance(where, str):
            refuse_misleading_sql(where, episodes.schema)
            condition = pl.sql_expr(where)
            # Polars takes a stray last word for a name to give the result, but not within brackets.
            pl.sql_expr(f"({where}\n)")
            for column in set(condition.meta.root_names()).difference(episodes.column_names):
                raise unknown(
                    "episode column", column, episodes.column_names, "If it is text, put it in single quotes."
                )
            kept = _filtered(pl.DataFrame(numbered), condition)
        else:
            kept = numbered.filter(where)
    except (pl.exceptions.PolarsError, pa.ArrowException) as error:
        raise RobomindError(
            f"The filter {str(where)!r} fails: {str(error).splitlines()[0]}. Write a condition such as "
            f"task = 'pour' AND frame_count > 30, on these columns: {', '.join(episodes.column_names)}."
        ) from None
    return np.isin(np.arange(len(episodes)), kept["_position"].to_numpy())


def _filtered(episodes: pl.DataFrame, condition: pl.Expr) -> pl.DataFrame:
    """A user's column in which no episode has a value has no type, and takes whichever the condition needs."""
    import polars as pl

    blank = [name for name in dict.fromkeys(condition.meta.root_names()) if episodes.schema[name] == pl.Null]
    for types in product((pl.String, pl.Float64, pl.Boolean), repeat=len(blank)) if blank else ():
        with suppress(pl.exceptions.PolarsError):
            return episodes.cast(dict(zip(blank, types, strict=True))).filter(condition)
    return episodes.filter(condition)


def _values(wanted: Any) -> list[Any]:
    """The values that a dict allows in one column: one, or any collection of them."""
    if isinstance(wanted, pa.Array | pa.ChunkedArray):
        wanted = wanted.to_pylist()
    elif hasattr(wanted, "tolist"):
        wanted = wanted.tolist()
    return list(wanted) if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]


def refuse_unknown_values(episodes: pa.Table, where: Where) -> None:
    """For a filter that leaves nothing: name the text that no episode has, and the nearest that one does."""
    for column, wanted in where.items() if isinstance(where, Mapping) else ():
        if isinstance(wanted, str) and wanted not in (values := episodes[column].drop_null().to_pylist()):
            raise unknown(column, wanted, dict.fromkeys(map(str, values)))
