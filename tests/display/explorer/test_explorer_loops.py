"""Loops are drawn once, whatever their bodies do, and each turn keeps its own numbers."""

import numpy as np
import pytest
from explorer_driver import Driver, attached, lines, number, plain

import nbtensor as nbt
from nbtensor import nn
from nbtensor.display.explorer.folding import MOST_BOXES, MOST_LINKS


def recurrence(h, xs, w, u, start=0):
    for t in range(start, len(xs)):
        h = nbt.tanh(xs[t] @ w + h @ u)
    return (h**2).sum()


@pytest.mark.parametrize("keep", [False, True])
def test_a_200_step_loop_over_slices_is_one_body_with_the_gradient_of_each_step(keep):
    xs = nbt.random.normal(0, 0.1, shape=(200, 8, 3))
    w, u = attached(np.ones((3, 4), "float32")), attached(np.eye(4, dtype="float32"))
    with nbt.record(keep=keep):
        loss = recurrence(nbt.zeros((8, 4)), xs, w, u)
    view = Driver(nbt.show_graph(loss))
    assert len(view.boxes) == 11 and view.reply["size"][0] <= 1200
    assert "× 200" in "".join(view.reply["svg"])
    h = nbt.zeros((8, 4))
    for t in range(200):
        h = nbt.tanh(xs[t] @ w + h @ u)
        if t in (0, 120, 198):
            expected = np.linalg.norm(nbt.grad(recurrence)(h, xs, w, u, t + 1).numpy())
            view.do("seek", t)
            assert view.box(f"xs[{t}]")
            shown = plain(view.reply["strip"]["facts"]).split("gradient size ")[1].split()[0]
            assert number(shown) == pytest.approx(expected, rel=0.006)


def test_stepping_goes_through_every_turn_and_the_slider_jumps_to_one():
    def f(x):
        for _ in range(10):
            x = x * 2 + 1
        return x

    view = Driver(nbt.show_graph(f, 1.0))
    assert [view.reply["strip"]["turn"] for _ in view.walk("backward")] == sorted([*range(10)] * 2)[
        ::-1
    ]
    assert view.do("seek", 6).reply["state"]["step"] == 7
    assert view.terms("upstream")[0][0] == "8"
    assert len(Driver(nbt.show_graph(f, 1.0, loops=False)).boxes) == 21


@pytest.mark.parametrize(
    ("factor", "verdict"),
    [
        (0.5, "The gradient shrinks about 520,000 times on its way back to t = 0."),
        (10.0, "The gradient grows about 1e19 times on its way back to t = 0."),
        (1.01, "The gradient keeps its size on its way back to t = 0."),
        (1e-10, "The gradient vanishes: it is exactly zero from t = 14 back."),
        (1e10, "The gradient is not finite at t = 15 and before."),
    ],
)
def test_the_trend_is_put_into_words(factor, verdict):
    def f(x):
        for _ in range(20):
            x = x * factor
        return x

    assert verdict in lines(nbt.show_graph(f, 0.0))


def branching(x):
    for t in range(30):
        x = x * 0.9
        if t % 3 == 1:
            x = nbt.sin(x)
        x = x + 1
    return x


def nested(x):
    for _ in range(7):
        for _ in range(13):
            x = x * 0.9
        x = nbt.sin(x)
    return x


def two_back(x):
    a, b = x, x * 2
    for _ in range(20):
        a, b = b, a + b
    return b


def collected(x):
    found = []
    for t in range(50):
        with nbt.scope(f"step {t}"):
            x = nbt.tanh(x * 0.5)
        found.append(x)
    return nbt.stack(found).sum()


def filled(x):
    out = nbt.zeros(40)
    for t in range(40):
        x = x * 0.9
        out[t] = x
    return out.sum()


def one_after_another(x):
    for _ in range(15):
        x = x * 0.9
    for _ in range(25):
        x = x * 0.9
    return x


def growing(x):
    x = x[None]
    for _ in range(12):
        x = nbt.concat([x, nbt.sin(x[-1:])])
    return x.sum()


@pytest.mark.parametrize(
    ("function", "turns"),
    [
        (branching, {30}),
        (nested, {7, 13}),
        (two_back, {20}),
        (collected, {50}),
        (filled, {40}),
        (one_after_another, {15, 25}),
        (growing, {12}),
    ],
)
def test_irregular_loops_roll_and_end_with_the_right_gradient(function, turns):
    view = Driver(nbt.show_graph(function, 0.5))
    assert {int(text.split("× ")[1]) for _, text in view.reply["strip"]["tabs"]} == turns
    assert len(view.boxes) <= 10
    for mode in ("forward", "backward"):
        assert all(sum(box["state"] == "now" for box in view.boxes) == 1 for _ in view.walk(mode))
    expected = nbt.grad(function)(nbt.tensor(0.5)).item()
    inputs = [box for box in view.boxes if box["label"] == "x"]
    assert number(inputs[0]["words"][-1]) == pytest.approx(expected, rel=0.006)
    assert len(view.do("close all").boxes) <= 6


def test_layers_with_their_own_weights_roll_only_if_there_are_many_alike():
    def stack(layers):
        hidden = (f for _ in range(layers) for f in (nn.Linear(8, 8), nn.Sigmoid()))
        return nbt.show_graph(nn.Sequential(*hidden, nn.Linear(8, 1)), nbt.ones((4, 8)))

    assert "×" not in repr(stack(4))
    assert "loop × 12" in repr(stack(12)) and "shrinks" in repr(stack(12))
    view = Driver(stack(12)).do("open all").do("seek", 3)
    assert view.box("6.weight") and view.box("24.weight")


def test_a_fused_lstm_has_the_plot_of_a_loop():
    lstm, x = nn.LSTM(3, 4), nbt.random.normal(0, 1, shape=(30, 2, 3))
    view = Driver(nbt.show_graph(lambda x: lstm(x)[0][-1].sum(), x))
    (trend, _) = view.explorer._first_trend()
    # A step's input reaches the gates through this matrix, which is how to check them.
    (op,) = (item for item in view.explorer.snapshot.operations if item.op == "lstm")
    gates = np.stack([step.array for step in op.through_time])
    expected = nbt.grad(lambda x: lstm(x)[0][-1].sum())(x).numpy()
    np.testing.assert_allclose(gates @ lstm.weight_ih_l0.numpy(), expected, atol=1e-6)
    np.testing.assert_allclose(trend.norms, np.linalg.norm(gates, axis=(1, 2)), rtol=1e-4)
    assert view.do("seek", 7).reply["strip"]["turn"] == 7


def test_a_loop_whose_gradients_were_freed_says_how_to_keep_them():
    h = attached(np.ones(100))
    with nbt.record():
        for _ in range(20):
            h = h * 0.5
    h.backward()
    assert any("gradients were freed" in line for line in lines(nbt.show_graph(h)))


def deep(x):
    for _ in range(20_000):
        x = x + 1
    return x


def wide(x):
    return nbt.concat([x * i for i in range(2000)])


def many_inputs(x):
    return nbt.concat([x, *(nbt.ones(1) for _ in range(2000))])


def scanned(h, xs):
    h, ys = nbt.scan(lambda h, x: (nbt.tanh(h + x), h.sum()), h, xs)
    return nbt.cond(ys.mean() > 0, lambda: nbt.exp(h).sum(), lambda: -h.sum())


def test_a_scan_is_one_loop_whether_it_ran_or_is_only_defined():
    text = repr(nbt.show_graph(scanned, nbt.zeros(3), nbt.ones((20, 3))))
    assert text.count("= tanh(") == 1 and "in loop × 20" in text
    with nbt.Graph() as graph:
        scanned(graph.placeholder("h", (3,)), graph.placeholder("xs", (20, 3)))
    closed, opened = (repr(nbt.show_graph(graph, depth=depth)) for depth in (0, 2))
    assert "scan × 20(h, xs)" in closed and "tanh" not in closed
    assert all(opened.count(f"= {op}(") == 1 for op in ("carry", "row", "tanh", "exp", "choose"))


def unrolled(x):
    exec("x = x + 1\n" * 3000, namespace := {"x": x})
    return namespace["x"]


def dense(x):
    exec("xs.append(concat(xs)[:1])\n" * 20, namespace := {"xs": [x], "concat": nbt.concat})
    return namespace["xs"][-1]


def in_scopes(x):
    scopes = [nbt.scope("inner") for _ in range(3000)]
    for scope in scopes:
        scope.__enter__()
        x = x + 1
    for scope in reversed(scopes):
        scope.__exit__(None, None, None)
    return x


def recursive(x, depth=9):
    return recursive(x * 2, depth - 1) + recursive(x - 1, depth - 1) if depth else x


@pytest.mark.parametrize(
    ("function", "remark"),
    [
        (deep, ""),
        (wide, ""),
        (in_scopes, ""),
        (many_inputs, "had to be folded"),
        (unrolled, "had to be folded"),
        (recursive, "had to be folded"),
        (dense, "are left out"),
    ],
)
def test_no_graph_has_too_many_boxes_to_lay_out(function, remark):
    view = Driver(nbt.show_graph(function, nbt.ones(1))).do("open all")
    folding = view.explorer.picture(
        [view.explorer.snapshot.hierarchy.parts[n] for n in view.reply["state"]["open"]]
    ).folding
    assert len(view.boxes) <= MOST_BOXES and len(folding.links) <= MOST_LINKS
    assert remark in view.reply["legend"]
    assert view.ask(mode="backward", step=10**9).reply["state"]["step"] == view.reply["steps"] > 0
