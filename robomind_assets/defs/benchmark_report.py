"""The asset that benchmarks a release. It lies downstream of `release`, so no build or schedule runs it."""

from typing import Any

import dagster as dg

from robomind_assets.benchmark import page
from robomind_assets.benchmark.compare import COLUMNS, GATES
from robomind_assets.benchmark.report import benchmark_release
from robomind_assets.defs import metadata
from robomind_assets.defs.partitions import dataset_asset
from robomind_assets.defs.resources import Robomind
from robomind_assets.model.records import BenchmarkRow


@dataset_asset(deps=["release"], checks=["parity"])
def benchmark_report(context: dg.AssetExecutionContext, robomind: Robomind) -> metadata.Result:
    """One row is one paired ACT benchmark of the latest release against its HDF5 files. It takes minutes."""
    benchmarked = robomind.stage(context, benchmark_release, lock=False)
    run, row, comparison = robomind.run(context), benchmarked.row, benchmarked.comparison
    verdicts = [(gate, comparison.differences.get(gate, "same")) for gate in GATES]
    parity = dg.AssetCheckResult(
        check_name="parity",
        passed=row.parity,
        description="Both back ends gave the same tensors and losses" if row.parity else comparison.refusal,
        metadata={"gates": metadata.table(("Gate", "Verdict"), verdicts)},
    )
    speeds: dict[str, Any] = {
        "chart": metadata.picture(page.chart(row.ratios).encode(), "image/svg+xml"),
        "ratios": metadata.table(COLUMNS, comparison.rows),
        # Numbers are plotted from one materialization to the next.
        **{f"advantage_{each['metric']}": each["median"] for each in row.ratios},
    }
    return metadata.materialized(
        run,
        BenchmarkRow.table,
        len(run.db.rows(BenchmarkRow)),
        [parity],
        release=row.release,
        page=dg.MetadataValue.path(benchmarked.page),
        not_measured=metadata.table(("Not measured", "Why"), list(page.NOT_MEASURED.items())),
        **(speeds if row.ratios else {}),
    )
