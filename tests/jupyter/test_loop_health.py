"""The health of the layers, as it is read from a loop of one's own."""

import math

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn
from nbtensor.jupyter.loop_health import LayerProbe


def measured(model, gradients):
    """After a step that gives each layer's weights one gradient, and moves them by 1%."""
    probe = LayerProbe(model)
    probe.begin(0)
    with np.errstate(all="ignore"):
        with nbt.record():
            loss = sum((one.weight * g).sum() for one, g in zip(model, gradients, strict=True))
        loss.backward()
        model.load_state_dict({name: 1.01 * x for name, x in model.state_dict().items()})
        return probe.measure(1)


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
