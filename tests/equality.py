"""Whether two warehouses hold the same dataset, as pypaimon's own reader sees them."""

import numpy as np

import robomind_assets as rm
from robomind_assets.lake.database import Database


def frames(warehouse, dataset):
    """Every column of every live row, pictures included, by episode and frame."""
    builder = Database(str(warehouse), dataset).table("frames").handle.new_read_builder()
    table = builder.new_read().to_arrow(builder.new_scan().plan().splits())
    return table.sort_by([("episode_index", "ascending"), ("frame_index", "ascending")])


def assert_same_dataset(one, other, dataset):
    assert frames(one, dataset).equals(frames(other, dataset))
    first, second = rm.open(one, dataset), rm.open(other, dataset)
    assert first.episodes().equals(second.episodes())
    assert first.rejected().equals(second.rejected())
    for feature, statistics in first.statistics().items():
        for name, values in statistics.items():
            # Sums are taken per file group, and the groups differ.
            tolerance = 1e-12 if name in ("mean", "std") else 0
            np.testing.assert_allclose(second.statistics()[feature][name], values, rtol=tolerance, atol=tolerance)
