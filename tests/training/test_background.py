"""A run in the background and the code beside it leave each other alone."""

import random
import threading

import numpy as np
import pytest
from problems import Spy, assert_same_run, blobs, classifier, train

import nbtensor as nbt
from nbtensor import nn
from nbtensor.compiler import capture

either_way = pytest.mark.parametrize("compile", [True, False])
X, y = blobs()


@pytest.fixture
def held(monkeypatch):
    """Starts a run that pauses after its first step, so that the test decides what comes when."""
    runs = []

    def held(**options):
        with monkeypatch.context() as patch:
            Spy(patch).start = lambda run, setup: run.step(1)
            runs.append(train(**{"steps": 12, "background": True, "live": True, **options}))
        runs[-1][0].step(1, wait=True)
        return runs[-1]

    yield held
    for run, _ in runs:
        run.stop(wait=True)


def finished(pair):
    pair[0].resume()
    pair[0].wait()
    return pair


def noisy_loader():
    def jitter(x):
        return x + nbt.random.normal(shape=x.shape).numpy() + nbt.data.rng().normal(size=x.shape)

    return nbt.data.Loader((X, y), 16, transform=jitter, workers=2)


@either_way
@pytest.mark.parametrize("data", [blobs, noisy_loader])
def test_other_draws_seeds_and_runs_do_not_change_its_numbers(held, compile, data):
    options = {"compile": compile, "validation": (X, y), "steps": 12}
    first, second = held(data=data(), **options), held(data=data(), **options)
    for seed in range(4):
        nbt.random.seed(seed)
        list(nbt.batches(nbt.random.normal(shape=(9,)), 3))
        first[0].step(2, wait=True)
        second[0].step(1, wait=True)
    alone = train(data=data(), **options)
    assert_same_run(finished(first), alone, 0)
    assert_same_run(finished(second), alone, 0)


def test_the_caller_goes_on_with_numbers_of_its_own(held):
    def draws():
        return nbt.random.uniform(shape=(3,)).tolist()

    def noisy():
        return nn.Sequential(classifier(), Noise())

    class Noise(nn.Module):
        def forward(self, x):
            in_runs.append(draws())
            return x

    in_runs = []
    pair, found = held(make=noisy, compile=False), []
    for _ in range(5):
        found.append(draws())
        pair[0].step(1, wait=True)
    assert len({*map(tuple, found + in_runs)}) == len(found + in_runs)
    finished(held(make=noisy, compile=False))
    assert [draws() for _ in range(5)] == found


def test_a_compiled_function_draws_from_the_generator_of_its_caller(held):
    class Drop(nn.Module):
        def forward(self, x):
            return drop(x)

    def make():
        return nn.Sequential(classifier(), Drop())

    drop = nbt.jit(lambda x: x * nbt.random.uniform(shape=x.shape))
    alone, pair = train(make, compile=False, steps=12), held(make=make, compile=False)
    nbt.random.seed(5)
    assert_same_run(finished(pair), alone, 0)
    with nbt.record():
        (x := nbt.ones((16, 3))).attach_grad()
        result = drop(x)
    nbt.random.seed(5)
    assert drop.backend == "llvm" and result.tolist() == nbt.random.uniform(shape=(16, 3)).tolist()


@pytest.mark.parametrize("data", [blobs, noisy_loader])
def test_it_resumes_exactly_whatever_was_drawn_meanwhile(held, tmp_path, data):
    options = {"checkpoint": tmp_path / "run.safetensors", "compile": False}
    run, _ = held(data=data(), **options)
    nbt.random.seed(7)
    run.step(4, wait=True)
    run.stop(wait=True)
    resumed = finished(held(data=data(), **options))
    assert resumed[0].resumed_at == run.steps
    assert_same_run(resumed, train(data=data(), compile=False, steps=12), 0)


def test_tracing_on_its_thread_undoes_no_draw_of_another(held, monkeypatch):
    def draw():
        found.extend([random.random(), np.random.random()])

    def traced(*arguments):
        threads.append(threading.Thread(target=draw))
        threads[-1].start()
        threads[-1].join(0.05)
        return routine(*arguments)

    found, threads, routine = [], [], capture._routine
    pair = held(data=[(X[:8], y[:8])] * 3 + [(X[:7], y[:7])], steps=4)
    monkeypatch.setattr(capture, "_routine", traced)
    run, _ = finished(pair)
    for thread in threads:
        thread.join()
    draw()
    assert len(set(found)) == len(found) > 2 and run.backend != "eager"
