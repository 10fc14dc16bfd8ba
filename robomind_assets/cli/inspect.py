"""`robomind inspect`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from robomind_assets.cli.app import Config, Data, Json, Warehouse, app, count, load_settings, say, say_json
from robomind_assets.cli.status import assumed_rate
from robomind_assets.model.errors import RobomindError

if TYPE_CHECKING:
    from robomind_assets.formats.inspection import Inspection, Sample


@app.command()
def inspect(
    path: Annotated[str | None, typer.Argument(help="A file, a dataset's folder or a whole data root.")] = None,
    pictures: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where to write a frame in both colour orders. Default: the cache."),
    ] = None,
    data: Data = None,
    warehouse: Warehouse = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Show what a build would detect and store, or help describe an unknown layout."""
    from robomind_assets.formats.inspection import inspect as inspect_path

    settings = load_settings(config, data=path or data, warehouse=warehouse)
    if settings.data is None:
        raise RobomindError("Name a file or a folder: robomind inspect PATH")
    found = inspect_path(settings.data, settings, pictures, partial(say, err=True))
    if json:
        say_json(found)
    else:
        say("\n\n".join("\n".join(_lines(inspection)) for inspection in found))


def _lines(found: Inspection) -> Iterator[str]:
    from rich.filesize import decimal

    held = [count(found.episodes, "episode")] if found.episodes or not found.archives else []
    held += [count(found.archives, "archive")] if found.archives else []
    yield f"{found.dataset}: {' and '.join(held)}, {decimal(found.size_bytes)}"
    lines = _sample(found.dataset, found.sample) if found.sample else [found.problem]
    yield from (f"  {line}" for line in (*lines, *found.tree))
    if found.starter and found.sample:
        yield f"\nIt builds as it is. To choose otherwise, put this in robomind.toml and change it:\n\n{found.starter}"
    elif found.starter:
        yield f"\nPut this in robomind.toml, check the guesses, and inspect again:\n\n{found.starter}"


def _sample(dataset: str, sample: Sample) -> Iterator[str]:
    layout, labels, recipe = sample.layout, sample.labels, sample.layout.recipe
    yield f"Robot        {layout.robot}, {sample.fps:g} Hz"
    if layout.fps_assumed and sample.fps:
        yield f"Rate         {assumed_rate(dataset, sample.fps)}"
    yield f"Episode      {sample.episode_key}, {count(sample.frame_count, 'frame')} (a sample: only a build reads all)"
    yield f"Labels       task {labels.task}, split {labels.split or 'not given'}, {count(len(labels.steps), 'step')}"
    yield f"Instruction  {sample.instruction or 'none'}"
    yield f"State        {' + '.join(recipe.state)} ({', '.join(recipe.state_names)})"
    action = "the next frame's state" if recipe.next_state else " + ".join(recipe.action)
    yield f"Action       {action} ({', '.join(recipe.action_names)})"
    for camera in layout.cameras:
        unit = ", in metres" if camera.millimetres_per_unit != 1 else ""
        detail = f", colour order {camera.colour_order}" if camera.kind == "colour" else unit
        form = f"{camera.height}x{camera.width} {camera.encoding}{detail}" if camera.usable else "unusable"
        yield f"Pictures     {camera.key}: {form}{'' if camera.linkable else ', copied even with --link'}"
    if sample.colours:
        from robomind_assets.settings import heading

        yield f"Colours      {sample.colours.picture} shows a frame as training would get it, and swapped below."
        yield (
            f"             If the lower row is right, put this under {heading(dataset)} in robomind.toml: "
            f'colour_order = "{sample.colours.other_order}"'
        )
    elif sample.colours_problem and layout.colour_cameras:
        yield f"Colours      not shown. {sample.colours_problem}"
    yield from (f"Signal       {signal.name}: {signal.dtype}{list(signal.shape)}" for signal in layout.signals)
    yield from (f"Per episode  {array.name}: {array.dtype}" for array in layout.arrays)
    if layout.alignment:
        yield f"Alignment    {layout.alignment}"
    if layout.skipped:
        yield f"Not stored   {', '.join(layout.skipped)}"
