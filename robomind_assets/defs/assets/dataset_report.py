"""The asset that writes the page about the latest release."""

import shlex

import dagster as dg

from robomind_assets.defs import metadata
from robomind_assets.defs.declaration import dataset_asset
from robomind_assets.defs.resources import Robomind
from robomind_assets.pipeline.dataset_report import report_latest


@dataset_asset(deps=["release"], kind="html")
def dataset_report(context: dg.AssetExecutionContext, robomind: Robomind) -> metadata.Result:
    """One page shows the latest release: an overview, and every episode's cameras, signals and findings.

    Browsers refuse a link from this UI to a file. Copy `page` into the address bar, or run the `open` command.
    """
    reported = robomind.stage(context, report_latest, lock=False)
    warehouse = robomind.open(context).settings.warehouse
    command = ["robomind", "report", reported.dataset, "--warehouse", warehouse, "--open"]
    return dg.MaterializeResult(
        metadata={
            "page": dg.MetadataValue.path(reported.page),
            "link": dg.MetadataValue.url(reported.url),
            # The UI gives a path a button that copies it.
            "open": dg.MetadataValue.path(shlex.join(command)),
            "release": reported.release,
            "episodes": reported.episodes,
            "episodes_with_findings": reported.with_findings,
            "episodes_drawn": reported.recorded,
            "episodes_with_unreadable_pictures": reported.unreachable,
        }
    )
