"""What the dashboard's picture says."""

import math
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from markup import Markup

from nbtensor.display.dashboard import Board, render
from nbtensor.display.dashboard.confusion import tally
from nbtensor.display.dashboard.predictions import Predictions, choose_kind

pytestmark = pytest.mark.filterwarnings("error")

X = np.linspace(0, 1, 30)[:, None]
WIDE = np.zeros((30, 4))
LABELS = np.arange(30) % 3


def board_of(history, **facts):
    board = Board(**facts)
    for name, values in history.items():
        board.catch_up(name, range(1, len(values) + 1), values)
        board.steps = max(board.steps, len(values))
    return board


def picture(board):
    """The markup, after checking that its images are well formed and hold only real numbers."""
    markup = Markup(render(board))
    assert markup.tags <= {"div", "span", "b", "img"}
    for image in markup.images():
        ElementTree.fromstring(image)
        assert not re.search(rb"nan|inf", image)
    return markup


def with_predictions(inputs, targets, outputs, total=None):
    kind = choose_kind(inputs, targets, outputs)
    predictions = Predictions(kind, inputs, targets, outputs, True, total or len(targets))
    return picture(board_of({"loss": [1.0]}, predictions=predictions))


def test_the_header_gives_the_facts_the_progress_and_the_time_left():
    facts = {"optimizer": "Adam", "device": "cpu", "parameters": 8513, "backend": "llvm"}
    board = board_of({"loss": [1.0] * 2400}, total_steps=3000, speed=148.0, **facts)
    assert picture(board).text.startswith(
        "Training Adam cpu llvm 8,513 parameters 2,400 of 3,000 steps 148 steps/s 4 s left"
    )
    assert "width:80.0%" in render(board)
    assert board.text() == "Training 8,513 parameters with Adam on cpu for 3,000 steps"


def test_the_latest_values_are_written_out():
    history = {"loss": [9, 0.0278], "val_loss": [8, 0.0369], "val_accuracy": [0.1, 0.975]}
    assert {"0.0278", "0.0369", "97.5%", "log scale"} <= set(picture(board_of(history)).words)


def test_nan_and_infinity_are_named():
    words = picture(board_of({"loss": [1.0, math.nan, math.inf, 3.0]})).words
    assert {"1 NaN", "1 inf", "NaN at step 2", "3"} <= set(words)


def test_a_zero_on_a_log_scale_is_owned_up_to():
    assert "log scale, 0 at the bottom" in picture(board_of({"loss": [10, 0.01, 0]})).words


@pytest.mark.parametrize(
    "values", [[], [0.0], [5.0] * 9, [math.nan], [-1.7e308, 1.7e308] * 400, [5e-324, 1e308]]
)
def test_odd_curves_are_drawn(values):
    assert len(picture(board_of({"loss": values, "val_accuracy": values})).images()) == 2


def test_names_stay_text():
    name = '<img src=x onerror="alert`1`">'
    markup = picture(board_of({"loss": [1.0], name: [2.0]}, optimizer=name))
    assert markup.words.count(name) == 2
    assert not any("onerror" in attributes for _, attributes in markup.elements)


def test_metrics_that_do_not_fit_are_listed():
    markup = picture(board_of({"loss": [1.0]} | {f"m{i}": [1.0] for i in range(8)}))
    assert len(markup.images()) == 6
    assert "3 more not drawn m5, m6, m7" in markup.text


def test_a_million_steps_make_a_small_picture():
    noise = np.random.default_rng(0).random(1_000_000)
    assert len(render(board_of({"loss": noise, "val_loss": noise}))) < 50_000


@pytest.mark.parametrize(
    ("inputs", "targets", "outputs", "kind"),
    [
        (X, 2 * X, X, "curve"),
        (X, 2 * X[:, 0], X, "curve"),
        (X, LABELS, X, "curve"),  # whole numbers, but one output cannot score three classes
        (WIDE, X, X, "scatter"),
        (X, WIDE + X, WIDE, "scatter"),
        (WIDE, LABELS, WIDE, "confusion"),
        (WIDE, LABELS[:, None].astype(float), WIDE, "confusion"),
        (WIDE, np.eye(4)[LABELS], WIDE, "confusion"),
        (WIDE, LABELS > 0, X, "confusion"),
        (WIDE, np.zeros((30, 5), int), np.zeros((30, 5, 7)), "confusion"),  # a class a position
        (WIDE, X, WIDE, None),
        (WIDE, LABELS + 2, WIDE, None),
    ],
)
def test_the_prediction_panel_is_chosen_from_the_data(inputs, targets, outputs, kind):
    assert choose_kind(inputs, targets, outputs) == kind
    if kind:
        assert len(with_predictions(inputs, targets, outputs).images()) >= 2
        assert "NaN" in with_predictions(inputs, targets, outputs * np.nan).text


def test_confusion_has_actual_classes_as_rows():
    actual, scores = np.array([0, 0, 1, 2, 2]), np.eye(3)[[0, 1, 1, 0, 2]]
    scores[-1] = np.nan
    for targets in (actual, np.eye(3)[actual]):
        confusion = tally(targets, scores)
        assert confusion.counts.tolist() == [[1, 1, 0], [0, 1, 0], [1, 0, 0]]
        assert (confusion.right, confusion.undecided) == (2 / 5, 1)


@pytest.mark.parametrize(("outputs", "cut"), [([0.2, 0.4, 0.9], 0.5), ([-3, -0.1, 0.2], 0)])
def test_one_output_is_read_as_a_probability_or_a_logit(outputs, cut):
    confusion = tally(np.array([0, 0, 1]), np.array(outputs)[:, None])
    assert (confusion.right, confusion.threshold) == (1, cut)


def test_many_classes_share_cells_and_the_panel_says_so():
    labels = np.arange(1000)
    text = with_predictions(np.zeros((1000, 2)), labels, np.eye(1000), total=50_000).text
    assert "1,000 of 50,000 validation rows 100.0% right" in text
    assert "20 classes a cell" in text


def test_errors_are_measured_per_sample_whatever_the_shapes():
    assert "within ±0.250" in with_predictions(X, 3 * X[:, 0], 3 * X - 0.25).text
    assert "0.250 mean error" in with_predictions(WIDE, 3 * X[:, 0], 3 * X - 0.25).text
