import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbtensor.display import numbers, palette


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0.81, "0.810"),
        (-1.874, "−1.87"),
        (233.0, "233"),
        (2.0, "2"),
        (9.996, "10.0"),
        (0.001, "0.00100"),
        (1e-4, "1e−4"),
        (-2.346e-7, "−2.35e−7"),
        (999_999.7, "1e6"),
        (0.0, "0"),
        (-0.0, "0"),
        (float("nan"), "NaN"),
        (float("-inf"), "−inf"),
    ],
)
def test_a_number_has_three_significant_digits(value, text):
    assert numbers.number(value) == text


@given(st.floats(-1e308, 1e308, allow_subnormal=False))
def test_a_number_reads_back_to_within_half_a_percent(value):
    assert float(numbers.number(value).replace("−", "-")) == pytest.approx(value, rel=5e-3, abs=0)


def test_a_grid_shares_the_decimals_of_its_largest_value():
    decimals = numbers.shared_decimals(2.24)
    assert [numbers.fixed(v, decimals) for v in (2.24, -0.4, 0.0)] == ["2.24", "−0.40", "0"]


@pytest.mark.parametrize(
    ("values", "texts"),
    [
        ([1000, 0.4, -0.3, 0.002, 12.6], ["1000", "0.4", "−0.3", "0.002", "13"]),
        ([2.5, 1e-7, -0.004], ["2.50", "1e−7", "−0.004"]),
        ([123456789.0, 7.0, 0.5], ["123456789", "7", "0.500"]),
    ],
)
def test_a_grid_turns_no_number_into_0_and_shortens_no_id(values, texts):
    decimals = numbers.shared_decimals(max(values))
    assert [numbers.fixed(value, decimals) for value in values] == texts


def test_counts_shapes_shares_and_bytes():
    assert numbers.count(16_777_216) == "16,777,216"
    assert [numbers.count(n, "value") for n in (1, 2)] == ["1 value", "2 values"]
    assert [numbers.shape(s) for s in [(), (4096,), ("n", 2)]] == ["()", "(4096,)", "(n, 2)"]
    shares = [numbers.percent(share) for share in (0, 1e-9, 0.0234, 1 - 1e-9, 1)]
    assert shares == ["0.0%", "<0.1%", "2.3%", ">99.9%", "100.0%"]
    sizes = [numbers.byte_size(n) for n in (0, 24, 1000, 1536, 64 << 20)]
    assert sizes == ["0 B", "24 B", "1000 B", "1.5 KiB", "64 MiB"]


def test_a_tint_shows_sign_and_size():
    assert palette.tint(2, 2) == palette.translucent(palette.POSITIVE, 0.52)
    assert palette.tint(-1, 2) == palette.translucent(palette.NEGATIVE, 0.29)
    assert palette.tint(-2, 2, palette.GRADIENT) == palette.translucent(palette.GRADIENT, 0.52)
    assert palette.tint(0, 2) == palette.ZERO
