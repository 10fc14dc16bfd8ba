"""How an asset is declared. The factory turns declarations into Dagster's definitions, under a key prefix."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dagster as dg

AssetFunction = Callable[..., Any]


@dataclass(frozen=True)
class DatasetAsset:
    """See `dataset_asset`."""

    function: AssetFunction
    name: str
    deps: tuple[str, ...]
    before: tuple[str, ...]
    checks: tuple[tuple[str, str], ...]
    code_version: str | None
    description: str | None
    config: type[dg.Config] | None
    kind: str
    partition: str
    optional: bool
    on_request: bool


def dataset_asset(
    *,
    deps: Sequence[str] = (),
    before: Sequence[str] = (),
    checks: Mapping[str, str] | None = None,
    code_version: str | None = None,
    name: str | None = None,
    description: str | None = None,
    config: type[dg.Config] | None = None,
    kind: str = "paimon",
    partition: str = "dataset",
    optional: bool = False,
    on_request: bool = False,
) -> Callable[[AssetFunction], DatasetAsset]:
    """Declare an asset with one partition per dataset. Assets pass data through their tables, never through Dagster.

    The function takes Dagster's context and the `Robomind` resource. It returns a `dg.MaterializeResult`, or None.

    Args:
        deps: The names of the assets that it is made from, without any key prefix.
        before: The assets that wait for it. With "release" here, every build runs it.
        checks: The description of each check that its result holds, by name.
        code_version: Dagster marks the asset as out of date when this changes.
        name: Default: the function's.
        description: Default: the function's docstring.
        config: A `dg.Config` class. The function then takes an instance of it as its third argument.
        kind: The label that the UI shows.
        partition: What one partition is, if not a dataset.
        optional: Whether None means that there was nothing to materialize. Dagster then skips the assets after it.
        on_request: Whether "Materialize all" leaves it out, because it is slow or needs an extra.
    """

    def declare(function: AssetFunction) -> DatasetAsset:
        return DatasetAsset(
            function=function,
            name=name or function.__name__,
            deps=tuple(deps),
            before=tuple(before),
            checks=tuple((checks or {}).items()),
            code_version=code_version,
            description=description or function.__doc__,
            config=config,
            kind=kind,
            partition=partition,
            optional=optional or on_request,
            on_request=on_request,
        )

    return declare
