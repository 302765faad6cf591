"""What a sweep shows in a notebook, and what its controls do."""

import json
import math
import re
import threading
import time

import pytest
from display.markup import Markup
from notebook_cell import Cell, frame_of

import nbtensor as nbt

pytestmark = pytest.mark.filterwarnings("error::nbtensor.display.guard.DisplayWarning")


@pytest.fixture
def cell(monkeypatch):
    return Cell(monkeypatch)


def logged(losses):
    with nbt.live(steps=len(losses)) as plot:
        for loss in losses:
            plot.log(loss=loss)
    return plot


def order(markup):
    rows = [attrs for _, attrs in markup.elements if attrs.get("class") == "nbt-trial"]
    return [json.loads(row["data-value"]) for row in rows]


def now(cell, do, value=None):
    """The live view after a message."""
    cell.press(do, value)
    time.sleep(0.08)  # frames are spaced out
    cell.press("hello")
    return Markup(frame_of(cell.widgets[-1]))


def test_one_card_sorts_turns_pages_and_shows_errors_as_text(cell, capsys):
    def train(rate, name):
        if rate == 7:
            raise ValueError(f"no {name}")
        logged([1, abs(rate - 5) / 10])

    results = nbt.sweep(train, {"rate": range(15), "name": ["<i>"]})
    results._ipython_display_()  # as at the end of the same cell
    assert len(cell.displays) == 1 and capsys.readouterr() == ("", "")
    assert {picture["text/plain"] for picture in cell.pictures} == {"Sweep of 15 trials over rate"}
    saved = cell.saved
    assert {"1 failed", "ValueError: no <i>", "rate=5", "3 more trials"} <= set(saved.words)
    assert not {"i", "button", "script", "style"} & saved.tags

    assert order(now(cell, "hello"))[:4] == [5, 4, 6, 3]
    assert order(now(cell, "sort", ["setting", "rate"])) == list(range(12))
    assert order(now(cell, "sort", ["setting", "rate"]))[0] == 14
    assert order(now(cell, "page", 1)) == [2, 1, 0]
    for do, value in (("page", 2), ("page", "1"), ("pick", 15), ("sort", ["metric", "none"])):
        assert order(now(cell, do, value)) == [2, 1, 0]
    assert ("details", {"open": None}) in now(cell, "pick", 7).elements
    assert order(now(cell, "sort", ["metric", "loss"]))[0] == 5
    assert "rate=5" in Markup(frame_of(results.widget)).words


def test_curves_are_live_and_stop_keeps_what_has_finished(cell):
    def train(endless):
        with nbt.live() as plot:
            plot.log(loss=0.75 if endless else 0.5)
            while endless:
                plot.log(loss=0.75)
                time.sleep(0.005)

    def stop():
        try:
            seen.append(cell.shows("0.750"))
        finally:
            cell.press("stop")

    seen, thread = [], threading.Thread(target=stop)
    thread.start()
    results = nbt.sweep(train, {"endless": [False, True, False]})
    thread.join()
    assert {"running", "Stop", "0.500"} <= set(seen[0].words)
    assert [trial.status for trial in results] == ["finished", "stopped", "waiting"]
    assert results.status == "stopped" and "stopped" in cell.saved.words


def axis_labels(markup):
    return re.findall(r"right:100%[^>]*>([^<]*)<", markup)


@pytest.mark.parametrize(
    "blown",
    [
        [[2, 1e3, 1e30, math.inf, math.nan]],
        [[2, 50, 1e9, 1e20, 1e30]] * 3,  # most of the runs, and never a NaN
        [[1e25] * 5],
    ],
)
@pytest.mark.parametrize("how", ["sweep", "compare"])
def test_runs_that_blow_up_leave_the_scale_to_the_others(cell, blown, how):
    every = [[2, 1.5, 1.2, 1.1, 1], [2.1, 1.9, 1.8, 1.7, 1.6], *blown]
    if how == "sweep":
        nbt.sweep(logged, {"losses": every})
    else:
        nbt.compare(list(map(logged, every)))._ipython_display_()
    labels = [float(label) for label in axis_labels(cell.pictures[-1]["text/html"])]
    assert min(labels) <= 1 and 2 <= max(labels) <= 3
    assert f"{len(blown)} off the scale" in cell.saved.words


def test_a_run_that_is_only_slow_stays_on_the_scale(cell):
    nbt.sweep(logged, {"losses": [[0.02, 0.01, 0.001], [2.3, 2.2, 2.2]]})
    assert "off the scale" not in cell.saved.text
    assert "1" in axis_labels(cell.pictures[-1]["text/html"])


@pytest.mark.parametrize("blown", [2, 7])
def test_a_result_that_blew_up_has_a_row_of_its_own(cell, blown):
    losses = [1e19 * (n + 1) if n < blown else n / 10 for n in range(10)]
    nbt.sweep(lambda n: {"loss": losses[n]}, {"n": range(10)})
    row, *scale = axis_labels(cell.pictures[-1]["text/html"])
    assert row == "≥1e19" and max(map(float, scale)) < 1
    dots = [len(set(re.findall(rb"M\d+ [\d.]+h0", image))) for image in cell.saved.images()]
    assert dots == [blown, 10 - blown]


def test_no_trial_is_starred_until_the_direction_is_known(cell):
    results = nbt.sweep(lambda n: n, {"n": [2, 3, 1]})
    assert "Is a higher result better?" in cell.saved.text and "best" not in cell.saved.text
    assert order(now(cell, "hello")) == [0, 1, 2]
    results.rank_by(maximize=True)._ipython_display_()
    assert "Highest result" in cell.saved.text and order(now(cell, "hello")) == [1, 0, 2]


def test_every_error_is_written_out_once_under_the_table(cell):
    def train(n):
        if n:
            raise ValueError(f"{n} is a width that the number of heads does not divide")
        logged([math.nan])

    results = nbt.sweep(train, {"n": range(6)})
    assert [cell.saved.words.count(trial.error) for trial in results] == [1] * 6
    assert "3 other errors" in cell.saved.words


def test_two_hundred_trials_make_a_small_picture(cell):
    grid = {"lr": [10 ** (-n / 10) for n in range(50)], "kind": [None, "b", (1, 2), min]}
    results = nbt.sweep(lambda lr, kind: logged([1 + lr, lr]), grid, live=False)
    results._ipython_display_()
    assert {"195 others", "188 more trials", "and loss", "(1, 2)"} <= set(cell.saved.words)
    assert len(cell.pictures[-1]["text/html"]) < 120_000


def test_trials_with_nothing_to_draw_and_a_terminal(cell, monkeypatch, capsys):
    nbt.sweep(lambda n: None, {"n": range(10)})
    assert "No trial has a metric" in cell.saved.text and not cell.saved.images()
    monkeypatch.undo()
    nbt.sweep(lambda n: n, {"n": [3, 2]}, maximize=False, live=True)
    assert re.search(r"Sweep.*2/2.*best result=2", capsys.readouterr().err)
