"""`jit` keeps a weight's other layouts between calls, and never one that is out of date."""

import threading

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn
from nbtensor.compiler import unchanged
from nbtensor.compiler.ir import Form
from nbtensor.compiler.passes import threads

X = nbt.tensor(np.random.default_rng(0).standard_normal((1, 32, 6, 6), np.float32))


def loss_of(scores, target=0):
    return ((scores - target) ** 2).mean()


def step(model):
    with nbt.record():
        loss = loss_of(model(X))
    loss.backward()
    nbt.optim.SGD(model.parameters(), lr=1.0).step()


def fit(model):
    optimizer = nbt.optim.SGD(model.parameters(), lr=1.0)
    nbt.fit(model, (X, X), loss=loss_of, optimizer=optimizer, steps=1, compile=True, live=False)


WRITES = {
    "a part": lambda model: model.weight.__setitem__((3, 4), model.weight[3, 4] + 1),
    "a view": lambda model: model.weight[5].T.__imul__(3),
    "a state_dict": lambda model: model.load_state_dict(nn.Conv2d(32, 32, 3).state_dict()),
    "an optimiser": step,
    "fit": fit,
    "another jit": lambda model: nbt.jit(lambda: model.weight.__imul__(2).sum(), strict=True)(),
}


@pytest.fixture
def alone(monkeypatch):
    """Whatever threads other tests have left."""
    monkeypatch.setattr(unchanged, "_others_may_be_writing", lambda: False)


def warmed_up(**options):
    nbt.random.seed(0)
    model = nn.Conv2d(32, 32, 3, padding=1)
    compiled = nbt.jit(model, strict=True, **options)
    compiled(X)
    (schedule,) = compiled._latest.executable.program.plan.schedules
    assert any(kernel.head.form is Form.TRANSPOSE for kernel in schedule.setup)
    return model, compiled


def assert_current(model, compiled):
    for x in (X, 2 * X):
        np.testing.assert_allclose(compiled(x).numpy(), model(x).numpy(), atol=1e-4)


@pytest.mark.parametrize("count", [1, 3])
def test_the_layout_is_kept_until_a_write(alone, monkeypatch, count):
    monkeypatch.setattr(threads, "_WORTH_CUTTING", 1)
    model, compiled = warmed_up(threads=count)
    before = compiled(X)
    model.weight._data[...] *= 2  # as no public function can, unseen
    assert (compiled(X) == before).all()
    model.weight[...] = model.weight + 0
    assert_current(model, compiled)


@pytest.mark.parametrize("write", WRITES)
def test_each_way_of_writing_is_seen(alone, write):
    model, compiled = warmed_up()
    for _ in range(2):
        before = compiled(X)
        WRITES[write](model)
        with nbt.record():  # which borrows the weight anew
            held = model(X * model.bias.sum())
        assert abs(compiled(X) - before).max() > 1e-3 and held.requires_grad
        assert_current(model, compiled)


def test_a_weight_that_has_been_shared_is_never_trusted(alone):
    model, compiled = warmed_up()
    array = np.asarray(model.weight, copy=False)
    for _ in range(3):
        assert_current(model, compiled)
        array *= -1


def test_nothing_is_trusted_while_another_thread_is_writing():
    model, compiled = warmed_up()
    begun, go_on = threading.Event(), threading.Event()

    def slow_write(x):
        buffer = model.weight._storage.opened()
        begun.set()
        go_on.wait()
        buffer *= 2
        return x

    writer = threading.Thread(target=nn.Sequential(slow_write), args=(X,))
    writer.start()
    begun.wait()
    compiled(X)
    go_on.set()
    writer.join()
    assert_current(model, compiled)
