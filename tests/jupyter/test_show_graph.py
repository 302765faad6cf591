import gc
import random
import weakref
from xml.etree import ElementTree

import numpy as np
import pygraphviz
import pytest

import nbtensor as nbt
from nbtensor import nn
from nbtensor.display.graph.folding import MOST_BOXES, MOST_LINKS
from nbtensor.display.guard import DisplayWarning
from nbtensor.jupyter import graph


def attached(value):
    tensor = nbt.tensor(value)
    tensor.attach_grad()
    return tensor


def svg_words(svg):
    texts = ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")
    return [text.text for text in texts]


def lines(view):
    return [" ".join(line.split()) for line in repr(view).splitlines()]


def html_of(view):
    return view._repr_mimebundle_()["text/html"]


def mlp():
    return nn.Sequential(nn.Linear(6, 20), nn.ReLU(), nn.Dropout(0.5), nn.Linear(20, 5))


def test_the_polynomial_lists_every_value_and_gradient():
    x = attached([2.0])
    with nbt.record():
        y = 5 * x**4 + 3 * x**3 + 7 * x**2 + 9 * x - 5
    before = nbt.show_graph(y)
    y.backward()
    view = nbt.show_graph(y)
    assert lines(before)[1] == "x (1,) value 2 gradient –"
    assert lines(view) == [
        "Graph of y = 5x⁴ + 3x³ + 7x² + 9x − 5 (11 operations)",
        "x (1,) value 2 gradient 233",
        "%1 = power(x, 4) (1,) value 16 gradient 5",
        "%2 = multiply(5, %1) (1,) value 80 gradient 1",
        "%3 = power(x, 3) (1,) value 8 gradient 3",
        "%4 = multiply(3, %3) (1,) value 24 gradient 1",
        "%5 = add(%2, %4) (1,) value 104 gradient 1",
        "%6 = power(x, 2) (1,) value 4 gradient 7",
        "%7 = multiply(7, %6) (1,) value 28 gradient 1",
        "%8 = add(%5, %7) (1,) value 132 gradient 1",
        "%9 = multiply(9, x) (1,) value 18 gradient 1",
        "%10 = add(%8, %9) (1,) value 150 gradient 1",
        "y = subtract(%10, 5) (1,) value 145 gradient 1",
        "Every value has shape (1,).",
    ]
    words = " ".join(svg_words(view.svg()))
    for box in ("x 2 233", "x⁴ 16 5", "× 5 80 1", "+ 104 1", "y − 5 145 1"):
        assert box in words
    parsed = pygraphviz.AGraph(string=view.dot())
    assert (len(parsed.nodes()), len(parsed.edges())) == (12, 14)


@pytest.mark.parametrize(
    ("function", "formula"),
    [
        (lambda a, b: a - (b - 1), "a − (b − 1)"),
        (lambda a, b: a / (b * 2), "a ÷ (b × 2)"),
        (lambda a, b: a / (2 * b), "a ÷ (2b)"),
        (lambda a, b: (-a) ** 2 - b**-1, "(−a)² − b⁻¹"),
        (lambda a, b: -(a**2) * -3, "(−a²) × (−3)"),
        (lambda a, b: (a**2) ** 0.5 + 2**b, "(a²)^0.5 + 2^b"),
        (lambda a, b: 2 * nbt.tanh(a + b), "2tanh(a + b)"),
    ],
)
def test_a_formula_has_the_brackets_that_it_needs(function, formula):
    assert f"output = {formula} (" in lines(nbt.show_graph(function, 2.0, 3.0))[0]


def test_links_say_which_operand_they_are_where_that_matters():
    assert {"1st", "2nd"} <= set(svg_words(nbt.show_graph(lambda a: (a + 1) / (a + 2), 2.0).svg()))
    assert "1st" not in svg_words(nbt.show_graph(lambda a: (a + 1) * (a + 2), 2.0).svg())


def test_a_model_and_its_loss_carry_the_users_names_even_after_a_step():
    net, data, labels = mlp(), attached(np.ones((8, 6), "float32")), nbt.arange(8) % 5
    with nbt.record():
        loss = nn.cross_entropy(net(data), labels)
    loss.backward()
    nbt.optim.SGD(net.parameters(), lr=0.1).step()
    view = nbt.show_graph(loss)
    assert lines(view)[:3] == [
        "Graph of loss (6 operations · 245 parameters)",
        "data (8, 6)",
        "net.0.weight (20, 6) in net/0",
    ]
    assert "%1 = linear(data, net.0.weight, net.0.bias) (8, 20) in net/0 value freed" in lines(view)
    assert "%3 = dropout(%2, p=0.5) (8, 20) in net value freed" in lines(view)
    assert {"net", "weight", "bias", "labels", "relu", "(8, 20)"} <= set(svg_words(view.svg()))
    assert "record(keep=True)" in html_of(view)
    assert len(html_of(view).encode()) < 40_000


def test_kept_values_are_summarised_and_none_is_called_freed():
    w = attached(np.arange(100.0))
    with nbt.record(keep=True):
        y = (w * -2).sum()
    y.backward()
    assert lines(nbt.show_graph(y))[1:] == [
        "w (100,) value 0 … 99 gradient norm 20",
        "%1 = multiply(w, −2) (100,) value −198 … 0 gradient norm 10",
        "y = sum(%1) () value −9900 gradient 1",
    ]


def test_nan_is_named_where_it_is():
    x = attached([-1.0, 4.0])
    with nbt.record(), np.errstate(invalid="ignore"):
        y = nbt.where(x > 0, nbt.sqrt(x), 0)
    y.backward()
    view = nbt.show_graph(y)
    assert "x (2,) value [−1 4] gradient [NaN 0.250]" in lines(view)
    assert "NaN or inf in gradients" in html_of(view)


def test_a_tensor_that_was_written_to_has_a_name_for_each_value():
    v, h = attached(5.0), nbt.zeros(3)
    with nbt.record():
        h[1] = v
    assert lines(nbt.show_graph(h))[-1].startswith("h′ = write(h, v, [1]) (3,) value [0 5 0]")


def test_showing_a_call_changes_nothing():
    net, x = mlp().train(), nbt.ones((8, 6))

    def unruly(x):
        x += random.random() + np.random.rand()
        return net(x)

    def draws():
        return nbt.random.normal(0, 1, shape=3).tolist(), random.random(), np.random.rand()

    def seed():
        nbt.random.seed(0), random.seed(0), np.random.seed(0)

    seed()
    expected = draws()
    seed()
    view = nbt.show_graph(unruly, x)
    assert "dropout" in repr(view) and "net.3.bias" in repr(view)
    assert draws() == expected
    assert x.tolist() == [[1] * 6] * 8
    assert all(p.grad is None and p._node().value is None for p in net[0].parameters())


def test_a_model_is_shown_out_of_training_and_at_its_own_precision():
    view = nbt.show_graph(mlp(), np.ones((8, 6)))
    assert "dropout" not in repr(view) and "astype" not in repr(view)
    assert lines(view)[1] == "x (8, 6) value all 1"


def test_a_view_keeps_no_tensor_or_node_alive():
    def shown():
        x = attached(np.ones(100))
        with nbt.record(keep=True):
            y = nbt.exp(x)
        return nbt.show_graph(y), [weakref.ref(each) for each in (x, y, y._node(), y._data)]

    view, watchers = shown()
    gc.collect()
    assert [watcher() for watcher in watchers] == [None] * 4
    assert "exp" in svg_words(view.svg())


def test_scopes_fold_until_the_picture_fits_and_depth_overrules_that():
    net = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(12)))
    x = nbt.ones((5, 4))
    assert "12 scopes folded. depth=3 opens one more level." in lines(nbt.show_graph(net, x))
    assert "folded" not in repr(nbt.show_graph(net, x, depth=3))
    assert lines(nbt.show_graph(net, x, depth=0))[2].startswith("output = net(x) (5, 4)")


def deep(x):
    for _ in range(20_000):
        x = x + 1
    return x


def wide(x):
    return nbt.concat([x * i for i in range(2000)])


def dense(x):
    found = [x]
    for _ in range(25):
        found.append(nbt.concat(found)[:1])
    return found[-1]


def nested(x):
    scopes = [nbt.scope("inner") for _ in range(3000)]
    for scope in scopes:
        scope.__enter__()
        x = x + 1
    for scope in reversed(scopes):
        scope.__exit__(None, None, None)
    return x


def recurrent(x):
    h = x
    for t in range(200):
        with nbt.scope(f"step {t}"):
            h = nbt.tanh(h * x + x)
    return h


@pytest.mark.parametrize("function", [deep, wide, dense, nested, recurrent])
def test_a_large_graph_is_cut_down_and_says_so(function):
    view = nbt.show_graph(function, nbt.ones(1))
    parsed = pygraphviz.AGraph(string=view.dot())
    assert len(parsed.nodes()) <= MOST_BOXES
    assert len(parsed.edges()) <= MOST_LINKS
    assert "Only the end is drawn" in html_of(view)
    assert any("earlier operations" in word for word in svg_words(view.svg()))


@pytest.mark.parametrize(
    "name", ['<b>"x"</b>', "a->b;", "end\\", '\\"]; evil [', "&lt;\\N", "名前"]
)
def test_names_stay_text(name):
    x = attached(1.0)
    x._cell.name = name
    with nbt.record(), nbt.scope(name):
        y = x * 2
    del x
    view = nbt.show_graph(y)
    assert svg_words(view.svg()).count(name) == 2
    assert svg_words(pygraphviz.AGraph(string=view.dot()).draw(None, "svg", "dot")).count(name) == 2
    assert '<b>"x"' not in html_of(view)


def test_control_characters_cannot_break_the_svg():
    with nbt.record(keep=True), nbt.scope("a\0\n\ud800" + "b" * 1000):
        y = nbt.ones(1) * 2
    assert any(word.startswith("a\\x00\\n\\ud800b") for word in svg_words(nbt.show_graph(y).svg()))


def test_an_unrecorded_tensor_says_how_to_record():
    assert "with nbt.record():" in html_of(nbt.show_graph(nbt.ones(2) + 1))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((np.ones(2),), {}, TypeError, "ndarray has no graph"),
        ((nbt.ones(2), 1), {}, TypeError, "a tensor and 1 more"),
        ((lambda x: x * x, 2), {}, TypeError, r"type int.*2\.0, not 2"),
        ((lambda x: (x, x), 2.0), {}, TypeError, "type tuple.*choose one"),
        ((nbt.ones(2),), {"depth": -1}, ValueError, "depth is -1"),
    ],
)
def test_bad_arguments_are_explained(arguments, options, error, message):
    with pytest.raises(error, match=message):
        nbt.show_graph(*arguments, **options)


@pytest.mark.parametrize(("step", "fault"), [("read_graph", KeyError), ("draw", OSError)])
def test_a_fault_in_the_picture_leaves_the_text(monkeypatch, step, fault):
    def broken(*_, **__):
        raise fault

    monkeypatch.setattr(graph, step, broken)
    with pytest.warns(DisplayWarning, match=fault.__name__):
        bundle = nbt.show_graph(nbt.exp, 1.0)._repr_mimebundle_()
    assert list(bundle) == ["text/plain"]
    assert "exp" in bundle["text/plain"]
