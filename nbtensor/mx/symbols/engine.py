"""What the operators in a symbol file do: those of `nd`, and those that only the engine has."""

import inspect
import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import ShapeError
from nbtensor.mx import operators  # noqa: F401 (it fills the table)
from nbtensor.mx.base import dtype_of
from nbtensor.mx.context import current_context, device_of
from nbtensor.mx.operators import sequences, shaping
from nbtensor.mx.operators.arithmetic import BINARY
from nbtensor.mx.operators.operands import as_tuple
from nbtensor.mx.operators.table import OPERATORS, understood

Function = Callable[..., Any]

# By the engine's name for each, its name in `BINARY`.
ARITHMETIC = {
    "plus": "add",
    "minus": "subtract",
    "mul": "multiply",
    "div": "divide",
    "mod": "modulo",
}
ARITHMETIC |= {name: name for name in BINARY if name not in ARITHMETIC.values()}
# The same for `mx.np`.
NUMPY_ARITHMETIC = {name: name for name in ("add", "subtract", "multiply", "power")}
NUMPY_ARITHMETIC |= {"true_divide": "divide", "mod": "modulo"}
NUMPY_ELEMENTWISE = "abs cos exp log log1p negative sign sin sqrt square tanh".split()  # noqa: SIM905
# Settings that steer training or placing, which old files do not mark with two underscores.
_HINTS = re.compile(r"__.*|(.*_)?(lr_mult|wd_mult|ctx_group|mirror_stage|force_mirroring)|ctx")
_NOT_NUMBERS = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}


def _with_number(
    rule: Function, swap: bool, data: Tensor, *, scalar: float, is_int: bool = False
) -> Any:
    return rule(scalar, data) if swap else rule(data, scalar)


def _full(*, shape: Any, value: float, dtype: Any = None) -> Tensor:
    """A size that is not known, such as the batch of a first state, is 1 here, and broadcasts."""
    sizes = [max(size, 1) for size in as_tuple(shape)]
    return nbt.full(sizes, value, dtype_of(dtype), device=device_of(current_context()))


def _arange(
    *,
    start: float,
    stop: Any = None,
    step: float = 1,
    repeat: int = 1,
    infer_range: bool = False,
    dtype: Any = None,
) -> Tensor:
    from nbtensor.mx.nd.creation import arange

    return arange(start, stop, step, repeat, dtype=dtype)._tensor


def _random(name: str, *like: Tensor, **settings: Any) -> Tensor:
    from nbtensor.mx.nd import random

    settings |= {"shape": like[0].shape, "dtype": like[0].dtype} if like else {}
    drawn: Tensor = getattr(random, name)(**settings)._tensor
    return drawn


def _reshape(
    data: Tensor,
    shape: Any = (),
    reverse: bool = False,
    target_shape: Any = (),
    keep_highest: bool = False,
) -> Tensor:
    if not as_tuple(shape):  # the oldest form, in which 0 takes what is left
        shape = [size or -1 for size in as_tuple(target_shape)]
        shape[:1] = data.shape[:1] if keep_highest else shape[:1]
    return shaping.reshape(data, shape, reverse)


def _split(
    data: Tensor, indices: Any = (), axis: int = 1, squeeze_axis: bool = False, sections: int = 0
) -> Any:
    return shaping.split_v2(data, sections or as_tuple(indices)[1:], axis, squeeze_axis)


def _recurrent(data: Tensor, parameters: Tensor, *others: Tensor, **settings: Any) -> Any:
    def for_each_row(x: Tensor) -> Tensor:
        is_shared = x.ndim == data.ndim == 3 and x.shape[1] == 1
        return nbt.broadcast_to(x, (x.shape[0], data.shape[1], x.shape[2])) if is_shared else x

    return OPERATORS["RNN"](data, parameters, *map(for_each_row, others), **settings)


def _elementwise(rule: Function, lhs: Tensor, rhs: Tensor) -> Any:
    """The shapes are equal, but for the sizes that `_full` did not know."""
    if lhs.ndim != rhs.ndim:
        raise ShapeError(f"the operands have shapes {lhs.shape} and {rhs.shape}. Make them equal.")
    return rule(lhs, rhs)


def _reduction(
    rule: Function, a: Tensor, axis: Any = None, dtype: Any = None, keepdims: bool = False
) -> Any:
    return rule(a if dtype is None else a.astype(dtype_of(dtype)), axis, keepdims=bool(keepdims))


def _joined(*data: Tensor, dim: int = 0, axis: int | None = None) -> Tensor:
    return nbt.concat(data, dim if axis is None else axis)


def _of_numpy(module: str, name: str) -> Function:
    """A function of `mx.np` or `npx`, on tensors."""
    from nbtensor import mx

    function: Function = getattr(getattr(mx, module), name).__wrapped__
    return function


_ENGINE: dict[str, Function] = {
    "Reshape": _reshape,
    "reshape": _reshape,
    "RNN": _recurrent,
    "BatchNorm_v1": OPERATORS["BatchNorm"],
    "_copy": OPERATORS["identity"],
    "_split_v2": _split,
    "_arange": _arange,
    "_full": _full,
    **dict.fromkeys(("_zeros", "_npi_zeros"), partial(_full, value=0)),
    **dict.fromkeys(("_ones", "_npi_ones"), partial(_full, value=1)),
    **dict.fromkeys(("_rnn_param_concat", "_npi_rnn_param_concat", "_npi_concatenate"), _joined),
    "_npi_stack": OPERATORS["stack"],
    "_npi_swapaxes": OPERATORS["swapaxes"],
    "_npi_expand_dims": OPERATORS["expand_dims"],
    "_npi_matmul": lambda a, b: a @ b,
    "_np_dot": lambda a, b: nbt.dot(a, b),
    "_np_reshape": lambda a, newshape, order="C": a.reshape(as_tuple(newshape)),
    "_np_squeeze": lambda a, axis=None: nbt.squeeze(a, axis),
    "_np_transpose": lambda a, axes=None: nbt.transpose(a, axes or None),
    "_np_sum": partial(_reduction, nbt.sum),
    "_npi_mean": partial(_reduction, nbt.mean),
    "_np_max": partial(_reduction, _of_numpy("np", "max")),
    "_np_min": partial(_reduction, _of_numpy("np", "min")),
    "_npx_reshape": _of_numpy("npx", "reshape"),
    "_npx_relu": OPERATORS["relu"],
    "_npx_sigmoid": OPERATORS["sigmoid"],
    "_npi_absolute": OPERATORS["abs"],
    **{f"_npi_{name}": OPERATORS[name] for name in NUMPY_ELEMENTWISE},
}
for _name in ("normal", "uniform"):
    _ENGINE[f"_random_{_name}"] = _ENGINE[f"_random_{_name}_like"] = partial(_random, _name)
for _start, _table in (("_", ARITHMETIC), ("_npi_", NUMPY_ARITHMETIC)):
    for _name, _own in _table.items():
        _ENGINE[f"{_start}{_name}"] = BINARY[_own]
        _ENGINE[f"{_start}{_name}_scalar"] = partial(_with_number, BINARY[_own], False)
        _ENGINE[f"{_start}r{_name}_scalar"] = partial(_with_number, BINARY[_own], True)
for _name, _own in (("add", "add"), ("sub", "subtract"), ("mul", "multiply"), ("div", "divide")):
    _ENGINE[f"elemwise_{_name}"] = _ENGINE[f"_{_name}"] = partial(_elementwise, BINARY[_own])


def function_of(op: str) -> Function | None:
    """The function of tensors that a file means by `op`."""
    old = (
        re.sub("Scalar$", "_scalar", op).lower() if op.startswith("_") else op
    )  # as in _PlusScalar
    public = re.sub("^_(contrib|linalg)_", r"\1.", op)
    return _ENGINE.get(op) or OPERATORS.get(public) or _ENGINE.get(old)


def settings_of(op: str, count: int, texts: Mapping[str, str]) -> dict[str, Any]:
    """The settings of a call with `count` inputs, as values. A `TypeError` if they do not fit."""
    function: Any = function_of(op)
    # Python 2 wrote its long integers as in "(3L, 3L)".
    plain = {k: re.sub(r"(?<=\d)L\b", "", v) for k, v in texts.items() if not _HINTS.fullmatch(k)}
    settings = {k: _NOT_NUMBERS.get(plain[k], v) for k, v in understood(plain).items()}
    signature = inspect.signature(sequences.RNN if op == "RNN" else function)
    # A file also lists settings that were left unset, or off.
    settings = {
        name: value
        for name, value in settings.items()
        if name in signature.parameters or not (value is None or value is False)
    }
    signature.bind(*[None] * count, **settings)
    return settings


def result_count(op: str, settings: Mapping[str, Any]) -> int:
    """How many results a call gives."""
    if op in ("split", "SliceChannel"):
        return int(settings["num_outputs"])
    if op == "_split_v2":
        return int(settings.get("sections") or len(as_tuple(settings.get("indices", ()))))
    if op == "RNN" and settings.get("state_outputs"):
        return 3 if settings.get("mode", "lstm") == "lstm" else 2
    if settings.get("output_mean_var"):
        return 3
    pairs = ("moments", "gelqf", "syevd", "slogdet")
    if op.rpartition("_")[2] in pairs or settings.get("ret_typ") == "both":
        return 2
    return 3 if op == "_contrib_MultiBoxTarget" else 1
