import random
from dataclasses import dataclass

import numpy as np
import pytest
from training.problems import Spy, assert_same_run, blobs, train

import nbtensor as nbt
from nbtensor import nn, optim

X, y = blobs()


def health(monkeypatch, make, **options):
    """Of the model as it starts."""
    spy, found = Spy(monkeypatch), []
    spy.start = lambda run, setup: found.extend(setup.health().layers)
    train(make, live=True, compile=False, **options)
    return found


def test_the_numbers_are_those_of_a_step_on_the_sample(monkeypatch):
    (layer,) = health(monkeypatch, lambda: nn.Linear(5, 3), rule=optim.SGD)
    nbt.random.seed(0)
    weight, bias = (p.numpy() for p in nn.Linear(5, 3).parameters())
    odds = np.exp(X @ weight.T + bias)
    slope = (odds / odds.sum(1, keepdims=True) - np.eye(3)[y]) / len(X)
    gradient = np.append(slope.T @ X, slope.sum(0))
    assert (layer.name, layer.kind, layer.idle) == ("Linear", "Linear", None)
    assert layer.gradient == pytest.approx(np.sqrt(np.mean(gradient**2)), 1e-4)
    ratio = 0.05 * np.linalg.norm(gradient) / np.linalg.norm(np.append(weight, bias))
    assert layer.update == pytest.approx(ratio, 1e-4)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_the_activations_of_a_recurrent_layer_are_its_hidden_states(monkeypatch, kind):
    def make():
        layer = kind(1, 4, batch_first=True)
        return nn.Sequential(
            lambda x: x[..., None], layer, lambda out: out[0][:, -1], nn.Linear(4, 3)
        )

    found = health(monkeypatch, make)[0]
    nbt.random.seed(0)
    states = make()[1](X[..., None])[0].numpy()
    assert found.activations.mean == pytest.approx(states.mean(), abs=1e-3)
    assert found.activations.std == pytest.approx(states.std(), abs=1e-3)


def test_a_model_that_returns_a_dataclass_has_its_activations_measured():
    @dataclass
    class Output:
        scores: nbt.Tensor

    model = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 3), lambda x: Output(scores=x))
    model[0].bias[:6] = -100
    run = nbt.fit(
        model,
        (X, y),
        loss=lambda output, y: nn.cross_entropy(output.scores, y),
        optimizer=optim.SGD(model.parameters()),
        compile=False,
        live=False,
    )
    first = run.health["0"][0]
    assert (first.activation, first.idle, first.idle_kind) == ("relu", 0.75, "dead")


@pytest.mark.parametrize(
    ("activation", "kind"), [(nn.ReLU, "dead"), (nn.Tanh, "saturated"), (nn.Sigmoid, "saturated")]
)
def test_idle_units_are_counted(monkeypatch, activation, kind):
    def make():
        model = nn.Sequential(nn.Linear(5, 8), activation(), nn.Linear(8, 3), nn.Sigmoid())
        model[0].bias[:6] = -100
        return model

    first, last = health(monkeypatch, make, rule=optim.SGD)
    assert (first.name, first.idle, first.idle_kind) == ("0", 0.75, kind)
    assert (last.name, last.idle) == ("2", None)


def test_the_units_of_a_convolution_are_its_channels(monkeypatch):
    def make():
        model = nn.Sequential(nn.Conv1d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 3))
        model[0].bias[:] = [-100, 1, 1, 1]
        return model

    assert health(monkeypatch, make, data=(X[:, None], y))[0].idle == 0.25


def test_the_distributions_are_those_of_the_layers_outputs_and_gradients(monkeypatch):
    def make():
        return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))

    first, last = health(monkeypatch, make)
    nbt.random.seed(0)
    model, inputs = make(), nbt.tensor(X, dtype="float32")
    with nbt.record():
        loss = nn.cross_entropy(model(inputs), nbt.tensor(y))
    loss.backward()
    hidden = model[0](inputs).tanh().numpy()
    assert (first.activation, last.activation) == ("tanh", None)
    assert first.activations.std == pytest.approx(hidden.std(), 1e-4)
    np.testing.assert_allclose(first.activations.shares, np.histogram(hidden, 20, (-1, 1))[0] / 400)
    assert last.activations.mean == pytest.approx(model(inputs).numpy().mean(), 1e-4)
    sizes = np.abs(model[0].weight.grad.numpy())
    assert first.gradients.quantiles[2] == pytest.approx(np.quantile(sizes, 0.5, method="nearest"))


def test_a_sure_output_is_not_idle_even_if_it_is_reshaped(monkeypatch):
    def make():
        model = nn.Sequential(nn.Linear(5, 3), nn.Sigmoid(), lambda x: x.reshape(-1, 3) * 1)
        model[0].bias[:] = 100
        return model

    assert health(monkeypatch, make)[0].idle is None


class Restless(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (random.random() + np.random.rand() + 1 / self.calls)


@pytest.mark.parametrize("data", [(X, y), [(X, y)] * 2], ids=["arrays", "batches"])
@pytest.mark.parametrize("last", [nn.Linear, Restless])
@pytest.mark.parametrize("as_function", [False, True])
def test_looking_changes_nothing(monkeypatch, data, last, as_function):
    def run(live):
        for seed in (random.seed, np.random.seed, nbt.random.seed):
            seed(0)
        net = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.ReLU(), nn.Dropout(), last(7, 3))
        optimizer = optim.Adam(net.parameters(), 0.05, clip_norm=1, schedule=optim.Warmup(3))
        model = (lambda x: net(x)) if as_function else net
        options = {"loss": nn.cross_entropy, "optimizer": optimizer, "steps": 6, "live": live}
        return nbt.fit(model, data, **options), net

    def look(run):
        reports.append(spy.setup.health())
        assert spy.setup.health() == reports[-1]

    reports, spy = [], Spy(monkeypatch, look)
    assert_same_run(run(True), run(False), 0)
    assert [layer.kind for layer in reports[-1].layers] == ["Linear", "BatchNorm1d", last.__name__]
