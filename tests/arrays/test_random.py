"""Each sampler against its distribution. The seed is fixed, so the verdicts are too."""

import itertools
from collections import Counter

import numpy as np
import pytest
from scipy import stats

import nbtensor as nbt
from nbtensor import random
from nbtensor.capture.tracing import Trace
from nbtensor.core.modes import Switch

N = 20_000
CONTINUOUS = [
    (lambda: random.uniform(-1, 3, N), stats.uniform(-1, 4)),
    (lambda: random.normal(2, 3, N), stats.norm(2, 3)),
    (lambda: random.exponential(2, N), stats.expon(0, 2)),
    (lambda: random.gumbel(1, 2, N), stats.gumbel_r(1, 2)),
    (lambda: random.gamma(0.3, 2, N), stats.gamma(0.3, 0, 2)),
    (lambda: random.gamma(7, 1, N), stats.gamma(7)),
    (lambda: random.beta(0.5, 2, N), stats.beta(0.5, 2)),
]
DISCRETE = [
    (lambda: random.bernoulli(0.2, N), [0.8, 0.2]),
    (lambda: random.randint(3, shape=N), [1 / 3] * 3),
    (lambda: random.choice(nbt.arange(4), N), [0.25] * 4),
    (lambda: random.choice(4, N, p=[1, 0, 3, 0]), [0.25, 0, 0.75, 0]),
    (lambda: random.categorical([np.log(3), -np.inf, 0], N), [0.75, 0, 0.25]),
]


@pytest.mark.parametrize(("draw", "law"), CONTINUOUS)
def test_continuous(draw, law):
    x = draw()
    assert (x.shape, x.dtype) == ((N,), nbt.float32)
    assert stats.kstest(x.numpy(), law.cdf).pvalue > 0.01


@pytest.mark.parametrize(("draw", "chances"), DISCRETE)
def test_discrete(draw, chances):
    shares = np.bincount(draw().numpy().astype(int), minlength=len(chances)) / N
    np.testing.assert_allclose(shares, chances, rtol=0.05)


@pytest.mark.parametrize("draw", [draw for draw, _ in CONTINUOUS + DISCRETE])
def test_a_seed_repeats_a_draw_and_it_can_be_traced(draw):
    first, second = draw(), draw()
    random.seed(0)
    assert draw().tolist() == first.tolist() != second.tolist()
    with Switch(trace=Trace()):
        assert draw().shape == (N,)


def test_every_order_is_as_likely():
    orders = Counter(tuple(random.permutation(3).tolist()) for _ in range(1200))
    assert set(orders) == set(itertools.permutations(range(3)))
    assert stats.chisquare(list(orders.values())).pvalue > 0.01


def test_shuffle_moves_whole_rows():
    x = nbt.arange(40).reshape(20, 2)
    rows = x.tolist()
    random.shuffle(x)
    assert sorted(x.tolist()) == rows != x.tolist()


def test_weighted_choice_without_replacement():
    picks = [random.choice(3, 2, False, [9, 0, 1]).tolist() for _ in range(400)]
    assert picks.count([0, 2]) + picks.count([2, 0]) == 400
    assert 20 < picks.count([2, 0]) < 60


def test_multivariate_normal():
    x = random.multivariate_normal([1.0, -1.0], [[2.0, 0.8], [0.8, 1.0]], N).numpy()
    np.testing.assert_allclose(x.mean(0), [1, -1], atol=0.05)
    np.testing.assert_allclose(np.cov(x.T), [[2, 0.8], [0.8, 1]], atol=0.05)


def test_gradients_reach_scales_but_not_concentrations():
    x, gradient = nbt.value_and_grad(lambda scale: random.gamma(3, scale, 5))(2.0)
    assert gradient.item() == pytest.approx(x.sum().item() / 2)
    with pytest.raises(nbt.GradientError, match="concentration"):
        nbt.grad(random.gamma)(2.0)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: random.bernoulli(1.5), "0 to 1"),
        (lambda: random.bernoulli([0.5, np.nan]), "0 to 1"),
        (lambda: random.exponential(-1), "0 or more"),
        (lambda: random.beta(0, 1), "above 0"),
        (lambda: random.categorical([-np.inf, -np.inf]), "finite"),
        (lambda: random.choice(3, 4, replace=False), "4 from 3"),
        (lambda: random.choice(3, 2, False, [1, 0, 0]), "at least 2"),
        (lambda: random.choice(3, p=[1, 1]), "one weight for each"),
        (lambda: random.normal(nbt.zeros((3, 2)), shape=2), "do not fit"),
        (lambda: random.randint(300, dtype="uint8"), "uint8"),
    ],
)
def test_bad_parameters_are_refused(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_randint_takes_none_for_its_default_dtype():
    assert random.randint(0, 5, 3, dtype=None).dtype == nbt.int64
