"""Handing a tensor's values out: to `float`, NumPy, `copy` and `pickle`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays.creation import asarray
from nbtensor.core.modes import MODE, is_building
from nbtensor.core.tensor import Tensor, assemble
from nbtensor.graph.devices import CPU, Device
from nbtensor.graph.errors import DeviceError, GradientError


def is_recorded(x: Tensor) -> bool:
    """Whether what is computed from `x` now should have a gradient."""
    return MODE.get().recording and x.requires_grad


def keep_gradient(x: Tensor, why: str) -> None:
    """Raise if `x` has a gradient to lose. `why` names the cause and the way out."""
    if is_recorded(x):
        raise GradientError(f"A recorded tensor of shape {x.shape} would lose its gradient: {why}")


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
    return _restore(*reduce(x)[1])


def reduce(x: Tensor) -> tuple[Any, ...]:
    """A pickled tensor keeps its values and its attachment, but not its history."""
    attached = x._storage.attached and x._step is None
    if not attached and x._data is not None:
        keep_gradient(x, "it was pickled. Pickle x.detach() if no gradient is wanted.")
    return _restore, (type(x), x.numpy(), x.device, attached, x._storage.name)


def _restore(
    kind: type, values: NDArray[Any], device: Device, attached: bool, name: str | None
) -> Tensor:
    plain = asarray(values, device=device, copy=True)
    x = assemble(plain._storage, None, plain._data, kind)
    x._storage.name = name
    if attached:
        x.attach_grad()
    return x
