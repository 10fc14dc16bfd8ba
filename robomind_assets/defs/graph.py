"""Declared assets as Dagster's, with every name under one key prefix so that two warehouses can share a project."""

import inspect
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dagster as dg

from robomind_assets.defs import backfills, metadata, partitions
from robomind_assets.defs.declaration import DatasetAsset
from robomind_assets.model.errors import RobomindError, unknown

BUILD_JOB = "build_release"


@dataclass(frozen=True)
class Graph:
    declared: tuple[DatasetAsset, ...]
    prefix: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        names = [asset.name for asset in self.declared]
        for asset in self.declared:
            if names.count(asset.name) > 1:
                raise RobomindError(f"Two assets are named {asset.name}. Rename one of them.")
            for name in (*asset.deps, *asset.before):
                if name not in names:
                    raise unknown("asset", name, names)

    def key(self, asset: str) -> dg.AssetKey:
        return dg.AssetKey([*self.prefix, asset])

    def name(self, plain: str) -> str:
        """Of a job, a sensor, a resource or anything else whose name must be unique in a Dagster project."""
        return "_".join([*self.prefix, plain])

    def partitions(self, partition: str = "dataset") -> dg.DynamicPartitionsDefinition:
        return partitions.AnyName(name=self.name(f"robomind_{partition}"))

    def deps(self, asset: DatasetAsset) -> list[str]:
        return [*asset.deps, *(other.name for other in self.declared if asset.name in other.before)]

    def upstream(self, names: Sequence[str]) -> set[str]:
        """The named assets, and all that they are made from."""
        parents = {parent for asset in self.declared if asset.name in names for parent in self.deps(asset)}
        return {*names, *(self.upstream(list(parents)) if parents else ())}

    @cached_property
    def assets(self) -> list[dg.AssetsDefinition]:
        return [self.define(asset) for asset in self.declared]

    def job(self, name: str, assets: Sequence[str], description: str | None = None) -> Any:
        # Stages have their own workers. A process per step would add seconds to each and let other runs in between.
        selection = dg.AssetSelection.assets(*map(self.key, assets))
        return dg.define_asset_job(
            self.name(name), selection, description=description, executor_def=dg.in_process_executor
        )

    def define(self, asset: DatasetAsset) -> dg.AssetsDefinition:
        key, partitions_def = self.key(asset.name), self.partitions(asset.partition)
        # Unpartitioned, a check would show whichever dataset was built last.
        with warnings.catch_warnings(action="ignore", category=dg.PreviewWarning):
            checks = [
                dg.AssetCheckSpec(name, asset=key, description=description, partitions_def=partitions_def)
                for name, description in asset.checks
            ]

        description = asset.description and inspect.cleandoc(asset.description)
        spec = dg.AssetSpec(
            key,
            deps=[self.key(name) for name in self.deps(asset)],
            description=description,
            code_version=asset.code_version,
            partitions_def=partitions_def,
            group_name=self.name("robomind"),
            kinds={asset.kind},
            skippable=asset.optional,
        )

        @dg.multi_asset(
            name=key.to_python_identifier(),
            description=description,
            specs=[spec],
            check_specs=checks,
            config_schema=asset.config.to_fields_dict() if asset.config else None,
            required_resource_keys={self.name("robomind")},
            # Dagster lets a step leave its checks out only if they can be selected one by one.
            can_subset=asset.optional and bool(checks),
        )
        def compute(context: dg.AssetExecutionContext) -> Iterator[Any]:
            left_out = self._left_out(context)
            backfills.leave_out(context, left_out)
            if key in left_out:
                context.log.info(f'"Materialize all" leaves out {asset.name}. Select it alone to materialize it.')
                return
            config = [asset.config(**context.op_execution_context.op_config)] if asset.config else []
            result = asset.function(context, getattr(context.resources, self.name("robomind")), *config)
            if result is None and asset.optional:
                return
            result = metadata.under_prefix(result or dg.MaterializeResult(), self.prefix)
            if key in context.selected_asset_keys:
                yield result._replace(check_results=[])
            selected = {check.name for check in context.selected_asset_check_keys}
            yield from (check for check in result.check_results if check.check_name in selected)

        return compute

    def _left_out(self, context: dg.AssetExecutionContext) -> set[dg.AssetKey]:
        """The assets that are made on request, if the run selects all of them and the release."""
        on_request = {self.key(asset.name) for asset in self.declared if asset.on_request}
        everything = on_request | {self.key("release")}
        return on_request if everything <= context.job_def.asset_layer.selected_asset_keys else set()
