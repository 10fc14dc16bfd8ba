"""`robomind train` and `robomind export`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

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
from robomind_assets.imports import quick_imports, require
from robomind_assets.model.errors import RobomindError, unknown

if TYPE_CHECKING:
    from robomind_assets.reading import PublishedMixture
    from robomind_assets.settings import Settings

Cameras = Annotated[
    list[str] | None, typer.Option("--camera", metavar="NAME", help="Repeat for several. Default: the usual ones.")
]
Depth = Annotated[bool, typer.Option("--depth", help="Add the cameras' depth.")]
Signals = Annotated[
    list[str] | None, typer.Option("--signal", metavar="NAME", help="A source signal to add. * stands for anything.")
]
ImageSize = Annotated[str | None, typer.Option(metavar="HxW", help="Default: each camera's usual size.")]
Fit = Annotated[
    str | None, typer.Option(metavar="HOW", help="stretch, pad or crop. Default: stretch to --image-size, else pad.")
]
Where = Annotated[str | None, typer.Option(metavar="SQL", help="Take only these episodes.")]


class _PassingOn(TyperCommand):
    """Keeps what follows `--` apart, so that it is never taken for the dataset's name."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.meta["passed_on"] = args[cut + 1 :]
        own = [name for param in self.params for name in param.opts if name.startswith("--")]
        for name in (arg.partition("=")[0] for arg in args[:cut] if arg.startswith("--")):
            if name not in (*own, "--help"):
                raise unknown("option", name, own, f"LeRobot's options go after a `--`: end with -- {name}=...")
        for name in (arg.partition("=")[0] for arg in args[cut + 1 :]):
            if name in own:
                raise RobomindError(f"{name} is an option of `robomind train`, not of LeRobot. Put it before the `--`.")
        return super().parse_args(ctx, args[:cut])


@app.command(cls=_PassingOn)
def train(
    context: typer.Context,
    dataset: Dataset = None,
    warehouse: Warehouse = None,
    release: ReleaseName = None,
    cameras: Cameras = None,
    depth: Depth = False,
    signals: Signals = None,
    image_size: ImageSize = None,
    fit: Fit = None,
    where: Where = None,
    shuffle: Annotated[
        str | None, typer.Option(metavar="HOW", help="uniform (default), or runs, which reads video faster.")
    ] = None,
    config: Config = None,
) -> None:
    """Run LeRobot's trainer on the train episodes of a dataset or a mixture. Arguments after -- go to lerobot-train."""
    from robomind_assets.dataset.lerobot.view import View
    from robomind_assets.lake import paths
    from robomind_assets.lake.read.release import Release
    from robomind_assets.training.lerobot import trainer

    settings, arguments = load_settings(config, warehouse=warehouse), context.meta["passed_on"]
    if {"--help", "-h"} & set(arguments):
        trainer.run_lerobot(arguments)
    choices = {"cameras": cameras, "depth": depth, "signals": signals or (), "image_size": image_size, "fit": fit}
    if shuffle not in (None, "uniform", "runs"):
        raise unknown("shuffle", shuffle, ("uniform", "runs"))
    location = settings.warehouse
    if origin := trainer.resumed_origin(arguments):
        if shuffle not in (None, origin.get("shuffle", "uniform")):
            raise RobomindError("This run resumes in the order that it began in. Leave out --shuffle.")
        name = origin.get("dataset") or origin["mixture"]
        if dataset not in (None, name) or release not in (None, origin["release"]) or where or any(choices.values()):
            raise RobomindError(
                f"This run resumes on {name} {origin['release']}, as it began. Leave out the options "
                "that choose data, or start a new run from its weights with --policy.path."
            )
        location = origin["warehouse"] = settings.warehouse if warehouse else origin["warehouse"]
        dataset, release, where = name, origin["release"], origin.get("where")
    if dataset and (dataset in settings.mixtures or paths.is_mixture(location, dataset)):
        if any(choices.values()):
            raise RobomindError(
                f"[mixtures.{dataset}] chooses the mixture's columns and pictures. Only --where applies."
            )
        mixture = _open_mixture(settings, location, dataset, release, origin["digest"] if origin else None)
        require("torch", "lerobot")
        members = ", ".join(f"{name} {own}" for name, own in mixture.members.items())
        say(f"Training on the mixture {dataset} {mixture.release}: {members}", err=True)
        trainer.train((mixture, where), arguments, shuffle == "runs")
        return
    source = Release(location, dataset, release)
    options = settings.dataset(source.dataset).storage_options
    if origin:
        view = View.reopen(origin, options)
    else:
        # Most policies, ACT among them, take no one-channel pictures.
        view = View(source, options, "train", where=where, signals_in_state=True, **choices).without_unasked_depth()
    require("torch", "lerobot")
    size = f"{count(len(view.positions), 'episode')} at {_rate(view.fps, view.fps_assumed)}"
    say(f"Training on {view.release.dataset} {view.release.name}: {size}", err=True)
    trainer.train(view, arguments, shuffle == "runs")


def _open_mixture(
    settings: Settings, warehouse: str, name: str, release: str | None, digest: str | None
) -> PublishedMixture:
    from robomind_assets.reading import PublishedMixture

    mixture = PublishedMixture(warehouse, name, release)
    if digest not in (None, mixture.record.digest):
        raise RobomindError(
            f"{name} {release} in {warehouse} is not the mixture that this run began on. Name its warehouse."
        )
    mixture.options_by_dataset = {dataset: settings.dataset(dataset).storage_options for dataset in mixture.members}
    return mixture


@app.command()
def export(
    dataset: Dataset = None,
    to: Annotated[
        str | None, typer.Option(metavar="DIR", help="Default: lerobot_export/DATASET in the warehouse.")
    ] = None,
    warehouse: Warehouse = None,
    release: ReleaseName = None,
    trainer: Annotated[str, typer.Option("--for", metavar="TRAINER", help="lerobot, openpi or groot.")] = "lerobot",
    format: Annotated[
        str | None, typer.Option(metavar="VERSION", help="v3 or v2.1. Default: the one that the trainer reads.")
    ] = None,
    horizon: Annotated[
        int | None, typer.Option(metavar="N", help="Actions in a chunk. Default: 50 for openpi, 16 for groot.")
    ] = None,
    actions: Annotated[
        str | None, typer.Option(metavar="KIND", help="What openpi or groot trains on: relative (default) or absolute.")
    ] = None,
    split: Annotated[str, typer.Option(metavar="NAME", help="train, val or all.")] = "train",
    where: Where = None,
    fraction: Annotated[float, typer.Option(metavar="SHARE", help="Take this share of the episodes.")] = 1,
    images: Annotated[bool, typer.Option("--images/--video", help="Lossless images, or video.")] = False,
    codec: Annotated[
        str | None, typer.Option(metavar="NAME", help="av1 or h264. Default: as stored, else av1; h264 for groot.")
    ] = None,
    crf: Annotated[
        int | None, typer.Option(metavar="N", help="Quality, from 1 (best) to 51. Default: copy stored video, else 30.")
    ] = None,
    cameras: Cameras = None,
    depth: Depth = False,
    signals: Signals = None,
    image_size: ImageSize = None,
    fit: Fit = None,
    workers: Workers = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Write a release as a standard LeRobot dataset, for LeRobot's trainer, openpi or GR00T."""
    settings = load_settings(config, warehouse=warehouse, workers=workers)
    start_workers(settings)
    with quick_imports():
        from robomind_assets.cli.progress import Bars
        from robomind_assets.defs.in_process import materialize_reader
        from robomind_assets.lake.read.release import Release

    source = Release(settings.warehouse, dataset, release)
    options: dict[str, Any] = {"to": to, "release": source.name, "images": images, "codec": codec, "crf": crf}
    options |= {"cameras": cameras, "depth": depth, "signals": signals or [], "image_size": image_size, "fit": fit}
    options |= {"trainer": trainer, "format": format, "horizon": horizon, "actions": actions}
    options |= {"split": split, "where": where, "fraction": float(fraction)}
    exported = materialize_reader(settings, source.dataset, "lerobot_export", Bars(source.dataset), options)
    if json:
        say_json(exported)
        return
    outcome = "exported to" if exported.new else "already in"
    size = f"{count(exported.episodes, 'episode')}, {count(exported.frames, 'frame')}"
    if exported.fps_assumed:
        size += f" at {_rate(exported.fps, assumed=True)}"
    say(f"{exported.dataset} {exported.release}: {outcome} {exported.path} ({size})")
    if exported.usage:
        say(exported.usage)


def _rate(fps: float, assumed: bool) -> str:
    return f"{'an assumed ' if assumed else ''}{fps:g} Hz"
