"""The command group, and the options and output that commands share.

Commands import what they need inside their functions, so that `--help` loads none of it.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from robomind_assets.imports import quick_imports
from robomind_assets.model.errors import RobomindError

if TYPE_CHECKING:
    from robomind_assets.settings import Settings


app = typer.Typer(
    help="Turn robot demonstrations into versioned Paimon tables, and train from them. Start with `robomind demo`.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

# Typer does not look inside the aliases that a `type` statement makes.
Datasets = Annotated[list[str] | None, typer.Argument(metavar="DATASET", help="Default: all of them.")]
Dataset = Annotated[
    str | None, typer.Argument(metavar="DATASET", help="May be left out if the warehouse holds only one.")
]
Data = Annotated[str | None, typer.Option(metavar="DIR", help="The source files. Default: ROBOMIND_DATA.")]
Warehouse = Annotated[str | None, typer.Option(metavar="DIR", help="Default: ROBOMIND_WAREHOUSE, else ./warehouse.")]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Default: robomind.toml here, else in the data folder.")
]
ReleaseName = Annotated[str | None, typer.Option("--release", metavar="NAME", help="Default: the latest.")]
Workers = Annotated[int | None, typer.Option(metavar="N", min=1, help="Default: one per core, up to 16.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def load_settings(config: Path | None, **arguments: Any) -> Settings:
    from robomind_assets import settings

    return settings.load(config, **arguments)


def start_workers(settings: Settings) -> None:
    """Call this before anything else is done or imported."""
    with quick_imports():
        from robomind_assets.execution.engines.local import LocalEngine

        if settings.engine == "local":
            LocalEngine(settings.workers).fork_workers()


def say(text: str = "", *, err: bool = False) -> None:
    """Print a result. Users' text cannot move the cursor or change colours."""
    typer.echo(
        "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text), err=err
    )


def say_json(value: object) -> None:
    typer.echo(json.dumps(value, indent=2, default=_plain))


def for_each_dataset[R](
    names: Sequence[str], work: Callable[[str], R], summary: Callable[[R], str], json: bool
) -> list[R]:
    """Do the work and print its result. A dataset that fails stops no other, and the command then exits with 1."""
    results: list[R] = []
    printed: list[object] = []
    for name in names:
        try:
            results.append(work(name))
        except RobomindError as error:
            printed.append({"dataset": name, "error": str(error)})
            say(f"Error in {name}: {error}", err=True)
        else:
            printed.append(results[-1])
            if not json:
                say(summary(results[-1]))
    if json:
        say_json(printed)
    if len(results) < len(names):
        raise typer.Exit(1)
    return results


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def counts(numbers: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {name}" for name, number in numbers.items() if number) or "none"


def _plain(value: Any) -> object:
    if dataclasses.is_dataclass(value):
        return vars(value)
    return value.model_dump() if hasattr(value, "model_dump") else str(value)
