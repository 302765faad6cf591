"""What compiled code gets in place of a NumPy array among its arguments.

It follows NumPy's rules, not a tensor's: float64 stays float64 in its own arithmetic, and yet it
widens no tensor. Only arithmetic and views are traced. Any other use makes the code run eagerly.
"""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from nbtensor.arrays.creation import asarray
from nbtensor.core.operands import ArrayStandIn
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import refusal

_FACTS = ("shape", "dtype", "ndim", "size", "itemsize", "nbytes")
_VIEWS = ("reshape", "transpose", "swapaxes", "squeeze", "ravel", "flatten", "copy")


def _refuse(use: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise refusal(f"it {use} a NumPy array among its arguments")

    return refuse


def _operators(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def apply(*operands: Any) -> Any:
        if any(isinstance(x, Tensor) and not x._is_number for x in operands):
            return NotImplemented  # the tensor's own operator takes over
        examples = [_example(x) for x in operands]
        with np.errstate(all="ignore"):
            result = function(*examples).dtype
        dtype = np.result_type(*examples) if result.kind == "b" else result
        return TracedArray(function(*(asarray(x, dtype) for x in operands)), np.ndarray)

    return apply, lambda self, other: apply(other, self)


def _example(x: Any) -> Any:
    """A value that NumPy gives the same dtype."""
    if isinstance(x, Tensor):
        return 1.0
    return x if type(x) in (bool, int, float, complex) else np.ones(1, _dtype_of(x))


def _dtype_of(x: Any) -> Any:
    return x.dtype if type(x) is TracedArray else np.asarray(x).dtype


class TracedArray(ArrayStandIn):
    """`tensor` has its values, and `kind` is the class that it claims to be."""

    __slots__ = ("kind",)
    tensor: Tensor
    __array_ufunc__ = None  # so that `array + x` comes to `__radd__`

    def __init__(self, tensor: Tensor, kind: type) -> None:
        self.tensor, self.kind = tensor, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def __getattr__(self, name: str) -> Any:
        if name in _FACTS:
            return getattr(self.tensor, name)
        if name in _VIEWS:
            return lambda *args: TracedArray(getattr(self.tensor, name)(*args), self.kind)
        if name.startswith("_") or not hasattr(self.kind, name):
            raise AttributeError(name)
        _refuse(f"uses .{name} of")()

    @property
    def T(self) -> "TracedArray":
        return TracedArray(self.tensor.T, self.kind)

    def astype(self, dtype: Any, *, copy: bool = True) -> "TracedArray":
        return TracedArray(self.tensor.astype(np.dtype(dtype), copy=copy), np.ndarray)

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, key: Any) -> "TracedArray":
        part = self.tensor[key]
        return TracedArray(part, np.ndarray if part.ndim else part.dtype.type)

    def __neg__(self) -> "TracedArray":
        return TracedArray(-self.tensor, self.kind)

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __pow__, __rpow__ = _operators(operator.pow)
    __lt__, __gt__ = _operators(operator.lt)
    __le__, __ge__ = _operators(operator.le)
    __eq__ = _operators(operator.eq)[0]
    __ne__ = _operators(operator.ne)[0]
    __hash__ = object.__hash__

    __setitem__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _refuse("writes to")
    __array__ = __array_function__ = _refuse("calls NumPy on")
    __bool__ = __float__ = __int__ = __index__ = __contains__ = _refuse("needs the values of")
    __iter__ = __repr__ = __str__ = __format__ = __copy__ = __deepcopy__ = __bool__
