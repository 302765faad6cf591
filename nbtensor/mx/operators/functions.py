"""Operators of one operand, element by element. The result has its dtype."""

import math
from collections.abc import Callable
from typing import Any

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.mx.base import dtype_of
from nbtensor.mx.operators.operands import clipped, in_floats
from nbtensor.mx.operators.table import operator
from nbtensor.ops import activations


def _unary(name: str, rule: Callable[[Tensor], Any], doc: str, *, exact: bool = False) -> None:
    @operator(name)
    def function(data: Tensor) -> Any:
        return rule(data) if exact or data.dtype.kind == "f" else in_floats(rule, data)

    function.__name__, function.__doc__ = name, doc


def _cbrt(x: Tensor) -> Tensor:
    rough = nbt.sign(x) * abs(x) ** (1 / 3)
    # A step of Newton's method takes out the rounding of 1/3, so that 27 gives 3.
    step = (rough - x / (rough * rough)).detach() / 3
    return rough - nbt.where(nbt.isfinite(step), step, 0)


def _round(x: Tensor) -> Tensor:
    if x.dtype.kind != "f":
        return x.copy()
    whole = nbt.trunc(x)
    return nbt.where(abs(x - whole) >= 0.5, whole + nbt.sign(x), whole)


def _relu(x: Tensor) -> Any:
    return activations.relu(x) if x.dtype.kind == "f" else x * (x > 0)


def _rint(x: Tensor) -> Tensor:
    if x.dtype.kind != "f":
        return x.copy()
    below, above = nbt.floor(x), nbt.ceil(x)
    return nbt.where(x - below <= above - x, below, above)


for _name in "exp expm1 log log1p log2 log10 sqrt sin cos tan sinh cosh tanh erf".split():  # noqa: SIM905
    _unary(_name, getattr(nbt, _name), f"{_name}(x) of each element.")
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    _unary(f"arc{_name}", getattr(nbt, f"a{_name}"), f"The inverse of {_name}.")
for _name in ("abs", "sign", "negative", "square", "floor", "ceil", "trunc"):
    _unary(_name, getattr(nbt, _name), f"{_name}(x) of each element.", exact=True)
_unary("fix", nbt.trunc, "The next whole number towards zero.", exact=True)
_unary("round", _round, "The nearest whole number. A half goes away from zero.", exact=True)
_unary("rint", _rint, "The nearest whole number. A half goes down.", exact=True)
_unary("reciprocal", lambda x: 1 / x, "1 / x")
_unary("rsqrt", lambda x: 1 / nbt.sqrt(x), "1 / sqrt(x)")
_unary("cbrt", _cbrt, "The cube root.")
_unary("rcbrt", lambda x: 1 / _cbrt(x), "1 / cbrt(x)")
_unary("degrees", lambda x: x * (180 / math.pi), "Radians as degrees.")
_unary("radians", lambda x: x * (math.pi / 180), "Degrees as radians.")
_unary("relu", _relu, "max(x, 0)", exact=True)
_unary("sigmoid", activations.sigmoid, "1 / (1 + exp(-x))")
_unary("softsign", lambda x: x / (1 + abs(x)), "x / (1 + |x|)")
_unary("logical_not", lambda x: (x == 0).astype(x.dtype), "1 where x is 0, else 0.", exact=True)
_unary("zeros_like", nbt.zeros_like, "Zeros of the same shape and dtype.", exact=True)
_unary("ones_like", nbt.ones_like, "Ones of the same shape and dtype.", exact=True)


@operator()
def identity(data: Tensor) -> Tensor:
    """A copy."""
    return data.copy()


@operator("stop_gradient", "BlockGrad")
def stop_gradient(data: Tensor) -> Tensor:
    """A copy through which no gradient flows."""
    return data.detach()


@operator("cast", "Cast", "amp_cast")
def cast(data: Tensor, dtype: Any) -> Tensor:
    """The values in another dtype."""
    return data.astype(dtype_of(dtype))


@operator()
def clip(data: Tensor, a_min: float, a_max: float) -> Tensor:
    """The values, kept from `a_min` to `a_max`. On a bound itself, the gradient still passes."""
    return clipped(data, a_min, a_max)


@operator()
def hard_sigmoid(data: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    """alpha * x + beta, kept from 0 to 1."""
    return in_floats(lambda x: activations.hardtanh(alpha * x + beta, low=0.0, high=1.0), data)


@operator()
def smooth_l1(data: Tensor, scalar: float = 1.0) -> Tensor:
    """(scalar * x)**2 / 2 near zero, and |x| - 1 / (2 * scalar**2) further out."""
    steepness = scalar * scalar
    near = abs(data) <= 1 / steepness
    return nbt.where(near, 0.5 * steepness * data * data, abs(data) - 0.5 / steepness)
