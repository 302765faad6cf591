"""Finding a GPU, moving between devices, and showing what is on one."""

import re
import sys

import numpy as np
import pytest
from cupy_stand_in import cupy, genuine

import nbtensor as nbt
from nbtensor import DeviceError


def assert_refused(match):
    with pytest.raises(DeviceError, match=match):
        nbt.gpu()
    assert nbt.gpus() == []


def test_without_cupy_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert_refused(r"CuPy, which is not installed.*nbtensor\[cuda12\].*nbtensor\[cuda13\]")


@pytest.mark.parametrize(
    ("status", "advice"),
    [
        (35, "no working NVIDIA driver"),
        (100, "finds no GPU.*CUDA_VISIBLE"),
    ],
)
def test_the_error_tells_no_driver_from_no_gpu(stand_in, monkeypatch, status, advice):
    def fail():
        error = RuntimeError("cudaError")
        error.status = status  # as on CuPy's CUDARuntimeError
        raise error

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", fail)
    assert_refused(advice)


def test_the_real_cupy_without_a_driver_is_told_from_no_cupy():
    if not genuine.MODULES or nbt.gpus():
        pytest.skip("This needs CuPy and no GPU.")
    assert_refused("CuPy is installed.*cudaError")


def test_a_gpu_that_is_not_there(gpu):
    count = gpu.index + 1
    for index in (count, -1):
        with pytest.raises(DeviceError, match=rf"no gpu\({index}\): found {count}"):
            nbt.gpu(index)
    with pytest.raises(DeviceError, match="whole number"):
        nbt.gpu(0.5)


def test_devices_never_mix_silently(gpu):
    x = nbt.ones(3, device=gpu)
    others = [nbt.ones(3, device=d) for d in (nbt.cpu(), *nbt.gpus()[:-1])] + [np.ones(3)]
    for other in others:
        for mix in (nbt.add, nbt.matmul, lambda a, b: b * a, lambda a, b: a.__setitem__(..., b)):
            with pytest.raises(DeviceError, match=rf"gpu\({gpu.index}\)"):
                mix(x, other)
    with pytest.raises(DeviceError, match=r"x\.numpy\(\)"):
        np.asarray(x)


def test_gradients_flow_back_across_devices(gpu):
    x = nbt.tensor([[1.0, 2.0], [3.0, 4.0]])
    x.attach_grad()
    with nbt.record():
        near = x.to(nbt.gpu(0)) * 2
        far = near.T[::-1].to(gpu) ** 2 + near.to(gpu)
        y = far.sum().to(nbt.cpu()) + near[0].sum().to(nbt.cpu()) + x.sum()
    y.backward()
    assert x.grad.device is nbt.cpu() and x.grad.tolist() == [[13, 21], [27, 35]]


def test_a_cupy_array_is_shared_and_keeps_its_device(gpu):
    xp = sys.modules["cupy"]
    with xp.cuda.Device(gpu.index):
        array = xp.arange(4, dtype="float32")
    shared, copied = nbt.asarray(array), nbt.tensor(array)
    shared += 1
    assert array.get().tolist() == [1, 2, 3, 4] and copied.tolist() == [0, 1, 2, 3]
    wide = nbt.tensor(array, "float64")
    assert {shared.device, copied.device, wide.device, (wide * array).device} == {gpu}


def test_a_custom_function(gpu):
    class Cube(nbt.Function):
        def forward(self, x):
            return x * x * x

        def backward(self, g, out, x):
            return 3 * x * x * g

    x = nbt.tensor([1.0, 2.0], device=gpu)
    assert nbt.grad(lambda x: Cube()(x))(x).tolist() == [3, 12]


@pytest.mark.filterwarnings("error")  # a view that fails warns, and falls back to text
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (300, 400), (4, 3, 32, 32)])
@pytest.mark.parametrize("dtype", ["float32", "int64", "bool"])
def test_a_tensor_prints_and_shows_as_on_the_cpu(gpu, shape, dtype):
    pytest.importorskip("PIL")
    here = nbt.tensor(np.random.default_rng(0).normal(size=shape) * 5, dtype)
    there = here.to(gpu)
    assert str(there) == str(here).replace("cpu", str(gpu))
    card, plain = there._repr_mimebundle_(), here._repr_mimebundle_()
    assert card["text/plain"] == plain["text/plain"].replace("cpu", str(gpu))
    assert str(gpu) in card["text/html"]


def test_printing_fetches_only_what_it_shows(gpu):
    huge = nbt.broadcast_to(nbt.ones((), device=gpu), (500_000, 500_000))
    assert str(huge).startswith("[[1. 1. 1. ... 1. 1. 1.]")


@pytest.mark.filterwarnings("error")
def test_a_graph_on_a_gpu_is_drawn_with_its_values(gpu):
    pytest.importorskip("pygraphviz")

    def numbers_in(svg):
        return set(
            re.findall(r"[\d.]+", re.sub(r"(?s)<style.*?</style>|<[^>]*>|gpu\(\d+\)", " ", svg))
        )

    def drawn(device):
        x = nbt.tensor([2.0], device=device)
        x.attach_grad()
        with nbt.record():
            y = 5 * x[0] ** 4 + 9
        y.backward()
        return nbt.show_graph(y).svg()

    assert numbers_in(drawn(gpu)) == numbers_in(drawn(nbt.cpu())) >= {"89", "160"}


@pytest.mark.filterwarnings("error")
def test_a_model_on_a_gpu_is_drawn(gpu):
    pytest.importorskip("pygraphviz")
    model = nbt.nn.Sequential(nbt.nn.Linear(40, 20), nbt.nn.Tanh()).to(gpu)
    assert "Linear" in nbt.show_graph(model, nbt.ones((3, 40), device=gpu)).svg()


@pytest.mark.parametrize("start", [-1.0, 0.0, np.inf])
def test_a_nan_is_traced_to_its_op_as_on_the_cpu(gpu, start):
    def fault(device):
        x = nbt.tensor([start, 4.0] * 20, device=device)
        x.attach_grad()
        with nbt.record(), np.errstate(all="ignore"):
            y = nbt.where(x > 0, nbt.sqrt(x * 2), 0).sum()
        y.backward()
        return nbt.find_nan(y)

    found, expected = fault(gpu), fault(nbt.cpu())
    assert (found.headline, found.example) == (expected.headline, expected.example)


def test_work_on_the_cpu_never_calls_cuda(stand_in, monkeypatch):
    nbt.gpu(1)
    monkeypatch.setitem(sys.modules, "cupy", None)  # as after unpickling a device with no CuPy
    assert nbt.grad(lambda x: x * x)(nbt.tensor(3.0)).item() == 6


def test_work_on_the_second_gpu_leaves_the_first_alone(stand_in, monkeypatch):
    monkeypatch.setattr(stand_in, "contexts", set())
    x = nbt.tensor([1.0, 2.0], device=nbt.gpu(1))
    assert nbt.grad(lambda x: (x[::-1].copy() * x).sum())(x).tolist() == [4, 2]
    x._repr_mimebundle_()
    assert stand_in.contexts == {1}
    stand_in.current = 0


def test_only_a_tensor_on_a_gpu_has_the_cuda_array_interface(gpu):
    x = nbt.arange(6.0, device=gpu).reshape(2, 3)
    interface = x.T.__cuda_array_interface__
    assert (interface["data"][0], interface["strides"]) == (x._data.data.ptr, (4, 12))
    assert x._storage.shared and not hasattr(nbt.ones(2), "__cuda_array_interface__")


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", ["hardware"], indirect=True)
def test_memory_is_shared_with_cupy_and_pytorch(gpu):
    xp, torch = sys.modules["cupy"], pytest.importorskip("torch")
    x = nbt.arange(4.0, device=gpu)
    with xp.cuda.Device(gpu.index):
        xp.asarray(x)[0] = 7
        xp.from_dlpack(x)[1] = 8
    torch.from_dlpack(x)[2] = 9
    torch.from_dlpack(x.__dlpack__(copy=True))[3] = -1
    backwards = torch.from_dlpack(x[::-1])
    assert backwards.device.index == gpu.index and backwards.tolist() == [3, 9, 8, 7]
    nbt.from_dlpack(backwards)[0] = 0
    nbt.asarray(backwards)[1] = 1
    assert backwards.tolist() == [0, 1, 8, 7]
    assert np.from_dlpack(x, device="cpu").tolist() == [7, 8, 9, 3]
