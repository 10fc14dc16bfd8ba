"""The asset that benchmarks a release. It lies downstream of `release`, so no build or schedule runs it."""

from functools import partial
from typing import Any

import dagster as dg
from pydantic import Field

from robomind_assets.benchmark import page
from robomind_assets.benchmark.compare import COLUMNS, GATES
from robomind_assets.benchmark.report import Benchmarked, benchmark_release
from robomind_assets.defs import metadata
from robomind_assets.defs.declaration import dataset_asset
from robomind_assets.defs.resources import Robomind
from robomind_assets.execution.context import BuildContext
from robomind_assets.model.records import BenchmarkRow


class BenchmarkConfig(dg.Config):
    """What is left unset comes from the dataset's `benchmark` table in robomind.toml."""

    seed: int | None = None
    horizon: int | None = Field(None, description="Actions in a sample.")
    batch_size: int | None = None
    batches: int | None = Field(None, description="Batches that the loader is timed on.")
    validation_batches: int | None = None
    steps: int | None = Field(None, description="Training steps.")
    learning_rate: float | None = None
    model_width: int | None = None
    model_image_size: list[int] | None = Field(None, description="Height and width.")
    workers: int | None = Field(None, description="Loader processes.")
    threads: int | None = Field(None, description="Threads for the model.")
    rounds: int | None = Field(None, description="How often each back end runs.")


@dataset_asset(
    deps=["release"],
    checks={"parity": "The release and its HDF5 files give the same tensors and losses."},
    config=BenchmarkConfig,
    on_request=True,
)
def benchmark_report(context: dg.AssetExecutionContext, robomind: Robomind, config: BenchmarkConfig) -> metadata.Result:
    """One row is one paired ACT benchmark of the latest release against its HDF5 files. It takes minutes.

    It needs the `lerobot` extra. "Materialize all" leaves it out: select it alone.
    """
    benchmarked = robomind.stage(context, partial(_benchmark, config), lock=False)
    run, row, comparison = robomind.open(context), benchmarked.row, benchmarked.comparison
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
        **{f"advantage_{ratio['metric']}": ratio["median"] for ratio in row.ratios},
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


def _benchmark(config: BenchmarkConfig, build: BuildContext) -> Benchmarked:
    assignments = [f"{key}={value}" for key, value in config.model_dump(exclude_none=True).items()]
    return benchmark_release(build, build.dataset_settings.benchmark.overridden(assignments))
