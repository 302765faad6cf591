"""A part as a flat list. Nodes cannot be pickled: they hold code, and the pickler would recurse."""

import pickle
from collections.abc import Sequence
from typing import Any

from nbtensor import ops
from nbtensor.graph.node import Node
from nbtensor.graph.op import OPS
from nbtensor.graph.walk import ancestry
from nbtensor.ops.logic import copy
from nbtensor.ops.sources import input_, pick
from nbtensor.static.plans import Work


def packed(inputs: Sequence[Node], outputs: Sequence[Node]) -> tuple[bytes, list[Node]]:
    """The nodes from `inputs` to `outputs`, and the node behind each row of that."""
    given = set(inputs)
    inner = ancestry(outputs, lambda node: node not in given)
    nodes = [*inputs, *(n for n in inner if n not in given and (n.op.built_in or not n.parts))]
    rows = {node: row for row, node in enumerate(nodes)}
    table = []
    for node in nodes:
        op, sources = node.op, node.inputs
        attrs = {key: None if key == "owner" else value for key, value in node.attrs.items()}
        call: Any = sources[0] if op is pick else node
        if node in given:
            op, sources, attrs = input_, (), {"shape": node.shape, "dtype": node.dtype}
        elif not call.op.built_in:  # a user's `Function` only hands on what `forward` traced
            op, sources, attrs = copy, (call.inputs[call.op.count + attrs.get("part", 0)],), {}
        facts = attrs, node.shape, node.dtype, node.device
        table.append((op.name, [rows[source] for source in sources], facts, node.parts))
    return pickle.dumps((table, len(inputs), [rows[node] for node in outputs])), nodes


def unpacked(data: bytes) -> tuple[Work, dict[Node, int]]:
    """The work that `packed` describes, and the row of each node."""
    ops.load_all()
    table, inputs, outputs = pickle.loads(data)
    nodes: list[Node] = []
    for name, sources, facts, parts in table:
        nodes.append(Node(OPS[name], tuple(nodes[row] for row in sources), *facts))
        nodes[-1].parts = parts
    work = Work(nodes[:inputs], [nodes[row] for row in outputs], {node: node for node in nodes})
    return work, {node: row for row, node in enumerate(nodes)}
