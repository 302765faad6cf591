"""What a tensor is made of. The files under tensor.py need no more of one than this."""

import math
import operator
import sys
from opcode import opmap
from typing import Any, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from nbtensor.core.modes import MODE, UNCHECKED, finish_checks
from nbtensor.core.storage import Storage, ViewStep
from nbtensor.graph.devices import CPU, Array, Device, move
from nbtensor.graph.dtypes import DType
from nbtensor.graph.errors import GraphError, ShapeError, refusal
from nbtensor.graph.membership import label, nearest_member
from nbtensor.graph.node import Node
from nbtensor.graph.op import Operand
from nbtensor.graph.sizes import Shape, Symbol
from nbtensor.ops.movement import reshape

TensorT = TypeVar("TensorT", bound="TensorBase")
_frame = sys._getframe
_METHOD_FLAG = int(sys.version_info >= (3, 12))  # since then, it is a flag of LOAD_ATTR
_LOAD_METHOD = opmap["LOAD_ATTR" if _METHOD_FLAG else "LOAD_METHOD"]


class TensorBase(Operand):
    """A storage, which a tensor shares with its views, and the steps to the part that it shows."""

    __slots__ = ("__weakref__", "_data", "_step", "_storage")
    _storage: Storage
    _step: ViewStep | None  # the last step; None if it shows the whole storage
    _data: Array | None  # the buffer as seen through the steps; None while the tensor is symbolic
    _is_number = False  # it stands for a Python float

    def _node(self) -> Node:
        """The node of the present value."""
        base = self._storage.node or self._storage.current()
        return base if self._step is None else self._step.node(base)

    def _values(self, use: str) -> Array:
        """The array itself, for Python to look at. That is what a compiled function cannot do."""
        mode = MODE.get()
        if self._data is None or (mode.trace is not None and not mode.trace.defines_graph):
            if self._data is None and nearest_member(node := self._node()):
                raise GraphError(
                    f"This code {use}, but {label(node)} has no values until its graph runs. Get "
                    "them with nbt.Session(graph).run(...); to choose by them, use nbt.where."
                )
            raise refusal(f"it {use}, and a tensor has no values while it is being traced")
        if mode.reads is not None and self._storage.tracked:
            mode.reads.add(use)
        if UNCHECKED:
            finish_checks()
        return self._data

    # What it is

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._node().shape if self._data is None else self._data.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._node().dtype if self._data is None else self._data.dtype

    @property
    def device(self) -> Device:
        """Where the elements are kept."""
        return self._storage.device

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        # Calling the result would only say that an int is not callable, so look at what the caller
        # is doing: Python has an instruction of its own for fetching a method.
        caller = _frame(1)
        code, at = caller.f_code.co_code, caller.f_lasti
        if code[at] == _LOAD_METHOD and code[at + 1] & _METHOD_FLAG == _METHOD_FLAG:
            raise TypeError(
                f"x.size is the number of elements, and no method. Use x.shape, here {self.shape}, "
                "for x.size(), and x.shape[0] for x.size(0)."
            )
        return math.prod(self.shape) if (data := self._data) is None else data.size

    @property
    def itemsize(self) -> int:
        """The bytes that one element takes."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes that all the elements take."""
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A scalar tensor has no length. Use .item() for its value.")
        return operator.index(self.shape[0])

    # Its values, for Python

    def numpy(self) -> NDArray[Any]:
        """A copy of the values as a NumPy array."""
        data = self._values("calls .numpy()")
        array: NDArray[Any] = data.copy() if self.device is CPU else move(data, CPU)
        return array

    to_numpy = numpy  # the name that matplotlib looks for

    def item(self) -> Any:
        """The one element as a Python number."""
        data = self._values("turns a tensor into a Python number")
        if data.size != 1:
            raise ShapeError(
                f"Only a tensor of one element is a number, but this one has shape {self.shape}. "
                "Reduce it first, as with .sum(), or use .tolist()."
            )
        return data.item() if self.device is CPU else move(data, CPU).item()

    def tolist(self) -> Any:
        """The values as nested lists."""
        return move(self._values("calls .tolist()"), CPU).tolist()

    def __bool__(self) -> bool:
        if self._values("branches on the value of a tensor").size != 1:
            raise ShapeError(
                f"A tensor of shape {self.shape} is neither true nor false. Use .any() or .all()."
            )
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.dtype.kind not in "ui" or self.shape:
            raise TypeError(f"Only an integer scalar is an index, not {self.dtype} {self.shape}.")
        return int(self)


def traced_or_self(tensor: TensorT) -> TensorT:
    """The tensor itself, or its symbolic stand-in while code is being traced."""
    trace = MODE.get().trace
    return tensor if trace is None else trace.stand_in(tensor)


def reshapes_in_place(x: TensorBase, shape: Shape) -> bool:
    """Whether strides can describe `x` in this shape. Traced code gets the eager answer."""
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
