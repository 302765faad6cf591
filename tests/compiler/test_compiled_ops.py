"""Every op, compiled, against the same op run eagerly."""

import math
import operator

import numpy as np
import pytest
from compiled import assert_same, build, on_each_back_end, on_each_machine, run_compiled
from compiled_cases import INTEGERS, SPECIAL, with_gradients
from op_cases import all_cases

import nbtensor as nbt
from nbtensor import native, nn
from nbtensor.capture.guards.guard import Guard
from nbtensor.compiler.backends.llvm.elementwise import has_op
from nbtensor.compiler.backends.llvm.module import LlvmModule
from nbtensor.compiler.loop import CompiledLoop, TracedLoop
from nbtensor.compiler.plan import make_plan
from nbtensor.graph.op import Spec

CASES = all_cases()


@pytest.mark.parametrize("case", CASES, ids=[c.op for c in CASES])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-10)])
def test_value_and_gradient(case, dtype, tolerance):
    arrays = case.draw(dtype)
    assert_same(with_gradients(case, arrays), arrays, tolerance=tolerance)


@on_each_machine
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_of_nan_infinity_and_denormals(target, dtype):
    names = "exp expm1 log log1p sqrt sin cos tanh erf abs sign isnan isfinite"
    functions = [getattr(nbt, name) for name in names.split()]
    functions += [nn.relu, nn.leaky_relu, nn.sigmoid, nn.softplus, operator.neg]
    functions += [lambda x, n=n: x**n for n in (0, 2, 3, -1, 2.5)]
    arrays = [np.array(SPECIAL, dtype)]
    assert_same(lambda x: [f(x) for f in functions], arrays, target, 2e-6, scaled=False)


@on_each_machine
def test_pairs_of_nan_infinity_and_denormals(target):
    names = "add sub mul truediv pow floordiv mod eq ne lt le gt ge"
    functions = [getattr(operator, name) for name in names.split()] + [nbt.maximum, nbt.minimum]
    x = np.array(SPECIAL, np.float32)
    assert_same(lambda a, b: [f(a, b) for f in functions], [x[:, None], x], target, 2e-6, False)


@on_each_machine
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_one_bad_value_spreads_exactly_as_far_as_in_eager(target, bad):
    x, w = np.ones((19, 21), np.float32), np.ones((21, 5), np.float32)
    x[18, 20] = bad

    def spread(x, w):
        folds = [f(x, axis) for f in (nbt.sum, nbt.max, nbt.min, nbt.argmax) for axis in (0, 1)]
        return [*folds, x @ w, x[:18] @ w, x[:, :20].sum(), x.T @ x, nn.softmax(x)]

    assert_same(spread, [x, w], target)


@on_each_machine
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_divide_as_in_numpy(target, dtype):
    info = np.iinfo(dtype)
    x = np.array([info.min, info.max, 0, 1, 2, 7, info.max - 6], dtype)
    x = np.concatenate([x, -x])
    names = "add sub mul floordiv mod lt ge and_ xor"
    functions = [getattr(operator, name) for name in names.split()] + [nbt.maximum]

    def everything(a, b):
        casts = [a.astype(other) for other in ("bool", "int16", "uint64", "float32", "float64")]
        folds = [a.max(), b.min(), b.sum(), a @ b[None], abs(b), nbt.sign(b)]
        return [f(a, b) for f in functions] + casts + folds

    assert_same(everything, [x[:, None], x], target)


@on_each_machine
@pytest.mark.parametrize(
    ("name", "exact", "ulps"),
    [
        ("exp", np.exp, 2),
        ("expm1", np.expm1, 4),
        ("log", np.log, 3),
        ("log1p", np.log1p, 5),
        ("sin", np.sin, 1),
        ("cos", np.cos, 1),
        ("tanh", np.tanh, 6),
        ("erf", np.vectorize(math.erf), 7),
    ],
)
def test_our_polynomials_over_the_whole_range(target, name, exact, ulps):
    everywhere = np.arange(0, 2**32, 16_411, dtype=np.uint32).view(np.float32)
    x = np.concatenate(
        [everywhere[np.isfinite(everywhere)], np.linspace(-110, 110, 100_001, dtype="f")]
    )
    result, _ = run_compiled(getattr(nbt, name), [x], target)
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64))
        rounded = expected.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    error = np.abs(result[finite] - expected[finite]) / np.spacing(np.abs(rounded[finite]))
    assert error.max() <= ulps
    if name in ("tanh", "erf"):
        assert np.abs(result).max() == 1 and (np.abs(result[np.abs(x) > 11]) == 1).all()


@on_each_back_end
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_random_numbers_are_the_same_bit_for_bit(target, dtype):
    def draw(x):
        u = nbt.random.uniform(shape=(37, 3), dtype=dtype)
        return u, u.T + 0, nn.dropout(x, 0.3, training=True), nbt.random.randint(0, 99, (5,))

    x = np.ones((3, 50), np.float32)
    compiled = run_compiled(draw, [x], target)
    for result, expected in zip(compiled, draw(nbt.tensor(x)), strict=False):
        np.testing.assert_array_equal(result, expected.numpy())


@on_each_back_end
@pytest.mark.parametrize("index", [4, -5, 2**40, -(2**63)])
def test_an_index_out_of_range_stops_the_step(target, index):
    def read_and_write(x, i):
        x[i] = x[i] + 1
        return x.sum()

    assert run_compiled(read_and_write, [np.ones((4, 3)), np.array([0, index])], target) is None
    assert_same(read_and_write, [np.ones((4, 3)), np.array([0, -4, 3])], target)


@on_each_back_end
@pytest.mark.parametrize("label", [-1, 3, 0.5, np.nan, np.inf, 1e30])
def test_a_wrong_label_stops_the_step(target, label):
    arrays = [np.ones((19, 3), np.float32), np.array([0] * 18 + [label])]
    assert run_compiled(nn.cross_entropy, arrays, target) is None


def test_dense_layers_need_no_help_from_numpy():
    def step(x, w, y):
        scores = nn.dropout(nbt.tanh(nn.linear(x, w)), 0.5, training=True)
        return nn.cross_entropy(nn.sigmoid(scores), y)

    arrays = [np.ones((7, 5), "f"), np.ones((3, 5), "f"), np.zeros(7, int)]
    program, _, _ = build(nbt.value_and_grad(step, 1), arrays)
    assert program.hosted == []


def test_an_op_with_no_native_code_runs_on_numpy_between_kernels():
    def middle(x):
        return nbt.topk(nbt.exp(x).T, 2)[0] * 2

    arrays = [np.random.default_rng(0).normal(size=(5, 3))]
    assert [statement.op for statement in build(middle, arrays)[0].hosted] == ["topk"]
    assert_same(middle, arrays)


def test_a_graph_far_deeper_than_the_stack():
    def deep(x):
        for _ in range(20_000):
            x = x + 1
        return x

    value, gradient, _ = run_compiled(nbt.value_and_grad(deep), [np.zeros(3, np.float32)])
    assert value.tolist() == [20_000] * 3 and gradient.tolist() == [1] * 3


def test_filling_rows_takes_one_buffer():
    def fill(x):
        out = nbt.zeros((200, 64))
        for row in range(1, 200):
            out[row] = out[row - 1] + x
        return out

    arrays = [np.ones(64, np.float32)]
    plan = build(fill, arrays)[0].plan
    whole_copies = [k for k in plan.schedules[0].body if k.dims == (200, 64)]
    assert len(whole_copies) == 2  # the zeros, and the output
    assert_same(fill, arrays)


def test_the_code_for_aarch64_compiles():
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = native.describe("aarch64-unknown-linux-gnu", "generic", "+neon")

    def step(x, w, y):
        return nn.cross_entropy(nn.dropout(nbt.tanh(nn.linear(x, w)), 0.5, training=True), y)

    arrays = [np.ones((70, 50), "f"), np.ones((3, 50), "f"), np.zeros(70, int)]
    spec = build(nbt.value_and_grad(step, 1), arrays)[1].spec
    text = LlvmModule(make_plan(spec, machine, has_op), machine).text
    with native.parsed(text, machine) as (module, target):
        assert "fmla" in target.emit_assembly(module)


@pytest.mark.parametrize(
    ("data", "rows", "error"),
    [
        (np.ones((5, 3), "f"), [[0, 5]], IndexError),
        (np.ones((5, 3), "f"), [[-1, 0]], IndexError),
        (np.ones((5, 3), "f"), np.zeros((1, 2), np.int32), IndexError),
        (np.ones((5, 3), "f"), [[0, 1, 2]], nbt.ShapeError),
        (np.ones((5, 2), "f"), [[0, 1]], nbt.ShapeError),
        (np.ones((5, 3)), [[0, 1]], nbt.ShapeError),
        (np.ones((3, 5), "f").T, [[0, 1]], nbt.ShapeError),
    ],
)
def test_native_code_gets_no_data_that_does_not_fit(data, rows, error):
    loop = CompiledLoop(lambda: TracedLoop(nbt.sum, [[Spec((2, 3), nbt.float32)]], Guard({})))
    with loop.running():
        assert loop.run(0, [np.ones((5, 3), "f")], np.array([[0, 4]]))[0].tolist() == [6]
        with pytest.raises(error):
            loop.run(0, [data], np.array(rows))
