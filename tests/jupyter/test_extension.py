import numpy as np
import pytest

import nbtensor as nbt
from nbtensor.display.guard import DisplayWarning
from nbtensor.display.options import options
from nbtensor.jupyter import card


@pytest.fixture
def shell(shell):
    shell.run_cell("import numpy as np, nbtensor as nbt")
    return shell


def shown(shell, value):
    return shell.display_formatter.format(value)[0]


def card_of(shell, cell):
    result = shell.run_cell(cell, store_history=True)
    result.raise_error()
    return shown(shell, result.result)["text/html"]


def test_arrays_get_cards_only_while_the_extension_is_loaded(shell):
    array = np.eye(2)
    before = shown(shell, array)
    shell.run_line_magic("load_ext", "nbtensor")
    assert "<b>ndarray</b> (2, 2)" in shown(shell, array)["text/html"]
    assert shown(shell, array)["text/plain"] == before["text/plain"]
    shell.run_line_magic("unload_ext", "nbtensor")
    assert shown(shell, array) == before


def test_unloading_restores_an_earlier_printer_after_two_loads(shell):
    formatter = shell.display_formatter.formatters["text/html"]
    formatter.for_type_by_name("numpy", "ndarray", lambda array: "theirs")
    nbt.load_ipython_extension(shell)
    nbt.load_ipython_extension(shell)
    assert "nbt-card" in shown(shell, np.eye(2))["text/html"]
    assert shown(shell, np.array(["a"]))["text/html"] == "theirs"
    nbt.unload_ipython_extension(shell)
    assert shown(shell, np.eye(2))["text/html"] == "theirs"


def test_unloading_leaves_a_later_printer_alone(shell):
    nbt.load_ipython_extension(shell)
    shell.display_formatter.formatters["text/html"].for_type(np.ndarray, lambda array: "theirs")
    nbt.unload_ipython_extension(shell)
    assert shown(shell, np.eye(2))["text/html"] == "theirs"


class Metres(np.ndarray):
    def _repr_html_(self):
        return "metres"


@pytest.mark.parametrize(
    "array",
    [
        np.array(["a"]),
        np.array([None]),
        np.array(["2020-01-01"], "datetime64[D]"),
        np.zeros(2, [("x", float)]),
        [1, "a"],
        {"a": (1, 2)},
        np.zeros(2).view(Metres),
    ],
    ids=["strings", "objects", "dates", "records", "list", "dict", "subclass"],
)
def test_other_arrays_look_as_they_did(shell, array):
    before = shown(shell, array)
    nbt.load_ipython_extension(shell)
    assert shown(shell, array) == before


def test_a_card_takes_the_name_that_the_cell_used(shell):
    nbt.load_ipython_extension(shell)
    assert "<b>first</b>" in card_of(shell, "first = second = np.eye(2)\nfirst")
    assert "<b>second</b>" in card_of(shell, "second")
    assert "<b>ndarray</b>" in card_of(shell, "first + 1")  # held only by `_` and `Out`


def test_a_tensor_has_its_card_without_the_extension(shell):
    assert "none until" in card_of(shell, "w = nbt.tensor([1.0, 2.0])\nw.attach_grad()\nw")
    assert ">recorded<" in card_of(shell, "with nbt.record():\n    y = 7 * w * w\ny")
    card = card_of(shell, "y.backward()\nw")
    assert "<b>w</b> (2,)" in card
    assert ">14<" in card and ">28<" in card
    assert "<b>w.grad</b>" in card_of(shell, "w.grad")


def test_a_fault_in_the_card_leaves_the_text(shell, monkeypatch):
    monkeypatch.setattr(card, "card_html", lambda card: 1 / 0)
    tensor = nbt.tensor([1.0])
    with pytest.warns(DisplayWarning, match="ZeroDivisionError"):
        assert shown(shell, tensor) == {"text/plain": repr(tensor)}


def test_a_parameter_is_named_after_its_model_and_a_view_of_it_awaits_no_gradient(shell):
    card = card_of(shell, "net = nbt.nn.Sequential(nbt.nn.Linear(2, 2))\nnet[0].weight")
    assert "<b>net.0.weight</b>" in card
    assert "none until" not in card_of(shell, "net[0].weight[0]")


def test_an_empty_and_a_huge_tensor_get_small_cards(shell):
    assert ">empty<" in card_of(shell, "nbt.zeros((0, 3))")
    card = card_of(shell, "nbt.broadcast_to(nbt.ones(()), (50_000, 50_000))")
    assert "from a sample" in card
    assert len(card) < 6000


@pytest.mark.parametrize("last_line", ["loss", "nbt.show_graph(loss)"])
def test_output_history_keeps_no_intermediate_alive(shell, last_line):
    shell.run_cell("import weakref\nw = nbt.ones(1000)\nw.attach_grad()")
    card_of(shell, "with nbt.record():\n    h = nbt.exp(w)\n    loss = (h * h).sum()\nh + 0")
    shown(shell, shell.user_ns["h"])
    card_of(shell, f"watcher = weakref.ref(h._data)\nloss.backward()\n{last_line}")
    assert shell.user_ns["watcher"]() is not None
    shell.run_cell("del h, loss")
    assert shell.user_ns["watcher"]() is None


def test_unloading_leaves_no_printer_behind(shell):
    def printers():
        return [
            {**formatter.type_printers, **formatter.deferred_printers}
            for formatter in shell.display_formatter.formatters.values()
        ]

    before = printers()
    nbt.load_ipython_extension(shell)
    for value in (np.eye(2), [np.eye(2)], {1: np.eye(2)}, np.ma.masked_equal([1, 2], 2)):
        assert "nbt-card" in shown(shell, value)["text/html"]
    nbt.unload_ipython_extension(shell)
    assert printers() == before


def test_a_card_tells_an_owner_from_a_view_and_names_the_owner(shell):
    nbt.load_ipython_extension(shell)
    for library in ("np", "nbt"):
        assert ">owner<" in card_of(shell, f"a = {library}.ones((2, 3))\na")
        assert ">view of a<" in card_of(shell, "a.T[1:]")
        assert ">owner<" in card_of(shell, "a[[0]]")
        assert ">view<" in card_of(shell, "(a + 1).T")
    assert ">shared<" in card_of(shell, "nbt.asarray(np.ones(2))")


def test_a_module_has_its_tree_without_the_extension(shell):
    assert "<b>net</b>" in card_of(shell, "net = nbt.nn.Sequential(nbt.nn.Linear(2, 3))\nnet")
    assert "<b>net.0</b> Linear(2, 3)" in card_of(shell, "net[0]")
    assert shown(shell, shell.user_ns["net"])["text/plain"] == repr(shell.user_ns["net"])


@pytest.mark.parametrize("option", ["cards", "trees"])
def test_views_can_be_switched_off(shell, monkeypatch, option):
    nbt.load_ipython_extension(shell)
    monkeypatch.setattr(options, option, False)
    kinds = {"cards": (nbt.ones(1), np.eye(2)), "trees": (nbt.nn.Tanh(), [np.eye(2)])}
    for kind, values in kinds.items():
        assert ["text/html" in shown(shell, value) for value in values] == [kind != option] * 2
