"""What an op's `onnx` rule writes with.

A rule runs on symbolic tensors, and may mix two kinds of op. `builder.Conv(x, w, group=1)` is
ONNX's op of that name. Anything else, such as `x + 1`, is one of ours and goes to its own rule.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from nbtensor.core.tensor import Tensor, symbolic, symbolic_constant
from nbtensor.graph.devices import CPU
from nbtensor.graph.dtypes import DType, bool_, float16, float32, int32, int64, uint32, uint64
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.op import Kind, Op, Spec, Value
from nbtensor.graph.sizes import Shape, Size, Symbol
from nbtensor.graph.subgraph import Subgraph, input_like
from nbtensor.graph.walk import interpret
from nbtensor.ops.control import stepped
from nbtensor.ops.sources import pick

# Runtimes compute in few whole dtypes, so the others go through one of those. For the first ops a
# signed number wraps round as an unsigned one does, so they can take even uint64 that way.
_WRAPPING = {"Add", "Sub", "Mul", "Neg", "Pow", "Where", "MatMul", "CumSum", "ReduceSum"}
_COMPARING = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "ArgMax", "ArgMin"}
_COMPUTING = _WRAPPING | _COMPARING | {"Div", "Mod", "Abs", "Sign", "Max", "Min", "TopK"}
_COMPUTING |= {"ReduceProd", "ReduceMax", "ReduceMin", "ScatterElements"}

_ONE_SIZE = Spec((1,), int64)


class Native(Op):
    """One of ONNX's ops: (name, attributes, gaps), where `gaps` are the inputs left out."""

    kind = Kind.MOVEMENT
    built_in = False


class Length(Op):
    """The value of the symbol `name`, as a vector of one element."""

    kind = Kind.SOURCE
    built_in = False


native, length = Native("onnx"), Length("length")


def node_like(op: Op, inputs: tuple[Node, ...], attrs: dict[str, Any], like: Any) -> Node:
    """A node with the shape and dtype of `like`, or with one output for each in a list."""
    parts = like if isinstance(like, list) else getattr(like, "parts", ())
    if not parts:
        return Node(op, inputs, attrs, tuple(like.shape), like.dtype, CPU)
    node = Node(op, inputs, attrs, (), bool_, CPU)
    node.parts = tuple(Spec(part.shape, part.dtype) for part in parts)
    return node


class InnerGraph(NamedTuple):
    """The body of one of ONNX's loops or branches, already in ONNX's ops."""

    inputs: list[Node]
    outputs: list[Node]
    needs: list[Node]  # from the graph around it, whose values it sees by their names


class Builder:
    out: Node  # the node whose rule is running

    def __init__(
        self, lowered: Callable[[Node], Node], lowered_inner: Callable[[InnerGraph], InnerGraph]
    ) -> None:
        self._lowered, self._lowered_inner = lowered, lowered_inner
        self._sizes: dict[Size, Tensor] = {}
        self._ends: dict[Node, Tensor] = {}

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if not name[0].isupper():
            raise AttributeError(name)
        return partial(self.call, name)

    def call(self, name: str, /, *inputs: Any, like: Any = None, **attributes: Any) -> Value:
        """ONNX's op `name`. Its result has the shape and dtype of `like`, or else of `out`.

        An input is a tensor, a NumPy scalar, a tuple of sizes, or None to leave it out.
        """
        like = self.out if like is None else like
        operands = [self._operand(x) for x in inputs]
        dtype = operands[1 if name == "Where" else 0].dtype
        wide = _wide(name, dtype)
        if wide == dtype:
            return self._native(name, operands, attributes, like)
        for position in range(1 if name == "Where" else 0, len(operands)):
            if operands[position].dtype == dtype:
                operands[position] = self.cast(operands[position], wide)
        if name in _COMPARING:
            return self._native(name, operands, attributes, like)
        parts = like if isinstance(like, list) else getattr(like, "parts", ()) or [like]
        specs = [Spec(x.shape, wide if x.dtype == dtype else x.dtype) for x in parts]
        if len(specs) == 1:
            return self.cast(self._native(name, operands, attributes, specs[0]), dtype)
        results = self._native(name, operands, attributes, specs)
        return tuple(self.cast(y, x.dtype) for y, x in zip(results, parts, strict=True))

    def cast(self, x: Tensor, dtype: DType) -> Value:
        if x.dtype == dtype:
            return x
        return self._native("Cast", [x], {"to": dtype}, Spec(x.shape, dtype))

    def constant(self, value: Any, shape: Shape, dtype: DType) -> Tensor:
        """A number, a size or an array, broadcast to `shape`."""
        value = value if isinstance(value, Symbol) else np.asarray(value, dtype)
        return symbolic_constant(value, shape, dtype, CPU)

    def sizes(self, sizes: Shape) -> Value:
        """A vector of sizes. Symbols are read from the shapes of the inputs as the model runs."""
        if not any(isinstance(size, Symbol) for size in sizes):
            return self.constant(sizes, (len(sizes),), int64)
        parts = [self._size(size) for size in sizes]
        like = Spec((len(parts),), int64)
        return self.Concat(*parts, axis=0, like=like) if len(parts) > 1 else parts[0]

    def running(self, first: Tensor, factors: Tensor, terms: Tensor) -> Value:
        """Every state of the loop `state = factors[t] * state + terms[t]`."""

        def step(state: Tensor, factor: Tensor, term: Tensor) -> Value:
            return [[factor * state + term]] * 2

        return stepped(step, [first], [factors, terms])[1][0]

    def inner(
        self, body: Subgraph, inputs: Sequence[Any], used: Sequence[int], outside: Sequence[Tensor]
    ) -> InnerGraph:
        """A graph with inputs like these. `body` takes those that are `used`, then `outside`."""
        own, needs = [input_like(x, CPU) for x in inputs], [x._node() for x in outside]
        known = dict(zip(body.inputs, [*(own[place] for place in used), *needs], strict=True))
        outputs = interpret(body.outputs, Node.with_inputs, known)
        return self._lowered_inner(InnerGraph(own, outputs, needs))

    def control(self, name: str, /, *inputs: Any, like: Any = None, **attributes: Any) -> Value:
        """Like `call`, for an op with graphs from `inner` among its attributes. Gives a tuple."""
        graphs = [value for value in attributes.values() if isinstance(value, InnerGraph)]
        needs = [symbolic(node) for graph in graphs for node in graph.needs]
        return self._native(name, [*inputs, *needs], attributes, like or self.out)

    def operands(self, x: Tensor, op: Op) -> list[Tensor]:
        """The operands that `op` made `x` from. There are none if another op made it."""
        node = x._node()
        return [on_host(source) for source in node.inputs] if node.op is op else []

    def ends_with(self, steps: Tensor, last: Tensor) -> None:
        """Take note that `last` is steps[-1], and costs less."""
        self._ends[self._lowered(steps._node())] = last

    def last_step(self, steps: Tensor) -> Tensor | None:
        return self._ends.get(self._lowered(steps._node()))

    def _operand(self, x: Any) -> Any:
        if isinstance(x, tuple):
            return self.sizes(x)
        return self.constant(x, (), x.dtype) if isinstance(x, np.generic) else x

    def _native(self, name: str, inputs: list[Any], attributes: dict[str, Any], like: Any) -> Value:
        gaps = [position for position, x in enumerate(inputs) if x is None]
        attrs = {"name": name, "attributes": attributes, "gaps": gaps}
        node = node_like(native, tuple(x._node() for x in inputs if x is not None), attrs, like)
        parts = [make_node(pick, (node,), {"part": part}) for part in range(len(node.parts))]
        return tuple(map(symbolic, parts)) if parts else symbolic(node)

    def _size(self, size: Size) -> Tensor:
        if not isinstance(size, Symbol):
            return self.sizes((size,))
        if size not in self._sizes:
            terms = []
            for product, factor in sorted(size.terms, key=str):
                factors = [self._atom(atom) for atom in product]
                if factor != 1 or not factors:
                    factors.append(self._size(factor))
                terms.append(reduce(partial(self.Mul, like=_ONE_SIZE), factors))
            self._sizes[size] = reduce(partial(self.Add, like=_ONE_SIZE), terms)
        return self._sizes[size]

    def _atom(self, atom: Any) -> Value:
        if isinstance(atom, str):
            return symbolic(node_like(length, (), {"name": atom}, _ONE_SIZE))
        top, bottom = self._size(atom.top), self._size(atom.bottom)
        return self.Div(top - self.Mod(top, bottom, like=top), bottom, like=top)


def on_host(node: Node) -> Tensor:
    """A symbolic tensor for `node` that can meet any other, as a model has no devices."""
    tensor = symbolic(node)
    tensor._storage.device = CPU
    return tensor


def _wide(name: str, dtype: DType) -> DType:
    if dtype == float16 and name == "ScatterElements":
        return float32
    if name not in _COMPUTING or dtype.kind == "f":
        return dtype
    if dtype.itemsize < 4:
        return int32
    return int64 if dtype == uint32 or (dtype == uint64 and name in _WRAPPING) else dtype
