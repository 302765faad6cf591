"""The health of the layers, as it is read from a loop of one's own."""

import math

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn
from nbtensor.training.monitor.health import LoopHealth


def measured(model, gradients, growth=1.01, lr=None):
    """After a step that gives each layer's weights one gradient, and multiplies them."""
    health = LoopHealth(model)
    health.begin()
    with np.errstate(all="ignore"):
        with nbt.record():
            loss = sum((one.weight * g).sum() for one, g in zip(model, gradients, strict=True))
        loss.backward()
        model.load_state_dict({name: growth * x for name, x in model.state_dict().items()})
        return health.end(1, lr)


def test_an_infinite_gradient_does_not_make_the_others_vanish():
    sound, broken = measured(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), [1.0, math.inf])
    assert (sound.gradient, sound.hint) == (1.0, None)
    assert "not finite" in broken.hint


@pytest.mark.parametrize("gradient", [300.0, 1e-4])
def test_float16_gradients_have_their_true_size(gradient):
    (layer,) = measured(nn.Sequential(nn.Linear(2, 2)).to(dtype=nbt.float16), [gradient])
    assert layer.gradient == pytest.approx(gradient, rel=1e-3)
    assert layer.update == pytest.approx(0.01, rel=0.1)
    assert layer.hint is None


@pytest.mark.parametrize(
    ("growth", "lr", "hint"),
    [
        (1.29, None, None),
        (1.31, None, "One step changes its weights by 31%. Lower the learning rate."),
        (1.0, 0.1, "Its weights hardly move. If the loss is still high, raise the learning rate."),
        (1.0, 0.0, None),
    ],
)
def test_a_loop_has_the_thresholds_and_hints_of_fit(growth, lr, hint):
    (layer,) = measured(nn.Sequential(nn.Linear(2, 2)), [1.0], growth, lr)
    assert layer.hint == hint
