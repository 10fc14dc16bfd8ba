"""What the Dagster UI shows of a table, a list of episodes or a picture."""

import base64
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import dagster as dg

from robomind_assets.execution.context import BuildContext
from robomind_assets.model.layout import digest

# Dagster takes the bare class as the return type of an asset with checks, but not a subscripted one.
if TYPE_CHECKING:
    type Result = dg.MaterializeResult[None]
else:
    Result = dg.MaterializeResult

MOST_ROWS_SHOWN = 200
LINEAGE = "dagster/column_lineage"
NO_REJECTIONS = {"no_rejections": "No episode was rejected. Any that were are listed with their causes."}


def materialized(
    run: BuildContext,
    table: str,
    rows: int,
    checks: Sequence[dg.AssetCheckResult] = (),
    version: str | None = None,
    **metadata: Any,
) -> Result:
    """The result of an asset that keeps a table. Unless given, its data version changes when the table does."""
    snapshot, handle = run.db.snapshot(table), run.db.table(table)
    fields = handle.fields if handle else []
    columns = [dg.TableColumn(field.name, str(field.type), field.description) for field in fields]
    standard: dict[str, Any] = {
        "dagster/row_count": rows,
        "dagster/table_name": f"{run.db.dataset}.{table}",
        "dagster/uri": f"{run.db.folder}/{table}",
        "dagster/column_schema": dg.TableSchema(columns),
        "snapshot_id": snapshot and snapshot.id,
    }
    data_version = dg.DataVersion(version or digest(snapshot and snapshot.delta_manifest_list))
    return dg.MaterializeResult(metadata=standard | metadata, data_version=data_version, check_results=checks)


def lineage(sources: Mapping[str, Iterable[tuple[str, str]]]) -> dict[str, Any]:
    """Column lineage from (asset, column) pairs by column."""
    deps = {
        column: [dg.TableColumnDep(dg.AssetKey(asset), name) for asset, name in dict.fromkeys(origins)]
        for column, origins in sources.items()
    }
    return {LINEAGE: dg.TableColumnLineage(deps)}


def under_prefix(result: Result, prefix: Sequence[str]) -> Result:
    """Assets name each other in their lineage without the key prefix."""
    shown = result.metadata or {}
    if not prefix or not isinstance(plain := shown.get(LINEAGE), dg.TableColumnLineage):
        return result
    deps = {
        column: [dg.TableColumnDep(origin.asset_key.with_prefix(prefix), origin.column_name) for origin in origins]
        for column, origins in plain.deps_by_column.items()
    }
    return result._replace(metadata={**shown, LINEAGE: dg.TableColumnLineage(deps)})


def warning(name: str, what: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> dg.AssetCheckResult:
    """A check that passes when there are no rows, and otherwise lists them without stopping the run."""
    return dg.AssetCheckResult(
        check_name=name,
        passed=not rows,
        severity=dg.AssetCheckSeverity.WARN,
        description=f"{what.capitalize()}: {len(rows):,}",
        metadata={"count": len(rows)} | ({what: table(header, rows)} if rows else {}),
    )


def no_rejections(rejected: Mapping[str, str]) -> dg.AssetCheckResult:
    return warning("no_rejections", "rejected episodes", ("Episode", "Reason"), list(rejected.items()))


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> dg.MarkdownMetadataValue:
    lines = [header, ["---"] * len(header), *(map(_as_text, row) for row in rows[:MOST_ROWS_SHOWN])]
    more = f"\n\nand {len(rows) - MOST_ROWS_SHOWN:,} more" if len(rows) > MOST_ROWS_SHOWN else ""
    return dg.MetadataValue.md("\n".join(f"| {' | '.join(line)} |" for line in lines) + more)


def picture(data: bytes, media_type: str = "image/jpeg") -> dg.MarkdownMetadataValue:
    return dg.MetadataValue.md(f"![](data:{media_type};base64,{base64.b64encode(data).decode()})")


def _as_text(value: object) -> str:
    """Paths and reasons hold users' text, which must not turn into Markdown."""
    return re.sub(r"([\\`*_\[\]<>|&~!:$])", r"\\\1", " ".join(str(value).split()))
