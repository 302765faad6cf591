"""A short way through `apply` for + - * / on small tensors, where Python's overhead is the cost.

Nothing here changes a result or a graph: without this file, arithmetic is only slower.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from nbtensor.core.modes import MODE
from nbtensor.core.recording import node_of, number_node, save
from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor
from nbtensor.debug.shape_warnings import check
from nbtensor.graph.devices import CPU
from nbtensor.graph.dtypes import float32, float64
from nbtensor.graph.node import TINY, Node
from nbtensor.graph.op import Op
from nbtensor.graph.scopes import call_path
from nbtensor.ops import arithmetic

_Operator = Callable[[Tensor, Any], Any]
_NO_ATTRS: dict[str, Any] = {}
_new, _mode, _frame = object.__new__, MODE.get, sys._getframe


def _quick(op: Op, general: _Operator, *, reflected: bool) -> _Operator:
    """An operator for a CPU float tensor with its like or a number. `general` gets the rest."""
    kernel = getattr(np, op.name)

    def operator(x: Tensor, y: Any) -> Any:
        a, mode = x._data, _mode()
        if type(a) is not ndarray or mode.trace is not None or mode.keep:
            return general(x, y)
        dtype = a.dtype
        if dtype is not float32 and dtype is not float64:
            return general(x, y)
        if is_tensor := isinstance(y, Tensor):
            b = y._data
            if reflected or type(b) is not ndarray or b.dtype is not dtype:
                return general(x, y)
            if a.ndim != b.ndim and a.size == b.size and mode.recording:
                check(op, (x, y))
        elif type(y) is float or type(y) is int:
            b = y
        else:
            return general(x, y)

        try:
            out = kernel(b, a) if reflected else kernel(a, b)
        except ValueError:
            out = None
        if type(out) is not ndarray:
            if out is None:
                return general(x, y)  # which explains the fault
            out = np.asarray(out)
        elif not out.flags.c_contiguous:
            out = out.copy()
        result = _new(Tensor)
        result._storage = storage = Storage(out)
        result._step = None
        result._data = out

        if mode.recording and (x._storage.tracked or (is_tensor and y._storage.tracked)):
            if is_tensor:
                inputs = (
                    (x._step is None and x._storage.node) or node_of(x),
                    (y._step is None and y._storage.node) or node_of(y),
                )
            else:
                b = dtype.type(b)
                if reflected:
                    inputs = (number_node(b, CPU), node_of(x))
                else:
                    inputs = (node_of(x), number_node(b, CPU))
            storage.node = node = Node(op, inputs, _NO_ATTRS, out.shape, dtype, CPU)
            storage.tracked = node.tracked = True
            if out.size <= TINY:
                node.value = out
            caller = _frame(1)
            if caller is mode.frame:
                node.calls = (caller.f_code, caller.f_lasti)
            else:
                node.calls = call_path(mode.frame, 1)
            if op.saves:
                operands, arrays = ((y, x), (b, a)) if reflected else ((x, y), (a, b))
                node.saved = save(node, operands, arrays, result)
        return result

    return operator


def install() -> None:
    """Put the quick operators in front of `Tensor`'s own."""
    names = {
        "add": arithmetic.add,
        "sub": arithmetic.subtract,
        "mul": arithmetic.multiply,
        "truediv": arithmetic.divide,
    }
    for name, op in names.items():
        for method, reflected in ((f"__{name}__", False), (f"__r{name}__", True)):
            setattr(Tensor, method, _quick(op, getattr(Tensor, method), reflected=reflected))
