"""`robomind build`."""

import shlex
from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from functools import partial
from pathlib import Path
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
    counts,
    for_each_dataset,
    load_settings,
    say,
    start_workers,
)
from robomind_assets.cli.names import unused_tables
from robomind_assets.cli.status import changes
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
    compact: Annotated[
        bool,
        typer.Option(
            "--compact", help="Store colour as video, in about a tenth of the space. Lossy; --copy undoes it."
        ),
    ] = False,
    prune: Annotated[
        bool,
        typer.Option(
            "--prune", help="Remove episodes whose source is gone: all, or those that match a pattern given after it."
        ),
    ] = False,
    engine: Annotated[EngineName | None, typer.Option(help="Default: local.")] = None,
    ray_address: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Default: a Ray of our own, on this machine.")
    ] = None,
    workers: Workers = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Publish a release of each dataset and mixture, doing only what is new."""
    # No dataset's name holds * or /, and nearly every key does.
    patterns = [word for word in datasets or () if prune and ("*" in word or "/" in word)]
    if compact and link is not None:
        raise typer.BadParameter("Give one of --copy, --link and --compact.")
    options = {
        "link": link,
        "compact": False if link is False else compact or None,
        "prune": patterns or prune or None,
        "engine": engine and engine.value,
        "ray_address": ray_address,
    }
    settings = load_settings(config, data=data, warehouse=warehouse, workers=workers, **options)
    build_and_report(settings, [word for word in datasets or () if word not in patterns], json)


def build_and_report(settings: Settings, datasets: Sequence[str], json: bool) -> None:
    start_workers(settings)
    with quick_imports():
        from robomind_assets.building import Builder, datasets_to_build
        from robomind_assets.cli.progress import Bars

    names = datasets_to_build(settings, datasets, partial(say, err=True))
    summary, builder = partial(_summary, settings.warehouse), Builder(settings)
    for_each_dataset(names, lambda name: builder(name, Bars(name)), summary, json)
    for note in unused_tables(settings, names):
        say(note, err=True)


def _summary(warehouse: str, built: Built) -> str:
    from robomind_assets.lake.read import differences
    from robomind_assets.lake.read.release import Release
    from robomind_assets.storage import archives

    if built.release is None:
        return f"{built.dataset}: no frames yet, nothing to do"
    outcome = f"published {built.release}" if built.new else f"nothing new, {built.release} is current"
    if built.members:
        members = ", ".join(f"{dataset} {release}" for dataset, release in built.members.items())
        return f"{built.dataset}: {outcome} (a mixture of {members}; {count(built.frames, 'distinct train sample')})"
    lines = [f"{built.dataset}: {outcome} ({count(built.episodes, 'episode')}, {count(built.frames, 'frame')})"]
    lines += _settings_lines(built)
    rejected = sorted(built.rejected.keys() - built.kept)
    newly_rejected = rejected if built.new else []
    if built.new and (since := differences.since_previous(Release(warehouse, built.dataset, built.release))):
        previous, difference = since
        newly_rejected = difference.rejected
        changed = {way: len(keys) for way, keys in changes(difference).items()}
        lines.append(f"  Since {previous}: {counts(changed) if any(changed.values()) else 'the same episodes'}")
    which = f"{built.dataset}{_warehouse_option(warehouse)}"
    facts = {
        "stored in compact mode" if built.compact else "copied": built.stored - built.linked,
        "linked": built.linked,
        "compacted; `robomind gc` frees the originals with the last release that holds them": built.compacted,
        "of those with no source, so earlier releases hold the only exact pictures": built.compacted_without_source,
        "removed": built.removed,
        "followed to a new place": built.moved,
        "kept with no source": built.missing,
        f"with findings: robomind report {which}": built.with_findings,
        "excluded by curation rules": built.excluded,
    }
    lines += [f"  {count(number, 'episode')} {fact}" for fact, number in facts.items() if number]
    if rejected:
        kinds = Counter("archive" if archives.NAME.fullmatch(key) else "episode" for key in rejected)
        what = " and ".join(count(number, kind) for kind, number in kinds.items())
        lines.append(f"  {what} rejected: robomind status {which} --rejected")
    for key in newly_rejected[:MOST_REJECTIONS_SHOWN]:
        lines += [f"    {key}", f"      {built.rejected[key]}"]
    if built.kept:
        lines.append(f"  {count(len(built.kept), 'episode')} kept as stored, since the source is now refused")
    for key in built.kept[:MOST_REJECTIONS_SHOWN]:
        lines += [f"    {key}", f"      {built.rejected[key]}"]
    if built.left_as_stored:
        key, reason = next(iter(built.left_as_stored.items()))
        lines += [f"  {count(len(built.left_as_stored), 'episode')} left as stored, such as {key}", f"    {reason}"]
    if built.duplicates:
        name, key = next(iter(built.duplicates.items()))
        lines.append(f"  {count(len(built.duplicates), 'duplicate file')} not stored, such as {name}, a copy of {key}")
    lines += [f"  This curation rule matches no accepted episode: {rule}" for rule in built.unmatched_rules]
    return "\n".join(lines)


def _settings_lines(built: Built) -> list[str]:
    if built.settings_recalled:
        origin = "as last built" + (f", from {built.settings_file}" if built.settings_file else "")
    else:
        origin = built.settings_file or ""
    heading = [f"  Settings: {origin}"] if origin and (built.settings_file or built.settings_changed) else []
    if built.settings_inferred:
        heading = ["  Settings: worked out from the tables, since no robomind.toml has a table for this dataset"]
    return heading + [f"    {change}" for change in built.settings_changed]


def _warehouse_option(warehouse: str) -> str:
    shown = warehouse.removeprefix(f"{Path.cwd()}/")
    return "" if shown == "warehouse" else f" --warehouse {shlex.quote(shown)}"
