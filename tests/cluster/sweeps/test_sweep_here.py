"""Sweeps in this process: grids, records, ranking, seeds and faults."""

import math
import pickle
import random
import sys
import weakref
from collections import deque
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import mx, nn, optim
from nbtensor.capture import references
from nbtensor.cluster.sweeps.grid import order, word
from nbtensor.cluster.sweeps.trial import TrialRecorder
from nbtensor.training import randomness

X = np.linspace(-1, 1, 32, dtype="float32")[:, None]


def fit(lr=0.1, **settings):
    model = nn.Linear(1, 1)
    settings = {"steps": 20, "batch_size": 8, "compile": False} | settings
    optimizer = optim.SGD(model.parameters(), lr=lr)
    return nbt.fit(model, (X, 3 * X), loss=nn.mse_loss, optimizer=optimizer, **settings)


def test_a_dict_gives_its_product_and_a_list_is_taken_as_it_is():
    results = nbt.sweep(lambda a, b: a * b, {"a": np.array([2, 3]), "b": (n for n in (7, 5))})
    assert [trial.result for trial in results] == [14, 10, 21, 15]
    assert results.rank_by(maximize=False).best is results[1] is results[{"a": 2, "b": 5}]
    assert [trial.number for trial in results.where(b=7)] == [0, 2]
    assert (results.status, repr(results)) == ("finished", "Sweep(4 finished)")
    for settings, words in (({"b": 7}, "2 trials have b=7"), ({"c": 1}, "It has: a, b")):
        with pytest.raises(KeyError, match=words):
            results[settings]
    listed = nbt.sweep(lambda a, b=1: a * b, [{"a": 2}, {"a": 2, "b": 4}, {"a": 2}])
    assert [trial.result for trial in listed] == [2, 8, 2]


@pytest.mark.parametrize(
    ("grid", "options", "words"),
    [
        ({}, {}, "grid is empty"),
        ({"a": []}, {}, r"grid\['a'\] is empty"),
        ({"a": "adam"}, {}, r"write \['adam'\]"),
        ({"a": 0.1}, {}, r"write \[0.1\]"),
        ({1: [1]}, {}, "must be strings"),
        ([1], {}, "not a dict"),
        ("a", {}, "dict of lists"),
        ({"a": range(10**12)}, {}, "more than 10,000"),
        ({"b": [1]}, {}, r"train\(a\) cannot be called with the grid's names \(b\)"),
        ({"a": [1]}, {"seed": -1}, "seed is -1"),
        ({"a": [1]}, {"metric": min}, "Give a name"),
        ({"a": [1]}, {"maximize": "max"}, "maximize is 'max'"),
        ({"a": [1]}, {"live": "on"}, "live is 'on'"),
        ({"a": [1]}, {"cluster": 4}, "not a dask.distributed.Client"),
    ],
)
def test_bad_arguments_are_refused_before_any_trial(grid, options, words):
    calls = []
    with pytest.raises((TypeError, ValueError), match=words):
        nbt.sweep(lambda a: calls.append(a), grid, **options)
    assert not calls


def test_a_trial_holds_what_fit_records_and_shows_nothing_itself(capsys):
    def train(lr, live):
        return fit(lr, validation=(X, 3 * X), live=live, pace=1e6)

    results = nbt.sweep(train, {"lr": [0.01, 0.2], "live": [True, False]})
    for trial in results:
        assert trial.history == trial.result.history and trial.steps == 20
        assert trial.steps_of("val_loss") == trial.result.evaluated_at
    assert results.metric == "val_loss" and results.best.number == 2
    assert capsys.readouterr() == ("", "")
    nbt.random.seed(results.best.seed)
    assert train(0.2, False).history == results.best.history


def test_fits_and_loops_in_one_trial_follow_each_other():
    def train(steps):
        fit(steps=steps, live=nbt.live())
        with nbt.live(steps=2, pace=1e6) as plot:
            plot.log(loss=0.5)
            plot.log(loss=0.25, accuracy=0.75)
        fit(steps=1, background=True).wait()

    (trial,) = nbt.sweep(train, {"steps": [3]})
    assert trial.steps_of("loss") == [1, 2, 3, 4, 5, 6]
    assert trial.history["loss"][3:5] == [0.5, 0.25] and trial.steps_of("accuracy") == [5]


def test_early_stopping_is_ranked_by_the_weights_that_it_keeps():
    (trial,) = nbt.sweep(lambda: fit(validation=(X, -3 * X), early_stopping=3), [{}])
    assert trial.metrics["val_loss"] == min(trial.history["val_loss"])
    assert trial.metrics["val_loss"] < trial.history["val_loss"][-1]


def test_the_metric_and_its_direction():
    def train(a):
        return {"test_accuracy": nbt.tensor(a / 4), "size": -a, "note": "text"}

    grid = {"a": [1, 3, math.nan, 2]}
    assert [trial.number for trial in nbt.sweep(train, grid).ranked()] == [1, 3, 0]
    assert nbt.sweep(train, grid, maximize=False).best.number == 0
    assert nbt.sweep(train, grid, metric="size", maximize=False).best.metrics == {
        "test_accuracy": 0.75,
        "size": -3,
    }
    with pytest.raises(ValueError, match=r"metric 'sise'. They have: test_accuracy, size"):
        _ = nbt.sweep(train, grid, metric="sise").best


@pytest.mark.parametrize("name", ["result", "score", "accuracy_gap", "neg_loss", "error"])
def test_the_direction_of_a_metric_of_ones_own_is_never_guessed(name):
    results = nbt.sweep(lambda a: a if name == "result" else {name: a}, {"a": [0.3, 0.9, 0.1]})
    for ask in (lambda: results.best, results.ranked):
        with pytest.raises(ValueError, match=f"Is a higher {name} better.*maximize=True.*rank_by"):
            ask()
    assert results.rank_by(maximize=True).best.number == 1
    assert [trial.number for trial in results.rank_by(maximize=False).ranked()] == [2, 0, 1]


def test_ranking_by_another_metric_forgets_the_direction():
    results = nbt.sweep(lambda a: {"own": a, "val_rmse": a}, {"a": [2, 1, 3]}, maximize=True)
    assert (results.best.number, results.rank_by("val_rmse").best.number) == (2, 1)


def test_one_lucky_batch_does_not_make_the_best_trial():
    def train(losses):
        fit(steps=200)
        with nbt.live() as plot:
            for loss in losses:
                plot.log(loss=loss)

    results = nbt.sweep(train, {"losses": [[9] * 27 + [3, 3, 0], [9] * 27 + [1, 1, 1]]})
    assert [trial.metrics["loss"] for trial in results] == [2, 1] and results.best.number == 1


def normalised():
    model = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1))
    model[1].weight[...], model[1].bias[...] = 0.5, 0
    return model, optim.Adam(model.parameters())


def by_fit(model, optimizer, lr, compile=False):
    optimizer.lr, settings = lr, {"steps": 5, "loss": nn.mse_loss, "compile": compile}
    nbt.fit(model, (X, 3 * X + 1), optimizer=optimizer, shuffle=False, **settings)
    return model


def by_hand(model, _, lr):
    with nbt.record():
        loss = nn.mse_loss(model(X + 1), 3 * X)
    loss.backward()
    for weight in model.parameters():
        weight.numpy()
        weight -= lr * weight.grad
    return model


def values(model):
    return {name: x.tolist() for name, x in model.state_dict().items()}


@pytest.mark.parametrize("train", [by_fit, partial(by_fit, compile=True), by_hand])
@pytest.mark.parametrize("where", ["closure", "global", "grid"])
def test_each_trial_starts_from_the_weights_that_were_made_outside(train, where):
    (model, optimizer), grid = normalised(), {"lr": [0.3, 0.01]}
    before, cell = values(model), {"train": train, "both": {"of them": [model, optimizer]}}
    exec(compile("f = lambda lr: train(*both['of them'], lr)", "cell.py", "exec"), cell)
    if where == "grid":
        results = nbt.sweep(
            lambda both, lr: train(*both, lr), {"both": [(model, optimizer)]} | grid
        )
    else:
        closure = lambda lr: train(model, optimizer, lr)  # noqa: E731
        results = nbt.sweep(cell["f"] if where == "global" else closure, grid)
    fresh = nbt.sweep(lambda lr: train(*normalised(), lr), grid)
    assert [values(t.result) for t in results] == [values(t.result) for t in fresh]
    assert values(model) == before != values(results[1].result) and optimizer.steps == 0


class Record:
    def __init__(self, models):
        self.models, self.whole = models, self


LONG = range(references.MOST_ITEMS + 1)
HOLDERS = {
    "list": (lambda m: [*LONG, m], lambda h: h[-1]),
    "pairs": (lambda m: [*((n, None) for n in LONG), (0, m)], lambda h: h[-1][1]),
    "dicts": (lambda m: {n: {"m": None if n else m} for n in LONG}, lambda h: h[0]["m"]),
    "object": (lambda m: deque([*LONG, SimpleNamespace(m=m)]), lambda h: h[-1].m),
    "key": (lambda m: dict.fromkeys([m, *LONG]), lambda h: next(iter(h))),
    "array": (lambda m: np.array([None, {"m": m}]), lambda h: h[1]["m"]),
    "record": (lambda m: [*LONG, Record([m])], lambda h: h[-1].models[0]),
}


@pytest.mark.parametrize(("put", "get"), HOLDERS.values(), ids=HOLDERS)
def test_weights_are_found_in_any_container(put, get):
    model, _ = normalised()
    before, holder = values(model), put(model)
    results = nbt.sweep(lambda lr: values(by_hand(get(holder), None, lr)), {"lr": [0.1, 0.1]})
    assert results[0].result == results[1].result != before == values(model)


def test_a_trial_that_ends_with_eval_does_not_switch_off_the_next_ones_training_mode():
    (model, _), grid = normalised(), {"lr": [0.1, 0.1]}
    results = nbt.sweep(lambda lr: by_hand(model, None, lr).eval(), grid)
    assert values(results[0].result) == values(results[1].result)
    with nbt.record():
        assert model[0].training and not results[0].result[0].training


@pytest.mark.pytorch
def test_every_trial_draws_the_same_numbers_from_pytorch():
    torch = pytest.importorskip("torch")
    expected = torch.rand(1, generator=torch.Generator().manual_seed(5))
    before = torch.get_rng_state()
    results = nbt.sweep(lambda lr: torch.rand(1).item(), {"lr": [1, 2]}, seed=5, live=False)
    assert [trial.result for trial in results] == [expected.item()] * 2
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.pytorch
def test_a_pytorch_model_gets_back_its_weights_gradients_and_mode():
    torch = pytest.importorskip("torch")
    model, x = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Linear(1, 1)), torch.tensor(X)

    def train(lr):
        ((model(x + 1) - x) ** 2).mean().backward()
        torch.optim.SGD(model.parameters(), lr).step()
        return model.eval().requires_grad_(False)(x).tolist()

    first, second = nbt.sweep(train, {"lr": [0.1, 0.1]})
    assert first.status == "finished" and first.result == second.result
    assert model.training and all(p.grad is None and p.requires_grad for p in model.parameters())


def test_weights_are_put_back_if_a_trial_converts_the_model():
    model, _ = normalised()
    before = values(model)
    results = nbt.sweep(
        lambda lr: values(by_hand(model.to(nbt.float64), None, lr)), {"lr": [0.1, 0.1]}
    )
    assert results[0].result == results[1].result != before == values(model)


def test_bare_weights_and_sessions_are_put_back_and_other_tensors_are_not():
    w, scores, g = nbt.ones(2), nbt.zeros(3), nbt.Graph()
    w.attach_grad()
    with g:
        tick = g.assign_add(g.variable("count", 0), 1)
    session = nbt.Session(g, compile=False)

    def train(n):
        w[...] = w * n
        scores[n - 1] = session.run(tick)
        return 6 // (n - 2), w[0]

    results = nbt.sweep(train, {"n": [3, 2, 1]}, live=False)
    assert [trial.result[1].item() for trial in results if trial.result] == [3, 1]
    assert w.tolist() == [1, 1] and scores.tolist() == [1, 1, 1]


def test_a_session_starts_each_trial_with_its_optimisers_state():
    g = nbt.Graph()
    with g:
        optimizer = optim.Adam([w := g.variable("w", 1.0)])
        step = optimizer.minimize(w**2)
    session = nbt.Session(g, compile=False)

    def train(lr):
        optimizer.lr = lr
        session.run(step)
        return session.run(w).item()

    results = nbt.sweep(train, {"lr": [0.5, 0.25]})
    assert [trial.result for trial in results] == pytest.approx([0.5, 0.75])


def test_weights_are_found_behind_jit():
    model, optimizer = normalised()

    @nbt.jit
    def step(x):
        with nbt.record():
            loss = nn.mse_loss(model(x), x)
        loss.backward()
        optimizer.step()
        return loss

    def train(n):
        return [step(nbt.tensor(X)).item() for _ in range(3)]

    first, second = (trial.result for trial in nbt.sweep(train, {"n": [0, 1]}))
    assert first == second and first[-1] < first[0]


def test_weights_that_an_earlier_trial_made_are_refused():
    def gluon(lr):
        with mx.autograd.record():
            loss = net(mx.nd.array(X + 1))
        loss.backward()
        mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": lr}).step(1)

    net, made, kept = mx.gluon.nn.Dense(1), cache(normalised), []
    net.initialize()
    for train in (gluon, lambda lr: by_fit(*made(), lr)):
        first, second = nbt.sweep(train, {"lr": [0.1, 0.2]}, live=False)
        assert (first.status, second.status) == ("finished", "failed")
        assert "an earlier trial had made" in second.error
    results = nbt.sweep(lambda lr: kept.append(by_fit(*normalised(), lr)), {"lr": [0.1, 0.2]})
    assert repr(results) == "Sweep(2 finished)"


def test_fit_refuses_hidden_weights_that_an_earlier_trial_trained():
    def train(lr):
        model = hidden()
        for _ in range(2):  # a trial may go on with its own
            by_fit(model, optim.SGD(model.parameters(), lr=lr), lr)

    hidden = weakref.ref(kept := normalised()[0])
    first, second = nbt.sweep(train, {"lr": [0.1, 0.2]}, live=False)
    assert (first.status, second.status, second.steps) == ("finished", "failed", 0)
    assert "An earlier trial has trained these weights" in second.error
    named = nbt.sweep(lambda lr: kept and train(lr), {"lr": [0.1, 0.1]})
    assert named[0].history == named[1].history != {}


def test_a_checkpoint_belongs_to_one_trial(tmp_path):
    grid = {"lr": [0.1, 0.2, 0.3]}
    apart = [nbt.sweep(lambda lr: fit(lr, checkpoint=tmp_path / str(lr)), grid) for _ in range(2)]
    assert [trial.result.resumed_at for trial in apart[1]] == [20] * 3
    results = nbt.sweep(lambda lr: fit(lr, steps=int(lr * 200), checkpoint=tmp_path / "one"), grid)
    assert [trial.status for trial in results] == ["finished", "failed", "failed"]
    assert all("Trial 0 also uses the checkpoint" in results[n].error for n in (1, 2))
    assert fit(checkpoint=tmp_path / "one").history == results[0].history == apart[0][0].history


def test_seeds_depend_on_neither_order_nor_history_and_leave_the_caller_alone():
    def train(**_):
        return nbt.random.normal(shape=(1,)).item(), np.random.rand(), random.random()

    before = pickle.dumps(randomness.get_state())
    first, second = (trial.result for trial in nbt.sweep(train, {"a": [1, 2]}))
    assert pickle.dumps(randomness.get_state()) == before
    assert first == second and first[0] != train()[0]
    assert nbt.sweep(train, {"a": [2]})[0].result == first
    nbt.random.seed(1)
    assert nbt.sweep(train, {"a": [2]})[0].result != first
    repeats = nbt.sweep(train, {"seed": [5, 6]})
    assert repeats[0].result == nbt.sweep(train, [{}], seed=5)[0].result != repeats[1].result


def test_failed_and_diverged_trials_keep_their_reasons_and_the_others_go_on(caplog):
    def train(lr):
        if lr == "exit":
            sys.exit(3)
        fit(lr or 0.1)
        1 / lr

    results = nbt.sweep(train, {"lr": [0, "exit", 1e12, 0.1]})
    assert [trial.status for trial in results] == ["failed", "failed", "diverged", "finished"]
    assert results[0].error == "ZeroDivisionError: division by zero" and results[0].steps == 20
    assert "1 / lr" in results[0].traceback and "trial.py" not in results[0].traceback
    assert "the loss is" in results[2].error and results.ranked() == [results[3]]
    (message,) = caplog.messages
    assert "2 of 4 trials failed" in message
    with pytest.raises(ValueError, match=r"No trial has finished. Trial 0: SystemExit: 3"):
        _ = nbt.sweep(train, {"lr": ["exit"]}).best


def test_an_interrupt_keeps_what_has_finished_and_resume_runs_the_rest():
    calls = []

    def train(lr):
        calls.append(lr)
        run = fit(lr)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return run.history["loss"][-1]

    grid, before = {"lr": [0.1, 0.2, 0.3]}, pickle.dumps(randomness.get_state())
    with pytest.raises(KeyboardInterrupt) as caught:
        nbt.sweep(train, grid)
    assert "1 of 3 trials had ended" in caught.value.__notes__[0]
    assert pickle.dumps(randomness.get_state()) == before
    results = nbt.Sweep.recover()
    assert results.status == "interrupted"
    assert [trial.status for trial in results] == ["finished", "stopped", "waiting"]
    assert results.resume().status == "finished" and calls == [0.1, 0.2, 0.2, 0.3]
    assert [t.history for t in results] == [t.history for t in nbt.sweep(train, grid)]


def test_a_dataframe_and_a_pickled_copy():
    results = nbt.sweep(lambda steps: fit(steps=steps).steps / 2, {"steps": [2, 4]})
    frame = pickle.loads(pickle.dumps(results)).to_dataframe()
    assert list(frame) == [
        *("steps", "result", "loss", "status", "steps_", "seconds", "worker", "error")
    ]
    assert frame["result"].tolist() == [1, 2] and frame.index.name == "trial"
    assert frame["loss"].tolist() == [trial.history["loss"][-1] for trial in results]


def test_a_message_is_small_however_fast_the_trial_is():
    recorder, values = TrialRecorder(None), [1.0] * 64_000 + [math.nan]
    recorder.follow(lambda: {"loss": (range(1, len(values) + 1), values)}, None)
    steps, means = recorder.new_points()["loss"]
    assert steps[-1] == 64_001 and means[:-1] == [1] * 31 and math.isnan(means[-1])
    values.append(2.0)
    assert recorder.new_points() == {"loss": ([64_002], [2.0])} and not recorder.new_points()


def test_settings_are_written_without_addresses_and_sorted_by_size():
    values = [optim.Adam, (64, 0.5), np.zeros((2, 3)), object(), 0.1 + 0.2]
    words = ["Adam", "(64, 0.5)", "ndarray(2, 3)", "object", "0.3"]
    assert [word(value) for value in values] == words
    assert sorted([None, 10, "a", 9, (9, 2)], key=order) == [9, (9, 2), 10, None, "a"]


def test_a_traceback_has_no_paths_of_the_kernel_or_the_library():
    cell = {"nbt": nbt}
    exec(compile("def train(n):\n    nbt.zeros(n)", "/x/ipykernel_7/42.py", "exec"), cell)
    (trial,) = nbt.sweep(cell["train"], {"n": [-1]}, live=False)
    assert "Cell, line 2, in train" in trial.traceback and 'File "nbtensor' in trial.traceback
