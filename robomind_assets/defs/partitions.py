"""One partition per dataset."""

import re
from typing import Any

import dagster as dg

from robomind_assets.settings import DATASET_NAME

NAME = "robomind_dataset"


class AnyName(dg.DynamicPartitionsDefinition):
    """Accepts a dataset that no sensor has registered yet, as on a cold command line."""

    def has_partition_key(self, partition_key: str, *arguments: Any, **options: Any) -> bool:
        return re.fullmatch(DATASET_NAME, partition_key) is not None


def name_in(context: dg.AssetExecutionContext) -> str:
    """The name of the running asset's partitions, which holds any key prefix."""
    definition = context.assets_def.partitions_def
    assert isinstance(definition, AnyName)
    return str(definition.name)
