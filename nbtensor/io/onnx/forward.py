"""Which part of a graph another runtime should run, where nobody has said."""

from nbtensor.graph.definition import Definition
from nbtensor.graph.node import Node
from nbtensor.ops.activations import dropout
from nbtensor.ops.sources import assign, group, pick


def forward_ends(graph: Definition, nodes: list[Node]) -> list[Node]:
    """The last of `nodes` that are no part of the gradients or of the updates."""
    readers: dict[Node, list[Node]] = {node: [] for node in nodes}
    fed, learning = set(graph.placeholders), set[Node]()
    for node in nodes:
        for source in node.inputs:
            readers[source].append(node)
        if not fed.isdisjoint(node.inputs):
            fed.add(node)
        in_gradients = node.scope is not None and "gradients" in node.scope.path
        if node.op in (assign, group) or in_gradients or not learning.isdisjoint(node.inputs):
            learning.add(node)
    ends = []
    for node in reversed(nodes):
        if node in learning or not learning.issuperset(readers[node]):
            continue
        if readers[node] and (node in graph.paused or node not in fed):
            learning.add(node)  # such as a rate times a gradient
        elif node.inputs and not node.parts and not _is_spare(node, readers):
            ends.append(node)
    return ends[::-1]


def as_in_training(graph: Definition, draws: set[Node]) -> set[Node]:
    """The nodes that depend on dropout, on `draws`, or on a layer that moves its statistics."""
    buffers = {variable.node for variable in graph.variables if variable.role == "buffer"}
    found = draws | {node for node in graph.updates if node.inputs[0] in buffers}
    for node in graph.nodes:
        if node.op is dropout or not found.isdisjoint((*node.inputs, *node.after)):
            found.add(node)
    return found


def _is_spare(node: Node, readers: dict[Node, list[Node]]) -> bool:
    """An output that came along with the one that was wanted."""
    siblings = readers[node.inputs[0]] if node.op is pick and not readers[node] else []
    return any(readers[sibling] for sibling in siblings)
