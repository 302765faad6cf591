"""The playground, against a stand-in for the notebook."""

import numpy as np
import pytest
from notebook_cell import Cell

import nbtensor as nbt
from nbtensor import nn
from nbtensor.jupyter.playground.problems import PROBLEMS

pytestmark = pytest.mark.filterwarnings("error::nbtensor.display.guard.DisplayWarning")

RNG = np.random.default_rng(0)
TABLE = RNG.normal(500, 100, (60, 4))
NAMES = np.where(TABLE[:, 0] > 500, "<b>", "small")


class Own(nn.Module):
    def __init__(self):
        self.first, self.second = nn.Linear(2, 5), nn.Linear(5, 1)

    def forward(self, x):
        return self.second(nbt.tanh(self.first(x)))


@pytest.fixture
def cell(monkeypatch):
    return Cell(monkeypatch)


def shown(cell, *given, **settings):
    playground = nbt.playground(*given, **settings)
    playground._ipython_display_()
    cell.press("hello")
    return playground


def run_code(playground, namespace):
    """The losses that the copied code gives, without its compiling and its dashboard."""
    code = playground.code.replace("steps=1000,", "steps=20, compile=False, live=False,")
    exec(code, namespace)
    return namespace["run"].history["loss"]


@pytest.mark.parametrize("problem", PROBLEMS)
def test_every_problem_is_learnt(cell, problem):
    playground = shown(cell, problem, hidden=(16, 16), lr=0.02).step(600)
    losses = playground.history["loss"]
    assert np.mean(losses[-20:]) < 0.2 * losses[0]
    assert problem in cell.saved.words and "600 steps" in cell.saved.text
    assert cell.saved.tags <= {"div", "span", "b", "img", "pre"}


@pytest.mark.parametrize(
    "data",
    [
        *("moons", "sine", "hill"),
        *((TABLE[:, :2], NAMES), (TABLE, NAMES), (TABLE[:, 0], TABLE[:, 1]), (TABLE, TABLE[:, 1])),
        (TABLE[:, 0], TABLE[:, 1].astype(object)),
        (TABLE[:, :1].tolist(), np.eye(2)[(NAMES == "small") * 1]),
        ([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]),
    ],
)
def test_the_copied_code_trains_exactly_as_the_playground_does(cell, data):
    playground = shown(cell, data, batch_size=None)
    for do, value in (("add", [0.2, 0.9]), ("units", [0, 1]), ("activation", "relu"), ("lr", 0.03)):
        cell.press(do, value)
    losses = playground.step(20).history["loss"]
    np.testing.assert_allclose(run_code(playground, {}), losses, rtol=2e-3)
    assert losses[-1] < losses[0]
    cell.press("neuron", [1, 6])
    cell.shows("Neuron 7 of layer 1")


def test_the_code_uses_the_notebooks_names_and_leaves_its_data_alone(cell):
    cell.namespace.update(points=TABLE[:, :2] / 500, kinds=NAMES, net=Own())
    given = dict(cell.namespace)
    playground = shown(cell, (given["points"], given["kinds"]), given["net"])
    assert playground.code.endswith("model, run = train_network(net, points, kinds)")
    assert len(run_code(playground, cell.namespace)) == 20
    assert all(cell.namespace[name] is value for name, value in given.items())
    assert "<b>" in cell.saved.words


def test_the_code_finds_a_large_table_or_asks_for_it(cell):
    rows = np.random.default_rng(0).normal(size=(2000, 3))
    cell.namespace.update(table=(rows[:, :2], rows[:, 2]), inputs="mine", validation="mine")
    assert len(run_code(shown(cell, cell.namespace["table"]), cell.namespace)) == 20
    assert cell.namespace["inputs"] == cell.namespace["validation"] == "mine"

    code = shown(cell, (rows[:, :2], rows[:, 2])).code  # only this function knows `rows`
    assert code.endswith("# model, run = train_network(inputs, targets)")
    exec(code, {})


def test_a_model_of_ones_own_is_trained_in_place_and_reset_to_its_start(cell):
    model = Own()
    first = model.first.weight.numpy()
    playground = shown(cell, "xor", model).step(5)
    assert "2 → 5 → 1" in cell.saved.words
    assert not np.array_equal(model.first.weight.numpy(), first)
    cell.press("layers", 1)
    cell.press("reset")
    assert playground.model is model and np.array_equal(model.first.weight.numpy(), first)


def test_a_plain_model_can_be_edited(cell):
    model = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 2))
    playground = shown(cell, "xor", model)
    assert playground.model is model
    for do, value in (("layers", 1), ("units", [1, -1]), ("problem", "blobs")):
        cell.press(do, value)
    cell.shows("blobs 2 → 3 → 2 → 3")
    assert [type(layer) for layer in playground.model][1::2] == [nn.ReLU] * 2 and len(model) == 3


def test_added_points_are_learnt_from(cell):
    playground = shown(cell, "circles", hidden=(16, 16), batch_size=None, lr=0.03)
    for _ in range(20):
        cell.press("add", [0.99, 0.99])  # class 0, far out among class 1
    playground.step(200)
    scores = playground.model(nbt.tensor([[2.25, 2.25], [-2.25, -2.25]]))
    assert scores.argmax(1).numpy().tolist() == [0, 1]
    cell.press("undo")
    cell.shows("259 points")


def test_changing_the_data_drops_the_points_added_to_ones_own(cell):
    playground = shown(cell, (TABLE[:, :2], NAMES))
    first = playground.code
    cell.press("add", [0.5, 0.5])
    assert playground.code != first
    cell.press("problem", "xor")
    cell.press("problem", "your data")
    assert playground.code == first


def test_it_plays_until_nobody_is_looking(cell):
    playground = shown(cell)
    cell.press("resume")
    thread = playground._thread
    cell.shows("validation")
    cell.press("unseen")
    thread.join(60)
    assert not thread.is_alive() and f"{len(playground.history['loss']):,} steps" in cell.saved.text


def test_a_loss_that_is_not_finite_stops_it_until_a_reset(cell):
    playground = shown(cell, "sine", activation="relu", optimizer="SGD", lr=1e4).step(50)
    assert len(playground.history["loss"]) < 50 and "diverged" in cell.saved.words
    cell.press("lr", 0.01)
    cell.press("reset")
    assert len(playground.step(50).history["loss"]) == 50


def test_the_notebooks_random_numbers_are_not_disturbed(cell):
    expected = nbt.random.normal(shape=(3,)).numpy()
    nbt.random.seed(0)
    shown(cell, seed=5).step(3)
    np.testing.assert_array_equal(nbt.random.normal(shape=(3,)).numpy(), expected)


@pytest.mark.parametrize("value", [None, "x", -7, [9, 1], [-1, 1], {"a": 1}])
def test_a_control_with_a_senseless_value_does_nothing(cell, value):
    playground = shown(cell).step()
    for do in ("lr", "problem", "noise", "activation", "layers", "units", "brush", "neuron"):
        cell.press(do, value)
    assert len(playground.step().history["loss"]) == 2


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"data": "spirals"}, "no problem 'spirals'.*spiral"),
        ({"data": 3}, r"Pass \(X, y\)"),
        ({"data": (TABLE, NAMES[:5])}, r"\(60, 4\) and y has shape \(5,\)"),
        ({"data": ([1.0, np.nan], [0, 1])}, r"X\[1, 0\] is nan"),
        ({"data": (["a", "b"], [0, 1])}, "numbers only"),
        ({"data": (TABLE, TABLE)}, "one target a row"),
        ({"data": (TABLE, TABLE[:, 0].astype(str))}, "60 classes"),
        ({"data": (np.broadcast_to(1.0, (10**9, 2)), [0])}, "2,000,000,000 values"),
        ({"data": "blobs", "model": nn.Linear(2, 2)}, "2 outputs, but y has 3 classes"),
        ({"model": nn.Tanh()}, "with parameters"),
        ({"hidden": (0,)}, "hidden is"),
        ({"activation": "swish"}, "Choose from"),
        ({"lr": -1}, "lr is -1"),
        ({"seed": None}, "seed is None"),
        ({"seed": -1}, "seed is -1"),
        ({"data": TABLE, "model": NAMES}, r"playground\(\(X, y\)\)"),
        ({"data": (TABLE[:3], ["a", None, "b"])}, r"y\[1\] is None"),
        ({"data": (TABLE[:3], np.array(["a", "b", np.nan], object))}, r"y\[2\] is nan"),
    ],
)
def test_bad_input_is_named(given, words):
    with pytest.raises((TypeError, ValueError), match=words):
        nbt.playground(**given)
