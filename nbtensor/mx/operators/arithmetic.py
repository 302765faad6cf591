"""Operators of two operands, element by element. The result has the operands' one dtype."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import DType, bool_
from nbtensor.graph.errors import ShapeError
from nbtensor.mx.operators import gradients
from nbtensor.mx.operators.operands import same_dtype, same_shape
from nbtensor.mx.operators.table import OPERATORS, operator

Binary = Callable[[Any, Any], Any]
BINARY: dict[str, Binary] = {}  # these take a number on either side, too


def number_in(value: Any, dtype: DType) -> Any:
    """A number is converted to the array's dtype first, so 2.5 times an integer is 2 times it."""
    if isinstance(value, np.generic):
        value = value.item()
    if dtype.kind == "f" or not isinstance(value, int | float):
        return value
    return np.asarray(value).astype(dtype)[()]


def _binary(name: str, rule: Binary, doc: str, *broadcasting: str) -> Binary:
    def function(lhs: Any, rhs: Any) -> Any:
        if not isinstance(lhs, Tensor):
            dtype = rhs.dtype
            lhs = number_in(lhs, dtype)
        elif isinstance(rhs, Tensor):
            dtype = lhs.dtype
            same_dtype(lhs, rhs)
        else:
            dtype = lhs.dtype
            rhs = number_in(rhs, dtype)
        result = rule(lhs, rhs)
        return result if result.dtype == dtype else result.astype(dtype)

    function.__name__, function.__doc__ = name, doc
    BINARY[name] = function
    OPERATORS.update({f"broadcast_{each}": function for each in broadcasting})
    return function


def _divide(a: Any, b: Any) -> Any:
    if (a if isinstance(a, Tensor) else b).dtype.kind == "f":
        return a / b
    floor = a // b  # integers are cut towards zero, as in C
    return nbt.where((floor < 0) & (floor * b != a), floor + 1, floor)


def _modulo(a: Any, b: Any) -> Any:
    if not isinstance(b, Tensor):
        if b:
            return a % b
        b = nbt.zeros_like(a)
    return nbt.where(b == 0, 0, a % nbt.where(b == 0, 1, b))


def _power(a: Any, b: Any) -> Any:
    if (a if isinstance(a, Tensor) else b).dtype.kind == "f":
        return a**b
    if (a if isinstance(a, Tensor) else b).dtype.kind == "b":
        a, b = (x.astype(nbt.int64) if isinstance(x, Tensor) else int(x) for x in (a, b))
    whole = a ** abs(b)  # NumPy would refuse a negative exponent, which leaves only 1 and -1
    return nbt.where((b < 0) & (abs(a) != 1), 0, whole)


def array_first(rule: Binary) -> Binary:
    """A plain number never wins a tie, so maximum(0, x) has the gradient of maximum(x, 0)."""
    return lambda a, b: rule(a, b) if isinstance(a, Tensor) else rule(b, a)


add = _binary("add", lambda a, b: a + b, "lhs + rhs", "add", "plus")
subtract = _binary("subtract", lambda a, b: a - b, "lhs - rhs", "sub", "minus")
multiply = _binary("multiply", lambda a, b: a * b, "lhs * rhs", "mul")
divide = _binary("divide", _divide, "lhs / rhs. For integers, cut towards zero.", "div")
modulo = _binary("modulo", _modulo, "lhs % rhs, with the sign of rhs; 0 where rhs is 0.", "mod")
power = _binary("power", _power, "lhs ** rhs", "power")
_TIE = "In a tie, the first array has the gradient."
maximum = _binary("maximum", array_first(gradients.maximum), f"The larger. {_TIE}", "maximum")
minimum = _binary("minimum", array_first(gradients.minimum), f"The smaller. {_TIE}", "minimum")
hypot = _binary("hypot", nbt.hypot, "sqrt(lhs**2 + rhs**2)", "hypot")
for _name, _rule, _doc in (
    ("equal", nbt.equal, "lhs == rhs"),
    ("not_equal", nbt.not_equal, "lhs != rhs"),
    ("greater", nbt.greater, "lhs > rhs"),
    ("greater_equal", nbt.greater_equal, "lhs >= rhs"),
    ("lesser", nbt.less, "lhs < rhs"),
    ("lesser_equal", nbt.less_equal, "lhs <= rhs"),
    ("logical_and", lambda a, b: (a != 0) & (b != 0), "neither is 0"),
    ("logical_or", lambda a, b: (a != 0) | (b != 0), "either is not 0"),
    ("logical_xor", lambda a, b: (a != 0) ^ (b != 0), "just one is not 0"),
):
    _binary(_name, _rule, f"1 where {_doc}, and 0 elsewhere.", _name)


def _unbroadcast(name: str, function: Binary) -> None:
    @operator(name)
    def strict(lhs: Tensor, rhs: Tensor) -> Any:
        same_shape(lhs, rhs)
        return function(lhs, rhs)

    strict.__doc__ = f"{function.__doc__} (for arrays of one shape)"


for _name, _rule in (("add", add), ("sub", subtract), ("mul", multiply), ("div", divide)):
    _unbroadcast(f"elemwise_{_name}", _rule)


@operator("add_n", "ElementWiseSum")
def add_n(*args: Tensor) -> Tensor:
    """The total of arrays of one shape."""
    same_shape(*args)
    same_dtype(*args)
    return reduce(Tensor.__add__, args)


@operator()
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """`x` where the condition is not 0, `y` elsewhere. A vector of conditions chooses rows."""
    same_shape(x, y)
    same_dtype(x, y)
    if condition.shape not in (x.shape, x.shape[:1]):
        raise ShapeError(
            f"the condition has shape {condition.shape}. Pass {x.shape}, or {x.shape[:1]}."
        )
    if condition.ndim < x.ndim:
        condition = condition.reshape(condition.shape + (1,) * (x.ndim - 1))
    return nbt.where(condition.astype(bool_, copy=False), x, y)
