"""The asset that writes the page about the latest release."""

import shlex
from urllib.parse import quote

import dagster as dg

from robomind_assets.defs import metadata
from robomind_assets.defs.declaration import dataset_asset
from robomind_assets.defs.resources import Robomind
from robomind_assets.pipeline.dataset_report import report_latest


@dataset_asset(deps=["release"], kind="html")
def dataset_report(context: dg.AssetExecutionContext, robomind: Robomind) -> metadata.Result:
    """One page shows the latest release: an overview, and every episode's cameras, signals and findings.

    `link` opens it under `robomind ui`. Under another Dagster server, run the `open` command.
    """
    reported = robomind.stage(context, report_latest, lock=False)
    warehouse = robomind.open(context).settings.warehouse
    command = ["robomind", "report", reported.dataset, "--warehouse", warehouse, "--open"]
    return dg.MaterializeResult(
        metadata={
            "page": dg.MetadataValue.path(reported.page),
            "link": dg.MetadataValue.url(f"/reports/{quote(reported.dataset)}/{reported.page.name}"),
            # The UI gives a path a button that copies it.
            "open": dg.MetadataValue.path(shlex.join(command)),
            "release": reported.release,
            "episodes": reported.episodes,
            "episodes_with_findings": reported.with_findings,
            "episodes_drawn": reported.recorded,
            "episodes_with_unreadable_pictures": reported.unreachable,
        }
    )
