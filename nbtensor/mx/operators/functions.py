"""Operators of one operand, element by element. The result has its dtype.

The special functions are written in simpler ops, so that they have gradients and compile.
"""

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


_SHIFT = 10  # from here up, four terms of Stirling's series are good to 1e-12


def _log_gamma(x: Tensor) -> Tensor:
    """log |gamma(x)| of float64. The left half of the axis is reflected to the right."""
    left = x < 0.5
    right = nbt.where(left, 1 - x, x)
    z, steps = right + _SHIFT, nbt.log(right)
    for step in range(1, _SHIFT):
        steps = steps + nbt.log(right + step)
    w = 1 / (z * z)
    series = (1 / 12 - w * (1 / 360 - w * (1 / 1260 - w / 1680))) / z
    found = (z - 0.5) * nbt.log(z) - z + math.log(2 * math.pi) / 2 + series - steps
    sine = nbt.sin(math.pi * nbt.where(left, x - nbt.round(x), 0.5))
    return nbt.where(left, math.log(math.pi) - nbt.log(abs(sine)) - found, found)


@operator()
def gammaln(data: Tensor) -> Tensor:
    """log |gamma(x)|"""
    exact = (data == 1) | (data == 2)
    found = _log_gamma(data.astype(nbt.float64))
    return (found - nbt.where(exact, found.detach(), 0)).astype(data.dtype)


@operator()
def gamma(data: Tensor) -> Tensor:
    """The gamma function: (x - 1)! for whole numbers."""
    x = data.astype(nbt.float64)
    size, whole = nbt.exp(_log_gamma(x)), x == nbt.floor(x)
    size = size + nbt.where(whole & (x > 0) & (x < 15), nbt.round(size) - size, 0).detach()
    signed = nbt.where((x < 0) & (nbt.floor(x) % 2 == 1), -size, size)
    return nbt.where((x < 0) & whole, math.nan, signed).astype(data.dtype)


@operator()
def erfinv(data: Tensor) -> Tensor:
    """The inverse of `erf`."""
    y = data.astype(nbt.float64)
    inside = abs(y) < 1
    target = nbt.where(inside, y, 0)
    # Winitzki's approximation, then Newton's method, whose last step also gives the gradient.
    log = nbt.log1p(-target * target).detach()
    middle = 2 / (math.pi * 0.147) + log / 2
    x = nbt.sign(target).detach() * nbt.sqrt(abs(nbt.sqrt(middle * middle - log / 0.147) - middle))
    for _ in range(4):
        x = x - (nbt.erf(x) - target) * nbt.exp(x * x) * (math.sqrt(math.pi) / 2)
    outside = nbt.where(abs(y) == 1, y.detach() * math.inf, math.nan)
    return nbt.where(inside, x, outside).astype(data.dtype)
