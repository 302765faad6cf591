"""The gradient at a + bi is ∂loss/∂a + i ∂loss/∂b, or it is refused at the call."""

import numpy as np
import pytest

import nbtensor as nbt
from nbtensor import linalg, nn

RNG = np.random.default_rng(0)
A, B = (RNG.normal(size=(2, 2)) + 1j * RNG.normal(size=(2, 2)) for _ in range(2))
UNARY = """abs acos acosh asin asinh atan atanh conj cos cosh exp expm1 imag log log10 log1p log2
mean negative prod real reciprocal sign sin sinh sqrt square std sum tan tanh trace"""


def written(a, b):
    out = a * 1
    out[0] = b.real[1]
    out[[1], [0]] *= b[0, 0]
    return out


FUNCTIONS = {
    **{name: lambda a, b, name=name: getattr(nbt, name)(a) for name in UNARY.split()},
    **{name: getattr(nbt, name) for name in ("divide", "matmul", "multiply", "pow", "vecdot")},
    **{name: lambda a, b, name=name: getattr(linalg, name)(a) for name in ("det", "inv", "norm")},
    "solve": linalg.solve,
    "linear": lambda a, b: nn.linear(a, b, b[0]),
    "conv2d": lambda a, b: nn.conv2d(a[None, None], b[None, None], padding=1),
    "singular det": lambda a, b: linalg.det(nbt.stack([a[0], 0 * b[0]]) + (b - nbt.asarray(B))),
    "cumprod": lambda a, b: a.cumprod(0) + b.cumsum(1),
    "einsum": lambda a, b: nbt.einsum("ij,kj->jik", a, b),
    "indices": lambda a, b: a[[0, 0, 1]] * nbt.where(b.real > 0, a, b)[0],
    "with reals": lambda a, b: nbt.concat([a.real * 2j, b / a.imag, (1 + 2j) ** a.real]),
    "written": written,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_gradient_matches_finite_differences(name):
    assert nbt.gradcheck(FUNCTIONS[name], A, B, order=2)


def test_gradcheck_notices_a_missing_conjugate():
    class Square(nbt.Function):
        def forward(self, z):
            return z * z

        def backward(self, g, out, z):
            return 2 * g * self.seen(z)

    right, wrong = Square(), Square()
    right.seen, wrong.seen = nbt.conj, nbt.positive
    assert nbt.gradcheck(right, A)
    with pytest.raises(nbt.GradientError, match="finite differences"):
        nbt.gradcheck(wrong, A)


def test_every_way_to_a_gradient_points_uphill():
    def loss(z):
        return (abs(z * z) + (3j * z).real).sum()

    z, expected = nbt.tensor([1 + 2j]), [2 + 1j]
    z.attach_grad()
    found = [nbt.grad(loss)(z), nbt.jit(nbt.grad(loss))(z)]
    compiled = nbt.jit(lambda z: z * z)
    for function in (loss, nbt.jit(loss), lambda z: (abs(compiled(z)) + (3j * z).real).sum()):
        with nbt.record():
            y = function(z)
        y.backward()
        found.append(z.grad)
    with nbt.Graph() as graph:
        x = graph.placeholder("x", (1,), nbt.complex64)
        (gradient,) = graph.gradients(loss(x), [x])
    found.append(nbt.Session(graph).run(gradient, {x: z}))
    for each in found:
        assert each.dtype == nbt.complex64
        np.testing.assert_allclose(each.numpy(), expected, 1e-6)


@pytest.mark.parametrize(
    "name", ["cholesky", "eigvals", "eigvalsh", "pinv", "qr", "slogdet", "svd"]
)
def test_a_rule_for_real_numbers_alone_is_refused(name):
    function, z = getattr(linalg, name), nbt.tensor(A @ A.conj().T)
    z.attach_grad()
    with nbt.record():
        function(z.detach())
        with pytest.raises(nbt.GradientError, match="complex"):
            function(z)


def test_a_static_graph_refuses_such_a_rule_too():
    with nbt.Graph() as graph:
        x = graph.placeholder("x", (2, 2))
        with pytest.raises(nbt.GradientError, match="svdvals has no gradient for complex"):
            graph.gradients(linalg.svdvals(x * 1j).sum(), [x])


def test_a_loop_passes_complex_gradients_on_and_refuses_such_a_rule():
    def looped(step):
        return lambda z: nbt.scan(lambda z, _: (step(z), None), z, length=2)[0]

    assert nbt.gradcheck(looped(lambda z: z * nbt.exp(1j * abs(z))), A)
    with pytest.raises(nbt.GradientError, match="svdvals has no gradient for complex"):
        nbt.grad(lambda z: abs(looped(lambda z: z * linalg.svdvals(z))(z)))(A)


def test_a_loss_and_a_parameter_are_real():
    z = nbt.tensor([2j])
    z.attach_grad()
    with nbt.record():
        y = z * z
    with pytest.raises(nbt.GradientError, match=r"complex64.*y\.real"):
        y.backward()
    y.backward([1])
    assert z.grad.tolist() == [-4j]
    with pytest.raises(nbt.DTypeError, match="real floats"):
        nbt.grad(nbt.exp)(z)
    with pytest.raises(nbt.DTypeError, match=r"self\.real \+ 1j"):
        nn.Parameter(z)
