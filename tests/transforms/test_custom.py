"""nbt.Function"""

import numpy as np
import pytest
from graph_runner import run_nodes, run_traced
from numpy.testing import assert_allclose

import nbtensor as nbt
from nbtensor import nn
from nbtensor.graph.op import OPS
from nbtensor.graph.walk import ancestry

X = np.array([0.3, 1.2, 0.8])


def custom(forward, backward=None):
    methods = {"forward": forward} | ({"backward": backward} if backward else {})
    return type("Custom", (nbt.Function,), methods)()


class Power(nbt.Function):
    def forward(self, x, *, n=3):
        return x**n

    def backward(self, g, out, x, *, n=3):
        return g * n * out / x


class Polar(nbt.Function):
    def forward(self, radius, angle):
        return radius * nbt.cos(angle), radius * nbt.sin(angle)

    def backward(self, g, out, radius, angle):
        (gx, gy), (x, y) = g, out
        return (gx * x + gy * y) / radius, gy * x - gx * y


class NumPySine(nbt.Function):
    def forward(self, x):
        return np.sin(x.numpy())

    def backward(self, g, out, x):
        return g * np.cos(x.numpy())


def test_a_call_is_one_node_and_no_entry_in_the_table():
    x = nn.Parameter([2.0])
    with nbt.record(keep=True):
        y = Power()(x, n=4)
    y.backward()
    assert (y.item(), x.grad.item()) == (16, 32)
    assert [node.op.name for node in ancestry([y._node()])] == ["variable", "Power"]
    assert "Power" in nbt.show_graph(y).dot() and "Power" not in OPS
    assert not Power()(x).requires_grad
    assert run_nodes([y._node()], {x._node(): np.float32([3])}) == [81]


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: Power()(a * b, n=5),
        lambda a, b: nbt.stack(Polar()(a, b)),
        lambda a, b: Polar()(a[:, None], b)[1],
        lambda a, b: Polar()(0.1, b)[0],
    ],
)
def test_a_backward_in_tensors_works_to_any_order_and_is_traced(function):
    assert nbt.gradcheck(function, X, X + 1, order=3)

    def everything():
        value, gradients = nbt.value_and_grad(function, (0, 1))(X, X + 1)
        return [value, *gradients]

    for found, expected in zip(run_traced(everything), everything(), strict=True):
        assert_allclose(found, expected.numpy(), 1e-12, 1e-15, strict=True)


def test_the_users_gradient_replaces_the_true_one():
    through = custom(lambda self, x, y: nbt.sign(x) + y, lambda self, g, out, x, y: (g, None))

    def slopes():
        return nbt.grad(through, (0, 1))(X, X)

    for found in (slopes(), run_traced(slopes)):
        assert [g.tolist() for g in found] == [[1, 1, 1], [0, 0, 0]]


def test_backward_runs_once_on_the_values_and_settings_of_its_own_call():
    calls = []

    class Scaled(nbt.Function):
        def __init__(self, k):
            self.k = k

        def forward(self, a, b):
            a *= b
            return self.k * a

        def backward(self, g, out, a, b):
            calls.append(self.k)
            g *= self.k
            return g * b, g * a

    a, b, scaled = nn.Parameter(2.0), nn.Parameter(3.0), Scaled(10)
    with nbt.record():
        first = scaled(a, b)
        scaled.k = 100
        y = first + scaled(a, b)
    assert (y.item(), a.item()) == (660, 2)
    a[...] = b[...] = 0
    y.backward()
    assert (a.grad.item(), b.grad.item(), calls) == (330, 220, [100, 10])


def keep_cosine(self, x):
    self.cosine = nbt.cos(x)
    return nbt.sin(x)


@pytest.mark.parametrize(
    "sine",
    [
        NumPySine(),
        custom(NumPySine.forward, lambda self, g, out, x: g.numpy() * np.cos(x.numpy())),
        custom(NumPySine.forward, lambda self, g, out, x: g * nbt.cos((1 * x).numpy())),
        custom(keep_cosine, lambda self, g, out, x: g * self.cosine),
    ],
)
def test_a_backward_outside_the_graph_works_once_and_then_says_so(sine):
    assert nbt.gradcheck(sine, X)
    with nbt.record():
        assert_allclose(nbt.grad(sine)(X).numpy(), np.cos(X))
    with pytest.raises(nbt.GradientError, match="only once"):
        nbt.hessian(sine)(X)


def test_numpy_code_cannot_be_traced():
    with pytest.raises(nbt.CompileError, match="numpy"):
        run_traced(lambda: [NumPySine()(X)])


def test_a_gradient_gets_its_inputs_dtype():
    x = nn.Parameter([1.0])
    with nbt.record():
        y = custom(lambda self, x: x, lambda self, g, out, x: np.ones(1, int))(x)
    y.backward()
    assert x.grad.dtype == nbt.float32


WEIGHT = nn.Parameter(2.0)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (Power, TypeError, r"Power\(\)\(x\)"),
        (nbt.Function(), NotImplementedError, "define forward"),
        (custom(lambda self, x: None), TypeError, "returned nothing"),
        (custom(lambda self, x: x), nbt.GradientError, "Define backward"),
        (custom(lambda self, x: x * WEIGHT), nbt.GradientError, "positional argument"),
        (custom(Power.forward, lambda *_: None), nbt.GradientError, "0 gradients.*1 inputs"),
        (custom(Power.forward, lambda *_: (1, 2)), nbt.GradientError, "2 gradients.*1 inputs"),
        (custom(Power.forward, lambda *_: np.ones(2)), nbt.ShapeError, r"\(2,\).*\(3,\)"),
    ],
)
def test_mistakes_are_explained(function, error, message):
    with pytest.raises(error, match=message):
        nbt.grad(function)(X)


@pytest.mark.parametrize(
    ("activation", "backend"),
    [
        (custom(lambda self, x: nbt.sign(x), lambda self, g, out, x: g), "llvm"),
        (lambda x: Polar()(2.0, x)[1], "llvm"),
        (custom(keep_cosine, lambda self, g, out, x: g * self.cosine), "llvm"),
        (NumPySine(), "eager"),
    ],
)
def test_fit_uses_the_users_gradient(activation, backend):
    def train(compile):
        nbt.random.seed(0)
        model = nn.Sequential(nn.Linear(1, 4), activation, nn.Linear(4, 1))
        optimizer = nbt.optim.SGD(model.parameters(), lr=0.1)
        options = {"steps": 5, "batch_size": 3, "live": False, "compile": compile}
        run = nbt.fit(model, (X[:, None],) * 2, loss=nn.mse_loss, optimizer=optimizer, **options)
        return run.backend, model[0].weight.numpy()

    used, weights = train("auto")
    assert used == backend
    assert_allclose(weights, train(False)[1], 1e-4)
