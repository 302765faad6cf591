"""Another thread may use Python's generator while a function is traced."""

import random
import threading

import pytest

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.compiler import capture


@pytest.fixture
def _bystander(monkeypatch):
    """A thread that is sure to draw in the middle of every trace."""
    muffle = capture.redirect_stdout

    def disturbed(stream):
        thread = threading.Thread(target=random.random)
        thread.start()
        thread.join()
        return muffle(stream)

    monkeypatch.setattr(capture, "redirect_stdout", disturbed)
    done = threading.Event()
    threading.Thread(target=done.wait).start()
    yield
    done.set()


@pytest.mark.usefixtures("_bystander")
def test_its_draws_do_not_stop_compiling():
    assert nbt.jit(lambda x: 2 * x, strict=True)(nbt.ones(1)).item() == 2
    model, data = nn.Linear(1, 1), ([[1.0]], [[2.0]])
    settings = {"optimizer": optim.SGD(model.parameters(), 0.1), "compile": True, "live": False}
    assert nbt.fit(model, data, loss=nn.mse_loss, **settings).backend != "eager"


@pytest.mark.usefixtures("_bystander")
def test_the_functions_own_draws_still_do():
    with pytest.raises(nbt.CompileError, match="changes Python's random state"):
        nbt.jit(lambda x: x if random.uniform(0, 1) < 2 else -x, strict=True)(nbt.ones(1))


@pytest.mark.usefixtures("_bystander")
def test_a_graph_from_a_model_tells_them_apart_too():
    def disturbed(x):
        thread = threading.Thread(target=random.random)
        thread.start()
        thread.join()
        return 2 * x

    graph = nbt.Graph.from_model(disturbed, nbt.ones(1))
    assert nbt.Session(graph).run("output", {"x": [3]}).item() == 6
    before = random.getstate()
    with pytest.raises(nbt.GraphError, match="changes Python's random state"):
        nbt.Graph.from_model(lambda x: x * random.random(), nbt.ones(1))
    assert random.getstate() == before
