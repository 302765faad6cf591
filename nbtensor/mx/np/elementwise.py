"""Functions of each element. Unlike NumPy's they never widen: `exp` of integers is integers."""

import operator
from collections.abc import Callable
from typing import Any

import numpy

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.mx.lifting import Function, lift, lift_elementwise
from nbtensor.mx.np.multiarray import ndarray
from nbtensor.mx.operators.arithmetic import BINARY, array_first, number_in
from nbtensor.mx.operators.operands import clipped
from nbtensor.mx.operators.table import OPERATORS


def _ufunc(name: str, count: int, rule: Function) -> Function:
    function = lift_elementwise(rule, name, count, numpy_like=True)
    function.__doc__ = f"`{name}({'x' if count == 1 else 'x1, x2'}, out=None)`, element by element."
    return function


def _counted(x: Any) -> Any:
    return x.astype(nbt.int64) if isinstance(x, Tensor) and x.dtype.kind == "b" else x


def _arithmetic(rule: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """One of `nd`'s operators. Here two dtypes may meet, and booleans count as 0 and 1."""

    def mixed(a: Any, b: Any) -> Any:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return rule(_counted(a), _counted(b))
        if a.dtype != b.dtype:
            dtype = nbt.result_type(a, b)
            a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
        return rule(a, b)

    return mixed


def _in_kind(rule: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """A number is first converted to the array's dtype, so integers equal 1.5 where they are 1."""

    def converted(a: Any, b: Any) -> Any:
        if not isinstance(a, Tensor):
            a = number_in(a, b.dtype)
        elif not isinstance(b, Tensor):
            b = number_in(b, a.dtype)
        return rule(a, b)

    return converted


def _rules() -> tuple[dict[str, Any], dict[str, Any]]:
    shared = """abs arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil cos cosh degrees exp
        expm1 fix floor log log10 log1p log2 radians reciprocal rint sign sin sinh sqrt square tan
        tanh trunc"""
    unary = {name: OPERATORS[name] for name in shared.split()}
    unary |= {name: getattr(nbt, name) for name in ("isfinite", "isinf", "isnan")}
    unary |= {
        "absolute": unary["abs"],
        "fabs": unary["abs"],
        "deg2rad": unary["radians"],
        "rad2deg": unary["degrees"],
        "negative": lambda x: -_counted(x),
        "positive": operator.pos,
        "real": operator.pos,
        "invert": operator.invert,
        "bitwise_not": operator.invert,
        "logical_not": lambda x: x == 0,
        "isposinf": lambda x: nbt.isinf(x) & (x > 0),
        "isneginf": lambda x: nbt.isinf(x) & (x < 0),
    }
    shared = "add subtract multiply power hypot"
    binary = {name: _arithmetic(BINARY[name]) for name in shared.split()}
    binary |= {name: array_first(_arithmetic(BINARY[name])) for name in ("maximum", "minimum")}
    binary |= dict.fromkeys(("mod", "remainder"), _arithmetic(BINARY["modulo"]))
    binary |= dict.fromkeys(("divide", "true_divide"), operator.truediv)
    plain = """equal not_equal less less_equal greater greater_equal bitwise_and bitwise_or
        bitwise_xor"""
    binary |= {name: _in_kind(getattr(nbt, name)) for name in plain.split()}
    binary |= {"arctan2": nbt.atan2, "copysign": nbt.copysign, "ldexp": lambda a, b: a * 2.0**b}
    return unary, binary


FUNCTIONS = {
    name: _ufunc(name, count, rule)
    for count, rules in enumerate(_rules(), 1)
    for name, rule in rules.items()
}


@lift
def around(x: Any, decimals: int = 0, out: Any = None) -> Any:
    """Rounded to this many decimals. A half goes to the even neighbour."""
    return nbt.round(x, decimals) if isinstance(x, Tensor) else numpy.round(x, decimals)


@lift
def clip(a: Any, a_min: float | None, a_max: float | None, out: Any = None) -> Any:
    """The values, kept within these bounds. None is no bound."""
    if a_min is None and a_max is None:
        raise ValueError("clip: pass a lower bound, an upper bound or both.")
    if not isinstance(a, Tensor):
        return numpy.clip(a, a_min, a_max)
    return clipped(a, a_min, a_max)


def nan_to_num(
    x: Any,
    copy: bool = True,
    nan: float = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Any:
    """With numbers in place of NaN and the infinities; in place unless `copy`."""
    if not isinstance(x, ndarray):
        return numpy.nan_to_num(x, copy, nan, posinf, neginf)
    return _finite(x, nan=nan, posinf=posinf, neginf=neginf, out=None if copy else x)


_finite = lift(nbt.nan_to_num)
