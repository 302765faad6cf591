"""Layers for a file that names no modules, from the names of its weights and nodes."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from onnx import NodeProto, defs

from nbtensor.io.onnx.importing.protos import Modules, between_neighbours
from nbtensor.io.onnx.importing.weights import is_generated


def layers_of(nodes: Sequence[NodeProto], stored: Collection[str]) -> list[Modules]:
    """The modules around each node. `stored` has the names of the initialisers.

    A node that reads "block.conv.weight" is the layer `block.conv`. Any other is a layer of its
    own among its neighbours, under its name or, if that says nothing, as `relu1`, `relu2`, ...
    """
    stated = [_holder(node, stored) for node in nodes]
    products = {
        name: place
        for place, node in enumerate(nodes)
        if node.op_type == "MatMul" and any(name in stored for name in node.input)
        for name in node.output
    }
    biases = {}  # for the node that adds one, the product before it
    for place, node in enumerate(nodes):
        if node.op_type == "Add" and any(name in stored for name in node.input):
            for product in (products[name] for name in node.input if name in products):
                biases[place] = product
                stated[place] = stated[product] = stated[product] or stated[place]
    around = between_neighbours([modules and modules[:-1] for modules in stated])
    found: list[Modules] = []
    counts, linear = Counter[tuple[object, str]](), set(products.values())
    for place, (node, own, outer) in enumerate(zip(nodes, stated, around, strict=True)):
        if own or place in biases:
            found.append(own or found[biases[place]])
            continue
        name = re.sub(r"\W+", "_", node.name[:100]).strip("_")
        if _says_nothing(name, node.op_type):
            stem = "linear" if place in linear or node.op_type == "Gemm" else node.op_type.lower()
            counts[tuple(outer), stem] += 1
            name = f"{stem}{counts[tuple(outer), stem]}"
        found.append([*outer, (name, "")])
    return found


def _says_nothing(name: str, op: str) -> bool:
    """Exporters number their nodes, as in "Relu_3", "node_Relu_3" or "N8"."""
    word = name.rstrip("0123456789_").rpartition("_")[2]
    return len(word) < 2 or word == op or defs.has(word)


def _holder(node: NodeProto, stored: Collection[str]) -> Modules | None:
    for name in node.input:
        if name in stored and not is_generated(name):
            *path, _ = filter(None, re.split(r"[./]", f"{name[:500]}_"))
            if path:
                return [(part, "") for part in path[:32]]
    return None
