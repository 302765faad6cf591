"""`fit` with no target, with named losses, and with a step of one's own."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from any_steps import X, autoencoder, gan, train, weights

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.display.dashboard import ViewOptions
from nbtensor.jupyter.dashboard.fit import FitMonitor, Panels
from nbtensor.jupyter.dashboard.screens import Dashboard

BOTH = pytest.mark.parametrize("make", [autoencoder, gan])


def by_hand(parts, steps):
    records = []
    for number in range(steps):
        x = nbt.tensor(X[number % 3 * 16 :][:16])
        if "step" in parts:
            losses = parts["step"](x)
        else:
            with nbt.record():
                losses = parts["model"](x)
            losses["loss"].backward()
            parts["optimizer"].step()
        records.append({name: x.item() for name, x in losses.items() if x.size == 1})
    return {name: [record[name] for record in records] for name in records[0]}


@BOTH
@pytest.mark.parametrize("compile", [True, False])
def test_each_number_gets_the_curve_of_a_loop_by_hand(make, compile):
    expected = by_hand(theirs := make(), 12)
    run = train(ours := make(), epochs=4, shuffle=False, compile=compile)
    assert (run.backend == "llvm") == compile and run.history.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(run.history[name], values, 1e-4, 1e-6)
        assert list(run.steps_of(name)) == list(range(1, 13))
    np.testing.assert_allclose(weights(ours), weights(theirs), 1e-4, 1e-5)
    assert pickle.loads(pickle.dumps(run)).to_columns().keys() == {"step", "lr", *expected}


@BOTH
def test_validating_and_looking_change_no_number(make):
    plain = train(first := make(), epochs=3, compile=False)
    options = {"validation": X[:20] + 1, "on_evaluation": lambda run: {"x": nbt.random.normal()}}
    run = train(second := make(), epochs=3, compile=False, **options)
    assert all(layers[-1].gradient > 0 < layers[-1].update for layers in run.health.values())
    assert len(run.health) == 2 and not any(f.kind == "no_gradient" for f in run.findings)
    for name, values in plain.history.items():
        assert run.history[name] == values and list(run.steps_of(f"val_{name}")) == [3, 6, 9]
    np.testing.assert_array_equal(weights(first), weights(second))


@pytest.mark.parametrize("own_step", [False, True])
def test_validation_is_the_mean_over_rows_with_no_dropout_and_no_update(own_step):
    net = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5))
    optimizer, calls = optim.SGD(net.parameters(), 0.1), []

    def model(x):
        return (net(x) ** 2).mean()

    def step(x):
        calls.append(len(x))
        for _ in range(2):
            with nbt.record():
                loss = (nn.dropout(net(x), 0.5) ** 2).mean()
            loss.backward()
            optimizer.step()
        return loss.item()

    parts = {"model": model, "optimizer": optimizer, "step": step if own_step else None}
    run = train(parts, validation=X[:21], compile=False)
    assert run.history["val_loss"] == pytest.approx([model(nbt.tensor(X[:21])).item()])
    assert calls == [16] * 3 * own_step and optimizer.steps == 3 + 3 * own_step


def test_a_loss_beside_a_step_serves_to_evaluate():
    model = nn.Linear(3, 3)
    optimizer = optim.SGD(model.parameters(), 0.1)

    def step(x, y):
        with nbt.record():
            loss = nn.l1_loss(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    parts = {"model": model, "optimizer": optimizer, "step": step, "loss": nn.mse_loss}
    run = train(parts, (X, X), validation=(X, X), metrics=["mse"], compile=False)
    expected = pytest.approx([((run.predict(X) - X) ** 2).mean()])
    assert run.history["val_loss"] == expected and run.history["val_mse"] == expected


@BOTH
@pytest.mark.parametrize("compile", [True, False])
def test_a_resumed_run_has_the_numbers_of_an_unbroken_one(make, compile, tmp_path):
    def run_to(steps_then_stop, path):
        calls = []

        def on_evaluation(run):
            calls.append(run.steps)
            if run.steps == 6:
                run.set(lr=0.01)
            if run.steps == steps_then_stop:
                run.stop()
            return {"calls": len(calls)} if len(calls) % 2 else None

        options = {"validation": X[:16], "on_evaluation": on_evaluation, "compile": compile}
        return train(parts := make(), epochs=5, checkpoint=path, **options), parts

    whole, theirs = run_to(None, None)
    assert run_to(6, tmp_path / "run")[0].steps == 6
    run, ours = run_to(None, tmp_path / "run")
    assert run.resumed_at == 6 and run.history == whole.history
    assert run.history["calls"] == [1, 3, 5] and run.steps_of("calls") == [3, 9, 15]
    np.testing.assert_array_equal(weights(ours), weights(theirs))
    if make is gan:  # the rates keep their proportion
        assert [each.lr for each in ours["optimizer"]] == pytest.approx([0.01, 0.05])


def test_a_checkpoint_refuses_an_edited_step(tmp_path):
    train(gan(), checkpoint=tmp_path / "run", compile=False)
    parts = gan()
    step = parts.pop("step")
    with pytest.raises(nbt.FileError, match="the step's d_loss differs"):
        train(parts, step=lambda x: step(2 * x), epochs=2, checkpoint=tmp_path / "run")


def test_gradients_that_add_up_over_steps_survive_a_checkpoint(tmp_path):
    def run_to(steps, path):
        nbt.random.seed(0)
        model, count = nn.Linear(3, 1), [0]
        optimizer = optim.SGD(model.parameters(), 0.1)

        def step(x):
            with nbt.record():
                loss = (model(x) ** 2).mean()
            loss.backward(accumulate=True)
            count[0] += 1
            if count[0] % 4 == 0:
                optimizer.step()
            return loss

        parts = {"model": model, "optimizer": optimizer, "step": step}
        return train(parts, steps=steps, checkpoint=path, compile=False).history

    run_to(6, tmp_path / "run")
    assert run_to(10, tmp_path / "run") == run_to(10, None)


def test_a_gradient_that_the_next_step_would_add_to_is_not_compiled_away():
    parts = gan()
    step, for_d = parts.pop("step"), parts["optimizer"][1]

    def leaky(x):
        losses = step(x)
        for_d.zero_grad()
        with nbt.record():
            extra = parts["model"]["D"](x).mean()
        extra.backward()
        return losses

    with pytest.raises(nbt.CompileError, match="the next step adds to"):
        train(parts, step=leaky, compile=True)


@pytest.mark.parametrize("compile", [True, False])
def test_a_step_that_diverges_is_undone_for_every_model(compile):
    train(before := gan(), steps=5, compile=False)
    parts = gan()
    step, counter = parts.pop("step"), parts["optimizer"][0]

    def failing(x):
        losses = step(x * nbt.where(counter.steps >= 5, nbt.nan, 1.0))
        return losses | {"precision": nbt.nan}  # no loss, so it ends nothing

    run = train(parts, step=failing, steps=30, compile=compile)
    assert run.status == "diverged" and run.fault.startswith("At step 6 d_loss is NaN")
    assert {len(values) for values in run.history.values()} == {6}
    assert [each.steps for each in parts["optimizer"]] == [5, 5]
    np.testing.assert_allclose(weights(parts), weights(before), 1e-4, 1e-5)


def test_early_stopping_can_go_by_what_on_evaluation_returns():
    parts, seen = gan(), {}

    def on_evaluation(run):
        assert not nbt.is_training()
        seen[run.steps] = weights(parts)
        return {"distance": abs(run.steps - 6)}

    rule = nbt.EarlyStopping(2, monitor="distance", mode="min")
    run = train(parts, epochs=9, on_evaluation=on_evaluation, early_stopping=rule, compile=False)
    assert (run.steps, run.best_step) == (12, 6) and (weights(parts) == seen[6]).all()


def test_an_evaluation_that_is_interrupted_is_made_again_on_resuming(tmp_path):
    def interrupt(run):
        raise KeyboardInterrupt

    options = {"epochs": 2, "validation": X, "checkpoint": tmp_path / "run", "compile": False}
    with pytest.raises(KeyboardInterrupt):
        train(autoencoder(), on_evaluation=interrupt, **options)
    run = train(autoencoder(), on_evaluation=lambda run: {"at": run.steps}, **options)
    assert run.resumed_at == 3 and run.history["at"] == run.steps_of("val_loss") == [3, 6]


@pytest.mark.parametrize(
    "data",
    [
        lambda: nbt.tensor(X),
        X.tolist,
        lambda: (X,),
        lambda: [X[:16], X[16:32], X[32:]],
        lambda: ([x] for x in np.split(X, 3)),
        lambda: nbt.batches(X, 16, shuffle=False),
        lambda: nbt.data.Loader(X, 16, shuffle=False),
        lambda: pytest.importorskip("pandas").DataFrame(X),
    ],
)
def test_data_with_no_target_can_have_any_form(data):
    options = {"shuffle": False, "compile": False}
    expected = train(autoencoder(), validation=X, **options).history
    assert train(autoencoder(), data(), validation=data(), **options).history == expected


def test_a_model_can_make_its_own_data_and_plot_a_parameter():
    mean = nn.Parameter(nbt.zeros(()))

    def model():
        return {"loss": ((nbt.random.normal(3, 1, shape=(64,)) - mean) ** 2).mean(), "mean": mean}

    run = train({"model": model, "optimizer": optim.SGD([mean], 0.1)}, None, steps=50, compile=True)
    assert run.history["mean"][0] == 0 and abs(mean.item() - 3) < 0.2


def test_predict_gives_the_outputs_of_a_model_with_its_own_loss(tmp_path):
    run = train(parts := autoencoder(), compile=False)
    assert {name: x.shape for name, x in run.predict(X).items()} == {"output": X.shape}
    model = parts["model"]
    model.predict = model.encode
    np.testing.assert_allclose(run.predict(X), expected := model.encode(nbt.tensor(X)).numpy())
    run.predictor.save(tmp_path / "predictor")
    np.testing.assert_allclose(nbt.Predictor.load(tmp_path / "predictor").predict(X), expected)
    assert train(gan(), compile=False).predict(X[:5, :2]).shape == (5, 3)


def test_lbfgs_takes_named_losses_with_a_compiled_gradient():
    slope = nn.Parameter(nbt.zeros(()))

    def model(x):
        return {"loss": ((slope * x - 3 * x) ** 2).mean(), "slope": slope}

    run = train({"model": model, "optimizer": optim.LBFGS([slope])}, steps=2, validation=X)
    assert run.history["slope"] == pytest.approx([0, 3]) and run.backend == "llvm"
    assert run.history["val_slope"] == pytest.approx([3, 3])


def test_a_step_in_the_background_can_be_steered():
    run = train(parts := gan(), steps=10**8, background=True)
    run.pause(wait=True)
    before = run.steps
    run.set(lr=0, wait=True)
    held = weights(parts)
    run.step(3, wait=True)
    run.set(lr=0.04, wait=True)
    run.stop(wait=True)
    assert run.steps == len(run.history["g_loss"]) == before + 3 and (weights(parts) == held).all()
    assert [each.lr for each in parts["optimizer"]] == pytest.approx([0.04, 0.2])


def test_the_dashboard_shows_samples_and_changes_no_number():
    parts = gan()

    def samples():
        return parts["model"]["G"](nbt.random.normal(shape=(4, 2))).reshape(4, 1, 3)

    screen = Dashboard(ViewOptions())
    panels = Panels(lambda axes: axes.plot(samples().numpy().ravel()))
    plot = SimpleNamespace(_watcher=lambda: FitMonitor(screen, panels))
    run = train(parts, steps=2, live=plot, on_evaluation=lambda run: {"samples": samples()})
    assert run.history == train(gan(), steps=2).history
    assert screen.state.quantities() == ["d_loss", "g_loss", "bias"]
    assert [step for step, _ in screen.state.logged["samples"].items] == [1, 2]
    assert [layer.name for layer in screen.state.health.items[0][1].layers] == ["G", "D.1"]


def test_an_optimiser_that_fit_was_not_given_is_refused():
    parts = gan()
    with pytest.raises(ValueError, match=r"uses SGD\(lr=0.1.*not given"):
        train(parts, optimizer=parts["optimizer"][0], compile=False)


def test_a_step_with_effects_is_only_watched_for_its_health(capsys, tmp_path):
    parts = gan()
    step = parts.pop("step")
    run = train(parts, step=lambda x: print("x") or step(x), steps=6, checkpoint=tmp_path / "run")
    assert {name: len(layers) for name, layers in run.health.items()} == {"G": 6, "D.1": 6}
    assert run.health["G"][0].gradient > 0 < run.health["G"][0].update and not run.findings
    assert capsys.readouterr().out == "x\n" * 6
    assert run.history == train(gan(), steps=6, compile=False).history


def test_compiled_code_reads_the_count_of_steps_with_no_recompiling():
    x = nn.Parameter(nbt.zeros(()))
    optimizer = optim.SGD([x], 1.0)

    @nbt.jit(strict=True)
    def step():
        with nbt.record():
            loss = -x * optimizer.steps
        loss.backward()
        optimizer.step()
        return loss

    assert {step().dtype for _ in range(5)} == {nbt.float32} and x.item() == 0 + 1 + 2 + 3 + 4


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda net: {"model": net}, r"gave shape \(16, 3\).*loss="),
        (lambda net: {"model": lambda x: {"a": net(x).sum()}}, r"keys are \['a'\]"),
        (lambda net: {"model": lambda x: dict.fromkeys(["loss", "lr"], net(x).sum())}, "'lr'"),
        (lambda net: {"model": [net, net]}, "list of 2.*step="),
        (lambda net: {"loss": nn.mse_loss}, "leave out loss="),
        (lambda net: {"metrics": ["mse"]}, "need loss="),
        (lambda net: {"data": None}, "steps="),
        (lambda net: {"step": lambda x: None}, "returned None"),
        (lambda net: {"step": lambda x: {f"a{x[0, 0].item()}": 1}}, "same names every time"),
        (lambda net: {"step": 3}, "step is 3"),
        (lambda net: {"on_evaluation": lambda run: {"loss": 1}}, "uses that name itself"),
        (lambda net: {"on_evaluation": lambda run: {"a": X}}, r"'a', which has shape \(48, 3\)"),
        (lambda net: {"early_stopping": 2, "on_evaluation": print}, "'val_loss', which is not"),
        (lambda net: {"cluster": object()}, "needs loss="),
    ],
)
def test_a_mistake_is_named(change, words):
    net = nn.Linear(3, 3)
    parts = {"model": lambda x: net(x).mean(), "optimizer": optim.SGD(net.parameters(), 0.1)}
    with pytest.raises(Exception, match=words):
        train(parts | change(net), compile=False)
