"""The op table on a GPU: values and gradients, and the places where CuPy is not NumPy."""

import copy
import operator
import pickle

import numpy as np
import pytest
from on_both import assert_as_on_cpu, run_on
from op_cases import all_cases, as_tuple

import nbtensor as nbt
from nbtensor import linalg, nn
from nbtensor.graph.op import OPS

CASES = all_cases()
SMOOTH = [
    c
    for c in CASES
    if c.smooth and OPS[c.op].differentiable and any(a.dtype.kind == "f" for a in c.draw())
]
DTYPES = "bool int8 uint8 int16 int32 int64 uint64 float16 float32 float64 complex64".split()  # noqa: SIM905
VALUES = np.random.default_rng(0).normal(size=(5, 4)).astype("f")


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=[c.op for c in cases])


def squares(function):
    return lambda *xs: sum((y * y * 1.0).sum() for y in as_tuple(function(*xs)))


@over(CASES)
def test_values(gpu, case):
    assert_as_on_cpu(gpu, case.call, *case.draw(np.float32))
    assert_as_on_cpu(gpu, case.call, *case.draw(np.float64), tolerance=1e-9)


@over(SMOOTH)
def test_gradients_to_second_order(gpu, case):
    arrays = case.draw()
    floats = [i for i, a in enumerate(arrays) if a.dtype.kind == "f"]
    first = nbt.grad(squares(case.call), floats)
    assert_as_on_cpu(gpu, first, *arrays, tolerance=1e-8)
    assert_as_on_cpu(gpu, nbt.grad(squares(first), floats), *arrays, tolerance=1e-7)


@over(SMOOTH)
def test_backward_after_the_inputs_are_overwritten(gpu, case):
    def gradients(*tensors):
        floats = [x for x in tensors if x.dtype.kind == "f"]
        for x in floats:
            x.attach_grad()
        with nbt.record(train=False):
            y = squares(case.call)(*tensors) + sum(x.sum() for x in floats)
        for x in floats:
            x[...] = np.nan
        y.backward()
        return [x.grad for x in floats]

    assert_as_on_cpu(gpu, gradients, *case.draw(np.float32), tolerance=1e-3)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "mod", "floordiv"])
def test_gradients_beside_plain_numbers(gpu, name):
    f = getattr(operator, name)

    def both_ways(x):
        return f(x, 1.5) + f(2.5, x) + nbt.maximum(x, 1) + nbt.hypot(3, x) + nbt.logaddexp(0, x)

    assert_as_on_cpu(gpu, nbt.grad(both_ways), abs(VALUES) + 0.5)


@pytest.mark.parametrize("index", [4, 3, -4, 2**40])
def test_an_index_out_of_range_raises_and_does_not_wrap_round(gpu, index):
    x, at = nbt.tensor([10.0, 20.0, 30.0], device=gpu), nbt.tensor([index], device=gpu)
    for use in (
        lambda: x[[index]],
        lambda: x[at],
        lambda: x[at[0]],
        lambda: x.__setitem__(at, 0),
        lambda: nbt.take(x, at),
        lambda: nbt.take_along_axis(x, at, axis=0),
        lambda: nbt.one_hot(at, 3),
        lambda: nbt.segment_sum(x[:1], at, 3),
        lambda: nn.cross_entropy(x[None], at),
        lambda: nn.nll_loss(x[None], at),
        lambda: nn.Embedding(3, 2).to(gpu)(at),
    ):
        with pytest.raises(IndexError, match=str(index)):
            use()
    assert x.tolist() == [10, 20, 30]


@pytest.mark.parametrize("recording", [False, True])
def test_the_last_of_repeated_writes_wins(gpu, recording):
    def write(x, values, rows, columns):
        with nbt.record() if recording else nbt.pause():
            y, z = x.copy(), x.copy()
            y[rows] = values
            z[rows[:, None], columns] = values
        return y, z

    rows, values = np.arange(5000) % 3, np.arange(20_000.0).reshape(-1, 4)
    assert_as_on_cpu(gpu, write, np.zeros((5, 4)), values, rows, np.array([0, 1, 0, -3]))


def test_an_integer_to_a_negative_power_raises(gpu):
    x = nbt.tensor([2, -1], device=gpu)
    for power in (lambda: x**-1, lambda: 2**x, lambda: x**x):
        with pytest.raises(ValueError, match="negative integer powers"):
            power()
    assert (x**2).tolist() == [4, 1]


def test_a_write_may_overlap_its_value(gpu):
    def shift(x):
        x[1:] = x[:-1]
        return x

    assert_as_on_cpu(gpu, shift, np.arange(100_000.0))


@pytest.mark.parametrize("dtype", DTYPES)
def test_segments_of_any_dtype(gpu, dtype):
    x = (VALUES * 40).astype(int).astype(dtype) * (1 + 2j if dtype == "complex64" else True)
    functions = [nbt.segment_sum]
    functions += [nbt.segment_max, nbt.segment_min] * (x.dtype.kind in "buif")
    ids = np.array([2, 0, 2, 2, 0])
    assert_as_on_cpu(gpu, lambda x, ids: [f(x, ids, 4) for f in functions], x.astype(dtype), ids)


@pytest.mark.parametrize("row", range(3))
def test_nan_wins_in_a_segment(gpu, row):
    x = np.array([1, 2, 3, 4], "f")
    x[row] = np.nan
    extremes = lambda x, ids: (nbt.segment_max(x, ids, 3), nbt.segment_min(x, ids, 3))  # noqa: E731
    assert_as_on_cpu(gpu, extremes, x, np.array([0, 0, 0, 1]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floor_division_and_remainder_are_exact(gpu, dtype):
    x = np.array([1, 0.1, -0.1, 3, -7, 1e6 + 1, 0, -0.0, np.inf, -np.inf, np.nan], dtype)
    assert_as_on_cpu(gpu, divmod, x[:, None], x, tolerance=0)


@pytest.mark.parametrize("shape", [(2, 2), (3, 2, 2)])
def test_a_singular_matrix_raises_and_does_not_give_nan(gpu, shape):
    x = nbt.ones(shape, device=gpu)
    for function in (linalg.inv, linalg.cholesky, lambda x: linalg.solve(x, x)):
        with pytest.raises(np.linalg.LinAlgError, match="a matrix in shape"):
            function(x)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_erf_reaches_one(gpu, dtype):
    for device in (nbt.cpu(), gpu):
        x = nbt.tensor([4.5, 6, 100, np.inf], dtype, device=device) * (1.5 if "64" in dtype else 1)
        assert nbt.erf(x).tolist() == [1] * 4 and nbt.erf(-x).tolist() == [-1] * 4


FUNCTIONS = {
    "unique": lambda x: nbt.unique_all(x.round()),
    "nonzero": lambda x: nbt.nonzero(x > 0),
    "mask": lambda x: (x[x > 0], x[[True, False, True, False, False]], x[[0, 2], 1], x[1, 2]),
    "creation": lambda x: (
        nbt.full_like(x, 3),
        nbt.full((2, 4), x[0], device=x.device),
        nbt.full((2, 2), [1, 2], device=x.device),
        nbt.eye(3, device=x.device),
        nbt.arange(4, device=x.device),
        nbt.linspace(x[0, 0], x[0, 1], 4),
        nbt.tensor([x[0], x[1]]),
        nbt.tensor(x.T),
    ),
    "copies": lambda x: (copy.deepcopy(x), pickle.loads(pickle.dumps(x[::2])), x.T.reshape(-1)),
    "joining": lambda x: (nbt.pad(x, 1), nbt.tile(x, 2), nbt.roll(x, 1), nbt.repeat(x, 2, axis=0)),
    "padding": lambda x: [nbt.pad(x, 2, mode=mode) for mode in ("edge", "reflect", "wrap")],
    "triangles": lambda x: (nbt.tril(x), nbt.triu(x, k=1), nbt.diag(x[0]), nbt.diff(x)),
    "statistics": lambda x: (x.std(), x.var(0), nbt.median(x), nbt.clip(x, -1, 1), x.argmax()),
    "einsum": lambda x: (nbt.einsum("ij,kj->ik", x, x), nbt.einsum("ii", x[:4]), nbt.kron(x, x)),
    "linalg": lambda x: (linalg.norm(x), linalg.matrix_rank(x), linalg.matrix_power(x[:4], 0)),
    "lstsq": lambda x: linalg.lstsq(x, x[:, 0])[0],
    "jacobians": lambda x: (nbt.jacobian(nbt.tanh)(x[0]), nbt.hessian(lambda v: v.prod())(x[0])),
    "empty": lambda x: (x[:0].sum(0), x[:0] @ x.T, nbt.sort(x[:0]), x[[]]),
    "no axes": lambda x: (nbt.exp(x[0, 0]), x.sum() ** 2, nbt.where(True, x[0, 0], 1)),
    "half": lambda x: (nn.softmax(h := x.astype("float16")), nbt.erf(h), h.mean(), h @ h.T),
    "complex": lambda x: (nbt.exp(z := x * (1 + 1j)), abs(z), z.imag, nbt.conj(z) @ z.T),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_that_are_made_of_ops(gpu, name):
    assert_as_on_cpu(gpu, FUNCTIONS[name], VALUES)


def test_writes_through_views_while_recording(gpu):
    def fill(x):
        out = nbt.zeros_like(x)
        for row in range(1, len(x)):
            out[row] = out[row - 1] * x[row] + 1
        out.T[1:3] *= 2
        out[out > 2] = 0
        out[0] = [1, 2, 3, 4]
        return out * out

    assert_as_on_cpu(gpu, nbt.value_and_grad(fill), VALUES)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_uniform_numbers_are_the_cpus_bit_for_bit(gpu, dtype):
    def draw(x):
        place = {"device": x.device}
        few, many = (nbt.random.uniform(shape=n, dtype=dtype, **place) for n in (3, (70, 9)))
        return few, many, nn.dropout(x, training=True), nbt.random.randint(0, 99, (9,), **place)

    np.testing.assert_equal(run_on(gpu, draw, [VALUES]), run_on(nbt.cpu(), draw, [VALUES]))


def test_every_distribution_draws_what_it_does_on_the_cpu(gpu):
    def draw(x):
        random, place = nbt.random, {"device": x.device}
        return (
            random.normal(x, 2.0),
            random.normal(shape=(40,), **place),
            random.gumbel(shape=(40,), **place),
            random.gamma(abs(x)),
            random.beta(2.0, 3.0, (5,), **place),
            random.multivariate_normal(x[0], x.T @ x, (3,)),
            random.choice(x[0], 2, replace=False, p=nn.softmax(x[1])),
            random.bernoulli(nn.sigmoid(x)),
            random.exponential(shape=(40,), **place),
            random.categorical(x),
            random.choice(x[0], 3),
            random.permutation(x),
        )

    assert_as_on_cpu(gpu, draw, VALUES)
