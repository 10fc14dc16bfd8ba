"""`robomind copy`."""

from typing import Annotated

import typer

from robomind_assets.cli.app import (
    Config,
    Dataset,
    Json,
    ReleaseName,
    Warehouse,
    Workers,
    app,
    count,
    load_settings,
    say,
    say_json,
    start_workers,
)
from robomind_assets.imports import quick_imports


@app.command()
def copy(
    to: Annotated[str, typer.Option(metavar="WAREHOUSE", help="A folder, or s3://BUCKET/FOLDER.")],
    dataset: Dataset = None,
    warehouse: Warehouse = None,
    release: ReleaseName = None,
    where: Annotated[
        str | None, typer.Option(metavar="SQL", help="Only the episodes that meet this, such as \"task = 'pour'\".")
    ] = None,
    fraction: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Only this share of each split's episodes, such as 0.1.")
    ] = None,
    workers: Workers = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Write a release, or part of it, as a warehouse that needs neither this one nor the sources."""
    settings = load_settings(config, warehouse=warehouse, workers=workers)
    start_workers(settings)
    with quick_imports():
        from robomind_assets.cli.progress import Bars
        from robomind_assets.lake.read.release import Release
        from robomind_assets.maintenance.copy.command import copy_release

    chosen = Release(settings.warehouse, dataset, release)
    copied = copy_release(settings, chosen, to, where, fraction, Bars(chosen.dataset))
    if json:
        say_json(copied)
    else:
        size = f"{count(copied.episodes, 'episode')}, {count(copied.frames, 'frame')}"
        say(f"{copied.dataset}: copied {copied.release} ({size}) to {copied.warehouse}, where it is v1")
