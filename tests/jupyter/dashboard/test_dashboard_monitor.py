"""The watcher of `fit` and `nbt.live()`, against a stand-in for the notebook."""

import gc
import io
import math
import sys
import time
import weakref
from types import SimpleNamespace

import IPython
import numpy as np
import pytest
from notebook_cell import Cell, frame_of

import nbtensor as nbt
from nbtensor.compiler.loop import CompiledLoop
from nbtensor.display import guard
from nbtensor.jupyter import assets, live_output
from nbtensor.jupyter.dashboard import screens
from nbtensor.jupyter.dashboard.fit import choose_watcher
from nbtensor.jupyter.dashboard.live import live
from nbtensor.training import stepping
from nbtensor.training.monitor.watcher import Preview, Setup
from nbtensor.training.run import Run

X = np.linspace(0, 1, 20)[:, None]


@pytest.fixture
def cell(monkeypatch):
    return Cell(monkeypatch)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    for name in ("monotonic", "thread_time", "process_time"):
        monkeypatch.setattr(time, name, lambda: clock.now)
    return clock


class Terminal(io.StringIO):
    def isatty(self):
        return True


def train(watcher, losses, clock, predict=lambda x: x, seconds=0.001):
    run = Run(total_steps=len(losses), backend="llvm")
    watcher.start(
        run, Setup("Adam", "cpu", 2, Preview(X, 2 * X, np.arange(len(X)), False, len(X), predict))
    )
    for loss in losses:
        run.history["loss"].append(loss)
        run.steps += 1
        run.seconds += seconds
        clock.now += seconds
        watcher.update(run)
    run.status = "finished"
    watcher.finish(run)


def test_updates_are_merged_and_the_last_point_arrives(cell, clock):
    train(choose_watcher("auto"), [1.0, math.nan] * 2499 + [1.0, 0.123], clock)
    assert len(cell.displays) == 1
    assert 5 * 10 < len(cell.frames) + len(cell.pictures) <= 5 * 20
    assert len(cell.pictures) >= 5  # for front ends that run no widget
    assert len({picture["text/plain"] for picture in cell.pictures}) == 1
    final = cell.pictures[-1]["text/html"]
    assert ">0.123<" in final and "llvm" in final
    assert ">0.123<" in cell.frames[-1] and "Finished" in cell.frames[-1]
    assert "s left" in cell.frames[-2]


def test_a_costly_frame_is_drawn_less_often(cell, clock):
    def predict(x):
        clock.now += 0.05
        return x

    train(choose_watcher("auto"), [1.0] * 6000, clock, predict, seconds=0.01)
    assert 60 < clock.now - 100 < 60 * 1.05
    assert len(cell.frames) > 20 and len(cell.saved.images()) > 9


def test_a_model_that_cannot_predict_leaves_the_loss_on_show(cell, clock):
    outputs = iter([X])
    with pytest.warns(guard.DisplayWarning, match="the predictions") as warned:
        train(choose_watcher("auto"), [0.123] * 500, clock, lambda x: next(outputs))
    assert sum(not issubclass(each.category, DeprecationWarning) for each in warned) == 1
    assert ">0.123<" in cell.pictures[-1]["text/html"]
    assert "could not be run" in cell.pictures[-1]["text/html"]


def test_a_fault_in_drawing_gives_text_and_one_warning(cell, clock, monkeypatch):
    monkeypatch.setattr(screens, "pieces", lambda state, view: 1 / 0)
    with pytest.warns(guard.DisplayWarning) as warned:
        train(choose_watcher("auto"), [1.0] * 500, clock)
    assert sum(not issubclass(each.category, DeprecationWarning) for each in warned) == 1
    assert cell.saved.text == "Training 2 parameters with Adam on cpu for 500 steps"


def test_finished_dashboards_let_go_of_the_model_and_their_widgets(cell, clock):
    def predict(x):
        return x

    model, watchers = (
        weakref.ref(predict),
        [choose_watcher("auto") for _ in range(live_output.KEPT_LIVE + 2)],
    )
    for watcher in watchers:
        train(watcher, [1.0], clock, predict)
    del predict
    assert model() is None
    assert [widget.comm is None for widget in cell.widgets] == [True] * 2 + [
        False
    ] * live_output.KEPT_LIVE


@pytest.mark.parametrize(
    ("live", "stream", "shown"),
    [("auto", Terminal, True), ("auto", io.StringIO, False), (True, io.StringIO, True)],
)
def test_outside_a_notebook_there_is_a_bar(live, stream, shown, clock, monkeypatch):
    monkeypatch.setattr(IPython, "get_ipython", lambda: None)
    monkeypatch.setattr(sys, "stderr", stream())
    watcher = choose_watcher(live)
    assert (watcher is not None) is shown
    if shown:
        train(watcher, [1.0] * 199 + [0.123], clock, lambda x: pytest.fail("a bar needs none"))
        last = sys.stderr.getvalue().rpartition("\r")[2]
        assert "200/200" in last and "loss=0.123" in last and last.endswith("\n")


@pytest.mark.parametrize("compile", ["auto", False])
def test_the_dashboard_says_that_it_is_compiling_until_the_first_step(cell, compile):
    model = nbt.nn.Linear(1, 1)
    optimizer = nbt.optim.SGD(model.parameters())
    nbt.fit(model, (X, X), loss=nbt.nn.mse_loss, optimizer=optimizer, compile=compile)
    assert ("compiling" in cell.displays[0]["text/html"]) is bool(compile)
    assert "compiling" not in cell.pictures[-1]["text/html"]


def test_it_says_so_again_when_a_later_step_is_compiled(cell, monkeypatch):
    def loop(*arguments):
        shown.append("compiling" in (cell.pictures or cell.displays)[-1]["text/html"])
        return CompiledLoop(*arguments)

    def freeze(run):
        model.bias.requires_grad_(False)

    model, shown = nbt.nn.Linear(1, 1), []
    loop.graph = CompiledLoop.graph
    monkeypatch.setattr(stepping, "CompiledLoop", loop)
    options = {"loss": nbt.nn.mse_loss, "optimizer": nbt.optim.SGD(model.parameters())}
    nbt.fit(model, (X, X), epochs=2, on_evaluation=freeze, compile=True, **options)
    assert shown == [True, True] and "compiling" not in cell.pictures[-1]["text/html"]


def test_a_tight_loop_ends_on_its_last_point(cell):
    with live() as plot:
        for i in range(100_000):
            plot.log(loss=i % 7)
        plot.log(loss=0.123)
    assert len(cell.displays) == 1
    assert ">100,001<" in cell.pictures[-1]["text/html"]
    assert ">0.123<" in cell.pictures[-1]["text/html"]


def test_a_loop_is_drawn_at_a_bounded_rate(cell, clock):
    with live() as plot:
        for _ in range(3000):
            plot.log(loss=1.0)
            clock.now += 0.001
    assert 3 * 10 < len(cell.frames) + len(cell.pictures) <= 3 * 20


def test_a_point_is_shown_although_nothing_is_logged_after_it(cell):
    with live() as plot:
        for loss in (0.123, 0.456):
            plot.log(loss=9.0)  # if a frame is due, this takes it
            plot.log(loss=loss)
            with cell.changed:
                assert cell.changed.wait_for(
                    lambda loss=loss: cell.frames and f">{loss}<" in cell.frames[-1], 60
                )


@pytest.mark.parametrize(
    ("error", "word"), [(KeyboardInterrupt, "interrupted"), (OSError, "failed")]
)
def test_the_picture_is_saved_however_the_block_ends(cell, error, word):
    with pytest.raises(error), live() as plot:
        plot.log(loss=0.123)
        raise error
    assert f">{word}<" in cell.pictures[-1]["text/html"]
    assert ">0.123<" in cell.pictures[-1]["text/html"]


def test_a_step_begins_when_a_name_comes_again(cell):
    with live() as plot:
        for _ in range(3):
            plot.log(loss=1)
            plot.log(accuracy=0.5)
        plot.log(val_loss=2)
        plot.log(loss=1, step=40)
    assert plot._records["loss"][0] == [1, 2, 3, 40]
    assert plot._records["accuracy"][0] == [1, 2, 3]
    assert plot._records["val_loss"][0] == [3]


def test_scalars_of_any_kind_become_floats_and_are_not_kept(cell):
    x = nbt.tensor([3.0])
    x.attach_grad()
    with nbt.record():
        loss = (x * x).sum()
    array = np.array([[0.5]])
    kept = weakref.ref(array)
    with live() as plot:
        for value in (1, True, np.float32(0.25), np.float64(2), array, loss):
            plot.log(loss=value)
    del array
    gc.collect()
    assert kept() is None
    assert plot.history == {"loss": [1, 1, 0.25, 2, 0.5, 9]}
    assert {type(value) for value in plot.history["loss"]} == {float}


@pytest.mark.parametrize(
    ("bad", "error", "words"),
    [
        ({"x": np.ones((2, 3))}, ValueError, r"x has shape \(2, 3\).*x\.mean\(\)"),
        ({"x": nbt.ones((4,))}, ValueError, r"x has shape \(4,\)"),
        ({"x": "0.5"}, TypeError, "x must be a number.*'0.5'"),
        ({"x": None}, TypeError, "not None"),
        ({"step": 4}, ValueError, "step is 4, but must be from 5"),
        ({"step": 5.5}, TypeError, "whole number, not 5.5"),
    ],
)
def test_a_bad_call_is_refused_whole(cell, bad, error, words):
    with live() as plot:
        plot.log(loss=1.0, step=5)
        with pytest.raises(error, match=words):
            plot.log(loss=2.0, **bad)
    assert plot.history == {"loss": [1.0]}


def test_a_plot_serves_one_block(cell):
    with live() as plot:
        pass
    with pytest.raises(RuntimeError, match="inside `with"):
        plot.log(loss=1)
    with pytest.raises(RuntimeError, match=r"nbt\.live\(\) again"), plot:
        pass


def test_a_widget_taken_first_is_the_only_view(cell):
    plot = live(steps=1)
    widget = plot.widget
    with plot:
        plot.log(loss=0.123)
    assert cell.displays == []
    assert widget is plot.widget and ">0.123<" in frame_of(widget)
    assert repr(widget) == "Training for 1 step"


def test_a_widget_taken_afterwards_leaves_the_picture(cell):
    with live() as plot:
        plot.log(loss=0.123)
    assert ">0.123<" in frame_of(plot.widget) and "0.123" in cell.saved.words


def test_assets_come_from_the_package_first(tmp_path, monkeypatch):
    (tmp_path / "dashboard").mkdir()
    (tmp_path / "dashboard/style.css").write_text("packaged")
    monkeypatch.setattr(assets, "FOLDERS", (tmp_path, *assets.FOLDERS))
    assert assets.read("dashboard/style.css") == "packaged"
    assert "function morph" in assets.read("shared/morph.js")
    with pytest.raises(FileNotFoundError, match=r"absent\.js"):
        assets.read("absent.js")
