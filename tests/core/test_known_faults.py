"""Kinds of fault that autograd libraries are known for, each with its right answer."""

import gc
import sys
import threading
import tracemalloc
import warnings
import weakref

import numpy as np
import pytest
from graph_runner import run_traced
from hypothesis import given
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from numpy.testing import assert_allclose, assert_array_equal

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.graph.subgraph import Subgraph
from nbtensor.graph.walk import ancestry


def attached(value, dtype=None):
    x = nbt.tensor(value, dtype)
    x.attach_grad()
    return x


def by_backward(function, *values):
    inputs = [attached(value) for value in values]
    with nbt.record(train=False):
        y = function(*inputs)
    y.backward()
    return [x.grad.numpy() for x in inputs]


def by_grad(function, *values):
    return [g.numpy() for g in nbt.grad(function, range(len(values)))(*values)]


def by_tracing(function, *values):
    inputs = [nbt.tensor(value) for value in values]
    return run_traced(lambda: nbt.grad(function, range(len(values)))(*inputs))


@pytest.fixture(params=[by_backward, by_grad, by_tracing])
def gradients(request):
    return request.param


@pytest.fixture
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


# Gradients


@given(mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3, max_dims=3))
def test_broadcasting_is_undone(shapes):
    a, b = (np.random.default_rng(0).uniform(1, 2, shape) for shape in shapes.input_shapes)
    for function in (lambda a, b: a * b, lambda a, b: nbt.where(a > 1.5, a / b, b**a)):
        assert nbt.gradcheck(function, a, b)
        assert [g.shape for g in by_backward(function, a, b)] == [a.shape, b.shape]


def test_a_column_times_a_row(gradients):
    a, b = gradients(lambda a, b: a * b, [[1.0], [2.0]], [10.0, 20.0, 30.0])
    assert (a.tolist(), b.tolist()) == ([[60], [60]], [3, 3, 3])


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[[2, 0, 2, 2]],
        lambda x: x[[-1, 0, 2, -1]],
        lambda x: x[None][:, np.array([[2, 0], [2, 2]])],
        lambda x: nbt.take(x, nbt.tensor([2, 0, 2, 2])),
        lambda x: nbt.take_along_axis(x, nbt.tensor([2, 0, 2, 2]), axis=0),
        lambda x: nn.embedding(nbt.tensor([2, 0, 2, 2]), x[:, None]),
        lambda x: x[2] + x[0] + x[2:].sum() + x[-1],
    ],
)
def test_repeated_reads_add_up(gradients, read):
    assert gradients(read, [5.0, 6.0, 7.0])[0].tolist() == [1, 0, 3]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (nbt.max, [0.5, 0, 0.5]),
        (lambda x: -nbt.min(-x), [0.5, 0, 0.5]),
        (lambda x: nbt.stack([x, x]).max(axis=(0, 1)), [0.5, 0, 0.5]),
        (lambda x: nbt.maximum(x, x), [1, 1, 1]),
        (lambda x: nbt.minimum(x, x), [1, 1, 1]),
        (lambda x: nbt.maximum(x, 4), [0.5, 0, 0.5]),
    ],
)
def test_ties_share_one_gradient(gradients, function, expected):
    assert gradients(function, [4.0, 1.0, 4.0])[0].tolist() == expected


@pytest.mark.parametrize("exponent", [int, float, lambda n: nbt.tensor(float(n))])
@pytest.mark.parametrize(
    ("power", "expected"), [(0, [1, 0, 0, 0]), (1, [0, 1, 0, 0]), (2, [0, 0, 2, 0])]
)
def test_powers_at_zero(no_warnings, exponent, power, expected):
    functions = [lambda x: x ** exponent(power)]
    for _ in range(3):
        functions.append(nbt.grad(functions[-1]))
    assert [f(nbt.tensor(0.0)).item() for f in functions] == expected


def test_zero_to_a_power_has_no_slope_in_the_power(gradients):
    assert gradients(lambda p: 0.0**p, [1.0, 2.0])[0].tolist() == [0, 0]


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize(
    "norm",
    [
        lambda x: nbt.linalg.norm(x),
        lambda x: nbt.linalg.vector_norm(x, ord=3),
        lambda x: nbt.linalg.matrix_norm(x[None]),
        lambda x: nbt.hypot(x[0], x[1]),
        lambda x: nbt.std(x),
    ],
)
def test_norms_at_zero(gradients, norm, power):
    assert gradients(lambda x: norm(x) ** power, [0.0, 0.0])[0].tolist() == [0, 0]


@pytest.mark.filterwarnings("ignore:invalid value")
def test_the_branch_not_taken_gives_nan_as_in_other_libraries(gradients):
    (found,) = gradients(lambda x: nbt.where(x > 0, nbt.sqrt(x), 0), [-1.0, 4.0])
    assert_array_equal(found, [np.nan, 0.25])


@pytest.mark.parametrize(("accumulate", "expected"), [(False, 6), (True, 12)])
def test_a_second_pass_finds_no_stale_gradients(accumulate, expected):
    x = attached(1.0)
    with nbt.record():
        y = 2 * (3 * x)
    for _ in range(2):
        y.backward(retain_graph=True, accumulate=accumulate)
    assert x.grad.item() == expected


def test_a_shared_weight_is_stepped_once():
    first, second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    first.weight = second.weight = w = nn.Parameter([[3.0]])
    model = nn.Sequential(first, second)
    assert len(model.parameters()) == 1
    with nbt.record():
        loss = model(nbt.ones(1))
    loss.backward()
    optim.SGD([*first.parameters(), *second.parameters()], lr=0.1).step()
    assert (w.grad.item(), w.item()) == (6, pytest.approx(2.4))


# Writes and views


def test_a_write_over_a_recorded_value(gradients):
    def function(x, v):
        h = x * 1
        h[0] = h[0] * v
        return h

    assert function(nbt.tensor([2.0, 3.0]), 5.0).tolist() == [10, 3]
    assert [g.tolist() for g in gradients(function, [2.0, 3.0], 5.0)] == [[5, 1], 2]


def test_every_slice_is_a_view():
    a = nbt.tensor([0.0, 1.0, 2.0, 3.0])
    b = a[1::2]
    a[:] = 7
    b[0] = 9
    assert (a.tolist(), b.tolist()) == ([7, 9, 7, 7], [9, 7])


# Overflow


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("far", [200, 1000, "largest"])
@pytest.mark.parametrize(
    ("name", "values", "slopes"),
    [
        ("sigmoid", lambda far: [0, 0.5, 1], [0, 0.25, 0]),
        ("tanh", lambda far: [-1, 0, 1], [0, 1, 0]),
        ("gelu", lambda far: [0, 0, far], [0, 0.5, 1]),
        ("silu", lambda far: [0, 0, far], [0, 0.5, 1]),
        ("softplus", lambda far: [0, np.log(2), far], [0, 0.5, 1]),
        ("elu", lambda far: [-1, 0, far], [0, 1, 1]),
    ],
)
def test_activations_far_from_zero(no_warnings, gradients, dtype, far, name, values, slopes):
    function = getattr(nn, name, None) or getattr(nbt, name)
    far = np.finfo(dtype).max if far == "largest" else far
    x = np.array([-far, 0, far], dtype)
    assert_allclose(function(nbt.tensor(x)).numpy(), values(far), 1e-3, 1e-30)
    assert_allclose(gradients(function, x)[0], slopes, 1e-3, 1e-30)
    assert np.isfinite(gradients(nbt.grad(function), x)[0]).all()


@pytest.mark.parametrize("top", [500.0, 2.0**100])
def test_softmax_of_large_scores(no_warnings, gradients, top):
    z = nbt.tensor([top, 0.0])
    assert nn.softmax(z).tolist() == [1, 0]
    assert nn.log_softmax(z).tolist() == [0, -top]
    assert nn.cross_entropy(z, 1).item() == top
    assert nn.binary_cross_entropy_with_logits(z[0], 0.0).item() == top
    for loss in (
        lambda z: nn.cross_entropy(z, 1),
        lambda z: nn.cross_entropy(z, [0.0, 1.0]),
        lambda z: nn.nll_loss(nn.log_softmax(z), 1),
    ):
        assert gradients(loss, z)[0].tolist() == [1, -1]


# Silent mistakes of shape and index


@pytest.mark.parametrize(
    "name", ["mse_loss", "l1_loss", "huber_loss", "binary_cross_entropy_with_logits"]
)
def test_a_loss_does_not_broadcast(name):
    with pytest.raises(nbt.ShapeError, match=r"\(2, 1\).*\(2,\)"):
        getattr(nn, name)(nbt.tensor([[1.0], [3.0]]), nbt.tensor([1.0, 3.0]))


@pytest.mark.parametrize("shape", [(4,), (2, 4), (2, 1, 4), (2, 3, 1, 4)])
def test_softmax_takes_the_last_axis_at_every_rank(shape):
    for softmax in (nn.softmax, nn.Softmax(), lambda x: nbt.exp(nn.log_softmax(x))):
        assert_allclose(softmax(nbt.zeros(shape)).numpy(), np.full(shape, 0.25), 1e-6)


@pytest.mark.parametrize("index", [3, 4, -4])
def test_an_index_out_of_range_never_wraps_round(index):
    x = nbt.tensor([10.0, 20.0, 30.0])
    for use in (
        lambda: x[index],
        lambda: x[[index]],
        lambda: x.__setitem__([index], 0),
        lambda: nn.cross_entropy(x, index),
        lambda: nn.embedding(nbt.tensor([index]), x[:, None]),
    ):
        with pytest.raises(IndexError, match=str(index)):
            use()


# Depth and memory


def on_a_small_stack(function):
    """So that recursion in C, such as in freeing a long chain, would crash."""
    # Python 3.13 counts on the usual stack: on a small one it crashes in freeing nested lists.
    size = 0 if sys.version_info[:2] == (3, 13) else 512 * 1024
    results, usual = [], threading.stack_size(size)
    try:
        thread = threading.Thread(target=lambda: results.append(function()))
        thread.start()
    finally:
        threading.stack_size(usual)
    thread.join()
    return results[0]


def add_ones(y):
    for _ in range(20_000):
        y = y + 1
    return y


def look_again(y):
    for _ in range(20_000):
        y = y[::-1]
    return y * 1


def write_again(x):
    y = x * 1
    for _ in range(2_000):
        y[:1] += 1
    return y


@pytest.mark.parametrize("deep", [add_ones, look_again, write_again])
def test_a_deep_graph_is_differentiated_and_freed(gradients, deep):
    assert on_a_small_stack(lambda: gradients(deep, [1.0, 2.0])[0].tolist()) == [1, 1]


def test_a_deep_graph_is_printed_walked_and_copied():
    x = attached(1.0)
    with nbt.record():
        y = add_ones(x)
    assert "20001" in repr(y)
    first = ancestry([y._node()])[0]
    assert len(Subgraph([first], [y._node()]).bind({}).nodes) == 40_001


@pytest.fixture
def megabytes():
    """Measures what is held, with no help from the garbage collector."""
    gc.disable()
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0] / 1e6
    tracemalloc.stop()
    gc.enable()


class Doubled(nbt.Function):
    def forward(self, x):
        self.ones = nbt.ones_like(x)
        return 2 * x

    def backward(self, g, out, x):
        return 2 * g * self.ones


def written_to(h):
    h[::2] = nbt.sin(h[1::2])
    return h


@pytest.mark.parametrize(
    "middle",
    [
        nbt.tanh,
        written_to,
        Doubled(),
        lambda h: h[::2] * h[1::2],
        lambda h: h * np.ones(h.shape),
        lambda h: h[np.arange(h.size)],
        lambda h: nbt.topk(h, h.size // 2)[0],
        lambda h: nn.dropout(h, 0.5),
    ],
)
def test_after_backward_a_loss_keeps_no_large_array(megabytes, middle):
    x = attached(2.0)
    with nbt.record():
        loss = (middle(x * nbt.ones(1_000_000)) ** 2).sum()
    assert megabytes() > 4
    loss.backward()
    assert megabytes() < 0.5


def test_a_value_that_no_rule_reads_is_not_kept(megabytes):
    x = attached(2.0)
    with nbt.record():
        loss = (((x + nbt.ones(1_000_000)) * 3) - 1).sum()
    assert megabytes() < 0.5
    loss.backward()
    assert x.grad.item() == 3e6


def test_a_graph_goes_with_its_last_tensor(megabytes):
    x = attached([1.0, 2.0])
    with nbt.record():
        y = nbt.tanh(x * x)[::-1].sum()
    y.backward()
    nodes = [weakref.ref(node) for node in ancestry([y._node()]) if node.inputs]
    del y
    assert [node() for node in nodes] == [None] * 4


@pytest.mark.parametrize("look", [lambda w: w, lambda w: w.T, lambda w: w[1:]])
def test_a_write_copies_a_weight_once_however_often_it_was_used(megabytes, look):
    x, w = attached(2.0), nbt.ones((500, 500))
    with nbt.record():
        y = sum((x * look(w)).sum() for _ in range(20))
    w[...] = 0
    assert megabytes() < 2.5
    y.backward()
    assert x.grad.item() == 20 * look(w).size


def test_a_broadcast_view_is_saved_at_the_size_of_its_buffer(megabytes):
    x, row = attached(2.0), nbt.asarray(np.ones(1000, np.float32))
    with nbt.record():
        y = (x * nbt.broadcast_to(row, (1000, 1000))).sum()
    assert megabytes() < 0.5
    y.backward()
    assert x.grad.item() == 1e6


def test_filling_rows_never_copies_the_whole(megabytes):
    w = attached(np.full(1000, 0.5, np.float32))
    with nbt.record():
        h = nbt.zeros((250, 1000))  # 1 MB
        for t in range(1, 250):
            h[t] = h[t - 1] * w + 1
    h.backward()
    assert tracemalloc.get_traced_memory()[1] < 6e6
    assert w.grad[0].item() == pytest.approx(4 * 249 - 12)


def test_memory_stays_flat_over_training(megabytes):
    model, data = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.1), nn.Tanh()), nbt.ones((8, 3))
    optimizer, held = optim.Adam(model.parameters()), []
    for step in range(700):
        with nbt.record():
            loss = nn.mse_loss(model(data[:4]), data[4:])
        loss.backward()
        optimizer.step()
        if step in (299, 699):  # the cache of random numbers is full after 256 draws
            garbage = gc.collect()  # which also empties Python's stock of spare objects
            held.append(megabytes())
    assert garbage == 0 and held[1] - held[0] < 0.004


# Python's and NumPy's numbers beside tensors


@pytest.mark.parametrize("join", ["concat", "stack", "hstack", "vstack"])
def test_joining_keeps_all_digits_of_python_floats(join):
    precise, plain = nbt.tensor([1.0, 2.0], nbt.float64), [0.1, 1e300]
    expected = getattr(np, join)([precise.numpy(), plain])
    assert getattr(nbt, join)([precise, plain]).tolist() == expected.tolist()
    assert getattr(nbt, join)([nbt.ones(2), [0.1, 0.2]]).dtype == nbt.float32


@pytest.mark.parametrize("number", [300, -1, 44])
def test_small_integers_can_be_compared_with_any_int(number):
    pixels = nbt.tensor([0, 44, 255], nbt.uint8)
    for name in ("isin", "searchsorted", "isclose"):
        expected = getattr(np, name)(pixels.numpy().astype(int), number)
        assert getattr(nbt, name)(pixels, number).tolist() == expected.tolist()


def test_linspace_rounds_integers_down():
    assert nbt.linspace(0, -3, 3, dtype=nbt.int64).tolist() == [0, -2, -3]
    assert nbt.linspace(nbt.tensor(0.0), -3, 3, dtype=nbt.int64).tolist() == [0, -2, -3]


def test_divmod_of_a_number_by_a_tensor():
    assert [x.tolist() for x in divmod(7, nbt.tensor([2, -2]))] == [[3, -4], [1, -1]]


def test_argnums_may_be_a_numpy_integer():
    assert nbt.grad(lambda a, b: a * b, argnums=np.int64(1))(2.0, 3.0).item() == 2
