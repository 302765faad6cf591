"""What the dashboard's controls and panels do to `fit` and to a loop of one's own."""

import math
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from notebook_cell import Cell

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.display.dashboard import comparison
from nbtensor.jupyter import live_output
from nbtensor.training.monitor import controls, probes, steering

pytestmark = pytest.mark.filterwarnings("error::nbtensor.display.guard.DisplayWarning")

X = np.linspace(-1, 1, 40, dtype="float32")[:, None]
PLANE = np.random.default_rng(0).normal(size=(40, 2)).astype("float32")
SIDES = (PLANE[:, 0] > 0).astype(int)


@pytest.fixture
def cell(monkeypatch):
    monkeypatch.setattr(probes, "work_time", lambda: 0.0)  # no snapshot is skipped for its cost
    return Cell(monkeypatch)


def fit(lr=0.1, **settings):
    nbt.random.seed(0)
    model = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Dropout(0.1), nn.Linear(4, 1))
    optimizer = optim.SGD(model.parameters(), lr=lr)
    settings = {"steps": 48, "compile": False, **settings}
    return nbt.fit(model, (X, X**2), loss=nn.mse_loss, optimizer=optimizer, **settings)


def test_watching_changes_nothing_and_a_short_run_has_a_whole_replay(cell):
    assert fit().history == fit(live=False).history
    assert cell.saved.text.endswith("step 0 6 12 18 24 30 36 42 48")
    assert "0 Linear" in cell.saved.text and "3 Linear" in cell.saved.text
    cell.press("hello")
    latest = cell.shows("drag to see").images()
    cell.press("replay", 3)
    assert cell.shows("the model at step 6").images()[1] != latest[1]
    cell.press("replay")
    assert cell.shows("drag to see").images() == latest


def test_the_buttons_steer_fit(cell):
    run = fit(steps=10**6, pace=10**4, background=True)
    try:
        cell.press("hello")
        cell.press("pause")
        cell.shows("Resume")
        held = run.steps
        for do, value in (("lr", 0.02), ("pace", 0), ("step", None)):
            cell.press(do, value)
        cell.shows(f"{held + 1:,} of 1,000,000 steps")
    finally:
        cell.press("stop")
    assert run.wait(60).status == "stopped"
    assert [change.name for change in run.changes] == ["pause", "lr", "pace", "step", "stop"]
    assert "lr 0.1 → 0.02" in cell.saved.words


def test_a_resumed_run_keeps_its_marks(cell, tmp_path):
    for lr, steps in ((0.1, 16), (0.02, 32)):
        fit(lr, steps=steps, checkpoint=tmp_path / "run", live=False)
    fit(0.02, checkpoint=tmp_path / "run")
    assert {"lr 0.1 → 0.02", "resumed at 32"} <= set(cell.saved.words)


@pytest.mark.parametrize("value", [None, "x", -1, math.nan, [1], [0, math.inf], {"a": 1}, True])
def test_a_control_with_a_senseless_value_does_nothing(cell, value):
    with nbt.live(optimizer=(optimizer := SimpleNamespace(lr=0.1))) as plot:
        for do in ("lr", "pace", "smoothing", "zoom", "replay", "unheard of"):
            cell.press(do, value)
        plot.log(loss=1.0)
    assert (optimizer.lr, plot.changes) == (0.1, [])


def test_live_chooses_the_panels_of_fit(cell):
    plot = nbt.live(predictions=lambda ax: ax.plot([0, 1]), health=False, log=True, smoothing=0.5)
    run = fit(steps=2, live=plot)
    assert {"log scale", "smoothed", "Prediction"} <= set(cell.saved.words)
    assert "Layers" not in cell.saved.words
    assert sum(image.startswith(b"\x89PNG") for image in cell.saved.images()) == 1 + 3
    assert plot.history == dict(run.history)
    fit(live=nbt.live(predictions=False))
    assert "Layers" in cell.saved.words and "Replay" not in cell.saved.words


def test_a_run_that_ends_early_is_drawn_step_by_step(cell):
    with nbt.live(steps=300) as plot:
        for loss in (1.0, 1e3, 1e9, 1e30, math.inf):
            plot.log(loss=loss)
    assert plot._dashboard.state.series["loss"].points().step.tolist() == [1, 2, 3, 4, 5]


def test_fit_names_what_live_may_be():
    with pytest.raises(ValueError, match=r"live is <function live.*or nbt\.live\(\.\.\.\)"):
        fit(live=nbt.live)


def test_a_diverged_fit_says_where(cell):
    run = fit(lr=1e6)
    assert run.status == "diverged" and {"diverged", run.fault} <= set(cell.saved.words)


def test_a_model_that_cannot_run_gets_its_error_and_no_warning_from_the_panels(cell):
    model = nn.Linear(7, 1)
    with pytest.raises(nbt.ShapeError):
        nbt.fit(model, (X, X), loss=nn.mse_loss, optimizer=optim.SGD(model.parameters(), lr=0.1))
    assert "failed" in cell.saved.words


def test_a_drawing_that_fails_is_reported_and_training_goes_on(cell):
    with pytest.warns(UserWarning, match="the predictions.*ZeroDivisionError"):
        assert fit(live=nbt.live(predictions=lambda ax: 1 / 0)).status == "finished"


def test_pause_holds_a_loop_and_stop_leaves_its_block(cell):
    plot, optimizer, seen = nbt.live(optimizer=(o := SimpleNamespace(lr=0.1))), o, []

    def loop():
        with plot:
            while True:
                seen.append(optimizer.lr)
                if len(seen) == 5:
                    cell.press("hello")
                    cell.press("pause")
                try:
                    plot.log(loss=1.0)
                except Exception:
                    seen.append("a loop's own handler caught Stop")
        seen.append("after")

    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    cell.shows("paused SimpleNamespace 5 steps")
    cell.press("lr", 0.5)
    cell.press("step")
    cell.shows("paused SimpleNamespace 6 steps")
    cell.press("stop")
    thread.join(60)
    assert seen == [0.1] * 5 + [0.5, "after"] and plot.status == "stopped"
    assert plot.changes == [(5, "pause", None), (5, "lr", 0.5), (5, "step", 1), (6, "stop", None)]


def test_a_scheduler_in_a_loop_is_shown_but_not_marked(cell):
    with nbt.live(steps=5, optimizer=(optimizer := SimpleNamespace(lr=0.1)), pace=1e-3) as plot:
        for _ in range(5):
            optimizer.lr /= 2
            plot.log(loss=1.0)
    assert plot.changes == [] and "learning rate 0.00313" in cell.saved.text


@pytest.mark.parametrize("first", [1, 901])
def test_a_loop_keeps_its_pace_from_whatever_step_it_starts_at(cell, monkeypatch, first):
    now = [0.0]

    def sleep(self, seconds):
        now[0] += seconds + 1e-9

    monkeypatch.setattr(steering, "perf_counter", lambda: now[0])
    monkeypatch.setattr(controls.Controls, "sleep", sleep)
    with nbt.live(steps=1000, pace=10) as plot:
        for step in range(first, first + 100):
            plot.log(loss=1.0, step=step)
    assert now[0] == pytest.approx(1.0, rel=1e-3)


def test_groups_of_parameters_keep_the_proportions_of_their_rates(cell):
    groups = [{"lr": 0.1}, {"lr": 0.01}]
    with nbt.live(optimizer=SimpleNamespace(param_groups=groups)) as plot:
        cell.press("lr", 0.5)
        plot.log(loss=1.0)
    assert [group["lr"] for group in groups] == pytest.approx([0.5, 0.05])


@pytest.mark.parametrize("ours", [True, False])
def test_groups_keep_their_proportions_in_a_loop_even_through_a_rate_of_zero(cell, ours):
    layer = nn.Linear(2, 2)
    groups = [{"params": [layer.weight]}, {"params": [layer.bias], "lr": 0.01}]
    optimizer = optim.SGD(groups, lr=0.1)
    if not ours:
        optimizer = SimpleNamespace(param_groups=[{"lr": 0.1}, {"lr": 0.01}])
    with nbt.live(optimizer=optimizer) as plot:
        for lr in (0, 0.5):
            cell.press("lr", lr)
            plot.log(loss=1.0)
            assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([lr, lr / 10])


def test_a_loop_gets_the_panels_of_fit(cell):
    model = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2))
    model[0].bias[:3] = -100
    optimizer = optim.SGD(model.parameters(), lr=0.01)
    with nbt.live(steps=24, model=model, optimizer=optimizer) as plot:
        for _ in range(24):
            with nbt.record():
                loss = nn.cross_entropy(model(nbt.tensor(PLANE)), nbt.tensor(SIDES))
            loss.backward()
            optimizer.step()
            plot.log(loss=loss)
            plot.predictions(PLANE, SIDES, model)
    for words in (
        "22 parameters",
        "Decision regions 40 rows",
        "75% dead",
        "In layer 0, 75% of them",
    ):
        assert words in cell.saved.text
    last = plot.health["2"][-1]
    gradient, weights = (
        np.concatenate([part(p).numpy().ravel() for p in model[2].parameters()])
        for part in (lambda p: p.grad, lambda p: p)
    )
    assert last.gradient == pytest.approx(np.sqrt(np.mean(gradient**2)), rel=1e-4)
    assert last.update == pytest.approx(
        0.01 * np.linalg.norm(gradient) / np.linalg.norm(weights), rel=0.02
    )


@pytest.mark.pytorch
def test_a_pytorch_loop_is_steered_and_left_as_it_was(cell):
    import torch

    model = torch.nn.Sequential(
        torch.nn.Linear(2, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x, y = torch.tensor(PLANE), torch.tensor(SIDES)
    with nbt.live(steps=24, model=model, optimizer=optimizer) as plot:
        cell.press("lr", 0.05)
        for _ in range(24):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            plot.log(loss=loss)
            plot.predictions(x, y, model)
    assert optimizer.param_groups[0]["lr"] == 0.05
    assert model[1].training and model[1].num_batches_tracked == 24
    assert {"Decision regions", "BatchNorm1d", "lr 0.1 → 0.05"} <= set(cell.saved.words)


@pytest.mark.pytorch
def test_a_pytorch_model_is_shown_on_numpy_arrays(cell):
    import torch

    with nbt.live() as plot:
        plot.predictions(PLANE.astype("float64"), SIDES, torch.nn.Linear(2, 2))
    assert "Decision regions" in cell.saved.words


def test_predictions_that_fail_later_do_not_end_the_loop(cell):
    outputs = iter([X])
    with pytest.warns(UserWarning, match="the predictions") as warned, nbt.live(steps=24) as plot:
        for _ in range(24):
            plot.log(loss=1.0)
            plot.predictions(X, X, lambda x: next(outputs))
    warned = [each for each in warned if not issubclass(each.category, DeprecationWarning)]
    assert (len(warned), plot.status, len(plot.history["loss"])) == (1, "finished", 24)


def test_the_last_predictions_are_shown_although_most_are_skipped(cell):
    with nbt.live() as plot:
        for step in range(1000):
            plot.log(loss=1.0)
            plot.predictions(X, X.tolist(), X + (0.25 if step == 999 else 1))
    assert "within ±0.250" in cell.saved.text


def test_a_pyplot_figure_is_shown_once(monkeypatch):
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    cell = Cell(monkeypatch)
    with nbt.live() as plot:
        plot.predictions(pyplot.figure())
    assert pyplot.get_fignums() == [] and cell.saved.images()[1].startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ((X,), TypeError, r"\(inputs, targets, outputs\)"),
        ((X, X, X[:3]), ValueError, "targets has 40, outputs has 3"),
        ((X, X, np.ones((40, 5))), ValueError, r"outputs of shape \(40, 5\)"),
        ((lambda: 3,), TypeError, "returned 3"),
    ],
)
def test_predictions_that_cannot_be_drawn_are_refused(cell, given, error, words):
    with nbt.live() as plot, pytest.raises(error, match=words):
        plot.predictions(*given)


@pytest.mark.parametrize(
    "bad", [{"model": 3}, {"optimizer": "Adam"}, {"pace": 5}, {"smoothing": 2}, {"predictions": 1}]
)
def test_bad_settings_are_named(bad):
    with pytest.raises((TypeError, ValueError), match=f"live: {next(iter(bad))} is"):
        nbt.live(**bad)


def test_a_page_that_left_is_sent_new_widgets_until_one_answers(cell, monkeypatch):
    now = [100.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    view = live_output.LiveOutput("text", lambda view: ["picture"])
    view.open()
    cell.press("goodbye")
    for _ in range(2):
        now[0] += 5
        view.maintain()
    assert [widget.comm is None for widget in cell.widgets] == [True, True, False]
    assert cell.widgets[-1].rescue["add"] and "picture" in str(cell.widgets[-1].rescue["data"])
    cell.press("hello")
    now[0] += 5
    view.maintain()
    assert len(cell.widgets) == 3 and not cell.widgets[-1].rescue["add"]


def test_compare_overlays_runs_and_loops_under_their_names(cell):
    with nbt.live() as loop:
        loop.log(loss=0.5, accuracy=0.25)
    cell.namespace.update(slow=fit(lr=0.001, live=False), wild=fit(lr=1e6, live=False), loop=loop)
    compared = nbt.compare(cell.namespace.values())
    compared._ipython_display_()
    assert repr(compared) == cell.pictures[-1]["text/plain"] == "Comparison(slow, wild, loop)"
    last = f"{cell.namespace['slow'].history['loss'][-1]:.3f}"
    assert {"3 runs", "diverged", last, "25.0%"} <= set(cell.saved.words)
    assert all(hue.encode() in cell.saved.images()[0] for hue in comparison.HUES[:3])
    nbt.compare({"<i>": loop})._ipython_display_()
    assert "<i>" in cell.saved.words


@pytest.mark.parametrize(
    ("runs", "words"),
    [
        (nbt.Run(), "list or a dict"),
        ([], "0 runs"),
        ([nbt.Run()] * 11, "11 runs"),
        ([3], "run 1 is 3"),
    ],
)
def test_compare_refuses_what_it_cannot_draw(runs, words):
    with pytest.raises((TypeError, ValueError), match=words):
        nbt.compare(runs)


def test_a_finding_is_tried_on_a_copy_and_follows_the_replay(cell):
    run = fit(lr=1e-7, steps=60)
    assert [finding.kind for finding in run.findings] == ["rate_too_low"]
    assert "1 The learning rate is too low" in cell.saved.text
    before = run.predict(X)
    cell.press("hello")
    cell.shows("Try on a copy")
    cell.press("try", "rate_too_low")
    assert "this run trial" in cell.shows(f"trial with {run.findings[0].code}").text
    np.testing.assert_array_equal(run.predict(X), before)
    cell.press("replay", 0)
    cell.shows("None of the checks found a fault")


@pytest.mark.parametrize("features", [2, 3])
def test_classes_appear_by_name(cell, tmp_path, features):
    rows = [f"{a},{b},{a * b},{'<up>' if a > 0 else 'down'}" for a, b in PLANE]
    lines = [line.split(",", 3 - features)[-1] for line in ["a,b,c,side", *rows]]
    (path := tmp_path / "sides.csv").write_text("\n".join(lines))
    model, table = nn.Linear(features, 2), nbt.read_table(path, target="side")
    optimizer = optim.SGD(model.parameters(), 0.1)
    nbt.fit(model, table, loss=nn.cross_entropy, optimizer=optimizer, steps=1, compile=False)
    assert {"<up>", "down"} <= set(cell.saved.words)


def test_an_autoencoder_gets_its_reconstructions(cell):
    images = np.random.default_rng(0).random((20, 1, 8, 8))
    model, loss = nn.Conv2d(1, 1, 1), nn.binary_cross_entropy_with_logits
    optimizer = optim.SGD(model.parameters(), 0.1)
    nbt.fit(model, (images, images), loss=loss, optimizer=optimizer, steps=1, compile=False)
    assert {"Reconstructions", "input", "output"} <= set(cell.saved.words)


def test_a_loop_logs_images_and_text(cell):
    with nbt.live() as plot:
        for step in range(3):
            plot.log(loss=1.0, faces=nbt.random.normal(0, 1, (20, 3, 8, 8)))
            plot.log(sample=f"<b>{step}</b>")
        with pytest.raises(TypeError, match="loss must be a number"):
            plot.log(loss="high")
    assert plot.history == {"loss": [1.0] * 3}
    assert "faces at step 3, from a batch of 20" in cell.saved.text
    assert "<b>2</b>" in cell.saved.words


def test_samples_have_a_slider_of_their_own(cell):
    fit(live=nbt.live(predictions=False, health=False), on_evaluation=lambda run: {"said": "hi"})
    cell.press("hello")
    frame = cell.shows("smooth")
    assert "Step of said" in {attributes.get("aria-label") for _, attributes in frame.elements}
    cell.press("logged 0", 0)
    cell.shows("said at step 1 ")
