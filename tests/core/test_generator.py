"""The generator's numbers are even, independent, and fixed by the seed, the draw and the index."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from graph_runner import run_traced
from numpy.testing import assert_array_equal

import nbtensor as nbt
from nbtensor.core import generator

COUNT = 2**16


def draw(shape=COUNT, dtype=None):
    return nbt.random.uniform(shape=shape, dtype=dtype).numpy()


def seeded(seed, shape=COUNT):
    nbt.random.seed(seed)
    return draw(shape)


def assert_even(labels, kinds):
    """Pearson's statistic is within 4.5 standard deviations: neither lumpy nor too regular."""
    counts, expected = np.bincount(labels.ravel(), minlength=kinds), labels.size / kinds
    statistic = ((counts - expected) ** 2 / expected).sum()
    assert len(counts) == kinds and abs(statistic - (kinds - 1)) < 4.5 * math.sqrt(2 * (kinds - 1))


def assert_independent(a, b):
    assert_even((a * 16).astype(int) * 16 + (b * 16).astype(int), 256)


@pytest.mark.parametrize(("dtype", "bits"), [("float16", 11), ("float32", 24), ("float64", 53)])
def test_every_byte_is_even(dtype, bits):
    numbers = draw(dtype=dtype)
    assert numbers.min() >= 0 and numbers.max() < 1
    whole = (numbers.astype(float) * 2**bits).astype(np.int64)
    for shift in range(bits - 7):
        assert_even(whole >> shift & 255, 256)


@pytest.mark.parametrize("lag", [1, 2, 3, 16, 256, 4096, 2**15])
def test_the_elements_of_a_draw_are_independent(lag):
    numbers = draw()
    assert_independent(numbers[:-lag], numbers[lag:])


def test_draws_are_independent():
    assert_independent(draw(), draw())
    firsts = np.array([draw(2) for _ in range(4000)])
    assert_independent(firsts[1:, 0], firsts[:-1, 0])
    assert_independent(firsts[1:, 0], firsts[:-1, 1])


@pytest.mark.parametrize("other", [1, 2, 2**31, 2**32, 2**63, -1])
def test_every_bit_of_the_seed_counts(other):
    assert_independent(seeded(0), seeded(other))


def test_one_seed_is_not_a_later_draw_of_another():
    starts = set()
    for seed in range(30):
        nbt.random.seed(seed)
        starts |= {draw(4).tobytes() for _ in range(30)}
    assert len(starts) == 900


def test_normal_numbers_are_normal():
    numbers = nbt.random.normal(3, 2, COUNT).numpy()
    shares = np.array([(1 + math.erf((x - 3) / 2 / math.sqrt(2))) / 2 for x in numbers.tolist()])
    assert_even((shares * 200).astype(int), 200)
    assert_independent(shares[1:], shares[:-1])


def test_whole_numbers_and_shuffles_are_even():
    assert_even(nbt.random.randint(-30, 70, COUNT).numpy() + 30, 100)
    assert_even(generator.choices(100, 256, 256), 100)
    orders = np.array([generator.permutation(4) for _ in range(2400)])
    assert_even(np.unique(orders, axis=0, return_inverse=True)[1], 24)


def test_a_number_depends_on_its_index_and_not_on_the_shape_or_the_layout():
    assert_array_equal(seeded(5, (4, 6)).ravel(), seeded(5, 100)[:24])
    masks = []
    for x in (nbt.ones((4, 6)), nbt.ones((6, 4)).T):
        nbt.random.seed(5)
        masks.append(nbt.nn.dropout(x, 0.5, training=True).tolist())
    assert masks[0] == masks[1]


def test_shuffling_has_its_own_stream():
    expected = draw(8), generator.permutation(50)
    nbt.random.seed(0)
    assert_array_equal(generator.permutation(50), expected[1])
    assert_array_equal(draw(8), expected[0])


@pytest.mark.parametrize("seed", [0, 7, 2**64 - 1])
def test_traced_code_draws_the_same_numbers(seed):
    def draws():
        return [nbt.random.uniform(shape=5), nbt.random.normal(shape=(2, 3), dtype="float64")]

    nbt.random.seed(seed)
    for found, expected in zip(run_traced(draws), draws(), strict=True):
        assert_array_equal(found, expected.numpy())


def test_threads_never_get_the_same_draw():
    with ThreadPoolExecutor(4) as pool:
        together = sorted(pool.map(lambda _: draw(4).tobytes(), range(400)))
    nbt.random.seed(0)
    assert together == sorted(draw(4).tobytes() for _ in range(400))


@pytest.mark.parametrize("count", [0, 1, generator.SMALL, generator.SMALL + 1])
def test_small_draws_made_ahead_are_the_same_numbers(count):
    def masks(seed):
        nbt.random.seed(seed)
        return [nbt.nn.dropout(nbt.ones(count), 0.5, training=True).tolist() for _ in range(70)]

    for seed in (3, 4):
        with nbt.record(keep=True):  # which needs each draw's node, so it takes the long way
            expected = masks(seed)
        assert masks(seed) == expected
