"""Going through a graph's nodes, and into the functions and inner graphs that they use.

Each graph is a generator that yields the graphs inside it, so however deep they nest, nothing
recurses.
"""

from collections import ChainMap
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, defs

from nbtensor.core.tensor import Tensor, symbolic
from nbtensor.graph.scopes import SCOPE, Scope
from nbtensor.graph.sizes import symbols_in
from nbtensor.io.files import FileError
from nbtensor.io.onnx.importing import protos, support
from nbtensor.io.onnx.importing.folding import ConstantFolder
from nbtensor.io.onnx.importing.layers import layers_of
from nbtensor.io.onnx.importing.rules import RULES, NodeContext
from nbtensor.io.onnx.importing.sizes import Undecided, check_shape
from nbtensor.io.onnx.importing.tables import named_classes
from nbtensor.io.onnx.importing.ties import Ties
from nbtensor.io.onnx.importing.weights import ModelState, Weight

Walk: TypeAlias = Generator[Any, list[Any], list[Any]]

# What a rule may run into when a file gives it the wrong kind of thing.
_FAULTS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError)


@dataclass(frozen=True)
class GraphContext:
    """What the nodes of one graph or function can see."""

    values: ChainMap[str, Any]  # a tensor, a `Weight`, a list of tensors, or None if left out
    opset: int
    given: Mapping[str, AttributeProto] = field(default_factory=dict)  # to the function
    scope: Scope | None = None
    times: int = 1  # how often the loops around it will write it out
    caller: str = ""  # the user's node, if these are of a function that ONNX defines


class GraphImporter:
    def __init__(self, model: ModelProto, arrays: Mapping[str, Any], layers: bool = False) -> None:
        self._graph, self._arrays = model.graph, {**arrays, **named_classes(model.graph)}
        self._opsets, self._wants_layers = protos.opsets_of(model), layers
        self._from_pytorch = model.producer_name == "pytorch"
        self.folder = ConstantFolder()
        self.state = ModelState(self.folder)
        self._functions = support.local_functions(model)
        self._scopes: dict[tuple[Scope | None, str], Scope] = {}
        self._weights: dict[int, tuple[GraphProto, dict[str, Weight]]] = {}
        self._nodes = 0
        self.ties = Ties(model.graph, self._initialisers(model.graph))

    def results(self, graph: GraphProto, inputs: dict[str, Any], opset: int) -> list[Any]:
        """The outputs of the model's own graph."""
        context = GraphContext(ChainMap(self._initialisers(graph) | inputs), opset)
        walks, sent = [self._body(graph.node, [out.name for out in graph.output], context)], None
        while True:
            try:
                walks.append(walks[-1].send(sent))  # type: ignore[arg-type]
                sent = None
            except StopIteration as end:
                walks.pop()
                if not walks:
                    return [self._read(value, "", 0) for value in end.value]
                sent = end.value

    def _initialisers(self, graph: GraphProto) -> dict[str, Any]:
        """Every round of a loop shares those of its body."""
        if id(graph) not in self._weights:
            if graph.sparse_initializer:
                raise FileError("The model has sparse initialisers. Export it with dense ones.")
            notes = {info.name: protos.notes_of(info) for info in graph.value_info}
            found, read = {}, self._arrays if graph is self._graph else {}
            for tensor in graph.initializer:
                with _blaming(f"the initialiser {tensor.name[:200]!r}"):
                    values = read[tensor.name] if tensor.name in read else protos.array_of(tensor)
                found[tensor.name] = Weight(
                    tensor.name, values, notes.get(tensor.name, {}), self._from_pytorch
                )
            self._weights[id(graph)] = graph, found
        return self._weights[id(graph)][1]

    def _body(
        self, nodes: Sequence[NodeProto], outputs: Sequence[str], context: GraphContext
    ) -> Walk:
        self._nodes += len(nodes) + 1
        _within_limit(max(self._nodes, (len(nodes) + 1) * context.times))
        nodes = protos.in_order(nodes)
        around = protos.scopes_of(nodes)
        if self._wants_layers and len(context.values.maps) == 1 and not any(around):
            around = layers_of(nodes, self._initialisers(self._graph))
        for node, modules in zip(nodes, around, strict=True):
            scope = context.scope
            for name, kind in [] if context.caller else modules:
                scope = self._scope(scope, name, kind)
            label = context.caller or protos.label(node)
            inputs = [_find(context, name, label) if name else None for name in node.input]
            for position, value in enumerate(inputs):
                if isinstance(value, Weight) and node.output:
                    place = node.output[0], position, value.name
                    inputs[position] = self.ties.meant.get(place, value)
            with _blaming(label):
                results = yield from self._node(node, inputs, context, scope)
                for name, value in zip(node.output, results, strict=False):
                    if name:
                        context.values[name] = self._settled(value)
                if any(node.output[len(results) :]):
                    raise ValueError(f"it has {len(node.output)} outputs, but gives {len(results)}")
        return [_find(context, name, "an output") for name in outputs]

    def _node(
        self, node: NodeProto, inputs: list[Any], context: GraphContext, scope: Scope | None
    ) -> Walk:
        op, attributes = node.op_type, _attributes(node, context)
        if (function := self._functions.get(support.key_of(node))) is not None:
            inner = replace(context, scope=Scope(node.name.rpartition("/")[2] or op, scope, op))
            return (yield self._call(function, inputs, attributes, inner))
        domain, op = protos.domain_of(node), support.name_of(node)
        opset = self._opsets.get(domain, 1) if domain else context.opset
        schema = _schema(node, inputs, attributes, opset)
        if op == "Identity" and isinstance(inputs[0], Weight) and len(context.values.maps) == 1:
            # So PyTorch's older exporter writes a parameter that happens to equal another.
            return [inputs[0].twin(node.output[0])]
        SCOPE.set(scope)
        inputs = [self._read(value, op, position) for position, value in enumerate(inputs)]
        if op not in RULES:
            whole = NodeProto(op_type=op, input=node.input, output=node.output)
            whole.input[:] = [
                name if x is not None else "" for name, x in zip(node.input, inputs, strict=True)
            ]
            whole.attribute.extend(attributes.values())
            function = support.standard_function(schema, whole, inputs, context.opset)
            caller = context.caller or protos.label(node)
            inner = replace(context, scope=Scope(op, scope), caller=caller)
            return (yield self._call(function, inputs, attributes, inner, len(node.output)))
        while inputs and inputs[-1] is None:
            inputs.pop()
        wanted = max((i + 1 for i, name in enumerate(node.output) if name), default=1)
        site = NodeContext(
            op,
            context.opset,
            len(node.output) if op == "Split" else wanted,
            self.folder,
            self.state.draw,
        )
        result = RULES[op](site, *inputs, **{k: protos.value_of(a) for k, a in attributes.items()})
        if isinstance(result, Generator):
            result = yield from self._controlled(result, replace(context, scope=scope))
        return list(result) if isinstance(result, tuple) else [result]

    def _controlled(self, steps: Any, context: GraphContext) -> Walk:
        """Run the inner graphs that a rule asks for."""
        results = None
        while True:
            SCOPE.set(context.scope)
            try:
                graph, inputs, times = steps.send(results)
            except StopIteration as end:
                return end.value
            names = [each.name for each in graph.input]
            if len(names) != len(inputs):
                raise ValueError(f"its inner graph takes {len(names)} inputs, not {len(inputs)}")
            own = self._initialisers(graph) | dict(zip(names, inputs, strict=True))
            inner = replace(
                context, values=context.values.new_child(own), times=context.times * times
            )
            before = self._nodes
            found = yield self._body(graph.node, [out.name for out in graph.output], inner)
            _within_limit(
                (self._nodes - before) * inner.times
            )  # one round shows what all will take
            results = [self._read(value, "", 0) for value in found]

    def _call(
        self,
        function: FunctionProto,
        inputs: list[Any],
        attributes: Mapping[str, AttributeProto],
        context: GraphContext,
        outputs: int | None = None,
    ) -> Walk:
        if len(inputs) > len(function.input):
            raise ValueError(f"it has {len(inputs)} inputs, but takes {len(function.input)}")
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        given = {default.name: default for default in function.attribute_proto} | dict(attributes)
        opset = protos.opsets_of(function).get("", context.opset)
        inner = replace(context, values=ChainMap(values, {}), opset=opset, given=given)
        if outputs is None:
            return self._body(function.node, function.output, inner)
        # ONNX's definitions compute only the optional outputs that the node asks for.
        values |= {name: None for name in function.output if name not in values}
        return self._body(function.node, function.output[:outputs], inner)

    def _scope(self, outer: Scope | None, name: str, kind: str) -> Scope:
        if (outer, name) not in self._scopes:
            self._scopes[outer, name] = Scope(name, outer, kind)
        return self._scopes[outer, name]

    def _read(self, value: Any, op: str, position: int) -> Any:
        return self.state.read(value, op, position) if isinstance(value, Weight) else value

    def _settled(self, value: Any) -> Any:
        """A node's result, checked, and folded if it is a small constant."""
        if not isinstance(value, Tensor):
            return value
        check_shape(value.shape)
        # A tensor of its own, or a long chain of views would be walked at each reshape.
        return symbolic(self.folder.folded(value)._node())


def _within_limit(nodes: int) -> None:
    if nodes > support.MOST_NODES:
        raise FileError(
            f"With its loops written out, the model has more than {support.MOST_NODES:,} "
            "nodes, which is the limit."
        )


def _find(context: GraphContext, name: str, reader: str) -> Any:
    if name not in context.values:
        raise FileError(f"Nothing in the model gives {name[:200]!r}, which {reader} needs.")
    return context.values[name]


def _attributes(node: NodeProto, context: GraphContext) -> dict[str, AttributeProto]:
    """The node's attributes, with values for those that refer to the enclosing function's."""
    found = {}
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            found[attribute.name] = attribute
        elif attribute.ref_attr_name in context.given:
            found[attribute.name] = own = AttributeProto()
            own.CopyFrom(context.given[attribute.ref_attr_name])
            own.name = attribute.name
    return found


def _schema(
    node: NodeProto, inputs: list[Any], attributes: Mapping[str, AttributeProto], opset: int
) -> Any:
    """ONNX's description of the op, once the node is seen to fit it."""
    if not defs.has(op := node.op_type, opset, domain := protos.domain_of(node)):
        raise ValueError(f"opset {opset} has no such op")
    schema: Any = defs.get_schema(op, opset, domain)
    oldest = schema if domain else defs.get_schema(op, max(opset, support.OLDEST_OPSET))
    if schema.since_version != oldest.since_version:
        raise ValueError(
            f"its form of opset {opset} is too old. Convert the model to opset "
            f"{support.OLDEST_OPSET} or later, with onnx.version_converter"
        )
    if len(inputs) > schema.max_input:
        raise ValueError(f"it has {len(inputs)} inputs, but takes {schema.max_input}")
    for position, formal in enumerate(schema.inputs):
        absent = position >= len(inputs) or inputs[position] is None
        if absent and formal.option.name != "Optional" and position < schema.min_input:
            raise ValueError(f"its input {formal.name} is missing")
    known = schema.attributes
    for name, attribute in attributes.items():
        if name not in known or attribute.type != int(known[name].type):
            kind = AttributeProto.AttributeType.Name(attribute.type).lower()
            raise ValueError(f"in opset {opset} it has no {kind} attribute {name[:100]!r}")
    if lacking := [name for name in known if known[name].required and name not in attributes]:
        raise ValueError(f"its attribute {lacking[0]} is missing")
    return schema


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except _FAULTS as fault:
        way_out = ""
        mismatch = getattr(fault, "mismatch", None)
        if isinstance(fault, Undecided) or (mismatch and symbols_in(mismatch.shapes)):
            way_out = " Fix the free size when loading, with shapes={input: shape}."
        why = str(fault)[:1000].rstrip(".")
        raise FileError(f"Cannot import {what}: {why}.{way_out}") from fault
