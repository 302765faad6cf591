"""Giving an imported graph's weights and layers back the names that its exporter lost.

PyTorch's exporters store the weight of a `Linear` transposed, under a name such as
"onnx::MatMul_857". Here it becomes "query.weight" again, in the layout that PyTorch has.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nbtensor.graph.definition import Definition, Variable
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.op import Op
from nbtensor.graph.scopes import Scope
from nbtensor.graph.subgraph import depending_on, rewrite
from nbtensor.graph.walk import upstream
from nbtensor.io.files import FileError
from nbtensor.io.onnx.emitting import UniqueNames
from nbtensor.io.onnx.importing.weights import is_generated, source
from nbtensor.ops.arithmetic import add
from nbtensor.ops.matmul import linear, matmul
from nbtensor.ops.movement import reshape, transpose

Readers: TypeAlias = Mapping[Node, list[Node]]

_PRODUCTS = ("linear", "conv2d", "conv_transpose2d")
# What each op's inputs after the first are called.
_ROLES = {
    **dict.fromkeys((*_PRODUCTS, "layer_norm"), ("weight", "bias")),
    "batch_norm": ("running_mean", "running_var", "weight", "bias"),
    "matmul": ("weight",),
    "add": ("bias",),
}
_KINDS = {"relu": "ReLU", "gelu": "GELU", "silu": "SiLU", "lstm": "LSTM", "gru": "GRU"}


class Layered(NamedTuple):
    """A graph with a scope for each layer, and a path for each variable."""

    graph: Definition  # only its placeholders and its random state still count
    outputs: dict[str, Node]
    variables: dict[str, Variable]
    guesses: list[str]
    paused: set[Node]
    places: dict[Node, float]  # for the nodes that are to run earlier than their numbers say


def layered(graph: Definition, outputs: Mapping[str, Node]) -> Layered:
    """The part of `graph` that gives `outputs`, under the names that a module is to have."""
    nodes = upstream(outputs.values())
    readers = _readers(nodes)
    used = [v for v in graph.variables if v.node in readers and v.role not in ("seed", "draws")]
    is_ours = _leave_out_the_model(nodes)
    if unset := [graph.names[v.node] for v in used if isinstance(v.initial, Node)]:
        raise FileError(
            f"The variable {unset[0]!r} has no values, only a formula for them. Save the graph "
            "with session=, or open it with nbt.Graph.load."
        )
    names = {v.node: v.node.attrs["name"] for v in used} | graph.names
    _name_folded_layers(nodes, names)
    layers = {scope.path for node in nodes for scope in _around(node)}
    lost = [
        v.node
        for v in used
        if not (is_ours or _keeps_its_name(names[v.node], readers[v.node], layers))
    ]
    new: dict[Node, Any] = {node: node for node in nodes if not node.inputs}
    changed = {v.node: v for v in used}
    for variable in used:
        if variable.node in lost and variable.node not in outputs.values():
            changed[variable.node], new[variable.node] = _as_in_pytorch(variable, readers)
    layouts = {node for node in new.values() if node.inputs}
    ends = rewrite(list(outputs.values()), _with_linear_layers(readers, layouts), new)
    _name_kinds(upstream(ends))

    unique = UniqueNames(names[v.node] for v in used if v.node not in lost)
    paths = names | {node: unique.fresh(_path(node, names[node], readers)) for node in lost}
    variables = {paths[v.node]: changed[v.node] for v in used}
    guesses = [paths[v.node] for v in used if v.node in graph.guesses]
    paused = {new[node] for node in graph.paused if node in new}
    weights = {v.node for v in variables.values() if v.trainable}
    places = {} if is_ours else _move_out_shared_work(upstream(ends), weights)
    return Layered(graph, dict(zip(outputs, ends, strict=True)), variables, guesses, paused, places)


def _readers(nodes: Sequence[Node]) -> Readers:
    readers: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for each in node.inputs:
            readers[each].append(node)
    return readers


def _leave_out_the_model(nodes: Sequence[Node]) -> bool:
    """In a file of ours, the model itself is a scope around its layers. Returns whether it was."""

    @cache
    def inner(scope: Scope) -> Scope | None:
        return scope.parent and Scope(scope.name, inner(scope.parent), scope.kind)

    roots = {scope for node in nodes if node.inputs and (scope := node.scope)}
    while any(scope.parent for scope in roots):
        roots = {scope.parent or scope for scope in roots}
    if len(models := [scope for scope in roots if scope.kind == scope.name]) != 1:
        return False
    if any(node.inputs and not node.scope for node in nodes) or len(models) != len(
        [scope for scope in roots if scope.name != "random"]
    ):
        return False
    for node in nodes:
        node.scope = node.scope and inner(node.scope)
    return True


def _name_folded_layers(nodes: Sequence[Node], names: Mapping[Node, str]) -> None:
    """A convolution that a batch norm was folded into may lie in the norm's scope. Rename that."""
    paths = {node.scope.path for node in nodes if node.scope is not None}
    for node in nodes:
        scope = node.scope
        if scope and "BatchNorm" in scope.kind and node.op.name in _PRODUCTS:
            home = tuple(names.get(node.inputs[1], "").split(".")[:-1])
            if home and home[:-1] == scope.path[:-1] and home not in paths:
                scope.name, scope.kind = home[-1], ""


def _around(node: Node) -> list[Scope]:
    """Its scopes, from the innermost."""
    scopes, scope = [], node.scope
    while scope is not None:
        scopes.append(scope)
        scope = scope.parent
    return scopes


def _keeps_its_name(name: str, readers: list[Node], layers: set[tuple[str, ...]]) -> bool:
    """Whether it is a path in the model. A tied weight may bear the name of a twin."""
    if is_generated(name) or not re.fullmatch(r"\w+(\.\w+){0,32}", name):
        return False
    home = tuple(name.split(".")[:-1])
    places = [reader.scope.path if reader.scope else () for reader in readers]
    if not places or any(home[: len(place)] == place for place in places):
        return True
    is_above = any(place[: len(home)] == home for place in places)
    return home[:1] in layers and (is_above or home not in layers)


def _move_out_shared_work(nodes: list[Node], weights: set[Node]) -> dict[Node, float]:
    """Where each node is to run that is taken out of its layer, as later layers read it too.

    If every block makes the same mask, an exporter keeps only the first block's. That block would
    then return the mask beside its own result.
    """
    learned, readers = depending_on(weights, nodes), _readers(nodes)
    working = [node for node in nodes if node.inputs]
    starts = {scope: node.number for node in reversed(working) for scope in _around(node)}
    learning = {scope for node in working if node in learned for scope in _around(node)}
    places: dict[Node, float] = {}
    for node in reversed(working):
        if node not in learned and node.scope in learning:
            for scope in _around(node):
                if not all(scope in _around(reader) for reader in readers[node]):
                    node.scope, places[node] = scope.parent, starts[scope] - 0.5
    for node in filter(places.__contains__, working):
        sources = (places.get(x, x.number) for x in node.inputs if x.inputs)
        places[node] = max([places[node], *sources])
    return places


def _as_in_pytorch(variable: Variable, readers: Readers) -> tuple[Variable, Node]:
    """A weight as (out, in) and a bias as a vector, with the node that gives the file's layout."""
    old, values = variable.node, np.asarray(variable.initial)
    op: Op
    if old.ndim != 2:
        return variable, old
    if all(each.op is matmul and each.inputs[0] is not old for each in readers[old]):
        values, op, attrs = values.T, transpose, {"axes": (1, 0)}
    elif old.shape[0] == 1 and all(each.op is add for each in readers[old]):
        values, op, attrs = values[0], reshape, {"shape": old.shape}
    else:
        return variable, old
    node = source(old.attrs["name"], values.shape, old.dtype)
    return replace(variable, node=node, initial=values), make_node(op, (node,), attrs)


def _with_linear_layers(readers: Readers, layouts: set[Node]) -> Any:
    """The rule that makes one `linear` of x @ weight.T + bias."""

    def is_stored(node: Node, rank: int) -> bool:
        return node.op.name == "input" and node.ndim == rank

    def rule(node: Node, inputs: list[Node], attrs: dict[str, Any]) -> Node:
        if node not in readers:  # it is in the body of a loop or a branch
            return node.with_inputs(inputs, attrs)
        operands: tuple[Node, ...] = ()
        if node.op is matmul and inputs[1].op is transpose and inputs[1].attrs["axes"] == (1, 0):
            operands = (inputs[0], *inputs[1].inputs) if is_stored(inputs[1].inputs[0], 2) else ()
        for place, product in enumerate(inputs if node.op is add else ()):
            bias, is_alone = inputs[1 - place], len(readers[node.inputs[place]]) == 1
            is_bare = product.op is linear and len(product.inputs) == 2 and is_alone
            bias = (
                bias.inputs[0]
                if bias.op is reshape
                and bias.ndim <= product.ndim
                and bias.shape[-1:] == bias.inputs[0].shape
                else bias
            )
            is_bias = is_stored(bias, 1) and bias.shape == product.shape[-1:]
            if is_bare and is_bias and product.scope is node.scope:
                operands = (*product.inputs, bias)
        if not operands:
            # A layout that is still needed is made in the layer that reads it.
            inputs = [_in_scope(x, node) if x in layouts else x for x in inputs]
            return node.with_inputs(inputs, attrs)
        return _in_scope(make_node(linear, operands), node)

    return rule


def _in_scope(node: Node, reader: Node) -> Node:
    twin = node.with_inputs(node.inputs)
    twin.scope = reader.scope
    return twin


def _name_kinds(nodes: Sequence[Node]) -> None:
    """A layer whose class the file does not give, and which is one op, is called after that."""
    ops: dict[Scope, set[str]] = defaultdict(set)
    for node in nodes:
        is_work = node.inputs and not node.op.is_view and node.op.name not in ("in_range", "pick")
        if node.scope is not None and is_work:
            ops[node.scope].add(node.op.name)
    holders = {node.scope.parent for node in nodes if node.scope is not None}
    for scope, names in ops.items():
        if not scope.kind and len(names) == 1 and scope not in holders:
            (name,) = names
            scope.kind = _KINDS.get(name) or "".join(map(str.capitalize, name.split("_")))


def _path(node: Node, name: str, readers: Readers) -> str:
    """In the layer that first reads it, under the name of the part that it plays there."""
    role = re.sub(r"\W+", "_", re.split(r"[./]", re.sub(r":\d+$", "", name))[-1][:100])
    reader = next(iter(readers[node]), node)
    scope = reader.scope if reader is not node else None
    roles = _ROLES.get(reader.op.name, ())
    if 0 < (place := reader.inputs.index(node) if roles else 0) <= len(roles):
        role = roles[place - 1]
    elif is_generated(name) or not role:
        role = "weight"
    return ".".join([*(scope.path[:40] if scope else ()), role])
