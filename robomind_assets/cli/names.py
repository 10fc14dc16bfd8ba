"""What commands say about a name that belongs to no dataset or mixture."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from robomind_assets.model.errors import RobomindError, unknown

if TYPE_CHECKING:
    from robomind_assets.settings import Settings


def refuse_unbuildable(settings: "Settings", names: Sequence[str]) -> None:
    """For a build with no data folder, which can only build again what the warehouse holds."""
    from robomind_assets.lake import paths

    built = paths.dataset_names(settings.warehouse)
    for name in names:
        if name in settings.mixtures:
            for member in settings.mixtures[name].datasets:
                if built and member not in built:
                    raise unknown("dataset", member, built, f"Correct it under [mixtures.{name}], or pass its --data.")
        elif paths.is_mixture(settings.warehouse, name):
            raise RobomindError(
                f"{name} is a mixture, and no [mixtures.{name}] table was found. "
                "Run this in the folder of its robomind.toml, or name that file with --config."
            )
        elif not built:
            raise RobomindError(
                f"The warehouse {settings.warehouse} does not hold {name}. If you have built it, run this in the same "
                "folder as then, or pass --warehouse. For its first build, pass --data."
            )
        elif name not in built:
            raise unknown("dataset", name, [*built, *settings.mixtures], "For a new dataset, pass --data.")


def refuse_unbuilt(settings: "Settings", names: Sequence[str]) -> None:
    """For a command that takes both datasets and mixtures."""
    from robomind_assets.lake import paths

    known = [*paths.dataset_names(settings.warehouse), *paths.mixture_names(settings.warehouse)]
    for name in names:
        if name not in known and name in settings.mixtures:
            raise RobomindError(f"{settings.warehouse} does not hold the mixture {name}. Run `robomind build {name}`.")
        if known and name not in known:
            raise unknown("dataset", name, known)


def unused_tables(settings: "Settings", just_built: Sequence[str]) -> Iterator[str]:
    """A table may be for a dataset that is built later, so it is named only if a dataset went without one."""
    from robomind_assets.lake import paths
    from robomind_assets.settings import heading

    if not (bare := [name for name in just_built if name not in settings.datasets and name not in settings.mixtures]):
        return
    built = paths.dataset_names(settings.warehouse)
    for name, table in settings.datasets.items():
        if name not in built and not table.path:
            yield (
                f"{heading(name)} in {settings.file} had no effect, since no dataset of that name has been built. "
                f"If it is meant for {bare[0]}, write {heading(bare[0])}."
            )
