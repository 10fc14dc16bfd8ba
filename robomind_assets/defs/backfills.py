"""Taking skipped assets out of a backfill, which is what "Materialize all" starts for several datasets.

Dagster fails a backfill unless every asset that it selects is materialized, even if all of its runs succeed. It has no
setting for an asset that is left out of "Materialize all", so a run that skips assets changes its backfill's selection.
"""

from collections.abc import Set

import dagster as dg
from dagster._core.storage.tags import BACKFILL_ID_TAG


def leave_out(context: dg.AssetExecutionContext, skipped: Set[dg.AssetKey]) -> None:
    """Call this in every step: the daemon may have read the backfill just before, and then writes it back as it was."""
    name = context.run.tags.get(BACKFILL_ID_TAG)
    backfill = context.instance.get_backfill(name) if name else None
    if not backfill or not (state := backfill.asset_backfill_data) or not skipped & state.target_subset.asset_keys:
        return
    kept = state.target_subset.asset_keys - skipped
    state = state._replace(
        target_subset=state.target_subset.filter_asset_keys(kept),
        requested_subset=state.requested_subset.filter_asset_keys(kept),
    )
    selection = [key for key in backfill.asset_selection or () if key in kept]
    context.instance.update_backfill(backfill._replace(asset_backfill_data=state, asset_selection=selection))
