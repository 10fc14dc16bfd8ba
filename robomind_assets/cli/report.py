"""`robomind report`."""

from typing import TYPE_CHECKING, Annotated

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
)

if TYPE_CHECKING:
    from robomind_assets.pipeline.dataset_report import Reported


@app.command()
def report(
    dataset: Dataset = None,
    warehouse: Warehouse = None,
    release: ReleaseName = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Default: reports/DATASET in the warehouse, if it is writable.")
    ] = None,
    episode: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY_OR_INDEX", help="Show this episode with every frame. May be given several times."),
    ] = None,
    open_page: Annotated[bool, typer.Option("--open", help="Open the page in a browser.")] = False,
    workers: Workers = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Write an offline page to look through a release, worst episodes first."""
    import webbrowser

    from robomind_assets.cli.progress import Bars
    from robomind_assets.lake.read.release import Release
    from robomind_assets.pipeline.dataset_report import write_report

    settings = load_settings(config, warehouse=warehouse, workers=workers)
    chosen = Release(settings.warehouse, dataset, release)
    reported = write_report(settings, chosen, out, episode or (), Bars(chosen.dataset))
    if json:
        say_json(reported)
    else:
        say(_summary(reported))
    if open_page and not webbrowser.open(reported.url):
        say("No browser was found. Copy the page's folder to a machine that has one.", err=True)


def _summary(reported: Reported) -> str:
    lines = [
        f"{reported.dataset} {reported.release}: {count(reported.episodes, 'episode')}, "
        f"{reported.with_findings:,} with findings"
    ]
    if reported.unreachable:
        lines.append(f"  Pictures of {count(reported.unreachable, 'episode')} could not be read; the page says why.")
    return "\n".join([*lines, f"  {reported.url}"])
