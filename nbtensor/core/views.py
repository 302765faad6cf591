"""Tensors that look into the storage of another."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from nbtensor.core.modes import MODE
from nbtensor.core.storage import Step
from nbtensor.core.tensor import Tensor, assemble
from nbtensor.graph.devices import Array, array_module
from nbtensor.graph.op import Spec
from nbtensor.graph.scopes import call_path
from nbtensor.graph.sizes import Shape, Symbol, symbols_in
from nbtensor.ops.movement import View, reshape


def view(x: Tensor, op: View, attrs: dict[str, Any]) -> Tensor:
    """`x` seen through `op`. As in NumPy, a reshape copies if no strides can describe it."""
    mode = MODE.get()
    if mode.trace is not None and symbols_in(list(attrs.values())):
        x = mode.trace.stand_in(x)  # as in table[:length], which no array can stand for
    if op is reshape:
        reshape.infer(Spec(x.shape, x.dtype), **attrs)
        if not _reshapes_in_place(x, attrs["shape"]):
            x = x.copy()
    data = x._data
    if data is not None:
        try:
            data = op.compute(array_module(x._storage.device), data, **attrs)
        except (ValueError, IndexError) as error:
            fault, data = error, None
        if data is None:
            op.infer(x, **attrs)  # it explains the fault better than NumPy does
            raise fault
    result = assemble(x._storage, Step(x._step, op, attrs), data)
    # The node could wait until it is needed, but only now are its scope and its source line known.
    if data is None or (mode.recording and not mode.trace and (x._storage.tracked or mode.keep)):
        result._node().calls = call_path(mode.frame, 2)
        if mode.trace is not None:
            mode.trace.made(result._node())
    return result


def _reshapes_in_place(x: Tensor, shape: Shape) -> bool:
    if x._data is not None:
        if x._data.flags.c_contiguous:
            return True
        layout = _layout(x.shape, x._data.strides)
    else:
        steps = x._step.path() if x._step else []
        if all(step.op is reshape for step in steps):
            return True
        whole = x._storage.current().shape
        if any(isinstance(size, Symbol) for size in (*whole, *x.shape, *shape)):
            return False
        layout = _layout(whole, tuple(int(np.prod(whole[i + 1 :])) for i in range(len(whole))))
        for step in steps:
            layout = step.op.compute(np, layout, **step.attrs)
    try:
        layout.reshape(shape, copy=False)
    except ValueError:
        return False
    return True


def _layout(shape: Shape, strides: tuple[int, ...]) -> Array:
    """An array with these strides and no memory behind them. Never read its elements."""
    return as_strided(np.empty(1, np.uint8), shape, strides, writeable=False)
