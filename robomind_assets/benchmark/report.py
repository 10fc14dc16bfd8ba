"""The whole benchmark for a dataset's latest release: alternating rounds, a row in its table and a page."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from robomind_assets.benchmark import page
from robomind_assets.benchmark.compare import Comparison, compare
from robomind_assets.benchmark.experiment import BACKENDS, Result
from robomind_assets.benchmark.laboratory import open_laboratory
from robomind_assets.records import BenchmarkRow
from robomind_assets.reports.dataset.folder import default_folder, write_whole
from robomind_assets.stages.run import Run


@dataclass(frozen=True)
class Benchmarked:
    row: BenchmarkRow
    comparison: Comparison
    page: Path


def benchmark_release(run: Run) -> Benchmarked:
    config, results = run.dataset.benchmark, []
    with open_laboratory() as laboratory:
        run.progress.note("Preparing the experiment")
        experiment = laboratory.prepare(run.settings.warehouse, run.db.dataset, config)
        for number in range(config.rounds):
            # Neither back end always goes first.
            for backend in sorted(BACKENDS, reverse=number % 2 == 1):
                run.progress.note(f"Round {number + 1} of {config.rounds}: {BACKENDS[backend]}")
                results.append(laboratory.run(experiment, backend))
    return record(run, results)


def record(run: Run, results: Sequence[Result]) -> Benchmarked:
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
    with run.writing():
        run.db.replace(BenchmarkRow, [*run.db.rows(BenchmarkRow), row])
    folder = default_folder(run.settings.warehouse, run.db.dataset)
    folder.parent.mkdir(exist_ok=True)
    path = folder.with_suffix(".benchmark.html")
    write_whole(path, page.html(results, comparison))
    return Benchmarked(row, comparison, path)
