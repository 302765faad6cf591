"""Defining a graph: names, shapes, and what is refused."""

import math
import operator

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import nn


def run(graph, fetches, feed=None):
    return nbt.Session(graph, compile=False).run(fetches, feed)


def test_nodes_are_named_by_scope_and_op_and_found_again():
    with nbt.Graph() as g:
        x = g.placeholder("x", (None, 2))
        with nbt.scope("outer"), nbt.scope("inner"):
            w = g.variable("w", nbt.random.normal(shape=(2, 2)))
            y = x @ w @ w
        g.output("y", nbt.tanh(y))
    names = ["x", "outer/inner/w", "outer/inner/matmul", "outer/inner/matmul_1", "y"]
    assert [name for name in g if not name.startswith("random/")] == names
    assert g.name_of(y) == "outer/inner/matmul_1" and g["y"].shape == x.shape
    assert "y" in g and y in g and "z" not in g and nbt.ones(1) not in g
    assert list(g.placeholders) == ["x"] and list(g.outputs) == ["y"]
    assert list(g.trainable_variables) == ["outer/inner/w"]
    with pytest.raises(KeyError, match="Did you mean 'outer/inner/w'"):
        g["w"]


def test_a_chosen_name_is_never_changed_silently():
    g = nbt.Graph()
    g.variable("w", 1.0)
    with pytest.raises(nbt.GraphError, match="already has the variable 'w'"):
        g.placeholder("w", ())
    with pytest.raises(TypeError, match="comes first"):
        g.const(3.0, "c")


def test_shapes_are_checked_as_the_graph_is_built():
    with nbt.Graph() as g:
        x = g.placeholder("x", (None, 3))
        w = g.variable("w", nbt.zeros((4, 1)))
        with pytest.raises(nbt.ShapeError, match=r"\(batch, 3\).*\(4, 1\)"):
            x @ w
        with pytest.raises(nbt.ShapeError, match="variable 'w'"):
            g.assign(w, nbt.zeros(3))
        with pytest.raises(nbt.ShapeError, match=r"'w' has shape \(4, 1\), but its gradient"):
            g.apply_gradient_descent(w, 0.1, nbt.zeros(1))
        with pytest.raises(nbt.DTypeError, match="variable 'n'"):
            g.assign(g.variable("n", 0), 0.5)


@pytest.mark.parametrize("shape", [None, (-1, 2), (1.5,), ("two words",)])
def test_a_bad_shape_names_its_placeholder(shape):
    with pytest.raises(nbt.ShapeError, match="'x'"):
        nbt.Graph().placeholder("x", shape)


def test_sizes_casts_and_several_outputs():
    with nbt.Graph() as g:
        x = g.placeholder("x", (None, "width"))
        top, where = nbt.topk(x.reshape(-1), 2)
        fetches = [g.size(x), g.size(x[:, 1:], -1), x.astype(nbt.int32), top, where]
    rows, width, whole, top, where = run(g, fetches, {x: [[1.5, 9, 2], [7, 0, 3]]})
    assert (rows.item(), width.item(), rows.dtype) == (2, 2, nbt.int64)
    assert whole.tolist() == [[1, 9, 2], [7, 0, 3]] and whole.dtype == nbt.int32
    assert (top.tolist(), where.tolist()) == ([9, 7], [1, 3])


@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: x * (1 / n) + n / 2,
        lambda x, n: x * n**-0.5 + (0.5 * n - 1.5) + (2.5 - n) + n / (n + 1),
        lambda x, n: nbt.eye(n, k=1) @ x,
        lambda x, n: nbt.full(x.shape, n),
    ],
)
def test_a_free_size_is_used_as_a_python_number_is(use):
    real = nbt.arange(6.0).reshape(3, 2)
    with nbt.Graph() as g:
        x = g.placeholder("x", (None, 2))
        y = use(x, x.shape[0])
    found, expected = run(g, y, {x: real}), use(real, 3)
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, 1e-6)


def test_initialisers_run_once_for_each_session():
    with nbt.Graph() as g:
        w = g.variable("w", nbt.random.truncated_normal(1, 0.5, 4000))
        twice = g.variable("twice", 2 * w)
    session = nbt.Session(g, seed=3, compile=False)
    first, doubled = session.run([w, twice])
    np.testing.assert_array_equal(doubled, 2 * first)
    np.testing.assert_array_equal(session.run(w), first)
    assert not nbt.allclose(run(g, w), run(g, w))
    nbt.random.seed(3)
    np.testing.assert_array_equal(nbt.random.truncated_normal(1, 0.5, 4000), first)


def test_truncated_normal_is_the_inverse_of_its_distribution():
    nbt.random.seed(0)
    u = nbt.random.uniform(shape=5000, dtype=nbt.float64)
    nbt.random.seed(0)
    z = nbt.random.truncated_normal(shape=5000, dtype=nbt.float64)
    assert 1.99 < abs(z).max() <= 2
    share = (1 + nbt.erf(z / math.sqrt(2)) / math.erf(math.sqrt(2))) / 2
    np.testing.assert_allclose(share, u, atol=1e-13)


def test_values_are_copied_when_they_enter_the_graph():
    values, real = np.ones(2, np.float32), nbt.ones(2)
    with nbt.Graph() as g:
        total = g.const("c", values) + g.variable("v", values) + values + real
        squares = g.const("squares", nbt.arange(3) ** 2)
    values[...], real[...] = 5, 5
    assert [x.tolist() for x in run(g, [total, squares])] == [[4, 4], [0, 1, 4]]
    assert not any("power" in name for name in g)


def test_what_cannot_be_known_in_time_is_refused():
    with nbt.Graph() as g:
        x = g.placeholder("x", (None,))
        with pytest.raises(nbt.GraphError, match="'v' depends on the placeholder 'x'"):
            g.variable("v", x.sum())
        with pytest.raises(nbt.ShapeError, match="free axis"):
            g.variable("v", nbt.zeros(x.shape))
        with pytest.raises(nbt.GraphError, match="'c' would depend on the placeholder 'x'"):
            g.const("c", x + 1)
        with pytest.raises(nbt.GraphError, match=r"branches.*'greater'.*nbt.where"):
            bool(x.sum() > 0)
    with pytest.raises(nbt.GraphError, match=r"placeholder 'x' has no values.*Session"):
        x.numpy()


def test_eager_habits_are_pointed_to_the_graphs_way():
    layer = nn.Linear(1, 1)
    with nbt.Graph() as g:
        w = g.variable("w", [1.0])
        with pytest.raises(nbt.GraphError, match=r"variable 'w' cannot be written.*assign"):
            w -= 1
        with pytest.raises(nbt.GraphError, match="cannot be written"):
            layer.weight[...] = 0
        with pytest.raises(nbt.GradientError, match=r"graph\.gradients"):
            (w * w).backward()
        with pytest.raises(nbt.GraphError, match="changes variables, but got the node 'add'"):
            g.assign(w + 1, 0.0)
        with pytest.raises(nbt.GraphError, match="'all' is a group"):
            g.group(w, name="all") + 1
    assert run(g, w).item() == 1


def test_a_node_of_another_graph_is_named():
    other = nbt.Graph()
    stranger = other.const("stranger", 1.0)
    with nbt.Graph() as g:
        x = g.placeholder("x", ())
        for attempt in (
            lambda: x + stranger,
            lambda: stranger[None],
            lambda: g.group(stranger),
            lambda: g.gradients(x, stranger),
            lambda: run(g, stranger),
            lambda: run(g, x, {stranger: 1, x: 1}),
        ):
            with pytest.raises(nbt.GraphError, match="constant 'stranger' belongs to another"):
                attempt()


def test_real_tensors_and_sessions_work_inside_the_block():
    with nbt.Graph() as g:
        x = g.placeholder("x", ())
        assert nbt.Session(g).run(x * 2, {x: 4}).item() == 8
    assert run(g, x + 1, {x: 1}).item() == 2  # and nodes can be combined outside it
    assert (nbt.ones(1) + 1).item() == 2


def test_a_very_deep_graph():
    with nbt.Graph() as g:
        y = x = g.placeholder("x", ())
        for _ in range(3000):
            y = -y
    assert [v.item() for v in nbt.Session(g).run([y, g.gradients(y, x)], {x: 2})] == [2, 1]


@pytest.mark.parametrize(
    "asks",
    [
        lambda x: x.shape[0] == 2,
        lambda x: x.shape[0] != np.int64(1),
        lambda x: x.shape == (2, 3),
        lambda x: x.shape[0] in (1, 2),
        lambda x: x.shape[0] in {1, 2},
        lambda x: {2: True}.get(x.shape[0]),
        lambda x: np.array_equal(x.shape, (1, 3)),
        lambda x: operator.eq(x.shape[0], 2),
        eval("lambda x: x.shape[0] == 2", {"__name__": "code"}),  # a user's code.py
        eval("lambda x: x.shape[0] == 2", {"__name__": "nbtensor.nn"}),
        lambda x: x.shape[0] % 2 == 0,
        lambda x: x[::2].shape[0] == x.shape[0],
    ],
)
def test_a_model_cannot_branch_on_whether_a_free_size_equals_another(asks):
    with pytest.raises(nbt.ShapeError, match="cannot be counted or compared"):
        nbt.Graph.from_model(lambda x: x if asks(x) else -x, nbt.ones((2, 3)))


def test_a_custom_gradient_cannot_branch_on_a_free_size():
    class Double(nbt.Function):
        def forward(self, x):
            return 2 * x

        def backward(self, g, out, x):
            return g if g.shape[0] == 1 else 2 * g

    with nbt.Graph() as g:
        x = g.placeholder("x", (None, 3))
        y = Double()(x).sum()
        with pytest.raises(nbt.ShapeError, match="compared with 1"):
            g.gradients(y, x)


def test_a_graph_with_free_sizes_runs_and_shows_while_it_is_open():
    with nbt.Graph() as g:
        x = g.placeholder("x", (None, 1))
        y = nbt.zeros((x.shape[0], 2))
        y[:] = x
        y[:, 1] += x.squeeze()[::-1]
        assert "batch" in y._repr_mimebundle_()["text/html"]
        assert "batch" in g._repr_mimebundle_()["text/html"]
        assert "batch" in nbt.show_graph(y).svg()
        assert nbt.Session(g).run(y, {x: [[1], [2]]}).tolist() == [[1, 3], [2, 3]]


def test_free_sizes_compare_where_the_answer_never_changes():
    with nbt.Graph() as g:
        x = g.placeholder("x", (None, 3))
        assert x.shape == (-x).shape and x[1:].shape[0] != x.shape[0]
        assert x.shape[0] not in (-1, None)
    assert x.shape != (2, 3)  # no graph is being built, so nothing can be frozen into one
