"""One partition per dataset. Our uses of Dagster beyond its stable, documented surface are here."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import dagster as dg

from robomind_assets.settings import DATASET_NAME

NAME = "robomind_dataset"


class _AnyDataset(dg.DynamicPartitionsDefinition):
    """Accepts a dataset that no sensor has registered yet, as on a cold command line or in a test."""

    def has_partition_key(self, partition_key: str, *arguments: Any, **options: Any) -> bool:
        return re.fullmatch(DATASET_NAME, partition_key) is not None


datasets = _AnyDataset(name=NAME)


def dataset_asset(
    deps: Sequence[str] = (), checks: Sequence[str] = (), group: str = "robomind", kind: str = "paimon", **options: Any
) -> Callable[[Callable[..., Any]], dg.AssetsDefinition]:
    """`dg.asset` with one partition per dataset. Assets pass data through their tables, never through Dagster."""

    def decorate(function: Callable[..., Any]) -> dg.AssetsDefinition:
        # Unpartitioned, a check would show whichever dataset was built last.
        with warnings.catch_warnings(action="ignore", category=dg.PreviewWarning):
            specs = [dg.AssetCheckSpec(name, asset=function.__name__, partitions_def=datasets) for name in checks]
        asset: dg.AssetsDefinition = dg.asset(
            deps=deps, check_specs=specs, partitions_def=datasets, group_name=group, kinds={kind}, **options
        )(function)
        return asset

    return decorate
