"""A quick part of benchmarks/findings.py, and what a run promises about its findings."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from training.problems import Spy, assert_same_run, blobs, train

import nbtensor as nbt
from benchmarks.findings_cases import TUNED
from nbtensor import nn, optim
from nbtensor.training.monitor.readings import Finding, Remedy

X, y = blobs(200)
BROKEN = {case.fault: case for case in reversed(TUNED) if case.fault}
SOUND = [case for case in TUNED if not case.fault][::5]


def kinds(run):
    return [finding.kind for finding in run.findings]


@pytest.mark.parametrize("case", [*BROKEN.values(), *SOUND], ids=str)
def test_the_first_finding_is_the_fault(case):
    assert kinds(case.run(1))[:1] == ([case.fault] if case.fault else [])


@pytest.mark.parametrize(
    "kind", ["saturation", "rate_too_low", "unscaled_inputs", "double_softmax"]
)
def test_a_copy_with_the_change_learns_and_the_model_is_untouched(kind):
    run = BROKEN[kind].run(1)
    model, random = run.predictor.model, nbt.core.generator.get_state()
    before = model.state_dict()
    trial = run.try_on_copy(run.findings[0])
    assert trial.history["val_loss"][-1] < 0.6 * run.history["val_loss"][-1]
    assert kind not in kinds(trial) and nbt.core.generator.get_state() == random
    assert all((before[name] == value).all() for name, value in model.state_dict().items())


DATASET = nbt.data.ArrayDataset(X, y)
NOISY = nbt.data.Loader(DATASET, 16, transform=lambda x: x + nbt.data.rng().normal(size=x.shape))


@pytest.mark.parametrize(
    "data", [(X, y), DATASET, NOISY, [(X[:9], y[:9]), (X[9:], y[9:])]], ids=type
)
def test_a_trial_is_the_run_that_the_change_would_have_given(data):
    def at(lr):
        options = {"steps": 50, "compile": False, "validation": nbt.data.ArrayDataset(-X, y)}
        return train(data=data, rule=lambda params, _: optim.Adam(params, lr), **options)[0]

    slow = at(1e-7)
    (finding,) = slow.findings
    assert slow.try_on_copy(finding).history == at(finding.remedy.value).history


@pytest.mark.parametrize("wrap", [tuple, lambda pair: nbt.data.ArrayDataset(*pair)])
def test_large_data_is_tried_while_the_user_has_it(wrap, monkeypatch):
    monkeypatch.setattr("nbtensor.training.monitor.examiner._MOST_DATA", 0)
    data = wrap((300 * X, y))
    run, _ = train(data=data, validation=wrap((-300 * X, y)), steps=20, compile=False)
    assert "unscaled_inputs" not in kinds(run.try_on_copy(run.findings[0]))
    if wrap is tuple:
        data[0][0] = 0
    else:
        del data
    with pytest.raises(ValueError, match="changed or dropped since"):
        run.try_on_copy(run.findings[0])


def test_a_trial_of_functions_leaves_the_weights_that_they_refer_to():
    net = nn.Linear(5, 3)
    before, optimizer = net.state_dict(), optim.SGD(net.parameters(), 0.0)

    def loss(scores, labels):
        return nn.cross_entropy(scores, labels) + 1e-3 * (net.weight**2).sum()

    options = {"loss": loss, "optimizer": optimizer, "steps": 30, "compile": False, "live": False}
    run = nbt.fit(lambda x: net(x), (X, y), **options)
    trial = run.try_on_copy(Finding("", None, 0, "", "", "", remedy=Remedy("rate", "", 0.5)))
    assert trial.history["loss"][-1] < run.history["loss"][-1] / 2
    assert (before["weight"] == net.weight).all() and net.weight.grad is None


def test_a_run_that_goes_on_is_tried_up_to_its_step_and_is_not_disturbed(monkeypatch):
    trials = []

    def react(run):
        if run.steps >= 20 and not trials:
            change = Finding("", None, 0, "", "", "", remedy=Remedy("rate", "", run.lr))
            with ThreadPoolExecutor() as pool:
                trials.append(pool.submit(run.try_on_copy, change).result())

    alone = train(data=DATASET, steps=40, compile=False)
    Spy(monkeypatch, react)
    watched = train(data=DATASET, steps=40, compile=False, live=True)
    assert_same_run(alone, watched, 0)
    assert trials[0].history["loss"] == alone[0].history["loss"][:20]


def test_what_cannot_be_tried_says_why():
    run, _ = train(data=iter([(100 * X, y)] * 2), steps=2, compile=False)
    with pytest.raises(ValueError, match="came from an iterable"):
        run.try_on_copy(run.findings[0])
    with pytest.raises(TypeError, match=r"Pass one of run\.findings"):
        run.try_on_copy(0)


def test_a_leak_between_datasets_is_found():
    run, _ = train(data=DATASET, validation=DATASET.subset(slice(40)), steps=2, compile=False)
    assert kinds(run) == ["validation_leak"]


def test_columns_and_classes_have_their_names(tmp_path):
    rows = [
        f"{a},{5000 + 900 * b},{'rare' if n % 20 == 0 else 'usual'}"
        for n, (a, b) in enumerate(X[:, :2])
    ]
    (path := tmp_path / "table.csv").write_text("\n".join(["age,income,label", *rows]))

    def first(**options):
        table = nbt.read_table(path, target="label", **options)
        return train(lambda: nn.Linear(2, 2), table, steps=80, compile=False)[0].findings[0].message

    assert "'income' (mean" in (message := first(scale=False)) and "'age'" not in message
    assert "says 'usual' for 100%" in first(scale=True)


def test_a_model_that_scales_its_own_inputs_and_rows_that_repeat_anyway_are_sound():
    def make():
        return nn.Sequential(lambda x: x / 255, nn.Linear(5, 3))

    few = 255 * np.sign(X), np.sign(X[:, :3]).argmax(1)
    assert kinds(train(make, few, validation=few, steps=60, compile=False)[0]) == []


def test_labels_that_mean_nothing_are_not_called_sound():
    data = np.random.default_rng(1).normal(size=(600, 5)), np.arange(600) % 3
    assert kinds(train(lambda: nn.Linear(5, 3), data, steps=60, compile=False)[0]) == [
        "no_progress"
    ]


def test_an_unshown_run_is_measured_as_it_was_and_only_when_asked():
    def make():
        return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.ReLU(), nn.Linear(7, 3))

    run, model = train(make, steps=24)
    assert run.backend != "eager"
    with pytest.raises(ValueError, match="holds no model to examine"):
        pickle.loads(pickle.dumps(run)).findings  # noqa: B018
    twin, other = train(make, steps=24)
    health = twin.health
    assert_same_run((run, model), (twin, other), 0)
    assert [layer.step for layer in health["0"]] == list(range(0, 25, 2))
    assert health["0"][6] == train(make, steps=12)[0].health["0"][-1]
    model[0].weight[...] = 0
    assert run.health == health == pickle.loads(pickle.dumps(run)).health
    assert not model[0].weight.any()


def test_a_model_that_has_been_rebuilt_is_refused():
    run, model = train(steps=2, compile=False)
    model.to(dtype=nbt.float64)
    with pytest.raises(RuntimeError, match="changed since this run"):
        run.findings  # noqa: B018


@pytest.mark.parametrize(("batch_size", "lr"), [(8, 0.1), (600, 0.1), (8, 1e-6)])
def test_a_summed_loss_is_judged_as_a_mean_is(batch_size, lr):
    def at(reduction, rate):
        options = {"data": blobs(600), "steps": 60, "batch_size": batch_size, "compile": False}
        options["loss"] = lambda scores, y: nn.cross_entropy(scores, y, reduction=reduction)
        return train(rule=lambda params, _: optim.SGD(params, rate), **options)[0]

    summed, mean = at("sum", lr / batch_size), at("mean", lr)
    assert kinds(summed) == kinds(mean) == ["rate_too_low"] * (lr < 0.1)
    assert summed.health["0"][0].update == pytest.approx(mean.health["0"][0].update, rel=0.05)


def test_scaled_targets_are_not_blamed_for_unscaled_inputs():
    model, inputs = nn.Linear(5, 1), X * 1e4
    optimizer = optim.Adam(model.parameters())
    run = nbt.fit(
        model, (inputs, X[:, :1]), loss=nn.mse_loss, optimizer=optimizer, steps=2, live=False
    )
    assert kinds(run)[:2] == ["unscaled_inputs", "high_first_loss"]
    assert "scaling the inputs" in run.findings[1].advice and not run.findings[1].code


def fitted(model, data, loss, steps=150):
    optimizer = optim.Adam(model.parameters(), 0.03)
    options = {"steps": steps, "batch_size": 100, "live": False, "compile": False}
    return nbt.fit(model, data, loss=loss, optimizer=optimizer, **options)


@pytest.mark.parametrize(
    ("outputs", "loss"),
    [
        (2, nn.CrossEntropyLoss(nbt.tensor([1.0, 9.0]))),
        (2, nn.CrossEntropyLoss(label_smoothing=0.3)),
        (1, nn.BCEWithLogitsLoss(pos_weight=nbt.tensor([9.0]))),
    ],
)
def test_a_constant_answer_is_scored_with_the_weights_and_the_smoothing(outputs, loss):
    nbt.random.seed(0)
    rare = np.arange(200) % 10 == 0
    noise = np.random.default_rng(0).normal(size=(200, 2)).astype("float32")
    target = rare * 1 if outputs == 2 else rare[:, None].astype("float32")
    assert not kinds(fitted(nn.Linear(2, outputs), (noise + 1.5 * rare[:, None], target), loss))
    blind = fitted(nn.Linear(2, outputs), (0 * noise, target), loss)
    best = float(loss(blind.predictor.model(nbt.zeros((200, 2))), target))
    assert blind._examiner.readings(blind)[-1].constant_loss == pytest.approx(best, rel=0.01)


def test_a_nan_that_no_growth_comes_before_is_not_blamed_on_the_rate():
    nbt.random.seed(0)
    model = nn.Linear(5, 1)
    model.bias[...] = 3
    run = fitted(model, (X / 10, X[:, :1]), lambda out, _: nbt.sqrt(out).mean(), steps=400)
    assert run.status == "diverged" and kinds(run) == ["not_finite"]
