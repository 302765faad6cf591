"""Python floats as arguments of `jit`. They are inputs of the graph, where that changes nothing.

A symbol is not a float in every way, and Python and compiled code part ways in arithmetic. Python
raises for `1 / 0.0` and `10.0 ** 400`, and makes `(-1.0) ** 0.5` complex. Compiled code would go on
with infinity or NaN.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nbtensor.capture.fingerprints import frozen
from nbtensor.capture.graphs import Capture
from nbtensor.capture.tracing import Trace
from nbtensor.compiler.passes.simplify import compute_alike
from nbtensor.core.nests import leaves_of
from nbtensor.core.tensor import Number, Tensor
from nbtensor.graph.devices import CPU
from nbtensor.graph.dtypes import float64
from nbtensor.graph.errors import refusal
from nbtensor.graph.node import Node
from nbtensor.graph.op import Op
from nbtensor.graph.subgraph import Subgraph, compute
from nbtensor.graph.walk import ancestry
from nbtensor.ops import arithmetic
from nbtensor.ops.sources import constant_node, input_

FLOATS = frozenset([float, np.float32, np.float64])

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


class FloatArgument:
    """Where each call leaves an argument that is a float."""

    def __init__(self, value: float) -> None:
        self.value = value

    def read(self) -> float:
        return float(self.value)


def generalises(call: Capture, baked: Capture) -> bool:
    """Whether `call`, with its floats filled in, computes what a trace with real floats does.

    `isinstance`, for one, tells a symbol from a float.
    """
    ours, theirs = call.trace, baked.trace
    settings = [node for node in ours.settings if node.attrs["name"] != "argument"]
    storages = [*ours.captured.values(), *ours.old_gradients.values()]
    if storages != [*theirs.captured.values(), *theirs.old_gradients.values()]:
        return False
    returned, expected = leaves_of(call.result), leaves_of(baked.result)
    if len(settings) != len(theirs.settings) or len(returned) != len(expected):
        return False
    same = dict(
        zip(
            [*theirs.captured, *theirs.old_gradients, *theirs.settings],
            [*ours.captured, *ours.old_gradients, *settings],
            strict=True,
        )
    )
    same |= {node: _float(read()) for node, read in ours.settings.items() if node not in settings}
    results, outputs = [], iter(baked.outputs)
    for mine, real in zip(returned, expected, strict=True):
        if type(mine) is Number and isinstance(real, float):
            results.append(_float(real))
        elif isinstance(real, Tensor) and isinstance(mine, Tensor) and type(mine) is not Number:
            results.append(next(outputs))
        elif isinstance(real, Tensor) or isinstance(mine, Tensor) or frozen(real) != frozen(mine):
            return False
    results += baked.graph.results[len(baked.outputs) :]
    return compute_alike(call.graph.results, results, same)


def _float(value: float) -> Node:
    return constant_node(np.float64(value), (), float64, CPU)


class FloatCheck:
    """A trace's divisions and powers of float arguments, which Python repeats before each call."""

    def __init__(self, trace: Trace, has_float32: bool) -> None:
        if any(_differs(n, has_float32) and _of_arguments(n, trace) for n in trace.numbers):
            raise refusal("it needs the value of a float")
        risky = [n for n in trace.numbers if n.op in _PARTIAL and _of_arguments(n, trace)]
        leaves = [node for node in ancestry(risky) if not node.inputs]
        self._graph = Subgraph(leaves, risky)
        self._reads = [trace.settings.get(n) or partial(float, compute(n, [])) for n in leaves]

    def __bool__(self) -> bool:
        return bool(self._reads)

    def passes(self) -> bool:
        try:
            self._graph.evaluate([read() for read in self._reads], _in_python)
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


def _in_python(node: Node, values: list[float]) -> float:
    if (function := _OPERATORS.get(node.op)) is not None:
        return float(function(*values))
    arrays = [np.asarray(x, source.dtype) for x, source in zip(values, node.inputs, strict=True)]
    with np.errstate(all="ignore"):
        return float(compute(node, arrays))
