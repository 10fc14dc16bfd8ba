"""Two-pass statistics equal NumPy's, however the rows are cut into parts."""

import functools
import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from robomind_assets.dataset import statistics
from robomind_assets.dataset.statistics import QUANTILES, Counts, Summary, refine

values = arrays(np.float32, array_shapes(min_dims=2, max_dims=2, max_side=30), elements=st.floats(-1e6, 1e6, width=32))


@settings(max_examples=200)
@given(values, st.integers(1, 5))
def test_statistics_are_exact(rows, pieces):
    parts = [part for part in np.array_split(rows, pieces) if len(part)]
    summary = functools.reduce(operator.add, map(Summary.of, parts))
    ranks = summary.ranks()
    refined = functools.reduce(operator.add, (refine(part, ranks.wanted_buckets) for part in parts))
    exact = rows.astype(np.float64)
    for name, found in ranks.quantiles(refined).items():
        np.testing.assert_allclose(found, np.quantile(exact, QUANTILES[name], axis=0), rtol=1e-12, atol=1e-9)
    np.testing.assert_allclose([summary.mean, summary.std], [exact.mean(axis=0), exact.std(axis=0)], atol=1e-8)
    assert np.array_equal([summary.min, summary.max], [exact.min(axis=0), exact.max(axis=0)])


def test_a_summary_does_not_grow_with_the_rows():
    part = np.random.default_rng(0).normal(size=(20_000, 2)).astype(np.float32)
    total = functools.reduce(operator.add, (Summary.of(part + np.float32(i * 1e-4)) for i in range(50)))
    assert total.count == 1_000_000
    assert sum(len(part.keys) for part in total.buckets.parts) < 10_000


def test_adding_many_small_counts_sorts_each_key_only_a_few_times(monkeypatch):
    sizes, merged = [], statistics._merged
    monkeypatch.setattr(statistics, "_merged", lambda parts: (sizes.extend(len(k) for k, _ in parts), merged(parts))[1])
    keys = np.random.default_rng(0).integers(0, 10**6, (1000, 10))
    total = functools.reduce(operator.add, map(Counts.of, keys)).whole()
    assert np.array_equal(total, np.unique(keys, return_counts=True))
    assert sum(sizes) < 20 * keys.size
