"""From a function on tensors to a function of `mx.np`: arrays, contexts, `out=` and errors."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy

from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import DeviceError, DTypeError, GradientError, ShapeError
from nbtensor.graph.sizes import comparing_formulas
from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.base import MXNetError, translated
from nbtensor.mx.context import Context, as_context
from nbtensor.mx.np.multiarray import ndarray

Function = Callable[..., Any]
# What MXNet's engine would have caught. Its Python side raises ValueError and TypeError, as we do.
ENGINE_FAULTS = (
    ShapeError,
    DTypeError,
    DeviceError,
    GradientError,
    IndexError,
    numpy.linalg.LinAlgError,
)


def unwrapped(value: Any, seen: list[ndarray]) -> Any:
    """`value` with its tensor in place of each array. The arrays are added to `seen`."""
    if isinstance(value, ndarray):
        seen.append(value)
        return value._tensor
    if isinstance(value, BaseArray):
        raise TypeError(
            "mx.np and npx take mx.np arrays, but got an NDArray. Convert it, with no copy, by "
            "x.as_np_ndarray()."
        )
    if type(value) in (list, tuple):
        return type(value)(unwrapped(item, seen) for item in value)
    return value


def wrapped(result: Any, ctx: Context, seen: list[ndarray]) -> Any:
    """`result` with an array in place of each tensor. No function of MXNet's returns a view."""
    if isinstance(result, Tensor):
        if result._step is not None or any(result._storage is x._tensor._storage for x in seen):
            result = result.copy()
        return ndarray._wrap(result, ctx)
    if isinstance(result, list | tuple):
        items = [wrapped(item, ctx, seen) for item in result]
        return items if isinstance(result, list) else tuple(items)
    return result


def into(out: Any, result: Any, name: str) -> Any:
    """Write `result`, a tensor, to the array that `out=` names."""
    if isinstance(out, list | tuple) and len(out) == 1:
        (out,) = out
    if not isinstance(out, ndarray) or not isinstance(result, Tensor):
        raise TypeError(f"{name}: out= takes one mx.np array, for a result that is one array.")
    if out.shape != result.shape:
        raise MXNetError(f"{name}: the result has shape {result.shape}, but out= has {out.shape}.")
    out._write(result.astype(out.dtype, copy=False))
    return out


def adapted(function: Function, name: str | None = None) -> Function:
    """Let a function on tensors take and give `mx.np` arrays.

    If it has a parameter `out`, it may ignore it. If it has one named `ctx`, that is always a
    context: the one given, or else the first array's, or else the current one.
    """
    name = name or function.__name__
    parameters = inspect.signature(function).parameters
    places = [p.name for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    out_at, ctx_at = (places.index(key) if key in places else None for key in ("out", "ctx"))
    compute = comparing_formulas(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = list(args)
        out, ctx = kwargs.pop("out", None), None
        if out_at is not None and out_at < len(given):
            out, given[out_at] = given[out_at], None
        seen: list[ndarray] = []
        given = [unwrapped(value, seen) for value in given]
        kwargs = {key: unwrapped(value, seen) for key, value in kwargs.items()}
        placed = ctx_at is not None and ctx_at < len(given)
        if "ctx" in parameters:
            ctx = given[ctx_at] if ctx_at is not None and placed else kwargs.get("ctx")
        if ctx is None and (seen or isinstance(out, ndarray)):
            ctx = (seen[0] if seen else out)._ctx._of_results
        ctx = as_context(ctx)
        if ctx_at is not None and placed:
            given[ctx_at] = ctx
        elif "ctx" in parameters:
            kwargs["ctx"] = ctx
        try:
            result = compute(*given, **kwargs)
        except ENGINE_FAULTS as fault:
            raise translated(fault, name) from None
        return wrapped(result, ctx, seen) if out is None else into(out, result, name)

    # What `help` shows. The annotations speak of tensors, which a caller never sees.
    bare = [p.replace(annotation=p.empty) for p in parameters.values()]
    call.__signature__ = inspect.Signature(bare)  # type: ignore[attr-defined]
    call.__name__ = call.__qualname__ = name
    return call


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
