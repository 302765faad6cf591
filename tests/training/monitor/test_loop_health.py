"""The health of the layers, as it is read from a loop of one's own."""

import math

import numpy as np
import pytest
from training.problems import blobs

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.training.monitor.loop_health import LoopHealth


def measured(model, gradients, growth=1.01):
    """After a step that gives each layer's weights one gradient, and multiplies them."""
    health = LoopHealth(model)
    health.begin()
    with np.errstate(all="ignore"):
        with nbt.record():
            loss = sum((one.weight * g).sum() for one, g in zip(model, gradients, strict=True))
        loss.backward()
        model.load_state_dict({name: growth * x for name, x in model.state_dict().items()})
        return health.end(1).layers


def test_an_infinite_gradient_does_not_make_the_others_vanish():
    sound, broken = measured(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), [1.0, math.inf])
    assert sound.gradient == 1.0
    assert not math.isfinite(broken.gradient)


@pytest.mark.parametrize("gradient", [300.0, 1e-4])
def test_float16_gradients_have_their_true_size(gradient):
    (layer,) = measured(nn.Sequential(nn.Linear(2, 2)).to(dtype=nbt.float16), [gradient])
    assert layer.gradient == pytest.approx(gradient, rel=1e-3)
    assert layer.update == pytest.approx(0.01, rel=0.1)


def test_an_output_layer_with_no_gradient_is_not_dead():
    hidden, output = measured(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), [0.0, 0.0])
    assert (hidden.idle, output.idle) == (1.0, None)


def loop(lr=0.1, scale=1.0, std=None, watched=True, wrap=lambda step: step):
    nbt.random.seed(0)
    X, y = blobs()
    X, y = nbt.tensor(scale * X, dtype="float32"), nbt.tensor(y)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 3))
    if std:
        nn.init.normal_(model[0].weight, std=std)
    optimizer = optim.SGD(model.parameters(), lr)

    @wrap
    def step():
        with nbt.record():
            loss = nn.cross_entropy(model(X), y)
        loss.backward()
        optimizer.step()
        return loss

    with nbt.live(steps=60, model=model if watched else None, optimizer=optimizer) as plot:
        for _ in range(60):
            plot.log(loss=step())
    return plot, step


@pytest.mark.parametrize(
    ("fault", "kinds"),
    [
        ({}, []),
        ({"lr": 100}, ["rate_too_high"]),
        ({"lr": 1e-6}, ["rate_too_low"]),
        ({"std": 10}, ["saturation"]),
        ({"scale": 300}, ["unscaled_inputs"]),
    ],
)
def test_a_loop_has_the_findings_of_fit(fault, kinds):
    plot, _ = loop(**fault)
    assert [finding.kind for finding in plot.findings][:1] == kinds
    assert plot.health["0"][-1].activation == "tanh"
    assert plot.history == loop(**fault, watched=False)[0].history


def test_a_compiled_step_stays_compiled(caplog):
    plot, _ = loop(wrap=lambda step: nbt.jit(step))
    assert plot.history == loop(wrap=nbt.jit, watched=False)[0].history
    assert not caplog.records
