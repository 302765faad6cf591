"""jvp, vjp, gradients and functional_call."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbtensor as nbt
from nbtensor import nn
from nbtensor.transforms import jacobians

RNG = np.random.default_rng(0)
A, X, V = RNG.normal(size=(2, 3)), RNG.normal(size=3), RNG.normal(size=3)
JACOBIAN = (1 - np.tanh(A @ X) ** 2)[:, None] * A


def f(x):
    return nbt.tanh(A @ x)


@pytest.mark.parametrize("run", [lambda f: f, nbt.jit(strict=True)], ids=["eager", "compiled"])
def test_mapped_products_give_the_jacobian(run):
    columns = run(lambda x: nbt.vmap(lambda v: nbt.jvp(f, (x,), (v,))[1], 0, 1)(np.eye(3)))
    rows = run(lambda x: nbt.vmap(nbt.vjp(f, x)[1])(np.eye(2))[0])
    for function in (columns, rows, run(nbt.jacobian(f))):
        assert_allclose(function(nbt.tensor(X)).numpy(), JACOBIAN)


def test_products_compose_with_grad_and_each_other():
    def g(x):
        return (f(x) ** 2).sum()

    def slope(x):
        return nbt.jvp(g, (x,), (V,))[1]

    expected = nbt.hessian(g)(X).numpy() @ V
    assert_allclose(nbt.jvp(nbt.grad(g), (X,), (V,))[1].numpy(), expected)
    assert_allclose(nbt.vjp(nbt.grad(g), X)[1](V)[0].numpy(), expected)
    assert_allclose(nbt.grad(slope)(X).numpy(), expected)
    assert_allclose(nbt.jvp(slope, (X,), (V,))[1].numpy(), V @ expected)
    assert_allclose(nbt.grad(lambda v: nbt.jvp(f, (X,), (v,))[1])(V).numpy(), JACOBIAN.sum(0))
    assert_allclose(nbt.jvp(nbt.jit(f), (X,), (V,))[1].numpy(), JACOBIAN @ V)


def test_products_follow_structures():
    def function(p, k):
        return {"y": p["a"] * p["b"], "rest": (p["a"], (k > 0).astype("int64"), 2.0)}, "aux"

    point = {"a": 2.0, "b": 3.0}
    y, slope, aux = nbt.jvp(function, (point, 1.0), ({"b": 10.0, "a": 1.0}, 5.0), has_aux=True)
    assert (y["y"].item(), slope["y"].item(), aux) == (6, 23, "aux") and not y["y"].requires_grad
    assert [x.item() for x in slope["rest"]] == [1, 0, 0]
    y, back, aux = nbt.vjp(function, point, 1.0, has_aux=True)
    y["y"] *= 0
    for _ in range(2):
        of_p, of_k = back({"y": 1.0, "rest": (10.0, 0, 1.0)})
        assert (of_p["a"].item(), of_p["b"].item(), of_k.item(), aux) == (13, 2, 0, "aux")


def test_the_jacobian_takes_one_backward_pass_unless_that_needs_much_memory(monkeypatch):
    passes = []

    class Counted(nbt.Function):
        def forward(self, x):
            return x

        def backward(self, g, out, x):
            passes.append(g)
            return g

    x = RNG.normal(size=50)
    for most, count in ((jacobians._MOST_AT_ONCE, 1), (1000, 3)):
        monkeypatch.setattr(jacobians, "_MOST_AT_ONCE", most)
        passes.clear()
        assert_allclose(nbt.jacobian(lambda x: Counted()(x * x))(x).numpy(), np.diag(2 * x))
        assert len(passes) == count


def test_gradients_of_a_recorded_result_leave_grad_alone_and_can_be_recorded():
    x, unused = nbt.tensor([1.0, 2.0]), nn.Parameter(1.0)
    w = nn.Parameter(3.0)
    x.attach_grad()
    with nbt.record():
        h = x * x
        u = w * h * x
        found = nbt.gradients(u, {"x": x, "h": h, "unused": unused})
        curvature = nbt.gradients(found["x"], x)
        loss = curvature.sum()
    assert [g.tolist() for g in found.values()] == [[9, 36], [3, 6], 0]
    assert curvature.tolist() == [18, 36] and x.grad is None
    w[...] = 0  # as a step does
    assert [g.item() for g in nbt.gradients(loss, iter([w, w]))] == [18, 18]
    loss.backward()
    assert w.grad.item() == 18


def test_gradients_refuses_a_tensor_that_the_loss_cannot_have_used():
    w, late = nn.Parameter([1.0, 2.0]), nbt.ones(2)
    with nbt.record():
        loss = (w * late).sum()
    with pytest.raises(nbt.GradientError, match=r"tensor 1, a float32 .*attach_grad"):
        nbt.gradients(loss, [w, late])
    late.attach_grad()
    for x in (late, w[:1]):
        with pytest.raises(nbt.GradientError, match="not computed from this tensor"):
            nbt.gradients(loss, x)


def tied():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    return model


def test_functional_call_replaces_tied_weights_and_puts_them_back():
    model, x = tied(), nbt.ones(2)
    before, bias = model(x).tolist(), model[1].bias
    assert (nn.functional_call(model, {"0.weight": 2 * np.eye(2)}, x) == 4 + bias).all()
    slope = nbt.grad(lambda w: nn.functional_call(model, {"1.weight": w}, x))(nbt.eye(2))
    assert slope.tolist() == [[2, 2], [2, 2]]
    found = nn.functional_call(model, {"0.weight": nbt.eye(2), "1.bias": nbt.zeros(2)}, bias)
    assert found.tolist() == bias.tolist()
    with pytest.raises(nbt.ShapeError):
        nn.functional_call(model, {"0.weight": nbt.eye(2)}, nbt.ones(3))
    assert model(x).tolist() == before and model[0].weight.requires_grad


@pytest.mark.parametrize("frozen", [False, True])
def test_a_weight_that_the_model_does_not_use_gets_zeros(frozen):
    model = nn.Linear(1, 1)
    model.spare = nn.Parameter(1.0)
    weights = dict(model.requires_grad_(not frozen).named_parameters())
    found = nbt.grad(lambda p: nn.functional_call(model, p, nbt.ones(1)))(weights)
    assert [g.sum().item() for g in found.values()] == [1, 1, 0]


@pytest.mark.parametrize(
    "transform", [nbt.grad, nbt.hessian, lambda f: lambda *xs: nbt.vjp(f, *xs)]
)
@pytest.mark.parametrize("through", ["an object", "another argument", "an object that is passed"])
def test_an_original_without_a_gradient_is_found_wherever_it_is_used(transform, through):
    a, b = nbt.tensor(2.0), nbt.tensor(3.0)
    box = SimpleNamespace(held=[a])
    if through == "an object that is passed":
        function, transform, args = (lambda _, box: box.held[0] ** 2), nbt.grad, (a, box)
    elif through == "an object":
        function, args = lambda _: box.held[0] ** 2, (a,)
    else:
        function, args = lambda p: a**2 * p[1], ([a, b],)
    with pytest.raises(nbt.GradientError, match="ignores its argument"):
        transform(function)(*args)


def test_looking_for_an_original_leaves_no_trace():
    a, calls = nbt.tensor(2.0), nbt.tensor(0)

    def function(p):
        calls[...] += 1
        return p[1] * a.shape.count(0) + nbt.random.uniform()

    nbt.random.seed(0)
    assert [g.item() for g in nbt.grad(function)([a, 1.0])] == [0, 0] and calls.item() == 1
    second = nbt.random.uniform().item()
    nbt.random.seed(0)
    assert [nbt.random.uniform().item() for _ in range(2)][1] == second


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nbt.jvp(f, X, V), TypeError, r"jvp\(f, \(x,\), \(v,\)\)"),
        (lambda: nbt.jvp(f, (X,), (V[:2],)), nbt.ShapeError, r"tangents\[0\] has shape \(2,\), "),
        (lambda: nbt.jvp(f, (X,), (V, V)), nbt.ShapeError, r"primals has shape \(\(3,\),\)"),
        (lambda: nbt.vjp(f, X)[1](V), nbt.ShapeError, r"\(3,\), but the result has shape \(2,\)"),
        (lambda: nbt.vjp(X, f), TypeError, "a function first"),
        (lambda: nbt.vjp(lambda x: None, X), TypeError, "NoneType"),
        (lambda: nbt.gradients(f, X), TypeError, r"nbt.grad\(f\)\(x\)"),
        (lambda: nbt.gradients(f(nbt.ones(3)), X), nbt.GradientError, "the loss.*record"),
        (lambda: nn.functional_call(tied(), X), TypeError, "a module and a dict"),
        (lambda: nn.functional_call(tied(), {"1.bais": X}), ValueError, "'1.bais'.*'1.bias'"),
        (lambda: nn.functional_call(tied(), {"1.bias": A}), nbt.ShapeError, r"\(2, 3\).*\(2,\)"),
        (
            lambda: nn.functional_call(tied(), tied().state_dict()),
            ValueError,
            "0.weight and 1.weight are one tensor",
        ),
    ],
)
def test_bad_calls_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
