"""Arithmetic, logic and the functions of one number."""

import math
from functools import reduce
from typing import Any

from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import float64
from nbtensor.io.onnx.importing.idioms import recognised
from nbtensor.io.onnx.importing.rules import Maybe, NodeContext, Rule, cast, chosen, dtype_of, rule
from nbtensor.io.onnx.importing.sizes import Ratio, least
from nbtensor.ops import arithmetic, functions, logic, piecewise
from nbtensor.ops.activations import (
    elu,
    gelu,
    gelu_tanh,
    hardtanh,
    leaky_relu,
    mish,
    relu,
    sigmoid,
    silu,
    softplus,
)
from nbtensor.ops.arithmetic import maximum, minimum
from nbtensor.ops.logic import where

_OF_ONE: dict[str, Rule] = {
    "Abs": functions.absolute, "Neg": arithmetic.negative, "Sign": functions.sign,
    "Exp": functions.exp, "Expm1": functions.expm1, "Log": functions.log, "Log1p": functions.log1p,
    "Sqrt": functions.sqrt, "Erf": functions.erf, "Reciprocal": lambda x: 1 / x,
    "Sin": functions.sin, "Cos": functions.cos, "Tan": functions.tan,
    "Asin": functions.arcsin, "Acos": functions.arccos, "Atan": functions.arctan,
    "Sinh": functions.sinh, "Cosh": functions.cosh, "Tanh": functions.tanh,
    "Asinh": functions.arcsinh, "Acosh": functions.arccosh, "Atanh": functions.arctanh,
    "Floor": piecewise.floor, "Ceil": piecewise.ceil,
    "Round": lambda x: piecewise.round_(x, decimals=0),
    "Not": logic.invert, "BitwiseNot": logic.invert, "IsNaN": logic.isnan,
    "Relu": relu, "Sigmoid": sigmoid, "Softplus": softplus, "Mish": mish,
    "Softsign": lambda x: x / (1 + abs(x)),
    "HardSwish": lambda x: x * hardtanh(x / 6 + 0.5, low=0.0, high=1.0),
    "Identity": lambda x: x,
}  # fmt: skip
_OF_TWO: dict[str, Rule] = {
    "Add": arithmetic.add, "Sub": arithmetic.subtract, "Mul": arithmetic.multiply,
    "Equal": logic.equal, "Less": logic.less, "LessOrEqual": logic.less_equal,
    "Greater": logic.greater, "GreaterOrEqual": logic.greater_equal,
    "And": logic.bitwise_and, "Or": logic.bitwise_or, "Xor": logic.bitwise_xor,
    "BitwiseAnd": logic.bitwise_and, "BitwiseOr": logic.bitwise_or, "BitwiseXor": logic.bitwise_xor,
    "PRelu": lambda x, slope: where(x < 0, slope * x, x),
}  # fmt: skip
_OF_MANY: dict[str, Rule] = {"Sum": arithmetic.add, "Max": maximum, "Min": minimum}


@rule(*_OF_ONE)
def _of_one(at: NodeContext, x: Tensor) -> Tensor:
    return _OF_ONE[at.op](x)


@rule(*_OF_TWO)
def _of_two(at: NodeContext, a: Tensor, b: Tensor) -> Tensor:
    result = _OF_TWO[at.op](a, b)
    return recognised(result) if at.op in ("Add", "Mul") else result


@rule(*_OF_MANY)
def _of_many(at: NodeContext, *inputs: Tensor) -> Tensor:
    return reduce(_OF_MANY[at.op], inputs)


@rule("Mean")
def _mean(at: NodeContext, *inputs: Tensor) -> Tensor:
    return reduce(arithmetic.add, inputs) / len(inputs)


@rule("Where")
def _where(at: NodeContext, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return where(condition, a, b)


def _never_negative(at: NodeContext, x: Tensor) -> bool:
    if x.dtype.kind == "u":
        return True
    values = at.folder.peek(x)
    if values is None:
        return False
    # A formula with free sizes stands for a size, such as `length - 1`, unless it is plainly minus.
    return all(not isinstance(n, Ratio) and least(-n) <= 0 for n in values.ravel().tolist())


def _truncated_remainder(a: Tensor, b: Tensor) -> Tensor:
    """What is left of a / b when that is rounded towards zero: it has the sign of `a`."""
    if a.dtype.kind == "f":
        return piecewise.copysign(abs(a) % abs(b), a)
    left = a % b
    return where((left != 0) & ((a < 0) != (b < 0)), left - b, left)


@rule("Div")
def _divide(at: NodeContext, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind not in "ui":
        return a / b
    if _never_negative(at, a) and _never_negative(at, b):
        return a // b
    return (a - _truncated_remainder(a, b)) // b


@rule("Mod")
def _mod(at: NodeContext, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if not fmod or (a.dtype.kind != "f" and _never_negative(at, a) and _never_negative(at, b)):
        return a % b
    return _truncated_remainder(a, b)


@rule("Pow")
def _power(at: NodeContext, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind != "f" and b.dtype.kind == "f":
        return cast(cast(a, float64) ** cast(b, float64), a.dtype)
    return a ** at.folder.folded(cast(b, a.dtype))


@rule("BitShift")
def _shift(at: NodeContext, x: Tensor, places: Tensor, *, direction: str) -> Tensor:
    return x << places if chosen("direction", direction, "LEFT", "RIGHT") == "LEFT" else x >> places


@rule("IsInf")
def _is_inf(
    at: NodeContext, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1
) -> Tensor:
    if detect_negative and detect_positive:
        return logic.isinf(x)
    return x == (-math.inf if detect_negative else math.inf if detect_positive else math.nan)


# `saturate` and `round_mode` matter only to 8-bit floats, which we do not have.
@rule("Cast")
def _cast(
    at: NodeContext, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return cast(x, dtype_of(to))


@rule("CastLike")
def _cast_like(
    at: NodeContext, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return cast(x, like.dtype)


@rule("Clip")
def _clip(
    at: NodeContext,
    x: Tensor,
    low: Maybe = None,
    high: Maybe = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Tensor:
    least, most = min if low is None else low, max if high is None else high
    if least is None:
        return x if most is None else minimum(x, most)
    return maximum(x, least) if most is None else piecewise.clip(x, least, most)


@rule("LeakyRelu")
def _leaky_relu(at: NodeContext, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return leaky_relu(x, slope=alpha)


@rule("ThresholdedRelu")
def _thresholded_relu(at: NodeContext, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x > alpha, x, 0)


@rule("Elu")
def _elu(at: NodeContext, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return elu(x, alpha=alpha)


@rule("Celu")
def _celu(at: NodeContext, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return alpha * elu(x / alpha, alpha=1.0)


@rule("Selu")
def _selu(
    at: NodeContext, x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701
) -> Tensor:
    return gamma * elu(x, alpha=alpha)


@rule("HardSigmoid")
def _hard_sigmoid(at: NodeContext, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return hardtanh(alpha * x + beta, low=0.0, high=1.0)


@rule("Gelu")
def _gelu(at: NodeContext, x: Tensor, *, approximate: str = "none") -> Tensor:
    return gelu(x) if chosen("approximate", approximate, "none", "tanh") == "none" else gelu_tanh(x)


@rule("Swish")
def _swish(at: NodeContext, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return silu(x) if alpha == 1 else x * sigmoid(alpha * x)


@rule("Shrink")
def _shrink(at: NodeContext, x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return cast(where(x < -lambd, x + bias, where(x > lambd, x - bias, 0)), x.dtype)
