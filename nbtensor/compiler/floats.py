"""Arithmetic among float arguments, where Python and compiled code part ways.

Python raises for `1 / 0.0` and `10.0 ** 400`, and makes `(-1.0) ** 0.5` complex. Compiled code
would go on with infinity or NaN.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nbtensor.capture.tracing import Trace
from nbtensor.graph.errors import refusal
from nbtensor.graph.node import Node
from nbtensor.graph.op import Op
from nbtensor.graph.walk import ancestry
from nbtensor.ops import arithmetic
from nbtensor.ops.sources import constant, input_

_PARTIAL: dict[Op, Callable[..., Any]] = {
    arithmetic.divide: operator.truediv,
    arithmetic.floor_divide: operator.floordiv,
    arithmetic.remainder: operator.mod,
    arithmetic.power: operator.pow,
}
_OPERATORS: dict[Op, Callable[..., Any]] = _PARTIAL | {
    arithmetic.add: operator.add,
    arithmetic.subtract: operator.sub,
    arithmetic.multiply: operator.mul,
    arithmetic.negative: operator.neg,
}


class FloatCheck:
    """A trace's divisions and powers of float arguments, which Python repeats before each call."""

    def __init__(self, trace: Trace, has_float32: bool) -> None:
        if any(_differs(n, has_float32) and _of_arguments(n, trace) for n in trace.numbers):
            raise refusal("it needs the value of a float")
        risky = [n for n in trace.numbers if n.op in _PARTIAL and _of_arguments(n, trace)]
        self._steps = [(node, _function(node, trace)) for node in ancestry(risky)]

    def __bool__(self) -> bool:
        return bool(self._steps)

    def passes(self) -> bool:
        values: dict[Node, float] = {}
        try:
            for node, function in self._steps:
                values[node] = float(function(*[values[x] for x in node.inputs]))
        except (ArithmeticError, TypeError):  # `float` refuses a complex number
            return False
        return True


def _differs(node: Node, has_float32: bool) -> bool:
    """A trace computes with every float as a float64, and takes `True + True` for True."""
    if has_float32 and node.op in _OPERATORS:
        return True
    return all(x.dtype.kind == "b" for x in (node, *node.inputs))


def _of_arguments(node: Node, trace: Trace) -> bool:
    inputs = [source for source in ancestry([node]) if source.op is input_]
    return all(source in trace.settings for source in inputs) and any(
        source.attrs["name"] == "argument" for source in inputs
    )


def _function(node: Node, trace: Trace) -> Callable[..., Any]:
    if node.op is constant:
        return partial(float, constant.compute(np, **node.attrs))

    def by_numpy(*values: float) -> Any:
        arrays = [
            np.asarray(x, source.dtype) for x, source in zip(values, node.inputs, strict=True)
        ]
        with np.errstate(all="ignore"):
            return node.op.compute(np, *arrays, **node.attrs)

    return trace.settings.get(node) or _OPERATORS.get(node.op, by_numpy)
