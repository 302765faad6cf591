"""vmap and the Jacobians keep to the GPU, and give the CPU's numbers."""

import numpy as np
import pytest
from on_both import assert_as_on_cpu

import nbtensor as nbt
from nbtensor import nn


def loss(w, x):
    hidden = nn.max_pool2d(nn.conv2d(x[None], w), 2).reshape(-1)
    return (nn.dropout(hidden, 0.5) ** 2).sum() + nbt.sort(hidden)[1] / 3


def per_sample(w, xs):
    with nbt.train_mode():
        return nbt.vmap(nbt.grad(loss), (None, 0))(w, xs)


@pytest.mark.parametrize(
    "function",
    [
        per_sample,
        lambda w, xs: nbt.hessian(loss)(w, xs[0]),
        lambda w, xs: nbt.jvp(loss, (w, xs[0]), (w, xs[1]))[1],
    ],
    ids=["vmap", "hessian", "jvp"],
)
def test_transforms_are_as_on_the_cpu(gpu, function):
    rng = np.random.default_rng(0)
    assert_as_on_cpu(gpu, function, rng.normal(size=(2, 1, 2, 2)), rng.normal(size=(3, 1, 5, 5)))
