"""Telling a file's weights from its buffers, which ONNX does not do.

The evidence, strongest first, is what the exporter noted, the values, the name, and the use.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.graph.node import Node
from nbtensor.graph.op import Kind
from nbtensor.ops.sources import constant

_GENERATED = re.compile(r"onnx::.*|\d+|(val|_v)_\d+")  # PyTorch's names for what it has folded
# These are matched with the last part of a name, such as "weight" in "mean_head.weight".
_WEIGHT = re.compile(
    r"(.*_)?(weight|bias|gamma|beta|token|embed|embeddings?)(_.*|\d*)|(.*_)?[wb](_?\d+)?"
)
_BUFFER = re.compile(
    r"(?!log_)(.*_)?(mean|std|stddev|var|variance|mask|freqs?|cos|sin)(_cached?)?|pe"
)
_PRODUCTS = ("matmul", "linear", "conv2d", "conv_transpose2d")
_LAYERS = (*_PRODUCTS, "layer_norm", "batch_norm", "rnn", "gru", "lstm", "embedding", "gather")
_NORMS = ("layer_norm", "batch_norm")
_ROWS = 64  # of a table, that are looked at


def is_generated(name: str) -> bool:
    return _GENERATED.fullmatch(name) is not None


def by_name(names: Iterable[str]) -> bool | None:
    """Whether what was folded from tensors of these names is a weight. None if they do not tell."""
    ends = [re.split(r"[./]", re.sub(r":\d+$", "", name))[-1][-80:].lower() for name in names]
    if any(map(_BUFFER.fullmatch, ends)):
        return False
    return True if any(map(_WEIGHT.fullmatch, ends)) else None


def is_fixed_table(values: NDArray[Any]) -> bool:
    """A causal mask, or sines and cosines of positions. One step of training would spoil either."""
    if values.ndim < 2 or values.shape[-1] < 3:
        return False
    rows = values.reshape(-1, values.shape[-1])[: min(_ROWS, values.shape[-2])].astype(np.float64)
    if len(rows) < 3:
        return False
    triangles = (np.tri(len(rows), rows.shape[1], k, dtype=bool) for k in (-1, 0))
    if any(len({*rows[t]}) == len({*rows[~t]}) == 1 for t in triangles if len({*rows[0]}) <= 2):
        return bool(rows.min() < rows.max())
    with np.errstate(all="ignore"):
        rows = rows[rows.any(axis=1)]  # the row for padding is zeros
        half = rows.shape[1] // 2
        pairs = [(rows[:, ::2], rows[:, 1::2]), (rows[:, :half], rows[:, half:])]
        varied = len(rows) >= 3 and len(np.unique(rows)) > 3 and rows.shape[1] % 2 == 0
        return varied and any(np.allclose(a**2 + b**2, 1, atol=2e-3) for a, b in pairs)


class Uses:
    """What a graph does with its variables."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            for source in node.inputs:
                self._readers[source].append(node)

    def is_in_a_layer(self, variable: Node) -> bool:
        """Whether it is the weight or bias of a product, a normalisation or a look-up."""
        is_vector = sum(size != 1 for size in variable.shape) <= 1
        waiting, seen = [variable], {variable}
        while waiting:
            node = waiting.pop()
            for reader in self._readers[node]:
                name, others = reader.op.name, [x for x in reader.inputs if x is not node]
                fits = {"multiply": _is_normalised, "add": _lacks_a_bias}.get(name)
                if name in _LAYERS or (is_vector and fits and any(map(fits, others))):
                    return True
                if _only_moves(reader) and reader not in seen:
                    seen.add(reader)
                    waiting.append(reader)
        return False


def _only_moves(node: Node) -> bool:
    return (node.op.kind is Kind.MOVEMENT and node.op.name != "gather") or node.op.name == "astype"


def _maker(node: Node) -> Node:
    while _only_moves(node) and len(node.inputs) == 1:
        node = node.inputs[0]
    return node


def _is_root(node: Node) -> bool:
    """A square root, or one over it."""
    node = _maker(node)
    if node.op.name in ("divide", "reciprocal"):
        node = _maker(node.inputs[-1])
    return node.op.name in ("sqrt", "rsqrt")


def _is_normalised(node: Node) -> bool:
    node = _maker(node)
    # PyTorch writes a group norm as an instance norm with constant ones and zeros.
    while node.op.name in ("add", "multiply") and _maker(node.inputs[1]).op is constant:
        node = _maker(node.inputs[0])
    scaled = node.op.name in ("divide", "multiply") and any(map(_is_root, node.inputs))
    return scaled or node.op.name in _NORMS


def _lacks_a_bias(node: Node) -> bool:
    node = _maker(node)
    if node.op.name == "multiply":
        return any(map(_is_normalised, node.inputs))
    return node.op.name in _PRODUCTS and len(node.inputs) == 2
