"""The numbers that stepping shows are those of the chain rule, and add up to `grad`."""

import numpy as np
import pytest
from explorer_driver import Driver, attached, number
from hypothesis import given, settings
from hypothesis import strategies as st
from op_cases import all_cases, as_tuple

import nbtensor as nbt
from nbtensor import nn


def polynomial(x):
    return 5 * x**4 + 3 * x**3 + 7 * x**2 + 9 * x - 5


@pytest.mark.parametrize("ran_backward", [False, True])
def test_the_polynomial_step_by_step(ran_backward):
    x = attached([2.0])
    with nbt.record():
        y = polynomial(x)
    if ran_backward:
        y.backward()
    view = Driver(nbt.show_graph(y))
    assert (x.grad is not None) == ran_backward
    so_far = [view.box("x")["words"][2:] for _ in view.walk("backward")]
    assert so_far == [
        *[["–"]] * 2,
        *[["9", "so far"]] * 3,
        *[["37", "so far"]] * 3,
        *[["73", "so far"]] * 2,
        ["233"],
    ]
    view.ask(step=6)
    assert "upstream 7 ∂y/∂(x²) × local 4 2x = contribution 28 to x" in view.side
    assert "9x , step 3 +9 via x² , now +28 via x³ , step 9 +36 via x⁴ , step 11 +160" in view.side
    assert "37 so far, 233 at the end" in view.side
    assert '">x**2</span>' in view.reply["side"]
    assert view.box("x³")["words"] == ["x³", "8", "–"]
    assert view.box("x²")["state"] == "now"


def test_the_forward_pass_reveals_one_value_a_step():
    view = Driver(nbt.show_graph(polynomial, 2.0))
    for step, _ in enumerate(view.walk("forward"), 1):
        assert sum(box["words"][-2] != "–" for box in view.boxes) == 1 + step
        assert {box["words"][-1] for box in view.boxes} == {"–"}
    assert view.terms("result") == [("145", "polynomial")]


OPS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a / (b * b + 1),
    lambda a, b: nbt.sin(a),
    lambda a, b: nn.sigmoid(a) ** 2,
    lambda a, b: nbt.maximum(a, b * 0.7),
]
PICKS = st.tuples(st.sampled_from(OPS), st.integers(0, 9), st.integers(0, 9))


@settings(max_examples=25)
@given(st.lists(PICKS, min_size=1, max_size=5), st.sampled_from([1, 1, 5]), st.booleans())
def test_every_product_is_right_and_the_shares_add_up_to_grad(program, turns, ran_backward):
    def f(x):
        h = x * 1.5
        for _ in range(turns):
            found = [x, h]
            for op, i, j in program:
                found.append(op(found[-1 - i % len(found)], found[-1 - j % len(found)]))
            h = nbt.tanh(found[-1] + h)
        return h

    x = attached(np.float64(0.6))
    with nbt.record():
        y = f(x)
    if ran_backward:
        y.backward()
    view, shares = Driver(nbt.show_graph(y)), []
    for _ in view.walk("backward"):
        terms = zip(*map(view.terms, ("upstream", "local", "contribution")), strict=True)
        for (upstream, _), (local, _), (contribution, receiver) in terms:
            assert number(upstream) * number(local) == pytest.approx(number(contribution), rel=0.02)
            shares += [number(contribution)] if receiver == "to x" else []
    expected = nbt.grad(f)(x).item()
    assert sum(shares) == pytest.approx(expected, abs=0.006 * sum(map(abs, shares)))
    assert number(view.box("x")["words"][-1]) == pytest.approx(expected, rel=0.006)


@pytest.mark.parametrize(
    ("f", "local"),
    [
        (lambda x: (2 * x) ** 3, ("108", "3·(2x)²")),
        (lambda x: (x**2) ** 3, ("243", "3·(x²)²")),
        (lambda x: (-x) ** 3, ("27", "3·(−x)²")),
        (lambda x: (x + 1) ** 3, ("48", "3·(x + 1)²")),
        (lambda x: nbt.abs(x) ** 3, ("27", "3·abs(x)²")),
        (lambda x: 9 / (2 * x), ("−0.250", "−9 ÷ (2x)²")),
        (lambda x: 9 / -x, ("−1", "−9 ÷ (−x)²")),
        (lambda x: 9 / x, ("−1", "−9 ÷ x²")),
    ],
)
def test_a_local_derivative_raises_the_whole_of_its_operand(f, local):
    view = Driver(nbt.show_graph(f, 3.0)).ask(mode="backward", step=1)
    assert view.terms("local") == [local]


@pytest.mark.parametrize(
    ("f", "formula"),
    [
        (lambda a, b: -(a // b), "−(a // b)"),
        (lambda a, b: -(a % b * b), "−(a % b × b)"),
        (lambda a, b: -(a * b), "−a × b"),
    ],
)
def test_a_minus_sign_stays_outside_a_division_that_rounds_down(f, formula):
    a, b = attached(3.0), attached(2.0)
    with nbt.record():
        y = f(a, b)
    assert repr(nbt.show_graph(y)).startswith(f"Graph of y = {formula} (")


def test_a_matrix_product_shows_the_transposed_operand_on_its_side():
    a, b = attached([[1.0, 2.0], [3.0, 4.0]]), attached([[5.0], [6.0]])
    with nbt.record():
        y = (a @ b).sum()
    view = Driver(nbt.show_graph(y)).ask(mode="backward", step=2)
    assert view.terms("local") == [("5 6", "bᵀ"), ("1 3 2 4", "aᵀ")]
    assert view.terms("contribution") == [("5 6 5 6", "to a"), ("4 6", "to b")]
    assert "local 1 3 2 4 aᵀ @ upstream" in view.side


def test_a_broadcast_is_summed_and_slices_add_up_in_their_places():
    w = attached([1.0, 2.0, 3.0])
    with nbt.record():
        y = (w[1] * w).sum()
    view = Driver(nbt.show_graph(y)).ask(mode="backward", step=2)
    assert view.terms("contribution") == [("6", "to w[1]"), ("2 2 2", "to w")]
    assert "summed to ()" in view.side
    assert view.ask(step=3).terms("contribution") == [("0 6 0", "to w")]
    assert view.box("w")["words"][-3:] == ["2", "8", "2"]


def test_an_op_that_mixes_elements_claims_no_elementwise_slope():
    view = Driver(nbt.show_graph(lambda x: nn.softmax(x)[0], [1.0, 2.0, 3.0]))
    assert view.ask(mode="backward", step=2).terms("local") == [("Jacobian", "3 × 3")]


def test_a_folded_layer_is_one_step_and_opening_it_keeps_the_place():
    net, x = nn.Sequential(nn.Linear(6, 20), nn.Tanh(), nn.Linear(20, 5)), nbt.ones((8, 6))
    with nbt.record(keep=True):
        loss = (net(x) ** 2).mean()
    loss.backward()
    view = Driver(nbt.show_graph(loss, depth=1)).ask(mode="backward", step=3)
    shown = {to: text for text, to in view.terms("contribution")}["to net.2.weight"]
    norm = np.linalg.norm(net[2].weight.grad.numpy())
    assert number(shown.removeprefix("(5, 20) ")) == pytest.approx(norm, rel=0.006)
    (now,) = (box for box in view.boxes if box["state"] == "now")
    assert view.do("open", int(now["part"])).side.startswith("Back through linear")


def test_freed_numbers_are_computed_again():
    w = attached(np.ones(100))
    with nbt.record():
        y = nbt.exp(w * 2).sum()
    y.backward()
    view = Driver(nbt.show_graph(y)).ask(mode="backward", step=2)
    assert view.terms("upstream")[0][0] == "(100,) norm 10"
    assert "7.39" in view.card(view.box("exp"))


def test_freed_numbers_that_cannot_be_computed_again_are_called_freed_and_never_zero(monkeypatch):
    monkeypatch.setattr("nbtensor.core.retention._LARGE_TOTAL", 0)
    w = attached(np.ones(100_000))
    with nbt.record():
        y = nbt.exp(w * 2).sum()
    y.backward()
    w[...] = 0
    view = Driver(nbt.show_graph(y)).ask(mode="backward", step=3)
    assert view.terms("upstream")[0][0] == "freed"
    assert "record(keep=True)" in view.side
    assert "Its value was freed; record(keep=True)" in view.card(view.box("exp"))


def test_an_inner_result_has_gradients_of_its_own_after_another_backward():
    x = attached(3.0)
    with nbt.record():
        h = x * x
        y = h * 5
    y.backward()
    assert Driver(nbt.show_graph(h)).ask(mode="backward", step=1).box("x")["words"][-1] == "6"


def test_a_custom_function_is_stepped_through_and_timed():
    class Cube(nbt.Function):
        def forward(self, x):
            return x**3

        def backward(self, g, out, x):
            return g * 3 * x**2

    view = Driver(nbt.show_graph(lambda x: Cube()(x) * 2 + x, 2.0)).ask(mode="backward", step=3)
    assert [view.terms(kind)[0][0] for kind in ("upstream", "local", "contribution")] == [
        "2",
        "12",
        "24",
    ]
    assert "took" in view.card(view.box("Cube"))


def test_colouring_gives_each_box_its_amount():
    view = Driver(nbt.show_graph(lambda x: nbt.exp(x * 0).sum(), nbt.ones(256)))
    assert view.ask(colour="memory").box("exp")["words"][-1] == "1 KiB"
    assert view.ask(colour="gradient").box("exp")["words"][-1] == "16"
    assert view.ask(colour="time").box("exp")["words"][-1].endswith("s")
    x = attached(1.0)
    with nbt.record():
        y = x * 2
    assert "No times are known" in Driver(nbt.show_graph(y)).ask(colour="time").reply["legend"]


def test_search_opens_the_scopes_round_each_match_in_turn():
    net = nn.Sequential(*(nn.Sequential(nn.Linear(n, n + 1), nn.Tanh()) for n in range(2, 5)))
    view = Driver(nbt.show_graph(net, nbt.ones((5, 2)), depth=0))
    assert view.do("find", ["WEIGHT", 4]).reply["found"] == [2, 3]
    assert view.reply["selected"] == int(view.box("net.1.0.weight")["part"])
    assert view.do("find", ["nothing", 0]).reply["found"] == [0, 0]


@pytest.mark.parametrize("case", {c.op: c for c in all_cases()}.values(), ids=lambda case: case.op)
def test_every_op_can_be_stepped_through_to_the_gradient_that_backward_gives(case):
    inputs = [nbt.tensor(array) for array in case.draw()]
    # eig has no gradient, and dropout's second input is noise that is not drawn.
    count = {"eig": 0, "dropout": 1, "while_loop": 0}.get(case.op)
    for x in (x for x in inputs[:count] if x.dtype.kind == "f"):
        x.attach_grad()
    with nbt.record(keep=True):
        y = as_tuple(case.call(*inputs))[0]
    view = Driver(nbt.show_graph(y))
    for box in view.boxes:
        assert box["item"] == "-1" or view.card(box)
    for mode in ("forward", "backward"):
        assert all("through" in view.side for _ in view.walk(mode))
    found = {leaf.number: leaf.gradient for leaf in view.explorer.snapshot.leaves}
    if y.requires_grad and y._node().inputs:
        y.backward()
    for x in (x for x in inputs if x.grad is not None):
        np.testing.assert_allclose(found[x._node().number].array, x.grad.numpy(), atol=1e-12)


def test_a_step_through_a_numbered_layer_says_what_kind_it_is():
    net = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
    driver = Driver(nbt.show_graph(net, nbt.ones((4, 2)), depth=1))
    assert driver.ask(mode="backward", step=1).side.startswith("Back through Linear 2 ")


@pytest.mark.parametrize(
    ("product", "formula"),
    [
        (lambda v, m: v @ m, "v ⊗ upstream"),
        (lambda v, m: m @ v, "⊗ local"),
        (lambda v, m: nn.linear(v, m), "⊗ local"),
    ],
)
def test_the_gradient_of_a_matrix_times_a_vector_is_an_outer_product(product, formula):
    v, m = attached([1.0, 2.0]), attached([[1.0, 2.0], [3.0, 4.0]])
    with nbt.record():
        y = product(v, m).sum()
    view = Driver(nbt.show_graph(y))
    assert any(formula in view.side for _ in view.walk("backward"))
