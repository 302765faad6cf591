"""MXNet's GPU contexts."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import nbtensor.mx as mx
from nbtensor.graph.devices import is_gpu_array
from nbtensor.mx import MXNetError, autograd, nd

sys.path.append(str(Path(__file__).parents[1] / "mx"))
from mx_cases import FOLDER, check, read_cases

AREAS = ("arith", "autograd", "grad", "index", "ops", "reduce", "shape")
CASES = [
    case
    for name in ("cases.jsonl", "cases_nd.jsonl")
    for case in read_cases(FOLDER / name)
    if case["area"] in AREAS and not any(word in case["code"] for word in ("cpu", "str("))
]


@pytest.fixture
def ctx(gpu):
    return mx.gpu(gpu.index)


@pytest.mark.parametrize("area", AREAS)
def test_recorded_cases(ctx, area):
    with ctx:
        for case in CASES:
            if case["area"] == area:
                check(case, mx)


def test_an_array_lives_on_its_gpu(ctx):
    x = nd.arange(2, ctx=ctx) * 2
    assert is_gpu_array(x._tensor._data)
    assert str(x) == f"\n[0. 2.]\n<NDArray 2 @{ctx}>"
    assert str(ctx) in x._repr_mimebundle_()["text/html"]
    assert mx.context.num_gpus() == ctx.device_id + 1
    x.wait_to_read()
    nd.waitall()


def test_devices_do_not_mix(ctx):
    with pytest.raises(MXNetError, match="one operand is on gpu"):
        nd.ones(2, ctx) + nd.ones(2)
    with pytest.raises(MXNetError, match="There is no gpu"):
        nd.ones(2, mx.gpu(ctx.device_id + 1))


def test_writes_and_copies_cross_devices(ctx):
    x, y = nd.zeros((2, 2), ctx), nd.zeros((2, 2))
    x[0], x[1] = nd.array([1, 2]), np.array([3, 4])
    assert x[nd.array([1])].copyto(y[:1]).asnumpy().tolist() == [[3, 4]]
    assert pickle.loads(pickle.dumps(x)).context == ctx


def test_gradients_cross_devices(ctx):
    x = nd.array([1, 2])
    x.attach_grad("add")
    with autograd.record():
        heads = [x.as_in_context(ctx) ** 2, 10 * x]
    autograd.backward(heads, [nd.ones(2, ctx), None])
    assert (x.grad.asnumpy().tolist(), x.grad.context) == ([12, 14], mx.cpu())


@pytest.mark.parametrize("name", ["uniform", "normal", "poisson", "gamma", "exponential"])
def test_a_seed_gives_the_numbers_of_the_cpu(ctx, name):
    drawn = []
    for place in (mx.cpu(), ctx):
        mx.random.seed(1)
        drawn.append(getattr(nd.random, name)(shape=6, ctx=place))
    assert drawn[1].context == ctx
    np.testing.assert_allclose(drawn[1].asnumpy(), drawn[0].asnumpy(), atol=1e-5)


def test_a_file_remembers_the_gpu(ctx, tmp_path):
    nd.save(tmp_path / "a", [nd.ones(2, ctx), nd.ones(2)])
    assert [x.context for x in nd.load(tmp_path / "a")] == [ctx, mx.cpu()]
