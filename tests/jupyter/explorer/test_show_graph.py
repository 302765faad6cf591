import gc
import json
import random
import re
import weakref
from xml.etree import ElementTree

import numpy as np
import pygraphviz
import pytest
from PIL import Image

import nbtensor as nbt
from nbtensor import nn
from nbtensor.core.tensor import symbol, symbolic
from nbtensor.display.explorer import archive, items, picture
from nbtensor.display.guard import DisplayWarning
from nbtensor.display.numbers import number
from nbtensor.graph.node import make_node
from nbtensor.jupyter.explorer import show
from nbtensor.ops.sources import input_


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
        (lambda a, b: 2 * nbt.tanh(a + b), "2 × tanh(a + b)"),
    ],
)
def test_a_formula_has_the_brackets_that_it_needs(function, formula):
    assert f"output = {formula} (" in lines(nbt.show_graph(function, 2.0, 3.0))[0]


def test_links_say_which_operand_they_are_where_that_matters():
    assert {"1st", "2nd"} <= set(svg_words(nbt.show_graph(lambda a: (a + 1) / (a + 2), 2.0).svg()))
    assert "1st" not in svg_words(nbt.show_graph(lambda a: (a + 1) * (a + 2), 2.0).svg())


@pytest.mark.parametrize("then", ["clip", "clear", "another pass", "accumulate", "step"])
def test_the_gradient_is_that_of_this_loss_whatever_becomes_of_grad(then):
    w = attached(np.full((5, 5), 2.0, "float32"))

    def loss_of(scale):
        with nbt.record():
            return ((nbt.full((4, 5), scale) @ w) ** 2).sum()

    if then == "accumulate":
        loss_of(3.0).backward()
    loss = loss_of(1.0)
    loss.backward(accumulate=then == "accumulate")
    if then == "clip":
        nbt.optim.clip_grad_norm_([w], 1.0)
    elif then == "clear":
        w.grad = None
    elif then == "another pass":
        loss_of(3.0).backward()
    elif then == "step":
        nbt.optim.SGD([w], lr=0.1).step()
    (line,) = (line for line in lines(nbt.show_graph(loss)) if line.startswith("w "))
    assert line.endswith("gradient norm 400")  # 25 elements of 2 * 10 * 4


def test_a_students_network_shows_everything_after_a_step_and_only_that_step_is_held():
    net = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10))
    optimizer, losses = nbt.optim.Adam(net.parameters()), []
    for _ in range(2):
        with nbt.record():
            loss = nn.cross_entropy(net(nbt.random.normal(shape=(128, 784))), nbt.arange(128) % 10)
        loss.backward()
        before = lines(nbt.show_graph(loss, depth=2))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss)
    assert lines(view := nbt.show_graph(loss, depth=2)) == before
    assert "freed" not in html_of(view) and "not kept" not in html_of(view)
    assert "value not kept" in repr(nbt.show_graph(losses[0], depth=2))


def test_what_has_changed_and_cannot_be_computed_again_is_not_shown(monkeypatch):
    monkeypatch.setattr("nbtensor.core.retention._LARGE_TOTAL", 0)
    w, x = attached(np.full((5, 5000), 2.0, "float32")), nbt.ones((4, 5))
    with nbt.record():
        loss = ((x @ w) ** 2).sum()
    loss.backward()
    nbt.optim.clip_grad_norm_([w], 1.0)
    nbt.optim.SGD([w], lr=0.1).step()
    assert "w (5, 5000) value not kept gradient not kept" in lines(view := nbt.show_graph(loss))
    assert "Call show_graph before the step" in html_of(view)


@pytest.mark.parametrize("keep", [False, True])
def test_shared_memory_shows_the_values_that_were_used(keep):
    w, array = attached(np.ones(2, "float32")), np.zeros(2, "float32")
    x = nbt.asarray(array, copy=False)
    losses = []
    for value in (3, 7):
        array[:] = value
        with nbt.record(keep=keep):
            losses.append((w * x).sum())
    for loss, used, other in zip(losses, "37", "73", strict=True):
        (line,) = (line for line in lines(nbt.show_graph(loss)) if line.startswith("x "))
        shown = line.partition(")")[2]
        assert used in shown and other not in shown


def test_a_model_is_given_its_keyword_inputs():
    def masked(x, *, mask, scale=1.0):
        return nbt.where(mask, x * scale, 0).sum()

    view = nbt.show_graph(masked, nbt.ones(2), mask=nbt.tensor([True, False]), scale=0.5)
    assert lines(view)[0].startswith("Graph of masked = sum(where(mask, x × 0.5, 0))")
    assert "value 0.500" in lines(view)[-1]
    with pytest.raises(TypeError, match="dept= is no option"):
        nbt.show_graph(nbt.ones(2), dept=2)


def test_inputs_that_have_no_name_are_called_input():
    view = nbt.show_graph(lambda *args: args[0].exp(), nbt.ones(2))
    assert "exp(input)" in repr(view)
    view = nbt.show_graph(lambda a, *args: a * args[0], nbt.ones(2), nbt.ones(2))
    assert "multiply(a, input1)" in repr(view)


def test_a_model_and_its_loss_carry_the_users_names_even_after_a_step():
    net, data, labels = mlp(), attached(np.ones((8, 6), "float32")), nbt.arange(8) % 5
    with nbt.record():
        loss = nn.cross_entropy(net(data), labels)
    loss.backward()
    before = f"{number(net[0].weight.min().item())} … {number(net[0].weight.max().item())}"
    nbt.optim.SGD(net.parameters(), lr=0.1).step()
    view = nbt.show_graph(loss, depth=2)
    norm = np.linalg.norm(net[0].weight.grad.numpy())
    assert lines(view)[0] == "Graph of loss (6 operations · 245 parameters)"
    assert (
        lines(view)[2] == f"net.0.weight (20, 6) in net/0 value {before} gradient norm {norm:#.3g}"
    )
    assert "%1 = linear(data, net.0.weight, net.0.bias) (8, 20) in net/0 value −" in lines(view)[4]
    assert "%3 = dropout(%2, p=0.5) (8, 20) in net value 0 … " in lines(view)[6]
    assert {"net", "weight", "bias", "labels", "relu", "(8, 20)"} <= set(svg_words(view.svg()))
    assert "freed" not in html_of(view) and "not kept" not in html_of(view)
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
    assert "The first NaN came from sqrt, in the forward pass" in html_of(view)
    assert "first NaN" in svg_words(view.svg())


def test_a_tensor_that_was_written_to_has_a_name_for_each_value():
    v, h = attached(5.0), nbt.zeros(3)
    with nbt.record():
        h[1] = v
    assert lines(nbt.show_graph(h))[-2].startswith("h′ = write(h, v, [1]) (3,) value [0 5 0]")


def test_showing_a_call_changes_nothing():
    net, x = mlp().train(), nbt.ones((8, 6))
    hidden = {
        "norm": nn.BatchNorm1d(5).train(),
        "calls": nbt.zeros(()),
        "rng": np.random.default_rng(0),
    }

    def unruly(x):
        x += random.random() + np.random.rand()
        hidden["calls"] += hidden["rng"].random()
        y = hidden["norm"](net(x))
        y.backward()
        return y

    def draws():
        return nbt.random.normal(0, 1, shape=3).tolist(), random.random(), np.random.rand()

    def seed():
        nbt.random.seed(0), random.seed(0), np.random.seed(0)

    seed()
    expected = draws()
    seed()
    view = nbt.show_graph(unruly, x, depth=2)
    assert "dropout" in repr(view) and "net.3.bias" in repr(view)
    assert draws() == expected
    assert x.tolist() == [[1] * 6] * 8 and x.grad is None
    assert hidden["norm"].running_mean.tolist() == [0] * 5 and hidden["calls"].item() == 0
    assert hidden["norm"].weight.grad is None
    assert hidden["rng"].random() == np.random.default_rng(0).random()
    assert all(p.grad is None and p._node().value is None for p in [net[0].weight])


def test_a_model_is_shown_out_of_training_and_at_its_own_precision():
    view = nbt.show_graph(mlp(), np.ones((8, 6)))
    assert "dropout" not in repr(view) and "astype" not in repr(view)
    assert "float32" in html_of(view) and "float64" not in html_of(view)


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


def test_the_first_view_fits_the_cell_and_depth_overrules_that():
    net = nn.Sequential(*(nn.Sequential(nn.Linear(n, n + 1), nn.Tanh()) for n in range(4, 12)))
    x = nbt.ones((5, 4))
    first = nbt.show_graph(net, x)
    assert "weight" not in repr(first) and lines(first)[2].startswith("%1 = Sequential[0](x)")
    assert first._explorer.first.drawing.width <= 900
    assert "net.7.0.weight" in repr(nbt.show_graph(net, x, depth=3))
    assert lines(nbt.show_graph(net, x, depth=0))[2].startswith("output = net(x) (5, 12)")


def test_several_results_are_all_drawn():
    found = lines(nbt.show_graph(lambda x: {"mask": x > 0, "pair": (x * 3, nbt.exp(x))}, 2.0))
    assert found[1] == "x () value 2 gradient 3"
    assert [line.split()[0] for line in found[2:]] == ["output[0]", "output[1]", "output[2]"]


def test_parameters_that_get_no_gradient_are_pointed_out():
    class Net(nn.Module):
        def __init__(self):
            self.used, self.cut, self.spare, self.dead = (nn.Linear(2, 2, False) for _ in range(4))

        def forward(self, x):
            return (self.used(self.cut(x).detach()) + nn.relu(self.dead(x) - 100)).sum()

    net, unrelated = Net(), Net()  # noqa: F841
    with nbt.record():
        loss = net(nbt.ones(2))
    for view in (nbt.show_graph(loss), nbt.show_graph(net, nbt.ones(2))):
        found = lines(view)
        assert "No gradient reaches net.cut.weight, net.spare.weight: unused, or detached." in found
        assert "The gradient is all zero for net.dead.weight." in found
        assert "net.spare.weight" in html_of(view)
    assert "gradient reaches" not in repr(nbt.show_graph(mlp(), nbt.ones((3, 6))))


def test_a_forward_pass_that_fails_is_drawn_up_to_the_failing_op():
    net = nn.Sequential(nn.Linear(6, 20), nn.ReLU(), nn.Linear(30, 5))
    found = lines(nbt.show_graph(net, nbt.ones((8, 6)), depth=2))
    assert "%3 = linear(%2, net.2.weight, net.2.bias) in net/2 value error" in found
    assert found[-1].startswith("Failed: ShapeError") and "(8, 20)" in found[-1]

    w = attached(np.ones((2, 3)))
    with pytest.raises(nbt.ShapeError) as caught, nbt.record():
        nbt.tanh(w).reshape(7)
    view = nbt.show_graph(caught.value)
    assert lines(view)[3] == "%2 = reshape(%1) value error"
    assert "nbt.tanh(w).reshape(7)" in html_of(view)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[5],
        lambda x: x[nbt.tensor([7])],
        lambda x: x @ nbt.ones((3, 3)),
        lambda x: x + np.ones(3),
        lambda x: x**2 / "two",
        lambda x: x.sum(4),
        lambda x: nbt.concat([x, nbt.ones((1, 1))]),
        lambda x: nn.mse_loss(x, nbt.ones((2, 1))),
        lambda x: x.no_such_thing,
    ],
)
def test_any_failure_can_be_stepped_to(function):
    view = nbt.show_graph(lambda x: function(nbt.exp(x)), [1.0, 2.0])
    assert "exp(x)" in repr(view) and "failed here" in html_of(view)
    state = view._explorer.opening()["reply"]["state"]
    assert "Error" in view._explorer.answer(state | {"action": ["fault", None]})["side"]


def test_an_error_that_has_nothing_to_do_with_the_graph_is_raised():
    with pytest.raises(TypeError, match="missing 1 required"):
        nbt.show_graph(lambda x, y: x, 2.0)


def test_a_model_without_an_example_asks_for_one():
    with pytest.raises(TypeError, match=r"show_graph\(model, x\)"):
        nbt.show_graph(nn.Linear(1, 1))


def test_a_graph_without_values_shows_symbolic_sizes_and_ordering_edges():
    spec = {"shape": (symbol("n"), 3), "dtype": nbt.float32}
    x, log = (symbolic(make_node(input_, (), {**spec, "name": name})) for name in ("x", "log"))
    earlier = nbt.exp(log)
    y = nbt.tanh(x @ x.T).sum()
    y._node().after = (earlier._node(),)
    view = nbt.show_graph(y)
    assert {"(n, 3)", "(n, n)", "after", "exp"} <= set(svg_words(view.svg()))
    assert "freed" not in html_of(view) and "style=dashed" in view.dot()
    assert "ymbolic" in view._explorer.answer({"card": x._node().number})["html"]
    assert view.html()  # which works out every step


def test_arrays_past_the_budget_are_summarised_and_not_copied(monkeypatch):
    monkeypatch.setattr(items, "COPY_BYTES", 0)
    view = nbt.show_graph(lambda x: (x * x + x).sum(), np.arange(400.0))
    ops = view._explorer.snapshot.operations
    assert [item.value.array is None for item in ops] == [True, True, False]
    assert "value 0 … 159600 gradient norm 20" in lines(view)[3]
    assert "400 values read" in view._explorer.answer({"card": ops[0].number})["html"]
    assert view.html()


def test_each_format_is_saved_by_its_ending(tmp_path):
    view = nbt.show_graph(lambda x: nbt.exp(x) * x, 2.0)
    for ending in ("svg", "png", "dot", "html"):
        view.save(tmp_path / f"graph.{ending}")
    assert len(list(tmp_path.iterdir())) == 4
    assert "22.2" in svg_words((tmp_path / "graph.svg").read_text(encoding="utf-8"))
    assert len(pygraphviz.AGraph(tmp_path / "graph.dot").nodes()) == 3
    assert not re.search(r'(src|href)="(?!data:)', (tmp_path / "graph.html").read_text("utf-8"))
    image, drawing = Image.open(tmp_path / "graph.png"), view._explorer.first.drawing
    assert image.size == (2 * drawing.width, 2 * drawing.height)
    (cell,) = (words.area for words in drawing.scene().words if words.text == "22.2")
    red, green, blue = image.getpixel((2 * cell.x + 6, 2 * cell.y + 4))[:3]
    assert blue > red > green  # the gradient's violet
    with pytest.raises(ValueError, match=r"'graph\.pdf' names no format.*\.svg"):
        view.save(tmp_path / "graph.pdf")


@pytest.mark.parametrize(
    "name", ['<b>"x"</b>', "a->b;", "end\\", '\\"]; evil [', "&lt;\\N", "名前"]
)
def test_names_stay_text(name):
    x = attached(1.0)
    x._storage.name = name
    with nbt.record(), nbt.scope(name):
        y = x * 2
    del x
    view = nbt.show_graph(y)
    assert svg_words(view.svg()).count(name) == 2
    assert svg_words(pygraphviz.AGraph(string=view.dot()).draw(None, "svg", "dot")).count(name) == 2
    assert '<b>"x"' not in html_of(view) + json.dumps(archive(view._explorer)).replace('\\"', '"')
    assert view.png()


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
        ((KeyError("k"),), {}, TypeError, "no tensor had a part"),
        ((nbt.ones(2),), {"depth": -1}, ValueError, "depth is -1"),
    ],
)
def test_bad_arguments_are_explained(arguments, options, error, message):
    with pytest.raises(error, match=message):
        nbt.show_graph(*arguments, **options)


@pytest.mark.parametrize(
    ("module", "step", "fault"), [(show, "read_graph", KeyError), (picture, "Drawing", OSError)]
)
def test_a_fault_in_the_picture_leaves_the_text(monkeypatch, module, step, fault):
    def broken(*_, **__):
        raise fault

    monkeypatch.setattr(module, step, broken)
    with pytest.warns(DisplayWarning, match=fault.__name__):
        bundle = nbt.show_graph(nbt.exp, 1.0)._repr_mimebundle_()
    assert list(bundle) == ["text/plain"]
    assert "exp" in bundle["text/plain"]


@pytest.mark.parametrize(
    ("function", "formula"),
    [
        (lambda x: 3 * x**2, "3x²"),
        (lambda θ: 3 * θ, "3θ"),
        (lambda x: 3 * nbt.tanh(x), "3 × tanh(x)"),
        (lambda rate: 3 * rate, "3 × rate"),
        (lambda x1: 3 * x1, "3 × x1"),
        (lambda e: 3 * e, "3 × e"),
        (lambda x: 1e-8 * x, "1e−08 × x"),
    ],
)
def test_a_factor_loses_its_sign_only_before_a_lone_letter(function, formula):
    assert lines(nbt.show_graph(function, 2.0))[0].startswith(f"Graph of output = {formula} (")


@pytest.mark.parametrize("name", ["normal", "uniform", "gamma", "exponential"])
def test_a_random_draw_is_one_box(name):
    view = nbt.show_graph(
        lambda x: x * (getattr(nbt.random, name)(0.5, shape=(3,)) + 1), [1.0, 2, 3]
    )
    listed = [line.partition(" (3,)")[0] for line in lines(view)[1:5]]
    assert listed == [f"%1 = {name}", "%2 = add(%1, 1)", "x", "output = multiply(x, %2)"]


def test_a_draw_keeps_the_path_to_its_parameters():
    view = nbt.show_graph(lambda mean: nbt.random.normal(mean, 2.0), [1.0, 2, 3])
    assert lines(view)[1].startswith("%1 = normal (3,)")
    assert "mean (3,) value [1 2 3] gradient [1 1 1]" in lines(view)


def test_a_file_can_be_saved_under_the_home_folder(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    nbt.show_graph(nbt.tanh, 2.0).save("~/graph.dot")
    assert "tanh" in (tmp_path / "graph.dot").read_text()
