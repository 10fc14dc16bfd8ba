"""`robomind benchmark`."""

import sys
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from robomind_assets.cli.app import (
    Config,
    Data,
    Dataset,
    Json,
    ReleaseName,
    Warehouse,
    app,
    count,
    load_settings,
    say,
    say_json,
)
from robomind_assets.imports import require
from robomind_assets.model.errors import RobomindError

if TYPE_CHECKING:
    from robomind_assets.benchmark.compare import Comparison
    from robomind_assets.settings import Settings

EXPERIMENT = "experiment.json"
DEFAULT_FOLDER = Path("robomind-benchmark")

commands = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
app.add_typer(commands, name="benchmark", help="Prove that training sees what HDF5 gives it, and time both.")

Folder = Annotated[Path, typer.Option(metavar="DIR", help="Holds the experiment and its results.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A benchmark setting, such as steps=100.")
]


class BackendName(StrEnum):
    hdf5 = "hdf5"
    paimon = "paimon"


@commands.command()
def report(
    dataset: Dataset = None,
    warehouse: Warehouse = None,
    overrides: Overrides = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Prepare, run and compare; add a row to the benchmarks table and write a page."""
    from robomind_assets.cli.progress import Bars
    from robomind_assets.defs.in_process import materialize_reader

    settings, name = _released(config, warehouse, dataset, overrides)
    done = materialize_reader(settings, name, "benchmark_report", Bars(name))
    _conclude(done.comparison, vars(done.row) | {"page": done.page} if json else None, done.page)


@commands.command()
def prepare(
    dataset: Dataset = None,
    warehouse: Warehouse = None,
    release: ReleaseName = None,
    folder: Folder = DEFAULT_FOLDER,
    overrides: Overrides = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Resolve one experiment: settings, release, files, normalisation and windows."""
    settings, name = _released(config, warehouse, dataset, overrides)
    if _results(folder):
        raise RobomindError(f"{folder} holds an earlier experiment's results. Delete it, or name another --folder.")
    require("torch", "lerobot")
    from robomind_assets.benchmark.prepare import prepare
    from robomind_assets.cli.progress import Bars

    experiment = prepare(settings.warehouse, name, release, settings.dataset(name).benchmark, Bars(name))
    experiment.save(folder / EXPERIMENT)
    if json:
        say_json(experiment.model_dump(mode="json"))
    else:
        windows = count(sum(map(len, experiment.windows.values())), "window")
        say(f"Prepared {windows} of {name} {experiment.release} in {folder / EXPERIMENT}")


@commands.command()
def run(
    backend: BackendName,
    folder: Folder = DEFAULT_FOLDER,
    warehouse: Annotated[str | None, typer.Option(metavar="DIR", help="Default: the experiment's.")] = None,
    json: Json = False,
) -> None:
    """Measure one back end once. Ratios need three rounds of both."""
    from robomind_assets import storage
    from robomind_assets.benchmark.experiment import Experiment
    from robomind_assets.benchmark.isolated_runner import open_runner

    if not (folder / EXPERIMENT).exists():
        raise RobomindError(f"There is no {folder / EXPERIMENT}. Run `robomind benchmark prepare` first.")
    experiment = Experiment.load(folder / EXPERIMENT)
    if warehouse:
        experiment = experiment.but(warehouse=storage.absolute(warehouse))
    with open_runner() as runner:
        result = runner.run(experiment, backend.value)
    path = folder / f"result-{result.started * 1000:.0f}-{backend}.json"
    result.save(path)
    if json:
        say_json(result.model_dump(mode="json"))
    else:
        say(f"Wrote {path}")


@commands.command()
def compare(
    results: Annotated[list[Path] | None, typer.Argument(help="Default: every result in the folder.")] = None,
    folder: Folder = DEFAULT_FOLDER,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page.")] = None,
    json: Json = False,
) -> None:
    """Refuse unless the runs agree in everything but speed; then give the ratios."""
    from robomind_assets.benchmark import page
    from robomind_assets.benchmark.compare import compare
    from robomind_assets.benchmark.experiment import Result

    loaded = [Result.load(path) for path in results or _results(folder)]
    comparison = compare(loaded)
    if html:
        html.write_text(page.html(loaded, comparison), encoding="utf-8")
    _conclude(comparison, {"parity": not comparison.differences, **vars(comparison)} if json else None, html)


@commands.command()
def peers(
    dataset: Annotated[
        str | None, typer.Argument(metavar="DATASET", help="May be left out if the data folder holds only one.")
    ] = None,
    data: Data = None,
    work: Annotated[Path, typer.Option(metavar="DIR", help="Keeps the converted stores.")] = Path("robomind-peers"),
    episodes: Annotated[int, typer.Option(metavar="N", min=1, help="Take the first N successful ones.")] = 3,
    seconds: Annotated[float, typer.Option(min=0, max=600, help="How long each reader runs in a round.")] = 2,
    overrides: Overrides = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Measure us beside pypaimon's and LeRobot's readers on the same frames, and print Markdown."""
    from robomind_assets import formats

    settings = load_settings(config, data=data)
    name, *others = formats.dataset_names(settings, [dataset] if dataset else ())
    if others:
        raise RobomindError(f"There are several datasets. Name one of: {', '.join([name, *others])}.")
    settings = _overridden(settings, name, overrides)
    require("torch", "torch")
    compare_readers = _peers()
    from robomind_assets.building import build_dataset
    from robomind_assets.cli.progress import Bars

    standings = compare_readers(settings, name, work, episodes, seconds, build_dataset, Bars(name).note)
    if json:
        say_json(standings)
    else:
        say(standings.markdown())


def _peers() -> Any:
    """The peers are measured by code in the checkout's benchmarks/, which the wheel leaves out."""
    checkout = Path(__file__).parents[2]
    if not (checkout / "benchmarks" / "peers").is_dir():
        raise RobomindError("This command needs a clone of robomind_assets. Run `uv pip install -e .` there.")
    sys.path.append(str(checkout))
    return import_module("benchmarks.peers.compare_readers").compare_readers


def _released(
    config: Path | None, warehouse: str | None, dataset: str | None, overrides: list[str] | None
) -> tuple[Settings, str]:
    from robomind_assets.lake.read.release import Release

    settings = load_settings(config, warehouse=warehouse)
    name = Release(settings.warehouse, dataset).dataset
    return _overridden(settings, name, overrides), name


def _overridden(settings: Settings, name: str, overrides: list[str] | None) -> Settings:
    dataset = settings.dataset(name)
    changed = dataset.model_copy(update={"benchmark": dataset.benchmark.overridden(overrides or ())})
    return settings.model_copy(update={"datasets": settings.datasets | {name: changed}})


def _results(folder: Path) -> list[Path]:
    return sorted(folder.glob("result-*.json"))


def _conclude(comparison: Comparison, as_json: object, page: Path | None) -> None:
    from robomind_assets.benchmark.compare import COLUMNS, FEWEST_ROUNDS
    from robomind_assets.benchmark.page import NOT_MEASURED

    if as_json:
        say_json(as_json)
    elif not comparison.differences:
        say("Both back ends gave the same tensors and losses.")
        if comparison.ratios:
            for row in (COLUMNS, *comparison.rows):
                say("{:<38}{:>9}{:>9}{:>20}{:>16}".format(*row))
            say(f"Not measured: {', '.join(NOT_MEASURED).lower()}.")
        else:
            say(f"Ratios need at least {FEWEST_ROUNDS} rounds, each one run of both back ends, one run at a time.")
    if page and not as_json:
        say(f"Page: {page}")
    if comparison.differences:
        raise RobomindError(comparison.refusal)
