"""`robomind verify` and `robomind gc`."""

from typing import TYPE_CHECKING, Annotated

import typer

from robomind_assets.cli.app import (
    Config,
    Datasets,
    Json,
    Warehouse,
    Workers,
    app,
    count,
    for_each_dataset,
    load_settings,
    say,
    say_json,
    start_workers,
)
from robomind_assets.imports import quick_imports
from robomind_assets.model.errors import RobomindError

if TYPE_CHECKING:
    from robomind_assets.maintenance.gc.orphans import Collected
    from robomind_assets.maintenance.verify.command import Verified


@app.command()
def verify(
    datasets: Datasets = None,
    warehouse: Warehouse = None,
    release: Annotated[str | None, typer.Option(metavar="NAME", help="Default: every release.")] = None,
    workers: Workers = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Read every release back, and name what is damaged. The next build repairs it."""
    settings = load_settings(config, warehouse=warehouse, workers=workers)
    start_workers(settings)
    with quick_imports():
        from robomind_assets.cli.progress import Bars
        from robomind_assets.lake import paths
        from robomind_assets.maintenance.verify.command import verify

    names = paths.built_datasets(settings.warehouse, datasets or ())
    results = for_each_dataset(names, lambda name: verify(settings, name, release, Bars(name)), _verdict, json)
    if not all(result.ok for result in results):
        raise typer.Exit(1)


@app.command()
def gc(
    datasets: Datasets = None,
    warehouse: Warehouse = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be removed, and remove nothing.")] = False,
    drop_release: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Delete this release for good. May be repeated.")
    ] = None,
    pin: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Keep this release from being dropped.")] = None,
    unpin: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Take such a pin away.")] = None,
    holder: Annotated[str, typer.Option(metavar="TEXT", help="Whose pin it is, such as a run's name.")] = "user",
    config: Config = None,
    json: Json = False,
) -> None:
    """Remove the files that no release and no current table needs."""
    settings = load_settings(config, warehouse=warehouse)
    with quick_imports():
        from robomind_assets.cli.progress import Bars
        from robomind_assets.lake import paths
        from robomind_assets.maintenance.gc.command import collect_garbage
        from robomind_assets.maintenance.gc.pins import drop_mixture_releases, repair_mixtures, set_pins

    if (
        datasets
        and drop_release
        and len(datasets) == 1
        and paths.is_mixture(settings.warehouse, mixture := datasets[0])
    ):
        drop_mixture_releases(settings, mixture, drop_release, dry_run, Bars(mixture))
        if json:
            say_json([{"dataset": mixture, "dry_run": dry_run, "dropped": drop_release}])
        else:
            say(f"{mixture}: {'would drop' if dry_run else 'dropped'} {', '.join(drop_release)} and its pins")
        return
    names = paths.built_datasets(settings.warehouse, datasets or ())
    if (drop_release or pin or unpin) and len(names) > 1:
        option = "--drop-release" if drop_release else "--pin" if pin else "--unpin"
        raise RobomindError(f"{option} works on one dataset. Name one of: {', '.join(names)}.")
    if pin or unpin:
        if dry_run:
            raise RobomindError("--pin and --unpin remove nothing, and take no --dry-run.")
        set_pins(settings, names[0], pin or (), unpin or (), holder, Bars(names[0]))
        changes = [f"{verb} {name}" for verb, own in (("pinned", pin), ("unpinned", unpin)) for name in own or ()]
        say(f"{names[0]}: {', '.join(changes)} for {holder!r}", err=json)
        if not drop_release:
            return
    if not (datasets or dry_run):
        repair_mixtures(settings, Bars("mixtures"))
    drop = drop_release or ()
    for_each_dataset(names, lambda name: collect_garbage(settings, name, drop, dry_run, Bars(name)), _savings, json)


def _verdict(verified: Verified) -> str:
    from rich.filesize import decimal

    read = f"{count(len(verified.releases), 'release')}, {count(verified.pictures, 'picture')}"
    outcome = count(len(verified.problems), "problem") if verified.problems else "all is whole"
    lines = [f"{verified.dataset}: {outcome} ({read}, {decimal(verified.picture_bytes)})"]
    for problem in verified.problems:
        lines += [
            f"  {problem.episode_key or f'Table {problem.table}'} in {', '.join(problem.releases)}",
            f"    {problem.cause}",
        ]
    return "\n".join([*lines, *verified.remedies])


def _savings(collected: Collected) -> str:
    from rich.filesize import decimal

    dropped, removed = ("would drop", "would remove") if collected.dry_run else ("dropped", "removed")
    done = [f"{dropped} {', '.join(collected.dropped)}"] if collected.dropped else []
    done.append(f"{removed} {count(collected.files, 'file')} ({decimal(collected.freed_bytes)})")
    lines = [f"{collected.dataset}: {' and '.join(done)}, leaving {decimal(collected.kept_bytes)}"]
    lines += [f"  {kind}: {decimal(size)}" for kind, size in collected.freed_bytes_by_kind.items() if size]
    return "\n".join(lines)
