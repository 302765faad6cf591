"""Another thread may use Python's or NumPy's generator while a function is traced."""

import random
import threading

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.capture.guards.guard import Guard


@pytest.fixture
def _another_thread_draws(monkeypatch):
    """A thread that is sure to draw in the middle of every trace."""
    observing = Guard.observing

    def disturbed(guard):
        thread = threading.Thread(target=lambda: (random.random(), np.random.rand()))
        thread.start()
        thread.join()
        return observing(guard)

    monkeypatch.setattr(Guard, "observing", disturbed)


@pytest.mark.usefixtures("_another_thread_draws")
def test_its_draws_do_not_stop_compiling():
    assert nbt.jit(lambda x: 2 * x, strict=True)(nbt.ones(1)).item() == 2
    model, data = nn.Linear(1, 1), ([[1.0]], [[2.0]])
    settings = {"optimizer": optim.SGD(model.parameters(), 0.1), "compile": True, "live": False}
    assert nbt.fit(model, data, loss=nn.mse_loss, **settings).backend != "eager"


@pytest.mark.usefixtures("_another_thread_draws")
def test_the_functions_own_draws_still_do():
    with pytest.raises(nbt.CompileError, match="changes Python's random state"):
        nbt.jit(lambda x: x if random.uniform(0, 1) < 2 else -x, strict=True)(nbt.ones(1))


@pytest.mark.usefixtures("_another_thread_draws")
def test_a_graph_from_a_model_tells_them_apart_too():
    graph = nbt.Graph.from_model(lambda x: 2 * x, nbt.ones(1))
    assert nbt.Session(graph).run("output", {"x": [3]}).item() == 6


def test_a_graph_from_a_model_refuses_a_draw_before_it_is_made():
    before = random.getstate()
    with pytest.raises(nbt.GraphError, match="changes Python's random state"):
        nbt.Graph.from_model(lambda x: x * random.random(), nbt.ones(1))
    assert random.getstate() == before
