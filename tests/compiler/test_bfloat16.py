"""precision="bfloat16": products round their operands, compiled and eagerly alike."""

import copy
import pickle
import sys

import numpy as np
import pytest
from compiled import HOST, MACHINES, assert_same, build, run_compiled

import nbtensor as nbt
from nbtensor import native, nn, optim
from nbtensor.compiler.ir import each_kernel
from nbtensor.compiler.passes import blocking
from nbtensor.compiler.precision import uses_bfloat16
from nbtensor.graph.precision import BFLOAT16, in_bfloat16, rounded

on_each_target = pytest.mark.parametrize("target", [*MACHINES, "threads"])


@pytest.fixture
def capable(monkeypatch):
    """On a processor without the instructions, the compiler's stand-in for them is tested."""
    if not HOST.has("avx512bf16"):
        for module in ("nbtensor.compiler.jit", "nbtensor.training.fitting"):
            monkeypatch.setitem(vars(sys.modules[module]), "uses_bfloat16", "bfloat16".__eq__)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def spoilt(rng, *shape):
    array = normal(rng, *shape)
    array.flat[rng.integers(0, array.size, 2)] = np.nan, np.inf
    return array


def packs(function, arrays, target):
    (schedule,) = build(function, arrays, target)[0].plan.schedules
    heads = [kernel.head for kernel in each_kernel(schedule.setup + schedule.body)]
    return any(head.is_product and head.operands[0].dtype == np.uint32 for head in heads)


@on_each_target
def test_rounding_is_to_the_nearest_with_ties_to_even(target):
    cases = {
        1 + 2**-8: 1,
        1 + 3 * 2**-8: 1 + 2**-6,
        -1 - 2**-8 - 2**-20: -1 - 2**-7,
        3.4e38: np.inf,
        -np.inf: -np.inf,
        1e-39: 0,
    }
    nans = np.array([0x7F800001, 0xFFFFFFFF], np.uint32).view(np.float32)
    given = np.concatenate([np.array(list(cases), np.float32), nans])[:, None]
    expected = np.array([*cases.values(), np.nan, np.nan], np.float32)[:, None]
    np.testing.assert_array_equal(rounded(given), expected)
    for depth, place in [(1, 0), (4, 0), (4, 3), (5, 4), (64, 9), (64, 41)]:  # any half of a lane
        a = np.zeros((len(given), depth), np.float32)
        a[:, place : place + 1] = given
        with in_bfloat16(True):
            found = run_compiled(nbt.matmul, [a, np.ones((depth, 1), np.float32)], target)[0]
        np.testing.assert_array_equal(found, expected)
    with in_bfloat16(True):  # whole vectors, which are rounded but not packed
        found = run_compiled(nbt.matmul, [np.tile(given, (8, 1)), np.ones((1, 1), "f")], target)[0]
    np.testing.assert_array_equal(found, np.tile(expected, (8, 1)))


@on_each_target
@pytest.mark.parametrize("in_blocks", [False, True])
def test_products_equal_eager_ones(monkeypatch, in_blocks, target):
    if in_blocks:
        settings = {"_LARGE": 0, "_LARGE_FOR_WIDE": 0, "_LONGEST_STRETCH": 7, "_FEWEST_ROWS": 2}
        for name, value in settings.items():
            monkeypatch.setattr(blocking, name, value)

    def products(a, b, c):
        flat = a.reshape(-1, a.shape[-1])
        return nn.relu(a @ b + c), flat.T @ c.reshape(len(flat), -1), a @ b[:, 0], b[0] @ b[1]

    rng = np.random.default_rng(in_blocks)
    for odd in (0, 1):
        m, k, n = rng.integers((33, 17, 33), (50, 30, 70))
        arrays = [spoilt(rng, *s) for s in [(2, m, 2 * k + odd), (2 * k + odd, n), (2, m, n)]]
        with in_bfloat16(True):
            assert_same(products, arrays, target)
    with in_bfloat16(True):
        assert packs(nbt.matmul, arrays[:2], target)


@pytest.mark.parametrize(
    ("seed", "target"), list(enumerate([*MACHINES, "threads"] * 2)), ids=lambda x: x
)
def test_convolutions_and_their_gradients_equal_eager_ones(seed, target):
    rng = np.random.default_rng(seed)
    groups, stride, dilation = rng.integers(1, 3, 3).tolist()
    batch, inputs, outputs, kernel = rng.integers((1, 2, 3, 1), (6, 12, 12, 6)).tolist()
    settings = {"stride": stride, "dilation": dilation, "groups": groups, "padding": kernel // 2}
    x = spoilt(rng, batch, groups * inputs, 12, 9 + seed)
    weight = normal(rng, groups * outputs, inputs, kernel, kernel)
    head = normal(rng, *nn.conv2d(x, weight, **settings).shape)

    def passes(x, weight, head):
        grads = nbt.grad(lambda *xs: (nn.conv2d(*xs, **settings) * head).sum(), (0, 1))(x, weight)
        return nn.conv2d(x, weight, **settings), *grads

    with in_bfloat16(True):
        assert_same(passes, [x, weight, head], target)


@pytest.mark.parametrize("target", MACHINES)
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (1, 1)])
def test_large_convolutions_equal_eager_ones(kernel, stride, target):
    rng = np.random.default_rng(kernel)
    arrays = [spoilt(rng, 6, 16, 32, 32), normal(rng, 32, 16, kernel, kernel)]
    arrays.append(spoilt(rng, 6, 32, 32 // stride, 32 // stride))

    def passes(x, weight, head):
        def convolved(x, weight):
            return nn.conv2d(x, weight, stride=stride, padding=kernel // 2)

        grads = nbt.grad(lambda *xs: (convolved(*xs) * head).sum(), (0, 1))(x, weight)
        return convolved(x, weight), *grads

    with in_bfloat16(True):
        assert_same(passes, arrays, target)


def test_a_loop_packs_its_carry_at_every_turn():
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-1, 2, s).astype(np.float32) for s in [(3, 8), (4, 3, 8), (8, 8)]]

    def loop(first, rows, weight):
        return nbt.scan(lambda h, x: ((h @ weight + x @ weight) % 7 + 300, h), first, rows)

    with in_bfloat16(True):
        assert_same(loop, arrays, tolerance=0)


def test_jit_rounds_the_operands_of_the_product_and_of_its_gradient(capable):
    rng = np.random.default_rng(0)
    a, b, head = normal(rng, 20, 30), normal(rng, 30, 10), normal(rng, 20, 10)
    product = pickle.loads(pickle.dumps(nbt.jit(nbt.matmul, precision="bfloat16", strict=True)))
    x = nbt.tensor(a)
    x.attach_grad()
    with nbt.record():
        y = product(x, nbt.tensor(b))
    y.backward(nbt.tensor(head))
    np.testing.assert_allclose(y.numpy(), rounded(a) @ rounded(b), atol=1e-5)
    np.testing.assert_allclose(x.grad.numpy(), rounded(head) @ rounded(b).T, atol=1e-5)
    assert not BFLOAT16.get()
    np.testing.assert_allclose(nbt.jit(nbt.matmul)(a, b), a @ b, atol=1e-5)
    wide = [nbt.tensor(x, dtype=np.float64) for x in (a, b)]
    np.testing.assert_allclose(product(*wide).numpy(), a.astype(np.float64) @ b, atol=1e-12)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_eager_fit_reproduces_the_compiled_one(capable, kind):
    nbt.random.seed(0)
    rng = np.random.default_rng(0)
    data = normal(rng, 8, 3, 6), normal(rng, 8, 2)
    first = nn.Sequential(kind(6, 8, batch_first=True), lambda y: y[0][:, -1], nn.Linear(8, 2))

    def trained(**options):
        model = copy.deepcopy(first)
        optimizer = optim.SGD(model.parameters(), 1.0)
        nbt.fit(model, data, loss=nn.mse_loss, optimizer=optimizer, shuffle=False, **options)
        return np.concatenate([weight.numpy().ravel() for weight in model.parameters()])

    compiled, eager = (trained(precision="bfloat16", compile=way) for way in (True, False))
    assert compiled.dtype == np.float32
    assert abs(compiled - eager).max() < 1e-6 < 1e-4 < abs(trained(compile=False) - eager).max()


def test_a_machine_that_cannot_says_so_and_computes_in_float32(monkeypatch, caplog):
    assert not uses_bfloat16("bfloat16", device=object())
    assert "not available on a GPU" in caplog.text
    monkeypatch.setattr(native, "host_machine", lambda: MACHINES.get("sse2", HOST))
    x = np.full((1, 4), 1 + 2**-10, np.float32)
    assert nbt.jit(nbt.matmul, precision="bfloat16")(x, np.eye(4, dtype=np.float32))[0, 0] > 1
    assert "computing in float32, not in bfloat16, as this processor" in caplog.text


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match=r"precision is 'float16'\. Choose 'float32' or"):
        nbt.jit(precision="float16")
