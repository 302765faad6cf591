"""What happens when one of NumPy's functions is called on a tensor.

If nbtensor has that function, ours runs and gives a tensor. Otherwise NumPy's runs on a copy of the
values, unless that would lose a gradient.
"""

import inspect
from collections import deque
from collections.abc import Callable, Collection, Iterator
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from nbtensor.arrays import elementwise
from nbtensor.arrays.interop import on_host
from nbtensor.arrays.writing import into
from nbtensor.core.gradients import is_recorded, keep_gradient
from nbtensor.core.modes import MODE
from nbtensor.core.name_hints import signature_of
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import DeviceError

FORWARDS_OPERANDS = True  # see core/shape_warnings.py

# NumPy's name for ours, where they differ.
_RENAMED = {
    "absolute": "abs",
    "fabs": "abs",
    "amax": "max",
    "amin": "min",
    "around": "round",
    "rint": "round",
    "concatenate": "concat",
    "conjugate": "conj",
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
    "power": "pow",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
# The functions that mean the same here, by our module.
_SAME = {
    "einsum": "einsum",
    "elementwise": "clip imag nan_to_num real round where",
    "matrices": "cross diag diagonal dot kron outer tensordot trace tril triu vecdot",
    "rearranging": "array_split broadcast_arrays flip hstack meshgrid pad repeat roll split tile "
    "unstack vstack",
    "reductions": "max mean min sum",
    "selecting": "sort take take_along_axis",
    "shaping": "broadcast_to concat expand_dims matrix_transpose moveaxis ravel reshape squeeze "
    "stack swapaxes transpose",
    "statistics": "cumprod cumsum cumulative_prod cumulative_sum diff median prod quantile std var",
}
_MODULES = {name: module for module, names in _SAME.items() for name in names.split()}
# In `linalg`, these differ: in the residuals, in the default tolerance and in the dtype.
_NOT_THE_SAME = {"lstsq", "pinv", "matrix_rank", "eig", "eigvals"}
_READ_ONE_TRIANGLE = {"cholesky", "eigh", "eigvalsh"}
_NEED_NO_VALUES = {"shape", "ndim", "size"}
_IGNORE_VALUES = {"empty_like", "zeros_like", "ones_like", "result_type"}
_WRITE_TO_FIRST = {"copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"}


def call_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: Any) -> Any:
    """np.sin(x), array * x and the like."""
    name, out = ufunc.__name__, options.get("out", ())
    ours = _counterpart(ufunc) if method == "__call__" and all(map(_is_plain, inputs)) else None
    if ours is not None and len(out) == 1 and isinstance(out[0], Tensor) and len(options) == 1:
        return into(out[0], ours(*inputs))
    if method == "at" and isinstance(inputs[0], Tensor):
        raise _cannot_write(f"{name}.at")
    return _call(name, None if options else ours, getattr(ufunc, method), inputs, options)


def call_function(
    function: Callable[..., Any], types: Collection[type], args: tuple[Any, ...], options: Any
) -> Any:
    """np.concatenate([x, y]), np.linalg.norm(x) and the like."""
    name = function.__name__
    if name in _NEED_NO_VALUES and len(args) == 1 and not options:
        return getattr(args[0], name)
    if name in _WRITE_TO_FIRST and isinstance(next(iter((*args, *options.values()))), Tensor):
        raise _cannot_write(name)
    ours = _counterpart(function)
    plain = all(kind is np.ndarray or not issubclass(kind, np.ndarray) for kind in types)
    if not plain or isinstance(options.get("out"), np.ndarray) or not _fits(ours, args, options):
        ours = None
    if ours is None and isinstance(_named(function, args).get("out"), Tensor):
        raise _cannot_write(name)
    return _call(name, ours, function, args, options)


def _call(name: str, ours: Any, numpys: Any, args: tuple[Any, ...], options: Any) -> Any:
    if ours is None:
        return _on_copies(name, numpys, args, options)
    try:
        return ours(*args, **options)
    except (TypeError, ValueError) as error:
        # NumPy may know a way, as with strings or another mode of padding.
        if MODE.get().trace or any(map(is_recorded, _tensors((args, options)))):
            raise
        try:
            return _on_copies(name, numpys, args, options)
        except (TypeError, ValueError, DeviceError):
            raise error from None


def _on_copies(name: str, numpys: Any, args: tuple[Any, ...], options: Any) -> Any:
    if list(_tensors(options.get("out"))):
        raise _cannot_write(name)
    copies, settings = _arrays((args, options))
    result = numpys(*copies, **settings)
    if name not in _IGNORE_VALUES and not _is_whole(result):
        for x in _tensors((args, options)):
            keep_gradient(
                x,
                f"nbtensor has no gradient for this call of NumPy's {name}. Use nbtensor's "
                "functions, or pass x.detach() if no gradient is wanted.",
            )
    return result


@cache
def _counterpart(function: Any) -> Any:
    """Our function for one of NumPy's, or None."""
    name = _RENAMED.get(function.__name__, function.__name__)
    if isinstance(function, np.ufunc) and name != "vecdot":
        return getattr(elementwise, name, None)
    if function is np.copy:
        return Tensor.copy
    if getattr(np, function.__name__, None) is function and name in _MODULES:
        return getattr(import_module(f"nbtensor.arrays.{_MODULES[name]}"), name)
    if getattr(np.linalg, name, None) is function and name not in _NOT_THE_SAME:
        ours = getattr(import_module("nbtensor.linalg"), name, None)
        return _from_one_triangle(ours) if name in _READ_ONE_TRIANGLE else ours
    return None


def _from_one_triangle(ours: Any) -> Callable[..., Any]:
    from nbtensor.arrays.matrices import tril

    def function(x: Tensor, /) -> Any:
        return ours(tril(x) + tril(x, -1).mT.conj())

    return function


@cache
def _signature(function: Any) -> inspect.Signature:
    try:
        return signature_of(function)
    except ValueError:  # written in C
        return inspect.Signature()


def _fits(ours: Any, args: tuple[Any, ...], options: Any) -> bool:
    try:
        return ours is not None and bool(_signature(ours).bind(*args, **options))
    except TypeError:
        return False


def _named(function: Any, args: tuple[Any, ...]) -> dict[str, Any]:
    """The positional arguments, by name."""
    parameters = _signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return dict(zip(names, args, strict=False))


def _is_plain(x: Any) -> bool:
    """Whether `x` is anything but a special array, such as a masked one."""
    return type(x) is np.ndarray or not isinstance(x, np.ndarray)


def _is_whole(result: Any) -> bool:
    """Whether the result holds only integers and booleans, which have no gradient to lose."""
    if isinstance(result, tuple | list):
        return all(map(_is_whole, result))
    if isinstance(result, np.ndarray | np.generic):
        return result.dtype.kind in "bui"
    return isinstance(result, int | str)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | deque | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _arrays(value: Any) -> Any:
    """`value` with a copy in place of each tensor."""
    if isinstance(value, Tensor):
        return on_host(value).copy()
    if isinstance(value, dict):
        return {name: _arrays(item) for name, item in value.items()}
    if isinstance(value, tuple | list | deque):
        return (tuple if isinstance(value, tuple) else list)(map(_arrays, value))
    return value


def _cannot_write(name: str) -> TypeError:
    return TypeError(f"NumPy's {name} cannot write to a tensor. Assign instead: x[...] = value.")
