"""Where NumPy has a quicker way for the usual case, it gives what the general rule gives."""

import numpy as np
import pytest
from graph_runner import run_traced
from numpy.testing import assert_allclose

import nbtensor as nbt
from nbtensor import nn, optim


def assert_eager_is_traced(function, *arrays):
    def everything():
        value, gradients = nbt.value_and_grad(function, range(len(arrays)))(*arrays)
        return [value, *gradients]

    for found, expected in zip(everything(), run_traced(everything), strict=True):
        assert_allclose(found.numpy(), expected, 1e-10, 1e-12, strict=True)


@pytest.mark.parametrize("samples", [1, 2, 40])
@pytest.mark.parametrize("classes", [1, 3, 30])
def test_a_linear_layer_under_cross_entropy(samples, classes):
    rng = np.random.default_rng(0)
    target = rng.integers(0, classes, samples)
    arrays = [rng.normal(size=shape) for shape in ((samples, 5), (classes, 5), (classes,))]
    assert_eager_is_traced(lambda *xs: nn.cross_entropy(nn.linear(*xs), target), *arrays)
    assert_eager_is_traced(lambda *xs: nn.relu(nn.linear(*xs)), *arrays[:2])


@pytest.mark.parametrize("samples", [1, 40])
def test_cross_entropy_at_the_edges(samples):
    scores = np.tile([0.0, -np.inf, 800.0], (samples, 1))
    loss, gradient = nbt.value_and_grad(nn.cross_entropy)(scores, np.zeros(samples, int))
    assert loss.item() == 800
    assert_allclose(gradient.numpy() * samples, [[-1, 0, 1]] * samples)
    for label in (-1, 3):
        with pytest.raises(nbt.LabelError, match=f"label {label}"):
            nn.cross_entropy(nbt.tensor(scores), nbt.full(samples, label))


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_a_step_in_place_follows_the_rule_and_spares_the_graph(momentum):
    class ByTheRule(optim.SGD):
        pass

    found = []
    for kind in (optim.SGD, ByTheRule):
        w = nn.Parameter([1.0, -2.0])
        optimizer = kind([w], lr=0.1, momentum=momentum)
        for _ in range(3):
            with nbt.record():
                loss = (w * w).sum()
            loss.backward(retain_graph=True)
            before = w.grad.tolist()
            optimizer.step()
            assert w.grad.tolist() == before
            loss.backward()
            assert w.grad.tolist() == before
        found.append(w.tolist())
    assert found[0] == found[1]
