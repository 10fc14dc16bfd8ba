"""What commands say about a name that belongs to no dataset or mixture."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from robomind_assets.model.errors import RobomindError, unknown

if TYPE_CHECKING:
    from robomind_assets.settings import Settings


def refuse_unbuilt(settings: Settings, names: Sequence[str]) -> None:
    """For a command that takes both datasets and mixtures."""
    from robomind_assets.lake import paths

    known = [*paths.dataset_names(settings.warehouse), *paths.mixture_names(settings.warehouse)]
    for name in names:
        if name not in known and name in settings.mixtures:
            raise RobomindError(f"{settings.warehouse} does not hold the mixture {name}. Run `robomind build {name}`.")
        if known and name not in known:
            raise unknown("dataset", name, known)


def unused_tables(settings: Settings, just_built: Sequence[str]) -> Iterator[str]:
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
