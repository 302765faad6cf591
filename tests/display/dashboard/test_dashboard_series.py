"""Thinning and axes: what is drawn must be true of every value."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbtensor.display.dashboard import DashboardState, axes
from nbtensor.display.dashboard.curves import value_axis
from nbtensor.display.dashboard.series import BUCKETS, Series

seeded = settings(derandomize=True, deadline=None, max_examples=60)


def series_of(values):
    return Series().extended(range(1, len(values) + 1), values)


@seeded
@given(length=st.integers(1, 3000), pieces=st.integers(1, 9), seed=st.integers(0, 99))
def test_buckets_match_the_raw_values_however_they_arrive(length, pieces, seed):
    random = np.random.default_rng(seed)
    steps, values = np.arange(1, length + 1), random.normal(size=length)
    values[random.random(length) < 0.2] = np.nan
    series = Series()
    for part in np.array_split(np.arange(length), pieces):
        series = series.extended(steps[part], values[part])

    points, buckets = series.points(), steps // series.width
    if 2 * (buckets == buckets[-1]).sum() <= (buckets == buckets[-1] - 1).sum():
        buckets = np.minimum(buckets, buckets[-1] - 1)  # a few last values join those before them
    assert len(points.step) == len(set(buckets)) <= BUCKETS
    for i, bucket in enumerate(np.unique(buckets)):
        raw = values[buckets == bucket]
        good = raw[~np.isnan(raw)]
        expected = (good.min(), good.mean(), good.max()) if good.size else (np.nan,) * 3
        np.testing.assert_allclose((points.low[i], points.mean[i], points.high[i]), expected)
        assert points.bad[i] == (good.size < raw.size)
        assert points.step[i] == steps[buckets == bucket].mean()


def test_one_spike_in_a_million_steps_is_kept():
    values = np.ones(1_000_000)
    values[[123_456, 765_432]] = 50, 0.01
    series = series_of(values)
    points = series.points()
    assert (points.high.max(), points.low.min()) == (50, 0.01)
    assert abs(points.step[points.high.argmax()] - 123_456) < series.width


def test_bad_values_are_counted_and_stay_off_the_axis():
    series = series_of([1.0, math.nan, math.inf, 3.0])
    assert (series.nans, series.infinities, series.first_bad[0]) == (1, 1, 2)
    assert series.points().bad.tolist() == [False, True, True, False]
    axis = value_axis("loss", [series], 6)
    assert 0.8 < axis.low < 1 and 3 < axis.high < 3.2


@pytest.mark.parametrize("steps", [1, 160, 161, 10_000, 999_999])
def test_a_planned_series_never_changes_its_buckets(steps):
    planned = Series.planned(steps)
    assert planned.extended([steps], [1.0]).width == planned.width


@pytest.mark.parametrize(
    ("values", "log"),
    [([2.3, 0.9], False), ([10, 0.01], True), ([10, 0.01, 0], True), ([10, 0.01, -1], False)],
)
def test_the_scale_is_logarithmic_for_a_wide_range_with_no_negative(values, log):
    assert value_axis("loss", [series_of(values)], 6).log is log


@seeded
@given(st.lists(st.floats(), min_size=1, max_size=4), st.sampled_from(["loss", "accuracy"]))
def test_any_values_get_an_axis_whose_labels_tell_the_truth(values, name):
    series = series_of(values)
    axis = value_axis(name, [series], 6)
    assert axis.low < axis.high and len(axis.ticks) <= 6
    assert len({label for _, label in axis.ticks}) == len(axis.ticks)
    for value, label in axis.ticks:
        read = float(label.replace("−", "-").replace(",", "").replace("%", "e-2"))
        assert read == pytest.approx(value, rel=1e-9, abs=0)
    if series.low <= series.high:
        assert 0 <= axis.place(series.low) <= axis.place(series.high) <= 1


@pytest.mark.parametrize("most", [3, 5, 6])
def test_an_axis_has_at_least_two_labels(most):
    for low, ratio in 10 ** np.random.default_rng(0).uniform([-3, 0.001], [1, 3], (300, 2)):
        first, share = round(100 * low), low / 11
        for axis in (
            axes.linear(low, low * ratio, most),
            axes.logarithmic(low, low * ratio, most),
            axes.shares(share, min(share * ratio, 1), most),
            axes.steps(first + round(ratio), most, first),
        ):
            assert 2 <= len({label for _, label in axis.ticks}) == len(axis.ticks) <= most


def test_steps_are_labelled_in_whole_round_numbers():
    def labels(last):
        return [label for _, label in axes.steps(last, 6).ticks]

    assert labels(2) == ["step 0", "1", "2"]
    assert labels(3000) == ["step 0", "1,000", "2,000", "3,000"]
    assert labels(250_000) == ["step 0", "50k", "100k", "150k", "200k", "250k"]
    assert [axes.room_for(step) for step in (0, 11, 100, 101, 8001)] == [10, 15, 100, 150, 10_000]


def test_zooming_in_shows_single_steps_and_follows_the_run():
    state, values = (
        DashboardState(total_steps=100_000),
        np.random.default_rng(0).random(100_000).tolist(),
    )
    for steps in (50_020, 100_000):
        state.catch_up("loss", range(1, steps + 1), values)
        points = state.within("loss", (50_000, 50_100)).points()
        assert points.step.tolist() == list(range(50_000, min(steps, 50_100) + 1))
        assert points.mean.tolist() == values[49_999 : min(steps, 50_100)]
    labels = [label for _, label in axes.steps(5_000_100, 3, 5_000_000).ticks]
    assert labels == ["step 5,000,000", "5,000,050", "5,000,100"]


def test_smoothing_calms_noise_without_lag_and_keeps_gaps():
    line = np.arange(200.0)
    values = line + np.tile([5, -5], 100)
    values[100] = np.nan
    points = series_of(values).points()
    calm = points.smoothed(0.5, log=False)
    np.testing.assert_allclose(calm[20:80], line[20:80], atol=0.01)
    assert np.isnan(calm).nonzero()[0].tolist() == [100]
    np.testing.assert_array_equal(points.smoothed(0, log=False), values)


@pytest.mark.parametrize("values", [[2.0, 2.1], [1.0, 1.0], [-1.0, 5.0], [0.5, 3.0]])
def test_any_positive_values_can_have_a_log_scale(values):
    axis = value_axis("loss", [series_of(values)], 6, log=True)
    assert axis.log and 0 < axis.low < max(values) < axis.high and axis.ticks
