"""The table of rules, each of which says what one ONNX op is in our own ops.

A rule takes a `NodeContext`, then the op's inputs by position (None where one is left out) and its
attributes by keyword. It gives a tensor, or a tuple for several outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import DType, int64
from nbtensor.graph.shapes import one_axis
from nbtensor.graph.sizes import Shape, Size, Symbol
from nbtensor.io.onnx.importing.folding import ConstantFolder, as_constant
from nbtensor.io.onnx.importing.sizes import Ratio, Undecided
from nbtensor.ops.sources import positions

Rule: TypeAlias = Callable[..., Any]
Ints: TypeAlias = list[int] | None
Maybe: TypeAlias = Tensor | None
_R = TypeVar("_R", bound=Rule)

RULES: dict[str, Rule] = {}
ALL = slice(None)
_MOST_ROUNDS = 4096

# By their numbers in TensorProto.DataType.
_DTYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool",
    10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 14: "complex64", 15: "complex128",
}  # fmt: skip


def rule(*names: str) -> Callable[[_R], _R]:
    """Enter a function in the table as the rule for these ONNX ops."""

    def enter(function: _R) -> _R:
        RULES.update(dict.fromkeys(names, function))
        return function

    return enter


@dataclass
class NodeContext:
    """The node that a rule is translating."""

    op: str
    opset: int
    outputs: int  # how many the node asks for
    folder: ConstantFolder
    draw: Callable[[Shape, DType], Tensor]  # gives random numbers in [0, 1)

    def sizes(self, x: Any) -> list[Any]:
        """The elements of an input, or of the attribute that it once was. Some may be symbols."""
        found = self.folder.value(x).ravel().tolist() if isinstance(x, Tensor) else np.ravel(x)
        if any(isinstance(n, Ratio) for n in found):
            raise Undecided("a fraction of a free size is used before it is rounded")
        return found if isinstance(found, list) else found.tolist()

    def numbers(self, x: Any) -> list[Any]:
        """Like `sizes`, where a symbol will not do."""
        found = self.sizes(x)
        if any(isinstance(n, Symbol) for n in found):
            raise Undecided(f"it needs numbers for {found}")
        return found

    def number(self, x: Any) -> Any:
        return only(self.numbers(x))

    def axis(self, axis: int, x: Tensor) -> int:
        return one_axis(self.op, axis, x.shape)


def only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"it takes one number, but got {len(items)}")
    return items[0]


def dtype_of(number: int) -> DType:
    """Our dtype for one of ONNX's element types."""
    if number not in _DTYPES:
        from onnx import TensorProto

        known = number in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(number).lower() if known else f"number {number}"
        raise ValueError(f"nbtensor has no dtype for the element type {name}")
    return np.dtype(_DTYPES[number])


def chosen(name: str, value: Any, *choices: Any) -> Any:
    """The value of an attribute, if it is one that we know."""
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}")
    return value


class FreeRounds(Undecided):
    """A loop cannot be written out, as a free size counts its rounds."""


def rounds(count: Size, what: str) -> range:
    """The rounds of a loop that is written out in the graph."""
    if isinstance(count, Symbol):
        raise FreeRounds(f"it is written out once for each of {count} {what}")
    if count > _MOST_ROUNDS:
        raise ValueError(f"it has {count:,} {what}, and the limit is {_MOST_ROUNDS:,}")
    return range(count)


def cast(x: Tensor, dtype: Any) -> Tensor:
    return x.astype(dtype, copy=False)


def counting(count: Size) -> Tensor:
    """0, 1, 2, ... up to but without `count`."""
    return positions(as_constant(0, int64), shape=(count,))


def part(x: Tensor, axis: int, key: Any) -> Tensor:
    """`x` indexed along one axis."""
    return x[*[ALL] * axis, key, ...]


def lined_up(values: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to run along `axis` of a tensor that has `rank` axes."""
    return values if axis == rank - 1 else values.reshape(values.size, *[1] * (rank - axis - 1))
