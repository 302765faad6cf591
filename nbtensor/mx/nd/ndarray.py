"""`NDArray`, the array of `nd`: its indexing, its arithmetic and its methods."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor.arrays.creation import asarray
from nbtensor.core.tensor import Tensor, view
from nbtensor.graph.dtypes import float32, int64
from nbtensor.graph.errors import ShapeError
from nbtensor.mx.arrays import BaseArray, host_array
from nbtensor.mx.base import FAULTS, MXNetError, MXNetValueError, translated
from nbtensor.mx.lifting import lift_elementwise, lift_operators
from nbtensor.mx.operators import shaping
from nbtensor.mx.operators.arithmetic import BINARY
from nbtensor.ops.slicing import index

FUNCTIONS = lift_operators()
# Those of them that are also methods, as they are.
_METHODS = """
    abs arccos arccosh arcsin arcsinh arctan arctanh argmax argmax_channel argmin argsort
    broadcast_axes cbrt ceil clip cos cosh degrees depth_to_space diag exp expm1 fix flip floor log
    log10 log1p log2 log_softmax max mean min nanprod nansum norm one_hot ones_like pad pick prod
    radians rcbrt reciprocal relu repeat reshape_like rint round rsqrt shape_array sigmoid sign sin
    sinh size_array slice slice_axis slice_like softmax softmin sort space_to_depth split split_v2
    sqrt square sum swapaxes take tan tanh tile topk transpose trunc zeros_like
"""

_ALL = slice(None)
_new = object.__new__
_Operator = Callable[["NDArray", Any], "NDArray"]


# x[key] follows NumPy's rules, except as to scalars, views and float indices.


def _part(x: Tensor, part: Any) -> Any:
    """Every array in a key holds positions, whatever its dtype: none is a mask."""
    if isinstance(part, BaseArray | Tensor | np.ndarray | list | tuple | range):
        if isinstance(part, list | tuple):
            part = [each.asscalar() if isinstance(each, BaseArray) else each for each in part]
        return asarray(part).astype(int64, copy=False).to(x.device)
    if isinstance(part, float | str | np.floating):
        raise ValueError(f"An NDArray cannot be indexed by {part!r}. Convert it with int(...).")
    return part


def _parts(x: Tensor, key: Any) -> tuple[Any, ...]:
    return tuple([_part(x, part) for part in (key if type(key) is tuple else (key,))])


def _read_part(x: Tensor, key: Any) -> Tensor:
    """A view if the part lies in one piece in memory; otherwise a copy."""
    shape = x.shape
    if type(key) is slice and key == _ALL:
        return x
    if type(key) is int and len(shape) > 1:  # a row, as in every loop over an array
        return view(x, index, {"key": (key, *[_ALL] * (len(shape) - 1))})
    parts = _parts(x, key)
    if len(parts) == len(shape) and all(isinstance(part, int | np.integer) for part in parts):
        return view(x, index, {"key": (*map(int, parts), None)})
    part = x[parts]
    if part._step is None or _in_one_piece(part):
        return part if part.shape else part.reshape(1)
    return part.copy()


def _in_one_piece(part: Tensor) -> bool:
    if part._data is not None:
        return bool(part._data.flags.c_contiguous)
    # With no memory to look at: whole axes on the right, then one range, then single places.
    step = part._step
    if step is None or step.op is not index:
        return False
    whole = part._node().inputs[0].shape
    key = [each for each in step.attrs["key"] if each is not None]
    cuts = [range(n)[k] if type(k) is slice else range(1) for k, n in zip(key, whole, strict=True)]
    while cuts and cuts[-1] == range(whole[len(cuts) - 1]):
        cuts.pop()
    return all(len(cut) == 1 for cut in cuts[:-1]) and all(cut.step == 1 for cut in cuts[-1:])


def _write_part(array: BaseArray, key: Any, value: Any) -> None:
    """array[key] = value. The value is converted to the array's dtype and context."""
    x = array._tensor
    array._check_writable()
    if isinstance(value, BaseArray):
        value = value._tensor
        value = value if value._storage.device is x._storage.device else value.to(x.device)
    elif not isinstance(value, Tensor):
        value = asarray(host_array(value, x.dtype))
        value = value.to(x.device)
    if type(key) is slice and key == _ALL:
        return array._write(value)
    try:
        x[_parts(x, key)] = value
    except ShapeError as fault:
        raise translated(fault, kind=MXNetValueError) from None


# Arithmetic


def binary(name: str) -> Callable[[Any, Any], NDArray]:
    """The function of two operands `name`, of which one may be a number."""
    return lift_elementwise(BINARY[name], name, 2, numpy_like=False)


def _fast_path(kernel: Callable[[Any, Any], Tensor], general: _Operator) -> _Operator:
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


def _operators(name: str, dunder: str = "") -> tuple[_Operator, _Operator, _Operator]:
    """The methods behind `x + y`, `y + x` and `x += y`."""
    function = binary(name)

    def reflected(self: NDArray, other: Any) -> NDArray:
        return function(other, self)

    forward = _fast_path(getattr(Tensor, f"__{dunder}__"), function) if dunder else function
    backward = _fast_path(getattr(Tensor, f"__r{dunder}__"), reflected) if dunder else reflected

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

    As in MXNet, an `np.ndarray` counts as one for `isinstance`, though it behaves differently. So
    this package tells them apart by `type` or `_numpy_like`.
    """

    __slots__ = ()
    _numpy_like = False

    vars().update({name: FUNCTIONS[name] for name in _METHODS.split()})  # sum, relu and the like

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
        part = _read_part(self._tensor, key)
        return self if part is self._tensor else self._view(part)

    def __setitem__(self, key: Any, value: Any) -> None:
        _write_part(self, key, value)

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
            part = rule(self._tensor, *args)
        except FAULTS as fault:
            raise translated(fault, rule.__name__) from None
        return self._view(part) if inplace else self._wrap(part.copy(), self._ctx._of_results)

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
