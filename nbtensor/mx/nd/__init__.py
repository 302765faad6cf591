"""MXNet's imperative arrays: `NDArray`, and the functions that make and combine them."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from nbtensor.graph import devices
from nbtensor.mx.context import synchronize
from nbtensor.mx.nd import random
from nbtensor.mx.nd.creation import (
    arange,
    array,
    empty,
    eye,
    from_dlpack,
    from_numpy,
    full,
    linspace,
    ones,
    zeros,
)
from nbtensor.mx.nd.files import load, load_frombuffer, save
from nbtensor.mx.nd.ndarray import FUNCTIONS, NDArray, binary
from nbtensor.mx.operators.arithmetic import BINARY


def _of_numbers_too(name: str) -> Callable[[Any, Any], Any]:
    """`add`, `maximum` and the like. Of two plain numbers they give a plain number."""
    of_arrays = binary(name)

    def function(lhs: Any, rhs: Any) -> Any:
        if isinstance(lhs, NDArray) or isinstance(rhs, NDArray):
            return of_arrays(lhs, rhs)
        result = of_arrays(array([lhs], dtype="float64"), rhs).asscalar().item()
        whole = isinstance(lhs, int) and isinstance(rhs, int) and name != "divide"
        return int(result) if whole and result.is_integer() else result

    function.__name__ = function.__qualname__ = name
    function.__doc__ = BINARY[name].__doc__
    return function


_ARITHMETIC = {name: _of_numbers_too(name) for name in BINARY}


def power(base: Any, exp: Any) -> Any:
    """base ** exp"""
    return _ARITHMETIC["power"](base, exp)


def concatenate(arrays: Sequence[NDArray], axis: int = 0, always_copy: bool = True) -> Any:
    """The arrays of a list, end to end along `axis`."""
    if len(arrays) == 1 and not always_copy:
        return arrays[0]
    return FUNCTIONS["concat"](*arrays, dim=axis)


def onehot_encode(indices: NDArray, out: NDArray) -> Any:
    """`one_hot`, into the rows of `out`."""
    return FUNCTIONS["one_hot"](indices, out.shape[1], dtype=out.dtype, out=out)


def histogram(a: NDArray, bins: Any = 10, range: Any = None) -> Any:
    """The counts and the edges of the bins. `bins` is their number, or their edges."""
    counts, edges = FUNCTIONS["histogram"](a, bins, range)
    if range is None and not isinstance(bins, NDArray):  # MXNet leaves this case to NumPy
        return counts.astype("float32"), edges
    return [counts, edges]


def waitall() -> None:
    """Wait until all results have been computed. On the CPU they always have."""
    for index in list(devices.USED):
        synchronize(devices.gpu(index))


_NAMES = FUNCTIONS | random.OLD_NAMES | _ARITHMETIC | {"histogram": histogram, "power": power}
_NAMES["true_divide"] = _NAMES["divide"]
_NAMES["to_dlpack_for_read"] = _NAMES["to_dlpack_for_write"] = NDArray.to_dlpack_for_read

__all__ = [
    "NDArray", "arange", "array", "concatenate", "contrib", "empty", "eye", "from_dlpack",
    "from_numpy", "full", "linalg", "linspace", "load", "load_frombuffer", "onehot_encode", "ones",
    "random", "save", "waitall", "zeros",
]  # fmt: skip
__all__ += _NAMES


def __getattr__(name: str) -> Any:
    if name in ("contrib", "linalg"):
        return import_module(f"{__name__}.{name}")
    if name == "op":  # where MXNet keeps the same operators
        return import_module(__name__)
    if name in ("np", "npx"):  # for `F.np` in `hybrid_forward`
        return import_module(f"nbtensor.mx.{name}")
    if name == "image":
        return import_module("nbtensor.mx.image.operators")
    if name == "sparse":
        return import_module("nbtensor.mx.unsupported").left_out("ndarray.sparse")
    raise AttributeError(f"module 'nbtensor.mx.nd' has no attribute {name!r}")


globals().update(_NAMES)  # last, as `max`, `sum` and `slice` are among them
