"""Every op's ONNX rule gives in ONNX Runtime what the op gives here, or is refused by name."""

import numpy as np
import onnxruntime
import pytest
from onnx_runtime import runner
from op_cases import all_cases, as_tuple

import nbtensor as nbt
from nbtensor import nn
from nbtensor.graph.op import OPS
from nbtensor.ops import convolution, pooling

# Before 1.32 it compares large uint32 as if they were signed, and has faults in padded pooling.
RECENT = pytest.mark.skipif(
    np.lib.NumpyVersion(onnxruntime.__version__) < "1.32.0", reason="a fault of ONNX Runtime's"
)
COMPLEX = {"real", "imag", "conjugate", "eig", "fft", "ifft", "rfft", "irfft"}
DECOMPOSITIONS = {"cholesky", "qr", "eigh", "eigvalsh", "svd", "svdvals"}
REFUSED = {"inv", "solve", "pinv", "cofactors", "slogdet", "nextafter"} | COMPLEX | DECOMPOSITIONS
CASES = [case for case in all_cases() if case.op not in REFUSED and case.op != "uniform"]


def eager(function, arrays):
    with np.errstate(all="ignore"):
        return [y.numpy() for y in as_tuple(function(*map(nbt.tensor, arrays)))]


def assert_close(found, expected, tolerance=2e-5, atol=None):
    for a, b in zip(found, expected, strict=True):
        rtol = tolerance if b.dtype.kind == "f" else 0
        np.testing.assert_allclose(a, b, rtol, rtol if atol is None else atol, strict=True)


@pytest.fixture
def exported(tmp_path):
    def export(function, arrays, **free):
        example, path = tuple(map(nbt.tensor, arrays)), tmp_path / "op.onnx"
        nbt.export_onnx(lambda *x: function(*x), path, example, **(free or {"batch": False}))
        return runner(path)

    return export


@pytest.mark.parametrize(
    "case",
    [pytest.param(x, id=x.op, marks=[RECENT] * (x.op == "avg_pool2d")) for x in CASES],
)
def test_an_op_gives_the_same_in_onnx_runtime_and_comes_back_as_itself(case, exported, tmp_path):
    arrays = case.draw(np.float32)
    expected = eager(case.call, arrays)
    assert_close(exported(case.call, arrays)(*arrays), expected)
    graph = nbt.Graph.load(tmp_path / "op.onnx")
    assert OPS[case.op] in {node.op for node in graph._definition().nodes}
    feed = dict(zip(graph.placeholders, arrays, strict=True))
    found = nbt.Session(graph, compile=False).run(list(graph.outputs), feed)
    assert_close([y.numpy() for y in found], expected)


@pytest.mark.parametrize("op", sorted(REFUSED))
def test_an_op_that_onnx_lacks_is_refused_by_name_but_can_be_saved(op, tmp_path):
    case = next(case for case in all_cases() if case.op == op)
    arrays, path = case.draw(), tmp_path / "op.onnx"
    example = tuple(map(nbt.tensor, arrays))
    with pytest.raises(nbt.FileError, match=f"\n  {op}, at "):
        nbt.export_onnx(case.call, path, example, batch=False)
    assert not list(tmp_path.iterdir())
    graph = nbt.Graph.from_model(case.call, example, batch=False)
    with pytest.warns(UserWarning, match="other runtimes will not find 'output"):
        graph.save(path)
    feed = dict(zip(graph.placeholders, arrays, strict=True))
    found = nbt.Session(nbt.Graph.load(path), compile=False).run(list(graph.outputs), feed)
    assert_close([y.numpy() for y in found], eager(case.call, arrays), 1e-12)


EDGES = np.float32([0, -0.0, 1e-20, -1e-8, 1e-4, 0.1, -0.5, 1, -1, 2.5, -7, 80, 1e30, -1e30])
EDGES = np.append(EDGES, np.float32([np.inf, -np.inf]))


@pytest.mark.parametrize(
    "name", ["expm1", "log1p", "log2", "trunc", "round", "signbit", "isfinite"]
)
def test_a_function_that_is_pieced_together_holds_at_the_edges(name, exported):
    function, x = getattr(nbt, name), np.append(EDGES, np.float32(np.nan))
    assert_close(exported(function, [x])(x), eager(function, [x]), atol=0)


@pytest.mark.parametrize(
    "name", ["atan2", "hypot", "logaddexp", "copysign", "floor_divide", "remainder"]
)
def test_a_function_of_two_holds_at_the_edges(name, exported):
    function, pair = getattr(nbt, name), [EDGES[:, None], EDGES[None]]
    assert_close(exported(function, pair)(*pair), eager(function, pair), atol=1e-30)


@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int16", "int32", pytest.param("uint32", marks=RECENT), "int64"]
)
def test_whole_numbers_of_any_width_wrap_round_and_divide_by_zero(dtype, exported):
    def function(a, b):
        arithmetic = a + b, a * b, -a, a // b, a % b, abs(a), nbt.maximum(a, b), nn.relu(a)
        bits = a << b, a >> b, a ^ b, ~a, a < b, nbt.where(a > 2, a, b)
        return *arithmetic, *bits, a.max(0), a.argmin(0), nbt.sort(a, axis=0), nbt.isinf(a)

    pair = [np.array(x).astype(dtype) for x in ([[-100], [-7], [0], [3], [127]], [-3, 0, 2, 70])]
    assert_close(exported(function, pair)(*pair), eager(function, pair))


def test_booleans_add_compare_and_reduce(exported):
    def function(a, b):
        return a + b, a * b, a < b, nbt.where(a, a, b), a.any(), b.all(), a.argmax(), a.sum()

    pair = [np.array([False, True, True, False]), np.array([False, True, False, True])]
    assert_close(exported(function, pair)(*pair), eager(function, pair))


def test_float64_keeps_its_precision(exported):
    def function(x):
        return nn.gelu(x), nn.leaky_relu(x, 0.1), nn.layer_norm(x, (5,)), nbt.erf(x), nn.mish(x)

    x = np.random.default_rng(0).normal(size=(3, 5))
    assert_close(exported(function, [x])(x), eager(function, [x]), 1e-13)


def test_slices_of_every_kind(exported):
    ends = (None, -9, -2, 0, 3, 9)
    keys = [slice(a, b, step) for a in ends for b in ends for step in (1, -2)]

    def function(x):
        return *(x[:, key] for key in keys), x[None, -1, None, 2], x[:0].reshape(5, 0), x.sum(())

    x = np.arange(10, dtype=np.float32).reshape(2, 5)
    assert_close(exported(function, [x])(x), eager(function, [x]))


WIDE = {"kernel": (2, 2), "stride": (2, 1), "padding": ((2, 2), (0, 3)), "dilation": (3, 4)}
STRIDED = {"stride": (2, 3), "padding": ((1, 0), (1, 1)), "dilation": (1, 1), "groups": 1}
KERNEL = np.linspace(-1, 1, 36, dtype=np.float32).reshape(3, 2, 3, 2)


def written(x):
    y = x * 1
    y[1:, :, ::2] = x[:-1, :, ::2]
    y[:, [1, 0, 1]] = x[:, [0, 1, 1]] * 2
    return y


def gradient(function):
    return nbt.grad(lambda x: (function(x) ** 2).sum())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.reshape(x.shape[0] * x.shape[2], -1), x.reshape(-1), x[::2, :, ::-1], x[-1]),
        lambda x: (x / x.shape[0], x.var(0), nbt.zeros((x.shape[0] // 2, x.shape[2] + 1))),
        lambda x: (nbt.sort(x), nbt.cumsum(x, 0), nbt.cumprod(x, 2), nbt.triu(x), x.argmax()),
        lambda x: (nbt.arange(x.shape[0]), nbt.arange(x.shape[2], 1, -2, nbt.float32)),
        written,
        lambda x: (x[:, :, -x.shape[0] :].mean(2), x[: -(x.shape[0] // 2)].mean(0)),
        pytest.param(
            lambda x: (pooling.max_pool2d(x, **WIDE), pooling.avg_pool2d(x, **WIDE)), marks=RECENT
        ),
        gradient(lambda x: nn.max_pool2d(x, 2)),
        gradient(lambda x: nn.avg_pool2d(x, 3, 2, 1)),
        gradient(lambda x: convolution.conv2d(x, nbt.tensor(KERNEL), **STRIDED)),
        lambda x: gradient(lambda w: convolution.conv2d(x, w, **STRIDED))(nbt.tensor(KERNEL)),
    ],
)
def test_free_axes_stay_free(function, exported):
    rng = np.random.default_rng(0)
    example, *others = (rng.normal(size=(n, 2, n + 3, 2 * n)).astype(np.float32) for n in (2, 3, 4))
    run = exported(function, [example], shapes={"input0": ("n", 2, "height", "width")})
    for x in others:
        assert_close(run(x), eager(function, [x]), 1e-4)


def test_an_index_that_is_out_of_range_fails_there_too(exported):
    x = np.zeros((3, 4), np.float32)
    for function in (lambda x, i: x[i], lambda x, i: x[:, i]):
        run = exported(function, [x, np.array([0])])
        for index in (4, -5):
            with pytest.raises(Exception, match="out of data bounds"):
                run(x, np.array([index]))


def test_random_numbers_are_drawn_afresh_in_each_run(exported):
    def function(x):
        return nbt.random.uniform(0, 1, x.shape), x + nbt.random.normal(0, 2, x.shape)

    x = np.zeros(20_000, np.float32)
    run = exported(function, [x[:3]], batch=True)
    (uniform, normal), (again, _) = run(x), run(x)
    assert 0 <= uniform.min() < 0.01 and 0.99 < uniform.max() < 1 and (uniform != again).any()
    assert abs(normal.mean()) < 0.1 and abs(normal.std() - 2) < 0.1
