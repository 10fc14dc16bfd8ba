"""The asset that checks episodes, with a Dagster check for each family of findings."""

from collections import Counter

import dagster as dg

from robomind_assets.defs import metadata
from robomind_assets.defs.declaration import dataset_asset
from robomind_assets.defs.resources import Robomind
from robomind_assets.model.layout import digest
from robomind_assets.model.records import FINDING_FAMILIES, QualityRow
from robomind_assets.pipeline.episode_quality import check_episodes

CHECKS = {
    name: f"No episode has a finding of these kinds: {', '.join(kinds)}." for name, kinds in FINDING_FAMILIES.items()
} | {"pictures_read": "Every episode's pictures could be read for the checks."}


@dataset_asset(deps=["frames"], checks=CHECKS)
def episode_quality(context: dg.AssetExecutionContext, robomind: Robomind) -> metadata.Result:
    """One row holds the findings of one episode: what is suspect, in which stream and frames, and how badly."""
    checked = robomind.stage(context, check_episodes)
    found = [(row.episode_key, finding) for row in checked.rows for finding in row.findings]
    found.sort(key=lambda pair: -pair[1]["severity"])
    checks = [
        metadata.warning(
            name,
            "findings",
            ("Episode", "Kind", "Frames", "Finding"),
            [
                (key, finding["kind"], f"{finding['start_frame']}-{finding['end_frame']}", finding["message"])
                for key, finding in found
                if finding["kind"] in kinds
            ],
        )
        for name, kinds in FINDING_FAMILIES.items()
    ]
    unread = [[key] for key in checked.unread]
    checks.append(metadata.warning("pictures_read", "episodes whose pictures could not be read", ["Episode"], unread))
    return metadata.materialized(
        robomind.open(context),
        QualityRow.table,
        len(checked.rows),
        checks,
        digest(found),
        episodes_measured=checked.measured,
        episodes_with_findings=sum(bool(row.findings) for row in checked.rows),
        state_lag_seconds=checked.lag_seconds,
        findings_by_kind=dg.MetadataValue.json(dict(Counter(finding["kind"] for _, finding in found))),
    )
