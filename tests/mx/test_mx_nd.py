"""`nd` beyond the recorded cases: everyday idioms, the compiler, and the rest of nbtensor."""

import re
import sys
import threading

import numpy as np
import pytest
from mx_cases import FOLDER, encode, read_cases, same
from sharing import numpy_from_dlpack

import nbtensor as nbt
import nbtensor.mx as mx
from nbtensor.compiler import programs
from nbtensor.compiler.cache import LRU
from nbtensor.display.html import device_badge
from nbtensor.mx import Context, MXNetError, autograd, nd

GRADIENT_CASES = [case for case in read_cases(FOLDER / "cases_nd.jsonl") if case["area"] == "grad"]
NEED_VALUES = ("boolean_mask", "ROIPooling")  # the shape or the windows depend on the data


def values(x):
    return x.asnumpy().tolist()


def recorded_square():
    x = nd.array([1, 2])
    x.attach_grad()
    with autograd.record():
        return x, (x * x).sum()


def test_stacking_into_shared_memory():
    rows = [nd.ones(2) * n for n in range(3)]
    out = nd.empty((3, 2), ctx=Context("cpu_shared", 0))
    assert nd.stack(*rows, out=out) is out
    assert (values(out), str(out.context)) == ([[0, 0], [1, 1], [2, 2]], "cpu_shared(0)")


@pytest.mark.parametrize("kind", [list, tuple, iter, lambda rows: dict(enumerate(rows)).values()])
@pytest.mark.parametrize("row", [nd.array, np.array, nbt.tensor])
def test_an_array_of_any_iterable_of_arrays(kind, row):
    made = nd.array(kind([row([1, 2]), row([3, 4])]))
    assert (values(made), made.dtype) == ([[1, 2], [3, 4]], np.float32)


def test_sampling_a_character_rnn():
    successor, text = nd.array(np.roll(np.eye(3), 1, 1)), [0]
    for _ in range(4):
        scores = nd.dot(nd.one_hot(nd.array([text[-1]]), 3), successor)
        text.append(int(scores.argmax(axis=1).asscalar()))
    assert text == [0, 1, 2, 0, 1]


def test_a_gated_graph_convolution():
    rng = np.random.default_rng(0)
    x, links = rng.normal(size=(2, 4, 3, 5)), rng.normal(size=(3, 3))
    a, b = nd.split(nd.array(x), 2, axis=1)
    nodes_first = (a * nd.sigmoid(b)).transpose((2, 0, 1, 3))
    out = nd.dot(nd.array(links), nodes_first.reshape(3, -1)).reshape(nodes_first.shape)
    wanted = np.einsum("mn,bcnt->mbct", links, x[:, :2] / (1 + np.exp(-x[:, 2:])))
    np.testing.assert_allclose(out.asnumpy(), wanted, atol=1e-5)


@pytest.mark.filterwarnings("error")
def test_nan_and_infinity_come_without_warnings():
    x = nd.array([0, -1])
    assert str(values(nd.concat(1 / x, nd.log(x), x**0.5, dim=0))) == (
        "[inf, -1.0, -inf, nan, 0.0, nan]"
    )


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: nd.dot(nd.ones((2, 3)), nd.ones((2, 3))), MXNetError, r"\(2, 3\) and \(2, 3\)"),
        (lambda: nd.ones(2) + nd.ones(3), MXNetError, "do not broadcast"),
        (lambda: nd.ones(2) * nd.ones(2, dtype="int32"), MXNetError, "astype"),
        (lambda: nd.concat([nd.ones(1)] * 2, dim=0), AssertionError, "unpack a list"),
        (lambda: nd.softmax(nd.ones((2, 2)), 1), MXNetError, "axis=1"),
        (lambda: nd.zeros(2, ctx=[mx.cpu()]), MXNetError, "one context"),
        (lambda: nd.zeros(2, stype="csr"), MXNetError, "dense"),
        (lambda: nd.reshape(nd.ones(4), (2, 3)), MXNetError, "holds 4"),
    ],
)
def test_errors_name_the_way_out(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def test_a_missing_gpu_is_explained_in_mxnets_names(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(MXNetError, match=r"on gpu\(0\).*needs CuPy.*, or use mx\.cpu\(\)\.$"):
        nd.zeros(1, mx.gpu())


@pytest.mark.parametrize(
    ("args", "settings"), [((3,), {}), ((0, 3), {"low": 1}), ((0, 3), {"size": 1}), ((1,) * 8, {})]
)
def test_a_sampler_refuses_arguments_that_do_not_fit(args, settings):
    with pytest.raises(TypeError, match=r"randint takes \(low, high, shape=None"):
        nd.random.randint(*args, **settings)


def test_the_default_context_belongs_to_a_thread():
    seen = []
    with mx.cpu(3):
        thread = threading.Thread(target=lambda: seen.append(nd.ones(1).context))
        thread.start()
        thread.join()
        assert (seen, nd.ones(1).context) == ([mx.cpu()], mx.cpu(3))


def test_a_second_derivative_through_a_function_is_refused():
    class Square(autograd.Function):
        def forward(self, x):
            self.save_for_backward(x)
            return x * x

        def backward(self, dy):
            return 2 * self.saved_tensors[0] * dy

    x, _ = recorded_square()
    with autograd.record():
        (slope,) = autograd.grad(Square()(x), x, create_graph=True)
    assert values(slope) == [2, 4]
    with pytest.raises(MXNetError, match="only once"):
        slope.backward()


def test_a_write_after_recording_does_not_change_the_gradient():
    x, y = recorded_square()
    x[:] = 100
    y.backward()
    assert values(x.grad) == [2, 4]


def test_attaching_again_after_recording_sends_the_gradient_to_the_new_buffer():
    x, y = recorded_square()
    old = x.grad
    x.attach_grad()
    y.backward()
    assert values(x.grad) == [2, 4] and values(old) == [0, 0]


@pytest.mark.parametrize(
    "case",
    [case for case in GRADIENT_CASES if not any(name in case["id"] for name in NEED_VALUES)],
    ids=lambda case: case["id"],
)
def test_operators_trace(case, monkeypatch):
    """As under `hybridize()`: the operator sees symbolic tensors, forward and backward."""
    # Replaying on NumPy is quicker than making native code, which has tests of its own.
    monkeypatch.setattr(programs.native, "is_available", lambda: False)
    monkeypatch.setattr(programs, "_programs", LRU(32))
    lines = case["code"].split("\n")
    scope = {"mx": mx, "nd": nd, "np": np, "autograd": autograd}
    exec("\n".join(lines[:4]), scope)
    names, expression = re.findall(r"\w+", lines[1].partition(" = xs")[0]), lines[5].strip()[4:]
    function = eval(f"lambda {', '.join(names)}: {expression}", scope)

    def of_tensors(*tensors):
        assert tensors[0]._data is None
        return function(*map(nd.NDArray._wrap, tensors))._tensor

    with autograd.record("False" not in lines[4]):
        y = nd.NDArray._wrap(nbt.jit(of_tensors)(*(x._tensor for x in scope["xs"])))
    y.backward(scope["wave"](*y.shape, k=9))
    assert same(case["expect"], encode([y, *(x.grad for x in scope["xs"])]))


def test_reshape_to_fewer_elements_cuts_off_the_rest():
    """As MXNet 1.9.1 does. It also overruns its buffer, so this is not among the recorded cases."""
    x = nd.arange(7)
    x.attach_grad()
    for shape in ((2, 3), (2, -1)):
        with autograd.record():
            y = nd.reshape(x, shape)
        y.backward()
        assert y.asnumpy().tolist() == [[0, 1, 2], [3, 4, 5]]
        assert x.grad.asnumpy().tolist() == [1, 1, 1, 1, 1, 1, 0]
    with pytest.raises(ValueError, match="7"):
        x.reshape(2, 3)


def test_views_write_through_while_tracing():
    @nbt.jit
    def fill(tensor):
        x = nd.NDArray._wrap(tensor) * 1
        x[1][:, 0] = 7
        x[0, 1:][:] = 5
        x[:, 0][:] = -1  # a copy
        return x._tensor

    assert fill(nbt.zeros((2, 2, 2))).tolist() == [[[0, 0], [5, 5]], [[7, 0], [7, 0]]]


def test_the_card_keeps_mxnets_text():
    x = nd.ones((2, 3), ctx=mx.cpu(1))
    bundle = x._repr_mimebundle_()
    assert bundle["text/plain"] == "\n[[1. 1. 1.]\n [1. 1. 1.]]\n<NDArray 2x3 @cpu(1)>"
    assert "NDArray" in bundle["text/html"] and "cpu(1)" in bundle["text/html"]
    assert device_badge("cpu(1)") == device_badge("cpu").replace(">cpu<", ">cpu(1)<")


def test_the_inspector_takes_arrays():
    assert nbt.show(nd.ones((2, 3)), nd.zeros((2, 3)), names="row column").names == (
        "row",
        "column",
    )


def test_the_graph_has_the_names_of_the_arrays():
    weights, total = recorded_square()
    assert "weights" in nbt.show_graph(total).dot()
    state = nd.zeros(2)

    def step(x):
        with autograd.pause():
            state[:] = 1
        return nd.tanh(x * weights)

    assert "tanh" in nbt.show_graph(step, nd.ones(2)).dot()
    assert values(state) == [0, 0]


def test_arrays_move_on_to_safetensors(tmp_path):
    nbt.save(nd.load(FOLDER / "files" / "mlp.params"), tmp_path / "mlp.safetensors")
    assert nbt.load(tmp_path / "mlp.safetensors")["0.weight"].shape == (5, 4)


def test_functions_of_nbtensor_keep_the_gradient():
    x, _ = recorded_square()
    with nbt.record():
        y = nbt.square(x).sum() + nbt.tensor([x, x]).sum()
    y.backward()
    assert values(x.grad) == [4, 6]
    assert nbt.tensor(nd.ones(1, dtype="int32")).dtype == nbt.int32


def test_memory_is_shared_through_dlpack():
    x = nd.zeros(2)
    nd.from_dlpack(x.to_dlpack_for_write())[0] = 1
    numpy_from_dlpack(x)[1] = 2
    assert values(x) == [1, 2]


def test_a_loss_can_be_logged():
    with nbt.live() as plot:
        plot.log(loss=recorded_square()[1])
    assert list(plot.history["loss"]) == [5]


def test_gradients_never_share_memory():
    x, y = nd.ones((100, 64)), nd.ones((100, 64))
    x.attach_grad()
    y.attach_grad()
    with autograd.record():
        z = nd.relu(x + y - nd.arange(64))
    z.backward()
    x.grad[:] = 7
    assert values(z[0, :3]) == [2, 1, 0] and values(y.grad.sum(0)[:3]) == [100, 100, 0]
