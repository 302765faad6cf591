"""From an operator on tensors to a function of `NDArray`s."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtensor.core.tensor import Tensor
from nbtensor.graph.sizes import comparing_formulas
from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.base import FAULTS, MXNetError, translated
from nbtensor.mx.context import Context
from nbtensor.mx.nd.ndarray import NDArray, refuse_np
from nbtensor.mx.operators.gradients import kept_in_graph
from nbtensor.mx.operators.table import OPERATORS, understood


def lifted(name: str, operator: Callable[..., Any]) -> Callable[..., Any]:
    """The operator as `nd` has it: of arrays, with `out=`, silent about NaN, never a view."""
    quiet = np.errstate(all="ignore")(comparing_formulas(operator))

    @functools.wraps(operator)
    def function(*args: Any, out: Any = None, **settings: Any) -> Any:
        inputs: list[NDArray] = []
        operands = [_opened(name, x, inputs) for x in args]
        if settings:
            settings = {k: _opened(name, v, inputs) for k, v in understood(settings).items()}
        if not inputs:
            raise _not_arrays(name, args)
        try:
            result = quiet(*operands, **settings)
        except FAULTS as fault:
            raise translated(fault, name) from None
        except AttributeError:
            if any(isinstance(x, list | tuple | int | float | None) for x in args[:2]):
                raise _not_arrays(name, args) from None
            raise
        ctx = inputs[0]._ctx._of_results
        if isinstance(result, Tensor):
            result = _own(result, inputs, ctx)
        else:
            result = [_own(each, inputs, ctx) for each in result]
        return result if out is None else into(name, out, result)

    function.__name__ = function.__qualname__ = name.rpartition(".")[2]
    function.__module__ = "nbtensor.mx.nd"
    return function


def namespace(prefix: str = "") -> dict[str, Callable[..., Any]]:
    """The functions of `nd` itself, or of the submodule that `prefix` names."""
    parts = {name: name.rpartition(".") for name in OPERATORS}
    return {
        own: lifted(name, OPERATORS[name]) for name, (of, _, own) in parts.items() if of == prefix
    }


def _opened(name: str, value: Any, inputs: list[NDArray]) -> Any:
    if type(value) is NDArray:
        inputs.append(value)
        return value._tensor
    if isinstance(value, BaseArray):
        raise refuse_np(name)
    if type(value) is np.ndarray and (value.ndim > 1 or not inputs):  # a vector may be a setting
        raise _not_arrays(name, (value,))
    return value.item() if isinstance(value, np.generic) else value


def _not_arrays(name: str, args: tuple[Any, ...]) -> Exception:
    kinds = ", ".join(type(x).__name__ for x in args) or "nothing"
    return AssertionError(  # as in MXNet
        f"{name} takes NDArrays, each as an argument of its own, but got {kinds}. Convert data "
        "with nd.array(data), and unpack a list of arrays with *."
    )


def _own(result: Tensor, inputs: list[NDArray], ctx: Context) -> NDArray:
    """The result as an array in row-major memory that no input shares."""
    if not result._storage.tracked:
        result = kept_in_graph(result, (x._tensor for x in inputs))
    data, storage = result._data, result._storage
    if result._step is not None and (data is None or not data.flags.c_contiguous):
        return NDArray._wrap(result.copy(), ctx)
    for x in inputs:
        if x._tensor._storage is storage:
            return NDArray._wrap(result.copy(), ctx)
    return NDArray._wrap(result, ctx)


def into(name: str, out: Any, result: Any) -> Any:
    """Finish a call with `out=`: an array, or a list of them."""
    targets, values = (list(x) if isinstance(x, list | tuple) else [x] for x in (out, result))
    if len(targets) != len(values) or not all(type(x) is NDArray for x in targets):
        raise MXNetError(f"{name}: out= needs {len(values)} NDArray(s), one for each result.")
    for target, value in zip(targets, values, strict=True):
        if (target.shape, target.dtype) != (value.shape, value.dtype):
            raise MXNetError(
                f"{name}: the result is {value._tensor.dtype} of shape {value.shape}, but out= is "
                f"{target._tensor.dtype} of shape {target.shape}. They must match."
            )
    for target, value in zip(targets, values, strict=True):
        target._write(value._tensor)
    return out
