"""Tensors among NumPy's functions, and in `copy` and `pickle`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays.creation import asarray
from nbtensor.arrays.dispatch import apply
from nbtensor.arrays.modes import MODE
from nbtensor.arrays.tensor import Tensor, assemble
from nbtensor.graph.devices import CPU, Device
from nbtensor.graph.errors import DeviceError, GradientError
from nbtensor.graph.op import OPS
from nbtensor.ops.elementwise import Elementwise

_OUR_NAMES = {"absolute": "abs"}


def to_numpy(x: Tensor, dtype: Any, copy: bool | None) -> NDArray[Any]:
    """np.asarray(x): a copy, unless `copy` is False."""
    data = x._values("hands a tensor to NumPy")
    if MODE.get().recording and x._cell.tracked:
        raise GradientError(
            f"NumPy was handed a recorded tensor of shape {x.shape}, and would lose its gradient. "
            "Use nbtensor's function of that name, or x.numpy() if no gradient is wanted."
        )
    if x.device is not CPU:
        raise DeviceError(f"NumPy was handed a tensor on {x.device}. Fetch it with x.numpy().")
    if copy is False:
        x._cell.share()
    return np.array(data, dtype, copy=copy is not False)


def call_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: Any) -> Any:
    """np.sin(x), array * x and the like: our op if there is one, otherwise NumPy's on a copy."""
    op = OPS.get(_OUR_NAMES.get(ufunc.__name__, ufunc.__name__))
    ours = isinstance(op, Elementwise) or ufunc is np.matmul
    if op is not None and ours and method == "__call__" and not options:
        return apply(op, inputs, {})
    written = (*options.get("out", ()), *inputs[: method == "at"])
    if any(isinstance(x, Tensor) for x in written):
        return NotImplemented
    arrays = [np.asarray(x) if isinstance(x, Tensor) else x for x in inputs]
    options = {k: np.asarray(x) if isinstance(x, Tensor) else x for k, x in options.items()}
    return getattr(ufunc, method)(*arrays, **options)


def reduce(x: Tensor) -> tuple[Any, ...]:
    """A copied or pickled tensor keeps its values and its attachment, but not its history."""
    attached = x._cell.attached and x._step is None
    return _restore, (type(x), x.numpy(), x.device, attached, x._cell.name)


def _restore(
    kind: type, values: NDArray[Any], device: Device, attached: bool, name: str | None
) -> Tensor:
    plain = asarray(values, device=device, copy=True)
    x = assemble(plain._cell, None, plain._data, kind)
    x._cell.name = name
    if attached:
        x.attach_grad()
    return x
