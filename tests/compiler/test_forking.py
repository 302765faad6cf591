"""A child that is forked while other threads are at work neither hangs nor loses the compiler."""

import multiprocessing
import os
import threading
from contextlib import ExitStack

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import native, nn, optim
from nbtensor.compiler import programs
from nbtensor.core import generator
from nbtensor.training import background

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="It forks."),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


def holds_in_a_child(condition):
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(not condition()))
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode == 0


def compiles():
    f = nbt.jit(lambda x: (x * 1.375 + nbt.random.uniform(shape=(7,)) * 0).sum())
    return f(nbt.ones(7)).item() == 9.625 and f.backend == "llvm"


@pytest.fixture
def hold():
    """Has another thread hold these locks, for so many seconds or until the test ends."""
    over, threads = threading.Event(), []

    def hold(*locks, seconds=None):
        def work():
            with ExitStack() as stack:
                for lock in locks:
                    stack.enter_context(lock)
                taken.set()
                over.wait(seconds)

        taken = threading.Event()
        threads.append(threading.Thread(target=work))
        threads[-1].start()
        taken.wait()

    yield hold
    over.set()
    for thread in threads:
        thread.join()


@pytest.mark.parametrize(
    "lock", [lambda: native._binding().ffi.lib._lock, lambda: programs.COMPILING]
)
def test_a_fork_waits_for_a_compilation(hold, lock):
    hold(lock(), seconds=0.2)
    assert holds_in_a_child(compiles)


def test_a_child_finds_our_locks_free(hold):
    f, graph = nbt.jit(lambda x: (x * x).sum()), nbt.Graph()
    with graph:
        graph.variable("w", 3.0)
    session, x = nbt.Session(graph, compile=False), nbt.ones(2)
    x.attach_grad()

    def all_works():
        with nbt.record():
            total = f(x)
        total.backward()
        compiled = f.backend == "llvm" and x.grad.tolist() == [2, 2]
        return compiled and session.run("w").item() == 3 and not background.is_any_going()

    assert all_works()
    variant = f._latest
    own = variant._lock, variant._derivatives[0]._lock, session._lock
    hold(*own, generator._lock, background._lock)
    assert holds_in_a_child(lambda: all_works() and compiles())


def test_a_background_run_goes_on_in_the_parent_only():
    model, data = nn.Linear(256, 256), (np.ones((256, 256), "f"),) * 2
    options = {"loss": nn.mse_loss, "optimizer": optim.SGD(model.parameters(), 1e-4)}
    options |= {"batch_size": None, "threads": 2, "live": False}
    run = nbt.fit(model, data, steps=10**9, background=True, **options)

    def trains():
        run.wait()
        return nbt.fit(model, data, steps=2, **options).threads == 2 and compiles()

    try:
        assert holds_in_a_child(trains) and run.status == "running"
    finally:
        run.stop(wait=True)


def test_a_child_carries_on_with_a_loader_that_was_loading_ahead():
    home, forked = os.getpid(), threading.Event()

    def slow(x):
        if x[0] and os.getpid() == home:
            forked.wait()
        return x

    batches = iter(nbt.data.Loader(np.arange(4), 1, shuffle=False, transform=slow, workers=1))
    next(batches)
    try:
        assert holds_in_a_child(lambda: [x.item() for x in batches] == [1, 2, 3])
    finally:
        forked.set()
        batches.close()
