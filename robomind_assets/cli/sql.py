"""`robomind sql`."""

from typing import TYPE_CHECKING, Annotated

import typer

from robomind_assets.cli.app import Config, Json, ReleaseName, Warehouse, app, count, load_settings, say, say_json
from robomind_assets.model.errors import RobomindError

if TYPE_CHECKING:
    import pyarrow as pa

MOST_ROWS_SHOWN = 200


@app.command()
def sql(
    words: Annotated[
        list[str], typer.Argument(metavar="[DATASET] QUERY", help="The dataset may be left out if it is the only one.")
    ],
    warehouse: Warehouse = None,
    release: ReleaseName = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Query a release's `episodes` and `frames`, as curated. No picture is read."""
    from robomind_assets import reading

    if len(words) > 2:
        raise RobomindError('Put the query in quotes: robomind sql DATASET "SELECT count(*) FROM episodes"')
    location = load_settings(config, warehouse=warehouse).warehouse
    result = reading.open(location, words[0] if len(words) == 2 else None, release).sql(words[-1])
    if json:
        say_json(_rows_without_nan(result))
    else:
        say(_as_text(result))


def _rows_without_nan(result: pa.Table) -> object:
    """JSON has no NaN or infinity, so they become null."""
    import json

    return json.loads(json.dumps(result.to_pylist(), default=str), parse_constant=lambda _: None)


def _as_text(result: pa.Table) -> str:
    rows = [result.column_names, *(list(map(_cell, row.values())) for row in result[:MOST_ROWS_SHOWN].to_pylist())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
    if (hidden := len(result) - MOST_ROWS_SHOWN) > 0:
        lines.append(f"({count(hidden, 'more row')}; --json prints them all)")
    return "\n".join(lines)


def _cell(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_cell, value))}]"
    if isinstance(value, float):
        return f"{value:.7g}"
    return "null" if value is None else " ".join(str(value).splitlines())
