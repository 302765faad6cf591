"""Code that a trace cannot stand for runs eagerly, as if tracing had never been tried."""

import itertools
import random
import secrets
import sys
import time
import types

import numpy as np
import pytest
from problems import Spy, assert_same_run, blobs, train

import nbtensor as nbt
from nbtensor import nn, optim

calls = 0
SCALE = 1.0
config = types.ModuleType("config")
config.__file__ = __file__


def with_factor(factor, /, **attributes):
    """A model that multiplies its scores by `factor(model, scores)`."""

    class Model(nn.Module):
        def __init__(self):
            self.layer = nn.Linear(5, 3)
            vars(self).update({name: make() for name, make in attributes.items()})

        def forward(self, x):
            scores = self.layer(x)
            return scores * factor(self, scores)

    def make():
        global calls
        calls, config.count, Model.count = 0, 0, 0
        random.seed(0)
        np.random.seed(0)
        return Model()

    return make


def count_in_attribute(model, scores):
    model.count += 1
    return model.count


def count_in_class(model, scores):
    type(model).count += 1
    return model.count


def count_in_global(model, scores):
    global calls
    calls += 1
    return calls


def count_in_module(model, scores):
    config.count += 1
    return config.count


def count_in_array(model, scores):
    model.counts[0] += 1
    return model.counts


def counter():
    count = 0

    def advance():
        nonlocal count
        count += 1
        return count

    return advance


def keep_scores(model, scores):
    model.last = scores
    return 1


def swallow_the_refusal(model, scores):
    try:
        return 1 + (scores.sum().item() > 0)
    except Exception:
        return 1


REASONS = {
    "changes model.count": with_factor(count_in_attribute),
    "changes Model.count": with_factor(count_in_class),
    "changes calls": with_factor(count_in_global),
    "changes config.count": with_factor(count_in_module),
    "changes model.counts": with_factor(count_in_array, counts=lambda: np.zeros(1)),
    "changes count": with_factor(lambda m, s: m.advance(), advance=counter),
    "changes model.log": with_factor(lambda m, s: m.log.append(1) or len(m.log), log=list),
    "changes model.last": with_factor(keep_scores),
    "changes Python's random state": with_factor(lambda m, s: random.random()),
    "changes NumPy's random state": with_factor(lambda m, s: np.random.rand(3)),
    "changes model.rng": with_factor(
        lambda m, s: m.rng.random(), rng=lambda: np.random.default_rng(0)
    ),
    "an iterator": with_factor(lambda m, s: next(m.clock), clock=itertools.count),
    "branches on the value": with_factor(lambda m, s: 2 if s.sum() > 0 else 1),
    "calls .numpy": with_factor(lambda m, s: s.numpy().std()),
    "into a Python number": with_factor(swallow_the_refusal),
    "by a mask": with_factor(lambda m, s: s[s > 0].sum()),
    "prints": with_factor(lambda m, s: print("step") or 1),
    "something else each time": with_factor(
        lambda m, s: id(s._storage) + nbt.zeros((), "int64") > 0
    ),
    "reads the clock": with_factor(lambda m, s: time.time() > 0),
    "of class SystemRandom": with_factor(
        lambda m, s: secrets.randbits(60) + nbt.zeros((), "int64") >= 0
    ),
}


@pytest.mark.parametrize("reason", REASONS)
def test_it_runs_eagerly_and_says_why(reason, caplog, capsys):
    automatic = train(REASONS[reason], epochs=2), capsys.readouterr().out
    (line,) = caplog.messages
    assert automatic[0][0].backend == "eager" and reason in line and "\n" not in line
    eager = train(REASONS[reason], epochs=2, compile=False), capsys.readouterr().out
    assert_same_run(automatic[0], eager[0], 0)
    assert automatic[1] == eager[1]
    with pytest.raises(nbt.CompileError, match=reason):
        train(REASONS[reason], compile=True)


def test_an_optimiser_that_counts_in_python_runs_eagerly():
    class Slowing(optim.SGD):
        count = 0

        def update(self, param, grad, state):
            self.count += 1
            return param - self.lr * grad / self.count, state

    automatic = train(rule=Slowing, epochs=2)
    assert automatic[0].backend == "eager"
    assert_same_run(automatic, train(rule=Slowing, epochs=2, compile=False), 0)


def test_state_in_tensors_compiles():
    def count_in_tensor(model, scores):
        model.total += 0.1
        return model.total * 1

    make = with_factor(count_in_tensor, total=lambda: nbt.zeros(()))
    compiled = train(make, epochs=2, compile=True)
    assert_same_run(compiled, train(make, epochs=2, compile=False))
    assert compiled[1].total.item() == pytest.approx(0.8)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, patch: setattr(model, "factor", 0.0),
        lambda model, patch: model.array.fill(0),
        lambda model, patch: model.table.update(factor=0),
        lambda model, patch: model.tensor.__imul__(0),
        lambda model, patch: setattr(model, "tensor", nbt.zeros(3)),
        lambda model, patch: patch.setattr(sys.modules[__name__], "SCALE", 0),
    ],
)
def test_a_value_that_changes_between_chunks_is_seen(monkeypatch, change):
    model = with_factor(
        lambda m, s: m.factor * m.array * m.table["factor"] * m.tensor * SCALE,
        factor=lambda: 1.0,
        array=lambda: np.ones(3),
        table=lambda: {"factor": 1},
        tensor=lambda: nbt.ones(3),
    )()
    Spy(monkeypatch, lambda run: change(model, monkeypatch) if run.steps == 1 else None)
    optimizer = optim.SGD(model.parameters())
    run = nbt.fit(
        model, blobs(), loss=nn.cross_entropy, optimizer=optimizer, epochs=3, compile=True
    )
    first, *rest = run.history["loss"]
    assert first != pytest.approx(np.log(3)) and rest == pytest.approx([np.log(3)] * 5)


def test_batches_of_ever_new_shapes_end_up_eager(caplog):
    X, y = blobs()
    data = [(X[:size], y[:size]) for size in range(1, 12)]
    automatic = train(lambda: nn.Linear(5, 3), data)
    assert automatic[0].backend == "eager" and "keep changing" in caplog.text
    assert_same_run(automatic, train(lambda: nn.Linear(5, 3), data, compile=False))
