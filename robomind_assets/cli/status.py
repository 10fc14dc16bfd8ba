"""`robomind status`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from robomind_assets.cli.app import Config, Datasets, Json, Warehouse, app, count, counts, load_settings, say, say_json
from robomind_assets.cli.names import refuse_unbuilt

if TYPE_CHECKING:
    from robomind_assets.lake.read.differences import Difference
    from robomind_assets.maintenance.status import MixtureStatus, Status

MOST_RELEASES_SHOWN, MOST_TASKS_SHOWN = 5, 10
FINDINGS_EXIT_CODE = 3
# The fields of a `Difference` whose names would mislead: no stored picture is ever resized, for instance.
CHANGE_WORDS = {
    "reinterpreted": "read with other settings",
    "rederived": "with other derived columns",
    "resized": "with other renditions",
    "rechecked": "with other findings",
}


@app.command()
def status(
    datasets: Datasets = None,
    warehouse: Warehouse = None,
    diff: Annotated[
        tuple[str, str] | None, typer.Option(metavar="OLD NEW", help="List the episodes that differ between releases.")
    ] = None,
    rejected: Annotated[bool, typer.Option("--rejected", help="List the rejected episodes, with causes.")] = False,
    fail_on_findings: Annotated[
        bool, typer.Option("--fail-on-findings", help="Exit with 3 if an episode that is not excluded has a finding.")
    ] = False,
    config: Config = None,
    json: Json = False,
) -> None:
    """Show datasets and mixtures: releases, sizes, findings and what changed."""
    from robomind_assets.lake import paths
    from robomind_assets.maintenance.status import mixture_status
    from robomind_assets.maintenance.status import status as status_of

    settings = load_settings(config, warehouse=warehouse)
    refuse_unbuilt(settings, datasets or ())
    location = settings.warehouse
    mixtures = [name for name in paths.mixture_names(location) if not datasets or name in datasets]
    others = [name for name in datasets or () if name not in mixtures]
    names = paths.built_datasets(location, others) if others or not datasets else []
    # Each dataset numbers its own releases, so some may not have those that are named.
    able = [name for name in names if diff and set(diff) <= set(paths.release_names(location, name))] or names
    found = [status_of(location, name, diff if name in able else None) for name in names]
    mixed = [mixture_status(location, name) for name in mixtures]
    if json:
        say_json([*found, *mixed])
    else:
        parts = [_lines(dataset, dataset.compared == diff, rejected) for dataset in found]
        say("\n\n".join(map("\n".join, [*parts, *map(_mixture_status_lines, mixed)])))
    if fail_on_findings and any(dataset_status.findings for dataset_status in found):
        raise typer.Exit(FINDINGS_EXIT_CODE)


def assumed_rate(dataset: str, fps: float) -> str:
    from robomind_assets.settings import heading

    return (
        f"{fps:g} Hz is assumed, since the files state none. "
        f"Put the real one under {heading(dataset)} in robomind.toml: fps = {fps:g}"
    )


def changes(difference: Difference) -> dict[str, list[str]]:
    return {CHANGE_WORDS.get(kind, kind): keys for kind, keys in vars(difference).items()}


def mixture_lines(members: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Of the rows of a mixture's `summary()`."""
    for member in members:
        size = f"{count(member['samples'], 'sample')} of {count(member['episodes'], 'train episode')}"
        fills = f"{count(len(member['action_slots']), 'action slot')}, {count(len(member['cameras']), 'camera')}"
        yield f"  {member['share']:4.0%}  {member['dataset']} {member['release']}: {size}; {fills}"


def _mixture_status_lines(found: MixtureStatus) -> Iterator[str]:
    yield f"{found.mixture}: a mixture, " + (f"at {found.releases[-1]}" if found.releases else "with no release")
    yield from mixture_lines(found.members)


def _hours(hours: float) -> str:
    return f"{hours:,.2f}" if hours >= 0.1 else f"{hours:.4f}"


def _lines(found: Status, list_differences: bool, list_rejected: bool) -> Iterator[str]:
    from rich.filesize import decimal

    links = f", and links to the sources of {count(found.linked, 'episode')}" if found.linked else ""
    yield f"{found.dataset}: {decimal(found.size_bytes)}{links}"
    if not found.releases:
        yield "  No release yet. Run `robomind build`."
        return
    if (hidden := len(found.releases) - MOST_RELEASES_SHOWN) > 0:
        yield f"  ({count(hidden, 'earlier release')}; --json lists them)"
    for release in found.releases[-MOST_RELEASES_SHOWN:]:
        when = release.created_at[:16].replace("T", " ")
        yield f"  {release.name}  {when} UTC  {count(release.episodes, 'episode')}, {count(release.frames, 'frame')}"
    left_out = {"failed": found.failed, "excluded": found.excluded, "without a usual camera": found.lacking_cameras}
    yield f"  Episodes to train on: {counts(found.splits)}"
    yield f"  Hours of train and val: {_hours(sum(found.hours.values()))}"
    yield from (f"    {_hours(hours):>8}  {task}" for task, hours in list(found.hours.items())[:MOST_TASKS_SHOWN])
    if (hidden := len(found.hours) - MOST_TASKS_SHOWN) > 0:
        yield f"    ({count(hidden, 'more task')}; --json lists them)"
    yield f"  Left out: {counts(left_out | {'rejected': len(found.rejected)})}"
    yield f"  Episodes with findings: {counts(found.findings)}"
    yield from (f"  Compact: {summary}" for summary in found.compact)
    if found.assumed_fps:
        yield f"  Rate: {assumed_rate(found.dataset, found.assumed_fps)}"
    for key, reason in found.rejected.items() if list_rejected else ():
        yield from (f"  Rejected {key}", f"    {reason}")
    if found.compared and found.difference:
        changed = changes(found.difference)
        yield f"  From {' to '.join(found.compared)}: {counts({kind: len(keys) for kind, keys in changed.items()})}"
        yield from (f"    {kind}  {key}" for kind, keys in changed.items() for key in keys if list_differences)
