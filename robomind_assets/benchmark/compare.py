"""Judging results: parity first, and ratios only once it holds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

from robomind_assets.benchmark.experiment import BACKENDS, Experiment, Result
from robomind_assets.model.errors import RobomindError
from robomind_assets.model.records import Ratio

FEWEST_ROUNDS = 3
COLUMNS = ("Metric", *BACKENDS.values(), "Paimon's advantage", "Range")

GATES = {
    "experiment": "Settings, release and episodes",
    "source": "Size and time of every HDF5 file",
    "snapshot": "The release's Paimon snapshots",
    "normalisation": "Train mean and deviation",
    "window sequence": "Episode and frame of every window, in order",
    "environment": "CPU, threads, versions and revision",
    "tensors": "A hash of every tensor of every window",
    "losses": "Every step's loss, and the validation loss",
}


class Metric(NamedTuple):
    label: str
    unit: str
    more_is_better: bool


METRICS = {
    "fetch_per_cpu_second": Metric("Fetch, per CPU second", "windows/s", True),
    "fetch_per_second": Metric("Fetch, by the clock", "windows/s", True),
    "loader_per_second": Metric("DataLoader, no workers", "windows/s", True),
    "workers_per_second": Metric("DataLoader, with workers", "windows/s", True),
    "first_batch_seconds": Metric("Time to first batch", "s", False),
    "step_seconds": Metric("Training step", "s", False),
    "peak_rss_megabytes": Metric("Peak RSS while loading", "MB", False),
    "allocated_megabytes": Metric("Peak Python allocations", "MB", False),
}


@dataclass(frozen=True)
class Comparison:
    """`differences` is keyed by gate. There are no ratios if it has any, or if the rounds do not allow them."""

    differences: dict[str, str]
    ratios: list[Ratio]

    @property
    def rows(self) -> list[tuple[str, ...]]:
        """The ratios as text, under `COLUMNS`."""
        return [
            (
                f"{METRICS[ratio['metric']].label} ({METRICS[ratio['metric']].unit})",
                figure(median(ratio["hdf5"])),
                figure(median(ratio["paimon"])),
                f"{ratio['median']:.2f}x",
                f"{ratio['lowest']:.2f} to {ratio['highest']:.2f}",
            )
            for ratio in self.ratios
        ]

    @property
    def refusal(self) -> str:
        listed = "".join(f"\n  {gate}: {difference}" for gate, difference in self.differences.items())
        return f"The runs do not agree, so their speeds are not compared.{listed}"


def compare(results: Sequence[Result]) -> Comparison:
    if missing := BACKENDS.keys() - {result.backend for result in results}:
        raise RobomindError(f"There is no {min(missing)} result. Run `robomind benchmark run {min(missing)}`.")
    results = sorted(results, key=lambda result: result.started)
    planned = _planned(results[0].experiment)
    expected = _facts(results[0]) | planned
    differences: dict[str, str] = {}
    for number, result in enumerate(results, 1):
        for gate, found in _facts(result).items():
            if gate not in differences and (first := next(_differences(expected[gate], found), None)):
                path, theirs, ours = first
                origin = "the experiment" if gate in planned else f"run 1 ({results[0].backend})"
                where = " / ".join(map(str, path))
                differences[gate] = f"{where} is {ours} in run {number} ({result.backend}), {theirs} in {origin}"
    if differences:
        return Comparison({gate: differences[gate] for gate in GATES if gate in differences}, [])
    return Comparison({}, [_ratio(name, results) for name in METRICS] if _alternate(results) else [])


def spread(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float, float]:
    """The median, lowest and highest of each round's own ratio, so that a machine's drift cancels."""
    ratios = [above / below for above, below in zip(ours, theirs, strict=True)]
    return median(ratios), min(ratios), max(ratios)


def figure(value: float) -> str:
    """Three significant digits, or the whole number."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _planned(experiment: Experiment) -> dict[str, Any]:
    return {
        "source": experiment.fingerprints,
        "snapshot": experiment.snapshots,
        "normalisation": vars(experiment.normalizer),
        "window sequence": {split: [window[1:] for window in windows] for split, windows in experiment.windows.items()},
    }


def _facts(result: Result) -> dict[str, Any]:
    return {
        "experiment": result.experiment.model_dump(mode="json"),
        "source": result.fingerprints,
        "snapshot": result.snapshots,
        "normalisation": vars(result.normalizer),
        "window sequence": result.windows,
        "environment": result.environment,
        "tensors": result.tensors,
        "losses": {"step": result.losses, "validation": result.validation_loss},
    }


def _differences(expected: Any, found: Any, *path: object) -> Iterator[tuple[tuple[object, ...], object, object]]:
    if isinstance(expected, list) and isinstance(found, list):
        expected, found = dict(enumerate(expected)), dict(enumerate(found))
    if isinstance(expected, Mapping) and isinstance(found, Mapping):
        for key in {**expected, **found}:
            if key in expected and key in found:
                yield from _differences(expected[key], found[key], *path, key)
            else:
                yield (*path, key), *(("present", "absent") if key in expected else ("absent", "present"))
    elif expected != found:
        yield path, expected, found


def _alternate(results: Sequence[Result]) -> bool:
    """Whether they are enough rounds of one run of each back end, no two at the same time."""
    rounds = [{result.backend for result in results[start : start + 2]} for start in range(0, len(results), 2)]
    apart = all(earlier.ended <= later.started for earlier, later in pairwise(results))
    return apart and len(rounds) >= FEWEST_ROUNDS and all(backends == BACKENDS.keys() for backends in rounds)


def _ratio(name: str, results: Sequence[Result]) -> Ratio:
    hdf5, paimon = (
        [getattr(result.measurements, name) for result in results if result.backend == key] for key in BACKENDS
    )
    middle, lowest, highest = spread(paimon, hdf5) if METRICS[name].more_is_better else spread(hdf5, paimon)
    return Ratio(metric=name, hdf5=hdf5, paimon=paimon, median=middle, lowest=lowest, highest=highest)
