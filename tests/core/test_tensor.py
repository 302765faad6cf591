"""The rules of the core: dtypes, modes, `.grad`, shared buffers, freeing, and what a node knows."""

import asyncio
import inspect
import operator
import pickle
import pickletools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sharing import numpy_from_dlpack

import nbtensor as nbt
from nbtensor import nn, optim
from nbtensor.core.tensor import apply
from nbtensor.graph.errors import FailedCall
from nbtensor.graph.op import OPS
from nbtensor.graph.source import Sources, user_calls
from nbtensor.graph.walk import ancestry


def attached(value, dtype=None):
    x = nbt.tensor(value, dtype)
    x.attach_grad()
    return x


def modes():
    return nbt.is_recording(), nbt.is_training()


# Dtypes


@pytest.mark.parametrize(
    ("data", "dtype"),
    [(1.0, "float32"), ([1, 2.0], "float32"), ([1], "int64"), (True, "bool")]
    + [(np.ones(2, name), name) for name in ("float64", "float16", "uint8")],
)
def test_python_floats_become_float32_and_arrays_keep_their_dtype(data, dtype):
    assert nbt.tensor(data).dtype == dtype


@pytest.mark.parametrize("combine", [operator.add, operator.mul, operator.truediv, nbt.maximum])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    "other",
    [2, 2.5, True, [1.5, 2.5], np.float64(2), np.int64(2), np.ones(2), np.ones(2, "int64")]
    + [nbt.ones(2, name) for name in ("int64", "uint64", "bool", "float16")],
    ids=lambda other: f"{type(other).__name__}-{getattr(other, 'dtype', '')}",
)
def test_only_a_wider_float_tensor_widens_a_float_tensor(combine, dtype, other):
    x = attached([1.0, 2.0], dtype)
    with nbt.record():
        results = combine(x, other), combine(other, x), combine(x, nbt.ones((), "float64"))
    assert [y.dtype for y in results] == [dtype, dtype, "float64"]
    for y in results:
        y.backward()
        assert x.grad.dtype == dtype


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64"])
def test_whole_numbers_meet_floats_in_float32(dtype):
    x = nbt.ones(2, dtype)
    results = x * 0.5, 0.5 + x, x / x, x / 2, x * np.ones(2), x.mean(), nbt.exp(x)
    assert {y.dtype for y in results} == {nbt.float32}


def test_only_floats_have_gradients():
    with pytest.raises(nbt.DTypeError, match=r"int64.*2\.0, not 2"):
        attached([2])
    x = attached([1.5])
    with nbt.record():
        assert not any(y.requires_grad for y in (x > 0, x.astype("int32"), x.argmax()))
        assert x.astype("complex64").requires_grad


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide"])
@pytest.mark.parametrize("recording", [nbt.record(), nbt.record(keep=True), nbt.pause()])
@pytest.mark.parametrize("shape", [(), (3, 2), (5, 5)])
def test_the_fast_path_for_arithmetic_changes_nothing(name, recording, shape):
    sign = getattr(
        operator, {"subtract": "sub", "multiply": "mul", "divide": "truediv"}.get(name, name)
    )

    def facts(compute, make):
        x = attached(np.arange(1, 1 + np.prod(shape), dtype="float32").reshape(shape))
        with recording:
            y = compute(*make(x))
        if y.requires_grad:
            y.backward()
        nodes = [
            (
                n.op,
                n.shape,
                n.dtype,
                n.tracked,
                n.keep,
                repr(n.value),
                len(user_calls(n.calls or ())) > 0,
            )
            for n in ancestry([y._node()])
        ]
        return repr(y), y._data.flags.c_contiguous, repr(x.grad), nodes

    for make in (
        lambda x: (x, x),
        lambda x: (x, 0.1),
        lambda x: (3, x),
        lambda x: (x.T, x.T),
        lambda x: (x.detach(), x[None]),
    ):
        assert facts(sign, make) == facts(lambda *xs: apply(OPS[name], xs, {}), make)


# Modes


def test_recording_and_training_are_two_flags():
    assert modes() == (False, False)
    with nbt.record():
        assert modes() == (True, True)
        with nbt.pause():
            assert modes() == (False, True)
        with nbt.train_mode(False):
            assert modes() == (True, False)
        with nbt.record(train=False):
            assert modes() == (True, False)
        assert modes() == (True, True)
    with nbt.train_mode():
        assert modes() == (False, True)
    with pytest.raises(ZeroDivisionError), nbt.record():
        raise ZeroDivisionError
    assert modes() == (False, False)


def test_only_record_records():
    x = attached([1.0])
    with nbt.train_mode():
        outside = x * 2
    with nbt.record(), nbt.pause():
        paused = x * 2
    with nbt.record():
        unattached, detached = nbt.ones(1) * 2, (x * 2).detach()
    for y in (x, outside, paused, unattached, detached):
        with pytest.raises(nbt.GradientError, match=r"shape \(1,\) was not recorded.*nbt.record"):
            y.backward()


def test_a_mode_decorates_a_function():
    @nbt.record(train=False)
    def nested(depth):
        return nested(depth - 1) if depth else modes()

    assert (nested(2), modes()) == ((True, False), (False, False))
    with pytest.raises(TypeError, match=r"@nbt.record\(\)"):
        nbt.record(modes)


def test_grad_inherits_training_mode():
    slope = nbt.grad(lambda x: nn.dropout(x, 0.5))
    assert set(slope(nbt.ones(64)).tolist()) == {1}
    with nbt.train_mode():
        assert set(slope(nbt.ones(64)).tolist()) == {0, 2}


def test_a_pinned_module_ignores_the_flag():
    model, x = nn.Sequential(nn.Dropout(1.0)), nbt.ones(1)
    assert model.train()(x).item() == 0
    with nbt.record():
        assert (model.eval()(x).item(), model.train(None)(x).item()) == (1, 0)
    assert model(x).item() == 1


def test_each_thread_has_its_own_mode_and_scope():
    shared, barrier = nbt.record(), threading.Barrier(3, timeout=30)

    def work(name):
        x = attached(1.0)
        with shared if name != "idle" else nbt.pause(), nbt.scope(name):
            barrier.wait()
            y = x * 2
            barrier.wait()
        return y.requires_grad and y._node().scope.path, modes()

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(work, ["a", "b", "idle"]))
    assert found == [(path, (False, False)) for path in (("a",), ("b",), False)]


def test_each_task_has_its_own_mode():
    shared = nbt.record()

    async def work(switch, waits):
        with switch:
            for _ in range(waits):
                await asyncio.sleep(0)
            inside = modes()
        return inside, modes()

    async def main():
        return await asyncio.gather(work(shared, 1), work(nbt.pause(), 2), work(shared, 3))

    with ThreadPoolExecutor(1) as pool:  # this thread may have a loop running already
        found = pool.submit(asyncio.run, main()).result()
    assert found == [((on, on), (False, False)) for on in (True, False, True)]


def test_a_generator_that_leaves_its_block_late_disturbs_no_other():
    def steps():
        with nbt.record():
            yield

    with nbt.pause():
        abandoned = steps()
        next(abandoned)
    with nbt.train_mode():
        abandoned.close()
        assert modes() == (False, True)
    assert modes() == (False, False)


# .grad


def pass_back(x, factor, **options):
    with nbt.record():
        y = x * factor
    y.backward(**options)
    return x.grad.item()


def test_backward_overwrites_unless_told_to_accumulate():
    x = attached(1.0)
    assert x.grad is None
    assert pass_back(x, 2, accumulate=True) == 2
    earlier = x.grad
    assert (pass_back(x, 3, accumulate=True), pass_back(x, 7), earlier.item()) == (5, 7, 2)


def test_a_step_consumes_gradients():
    x, unused = attached(1.0), attached(1.0)
    optimizer = optim.SGD([x, unused], lr=1.0)
    pass_back(unused, 1)
    optimizer.step()
    pass_back(x, 2)
    optimizer.step()
    assert (x.item(), unused.item(), x.grad.item()) == (-1, 0, 2)
    with pytest.raises(nbt.GradientError, match="fresh"):
        optimizer.step()
    assert pass_back(x, 3, accumulate=True) == 3
    optimizer.zero_grad()
    assert x.grad is None


def test_gradients_share_no_memory():
    a, b, head = attached([[1.0, 2.0]] * 2), attached([[3.0, 4.0]] * 2), nbt.ones((2, 2))
    with nbt.record():
        y = a + b
    y.backward(head)
    a.grad.reshape(-1)[:] = 5
    assert [x.sum().item() for x in (a.grad, b.grad, head)] == [20, 4, 4]


def test_a_head_gradient_weighs_the_result_and_is_left_as_it_was():
    x, head = attached([1.0, 2.0]), nbt.tensor([10.0, 100.0])
    with nbt.record():
        y = x * x
        y[0] = 0
    with pytest.raises(nbt.ShapeError, match=r"\(3,\).*\(2,\)"):
        y.backward(np.ones(3))
    y.backward(head)
    assert (x.grad.tolist(), head.tolist()) == ([0, 400], [10, 100])


def test_backward_inside_record_leaves_plain_gradients():
    x = attached(3.0)
    with nbt.record():
        for _ in range(2):
            (x * x).backward(accumulate=True)
    assert (x.grad.item(), x.grad.requires_grad) == (12, False)


def test_attaching_to_a_detached_tensor_stops_the_gradient():
    x = attached(3.0)
    with nbt.record():
        h = (x * x).detach()
        h.attach_grad()
        y = h * x
    y.backward()
    assert (h.grad.item(), x.grad.item()) == (3, 9)


def test_an_attached_tensor_is_not_written_to_while_recording():
    x = attached([1.0, 2.0])
    with nbt.record(), pytest.raises(nbt.GradientError, match=r"x\.copy\(\)"):
        x[:1] *= 2
    assert x.tolist() == [1, 2]


# Buffers


def test_a_buffer_never_moves():
    array = np.zeros(3, np.float32)
    x, w = nbt.asarray(array), attached(2.0)
    with nbt.record():
        x[1:] = w
        x *= 3
    assert array.tolist() == [0, 6, 6]
    x.numpy()[:] = 1
    nbt.tensor(array)[:] = 1
    assert x.tolist() == [0, 6, 6]


def shared_by_asarray():
    array = np.array([2.0, 3.0], np.float32)
    return nbt.asarray(array), lambda: array


def shared_as_an_operand():
    array = np.array([2.0, 3.0], np.float32)
    return array, lambda: array


def shared_afterwards(export):
    x = nbt.tensor([2.0, 3.0])
    return x, lambda: export(x)


def shared_beforehand(export):
    x = nbt.tensor([2.0, 3.0])
    array = export(x)
    return x, lambda: array


@pytest.mark.parametrize(
    "share",
    [
        shared_by_asarray,
        shared_as_an_operand,
        lambda: shared_afterwards(numpy_from_dlpack),
        lambda: shared_beforehand(numpy_from_dlpack),
        lambda: shared_afterwards(lambda x: np.asarray(x[::-1], copy=False)),
        lambda: shared_beforehand(lambda x: np.asarray(x, copy=False)),
    ],
)
def test_a_write_from_outside_does_not_reach_the_gradient(share):
    (x, get_array), w = share(), attached([1.0, 1.0])
    with nbt.record():
        y = w * x
    nbt.asarray(get_array())[:] = 0
    y.backward()
    assert (x.tolist(), w.grad.tolist()) == ([0, 0], [2, 3])


# Freeing


def test_a_second_pass_needs_retain_graph():
    x, w = attached(2.0), attached(5.0)
    with nbt.record():
        h = x * x
        first, second = h * 3, h * w
    first.backward()
    for y in (first, second):
        with pytest.raises(nbt.GradientError, match="retain_graph=True"):
            y.backward()
    assert (x.grad.item(), w.grad) == (12, None)


def test_a_freed_graph_does_not_hinder_a_gradient_that_ends_before_it():
    x = attached(2.0)
    with nbt.record():
        h = x * x
    h.backward()
    assert nbt.grad(lambda v: v * h)(1.0).item() == 4
    assert nbt.grad(lambda v: v * v)(h).item() == 8


@pytest.mark.parametrize("keep", [False, True])
def test_backward_keeps_the_structure_and_what_is_tiny(keep):
    x = attached(2.0)
    with nbt.record(keep=keep):
        large = x * nbt.ones(17)
        tiny = large[:16] * 3
        y = tiny.sum()
    nodes = large._node(), tiny._node()
    y.backward()
    large[...] = tiny[...] = 0  # the graph's notes are of the values as they were
    gradients = y._node().gradients
    assert [n.op.name for n in ancestry([y._node()]) if n.inputs][-2:] == ["multiply", "sum"]
    assert_array_equal(nodes[1].value, np.full(16, 6))
    assert_array_equal(gradients[nodes[1].number], np.ones(16))
    assert gradients[x._node().number] == 48
    if keep:
        assert_array_equal(nodes[0].value, np.full(17, 2))
        assert_array_equal(gradients[nodes[0].number], [3] * 16 + [0])
    else:
        assert nodes[0].value is None and nodes[0].number not in gradients


@pytest.mark.parametrize(
    "release", [lambda h: None, nbt.Tensor.attach_grad, lambda h: np.asarray(h, copy=False)]
)
def test_a_node_never_changes_its_value(release):
    with nbt.record():
        h = attached([1.0, 2.0]) + 1
    node = h._node()
    release(h)
    h[[0]] = 0
    assert node.value.tolist() == [2, 3]


# What a node knows


def test_a_node_knows_its_scope_and_its_place_in_time():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), nbt.ones(2)
    with nbt.record():
        with nbt.scope("outer"):
            y = model(model(x))
        y = y + 1
    nodes = [node for node in ancestry([y._node()]) if node.inputs]
    paths = [node.scope and node.scope.path for node in nodes]
    assert paths == [("outer", "Sequential", "0"), ("outer", "Sequential", "1")] * 2 + [None]
    assert nodes[0].scope is not nodes[2].scope
    assert all(source.number < node.number for node in nodes for source in node.inputs)


@pytest.mark.parametrize(
    "operation", [lambda x: x + x, lambda x: 2 * x, lambda x: x[0], lambda x: nbt.sin(x).mean()]
)
def test_a_node_knows_the_users_calls_out_to_the_block(operation):
    x, made, line = attached([1.0]), [], inspect.currentframe().f_lineno
    with nbt.record():
        for _ in range(20):  # often enough for Python to specialise the calls, which moves them
            made += operation(x), operation(x), x - x
    first, direct = (user_calls(y._node().calls) for y in (made[0], made[2]))
    assert [call.line for call in first] == [operation.__code__.co_firstlineno, line + 3]
    assert [(call.file, call.line) for call in direct] == [(__file__, line + 3)]
    sources = Sources()
    places = [sources.places(y._node().calls) for y in made]
    assert places == places[:3] * 20
    assert places[0][:-1] == places[1][:-1] and places[0][-1] != places[1][-1]


def test_layers_in_a_sequential_know_the_users_calls_too():
    model, line = nn.Sequential(nn.Linear(1, 1), lambda x: x * x), inspect.currentframe().f_lineno
    with nbt.record():
        y = model(nbt.ones(1))
    nodes = y._node().inputs[0], y._node()
    found = [[call.line for call in user_calls(node.calls)] for node in nodes]
    assert found == [[line + 2], [line, line + 2]]


@pytest.mark.parametrize(
    ("kind", "name"), [(nbt.tensor, "nbtensor Tensor"), (nn.Parameter, "nbtensor.nn Parameter")]
)
def test_a_pickle_names_only_the_public_class(kind, name):
    x = kind([1.0, 2.0])
    named = {arg for op, arg, _ in pickletools.genops(pickle.dumps(x, 2)) if op.name == "GLOBAL"}
    assert {each for each in named if each.startswith("nbtensor")} == {name}
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        copy = pickle.loads(pickle.dumps(x, protocol))
        assert (type(copy), copy.tolist()) == (type(x), [1, 2])
        assert copy.requires_grad == x.requires_grad


@pytest.mark.parametrize(
    ("name", "fail"), [("matmul", lambda x: x @ nbt.ones(3)), ("reshape", lambda x: x.reshape(3))]
)
def test_an_error_carries_its_call_but_not_into_a_pickle(name, fail):
    with nbt.record(), nbt.scope("block"):
        x = attached([1.0, 2.0]) * 2
        with pytest.raises(nbt.ShapeError) as caught:
            fail(x)
        sent = pickle.loads(pickle.dumps(caught.value))
    (call,) = FailedCall.of(caught.value)
    assert (call.op.name, call.scope.path) == (name, ("block",)) and call.operands[0] is x
    assert FailedCall.of(sent) == [] and str(sent) == str(caught.value)
