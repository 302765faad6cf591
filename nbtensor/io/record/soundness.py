"""What is true of every graph that nbtensor builds, checked again for one that comes from a file.

An op's shape rule trusts what the functions around it have seen to, and native code trusts the
shape rule. A file has been through neither, so without this it could lead a kernel out of bounds.
"""

import inspect
import math
from functools import lru_cache
from typing import Any

import numpy as np

from nbtensor.graph.definition import Definition
from nbtensor.graph.devices import Device
from nbtensor.graph.dtypes import bool_, uint64
from nbtensor.graph.node import Node
from nbtensor.graph.op import Op
from nbtensor.graph.shapes import broadcast
from nbtensor.graph.sizes import Symbol
from nbtensor.graph.subgraph import Subgraph, bodies_in
from nbtensor.graph.walk import ancestry
from nbtensor.ops import convolution, pooling, recurrence
from nbtensor.ops.indexing import ByIndices, gather, scatter, scatter_add
from nbtensor.ops.logic import astype
from nbtensor.ops.random import random_key, uniform
from nbtensor.ops.slicing import index, put
from nbtensor.ops.sources import assign, constant, input_, pick, variable
from nbtensor.ops.windows import Window

_MOST_ELEMENTS = 2**40


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def check_node(node: Node) -> None:
    op, inputs = node.op, node.inputs
    require(op is pick or not any(x.parts for x in inputs), "an input has several outputs")
    for spec in node.parts or [node]:
        require(_are_sizes(spec.shape) and isinstance(spec.dtype, np.dtype), "the shape is not one")
        count = math.prod(size for size in spec.shape if type(size) is int and size)
        require(count <= _MOST_ELEMENTS, f"the shape {spec.shape} is absurdly large")
    if not op.built_in:
        return
    if op is input_:
        require(not inputs, "an input has inputs")
        return
    _check_call(op, len(inputs), tuple(node.attrs))
    for key, value in node.attrs.items():
        if op is not variable and not _setting_fits(key, value, node):
            raise ValueError(f"the setting {key}={value!r:.60} makes no sense")  # repr is slow
    if op not in (pick, astype) and (meeting := {x.dtype for x in inputs[op.promoted]}):
        require(len(meeting) == 1, "the operands' dtypes differ")
        require(not op.floating or meeting.pop().kind in "fc", "the operands are not floats")
    require(_operands_fit(node), f"the operands do not fit {op}")


def check_body(body: Subgraph) -> None:
    """Each of its nodes has been checked already."""
    inputs = [node for node in body.nodes if node.op is input_]
    require(inputs == body.inputs, "a body's inputs do not add up")
    require(not any(node.parts for node in body.results), "a body's result has several values")
    require(not any(node.after or node.op is assign for node in body.nodes), "a body has effects")
    for old, new in body.updates.items():
        require(old in inputs and _same_spec(old, new), "an update does not fit")


def check_graph(graph: Definition) -> None:
    variables = {v.node for v in graph.variables}
    sources = [*graph.placeholders, *(v.node for v in graph.variables)]
    inputs = [node for node in graph.nodes if node.op is input_]
    require(len(sources) == len(inputs) and {*sources} == {*inputs}, "the inputs do not add up")
    require(len({*graph.names.values()}) == len(graph.names), "two nodes have one name")
    require(all(node.inputs[0] in variables for node in graph.updates), "an update has no variable")
    require(not any(node.parts for node in graph.outputs.values()), "an output has several values")
    for v in graph.variables:
        name, fits = graph.names[v.node], _same_spec(v.initial, v.node)
        require(fits, f"the values of {name!r:.100} do not have its shape and dtype")
        older = not isinstance(v.initial, Node) or v.initial.number < v.node.number
        require(older, f"{name!r:.100} starts from a later node")
    setup = ancestry(v.initial for v in graph.variables if isinstance(v.initial, Node))
    require({*setup}.isdisjoint(graph.placeholders), "a variable starts from a placeholder")


@lru_cache(maxsize=1024)
def _check_call(op: Op, inputs: int, settings: tuple[str, ...]) -> None:
    """It raises unless the op's kernel takes so many inputs, and these settings."""
    kernel, count = (op.define, inputs) if op.composite else (op.compute, inputs + 1)
    inspect.signature(kernel).bind(*range(count), **dict.fromkeys(settings))


def _is_whole(value: Any, least: float = -math.inf) -> bool:
    return isinstance(value, int | np.integer) and bool(value >= least)


def _is_size(value: Any, least: float = 0) -> bool:
    return isinstance(value, Symbol) or _is_whole(value, least)


def _are_sizes(shape: Any) -> bool:
    return type(shape) is tuple and len(shape) <= 64 and all(map(_is_size, shape))


def _is_pair(value: Any, least: int) -> bool:
    return type(value) is tuple and len(value) == 2 and all(_is_size(n, least) for n in value)


def _is_key_part(part: Any) -> bool:
    if not isinstance(part, slice):
        return part is None or _is_size(part, -math.inf)
    bounds = all(n is None or _is_size(n, -math.inf) for n in (part.start, part.stop))
    return bounds and (part.step is None or (_is_whole(part.step) and part.step != 0))


def _setting_fits(key: str, value: Any, node: Node) -> bool:
    rank = node.inputs[0].ndim if node.inputs else 0
    match key:
        case "kernel" | "stride" | "dilation":
            return _is_pair(value, 1)
        case "padding" if "stride" in node.attrs:
            return len(value) == 2 and all(_is_pair(pads, 0) for pads in value)
        case "axes":
            return len({*value}) == len(value) and all(_is_whole(n, 0) and n < rank for n in value)
        case "axis":  # that of a range check is only for its message
            return _is_whole(value, 0) and (value < rank or "size" in node.attrs)
        case "key":
            return all(map(_is_key_part, value)) and sum(p is not None for p in value) == rank
        case "size" if "stride" in node.attrs:
            return _is_pair(value, 0)
        case "size" | "classes" | "count" | "k" | "part" | "length":
            return _is_size(value)
        case "carries" | "scanned":
            return _is_whole(value, 0)
        case "body" | "bodies":  # the op's shape rule holds them to its operands
            return bool(bodies_in(value))
        case "groups":
            return _is_whole(value, 1)
        case "source" | "device":
            return isinstance(value, Device)
        case "value":
            number = isinstance(value, Symbol | int | float | complex | np.generic | np.ndarray)
            return number and _stretches(np.shape(value), node.shape)
        case "shape" | "dtype":  # the result has them, and has been checked
            return True
    return value is None or isinstance(value, int | float | str | np.generic)


def _stretches(shape: Any, target: Any) -> bool:
    return bool(broadcast("a value", shape, target) == target)


def _same_spec(a: Any, b: Any) -> bool:
    return bool(a.shape == b.shape and a.dtype == b.dtype)


def _operands_fit(node: Any) -> bool:
    """The agreements between operands that the op's own shape rule takes for granted."""
    op, inputs = node.op, node.inputs
    if op in (assign, variable):
        return _same_spec(inputs[-1], node)
    if op is put:
        return _stretches(inputs[1].shape, index.infer(inputs[0], **node.attrs).shape)
    if op in (random_key, uniform):
        return all(x.dtype == uint64 for x in inputs) and inputs[0].shape == ()
    if op.name in ("where", "masked"):
        return inputs[0].dtype == bool_
    if isinstance(op, ByIndices):
        first = 2 if op is scatter else 1
        at, table = inputs[first:], inputs[0] if op is gather else node
        if not 0 < len(at) <= table.ndim or any(x.dtype.kind not in "ui" for x in at):
            return False
        shape = gather.infer(table, *at).shape
        if op in (scatter, scatter_add):
            return _stretches(inputs[first - 1].shape, shape)
        return op is gather or inputs[0].shape == shape
    if isinstance(op, recurrence.Recurrence):
        last = (inputs[1].shape[0],) if op is recurrence.gru else inputs[2].shape
        return inputs[-1].shape == last
    return op is constant or "stride" not in node.attrs or _window_fits(node)


def _window_fits(node: Any) -> bool:
    op, (first, *others) = node.op, node.inputs
    sliding = {key: node.attrs[key] for key in ("stride", "padding", "dilation")}
    if op is convolution.conv_transpose2d:
        forward = convolution.conv2d.infer(node, others[0], groups=node.attrs["groups"], **sliding)
        return forward.shape == first.shape
    if op is convolution.conv2d_weight:
        forward = convolution.conv2d.infer(first, node, groups=node.attrs["groups"], **sliding)
        return forward.shape == others[0].shape
    if op is convolution.conv2d:
        return True
    window = Window(node.attrs["kernel"], **sliding)._asdict()
    if op is pooling.fold:
        return pooling.unfold.infer(node, **window).shape == first.shape
    pooled = pooling.max_pool2d.infer(first, **window)
    return first.ndim >= 2 and all(x.shape == pooled.shape for x in others)
