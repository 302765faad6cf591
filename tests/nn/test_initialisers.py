"""Weights start from the distributions that their initialisers promise."""

import math

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn
from nbtensor.nn import init

SHAPE, FAN_IN, FAN_OUT = (100, 25, 2, 2), 100, 400


def drawn(fill, *args, shape=SHAPE, **options):
    weight = nn.Parameter(nbt.zeros(shape))
    with nbt.record():
        assert fill(weight, *args, **options) is weight
    return weight.numpy().astype(float)


@pytest.mark.parametrize(
    ("fill", "options", "variance"),
    [
        (init.uniform_, {"a": -3, "b": 3}, 3),
        (init.normal_, {"std": 2}, 4),
        (init.xavier_uniform_, {"gain": 2}, 8 / (FAN_IN + FAN_OUT)),
        (init.xavier_normal_, {}, 2 / (FAN_IN + FAN_OUT)),
        (init.kaiming_uniform_, {"a": 2}, 0.4 / FAN_IN),
        (init.kaiming_normal_, {"mode": "fan_out", "nonlinearity": "tanh"}, 25 / 9 / FAN_OUT),
    ],
)
def test_mean_variance_and_shape_of_the_distribution(fill, options, variance):
    z = drawn(fill, **options) / math.sqrt(variance)
    assert (z.mean(), z.var()) == pytest.approx((0, 1), abs=0.04)
    assert (abs(z).max() < 1.74) == ("uniform" in fill.__name__)


@pytest.mark.parametrize(("a", "b"), [(-2, 2), (-0.5, 3), (10, 11), (-math.inf, -20)])
def test_truncated_normal_has_the_right_mean_even_far_in_a_tail(a, b):
    z = (drawn(init.trunc_normal_, 1, 2, 1 + 2 * a, 1 + 2 * b) - 1) / 2
    grid = np.linspace(max(a, -25), b, 100_001)
    assert a <= z.min() < z.max() <= b
    assert z.mean() == pytest.approx(
        np.average(grid, weights=np.exp(-(grid**2) / 2)), abs=0.03 * z.std()
    )


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (4, 2, 2)])
def test_orthogonal(shape):
    w = drawn(init.orthogonal_, 2, shape=shape).reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svd(w, compute_uv=False), 2, 1e-5)


def test_constants():
    assert drawn(init.eye_, shape=(2, 3)).tolist() == [[1, 0, 0], [0, 1, 0]]
    assert drawn(init.ones_, shape=2).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("layer", "name", "bound"),
    [
        (nn.Linear(100, 50), "weight", 0.1),
        (nn.Conv2d(8, 50, 5, groups=2), "weight", 0.1),
        (nn.ConvTranspose2d(50, 4, 5), "weight", 0.1),
        (nn.LSTM(9, 100), "weight_ih_l0", 0.1),
        (nn.MultiheadAttention(150, 1), "in_proj_weight", 0.1),
    ],
)
def test_layers_start_within_pytorchs_bounds(layer, name, bound):
    assert abs(getattr(layer, name)).max().item() == pytest.approx(bound, 0.01)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: init.xavier_normal_(nbt.zeros(3)), "for a bias"),
        (lambda: init.kaiming_normal_(nbt.zeros(SHAPE), mode="in"), "fan_in"),
        (lambda: init.calculate_gain("swish"), "relu"),
        (lambda: init.trunc_normal_(nbt.zeros(3), a=1, b=0), "a < b"),
        (lambda: init.trunc_normal_(nbt.zeros(3), std=0.01, a=1, b=2), "never reaches"),
    ],
)
def test_bad_input_gets_a_clear_error(call, words):
    with pytest.raises(ValueError, match=words):
        call()
