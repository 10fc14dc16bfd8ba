"""A comparison as a chart, and as one page that needs no other file."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

import jinja2

from robomind_assets.benchmark.compare import FEWEST_ROUNDS, GATES, METRICS, Comparison, figure
from robomind_assets.benchmark.experiment import BACKENDS, Result
from robomind_assets.model.records import Ratio
from robomind_assets.reports.templates import environment

NOT_MEASURED = {
    "Ingestion": "Building the release, and its index on first opening, come before any clock starts.",
    "The page cache": "It is not controlled. Every timed pass but the first batch reads windows that were just read, "
    "so these are not the speeds of a cold disk or a network.",
    "Policy quality": "A small ACT trains from random weights on shrunken pictures. Equal losses show that the data "
    "are equal, not that a robot would succeed.",
}


def chart(ratios: Sequence[Ratio]) -> str:
    return _templates().get_template("chart.svg").render(ratios=ratios)


def html(results: Sequence[Result], comparison: Comparison) -> str:
    first = results[0]
    return (
        _templates()
        .get_template("page.html")
        .render(
            vars(comparison),
            first=first,
            experiment=first.experiment,
            runs=len(results),
            traces={
                backend: next(result for result in results if result.backend == backend).losses for backend in BACKENDS
            },
            date=datetime.fromtimestamp(first.started, UTC).strftime("%Y-%m-%d %H:%M UTC"),
        )
    )


def _templates() -> jinja2.Environment:
    templates = environment(Path(__file__).parent / "templates")
    templates.filters |= {"figure": figure, "median": median}
    templates.globals |= {
        "BACKENDS": BACKENDS,
        "FEWEST_ROUNDS": FEWEST_ROUNDS,
        "GATES": GATES,
        "METRICS": METRICS,
        "NOT_MEASURED": NOT_MEASURED,
    }
    return templates
