"""`robomind build`."""

from collections.abc import Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from robomind_assets.cli.app import (
    Config,
    Data,
    Datasets,
    Json,
    Warehouse,
    Workers,
    app,
    count,
    for_each_dataset,
    load_settings,
    start_workers,
)
from robomind_assets.imports import quick_imports

if TYPE_CHECKING:
    from robomind_assets.building import Built
    from robomind_assets.settings import Settings

MOST_REJECTIONS_SHOWN = 10


class EngineName(StrEnum):
    local = "local"
    ray = "ray"


@app.command()
def build(
    datasets: Datasets = None,
    data: Data = None,
    warehouse: Warehouse = None,
    link: Annotated[
        bool | None,
        typer.Option(
            "--link/--copy", help="Point at the sources' pictures, or copy them. Default: as last time, at first copy."
        ),
    ] = None,
    prune: Annotated[bool, typer.Option("--prune", help="Remove episodes whose source is gone.")] = False,
    engine: Annotated[EngineName | None, typer.Option(help="Default: local.")] = None,
    ray_address: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Default: a Ray of our own, on this machine.")
    ] = None,
    workers: Workers = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Publish a release of each dataset, doing only what is new."""
    options = {"link": link, "prune": prune or None, "engine": engine and engine.value, "ray_address": ray_address}
    settings = load_settings(config, data=data, warehouse=warehouse, workers=workers, **options)
    build_and_report(settings, datasets or (), json)


def build_and_report(settings: "Settings", datasets: Sequence[str], json: bool) -> None:
    start_workers(settings)
    with quick_imports():
        from robomind_assets.building import build_dataset, datasets_to_build
        from robomind_assets.cli.progress import Bars

    names = datasets_to_build(settings, datasets)
    for_each_dataset(names, lambda name: build_dataset(settings, name, Bars(name), quick_imports), _summary, json)


def _summary(built: "Built") -> str:
    if built.release is None:
        return f"{built.dataset}: no frames yet, nothing to do"
    outcome = f"published {built.release}" if built.new else f"nothing new, {built.release} is current"
    lines = [f"{built.dataset}: {outcome} ({count(built.episodes, 'episode')}, {count(built.frames, 'frame')})"]
    facts = {
        "linked" if built.link else "copied": built.stored,
        "removed": built.removed,
        "kept though the source is gone (--prune removes them)": built.missing,
        "with findings (see `robomind report`)": built.with_findings,
        "excluded by curation rules": built.excluded,
        "rejected:": len(built.rejected),
    }
    lines += [f"  {count(number, 'episode')} {fact}" for fact, number in facts.items() if number]
    for key, reason in list(built.rejected.items())[:MOST_REJECTIONS_SHOWN]:
        lines += [f"    {key}", f"      {reason}"]
    if len(built.rejected) > MOST_REJECTIONS_SHOWN:
        lines.append("    ... `robomind status --rejected` lists them all.")
    lines += [f"  This curation rule matches nothing: {rule}" for rule in built.unmatched_rules]
    return "\n".join(lines)
