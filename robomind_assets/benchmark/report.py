"""The whole benchmark for a dataset's latest release: alternating rounds, a row in its table and a page."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from robomind_assets.benchmark import page
from robomind_assets.benchmark.compare import Comparison, compare
from robomind_assets.benchmark.experiment import BACKENDS, Result
from robomind_assets.benchmark.isolated_runner import open_runner
from robomind_assets.execution.context import BuildContext
from robomind_assets.model.records import BenchmarkRow
from robomind_assets.reports.dataset.folder import default_folder, write_whole
from robomind_assets.settings.benchmark import Benchmark


@dataclass(frozen=True)
class Benchmarked:
    row: BenchmarkRow
    comparison: Comparison
    page: Path


def benchmark_release(build: BuildContext, config: Benchmark) -> Benchmarked:
    results = []
    with open_runner() as runner:
        build.progress.note("Preparing the experiment")
        experiment = runner.prepare(build.settings.warehouse, build.db.dataset, config)
        for number in range(config.rounds):
            # Neither back end always goes first.
            for backend in sorted(BACKENDS, reverse=number % 2 == 1):
                build.progress.note(f"Round {number + 1} of {config.rounds}: {BACKENDS[backend]}")
                results.append(runner.run(experiment, backend))
    return record(build, results)


def record(build: BuildContext, results: Sequence[Result]) -> Benchmarked:
    comparison, first = compare(results), results[0]
    row = BenchmarkRow(
        created_at=datetime.now(UTC).isoformat(timespec="seconds"),
        release=first.experiment.release,
        experiment=first.experiment.name,
        config=first.experiment.config.model_dump_json(),
        environment=json.dumps(first.environment),
        parity=not comparison.differences,
        differences=[f"{gate}: {difference}" for gate, difference in comparison.differences.items()],
        losses=first.losses,
        validation_loss=first.validation_loss,
        ratios=comparison.ratios,
    )
    with build.writing():
        build.db.replace(BenchmarkRow, [*build.db.rows(BenchmarkRow), row])
    folder = default_folder(build.settings.warehouse, build.db.dataset)
    folder.parent.mkdir(exist_ok=True)
    path = folder.with_suffix(".benchmark.html")
    write_whole(path, page.html(results, comparison))
    return Benchmarked(row, comparison, path)
