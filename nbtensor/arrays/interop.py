"""Handing a tensor's values out: to DLPack, `float`, NumPy, `copy`, `pickle` and `print`."""

import copyreg
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays.creation import asarray
from nbtensor.core.gradients import is_recorded, keep_gradient
from nbtensor.core.modes import MODE, is_building
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import CPU, Array, Device, array_module, as_device, gpu, move, using
from nbtensor.graph.errors import DeviceError
from nbtensor.graph.membership import MEMBERS, label

_HOST, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13  # DLPack's numbers for kinds of memory


def dlpack_device(x: Tensor) -> tuple[int, int]:
    """x.__dlpack_device__()"""
    return (_HOST, 0) if x.device is CPU else (_CUDA, x.device.index)


def to_dlpack(x: Tensor, copy: bool | None, **options: Any) -> Any:
    """x.__dlpack__()"""
    data = x._values("hands a tensor to another library")
    keep_gradient(x, "DLPack carries values alone. Pass x.detach(), or share it after recording.")
    if x.device is not CPU:
        return _gpu_to_dlpack(x, data, copy, options)
    if copy is None and any(stride < 0 for stride in data.strides):
        data = data.copy()  # PyTorch would abort the whole process, and JAX refuses
    elif not copy:
        x._storage.share()
    return data.__dlpack__(copy=copy, **options)


def _gpu_to_dlpack(x: Tensor, data: Array, copy: bool | None, options: dict[str, Any]) -> Any:
    """CuPy copies only on the way to the host."""
    with using(x.device):
        if options["dl_device"] not in (None, dlpack_device(x)):
            return data.__dlpack__(copy=copy, **options)
        if copy or (copy is None and any(stride < 0 for stride in data.strides)):
            data = data.copy()
        else:
            x._storage.share()
        return data.__dlpack__(**options)


def cuda_array_interface(x: Tensor) -> dict[str, Any]:
    """x.__cuda_array_interface__, by which Numba, CuPy and PyTorch share its memory."""
    if x.device is CPU or x._data is None:
        raise AttributeError("Only a tensor on a GPU has __cuda_array_interface__.")
    data = x._values("hands a tensor to another library")
    keep_gradient(x, "another library was handed its memory. Pass x.detach().")
    x._storage.share()
    with using(x.device):
        return data.__cuda_array_interface__


def from_dlpack(x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> Tensor:
    """A tensor on the memory of an array from NumPy, CuPy, PyTorch, JAX or the like.

    `copy=False` insists on sharing, and `copy=True` refuses to.
    """
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"from_dlpack: a {type(x).__name__} has no DLPack. Use nbt.asarray.")
    kind, index = x.__dlpack_device__()
    if kind in (_HOST, _PINNED):
        array = _on_host(x)
    elif device is not None and as_device(device) is CPU:
        return asarray(np.from_dlpack(x, device="cpu", copy=copy))
    elif kind in (_CUDA, _MANAGED):
        with using(source := gpu(index)):
            array = array_module(source).from_dlpack(x)
    else:
        raise BufferError(f"from_dlpack: cannot reach a device of {kind!r}. Pass device=nbt.cpu().")
    return asarray(array, device=device, copy=copy)


def _on_host(x: Any) -> NDArray[Any]:
    array = np.from_dlpack(x)
    if np.lib.NumpyVersion(np.__version__) < "2.2.5" and hasattr(x, "__array__"):
        # All that DLPack brings is read-only there, so ask for the same memory in NumPy's way.
        with suppress(TypeError):  # a library may refuse to convert unasked
            same = np.asarray(x)
            if (same.ctypes.data, same.strides) == (array.ctypes.data, array.strides):
                return same.view()
    return array


def to_number(x: Tensor) -> Any:
    """float(x), which `math.exp(x)` and `array[0] = x` call unseen."""
    number = x.item()
    keep_gradient(
        x,
        "it was turned into a Python number, as by float(), math.exp or a write to a NumPy array. "
        "Use nbtensor's functions, such as nbt.exp, or x.item() if no gradient is wanted.",
    )
    return number


def on_host(x: Tensor) -> NDArray[Any]:
    """The tensor's own array, for NumPy to read."""
    data = x._values("hands a tensor to NumPy")
    if x.device is not CPU:
        raise DeviceError(f"NumPy was handed a tensor on {x.device}. Fetch it with x.numpy().")
    return data


def to_numpy(x: Tensor, dtype: Any, copy: bool | None) -> NDArray[Any]:
    """np.asarray(x): a copy, unless `copy` is False."""
    data = on_host(x)
    keep_gradient(
        x,
        "it was handed to NumPy. Use nbtensor's function of that name or, if no gradient is "
        "wanted, x.numpy() or x.item().",
    )
    if copy is not False:
        return np.array(data, dtype)
    x._storage.share()
    return np.asarray(data.view(), dtype, copy=False)


def duplicate(x: Tensor) -> Tensor:
    """`copy.copy` and `copy.deepcopy`."""
    is_weight_for_graph = is_building() and x._data is not None
    if not is_weight_for_graph and is_recorded(x):
        if x._storage.attached and x._step is None:
            keep_gradient(
                x,
                "copy.copy and copy.deepcopy give it a .grad of its own. Use x.copy() to let the "
                "gradient flow back, or copy inside `with nbt.pause():` for one that learns apart.",
            )
        return x.copy()
    copy: Tensor = object.__new__(type(x))
    restore(copy, _state(x))
    return copy


def reduce(x: Tensor) -> tuple[Any, ...]:
    """A pickle names the tensor's class and nothing else of ours, so it outlasts any move."""
    return copyreg.__newobj__, (type(x),), _state(x)  # type: ignore[attr-defined]


def _state(x: Tensor) -> dict[str, Any]:
    """The values and the attachment, but not the history."""
    attached = x._storage.attached and x._step is None
    if not attached and x._data is not None:
        keep_gradient(x, "it was pickled. Pickle x.detach() if no gradient is wanted.")
    index = None if x.device is CPU else x.device.index
    return {"values": x.numpy(), "gpu": index, "attached": attached, "name": x._storage.name}


def restore(x: Tensor, state: dict[str, Any]) -> None:
    """Fill in a blank tensor."""
    device = CPU if state["gpu"] is None else gpu(state["gpu"])
    plain = asarray(state["values"], device=device, copy=True)
    x._storage, x._step, x._data = plain._storage, None, plain._data
    x._storage.name = state["name"]
    if state["attached"]:
        x.attach_grad()


def describe(x: Tensor) -> str:
    summary = f"<{type(x).__name__} {x.shape} {x.dtype} {x.device}>"
    if x._data is None and x._node() in MEMBERS:
        return f"{label(x._node()).removeprefix('the ')} {summary}"
    if x._data is None and MODE.get().trace is None:
        return f"symbolic {summary}"
    data = x._values("prints a tensor")
    values = np.array2string(data, precision=4) if x.device is CPU else _fetched(x, data)
    return f"{values}\n{summary}" if "\n" in values else f"{values} {summary}"


def _fetched(x: Tensor, data: Array) -> str:
    """Of a large array NumPy prints only the corners, so only those leave the GPU."""
    options = np.get_printoptions()
    if data.size <= options["threshold"]:
        return np.array2string(move(data, CPU), precision=4)
    edge = options["edgeitems"]
    places = [np.r_[: edge + 1, n - edge : n] if n > 2 * edge else np.r_[:n] for n in data.shape]
    with using(x.device):  # one more than is shown, so that NumPy still puts in the dots
        corners = data[tuple(move(index, x.device) for index in np.ix_(*places))]
    return np.array2string(move(corners, CPU), precision=4, threshold=0)
