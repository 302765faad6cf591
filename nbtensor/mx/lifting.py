"""Lifting a function of tensors to a function of MXNet's arrays.

A lifted function takes the tensors out of its arguments, calls the function, restates its errors as
MXNet's, and puts each result in an array of its own or in `out=`. The interfaces differ in details:

                                nd              np and npx
    Arrays inside a list        not taken       taken
    No array at all             an error        the result goes to `ctx=`, or the current context
    Several results             a list          a list or a tuple
    `out=` of another dtype     an error        converted to
    A result with no gradient   stays recorded  is a constant
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from nbtensor.core.name_hints import signature_of
from nbtensor.core.nests import map_leaves
from nbtensor.core.tensor import Tensor
from nbtensor.graph.sizes import comparing_formulas
from nbtensor.mx.arrays import BaseArray, array_kind
from nbtensor.mx.base import ENGINE_FAULTS, FAULTS, MXNetError, numeric_types, translated
from nbtensor.mx.context import Context, as_context
from nbtensor.mx.operators.gradients import kept_in_graph
from nbtensor.mx.operators.table import OPERATORS, understood

Function = Callable[..., Any]

_SEVERAL = (list, tuple)
_NOT_ARRAYS = (list, tuple, int, float, type(None))  # passed for an array by mistake
# NumPy's options for every ufunc, of which MXNet takes only the defaults.
_UFUNC = {"where": True, "casting": "same_kind", "order": "K", "dtype": None, "subok": True}


def lift(
    function: Function, name: str = "", interface: Literal["nd", "np", "npx"] = "np"
) -> Function:
    """`function`, which takes and gives tensors, as a function of arrays.

    In "nd" and "npx" it is one of MXNet's operators: it takes settings as text too, and all its
    errors become `MXNetError`. In "np" and "npx" it may have a parameter `out`, which it can
    ignore, and one named `ctx`, which always gets a context.
    """
    name = name or function.__name__
    numpy_like, is_operator = interface != "nd", interface != "np"
    faults = FAULTS if is_operator else ENGINE_FAULTS
    compute = comparing_formulas(function)
    compute = compute if numpy_like else np.errstate(all="ignore")(compute)
    parameters = signature_of(function).parameters if numpy_like else {}
    order = [p.name for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    plain = min((order.index(key) for key in ("out", "ctx") if key in order), default=len(order))
    takes_ctx = "ctx" in parameters

    @functools.wraps(function)
    def lifted(*args: Any, out: Any = None, **settings: Any) -> Any:
        if plain < len(args) <= len(order):  # `out` or `ctx` came by position
            named = dict(zip(order[plain:], args[plain:], strict=False))
            return lifted(*args[:plain], **{"out": out} | named, **settings)
        inputs: list[BaseArray] = []
        operands = [unwrap(x, name, numpy_like, inputs) for x in args]
        if settings:
            settings = understood(settings) if is_operator else settings
            settings = {key: unwrap(x, name, numpy_like, inputs) for key, x in settings.items()}
        if inputs:
            kind, ctx = type(inputs[0]), inputs[0]._ctx._of_results
        elif numpy_like:
            kind = array_kind(True)
            ctx = out._ctx._of_results if isinstance(out, BaseArray) else as_context(None)
        else:
            raise _not_arrays(name, args)
        if takes_ctx:
            ctx = settings["ctx"] = as_context(settings.get("ctx") or ctx)
        try:
            result = compute(*operands, **settings)
        except faults as fault:
            raise translated(fault, name) from None
        except AttributeError:
            if not numpy_like and any(isinstance(x, _NOT_ARRAYS) for x in args[:2]):
                raise _not_arrays(name, args) from None
            raise
        result = _wrap_results(result, kind, ctx, inputs)
        return result if out is None else into(out, result, name, numpy_like)

    lifted.__name__ = lifted.__qualname__ = name.rpartition(".")[2]
    if numpy_like:  # for `help`: the annotations speak of tensors, which a caller never sees
        bare = [p.replace(annotation=p.empty) for p in parameters.values()]
        lifted.__signature__ = inspect.Signature(bare)  # type: ignore[attr-defined]
    if is_operator:
        lifted.__module__ = f"nbtensor.mx.{interface}"
    return lifted


def lift_operators(submodule: str = "") -> dict[str, Function]:
    """The operators of `nd` itself, or those of one of its submodules, by name."""
    return {
        name.rpartition(".")[2]: lift(operator, name, "nd")
        for name, operator in OPERATORS.items()
        if name.rpartition(".")[0] == submodule
    }


def lift_table(**rows: Function) -> dict[str, Function]:
    """Functions of `mx.np` that only hand their arguments, in MXNet's order, on to ours."""
    table = {name: lift(row, name) for name, row in rows.items()}
    for name, function in table.items():
        function.__module__, function.__doc__ = "nbtensor.mx.np", f"NumPy's `{name}`."
    return table


def lift_elementwise(rule: Function, name: str, count: int, numpy_like: bool) -> Function:
    """A leaner `lift` for arithmetic, which takes only arrays and numbers and gives no view."""
    compute = np.errstate(all="ignore")(rule)
    faults = ENGINE_FAULTS if numpy_like else FAULTS
    others = numeric_types if numpy_like else (*numeric_types, Tensor)

    def lifted(*args: Any, out: Any = None, **options: Any) -> Any:
        if len(args) != count or options:
            args, out = _operands_and_out(name, count, args, out, options)
        operands: list[Any] = []
        first = None
        for x in args:
            if isinstance(x, BaseArray) and x._numpy_like is numpy_like:
                operands.append(x._tensor)
                first = x if first is None else first
            elif isinstance(x, others):
                operands.append(x.item() if isinstance(x, np.generic) else x)
            else:
                raise _wrong_type(x, name, numpy_like)
        if first is None:  # only `np` passes numbers alone
            return getattr(np, name)(*args)
        try:
            tensor = compute(*operands)
        except faults as fault:
            raise translated(fault, name) from None
        tensor = tensor if numpy_like else kept_in_graph(tensor, operands)
        result = first._wrap(tensor, first._ctx._of_results)
        return result if out is None else into(out, result, name, numpy_like)

    lifted.__name__ = lifted.__qualname__ = name
    return lifted


def _operands_and_out(
    name: str, count: int, args: tuple[Any, ...], out: Any, options: dict[str, Any]
) -> tuple[tuple[Any, ...], Any]:
    """The operands and `out`, from a call that names the first or does not name the second."""
    names = ("x",) if count == 1 else ("x1", "x2")
    args += tuple(options.pop(key) for key in names[len(args) :] if key in options)
    if len(args) not in (count, count + 1):
        raise TypeError(f"{name} takes {count} operand(s) and `out`, but got {len(args)}.")
    for key, value in options.items():
        if key not in _UFUNC:
            raise TypeError(f"{name} has no argument {key!r}.")
        if value is not _UFUNC[key] and not (isinstance(value, str) and value == _UFUNC[key]):
            raise NotImplementedError(f"{name}: {key}={value!r} is not supported. Leave it out.")
    return args[:count], args[count] if len(args) > count else out


def unwrap(value: Any, name: str, numpy_like: bool, inputs: list[BaseArray]) -> Any:
    """An argument of `name`, with its tensor in place of each array. Those go to `inputs`."""
    if isinstance(value, BaseArray):
        if value._numpy_like is not numpy_like:
            raise _wrong_type(value, name, numpy_like)
        inputs.append(value)
        return value._tensor
    if isinstance(value, Traced):
        value.refuse(f"a direct call of {name}, which hybrid_forward should take from F")
    if numpy_like:
        is_nested = type(value) in (list, tuple)
        return type(value)([unwrap(x, name, True, inputs) for x in value]) if is_nested else value
    if type(value) is np.ndarray and (value.ndim > 1 or not inputs):  # a vector may be a setting
        raise _not_arrays(name, (value,))
    return value.item() if isinstance(value, np.generic) else value


def _wrap_results(result: Any, kind: type[BaseArray], ctx: Context, inputs: list[BaseArray]) -> Any:
    """`result` with an array in place of each tensor. None shares memory with an input."""
    if not isinstance(result, Tensor):
        if not isinstance(result, _SEVERAL):
            return result
        items = [_wrap_results(item, kind, ctx, inputs) for item in result]
        return tuple(items) if kind._numpy_like and isinstance(result, tuple) else items
    if not (kind._numpy_like or result._storage.tracked):
        result = kept_in_graph(result, (x._tensor for x in inputs))
    # An operator of `nd` gets only arrays, so any other view of its making can stay if row-major.
    data, storage = result._data, result._storage
    if result._step is not None and (
        kind._numpy_like or data is None or not data.flags.c_contiguous
    ):
        return kind._wrap(result.copy(), ctx)
    for x in inputs:
        if x._tensor._storage is storage:
            return kind._wrap(result.copy(), ctx)
    return kind._wrap(result, ctx)


def into(out: Any, result: Any, name: str, numpy_like: bool) -> Any:
    """Finish a call with `out=`: write an array, or each of several, to the one that it names."""
    targets = out if isinstance(out, _SEVERAL) else (out,)
    results = result if isinstance(result, _SEVERAL) else (result,)
    if len(targets) != len(results):
        raise _wrong_out(name, len(results), numpy_like)
    pairs = []
    for target, array in zip(targets, results, strict=True):
        if not isinstance(target, BaseArray) or type(target) is not type(array):
            raise _wrong_out(name, len(results), numpy_like)
        old, new = target._tensor, array._tensor
        if old.shape != new.shape:
            raise _misfit(name, f"has shape {new.shape}", f"has {old.shape}")
        if old.dtype != new.dtype:
            if not numpy_like:
                raise _misfit(name, f"is {new.dtype}", f"is {old.dtype}")
            new = new.astype(old.dtype)
        pairs.append((target, new))
    for target, new in pairs:
        target._write(new)
    return targets[0] if numpy_like and len(targets) == 1 else out


def _misfit(name: str, result: str, out: str) -> MXNetError:
    return MXNetError(f"{name}: the result {result}, but out= {out}. They must match.")


def _wrong_out(name: str, count: int, numpy_like: bool) -> Exception:
    error, kind = (TypeError, "mx.np array") if numpy_like else (MXNetError, "NDArray")
    return error(f"{name}: out= needs {count} {kind}(s), one for each result.")


def _wrong_type(x: Any, name: str, numpy_like: bool) -> TypeError:
    if isinstance(x, BaseArray) and numpy_like:
        return TypeError(
            "mx.np and npx take mx.np arrays, but got an NDArray. Convert it, with no copy, by "
            "x.as_np_ndarray()."
        )
    if isinstance(x, BaseArray):
        return TypeError(
            f"{name} belongs to mx.nd, but got an mx.np array. Use the function of mx.np or npx, "
            "or convert the array with .as_nd_ndarray()."
        )
    if numpy_like:
        return TypeError(
            f"{name} takes mx.np arrays and numbers, but got a {type(x).__module__}."
            f"{type(x).__name__}. Convert it with mx.np.array(x)."
        )
    return TypeError(f"type {type(x)} not supported by {name}. Convert it with nd.array(x).")


def _not_arrays(name: str, args: tuple[Any, ...]) -> Exception:
    kinds = ", ".join(type(x).__name__ for x in args) or "nothing"
    return AssertionError(  # as in MXNet
        f"{name} takes NDArrays, each as an argument of its own, but got {kinds}. Convert data "
        "with nd.array(data), and unpack a list of arrays with *."
    )


# Gluon's layers serve both interfaces, and have checked their arguments already.


class Traced:
    """What a block is called on by `export`: a `Symbol` of symbols/tracing.py, with no tensor."""

    __array_priority__ = 1000.0  # so that `np.float32(2) * x` comes here
    __array_ufunc__ = None

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


def to_arrays(nest: Any, kind: type[BaseArray], ctx: Context | None) -> Any:
    """The same nest, with an array around each tensor."""
    if isinstance(nest, Tensor):
        return kind._wrap(nest, ctx)
    return map_leaves(lambda x: kind._wrap(x, ctx) if isinstance(x, Tensor) else x, nest)


def to_tensors(nest: Any) -> Any:
    """The same nest, with each array's tensor in its place."""
    if isinstance(nest, BaseArray):
        return nest._tensor
    return map_leaves(lambda x: x._tensor if isinstance(x, BaseArray) else x, nest)


def computed(name: str, function: Callable[..., Any], *arrays: Any, **settings: Any) -> Any:
    """A function of tensors, of `nd` or `np` arrays. The results are of the first one's class."""
    if isinstance(first := arrays[0], Traced):
        first.refuse(name)
    try:
        result = function(*[to_tensors(x) if x is not None else x for x in arrays], **settings)
    except FAULTS as fault:
        raise translated(fault, name) from None
    if isinstance(result, Tensor) and result._storage is first._tensor._storage:
        result = result.copy()  # so that a write to the result leaves the input alone
    return to_arrays(result, type(first), first._ctx._of_results)


def operated(name: str, *arrays: Any, **settings: Any) -> Any:
    """`computed`, with MXNet's operator of this name."""
    if isinstance(arrays[0], Traced):
        return arrays[0].operated(name, arrays, settings)
    return computed(name, OPERATORS[name], *arrays, **settings)
