"""A run in the background and the code beside it leave each other alone."""

import random
import tempfile
import threading
import tracemalloc
from collections import deque

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from problems import Spy, assert_same_run, blobs, classifier, train

import nbtensor as nbt
from nbtensor import nn
from nbtensor.capture.guards.guard import Guard
from nbtensor.data.copying import copy_data, mapped_file
from nbtensor.mx import gluon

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

    def traced(guard):
        threads.append(threading.Thread(target=draw))
        threads[-1].start()
        threads[-1].join()
        return change(guard)

    found, threads, change = [], [], Guard.change
    pair = held(data=[(X[:8], y[:8])] * 3 + [(X[:7], y[:7])], steps=4)
    monkeypatch.setattr(Guard, "change", traced)
    run, _ = finished(pair)
    for thread in threads:
        thread.join()
    draw()
    assert len(set(found)) == len(found) > 2 and run.backend != "eager"


class Rows(nbt.data.Dataset):
    def __init__(self, X, y):
        self.parts, self.lock, self.whole = {"X": X, "y": y}, threading.Lock(), self

    def __len__(self):
        return len(self.parts["y"])

    def __getitem__(self, index):
        with self.lock:
            return self.parts["X"][index], self.parts["y"][index]


class Slices:
    __slots__ = ("X", "y")

    def __init__(self, X, y):
        self.X, self.y = X, y

    def __iter__(self):
        return ((self.X[n : n + 10], self.y[n : n + 10]) for n in range(0, 50, 10))


def torch_loader(X, y):
    torch = pytest.importorskip("torch")
    rows = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.from_numpy(y))
    return torch.utils.data.DataLoader(rows, 10)


FORMS = {
    "arrays": lambda X, y: (X, y),
    "read-only views": lambda X, y: [np.broadcast_to(X, X.shape), y[::-1]],
    "tensors": lambda X, y: (nbt.asarray(X), nbt.asarray(y)),
    "tables": lambda X, y: (pd.DataFrame(X, copy=False), pd.Series(y, copy=False)),
    "batches": lambda X, y: nbt.batches((X, y), 16),
    "dataset": lambda X, y: nbt.data.ArrayDataset(X, y).subset(slice(40)).map(lambda *row: row),
    "own dataset": Rows,
    "loader": lambda X, y: nbt.data.Loader((X, y), 16, workers=1),
    "loader of samples": lambda X, y: nbt.data.Loader(list(zip(X, y, strict=True)), 16),
    "own iterable": Slices,
    "list": lambda X, y: list(Slices(X, y)),
    "deque": lambda X, y: deque(Slices(X, y)),
    "values": lambda X, y: dict(enumerate(Slices(X, y))).values(),
    "gluon": lambda X, y: gluon.data.DataLoader(gluon.data.ArrayDataset(X, y), 10),
    "torch": torch_loader,
}


def assert_unreached(held, form, X, y, validation=None):
    def options():
        return {"data": form(X, y), "validation": (validation or form)(X, y), "compile": False}

    alone, pair = train(steps=12, **options()), held(**options())
    X[...], y[...] = 0, 0
    assert_same_run(finished(pair), alone, 0)


@pytest.mark.parametrize(
    "form", [pytest.param(x, marks=pytest.mark.pytorch) if x == "torch" else x for x in FORMS]
)
def test_later_writes_do_not_reach_its_data(held, form):
    assert_unreached(held, FORMS[form], X.astype("f"), y.copy())


def test_nor_a_generator_of_validation_data(held):
    assert_unreached(held, Slices, X.astype("f"), y.copy(), lambda X, y: iter(Slices(X, y)))


def test_nor_a_compiled_run(held):
    inputs, labels = X.astype("f"), y.tolist()
    alone, pair = train(steps=12), held(data=(inputs, labels))
    inputs *= 0
    labels.reverse()
    assert_same_run(finished(pair), alone, 0)


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_nor_a_file_that_can_be_written_to(held, tmp_path, mode):
    np.save(tmp_path / "X.npy", X)
    assert_unreached(held, FORMS["arrays"], np.load(tmp_path / "X.npy", mode), y.copy())


def test_files_and_sliding_windows_take_no_more_memory(tmp_path, monkeypatch):
    np.save(tmp_path / "long.npy", np.arange(200_000.0))
    fixed, writable = (np.load(tmp_path / "long.npy", mode) for mode in ("r", "r+"))
    data = [writable, *(sliding_window_view(x, 100) for x in (writable, np.arange(9000.0)))]
    tracemalloc.start()
    copies, peak = copy_data(data), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400_000 and copy_data(fixed) is fixed and mapped_file(copies[1]) is not None
    for new, old in zip(copies, data, strict=True):
        assert not np.may_share_memory(new, old) and np.array_equal(new[::97], old[::97])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(nbt.DataError, match=r"1,600,000 bytes.*mmap_mode='r'"):
        copy_data(writable)


@either_way
@pytest.mark.parametrize("array", [np.array, nbt.tensor])
def test_a_write_to_an_array_of_the_loss_is_reported_once(held, caplog, array, compile):
    def loss(scores, target):
        return nn.cross_entropy(scores, target, weight=weights)

    weights = array([1.0, 2.0, 3.0])
    pair = held(loss=loss, compile=compile)
    weights[0] = 5
    finished(pair)
    (message,) = caplog.messages
    assert message.startswith("nbtensor: `weights`, which the loss of a run in the background")


def test_what_the_run_itself_changes_is_not_reported(held, caplog):
    def loss(scores, target):
        calls[0] += 1
        return nn.cross_entropy(scores, target) + sum((p**2).sum() for p in model.parameters())

    calls, model = np.zeros(1), nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3))
    finished(held(make=lambda: model, loss=loss, compile=False))
    assert calls[0] >= 12 and not caplog.messages


def test_its_data_still_sees_the_model_and_keeps_a_log(held):
    class Curious(Slices):
        def __iter__(self):
            self.seen.append((self.weight.sum().item(), self.model[0].weight.sum().item()))
            return super().__iter__()

    def make():
        data.model = classifier()
        data.weight, data.seen = data.model[0].weight[:], []
        return data.model

    data = Curious(X, y)
    finished(held(make=make, data=data, compile=False))
    assert len(set(data.seen)) == 3 and all(view == whole for view, whole in data.seen)
