"""Knowing a layer again that an exporter spelled out in arithmetic, as older opsets require."""

import math
from typing import Any

import numpy as np

from nbtensor.core.tensor import Tensor, symbolic
from nbtensor.graph.node import Node
from nbtensor.ops.activations import gelu, silu
from nbtensor.ops.normalisation import layer_norm
from nbtensor.ops.sources import constant

# A pattern is (op, *inputs), a number, or a name for whatever node is there.
_CENTRED = ("subtract", "x", ("mean", "x"))
_SPREADS = [
    ("sqrt", ("add", ("mean", squares), "eps"))
    for squares in (("power", _CENTRED, 2.0), ("multiply", _CENTRED, _CENTRED))
]
_LAYER_NORMS: list[Any] = [
    ("add", ("multiply", ("divide", _CENTRED, spread), "weight"), "bias") for spread in _SPREADS
]
_GATE = ("add", ("erf", ("divide", "x", math.sqrt(2))), 1.0)
_GELUS: list[Any] = [
    ("multiply", ("multiply", "x", _GATE), 0.5),
    ("multiply", ("multiply", "x", 0.5), _GATE),
    ("multiply", "x", ("multiply", _GATE, 0.5)),
]
_SILU = ("multiply", "x", ("sigmoid", "x"))


def recognised(result: Tensor) -> Tensor:
    """`result`, as one op if it ends one of the patterns."""
    node = result._node()
    for pattern in _LAYER_NORMS:
        if (found := _match(pattern, node, {})) and (whole := _layer_norm(found)) is not None:
            return whole
    for op, patterns in ((gelu, _GELUS), (silu, [_SILU])):
        for pattern in patterns:
            if (found := _match(pattern, node, {})) and found["x"].shape == node.shape:
                return op(symbolic(found["x"]))
    return result


def _layer_norm(found: dict[str, Any]) -> Tensor | None:
    x, weight, bias = (symbolic(found[name]) for name in ("x", "weight", "bias"))
    eps, first = _number(found["eps"]), x.ndim - weight.ndim
    last_axes = {"axes": tuple(range(first, x.ndim)), "keepdims": True}
    fits = weight.ndim and first >= 0 and x.shape[first:] == weight.shape == bias.shape
    if eps is None or not fits or found["mean"] != last_axes:
        return None
    return layer_norm(x, weight, bias, eps=eps)


def _number(node: Node) -> float | None:
    value = node.attrs["value"] if node.op is constant and not node.shape else None
    return float(value) if isinstance(value, np.floating) else None


def _match(pattern: Any, node: Node, found: dict[str, Any]) -> dict[str, Any] | None:
    """`found` with the names of `pattern` added, if `node` fits it."""
    if isinstance(pattern, str):
        return found | {pattern: node} if found.get(pattern, node) is node else None
    if isinstance(pattern, float):
        return found if _number(node) == float(node.dtype.type(pattern)) else None
    name, *parts = pattern
    if node.op.name != name or found.get(name, node.attrs) != node.attrs:
        return None
    for inputs in (node.inputs, node.inputs[::-1])[: 1 + (name in ("add", "multiply"))]:
        so_far: Any = found | {name: node.attrs}
        for part, source in zip(parts, inputs, strict=True):
            so_far = so_far and _match(part, source, so_far)
        if so_far:
            return so_far
    return None
