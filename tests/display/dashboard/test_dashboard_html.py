"""What the dashboard's picture says."""

import io
import math
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from display.markup import Markup
from PIL import Image

from nbtensor.display.dashboard import DashboardState, ViewOptions, classification, pieces
from nbtensor.display.dashboard.classification import tally
from nbtensor.display.dashboard.predictions import PredictionPlotter, choose_kind
from nbtensor.training.evaluation import class_predictions
from nbtensor.training.evaluation.comparison import Comparison
from nbtensor.training.monitor.readings import Finding, LayerHealth, Reading
from nbtensor.training.run import Change

pytestmark = pytest.mark.filterwarnings("error")

X = np.linspace(0, 1, 30)[:, None]
WIDE = np.zeros((30, 4))
LABELS = np.arange(30) % 3


def render(state, view=None):
    return "".join(pieces(state, view or ViewOptions()))


def state_of(history, **facts):
    state = DashboardState(**facts)
    for name, values in history.items():
        state.steps = max(state.steps, len(values))
        state.catch_up(name, range(1, len(values) + 1), values)
    return state


def picture(state):
    """The markup, after checking that its images are well formed and hold only real numbers."""
    markup = Markup(render(state))
    assert markup.tags <= {"div", "span", "b", "img"}
    for image in markup.images():
        if not image.startswith(b"\x89PNG"):
            ElementTree.fromstring(image)
            assert not re.search(rb"nan|inf", image)
    return markup


def with_predictions(inputs, targets, outputs, total=None):
    state = state_of({"loss": [1.0]})
    state.predictions.add(
        1, PredictionPlotter(inputs, targets, total=total, noun="validation row").plot(outputs)
    )
    return picture(state)


def test_the_header_gives_the_facts_the_progress_and_the_time_left():
    facts = {"optimizer": "Adam", "device": "cpu", "parameters": 8513, "backend": "llvm"}
    state = state_of({"loss": [1.0] * 2400}, total_steps=3000, speed=148.0, **facts)
    assert Markup(render(state, ViewOptions(live=True))).text.startswith(
        "Training Adam cpu llvm 8,513 parameters 2,400 of 3,000 steps 148 steps/s 4 s left"
    )
    saved = picture(state).text
    assert "left" not in saved and "Running when this picture was drawn" in saved
    assert "width:80.0%" in render(state)
    assert state.text() == "Training 8,513 parameters with Adam on cpu for 3,000 steps"


def test_the_latest_values_are_written_out():
    history = {"loss": [9, 0.0278], "val_loss": [8, 0.0369], "val_accuracy": [0.1, 0.975]}
    assert {"0.0278", "0.0369", "97.5%", "log scale"} <= set(picture(state_of(history)).words)


def test_nan_and_infinity_are_named():
    words = picture(state_of({"loss": [1.0, math.nan, math.inf, 3.0]})).words
    assert {"1 NaN", "1 inf", "NaN at step 2", "3"} <= set(words)


def test_a_zero_on_a_log_scale_is_owned_up_to():
    assert "log scale, 0 at the bottom" in picture(state_of({"loss": [10, 0.01, 0]})).words


@pytest.mark.parametrize(
    "values", [[], [0.0], [5.0] * 9, [math.nan], [-1.7e308, 1.7e308] * 400, [5e-324, 1e308]]
)
def test_odd_curves_are_drawn(values):
    assert len(picture(state_of({"loss": values, "val_accuracy": values})).images()) == 2


def test_names_stay_text():
    name = '<img src=x onerror="alert`1`">'
    markup = picture(state_of({"loss": [1.0], name: [2.0]}, optimizer=name))
    assert markup.words.count(name) == 2
    assert not any("onerror" in attributes for _, attributes in markup.elements)


def test_metrics_that_do_not_fit_are_listed():
    markup = picture(state_of({"loss": [1.0]} | {f"m{i}": [1.0] for i in range(8)}))
    assert len(markup.images()) == 6
    assert "3 more not drawn m5, m6, m7" in markup.text


def test_a_million_steps_make_a_small_picture():
    noise = np.random.default_rng(0).random(1_000_000)
    assert len(render(state_of({"loss": noise, "val_loss": noise}))) < 50_000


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


def classify(targets, outputs, form=None):
    comparison = Comparison(outputs, targets, form)
    return class_predictions.classify(comparison, class_predictions.thresholds(comparison)[0])


def test_confusion_has_actual_classes_as_rows():
    actual, scores = np.array([0, 0, 1, 2, 2]), np.eye(3)[[0, 1, 1, 0, 2]]
    scores[-1] = np.nan
    for targets in (actual, np.eye(3)[actual]):
        confusion = tally(classify(targets, scores))
        assert confusion.counts.tolist() == [[1, 1, 0], [0, 1, 0], [1, 0, 0]]
        assert (confusion.right, confusion.undecided) == (2 / 5, 1)


@pytest.mark.parametrize(("outputs", "cut"), [([0.2, 0.4, 0.9], 0.5), ([-3, -0.1, 0.2], 0)])
def test_one_output_is_read_as_a_probability_or_a_logit(outputs, cut):
    confusion = tally(classify(np.array([0, 0, 1]), np.array(outputs)[:, None]))
    assert (confusion.right, confusion.threshold) == (1, cut)


def test_many_classes_share_cells_and_the_panel_says_so():
    labels = np.arange(1000)
    text = with_predictions(np.zeros((1000, 2)), labels, np.eye(1000), total=50_000).text
    assert "1,000 of 50,000 validation rows 100.0% right" in text
    assert "20 classes a cell" in text


def test_errors_are_measured_per_sample_whatever_the_shapes():
    assert "within ±0.250" in with_predictions(X, 3 * X[:, 0], 3 * X - 0.25).text
    assert "0.250 mean error" in with_predictions(WIDE, 3 * X[:, 0], 3 * X - 0.25).text


def test_the_loss_settles_that_small_outputs_are_logits():
    outputs = np.array([[0.1], [0.2]])
    assert classify(np.ones(2), outputs, "logits").right == 1
    assert classify(np.ones(2), outputs, "probabilities").right == 0


def test_decision_regions_lie_where_the_model_puts_them():
    inputs = np.random.default_rng(0).uniform(-1, 1, (200, 2))
    corner = lambda x: np.minimum(x[:, :1], x[:, 1:]) * 50  # noqa: E731
    markup = with_predictions(inputs, inputs.min(axis=1) > 0, corner)
    assert "Decision regions 200 validation rows 100.0% right" in markup.text
    png = next(image for image in markup.images() if image.startswith(b"\x89PNG"))
    pixels = np.asarray(Image.open(io.BytesIO(png)).convert("RGBA"), int)
    is_orange = pixels[..., 0] > pixels[..., 2]
    assert is_orange[[20, 20, -20, -20], [20, -20, 20, -20]].tolist() == [False, True, False, False]


@pytest.mark.parametrize("classes", [0, 3])
def test_a_plane_is_drawn_for_values_and_for_a_model_that_gives_nan(classes):
    inputs = np.random.default_rng(0).uniform(-1, 1, (30, 2))
    targets = LABELS if classes else inputs[:, 0]
    broken = with_predictions(inputs, targets, lambda x: np.full((len(x), classes or 1), np.nan))
    assert "30 NaN" in broken.text
    if not classes:
        assert (
            "0.500 mean error" in with_predictions(inputs, targets, lambda x: x[:, :1] + 0.5).text
        )


def test_the_worst_mistakes_come_first_with_their_rows_in_the_data():
    scores = np.log([[0.9, 0.1], [0.4, 0.6], [0.01, 0.99], [0.3, 0.7]])
    plotter = PredictionPlotter(
        WIDE[:4], np.array([0, 0, 0, 1]), rows=np.array([5, 15, 25, 35]), total=40
    )
    assert Markup(plotter.plot(scores).mistakes).text.endswith("row 25 0→1 99.0% row 15 0→1 60.0%")


@pytest.mark.parametrize(
    ("shape", "shown"),
    [((1, 8, 8), (8, 8)), ((3, 8, 8), (8, 8, 3)), ((8, 8, 3), (8, 8, 3)), ((64,), (8, 8))],
)
def test_mistakes_are_pictures_where_the_inputs_are_images(shape, shown):
    rng = np.random.default_rng(0)
    inputs = rng.random((30, *[1] * len(shape))) + 0.1 * rng.random((30, *shape))
    assert classification.as_images(inputs).shape == (30, *shown)
    prediction = PredictionPlotter(inputs, LABELS).plot(np.eye(3)[(LABELS + 1) % 3])
    assert len(Markup(prediction.mistakes).images()) == classification.MOST_MISTAKES


def test_a_table_with_a_square_number_of_columns_is_no_image():
    assert classification.as_images(np.random.default_rng(0).random((50, 100))) is None


def test_changes_are_named_on_the_curve():
    changes = [Change(20, "lr", 0.001), Change(60, "lr", 1e-5), Change(60, "pause")]
    state = state_of({"loss": [1.0] * 100}, changes=changes, first_lr=0.005)
    assert {"lr 0.005 → 0.001", "lr 0.001 → 1e−5", "pause"} <= set(picture(state).words)


def test_a_run_that_diverged_early_shows_its_fault_and_its_few_steps():
    facts = {"total_steps": 10**6, "fault": "At step 3 <exp> overflowed."}
    state = state_of({"loss": [1.0]}, **facts)
    state.status, state.steps = "diverged", 3
    state.catch_up("loss", range(1, 4), [1.0, 50.0, math.inf])
    assert {"diverged", facts["fault"], "inf at step 3"} <= set(picture(state).words)
    assert state.series["loss"].points().step.tolist() == [1, 2, 3]


def test_a_far_off_end_does_not_squash_the_curve():
    state = state_of({"loss": [1.0] * 900}, total_steps=10**9, seconds=3.0)
    assert (state.horizon, state.series["loss"].width) == (1000, 7)


def test_a_layer_with_a_finding_is_among_the_few_that_are_drawn():
    state = state_of({"loss": [1.0]}, layer_slots=8)
    finding = Finding("dead_units", "L17", 1, "Most <b>units</b>", "<i>are</i> dead", "Try.", "<p>")
    layers = tuple(LayerHealth(f"L{i}", "Linear", 0.5, 0.002, 0.25, "dead") for i in range(40))
    state.health.add(1, Reading(layers, findings=(finding,)))
    markup = picture(state)
    assert {"L0", "L17", "L39", finding.title, finding.evidence, "<p>"} <= set(markup.words)
    assert all(words in markup.text for words in ("8 of 40 layers", "Δ 0.002", "25% dead"))


@pytest.mark.parametrize(
    ("facts", "advice"),
    [({}, "background=True"), ({"own_loop": True}, "Interrupt"), ({"background": True}, "pause()")],
)
def test_buttons_that_cannot_be_heard_are_off_and_say_why(facts, advice):
    state = state_of({"loss": [1.0]}, **facts)
    for live in (True, False):
        markup = Markup(render(state, ViewOptions(live=live, silent=True)))
        buttons = [attributes for tag, attributes in markup.elements if tag == "button"]
        assert advice in markup.text
        assert ["disabled" in button for button in buttons] == [True] * 3 * live


def test_the_latest_value_stands_clear_of_a_change_just_after_it():
    def place(*changes):
        state = state_of({"loss": [0.5] * 49 + [0.25]}, total_steps=100, changes=changes)
        return float(
            re.search(r"left:([\d.]+)%[^>]*>0\.250<", "".join(pieces(state, ViewOptions())))[1]
        )

    assert place() == place(Change(90, "pause", None)) < place(Change(55, "pause", None))
