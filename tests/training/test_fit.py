import os
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from problems import Spy, assert_same_run, blobs, classifier, train

import nbtensor as nbt
from nbtensor import native, nn, optim
from nbtensor.compiler import loop, programs
from nbtensor.compiler.cache import LRU
from nbtensor.training.stepping import Stepper

either_way = pytest.mark.parametrize("compile", [True, False])
X, y = blobs()


@pytest.mark.parametrize(
    "options",
    [
        {"epochs": 3},
        {"epochs": 3, "shuffle": False},
        {"epochs": 9, "batch_size": 25},
        {"epochs": 9, "batch_size": None},
        {"epochs": 2, "batch_size": 49},
        {"steps": 21, "batch_size": 1},
        {"steps": 21, "batch_size": 60, "replacement": True},
        {"epochs": 3, "validation": blobs(2500), "metrics": ["accuracy"]},
        {"epochs": 3, "rule": optim.SGD},
        {"epochs": 3, "rule": partial(optim.SGD, momentum=0.5, nesterov=True, weight_decay=0.1)},
        {"epochs": 3, "data": (X, np.eye(3)[y])},
    ],
    ids=lambda options: ",".join(options),
)
def test_compiled_equals_eager(options):
    compiled = train(compile=True, **options)
    draw = nbt.random.uniform().item()
    eager = train(compile=False, **options)
    assert (compiled[0].backend, eager[0].backend) == ("llvm", "eager")
    assert_same_run(compiled, eager)
    assert nbt.random.uniform().item() == draw


@pytest.mark.parametrize("options", [{}, {"batch_size": 10}, {"replacement": True}])
def test_fit_equals_a_loop_written_by_hand(options):
    run, _ = train(epochs=5, **options)
    nbt.random.seed(0)
    model, losses = classifier(), []
    optimizer = optim.Adam(model.parameters(), 0.05)
    for _ in range(5):
        for xb, yb in nbt.batches((X, y), **{"batch_size": 16, **options}):
            with nbt.record():
                loss = nn.cross_entropy(model(xb), yb)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    np.testing.assert_allclose(run.history["loss"], losses, 1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_the_curve_is_fitted(seed):
    nbt.random.seed(seed)
    x = nbt.linspace(0, 1, 100).reshape(-1, 1)
    target = (10 * x - 5) * nbt.sin(10 * x - 5)
    layers = [nn.Linear(1, 20), nn.ReLU(), nn.Linear(20, 20), nn.Sigmoid(), nn.Linear(20, 20)]
    model = nn.Sequential(*layers, nn.Sigmoid(), nn.Linear(20, 1))
    optimizer = optim.Adam(model.parameters(), lr=0.01)
    options = {"steps": 10_000, "batch_size": 60, "replacement": True}
    run = nbt.fit(model, (x, target), loss=nn.mse_loss, optimizer=optimizer, **options)
    assert (run.backend, run.status, len(run.history["loss"])) == ("llvm", "finished", 10_000)
    assert nn.mse_loss(model(x), target).item() < 0.02


def test_without_llvmlite_the_graph_replays_on_numpy(monkeypatch):
    monkeypatch.setattr(native, "is_available", lambda: False)
    monkeypatch.setattr(programs, "_programs", LRU(32))
    replayed = train(epochs=3)
    assert replayed[0].backend == "numpy"
    assert_same_run(replayed, train(epochs=3, compile=False))


def test_a_second_fit_compiles_nothing_and_the_cache_is_bounded(monkeypatch):
    compiled = []
    compile_once = programs._compile
    monkeypatch.setattr(programs, "_programs", LRU(2))
    monkeypatch.setattr(programs, "_compile", lambda *a: compiled.append(a) or compile_once(*a))
    for size, count in [(10, 1), (10, 1), (25, 2), (10, 2), (50, 3), (10, 3), (25, 4)]:
        train(batch_size=size)
        assert len(compiled) == count


@either_way
def test_a_float64_model_keeps_its_precision(compile):
    run, model = train(lambda: nn.Linear(5, 3, dtype=nbt.float64), shuffle=False, compile=compile)
    nbt.random.seed(0)
    first = nn.cross_entropy(nn.Linear(5, 3, dtype=nbt.float64)(X[:16]), y[:16]).item()
    assert run.history["loss"][0] == pytest.approx(first, rel=1e-13)
    assert all(p.grad is None for p in model.parameters())


def test_every_form_of_data_gives_the_same_run(tmp_path):
    np.save(tmp_path / "X.npy", X)
    in_batches = [(X[i : i + 16], y[i : i + 16]) for i in range(0, 50, 16)]
    expected = train(epochs=2, shuffle=False)
    for data in [
        [X, y],
        [X.tolist(), y.tolist()],
        nbt.data.ArrayDataset(X, y),
        (X.tolist(), y.tolist()),
        (nbt.tensor(X), nbt.tensor(y)),
        (np.asfortranarray(X.astype(">f4")), y.astype(np.uint8)),
        (np.load(tmp_path / "X.npy", mmap_mode="r"), y.astype(float)),
        in_batches,
        tuple(in_batches),
        nbt.batches((X, y), 16, shuffle=False),
    ]:
        result = train(data=data, epochs=2, shuffle=False)
        assert result[0].backend == "llvm"
        assert_same_run(result, expected)
    assert_same_run(train(data=iter(in_batches * 2)), expected)
    assert_same_run(train(data=in_batches, steps=8), expected)


def test_several_inputs_and_a_plain_function():
    w = nn.Parameter([0.0])
    data = (X[:, :1], X[:, 1:2], 3 * X[:, :1] + X[:, 1:2])
    optimizer = optim.SGD([w], 0.2)
    nbt.fit(
        lambda a, b: w * a + b, data, loss=nn.mse_loss, optimizer=optimizer, epochs=30, compile=True
    )
    assert w.item() == pytest.approx(3)


def test_validation_is_measured_out_of_training_mode_and_disturbs_nothing():
    held_out = blobs(2500)
    options = {"epochs": 3, "make": lambda: classifier().train()}
    run, model = train(validation=held_out, metrics=["accuracy"], **options)
    scores = model.eval()(held_out[0])
    assert run.evaluated_at == [4, 8, 12]
    assert run.history["val_accuracy"][-1] == pytest.approx(
        (scores.numpy().argmax(1) == held_out[1]).mean()
    )
    assert run.history["val_loss"][-1] == pytest.approx(
        nn.cross_entropy(scores, held_out[1]).item()
    )
    assert run.history["loss"] == train(**options)[0].history["loss"]


def test_metrics_are_measured_on_a_bounded_sample_of_the_training_data():
    run, model = train(epochs=2, metrics="accuracy")
    assert (list(run.history), run.evaluated_at) == (["loss", "accuracy"], [4, 8])
    assert run.history["accuracy"][-1] == (model(X).numpy().argmax(1) == y).mean()
    assert run.history["loss"] == train(epochs=2)[0].history["loss"]
    for data in (blobs(5000), [blobs(300)] * 20):
        rows = []
        train(data=data, metrics={"rows": lambda p, t, rows=rows: rows.append(len(t)) or 0})
        assert sum(rows) == 1000


def test_when_validation_happens():
    assert train(steps=105, validation=(X, y))[0].evaluated_at == [*range(3, 106, 3)]
    assert train(steps=52, validation=(X, y))[0].evaluated_at[-1] == 52
    assert train(data=[(X, y)] * 3, epochs=2, validation=[(X, y)])[0].evaluated_at == [3, 6]


@either_way
def test_a_new_learning_rate_takes_effect_without_compiling(monkeypatch, compile):
    model = nn.Linear(5, 3)
    optimizer, weights = optim.SGD(model.parameters(), 0.1), []

    def react(run):
        optimizer.lr = 0.0
        weights.append(model.weight.numpy())
        monkeypatch.setattr(loop, "capture_steps", None)

    Spy(monkeypatch, react)
    before = model.weight.numpy()
    nbt.fit(model, (X, y), loss=nn.cross_entropy, optimizer=optimizer, epochs=9, compile=compile)
    assert (weights[0] != before).any() and (weights[0] == weights[-1]).all()


@either_way
def test_an_interrupt_leaves_the_model_at_a_whole_step(monkeypatch, compile):
    spy, models = Spy(monkeypatch), []
    take = Stepper.take

    def interrupted_take(self, *arguments):
        if spy.run.steps > 10:
            os.kill(os.getpid(), signal.SIGINT)
        take(self, *arguments)

    handler = signal.getsignal(signal.SIGINT)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stepper, "take", interrupted_take)
        train(
            lambda: models.append(classifier()) or models[0],
            steps=10**9,
            compile=compile,
            live=True,
        )
    assert spy.finished == ["interrupted"] and signal.getsignal(signal.SIGINT) is handler
    assert_same_run((spy.run, models[0]), train(steps=spy.run.steps, compile=compile), 0)


@either_way
def test_a_step_that_fails_changes_nothing(monkeypatch, compile):
    spy, models, wrong = Spy(monkeypatch), [], y.copy()
    wrong[40] = 7

    def loss(scores, target):  # not a built-in one, so its labels are not checked beforehand
        return nn.cross_entropy(scores, target)

    options = {"loss": loss, "batch_size": 10, "shuffle": False, "compile": compile}
    with pytest.raises(nbt.LabelError, match="label 7"):
        train(lambda: models.append(classifier()) or models[0], (X, wrong), live=True, **options)
    assert (spy.run.steps, spy.finished) == (4, ["failed"])
    assert_same_run((spy.run, models[0]), train(steps=4, **options), 0)


def changed(array, place, value):
    array = array.astype(np.result_type(array, value))
    array[place] = value
    return array


@either_way
@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"data": (X[:, :4], y)}, nbt.ShapeError, r"Linear\(5, 7\).*\(16, 4\).*features"),
        ({"data": (X, y[:, None] + [0, 0])}, nbt.ShapeError, r"\(16, 3\).*\(16, 2\)"),
        ({"data": (X, changed(y, 41, 3))}, nbt.LabelError, r"y\[41\] is 3.*3 classes.*0 to 2"),
        ({"data": (X, changed(y, 41, -1))}, nbt.LabelError, r"y\[41\] is -1"),
        ({"data": (X, changed(y, 41, 0.5))}, nbt.LabelError, r"y\[41\] is 0.5"),
        ({"validation": (X, y + 1)}, nbt.LabelError, r"validation data's y\[\d+\] is 3"),
        ({"data": (X, y[:49])}, nbt.DataError, "X has 50.*y has 49.*one row a sample"),
        ({"data": (changed(X, (7, 2), np.nan), y)}, nbt.DataError, r"X\[7, 2\] is nan.*Drop"),
        ({"data": (changed(X, (7, 2), 1e300), y)}, nbt.DataError, "too large for float32"),
        ({"data": [(X, y), (X, y + np.inf)]}, nbt.DataError, r"Batch 1: y\[0\] is inf"),
        ({"data": (X[:0], y[:0])}, nbt.DataError, r"\(0, 5\).*empty"),
        ({"data": []}, nbt.DataError, "no batches"),
        ({"data": X}, nbt.DataError, r"\(X, y\).*ndarray"),
        ({"data": (X, ["cat"] * 50)}, nbt.DataError, "'cat'.*np.unique"),
        ({"data": ([[1], [1, 2]], [0, 1])}, nbt.DataError, "different lengths"),
        ({"data": iter([(X, y)]), "epochs": 2}, nbt.DataError, "once only"),
        ({"loss": partial(nn.cross_entropy, reduction="none")}, nbt.ShapeError, r"\(16,\).*mean"),
        ({"loss": lambda p, t: 1.0}, nbt.GradientError, "returned a float"),
        ({"loss": "mse"}, TypeError, "'mse'.*nn.mse_loss"),
        ({"epochs": 1, "steps": 1}, ValueError, "one of them"),
        ({"epochs": 0}, ValueError, "epochs is 0"),
        ({"batch_size": 2.5}, ValueError, "batch_size is 2.5"),
        ({"metrics": ["bleu"]}, ValueError, "'bleu'.*accuracy"),
        ({"metrics": {"loss": nn.mse_loss}}, ValueError, "'loss' is taken"),
        ({"metrics": [lambda p, t: 0, lambda p, t: 1]}, ValueError, "'<lambda>' is taken"),
        ({"early_stopping": 3}, ValueError, "'val_loss'.*validation="),
        ({"early_stopping": True}, ValueError, "early_stopping is True"),
        ({"checkpoint": True}, TypeError, "path is a bool"),
        ({"checkpoint_every": 5}, ValueError, "needs a file"),
        ({"pace": "slow"}, ValueError, "pace is 'slow'"),
        ({"pace": -1}, ValueError, "pace is -1"),
        ({"replacement": True, "shuffle": False}, ValueError, "shuffle=True"),
    ],
)
def test_bad_input(compile, options, error, words):
    with pytest.raises(error, match=words):
        train(compile=compile, **options)


def test_batches_cover_each_row_once_in_a_new_order_each_epoch():
    batches = nbt.batches((np.arange(10.0), np.arange(10)), 4)
    first, second = ([(a.tolist(), b.tolist()) for a, b in batches] for _ in range(2))
    assert [len(a) for a, _ in first] == [4, 4, 2] and len(batches) == 3 and first != second
    assert all(a == b for a, b in first) and sorted(i for _, b in first for i in b) == [*range(10)]
    assert [x.dtype for x in next(iter(batches))] == [nbt.float32, nbt.int64]
    assert [x.shape for x in nbt.batches(np.ones((10, 2)), 4, drop_last=True)] == [(4, 2)] * 2


def test_importing_loads_nothing_but_numpy():
    code = "import sys, nbtensor; print(*{m.partition('.')[0] for m in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "numpy" in loaded
    assert not loaded & {"llvmlite", "IPython", "anywidget", "PIL", "tqdm", "graphviz"}
