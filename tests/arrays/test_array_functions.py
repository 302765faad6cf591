"""What the op table's examples do not show: dtypes, edges, kinks and refusals."""

import math
import operator
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as nbt
from nbtensor.capture.tracing import Trace
from nbtensor.core.methods import Methods
from nbtensor.core.modes import Switch
from nbtensor.core.name_hints import signature_of
from nbtensor.core.tensor import symbol, symbolic

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize("module", [nbt, nbt.linalg, nbt.random])
def test_every_public_function_exists_and_says_what_it_does(module):
    values = [getattr(module, name) for name in module.__all__]
    assert [f.__name__ for f in values if callable(f) and not f.__doc__] == []


def test_rare_families_load_on_first_use():
    code = "import sys, nbtensor; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "nbtensor.core.tensor" in loaded
    assert not {"nbtensor.ops.linalg", "nbtensor.arrays.einsum", "numpy.ma"} & set(loaded)


FORWARDING = [name for name, f in vars(Methods).items() if f.__doc__ == f"See `nbt.{name}`."]


@pytest.mark.parametrize("name", FORWARDING)
def test_a_method_is_the_function_of_its_name(name, monkeypatch):
    function, x = getattr(nbt, name), nbt.ones(2)
    signature = signature_of(function)
    _, *theirs = signature.parameters.values()
    ours = signature_of(getattr(x, name)).parameters.values()
    assert [(p.name, p.kind, p.default) for p in ours] == [
        (p.name, p.kind, p.default) for p in theirs
    ]
    monkeypatch.setattr(f"{function.__module__}.{name}", signature.bind)
    positional = [p.name for p in theirs if p.kind is not p.KEYWORD_ONLY]
    keywords = {p.name: p.name for p in theirs if p.kind is p.KEYWORD_ONLY}
    first, *others = getattr(x, name)(*positional, **keywords).arguments.values()
    assert first is x and others == [p.name for p in theirs]


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (nbt.ones(1), np.ones(1), "float32"),
        (nbt.ones(1), nbt.ones(1, "float64"), "float64"),
        (nbt.ones(1, "float16"), nbt.ones(1, "int64"), "float16"),
        (nbt.ones(1, "int64"), 0.5, "float32"),
        (nbt.ones(1, "uint8"), nbt.ones(1, "int8"), "int16"),
        (nbt.ones(1, "int8"), 3, "int8"),
        (nbt.ones(1), 1j, "complex64"),
        (nbt.ones(1), np.ones(1, "complex128"), "complex64"),
        (nbt.ones(1, "float64"), nbt.tensor(1j), "complex128"),
        (nbt.ones(1, "int64"), 1j, "complex64"),
    ],
)
def test_one_rule_decides_every_dtype(a, b, expected):
    results = (a + b, b * a, nbt.dot(a, b), nbt.einsum("...,...", a, b), nbt.kron(b, a))
    assert {str(y.dtype) for y in results} == {str(nbt.result_type(a, b))} == {expected}


def test_integers_compare_with_numbers_beyond_their_range():
    pixels = nbt.tensor([0, 255], "uint8")
    assert (pixels < 256).all() and (pixels > -1).all() and not (pixels == 2**70).any()
    assert nbt.clip(pixels, -5, 300).tolist() == [0, 255]


def test_floor_division_of_infinities():
    found = nbt.tensor([INF, -2, 7]) // nbt.tensor([2, INF, -2])
    assert str(found.tolist()) == "[inf, -0.0, -4.0]"


def test_large_tensors_are_made_with_the_right_values():
    array = np.arange(90_000).reshape(300, 300).T
    assert_array_equal(nbt.tensor(array).numpy(), array, strict=True)
    assert (nbt.full(array.shape, 7).sum(), nbt.zeros(array.shape).any()) == (630_000, False)


def test_axes_can_come_in_an_array():
    assert nbt.ones((2, 3, 4)).transpose(np.argsort([1, 2, 0])).shape == (4, 2, 3)


def test_arange_counts_whole_numbers_exactly():
    assert nbt.arange(2**62, 2**62 + 5, 2).tolist() == [2**62, 2**62 + 2, 2**62 + 4]
    assert nbt.arange(5, -1, -2, "int8").tolist() == [5, 3, 1]
    with pytest.raises(OverflowError):
        nbt.arange(300, dtype="uint8")


@pytest.mark.parametrize(
    ("dtype", "error"), [("float16", 1e-3), ("float32", 4e-7), ("float64", 1e-15)]
)
def test_erf_is_accurate(dtype, error):
    x = np.concatenate([np.linspace(-7, 7, 4000), [0, 1e-3, INF, -INF, NAN]]).astype(dtype)
    assert_allclose(nbt.erf(nbt.tensor(x)).numpy(), [math.erf(v) for v in x], error)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("function", "x", "value", "gradient"),
    [
        (nbt.prod, [2, 0, 3], 0, [0, 6, 0]),
        (nbt.prod, [0, 0, 3], 0, [0, 0, 0]),
        (nbt.cumprod, [2, 0, 3], [2, 0, 0], [1, 8, 0]),
        (nbt.std, [4, 4], 0, [0, 0]),
        (nbt.logsumexp, [1024, -INF], 1024, [1, 0]),
        (nbt.logsumexp, [1e9, 1e9], 1e9, [0.5, 0.5]),
        (nbt.logsumexp, [-INF, -INF], -INF, [0, 0]),
        (lambda x: nbt.logaddexp(x, -INF), [-INF, 500], [-INF, 500], [0.5, 1]),
        (lambda x: nbt.clip(x, 0, 1), [-1, 0, 1, 2], [0, 0, 1, 1], [0, 1, 1, 0]),
        (lambda x: nbt.hypot(x, 0), [0, -2], [0, 2], [0, -1]),
        (nbt.erf, [-1e30, INF], [-1, 1], [0, 0]),
        (nbt.atan, [1e30], [math.pi / 2], [0]),
        (nbt.nan_to_num, [NAN, 2], [0, 2], [0, 1]),
        (nbt.median, [5, 1, INF], 5, [1, 0, 0]),
        (nbt.unique_values, [3, 1, 3], [1, 3], [1, 1, 0]),
        (lambda x: nbt.segment_max(x, [0, 0, 2]), [-1, -1, -5], [-1, 0, -5], [0.5, 0.5, 1]),
        (lambda x: nbt.linspace(x[0], x[1], 3), [1, 5], [1, 3, 5], [1.5, 1.5]),
        (lambda x: nbt.pad(nbt.ones(1), 1, constant_values=x[0]), [7], [7, 1, 7], [2]),
    ],
)
def test_values_and_gradients_at_the_edges(function, x, value, gradient):
    y, g = nbt.value_and_grad(function)(nbt.tensor(x, "float32"))
    assert_allclose(y.numpy(), value, 1e-6)
    assert_allclose(g.numpy(), gradient, 1e-6)


@pytest.mark.parametrize("shape", [(0,), (2, 0), (0, 3)])
@pytest.mark.parametrize("name", ["prod", "cumsum", "cumprod", "sort", "flip", "diff"])
def test_empty_tensors_have_values_and_gradients(name, shape):
    y, g = nbt.value_and_grad(lambda x: getattr(nbt, name)(x, axis=-1))(nbt.zeros(shape))
    assert_array_equal(
        y.numpy(), getattr(np, name)(np.zeros(shape, "float32"), axis=-1), strict=True
    )
    assert g.shape == shape


def test_half_precision_statistics_do_not_overflow():
    x = nbt.tensor([-200, 200] * 500, "float16")
    assert (x.std().item(), x.var().item(), x.std().dtype) == (200, 40_000, nbt.float16)
    assert nbt.segment_mean(abs(x), [0] * 1000).tolist() == [200]


def test_quantiles():
    array = np.random.default_rng(0).normal(size=(3, 4, 5))
    array[1, 2, 3] = NAN
    found = nbt.quantile(array, [0, 0.3, 1], (0, 2), keepdims=True)
    assert_allclose(found.numpy(), np.quantile(array, [0, 0.3, 1], (0, 2), keepdims=True))


def test_unique():
    found = nbt.unique_all([[3, 1], [3, 2]])
    assert [part.tolist() for part in found] == [[1, 2, 3], [1, 3, 0], [[2, 0], [2, 1]], [1, 1, 2]]


def test_isclose():
    a, b = np.meshgrid(*[np.array([0, 1e-9, 1, 1 + 1e-6, 2, INF, -INF, NAN])] * 2)
    assert_array_equal(nbt.isclose(nbt.tensor(a), b).numpy(), np.isclose(a, b))
    assert nbt.allclose(a, a, equal_nan=True) and not nbt.allclose(a, a)


@st.composite
def sums(draw):
    sizes = {letter: draw(st.integers(0, 3)) for letter in "abcD"}
    terms = draw(st.lists(st.text("abcD", max_size=3), min_size=1, max_size=4))
    stacks = [draw(st.sampled_from([(), (1,), (2,), (3, 1)])) for _ in terms]
    text = ",".join("..." * bool(stack) + term for term, stack in zip(terms, stacks, strict=True))
    if draw(st.booleans()):
        letters = draw(st.permutations(sorted(set("".join(terms)))))
        text += "->" + "".join(letters[: draw(st.integers(0, 4))]) + "..."
    return text, [(*stack, *map(sizes.get, t)) for t, stack in zip(terms, stacks, strict=True)]


@settings(max_examples=200)
@given(sums())
def test_einsum_is_numpys(example):
    text, shapes = example
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-4, 5, shape) for shape in shapes]
    found = nbt.einsum(text, *map(nbt.tensor, arrays))
    assert_array_equal(found.numpy(), np.einsum(text, *arrays), strict=True)


def test_einsum_multiplies_in_a_cheap_order():
    v = nbt.ones(100_000)  # from left to right, the first product would take 40 GB
    assert nbt.einsum("i,j,j->i", v, v, v)[0] == 100_000


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nbt.einsum("bi,bj->bij", x, x).sum(1),
        lambda x: nbt.pad(x, ((0, 0), (1, 1)))[:, 2:],
        lambda x: x / x.std(0) + x.var(0, ddof=1),
        lambda x: nbt.tile(x, 2)[:, :3] + nbt.roll(x, 1, 1) + nbt.split(x, 3, 1)[0],
        lambda x: nbt.take_along_axis(nbt.sort(x).cumsum(0), x.argsort()),
        lambda x: nbt.tril(x) * nbt.linalg.norm(x, axis=1, keepdims=True),
    ],
)
def test_a_free_batch_axis_stays_free(function):
    trace, shape = Trace(), (symbol("batch"), 3)
    with Switch(trace=trace):
        assert function(symbolic(trace.input(shape, nbt.float32))).shape == shape


@pytest.mark.parametrize(
    "function",
    [
        nbt.exp,
        lambda x, **out: nbt.matmul(x, x, **out),
        lambda x, **out: nbt.clip(x, 1, 2, **out),
        lambda x, **out: nbt.sum(x, 0, keepdims=True, **out),
        lambda x, **out: nbt.cumsum(x, 0, **out),
        lambda x, **out: nbt.concat([x, x], **out),
        lambda x, **out: np.multiply(x, x, **out),
    ],
)
def test_out_takes_the_result_and_its_gradient(function):
    x = nbt.tensor([[0.5, 1.5], [2.5, 1.2]])

    def through_out(x):
        out = nbt.zeros(function(x).shape)
        assert function(x, out=out) is out
        return out

    for found, expected in zip(
        *(nbt.value_and_grad(f)(x) for f in (through_out, function)), strict=True
    ):
        assert found.tolist() == expected.tolist()


X, Z = nbt.ones((2, 3)), nbt.tensor([1j, 2])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: Z.astype("float32"), nbt.DTypeError, "imaginary"),
        (lambda: nbt.tensor(np.array([1j]), "float32"), nbt.DTypeError, "imaginary"),
        (lambda: Z.max(), nbt.DTypeError, "no order"),
        (lambda: nbt.sort(Z), nbt.DTypeError, "no order"),
        (lambda: nbt.nn.softmax(Z), nbt.DTypeError, "no order"),
        (lambda: Z < 1, nbt.DTypeError, "complex64"),
        (lambda: nbt.erf(Z), nbt.DTypeError, "complex64"),
        (lambda: nbt.flip(X, 2), IndexError, "no axis 2"),
        (lambda: X << 1, nbt.DTypeError, "float32"),
        (lambda: X + np.ma.masked_less([1, 2, 3], 2), nbt.DTypeError, "mask"),
        (lambda: nbt.exp(X, out=nbt.ones(3)), nbt.ShapeError, r"\(2, 3\).*\(3,\)"),
        (lambda: nbt.exp(X, out=X.astype("int8")), nbt.DTypeError, "int8"),
        (lambda: nbt.reshape(X.T, 6, copy=False), ValueError, "must be copied"),
        (lambda: nbt.split(X, 2, 1), nbt.ShapeError, "array_split"),
        (lambda: nbt.split(X, 0), ValueError, "0 parts"),
        (lambda: nbt.pad(X, (1, 2, 3)), nbt.ShapeError, "2 such pairs"),
        (lambda: nbt.pad(X, -1), nbt.ShapeError, "negative"),
        (lambda: nbt.pad(X, 1, "mirror"), ValueError, "reflect"),
        (lambda: nbt.repeat(X, [1, 2], 1), nbt.ShapeError, "one for each"),
        (lambda: nbt.one_hot([0, 3], 3), nbt.LabelError, "number 3"),
        (lambda: nbt.one_hot([0.0]), nbt.DTypeError, "integers"),
        (lambda: nbt.segment_sum(X, [0, -1]), nbt.LabelError, "number -1"),
        (lambda: nbt.segment_sum(X, [0, 1, 1]), nbt.ShapeError, "one id for each row"),
        (lambda: nbt.take(X, [6]), IndexError, "6"),
        (lambda: nbt.take_along_axis(X, [0, 1]), nbt.ShapeError, "as many axes"),
        (lambda: nbt.cumulative_sum(X), nbt.ShapeError, "Name one"),
        (lambda: nbt.quantile(X, 50), ValueError, "0 to 1"),
        (lambda: nbt.tensordot(X, X, 1), nbt.ShapeError, "sizes must be equal"),
        (lambda: nbt.einsum("ij,jk", X, X), nbt.ShapeError, "named j"),
        (lambda: nbt.einsum("i", X), nbt.ShapeError, "one letter for each"),
        (lambda: nbt.einsum("ij->ik", X), ValueError, "letters of the operands"),
        (lambda: nbt.einsum("ij,jk", X), ValueError, "2 operands"),
        (lambda: nbt.finfo(nbt.int8), nbt.DTypeError, "iinfo"),
        (lambda: X.__array_namespace__(api_version="1999"), ValueError, "2025.12"),
    ],
)
def test_bad_input_is_explained(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_the_namespace_describes_itself():
    info = X.__array_namespace__().__array_namespace_info__()
    assert info.default_dtypes()["real floating"] == nbt.tensor(1.0).dtype
    assert info.default_dtypes()["complex floating"] == Z.dtype
    assert list(info.dtypes(kind=("bool", "real floating"))) == ["bool", "float32", "float64"]
    assert (nbt.finfo(Z).eps, nbt.iinfo(nbt.uint8).max) == (2**-23, 255)
    assert nbt.can_cast(nbt.uint8, nbt.int16) and not nbt.can_cast(nbt.int8, nbt.uint64)


@pytest.mark.parametrize("spread", [nbt.var, nbt.std])
@pytest.mark.parametrize("ddof", [3, 5, np.int64(3), np.int64(5), np.float32(5)])
def test_a_spread_with_no_degrees_of_freedom_is_nan(spread, ddof):
    assert math.isnan(spread([1.0, 2.0, 3.0], ddof=ddof))


def test_nan_to_num_replaces_each_element_once():
    values, numbers = np.array([INF, -INF, NAN, 1]), {"nan": 7, "posinf": -INF, "neginf": NAN}
    assert_array_equal(nbt.nan_to_num(values, **numbers).numpy(), [-INF, NAN, 7, 1])


@pytest.mark.parametrize(
    "change", [operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow,
               operator.ifloordiv, operator.imod],
)  # fmt: skip
def test_a_traced_python_float_is_never_changed_in_place(change):
    with Switch(trace=(trace := Trace())):
        rate = trace.setting("lr", lambda: 2.5)
        before = rate._node()
        assert change(rate, 2) is not rate
        assert rate._node() is before
