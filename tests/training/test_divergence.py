"""A run ends at its first step that is not finite, with the weights from before it."""

import numpy as np
import pytest
from problems import blobs, train

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.training import divergence

either_way = pytest.mark.parametrize("compile", [True, False])
X, y = blobs(400)


def assert_weights_from_before(run, model, **options):
    assert (run.status, len(run.history["loss"])) == ("diverged", run.steps)
    before, twin = train(**options | {"steps": run.steps - 1})
    assert (before.status, before.history["loss"]) == ("finished", run.history["loss"][:-1])
    for name, value in model.state_dict().items():
        assert np.isfinite(value.numpy()).all()
        np.testing.assert_array_equal(value.numpy(), twin.state_dict()[name].numpy())


def test_compiled_steps_that_stay_finite_need_no_backup(monkeypatch):
    monkeypatch.setattr(divergence, "_StepBackup", None)
    assert train(steps=50, compile=True)[0].status == "finished"


def trap(row, value):
    """Targets of 1, but for one row."""
    target = np.ones((400, 1))
    target[row] = value
    return {"data": (X, target), "batch_size": 2, "shuffle": False, "steps": 200}


def regressor():
    return nn.Sequential(nn.Linear(5, 4), nn.Dropout(0.1), nn.Tanh(), nn.Linear(4, 1))


def normalised():
    return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Linear(4, 1))


@either_way
def test_too_high_a_rate(caplog, compile):
    options = {"make": lambda: nn.Linear(5, 1), "data": (X * 1e3, X[:, :1]), "loss": nn.mse_loss}
    options |= {"rule": optim.SGD, "compile": compile}
    run, model = train(steps=1000, **options)
    assert run.fault.startswith("At step 5 the loss is infinite. The first infinity came from mse")
    assert "Lower the learning rate" in run.fault and run.fault in caplog.text
    assert_weights_from_before(run, model, **options)


@either_way
@pytest.mark.parametrize("make", [regressor, normalised])
@pytest.mark.parametrize("step", [2, 17, 18, 131, 200])
def test_a_nan_in_the_forward_pass(compile, make, step):
    def loss(out, target):
        return ((out - nbt.log(target)) ** 2).mean()

    options = {"make": make, "loss": loss, "compile": compile, **trap(2 * step - 1, -1)}
    run, model = train(**options)
    assert run.steps == step and np.isnan(run.history["loss"][-1])
    assert f"At step {step} the loss is NaN. The first NaN came from log, in the forw" in run.fault
    assert "test_divergence.py" in run.fault and "log(-1) = NaN" in run.fault
    assert_weights_from_before(run, model, **options)


@either_way
@pytest.mark.parametrize("step", [40, 200])
def test_a_nan_in_the_gradient_of_a_finite_loss(compile, step):
    def loss(out, target):
        return nbt.sqrt((out * out + 1) * target).mean()

    made = []

    def rule(*arguments):
        made.append(optim.Adam(*arguments))
        return made[-1]

    options = {"make": regressor, "loss": loss, "compile": compile, **trap(2 * step - 1, 0)}
    run, model = train(rule=rule, **options)
    assert f"At step {step} 0.weight is no longer finite" in run.fault
    assert "sqrt, in the backward pass" in run.fault and np.isfinite(run.history["loss"]).all()
    assert made[0].steps == step - 1
    assert all(np.isfinite(x.numpy()).all() for x in made[0].state_dict().values())
    assert_weights_from_before(run, model, **options)


@either_way
def test_an_update_that_overflows(compile):
    w = nn.Parameter([1.0])
    options = {"optimizer": optim.SGD([w], 1e38), "compile": compile, "steps": 9}
    run = nbt.fit(lambda x: w * x, ([[10.0]], [[0.0]]), loss=nn.mse_loss, **options)
    assert (run.steps, w.item()) == (1, 1) and "overflowed in SGD's update" in run.fault


def test_eager_code_that_never_repeats_itself_is_not_run_again():
    calls = []

    def loss(out, target):
        calls.append(None)
        return nn.mse_loss(out, target) / (len(calls) < 30)

    run, _ = train(regressor, loss=loss, compile=False, **trap(0, 1))
    assert (run.steps, len(calls)) == (30, 30) and "came from divide" in run.fault


@either_way
def test_a_buffer_may_hold_infinities(compile):
    class Masked(nn.Linear):
        def forward(self, x):
            return nn.softmax(super().forward(x) + self.mask)

    def make():
        model = Masked(5, 3)
        model.register_buffer("mask", [0, 0, -np.inf])
        return model

    assert train(make, compile=compile)[0].status == "finished"
