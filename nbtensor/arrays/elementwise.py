"""Functions that work element by element. Their operands broadcast."""

from collections.abc import Callable
from typing import Any

from nbtensor.arrays.creation import asarray
from nbtensor.arrays.dispatch import apply
from nbtensor.arrays.tensor import Tensor
from nbtensor.graph.dtypes import bool_
from nbtensor.graph.op import Op
from nbtensor.ops import arithmetic, functions, logic
from nbtensor.ops import matmul as products


def unary(op: Op) -> Callable[[Any], Tensor]:
    """The public function for an op of one operand."""

    def function(x: Any, /) -> Any:
        return apply(op, (x,), {})

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = op.__doc__
    return function


def binary(op: Op) -> Callable[[Any, Any], Tensor]:
    """The public function for an op of two operands."""

    def function(x1: Any, x2: Any, /) -> Any:
        return apply(op, (x1, x2), {})

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = op.__doc__
    return function


abs = unary(functions.absolute)
cos = unary(functions.cos)
erf = unary(functions.erf)
exp = unary(functions.exp)
expm1 = unary(functions.expm1)
isfinite = unary(logic.isfinite)
isnan = unary(logic.isnan)
log = unary(functions.log)
log1p = unary(functions.log1p)
sign = unary(functions.sign)
sin = unary(functions.sin)
sqrt = unary(functions.sqrt)
tanh = unary(functions.tanh)

matmul = binary(products.matmul)
maximum = binary(arithmetic.maximum)
minimum = binary(arithmetic.minimum)


def where(condition: Any, x1: Any, x2: Any, /) -> Tensor:
    """`x1` where the condition holds, `x2` elsewhere."""
    chosen: Tensor = apply(logic.where, (asarray(condition, bool_), x1, x2), {})
    return chosen
