"""Writing lowered nodes down as an ONNX graph."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ValueInfoProto, helper

from nbtensor.core.tensor import symbol
from nbtensor.graph.node import Node
from nbtensor.graph.sizes import Shape, Symbol
from nbtensor.graph.walk import upstream
from nbtensor.io.files import FileError
from nbtensor.io.onnx.builder import InnerGraph, length
from nbtensor.io.onnx.lowering import Lowering, refused
from nbtensor.ops.sources import constant, pick

_SMALL = 64  # bytes: equal constants up to this size are stored once


class UniqueNames:
    """Hands out names that no other value has."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken, self._counts = set(taken), Counter[str]()

    def reserve(self, names: Iterable[str]) -> None:
        self._taken.update(names)

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._counts[wish] += 1
            name = f"{wish}_{self._counts[wish]}"
        self._taken.add(name)
        return name


class Emitter:
    """Makes `graph`. Its initialisers are left in `arrays`, as they may go to another file."""

    def __init__(
        self,
        names: Mapping[Node, str],
        inputs: list[Node],
        values: Mapping[Node, NDArray[Any]],
        lowering: Lowering,
    ) -> None:
        self.graph, self.arrays = GraphProto(name="nbtensor"), dict[str, NDArray[Any]]()
        self._open = self.graph  # which takes the next node: this one, or a graph inside it
        self.spare = UniqueNames(names.values())
        self._names, self._inputs, self._values, self._lowering = names, inputs, values, lowering
        self._written: dict[Node, Any] = {}  # the name of each value; a list for several outputs
        self._shared: dict[Any, str] = {}

    def write(self, outputs: Mapping[str, Node], keep_inputs: bool) -> None:
        """Compute the `outputs`. Inputs that they do not need are left out, unless to be kept."""
        self.spare.reserve(outputs)
        results = self._lowering(list(outputs.values()))
        nodes = upstream(results)
        _check(nodes, self._lowering, self._names)
        self._outputs = outputs
        self._fed = {node for node in nodes if node in self._inputs}
        self._wishes = {new: name for name, new in zip(outputs, results, strict=True)}
        for node in nodes:
            self._written[node] = self._write(node)
        for (name, old), new in zip(outputs.items(), results, strict=True):
            if self._written[new] != name:
                self._add("Identity", [self._written[new]], [name])
            self.graph.output.append(_described(name, old))
        for node in self._inputs:
            if keep_inputs or node in self._fed:
                self.graph.input.append(_described(self._names[node], node))

    def _write(self, node: Node) -> Any:
        if node in self._values:
            self.arrays[self._names[node]] = self._values[node]
        if node not in self._lowering.origins:
            return self._names[node]
        if node.op is pick:
            return self._written[node.inputs[0]][node.attrs["part"]]
        if node.op is length:
            return self._length(node.attrs["name"])
        if node.op is constant:
            return self._constant(node)
        kind, attributes = node.attrs["name"], dict(node.attrs["attributes"])
        sources = [self._written[source] for source in node.inputs]
        for gap in node.attrs["gaps"]:
            sources.insert(gap, "")
        for key, value in attributes.items():
            if isinstance(value, InnerGraph):
                attributes[key] = self._inner(key, value)
                del sources[len(sources) - len(value.needs) :]
        if node.parts:
            results = [self._name_for(node, kind) for _ in node.parts]
        else:
            results = [self._wishes.get(node) or self._name_for(node, kind)]
        self._add(kind, sources, results, **attributes)
        return results if node.parts else results[0]

    def _name_for(self, node: Node, kind: str) -> str:
        """A value takes the name of the node that it was made for, so other tools show that."""
        origin = self._lowering.origins[node]
        name = self._names.get(origin, origin.op.name)
        if (
            origin in self._names
            and self._lowering.stands_for(node, origin)
            and name not in self._outputs
        ):
            return name
        return self.spare.fresh(f"{name}/{kind}")

    def _add(self, kind: str, sources: list[str], results: list[str], **attributes: Any) -> None:
        for key, value in attributes.items():
            if isinstance(value, np.dtype):
                attributes[key] = helper.np_dtype_to_tensor_dtype(value)
            elif key in ("alpha", "epsilon"):  # a user may have written them as whole numbers
                attributes[key] = float(value)
        self._open.node.append(helper.make_node(kind, sources, results, results[0], **attributes))

    def _constant(self, node: Node) -> str:
        array = np.asarray(node.attrs["value"], node.dtype)
        small = array.nbytes <= _SMALL
        key = (array.dtype, array.shape, array.tobytes()) if small else id(node.attrs["value"])
        if key not in self._shared:
            name = self._shared[key] = self.spare.fresh("constant")
            self.arrays[name] = array
        return self._shared[key]

    def _length(self, name: str) -> str:
        """Read the symbol from an input, if possible from one that is needed anyway."""
        size = symbol(name)
        if size not in self._shared:
            holders = [node for node in self._inputs if size in node.shape]
            source = min(holders, key=lambda node: node not in self._fed)
            axis, self._shared[size] = source.shape.index(size), self.spare.fresh(name)
            self._fed.add(source)
            own = self._shared[size]
            self.graph.node.append(  # the model's own graph, which those inside it can see
                helper.make_node(
                    "Shape", [self._names[source]], [own], own, start=axis, end=axis + 1
                )
            )
        return self._shared[size]

    def _inner(self, name: str, inner: InnerGraph) -> GraphProto:
        """What is written inside it cannot be seen from outside, and so is forgotten again."""
        outer, graph = (self._open, self._written, self._wishes), GraphProto(name=name)
        self._open, self._written, self._wishes = graph, dict(self._written), {}
        for node in inner.inputs:
            self._written[node] = self.spare.fresh(f"{name}/input")
            graph.input.append(_described(self._written[node], node))
        for node in upstream(inner.outputs, self._written):
            self._written[node] = self._write(node)
        for node in inner.outputs:
            result = self.spare.fresh(f"{name}/output")
            self._add("Identity", [self._written[node]], [result])
            graph.output.append(_described(result, node))
        self._open, self._written, self._wishes = outer
        return graph


def _check(nodes: list[Node], lowering: Lowering, names: Mapping[Node, str]) -> None:
    """Refuse every op that cannot be exported, all at once."""
    found: dict[tuple[str, str], list[str]] = {}
    for node in nodes:
        if node.op is refused:
            origin = lowering.origins[node]
            found.setdefault((origin.op.name, node.attrs["why"]), []).append(names.get(origin, ""))
    if found:
        lines = [
            f"  {op}, at {places[0]!r}{f' and {len(places) - 1} more' * (len(places) > 1)}: {why}"
            for (op, why), places in sorted(found.items())
        ]
        raise FileError(
            "\n".join(["These ops cannot be exported to ONNX:", *lines])
            + "\nWrite them in other ops, or work their results out first and pass them in."
        )


def _described(name: str, like: Node) -> ValueInfoProto:
    shape: Shape = tuple(str(n) if isinstance(n, Symbol) else int(n) for n in like.shape)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(like.dtype), shape)
