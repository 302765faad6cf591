"""gradcheck passes what is right, and names what is wrong."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn

A = np.random.default_rng(0).normal(size=(3, 3))
X = np.array([0.3, -1.2, 0.8])


def test_gradcheck_passes_what_is_right():
    layer, x = nn.Linear(3, 4), nbt.tensor(A, "float32")
    with nbt.train_mode():
        assert nbt.gradcheck(
            lambda x, y: nn.cross_entropy(nn.dropout(layer(x)), y), x, np.arange(3), order=3
        )
    assert nbt.gradcheck(lambda p, k: nbt.topk(p["a"] * p["b"], k), {"a": X, "b": 2.0}, 2)
    assert nbt.gradcheck(nbt.tanh, np.linspace(-1, 1, 5000), order=2)
    assert layer.weight.grad is None and x.dtype == nbt.float32


def leaky(x):
    """The square, but no gradient flows through one factor of element 1."""
    other = x.copy()
    other[1] = x[1].detach()
    return x * other


def test_gradcheck_names_the_derivative_that_is_wrong():
    message = r"result at \[1\] by argument 1 at \[1\] is -1.2 by .* -2.4 by .*\(1 of 9"
    with pytest.raises(nbt.GradientError, match=message):
        nbt.gradcheck(lambda _, x: leaky(x), "unused", X)
    with pytest.raises(nbt.GradientError, match="along a random direction"):
        nbt.gradcheck(leaky, np.ones(5000))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_gradcheck_fails_on_nan():
    with pytest.raises(nbt.GradientError, match=r"at \[1\] is nan"):
        nbt.gradcheck(lambda x: nbt.where(x > 0, nbt.sqrt(x), 0), X)


@pytest.mark.parametrize(
    "rule", [lambda g, x: g * 2 * x.detach(), lambda g, x: g.detach() * 2 * x], ids=["x", "g"]
)
def test_gradcheck_finds_a_fault_of_the_second_order(rule):
    class Square(nbt.Function):
        def forward(self, x):
            return x * x

        def backward(self, g, out, x):
            return rule(g, x)

    assert nbt.gradcheck(Square(), X)
    with pytest.raises(nbt.GradientError, match="at order 2"):
        nbt.gradcheck(Square(), X, order=2)
