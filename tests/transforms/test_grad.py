"""grad, jacobian and hessian."""

from collections import namedtuple

import numpy as np
import pytest
from graph_runner import run_traced
from numpy.testing import assert_allclose

import nbtensor as nbt
from nbtensor import nn

A = np.random.default_rng(0).normal(size=(3, 3))
X = np.array([0.3, -1.2, 0.8])


def test_derivatives_of_any_order():
    functions = [lambda x: 5 * x**4 + 3 * x**3 + 7 * x**2 + 9 * x - 5]
    for _ in range(5):
        functions.append(nbt.grad(functions[-1]))
    assert [f(nbt.tensor(2.0)).item() for f in functions] == [145, 233, 290, 258, 120, 0]


def test_an_inner_gradient_is_not_confused_with_an_outer_one():
    assert nbt.grad(lambda x: x * nbt.grad(lambda y: x + y)(x))(3.0).item() == 1
    assert nbt.grad(lambda x: x * nbt.grad(lambda y: x * y)(x))(3.0).item() == 6


def test_a_gradient_inside_record_is_part_of_the_graph():
    w = nn.Parameter(3.0)
    with nbt.record():
        value, slope = nbt.value_and_grad(lambda x: w * x * x)(2.0)
        assert w.grad is None
        loss = value + slope**2
    loss.backward()
    assert w.grad.item() == 4 + 2 * 12 * 4


def test_a_gradient_has_the_structure_of_its_argument():
    Pair = namedtuple("Pair", "a b")
    x = nbt.tensor(2.0)
    params = {"layers": [Pair(x, np.ones(2))], "same": (x, 3.0), "vector": [1.0, 2.0], "none": []}

    def function(p):
        layer = p.pop("layers")[0]
        return layer.a * 5 + p["same"][0] * p["same"][1] + (p["vector"] ** 2).sum()

    found = nbt.grad(function)(params)
    assert list(found) == list(params)
    assert (found["layers"][0].a.item(), found["layers"][0].b.tolist()) == (5, [0, 0])
    assert ([g.item() for g in found["same"]], found["vector"].tolist()) == ([3, 2], [2, 4])


def test_several_arguments_give_a_tuple():
    found = nbt.grad(lambda a, b, c, *, k: k * a * b * c, (-1, 0, 0))(2.0, 3, 5.0, k=10)
    assert [g.item() for g in found] == [60, 150, 150]


def test_has_aux_hands_on_the_rest():
    def function(x):
        return x * x, {"half": x / 2, "name": "square"}

    (value, aux), slope = nbt.value_and_grad(function, has_aux=True)(3.0)
    assert (value.item(), slope.item(), aux["half"].item(), aux["name"]) == (9, 6, 1.5, "square")
    assert not value.requires_grad and not aux["half"].requires_grad
    slope, aux = nbt.grad(function, has_aux=True)(3.0)
    assert (slope.item(), aux["name"]) == (6, "square")


def test_a_function_may_write_to_its_argument():
    def function(x):
        x[0] *= x[1]
        return x

    x = nbt.tensor([2.0, 3.0])
    assert (nbt.grad(function)(x).tolist(), x.tolist()) == ([3, 3], [2, 3])


def test_attaching_inside_grad_keeps_the_past_eager_or_traced():
    def function(x):
        h = x * x
        h.attach_grad()
        return h * x

    assert nbt.grad(function)(3.0).item() == 27
    assert run_traced(lambda: [nbt.grad(function)(3.0)]) == [27]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nbt.grad(nbt.sin)(2), nbt.DTypeError, r"int64. Write 2\.0"),
        (lambda: nbt.grad(nbt.argmax)(X), nbt.DTypeError, "returned int64"),
        (lambda: nbt.grad(nbt.sin, 1)(X), TypeError, "argnums is 1.* 1 positional"),
        (lambda: nbt.grad(nbt.ones(2)), TypeError, r"grad\(f\)\(x\)"),
        (lambda: nbt.grad(lambda x: None)(X), TypeError, "returned a NoneType"),
        (lambda: nbt.grad(lambda x: (x, x))(X), TypeError, "has_aux"),
        (lambda: nbt.grad(nbt.sin, has_aux=True)(X), TypeError, "a pair"),
        (lambda: nbt.grad(lambda m: m(X))(nn.Linear(3, 1)), TypeError, "Linear.*backward"),
        (lambda: nbt.jacobian(nbt.sin)(nbt.ones(20_000)), nbt.ShapeError, "20,000 results"),
        (lambda: nbt.gradcheck(nbt.sin, 2), nbt.DTypeError, "no argument holds floats"),
        (lambda: nbt.gradcheck(lambda x: x.astype("float32"), X), nbt.DTypeError, "float32"),
        (lambda: nbt.gradcheck(nbt.sin, X, order=0), ValueError, "order is 0"),
    ],
)
def test_bad_calls_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert not nbt.is_recording()


def test_the_jacobian_has_the_results_axes_first():
    found = nbt.jacobian(lambda x: nbt.tanh(A[:2] @ x))(X)
    assert_allclose(found.numpy(), (1 - np.tanh(A[:2] @ X) ** 2)[:, None] * A[:2], strict=True)
    assert nbt.jacobian(lambda x: x.T[:2])(np.ones((3, 4))).shape == (2, 3, 3, 4)
    assert nbt.jacobian(lambda x: x[:0])(X).shape == (0, 3)
    assert nbt.jacobian(lambda x: x * x)(3.0).tolist() == 6


def test_the_jacobian_of_several_results_by_several_arguments():
    found = nbt.jacobian(lambda a, b: {"product": a * b, "a": a}, (0, 1))([1.0, 2.0], 3.0)
    assert [j.tolist() for j in found["product"]] == [[[3, 0], [0, 3]], [1, 2]]
    assert [j.tolist() for j in found["a"]] == [[[1, 0], [0, 1]], [0, 0]]


def test_the_jacobian_sees_one_draw():
    with nbt.train_mode():
        mask = nn.dropout(nbt.ones(20), 0.5).numpy()
        nbt.random.seed(0)
        assert_allclose(nbt.jacobian(nn.dropout)(nbt.ones(20)).numpy(), np.diag(mask))


def test_the_hessian_eager_and_traced():
    hessian = nbt.hessian(lambda x: x @ A @ x + nbt.sin(x).sum())
    expected = A + A.T - np.diag(np.sin(X))
    assert_allclose(hessian(X).numpy(), expected)
    assert_allclose(run_traced(lambda: [hessian(X)])[0], expected)
    assert nbt.gradcheck(hessian, X)
    assert nbt.hessian(nbt.sum)(X).tolist() == [[0] * 3] * 3
    blocks = nbt.hessian(lambda a, b: a * a * b, (0, 1))(2.0, 5.0)
    assert [[h.item() for h in row] for row in blocks] == [[10, 4], [4, 0]]
