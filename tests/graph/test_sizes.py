"""Sizes that are symbols, and binding them."""

import operator

import numpy as np
import pytest
from graph_runner import compute_checked
from hypothesis import assume, given
from hypothesis import strategies as st

import nbtensor as nbt
from nbtensor import nn
from nbtensor.capture.tracing import Trace
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import symbol, symbolic
from nbtensor.graph.sizes import evaluate
from nbtensor.graph.subgraph import Subgraph
from nbtensor.static.plans import RunPlan

n, m = symbol("n"), symbol("m")
SIGNS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
FORMULAS = st.recursive(
    st.sampled_from(["n", "m"]) | st.integers(-4, 6),
    lambda inner: st.tuples(st.sampled_from(SIGNS), inner, inner),
    max_leaves=8,
)


def work_out(formula, names):
    if isinstance(formula, tuple):
        sign, left, right = formula
        return sign(work_out(left, names), work_out(right, names))
    return names.get(formula, formula)


@given(FORMULAS, st.integers(0, 9), st.integers(1, 9))
def test_symbols_do_the_arithmetic_of_integers(formula, first, second):
    sizes = {"n": first, "m": second}
    try:
        expected = work_out(formula, sizes)
    except ZeroDivisionError:
        assume(False)
    assert evaluate(work_out(formula, {"n": n, "m": m}), sizes) == expected


def test_equal_sizes_are_equal():
    assert (n + m) * (n - m) == n**2 - m * m
    assert (n + 2) // 2 == n // 2 + 1
    assert (n * m * 6 // (2 * m), (2 * n + 1) // 2, n * 4 % 2, n - n) == (3 * n, n, 0, 0)
    assert (n + np.int64(1), np.int64(2) * n) == (n + 1, n + n)
    assert repr(2 * n * m - n + 1) == "2*m*n - n + 1"


@pytest.mark.parametrize("use", [int, float, bool, range, lambda size: size < 3])
def test_a_symbol_has_no_value(use):
    with pytest.raises(nbt.ShapeError, match="size n is a symbol"):
        use(n)


def traced(function, shape):
    trace = Trace()
    with Switch(trace=trace):
        x = trace.input(shape, nbt.float64)
        return Subgraph([x], [function(symbolic(x))._node()])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.reshape(x.shape[0], -1),
        lambda x: x.reshape(-1, 4).mean(0),
        lambda x: nbt.concat([x, x[1:], x[::2]]),
        lambda x: nn.softmax(x, 0) / x.shape[0] + nbt.ones((x.shape[0], 1, 1)),
        lambda x: x[:, 0].T @ x[::-1, 1],
        lambda x: x[[0, 0, -1]],
    ],
)
@pytest.mark.parametrize("differentiate", [lambda f: f, lambda f: nbt.grad(lambda x: f(x) ** 2)])
def test_one_graph_serves_every_size(function, differentiate):
    graph = traced(differentiate(function), (n, 3, 4))
    for size in (1, 2, 5):
        x = np.random.default_rng(0).normal(size=(size, 3, 4))
        (found,) = graph.bind({"n": size}).evaluate([x], compute_checked)
        expected = differentiate(function)(nbt.tensor(x)).numpy()
        np.testing.assert_allclose(found, expected, 1e-6, 1e-9, strict=True)


@pytest.mark.parametrize(
    ("function", "sizes", "message"),
    [
        (nbt.exp, {}, "'n' is not bound"),
        (nbt.exp, {"n": -1}, "bound to -1"),
        (nbt.exp, {"n": 2.0}, r"bound to 2\.0"),
        (lambda x: x[:5], {"n": 3}, r"\(5,\).*\(3,\)"),
        (lambda x: x[4:], {"n": 3}, r"\(n - 4,\)"),
        (nbt.max, {"n": 0}, "no elements"),
    ],
)
def test_binding_checks_what_tracing_took_for_granted(function, sizes, message):
    with pytest.raises(nbt.ShapeError, match=message):
        traced(function, (n,)).bind(sizes)


def test_binding_keeps_scopes_and_calls():
    with nbt.scope("layer"), nbt.record():
        graph = traced(nbt.sin, (n,))
    bound = graph.bind({"n": 2})
    (first,), (new,) = graph.outputs, bound.outputs
    assert (new.shape, new.scope, new.calls) == ((2,), first.scope, first.calls)
    assert bound.origin(new) is first and first.scope.name == "layer"


def test_a_bound_run_keeps_what_an_ordering_edge_asks_for():
    with nbt.Graph() as g:
        x = g.placeholder("x", ("n",))
        with g.control_dependencies([nbt.sin(x)]):
            y = nbt.exp(x)
    bound = RunPlan(g._contents, [y._node()], [x._node()]).graph({"n": 2})
    found = [(node.op.name, node.shape) for node in bound.nodes]
    assert found == [("input", (2,)), ("sin", (2,)), ("exp", (2,))]


def test_halving_again_and_again_stays_one_division():
    size = symbol("n")
    for _ in range(5):
        size = (size + 1) // 2
    assert str(size) == "((n + 31) // 32)"
    mixed = (symbol("n") // 3 + 2 * symbol("m") - 5) // 4
    for n in range(30):
        assert evaluate(mixed, {"n": n, "m": 2}) == (n // 3 - 1) // 4
