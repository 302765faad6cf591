"""`mx.np.ndarray`: NumPy's indexing, printing and methods on MXNet's array."""

from __future__ import annotations

import operator
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy

from nbtensor.arrays.creation import asarray, holds_tensors
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import bool_, float32, int64
from nbtensor.graph.errors import DeviceError, DTypeError, ShapeError
from nbtensor.mx.arrays import BaseArray, host_array
from nbtensor.mx.base import translated
from nbtensor.mx.nd.ndarray import NDArray

_np: Any = import_module("nbtensor.mx.np")  # still loading: its functions need this class
_Method = Callable[..., Any]


def _method(name: str) -> _Method:
    """The method that is `np.<name>(self, ...)`."""

    def method(self: ndarray, *args: Any, **kwargs: Any) -> Any:
        return getattr(_np, name)(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"`np.{name}` of this array."
    return method


def _reduction(name: str, *order: str) -> _Method:
    """The same, where the method takes its arguments in another order than the function."""

    def method(self: ndarray, *args: Any, **kwargs: Any) -> Any:
        return getattr(_np, name)(
            self, **dict(zip(order[: len(args)], args, strict=True)), **kwargs
        )

    method.__name__, method.__doc__ = name, f"`np.{name}` of this array."
    return method


def _operators(name: str) -> tuple[_Method, _Method, _Method]:
    """The methods behind `x + y`, `y + x` and `x += y`."""
    return (
        lambda self, other: getattr(_np, name)(self, other),
        lambda self, other: getattr(_np, name)(other, self),
        lambda self, other: getattr(_np, name)(self, other, out=self),
    )


@NDArray.register
class ndarray(BaseArray):
    """An array of `mx.np`. Make one with `np.array`, `np.zeros` and the like."""

    __slots__ = ()
    _numpy_like = True

    @property
    def dtype(self) -> Any:
        return self._tensor.dtype

    def as_np_ndarray(self) -> ndarray:
        """This array itself."""
        return self

    # Python's and NumPy's values

    def item(self, *args: Any) -> Any:
        """The one element, or the one at this index, as a Python number."""
        return self.asnumpy().item(*args)

    def tolist(self) -> Any:
        """The values as nested lists."""
        return self._tensor.tolist()

    def _number(self) -> Any:
        if self.size != 1:
            raise TypeError(f"Only an array of one element is a number, not one of {self.shape}.")
        return self._tensor.item()

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __index__(self) -> int:
        return operator.index(self._tensor)

    def __array_ufunc__(self, ufunc: numpy.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__":
            return NotImplemented
        if ufunc.__name__ in _np.__all__:
            return getattr(_np, ufunc.__name__)(*inputs, **options)
        return _np.fallback.on_numpy(ufunc)(*inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _np.fallback.for_numpy(function, args, options)

    # Printing

    def _printed(self, show: Callable[[Any], str]) -> str:
        formatter = numpy.get_printoptions()["formatter"]  # setting any option would drop it
        with numpy.printoptions(legacy="1.25", formatter=formatter):  # the NumPy of MXNet's day
            return show(self.asnumpy())

    def __repr__(self) -> str:
        if self._tensor._data is None:
            return f"array(shape={self.shape}, dtype={self.dtype})"
        text = self._printed(repr)[:-1]
        if self.dtype == float32:
            text = text[: text.rindex(",")]  # the default dtype goes unnamed
        elif self.dtype != bool_ and "dtype=" not in text:
            text += f", dtype={self.dtype}"
        return text + (")" if self._ctx.device_type == "cpu" else f", ctx={self._ctx})")

    def __str__(self) -> str:
        if self._tensor._data is None:
            return repr(self)
        plain = self._ctx.device_type == "cpu" or not self.shape
        return self._printed(str) + ("" if plain else f" @{self._ctx}")

    def __format__(self, spec: str) -> str:
        if not self.shape:
            return format(self.item(), spec)
        if spec:
            raise TypeError(f"{spec!r} formats a 0-d array, not one of {self.shape}. Use .item().")
        return str(self)

    # Indexing

    def _key(self, key: Any) -> Any:
        """The key with tensors for arrays. Floats are MXNet's usual indices."""
        parts = list(key) if type(key) is tuple else [key]
        for place, part in enumerate(parts):
            if isinstance(part, BaseArray | numpy.ndarray | list):
                index = asarray(part).to(self._tensor.device)
                parts[place] = index.astype(int64) if index.dtype.kind == "f" else index
        return tuple(parts)

    def __getitem__(self, key: Any) -> ndarray:
        parts = self._key(key)
        if not any(part is ... or isinstance(part, Tensor) for part in parts):
            parts += (...,)  # so that even one element is a view
        part = self._tensor[parts]
        # MXNet shares memory with a part only if that is one unbroken run of the elements.
        if part._step is not None and part._data is not None and not _is_run(part, self._tensor):
            part = part.copy()
        return self._view(part)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._check_writable()
        target = self._tensor
        if isinstance(value, BaseArray) and not isinstance(value, ndarray):
            raise TypeError("Cannot assign an NDArray to an mx.np array. Use x.as_np_ndarray().")
        try:
            if not isinstance(value, int | float):
                value = converted_for(target, value)
            elif target.dtype.kind != "f":
                value = numpy.asarray(value).astype(target.dtype)[()]
            target[self._key(key)] = value
        except (ShapeError, DTypeError, DeviceError) as fault:
            raise translated(fault, "assignment") from None

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    # Methods

    def astype(  # type: ignore[override]
        self,
        dtype: Any,
        order: str | None = "K",
        casting: str = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> ndarray:
        """The values in another dtype. With `copy=False`, this array if it has that dtype."""
        if order not in (None, "K", "C") or casting != "unsafe" or not subok:
            raise ValueError("astype: leave order, casting and subok at their defaults.")
        return super().astype(dtype, copy)

    def copy(self, order: str = "C") -> ndarray:
        """The same values in memory of their own."""
        row_major(order)
        return super().copy()

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        """A copy under another shape; one size may be -1."""
        if not shape:
            raise TypeError("reshape needs a shape. For a 0-d array, pass ().")
        return _np.reshape(self, shape[0] if len(shape) == 1 else shape, order)

    def transpose(self, *axes: Any) -> Any:
        """A copy with the axes in this order; by default, reversed."""
        whole = len(axes) == 1 and not isinstance(axes[0], int)
        return _np.transpose(self, axes[0] if whole else axes or None)

    @property
    def T(self) -> Any:
        """A copy with the axes reversed."""
        return _np.transpose(self)

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        """The values, kept within these bounds."""
        return _np.clip(self, min, max, out)

    def sort(self, axis: int = -1, kind: Any = None, order: Any = None) -> None:
        """Sort in place."""
        self[...] = _np.sort(self, axis, kind, order)

    all, any, max, min = (
        _reduction(name, "axis", "out", "keepdims") for name in ("all", "any", "max", "min")
    )
    sum = _reduction("sum", "axis", "dtype", "out", "keepdims")
    prod, mean, std, var, cumsum = map(_method, ("prod", "mean", "std", "var", "cumsum"))
    argmax, argmin, argsort, nonzero = map(_method, ("argmax", "argmin", "argsort", "nonzero"))
    flatten, squeeze, swapaxes, repeat = map(_method, ("ravel", "squeeze", "swapaxes", "repeat"))
    broadcast_to, take, dot, round = map(_method, ("broadcast_to", "take", "dot", "round"))

    # Operators

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __mod__, __rmod__, __imod__ = _operators("mod")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __pow__, __rpow__ = _operators("power")[:2]  # `x **= 2` makes a new array, as in MXNet
    __lt__, __le__, __gt__, __ge__ = map(
        _method, ("less", "less_equal", "greater", "greater_equal")
    )
    __eq__, __ne__ = map(_method, ("equal", "not_equal"))
    __neg__, __abs__, __invert__, __round__ = map(_method, ("negative", "abs", "invert", "round"))
    __ceil__, __floor__, __trunc__ = map(_method, ("ceil", "floor", "trunc"))
    __hash__ = BaseArray.__hash__


def converted_for(target: Tensor, value: Any) -> Tensor:
    """`value` in the dtype of `target`, and on its device."""
    if isinstance(value, float) or (isinstance(value, list | tuple) and not holds_tensors(value)):
        value = host_array(value, target.dtype)  # `asarray` would round it to float32 first
    return asarray(value).to(target.device).astype(target.dtype, copy=False)


def on_host(value: Any) -> Any:
    """`value` with a NumPy copy in place of each tensor."""
    if type(value) in (list, tuple):
        return type(value)(map(on_host, value))
    return value.numpy() if isinstance(value, Tensor) else value


def row_major(order: str | None) -> None:
    """Refuse an `order=` that asks for another layout."""
    if order not in ("C", None):
        raise NotImplementedError(
            f"mx.np has only order='C', but got {order!r}. Transpose instead."
        )


def _is_run(part: Tensor, whole: Tensor) -> bool:
    assert part._data is not None and whole._data is not None
    # An operator may leave its result in another order in memory, which MXNet's never do.
    return bool(part._data.flags.c_contiguous or not whole._data.flags.c_contiguous)
