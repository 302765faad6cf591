"""What a card says about an array, against plain NumPy on the whole array."""

import tracemalloc
import weakref
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from numpy.testing import assert_allclose, assert_array_equal

from nbtensor.display.card import blocks, summarise
from nbtensor.display.card.sources import ArraySource
from nbtensor.display.card.statistics import histogram, measure
from nbtensor.display.card.summary import SAMPLE_SIZE


@st.composite
def awkward_arrays(draw, min_dims=1):
    """Transposed and reversed, with some zeros, NaN and infinities."""
    shape = draw(array_shapes(min_dims=min_dims, max_dims=4, max_side=7))
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    array = random.normal(3, 2, shape)
    for special in draw(st.lists(st.sampled_from([0, np.nan, np.inf, -np.inf]), max_size=4)):
        array.flat[random.integers(array.size)] = special
    return array.transpose(draw(st.permutations(range(len(shape)))))[::-1]


piece_sizes = st.sampled_from([1, 5, 16, 1000])


@given(awkward_arrays(), piece_sizes)
def test_statistics_match_numpy_however_the_array_is_cut(array, piece):
    with mock.patch.object(ArraySource, "slab_size", piece):
        found = measure(array)
    flat = array.ravel()
    finite, bad = flat[np.isfinite(flat)], np.flatnonzero(~np.isfinite(flat))
    assert (found.nans, found.infinities) == (np.isnan(flat).sum(), np.isinf(flat).sum())
    assert found.zeros == (flat == 0).sum()
    assert found.first_bad_at == (bad[0] if bad.size else None)
    if finite.size:
        assert found.low == flat[found.low_at] == finite.min()
        assert found.high == flat[found.high_at] == finite.max()
        expected = finite.mean(), finite.std(), np.linalg.norm(finite)
        assert_allclose((found.mean, found.std, found.norm), expected, atol=1e-12)


@given(awkward_arrays(min_dims=2), piece_sizes)
def test_a_map_holds_the_mean_of_every_block(array, piece):
    with (
        mock.patch.object(ArraySource, "slab_size", piece),
        mock.patch.object(blocks, "_MAP_SIDE", 3),
    ):
        reader = blocks.HeatMapReader(array.shape)
        measure(array, reader)
    found = reader.picture()
    matrix, (tall, wide) = array.reshape(found.shape), found.block
    for i, j in np.ndindex(found.means.shape):
        block = matrix[i * tall : (i + 1) * tall, j * wide : (j + 1) * wide]
        finite = block[np.isfinite(block)]
        assert found.bad[i, j] == (finite.size < block.size)
        assert found.means[i, j] == pytest.approx(finite.mean() if finite.size else 0)


def test_a_line_spans_every_run():
    vector = np.random.default_rng(0).normal(size=200_000)
    vector[70_001] = np.inf
    line = summarise(vector).picture
    runs = np.where(np.isfinite(vector), vector, np.nan).reshape(-1, line.run)
    assert_array_equal(line.lows, np.nanmin(runs, 1))
    assert_array_equal(line.highs, np.nanmax(runs, 1))
    assert np.flatnonzero(line.bad).tolist() == [70_001 // line.run]


@pytest.mark.parametrize("unit", [1e-300, 1e308])
def test_extreme_floats_neither_overflow_nor_vanish(unit):
    found = summarise(np.tile([1.0, -1.0], (300, 300)) * unit).statistics
    assert (found.mean, found.std) == (0, pytest.approx(unit, abs=0))


def test_spread_survives_a_large_offset():
    assert measure(1e9 + np.tile([1.0, -1.0], 100_000)).std == pytest.approx(1)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_whole_numbers_get_bins_of_equal_width(dtype):
    array = np.arange(-120, 120).astype(dtype)
    assert histogram(array, measure(array)).counts.tolist() == [6] * 40


def test_a_histogram_matches_numpy_and_leaves_out_a_spike_of_zeros():
    array = np.maximum(np.random.default_rng(0).normal(size=5000), 0)
    bars = histogram(array, measure(array))
    assert bars.without_zeros
    assert_array_equal(bars.counts, np.histogram(array[array > 0], 40, (0, array.max()))[0])


def test_a_huge_array_is_sampled_and_indices_stay_true():
    row = np.arange(50_000.0)
    row[25_000:] = np.nan
    array = np.broadcast_to(row, (50_000, 50_000))
    summary = summarise(array)
    assert summary.sampled
    assert summary.statistics.size <= SAMPLE_SIZE
    assert array[summary.index(summary.statistics.high_at)] == summary.statistics.high
    assert np.isnan(array[summary.closeup.index])


def test_a_strided_array_is_read_without_a_copy():
    array = np.random.default_rng(0).random((40, 400, 400)).transpose(2, 0, 1)
    tracemalloc.start()
    summarise(array)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 4


@pytest.mark.parametrize("shape", [(3, 2), (100, 100), (1000,)])
def test_a_summary_does_not_keep_its_array_alive(shape):
    array = np.full(shape, np.nan)
    watcher, summary = weakref.ref(array), summarise(array)
    del array
    assert watcher() is None
    assert summary.statistics.nans == np.prod(shape)


@given(awkward_arrays(), piece_sizes)
def test_masked_values_are_counted_and_nothing_else(array, piece):
    masked = np.ma.array(array, mask=np.random.default_rng(1).random(array.shape) < 0.3)
    with mock.patch.object(ArraySource, "slab_size", piece):
        found = measure(masked)
    seen = masked.compressed()
    finite = seen[np.isfinite(seen)]
    assert (found.masked, found.finite) == (masked.mask.sum(), finite.size)
    assert (found.nans, found.zeros) == (np.isnan(seen).sum(), (seen == 0).sum())
    if finite.size:
        assert masked.ravel()[found.low_at] == finite.min()
        assert masked.ravel()[found.high_at] == finite.max()
        assert_allclose((found.mean, found.std), (finite.mean(), finite.std()), atol=1e-12)


@pytest.mark.parametrize(
    ("centre", "spread"), [(0, 1), (5, 1), (1e4, 0.01), (0, 1e-30), (1e37, 1e37), (0, 1e-42)]
)
def test_a_large_float32_array_has_the_figures_of_float64(centre, spread):
    array = np.random.default_rng(0).normal(centre, spread, (700, 1001)).astype("float32")
    found, wide = measure(array), array.astype("float64")
    assert (found.low, found.high) == (wide.min(), wide.max())
    assert found.mean == pytest.approx(wide.mean(), rel=1e-7, abs=1e-8 * spread)
    assert found.std == pytest.approx(wide.std(), rel=1e-5, abs=0)


@pytest.mark.parametrize("shape", [(300,), (30, 40), (700, 900)])
@pytest.mark.parametrize("value", [1e6, -40.0])
def test_an_outlier_is_found_and_does_not_squash_the_histogram(shape, value):
    array = np.random.default_rng(0).normal(size=shape)
    assert summarise(array).closeup is None
    array.flat[217] = value
    summary = summarise(array)
    assert summary.closeup.index == np.unravel_index(217, shape)
    assert -6 < summary.histogram.low < summary.histogram.high < 6


def test_one_value_among_zeros_is_an_outlier_but_a_diagonal_is_not():
    array = np.zeros((1500, 1500), "float32")
    array[5, 1000] = 1
    assert summarise(array).closeup.index == (5, 1000)
    assert summarise(np.eye(1500)).closeup is None
