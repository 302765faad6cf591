"""The array of `nd`. Its methods that are operators, such as `sum`, are added by the package."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import float32
from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.base import FAULTS, MXNetError, MXNetValueError, numeric_types, translated
from nbtensor.mx.nd import indexing
from nbtensor.mx.operators import shaping
from nbtensor.mx.operators.arithmetic import BINARY
from nbtensor.mx.operators.gradients import kept_in_graph

_new = object.__new__
_Operator = Callable[["NDArray", Any], "NDArray"]


def refuse_np(name: str) -> TypeError:
    return TypeError(
        f"{name} belongs to mx.nd, but got an mx.np array. Use the function of mx.np or npx, or "
        "convert the array with .as_nd_ndarray()."
    )


def binary(name: str) -> Callable[[Any, Any], NDArray]:
    """The function of two operands `name`, of which one may be a number."""
    quiet = np.errstate(all="ignore")(BINARY[name])

    def opened(x: Any) -> Any:
        if type(x) is NDArray:
            return x._tensor
        if isinstance(x, BaseArray):
            raise refuse_np(name)
        if not isinstance(x, (*numeric_types, Tensor)):
            raise TypeError(f"type {type(x)} not supported by {name}. Convert it with nd.array(x).")
        return x

    def function(lhs: Any, rhs: Any) -> NDArray:
        a, b = opened(lhs), opened(rhs)
        try:
            result = kept_in_graph(quiet(a, b), (a, b))
        except FAULTS as fault:
            raise translated(fault, name) from None
        return NDArray._wrap(result, (lhs if type(lhs) is NDArray else rhs)._ctx._of_results)

    return function


def _quick(kernel: Callable[[Any, Any], Tensor], general: _Operator) -> _Operator:
    """A short way for float32 with its like or a number, where Python's overhead is the cost."""

    def method(self: NDArray, other: Any) -> NDArray:
        tensor, kind = self._tensor, type(other)
        if tensor.dtype is not float32:
            return general(self, other)
        if kind is NDArray and other._tensor.dtype is float32:
            operand = other._tensor
        elif kind is float or kind is int:
            operand = other
        else:
            return general(self, other)
        result = _new(NDArray)
        result._ctx = self._ctx._of_results
        try:
            result._tensor = kernel(tensor, operand)
        except FAULTS:
            return general(self, other)  # which explains the fault
        return result

    return method


def _operators(name: str, quick: str = "") -> tuple[_Operator, _Operator, _Operator]:
    """The methods behind `x + y`, `y + x` and `x += y`."""
    function = binary(name)

    def reflected(self: NDArray, other: Any) -> NDArray:
        return function(other, self)

    forward = _quick(getattr(Tensor, f"__{quick}__"), function) if quick else function
    backward = _quick(getattr(Tensor, f"__r{quick}__"), reflected) if quick else reflected

    def in_place(self: NDArray, other: Any) -> NDArray:
        result = forward(self, other)
        if result.shape != self.shape:
            raise MXNetError(
                f"{name} in place: the result has shape {result.shape} but the array has shape "
                f"{self.shape}. Write x = x + y, and so on, to get a new array."
            )
        self._write(result._tensor)
        return self

    return forward, backward, in_place


class NDArray(BaseArray, metaclass=ABCMeta):
    """An n-dimensional array in a context. Make one with `nd.array`, `nd.zeros` and the like.

    It has at least one axis: an element or a total has shape (1,), and `asscalar()` gives the
    number. Most functions of `nd` are its methods too.

    As in MXNet, an `np.ndarray` counts as one for `isinstance`, though it has other habits. So the
    face tells them apart by `type`.
    """

    __slots__ = ()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __repr__(self) -> str:
        values = "(no values yet)" if self._tensor._data is None else self.asnumpy()
        return f"\n{values}\n<NDArray {'x'.join(map(str, self.shape))} @{self._ctx}>"

    def __float__(self) -> float:
        return float(self.asscalar())

    def __int__(self) -> int:
        return int(self.asscalar())

    # Parts

    def __getitem__(self, key: Any) -> NDArray:
        part = indexing.read(self._tensor, key)
        return self if part is self._tensor else self._view(part)

    def __setitem__(self, key: Any, value: Any) -> None:
        indexing.write(self, key, value)

    def __iter__(self) -> Iterator[NDArray]:
        return (self[row] for row in range(len(self)))

    def slice_assign(self, rhs: Any, begin: Any, end: Any, step: Any) -> NDArray:
        """Write `rhs` to the part that `slice(begin, end, step)` would give."""
        self[shaping.slices(begin, end, step)] = rhs
        return self

    def slice_assign_scalar(self, value: float, begin: Any, end: Any, step: Any) -> NDArray:
        """Write a number to the part that `slice(begin, end, step)` would give."""
        return self.slice_assign(value, begin, end, step)

    # Shapes

    def reshape(self, *sizes: Any, shape: Any = None, reverse: bool = False) -> NDArray:
        """A view under another shape, which may hold the codes 0 and -1 to -4."""
        codes = (sizes[0] if len(sizes) == 1 else sizes) if sizes else shape
        if codes is None:
            raise AssertionError("Shape must be provided, as in x.reshape(2, -1).")
        try:
            return self._view(shaping.reshape(self._tensor, codes, reverse))
        except FAULTS as fault:
            raise translated(fault, kind=MXNetValueError) from None

    def _reshaped(self, rule: Callable[..., Tensor], inplace: bool, *args: Any) -> NDArray:
        try:
            view = rule(self._tensor, *args)
        except FAULTS as fault:
            raise translated(fault, rule.__name__) from None
        return self._view(view) if inplace else self._wrap(view.copy(), self._ctx._of_results)

    def flatten(self, inplace: bool = False) -> NDArray:
        """(n, ...) -> (n, all the rest). A copy, or with `inplace` a view."""
        return self._reshaped(shaping.flatten, inplace)

    def expand_dims(self, axis: int, inplace: bool = False) -> NDArray:
        """With a new axis of size 1. A copy, or with `inplace` a view."""
        return self._reshaped(shaping.expand_dims, inplace, axis)

    def squeeze(self, axis: Any = None, inplace: bool = False) -> NDArray:
        """Without these axes of size 1. A copy, or with `inplace` a view."""
        return self._reshaped(shaping.squeeze, inplace, axis)

    def broadcast_to(self, shape: Any) -> NDArray:
        """Repeated along axes of size 1, and along new axes on the left, up to `shape`."""
        shape = tuple(shape)
        padded = (1,) * (len(shape) - self.ndim) + self.shape
        sizes = zip(padded, shape, strict=False)
        if len(padded) != len(shape) or any(old not in (1, new) and new for old, new in sizes):
            raise ValueError(f"Shape {self.shape} cannot stretch to {shape}: only sizes of 1 grow.")
        stretched = shaping.broadcast_to(self._tensor.reshape(padded), shape)
        return self._wrap(stretched.copy(), self._ctx._of_results)

    def broadcast_like(self, other: NDArray) -> NDArray:
        """Repeated up to the shape of `other`."""
        return self.broadcast_to(other.shape)

    @property
    def T(self) -> NDArray:
        """A copy with the axes reversed. A vector is its own transpose."""
        return self if self.ndim < 2 else self._reshaped(shaping.transpose, False)

    # Operators

    __add__, __radd__, __iadd__ = _operators("add", "add")
    __sub__, __rsub__, __isub__ = _operators("subtract", "sub")
    __mul__, __rmul__, __imul__ = _operators("multiply", "mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __mod__, __rmod__, __imod__ = _operators("modulo")
    __pow__, __rpow__, _ = _operators("power")
    del _
    __lt__, __le__ = binary("lesser"), binary("lesser_equal")
    __gt__, __ge__ = binary("greater"), binary("greater_equal")
    __eq__, __ne__ = binary("equal"), binary("not_equal")  # type: ignore[assignment]
    __hash__ = BaseArray.__hash__

    def __neg__(self) -> NDArray:
        return self._wrap(-self._tensor, self._ctx._of_results)

    def __abs__(self) -> NDArray:
        return self._wrap(abs(self._tensor), self._ctx._of_results)
