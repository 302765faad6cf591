"""Small problems, to train in one process and on a cluster."""

import numpy as np

import nbtensor as nbt
from nbtensor import nn, optim

_random = np.random.default_rng(0)
X = _random.normal(size=(103, 5)).astype("float32")
LABELS = (X @ _random.normal(size=(5, 3))).argmax(1)
VALUES = np.tanh(X[:, :3] + X[:, 2:])


def network(*middle):
    return nn.Sequential(nn.Linear(5, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def momentum(params):
    return optim.SGD(params, lr=0.05, momentum=0.9)


def train(data=(X, LABELS), make=network, rule=momentum, **settings):
    """The run and its model. The last batch of an epoch has 7 rows."""
    nbt.random.seed(1)
    model = make()
    usual = {"loss": nn.cross_entropy, "batch_size": 32, "live": False}
    usual |= {} if "steps" in settings else {"epochs": 2}
    return nbt.fit(model, data, optimizer=rule(model.parameters()), **usual | settings), model


def assert_same(ours, theirs, tolerance=2e-5):
    """Two results of `train` agree, in every measure and every weight."""
    (run, model), (other_run, other_model) = ours, theirs
    assert (run.status, run.steps) == (other_run.status, other_run.steps)
    assert run.history.keys() == other_run.history.keys()
    for name, values in other_run.history.items():
        np.testing.assert_allclose(run.history[name], values, tolerance, tolerance, err_msg=name)
    assert_same_weights(model, other_model, tolerance)


def assert_same_weights(model, other, tolerance=2e-5):
    state = model.state_dict()
    for name, value in other.state_dict().items():
        np.testing.assert_allclose(
            state[name].numpy(), value.numpy(), tolerance, tolerance, err_msg=name
        )
