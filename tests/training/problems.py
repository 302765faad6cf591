"""Small problems, and the same run made eagerly and compiled."""

import numpy as np

import nbtensor as nbt
from nbtensor import hooks, nn, optim


def blobs(rows=50, features=5, classes=3):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, features))
    return X, (X @ rng.normal(size=(features, classes))).argmax(1)


def classifier():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Dropout(0.2), nn.Linear(7, 3))


def train(make=classifier, data=None, rule=optim.Adam, **options):
    """The run and the model, from seed 0."""
    nbt.random.seed(0)
    model = make()
    options = {"loss": nn.cross_entropy, "batch_size": 16, "live": False, **options}
    optimizer = rule(model.parameters(), 0.05)
    return nbt.fit(model, blobs() if data is None else data, optimizer=optimizer, **options), model


def assert_same_run(first, second, tolerance=1e-4):
    (run, model), (other_run, other_model) = first, second
    assert run.history.keys() == other_run.history.keys()
    for name, values in run.history.items():
        np.testing.assert_allclose(values, other_run.history[name], tolerance, tolerance)
    for name, value in model.state_dict().items():
        other = other_model.state_dict()[name]
        np.testing.assert_allclose(value.numpy(), other.numpy(), tolerance, tolerance)


class Spy:
    """A watcher that calls `react(run)` between chunks."""

    def __init__(self, monkeypatch, react=lambda run: None):
        self.update, self.finished = react, []
        monkeypatch.setattr(hooks, "find", lambda name: lambda live: self)

    def start(self, run, setup):
        self.run, self.setup = run, setup

    def finish(self, run):
        self.finished.append(run.status)
