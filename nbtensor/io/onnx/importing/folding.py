"""Working out, while importing, the values that do not depend on a model's data.

Every ONNX value becomes a symbolic tensor, shapes and axes included. When a rule needs numbers, the
nodes behind them are run here. A value with free sizes in it is an array of Python objects.
"""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nbtensor.core.tensor import Tensor, symbolic_constant
from nbtensor.graph.devices import CPU
from nbtensor.graph.dtypes import DType
from nbtensor.graph.node import Node
from nbtensor.graph.op import Kind
from nbtensor.graph.sizes import Symbol, symbols_in
from nbtensor.graph.subgraph import compute
from nbtensor.graph.walk import interpret
from nbtensor.io.onnx.importing import sizes
from nbtensor.io.onnx.importing.sizes import Ratio, Undecided
from nbtensor.ops.control import Control
from nbtensor.ops.sources import constant, pick

Known: TypeAlias = NDArray[Any]

LARGEST = 2**14  # elements in a value that is worked out here; a larger one is left to the run
_BUDGET = 2**26  # elements in all of them together
_MOST_SYMBOLS = 64  # elements in a value that has free sizes
_REDUCTIONS = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}


class NeedsInput(ValueError):
    """A value that must be known now comes from an input of the model."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"the shape of its result depends on the value of the input {name!r}, and shapes are "
            f"settled when a graph is built. If that input is a setting, give its value when "
            f"loading: constants={{{name!r}: ...}}"
        )
        self.name = name


def as_constant(value: Any, dtype: DType) -> Tensor:
    """A number, a free size or an array, as a constant of the graph."""
    if isinstance(value, Symbol):
        return symbolic_constant(value, (), dtype, CPU)
    array = np.asarray(value, dtype)
    return symbolic_constant(array[()], array.shape, dtype, CPU)


class ConstantFolder:
    def __init__(self) -> None:
        self.initial: dict[Node, Known] = {}  # each variable's value in the file
        self._results: dict[Node, Any] = {}  # a value, or the error that says why there is none
        self._varying: dict[Node, bool] = {}
        self._spent = 0

    def value(self, x: Tensor) -> Known:
        """What `x` holds. A variable counts with the value that it has in the file."""
        (result,) = interpret([x._node()], self._value_or_error, self._results)
        if isinstance(result, Exception):
            raise result.with_traceback(None)
        return result

    def peek(self, x: Tensor) -> Known | None:
        """What `x` holds, if that is cheap to tell and training cannot change it."""
        (varying,) = interpret([x._node()], _is_varying, self._varying)
        try:
            return None if varying else self.value(x)
        except (ValueError, IndexError, ArithmeticError):
            return None

    def folded(self, x: Tensor) -> Tensor:
        """`x` as one constant, if it can be."""
        if x._node().op is constant or (value := self.peek(x)) is None:
            return x
        if value.dtype != object:
            return as_constant(value, x.dtype)
        if value.size == 1 and isinstance(size := value.flat[0], Symbol):
            return symbolic_constant(size, x.shape, x.dtype, CPU)
        return x

    def _value_or_error(self, node: Node, inputs: list[Any]) -> Any:
        try:
            return self._worked_out(node, inputs)
        except (ValueError, IndexError, ArithmeticError) as error:
            return error

    def _worked_out(self, node: Node, inputs: list[Any]) -> Any:
        if faults := [x for x in inputs if isinstance(x, Exception)]:
            return next((fault for fault in faults if isinstance(fault, NeedsInput)), faults[0])
        if isinstance(node.op, Control):  # there is no telling how long it would take
            return ValueError(f"a shape or a setting comes out of a {node.op}")
        if node.op is pick:
            return inputs[0][node.attrs["part"]]
        if not inputs and node.op is not constant and node not in self.initial:
            return NeedsInput(node.attrs["name"])
        for part in node.parts or [node]:
            self._charge(math.prod(part.shape), part.shape)
        if node in self.initial:
            return self.initial[node]
        if node.op is constant and isinstance(node.attrs["value"], Symbol):
            return np.full(node.shape, node.attrs["value"], object)
        if any(type(x) is np.ndarray and x.dtype == object for x in inputs):
            return _settled(_with_symbols(node, inputs), node.dtype)
        if free := list(filter(symbols_in, node.attrs.values())):
            raise Undecided(f"it needs a value for the free size in {free[0]}")
        with np.errstate(all="ignore"):
            return compute(node, inputs)

    def _charge(self, count: Any, shape: Any) -> None:
        if isinstance(count, Symbol):
            raise Undecided(f"it needs the elements of a tensor of the free shape {shape}")
        if count > LARGEST or self._spent + count > _BUDGET:
            raise ValueError(
                f"a shape or a setting would take a tensor of shape {shape} to work out, which is "
                f"beyond the limit ({LARGEST:,} elements in one, {_BUDGET:,} in all)"
            )
        self._spent += count


def _is_varying(node: Node, inputs: list[bool]) -> bool:
    return any(inputs) if inputs else node.op is not constant


def _with_symbols(node: Node, inputs: list[Known]) -> Any:
    op, name = node.op, node.op.name
    if max(math.prod(node.shape), *(x.size for x in inputs)) > _MOST_SYMBOLS:
        raise Undecided(f"it needs more than {_MOST_SYMBOLS} elements that depend on free sizes")
    if op.kind is Kind.MOVEMENT or name in ("copy", "detach"):
        return op.compute(np, *(x.astype(object) for x in inputs), **node.attrs)
    if name == "gather" and all(x.dtype != object for x in inputs[1:]):
        return inputs[0][tuple(inputs[1:])]
    if name == "where" and inputs[0].dtype != object:
        return np.where(inputs[0], inputs[1].astype(object), inputs[2].astype(object))
    if name == "astype":
        kind = node.dtype.kind
        if kind == "b":
            return np.frompyfunc(sizes.ARITHMETIC["not_equal"], 2, 1)(inputs[0], 0)
        return inputs[0] if kind == "f" else np.frompyfunc(sizes.floor, 1, 1)(inputs[0])
    if name in _REDUCTIONS:
        rule = sizes.ARITHMETIC[_REDUCTIONS[name]]
        step = np.frompyfunc(lambda a, b: sizes.checked(rule(a, b)), 2, 1, identity=None)
        return step.reduce(inputs[0], node.attrs.get("axes", -1), keepdims=True).reshape(node.shape)
    if name in sizes.ARITHMETIC:
        return np.frompyfunc(sizes.ARITHMETIC[name], len(inputs), 1)(*inputs)
    raise Undecided(f"it needs {name} of a free size")


def _settled(result: Any, dtype: DType) -> Known:
    """The result as an array: of `dtype`, if no free size is left in it."""
    items = list(result.flat) if isinstance(result, np.ndarray) else [result]
    array: Known = np.empty(len(items), object)
    for place, item in enumerate(items):
        plain = isinstance(item, Ratio) and not any(isinstance(n, Symbol) for n in item)
        array[place] = item.top / item.bottom if plain else sizes.checked(item)
    array = array.reshape(result.shape if isinstance(result, np.ndarray) else ())
    return array if any(isinstance(n, Symbol | Ratio) for n in array.flat) else array.astype(dtype)
